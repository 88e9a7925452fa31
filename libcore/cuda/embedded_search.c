#include <pthread.h>
#include <string.h>

#include "cuda/embedded.h"

static covey_digest all_files_digest;
static pthread_once_t all_files_digest_once = PTHREAD_ONCE_INIT;

static const covey_embedded_file *find(const char *name, size_t length)
{
    for (const covey_embedded_file *file = covey_embedded_files; file->name; file++) {
        if (strncmp(file->name, name, length) == 0 && !file->name[length]) {
            return file;
        }
    }
    return NULL;
}

const covey_embedded_file *covey_embedded_find(const char *name)
{
    return find(name, strlen(name));
}

const covey_embedded_file *covey_embedded_included_by(const char *line)
{
    static const char directive[] = "#include \"";
    if (strncmp(line, directive, sizeof directive - 1) != 0) {
        return NULL;
    }
    const char *name = line + sizeof directive - 1;
    return find(name, strcspn(name, "\"\n"));
}

static void add_one(const covey_embedded_file *file, covey_embedded_set *set)
{
    for (int i = 0; file && i < set->count; i++) {
        file = set->files[i] == file ? NULL : file;
    }
    if (file && set->count < COVEY_EMBEDDED_MAX_FILES) {
        set->files[set->count++] = file;
    }
}

void covey_embedded_add(const covey_embedded_file *file, covey_embedded_set *set)
{
    int unread = set->count;
    for (add_one(file, set); unread < set->count; unread++) {
        for (const char *mark = strchr(set->files[unread]->text, '#'); mark; mark = strchr(mark + 1, '#')) {
            add_one(covey_embedded_included_by(mark), set);
        }
    }
}

void covey_embedded_gather(const char *name, covey_embedded_set *set)
{
    covey_embedded_add(covey_embedded_find(name), set);
}

static void digest_all_files(void)
{
    for (const covey_embedded_file *file = covey_embedded_files; file->name; file++) {
        all_files_digest = covey_digest_with(covey_digest_with(all_files_digest, file->name), file->text);
    }
}

covey_digest covey_embedded_digest(void)
{
    pthread_once(&all_files_digest_once, digest_all_files);
    return all_files_digest;
}
