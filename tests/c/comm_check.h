/* What the tests of communicators share. */
#ifndef COVEY_TESTS_COMM_CHECK_H
#define COVEY_TESTS_COMM_CHECK_H

#include <dirent.h>
#include <math.h>

#include "check.h"

static inline void in_both_modes(int size, check_comm_function function)
{
    check_comms(CHECK_PROCESSES, size, NULL, function, NULL);
    check_comms(CHECK_THREADS, size, NULL, function, NULL);
}

static inline int32_t term(int rank, size_t index, int round)
{
    return (rank + 1) * (int32_t)(index % 1009 + 1) + round;
}

static inline void fill_terms(const covey_comm *comm, int32_t *data, size_t count, int round)
{
    for (size_t index = 0; index < count; index++) {
        data[index] = term(covey_comm_rank(comm), index, round);
    }
}

static inline void check_sums(const covey_comm *comm, const int32_t *data, size_t count, int round)
{
    const int size = covey_comm_size(comm);
    for (size_t index = 0; index < count; index++) {
        CHECK_EQUAL(data[index], term(0, index, 0) * size * (size + 1) / 2 + size * round);
    }
}

static inline void check_sums_in(covey_comm *comm, int32_t *data, size_t count, int round)
{
    fill_terms(comm, data, count, round);
    CHECK_OK(covey_all_reduce(comm, data, data, count, COVEY_INT32, COVEY_SUM, NULL));
    check_sums(comm, data, count, round);
}

static inline void check_works(covey_comm *comm, int round)
{
    int32_t data[5];
    check_sums_in(comm, data, 5, round);
}

static inline void check_blames(int rank)
{
    int ranks[2] = {-1, -1};
    CHECK_EQUAL(covey_error_ranks(ranks, 2), 1);
    CHECK_EQUAL(ranks[0], rank);
}

/* Polls until the communicator is no longer in the state `from`. */
static inline covey_status check_until_not(covey_comm *comm, covey_status from)
{
    covey_status status = covey_comm_check(comm);
    for (; status == from; status = covey_comm_check(comm)) {
        check_sleep(0.002);
    }
    return status;
}

static inline void close_all(covey_comm **comms, int size)
{
    for (int rank = 0; rank < size; rank++) {
        CHECK_OK(covey_comm_close(comms[rank]));
    }
}

static inline int count_files(const char *path)
{
    DIR *directory = opendir(path);
    CHECK(directory);
    int count = 0;
    while (readdir(directory)) {
        count++;
    }
    closedir(directory);
    return count;
}

/* Covey's mappings are all of nameless files. */
static inline int count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        count += strstr(line, "memfd:") != NULL;
    }
    fclose(maps);
    return count;
}

#endif
