/* The kernel cache, with a stand-in for the compiler. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "check.h"
#include "cuda/cache.h"

#define IMAGE_BYTES 300

typedef enum maker_kind { QUICK, SLOW, KILLED } maker_kind;

static char root[] = "/tmp/covey-cache-XXXXXX";
static covey_cache cache;
static covey_cache_entry entry;
static atomic_int *made;

static covey_status make(const void *context, covey_jit_image *image)
{
    const maker_kind kind = *(const maker_kind *)context;
    ++*made;
    if (kind == KILLED) {
        raise(SIGKILL);
    }
    check_sleep(kind == SLOW ? 0.2 : 0);
    unsigned char *bytes = malloc(IMAGE_BYTES);
    CHECK(bytes);
    for (int i = 0; i < IMAGE_BYTES; i++) {
        bytes[i] = (unsigned char)(i * 7);
    }
    *image = (covey_jit_image){bytes, IMAGE_BYTES};
    return COVEY_OK;
}

static void obtain(maker_kind kind)
{
    covey_jit_image image;
    CHECK_OK(covey_cache_read_or_make(&cache, &entry, make, &kind, &image));
    CHECK_EQUAL(image.size, IMAGE_BYTES);
    for (int i = 0; i < IMAGE_BYTES; i++) {
        CHECK_EQUAL(((unsigned char *)image.bytes)[i], (unsigned char)(i * 7));
    }
    free(image.bytes);
}

static bool is_cached(void)
{
    covey_jit_image image = {0};
    const bool hit = covey_cache_read(&cache, &entry, &image);
    free(image.bytes);
    return hit;
}

static void start_afresh(void)
{
    static int number;
    cache = (covey_cache){.read_only = ""};
    snprintf(cache.writable, sizeof cache.writable, "%s/%d/nested", root, number++);
    *made = 0;
}

static int count_files(void)
{
    DIR *folder = opendir(cache.writable);
    CHECK(folder);
    int count = 0;
    for (const struct dirent *file; (file = readdir(folder));) {
        count += file->d_name[0] != '.';
    }
    closedir(folder);
    return count;
}

static int open_entry(void)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", cache.writable, entry.file);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    CHECK(file >= 0);
    return file;
}

static void obtain_slowly(int rank, int size, void *context)
{
    (void)rank, (void)size, (void)context;
    obtain(SLOW);
}

static void one_of_many_makes_an_entry(void)
{
    for (int threads = 0; threads < 2; threads++) {
        start_afresh();
        check_ranks(threads ? CHECK_THREADS : CHECK_PROCESSES, 4, obtain_slowly, NULL);
        CHECK_EQUAL(*made, 1);
        CHECK_EQUAL(count_files(), 1);
    }
}

static void a_killed_maker_holds_nobody_up(void)
{
    start_afresh();
    const pid_t child = check_fork();
    if (child == 0) {
        obtain(KILLED);
    }
    CHECK_EQUAL(waitpid(child, NULL, 0), child);
    obtain(QUICK);
    CHECK_EQUAL(*made, 2);
    CHECK_EQUAL(count_files(), 1);
}

static void any_damage_is_a_miss_and_is_repaired(void)
{
    start_afresh();
    obtain(QUICK);
    const int file = open_entry();
    const off_t size = lseek(file, 0, SEEK_END);
    CHECK(size > IMAGE_BYTES);
    for (off_t at = 0; at < size; at++) {
        char byte = 0;
        CHECK_EQUAL(pread(file, &byte, 1, at), 1);
        CHECK_EQUAL(pwrite(file, &(char){(char)(byte ^ 1)}, 1, at), 1);
        CHECK(!is_cached());
        CHECK_EQUAL(pwrite(file, &byte, 1, at), 1);
    }
    CHECK(is_cached());
    CHECK_EQUAL(ftruncate(file, size - 1), 0);
    close(file);
    CHECK(!is_cached());
    obtain(QUICK);
    CHECK(is_cached());
}

static void what_others_can_write_is_not_trusted(void)
{
    start_afresh();
    obtain(QUICK);
    CHECK_EQUAL(chmod(cache.writable, 0770), 0);
    CHECK(!is_cached());
    obtain(QUICK);
    CHECK_EQUAL(*made, 2);
    cache.required = true;
    covey_jit_image image;
    CHECK_ERROR(covey_cache_read_or_make(&cache, &entry, make, &(maker_kind){QUICK}, &image), COVEY_ERROR_SYSTEM,
                "another user can write");
    CHECK_EQUAL(chmod(cache.writable, 0700), 0);
    CHECK(is_cached());
    const int file = open_entry();
    CHECK_EQUAL(fchmod(file, 0646), 0);
    close(file);
    CHECK(!is_cached());
}

static void read_only_caches_lie_under_the_writable_one(void)
{
    start_afresh();
    obtain(QUICK);
    static char list[2 * PATH_MAX];
    snprintf(list, sizeof list, "%s/missing::%s", root, cache.writable);
    start_afresh();
    cache.read_only = list;
    obtain(QUICK);
    CHECK_EQUAL(*made, 0);
    CHECK(access(cache.writable, F_OK) != 0);
}

static void a_full_cache_costs_only_time(void)
{
    start_afresh();
    struct rlimit limit;
    CHECK_EQUAL(getrlimit(RLIMIT_FSIZE, &limit), 0);
    CHECK_EQUAL(setrlimit(RLIMIT_FSIZE, &(struct rlimit){IMAGE_BYTES, limit.rlim_max}), 0);
    obtain(QUICK);
    CHECK_EQUAL(setrlimit(RLIMIT_FSIZE, &limit), 0);
    CHECK_EQUAL(count_files(), 0);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int main(void)
{
    check_timeout(60);
    setenv("COVEY_LOG", "off", 1);
    CHECK(mkdtemp(root));
    made = check_shared(sizeof *made);
    const covey_digest content = covey_digest_of("source", 6);
    entry = covey_cache_name("kernel", 90, 13, &content);

    CHECK_RUN(one_of_many_makes_an_entry);
    CHECK_RUN(a_killed_maker_holds_nobody_up);
    CHECK_RUN(any_damage_is_a_miss_and_is_repaired);
    CHECK_RUN(what_others_can_write_is_not_trusted);
    CHECK_RUN(read_only_caches_lie_under_the_writable_one);
    CHECK_RUN(a_full_cache_costs_only_time);
    CHECK_EQUAL(nftw(root, remove_one, 8, FTW_DEPTH | FTW_PHYS), 0);
}
