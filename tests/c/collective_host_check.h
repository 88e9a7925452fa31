/* What the tests of the host engine share: data that depends on rank, position and round, and guarded buffers. */
#ifndef COVEY_TESTS_COLLECTIVE_HOST_CHECK_H
#define COVEY_TESTS_COLLECTIVE_HOST_CHECK_H

#include "check.h"

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static inline uint32_t word_at(int rank, size_t position, int round)
{
    return ((uint32_t)position + 1) * 2654435761U * (2 * (uint32_t)rank + 1) + (uint32_t)round * 40503U +
           (uint32_t)rank;
}

static inline void fill_words(uint32_t *words, size_t count, int rank, int round)
{
    for (size_t position = 0; position < count; position++) {
        words[position] = word_at(rank, position, round);
    }
}

static inline uint32_t *new_words(size_t count, int rank, int round)
{
    uint32_t *words = malloc(count * sizeof *words + 1);
    CHECK(words != NULL);
    fill_words(words, count, rank, round);
    return words;
}

/* The words are those of `rank`, from its position `first` on. */
static inline void check_words(const uint32_t *words, size_t count, int rank, size_t first, int round)
{
    for (size_t index = 0; index < count; index++) {
        CHECK_THAT(words[index] == word_at(rank, first + index, round), "word %zu of %zu from rank %d, round %d", index,
                   count, rank, round);
    }
}

static inline void check_sums(const uint32_t *words, size_t count, int size, size_t first, int round)
{
    for (size_t index = 0; index < count; index++) {
        uint32_t sum = 0;
        for (int rank = 0; rank < size; rank++) {
            sum += word_at(rank, first + index, round);
        }
        CHECK_THAT(words[index] == sum, "sum %zu of %zu, round %d", index, count, round);
    }
}

/* Whole pages, with one on each side that faults. */
static inline char *map_guarded(size_t bytes)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *memory = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED && bytes % page == 0);
    CHECK_EQUAL(mprotect(memory + page, bytes, PROT_READ | PROT_WRITE), 0);
    return memory + page;
}

static inline void unmap_guarded(char *memory, size_t bytes)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    CHECK_EQUAL(munmap(memory - page, bytes + 2 * page), 0);
}

static inline covey_options with_request(covey_request **request)
{
    covey_options options = COVEY_OPTIONS_INIT;
    options.request = request;
    return options;
}

static inline void finish_request(covey_request *request)
{
    CHECK_OK(covey_request_wait(request));
    covey_request_free(request);
}

/* The last error blames exactly the ranks in `mask`. */
static inline void check_blamed(unsigned mask)
{
    int ranks[32];
    unsigned blamed = 0;
    for (int index = covey_error_ranks(ranks, 32); index-- > 0;) {
        blamed |= 1U << ranks[index];
    }
    CHECK_EQUAL(blamed, mask);
}

/* For a rank that stays away from its peers' call. */
static inline covey_status await_failure(covey_comm *comm)
{
    while (covey_comm_check(comm) == COVEY_OK) {
        check_sleep(0.002);
    }
    return covey_comm_check(comm);
}

static inline void on_processes_and_threads(int size, check_comm_function function, void *context)
{
    check_comms(CHECK_PROCESSES, size, NULL, function, context);
    check_comms(CHECK_THREADS, size, NULL, function, context);
}

#endif
