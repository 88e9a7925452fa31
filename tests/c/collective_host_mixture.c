/* A random program that is legal because all ranks follow one order of steps. Each rank alone chooses whether a step
 * blocks, takes a request or joins a group, and when it dawdles, so no choice may give an error or a wrong word. */
#include "collective_host_check.h"

enum { STEPS = 240, STEPS_PER_CHECK = 12 };

typedef struct step {
    enum { SUM, BROADCAST, MESSAGE } kind;
    int round, from, to;
    size_t count;
    uint32_t *words;
    covey_request *request;
} step;

static uint32_t draw(uint64_t *state, uint32_t limit)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(*state >> 33) % limit;
}

static void issue(covey_comm *comm, step *next, int64_t tag, const covey_options *options)
{
    const int rank = covey_comm_rank(comm);
    uint32_t *words = next->words;
    if (next->kind == SUM) {
        CHECK_OK(covey_all_reduce(comm, words, words, next->count, COVEY_UINT32, COVEY_SUM, options));
    } else if (next->kind == BROADCAST) {
        CHECK_OK(covey_broadcast(comm, words, words, next->count, COVEY_UINT32, next->from, options));
    } else if (rank == next->from) {
        CHECK_OK(covey_send(comm, words, next->count, COVEY_UINT32, next->to, tag, options));
    } else if (rank == next->to) {
        CHECK_OK(covey_recv(comm, words, next->count, COVEY_UINT32, next->from, tag, options));
    }
}

static void finish(step *done, int rank, int size)
{
    if (done->request != NULL) {
        finish_request(done->request);
    }
    if (done->kind == SUM) {
        check_sums(done->words, done->count, size, 0, done->round);
    } else {
        const bool has_received = done->kind == BROADCAST || rank == done->to;
        check_words(done->words, done->count, has_received ? done->from : rank, 0, done->round);
    }
    free(done->words);
}

static void run_steps(covey_comm *comm, void *seed)
{
    static const size_t counts[] = {0, 1, 301, 4099, 16 * KIB, 16 * KIB + 1, 70001};
    const int rank = covey_comm_rank(comm);
    const int size = covey_comm_size(comm);
    covey_comm *comms[2] = {comm};
    CHECK_OK(covey_comm_split(comm, 0, 0, NULL, &comms[1]));
    uint64_t common = *(uint64_t *)seed;
    uint64_t own = common * 31 + (uint64_t)rank;
    step steps[STEPS_PER_CHECK];
    for (int round = 0; round < STEPS; round++) {
        step *next = &steps[round % STEPS_PER_CHECK];
        const uint32_t kind = draw(&common, 6);
        *next = (step){.kind = kind < MESSAGE ? kind : MESSAGE, .round = round};
        next->from = (int)draw(&common, (uint32_t)size);
        next->to = (next->from + 1 + (int)draw(&common, (uint32_t)size - 1)) % size;
        next->count = counts[draw(&common, COUNT_OF(counts))];
        next->words = new_words(next->count, rank, round);
        covey_comm *chosen = comms[draw(&common, 2)];
        const int64_t tag = draw(&common, 2);

        check_sleep(draw(&own, 24) == 0 ? 0.004 : 0);
        const uint32_t manner = draw(&own, 4);
        const covey_options options = with_request(manner < 2 ? &next->request : NULL);
        if (manner == 1) {
            CHECK_OK(covey_group_begin());
            issue(chosen, next, tag, NULL);
            CHECK_OK(covey_group_end(&next->request));
        } else {
            issue(chosen, next, tag, &options);
        }
        for (int index = STEPS_PER_CHECK; (round + 1) % STEPS_PER_CHECK == 0 && index-- > 0;) {
            finish(&steps[index], rank, size);
        }
    }
    CHECK_OK(covey_comm_close(comms[1]));
}

int main(int count, char **arguments)
{
    check_timeout(60);
    for (int size = 2; size <= 5; size += 3) {
        uint64_t seed = (count > 1 ? strtoull(arguments[1], NULL, 10) : 0) * 8 + (uint64_t)size;
        on_processes_and_threads(size, run_steps, &seed);
    }
}
