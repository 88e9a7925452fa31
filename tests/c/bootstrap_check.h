/* What the tests of bootstrap/ share. */
#ifndef COVEY_TESTS_BOOTSTRAP_CHECK_H
#define COVEY_TESTS_BOOTSTRAP_CHECK_H

#include <dirent.h>

#include "base/os.h"
#include "bootstrap/local_socket.h"
#include "bootstrap/place.h"
#include "check.h"

#define JOIN_BYTES 4096
#define JOIN_PATIENCE (100 * COVEY_SECOND)

static inline covey_status join_polling(const covey_rendezvous *rendezvous, uint64_t timeout,
                                        covey_status (*poll)(void *), void *context, int *descriptor)
{
    covey_settings settings;
    CHECK_OK(covey_settings_read(&settings));
    const covey_join join = {
        .settings = &settings, .timeout = timeout, .shared_bytes = JOIN_BYTES, .poll = poll, .context = context};
    return covey_bootstrap_join(rendezvous, &join, descriptor);
}

static inline void join_fails(const covey_rendezvous *rendezvous, uint64_t timeout, covey_status status,
                              const char *part)
{
    int descriptor;
    CHECK_ERROR(join_polling(rendezvous, timeout, NULL, NULL, &descriptor), status, part);
    CHECK_EQUAL(descriptor, -1);
}

/* Joins, and proves that all ranks got the same fresh memory, and that all of them passed the same `job`. */
static inline void join_succeeds(const covey_rendezvous *rendezvous, uint32_t job)
{
    int descriptor;
    void *memory;
    CHECK_OK(join_polling(rendezvous, JOIN_PATIENCE, NULL, NULL, &descriptor));
    CHECK_OK(covey_shared_memory_map(descriptor, JOIN_BYTES, &memory));
    _Atomic uint32_t *slots = memory;
    CHECK_EQUAL(atomic_exchange(&slots[rendezvous->rank], job * 1024 + (uint32_t)rendezvous->rank + 1), 0);
    covey_futex_wake(&slots[rendezvous->rank]);
    for (int rank = 0; rank < rendezvous->size; rank++) {
        while (atomic_load(&slots[rank]) == 0) {
            covey_futex_wait(&slots[rank], 0, 100 * COVEY_MILLISECOND);
        }
        CHECK_EQUAL(atomic_load(&slots[rank]), job * 1024 + (uint32_t)rank + 1);
    }
    covey_shared_memory_unmap(memory, JOIN_BYTES);
    covey_descriptor_close(descriptor);
}

static inline covey_rendezvous rendezvous_of(const covey_unique_id *id, int rank, int size)
{
    covey_rendezvous rendezvous;
    CHECK_OK(covey_rendezvous_from_id(id, rank, size, &rendezvous));
    return rendezvous;
}

/* A bare connection to rank 0, as soon as that listens. */
static inline int connect_to(const covey_rendezvous *rendezvous)
{
    const char *directory = getenv("COVEY_RUNTIME_DIR");
    for (int connection;; check_sleep(0.001)) {
        CHECK_OK(covey_socket_connect(directory ? directory : "", covey_rendezvous_place(rendezvous).key, &connection));
        if (connection >= 0) {
            return connection;
        }
    }
}

static inline void check_blames_only(int rank)
{
    int blamed = -1;
    CHECK_EQUAL(covey_error_ranks(&blamed, 1), 1);
    CHECK_EQUAL(blamed, rank);
}

static inline int count_entries(const char *path)
{
    DIR *directory = opendir(path);
    CHECK(directory != NULL);
    int count = 0;
    while (readdir(directory) != NULL) {
        count++;
    }
    closedir(directory);
    return count - 2;
}

static inline void check_exits_cleanly(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK_EQUAL(status, 0);
}

#endif
