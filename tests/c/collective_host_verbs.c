/* Every host collective, on every path: small, staged and direct, in and out of place, even and uneven. */
#include "collective_host_check.h"

#define ARENA (4 * MIB)
#define FRINGE 0x5ca1ab1eU

enum { MOST_RANKS = 8 };

typedef enum placement { PLAIN, WINDOWS, MIXED } placement;

/* One call's arguments. Buffers alternate between the two ends of their arenas, and so touch a guard page. */
typedef struct trial {
    covey_comm *comm;
    int rank, size, root, round;
    bool in_place, uneven;
    size_t count, total, start;
    uint64_t counts[MOST_RANKS];
    char *arenas[2];
    uint32_t *fringes[2];
} trial;

static uint32_t *place(trial *call, int arena, size_t count)
{
    uint32_t *low = (uint32_t *)(void *)call->arenas[arena];
    CHECK(count < ARENA / sizeof *low);
    uint32_t *words = call->round % 2 == 0 ? low : (uint32_t *)(void *)((char *)low + ARENA) - count;
    call->fringes[arena] = words == low ? words + count : words - 1;
    *call->fringes[arena] = FRINGE;
    return words;
}

static uint32_t *make_input(trial *call, size_t count)
{
    uint32_t *words = place(call, 0, count);
    fill_words(words, count, call->rank, call->round);
    return words;
}

static uint32_t *make_output(trial *call, size_t count)
{
    return memset(place(call, 1, count), 0xee, count * sizeof(uint32_t));
}

static void check_untouched(const trial *call, const uint32_t *input, size_t count)
{
    check_words(input, call->in_place ? 0 : count, call->rank, 0, call->round);
}

static void check_joined(const trial *call, const uint32_t *output)
{
    for (int rank = 0; rank < call->size; output += call->counts[rank++]) {
        check_words(output, call->counts[rank], rank, 0, call->round);
    }
}

static void try_all_reduce(trial *call)
{
    uint32_t *input = make_input(call, call->count);
    uint32_t *output = call->in_place ? input : make_output(call, call->count);
    CHECK_OK(covey_all_reduce(call->comm, input, output, call->count, COVEY_UINT32, COVEY_SUM, NULL));
    check_sums(output, call->count, call->size, 0, call->round);
    check_untouched(call, input, call->count);
}

static void try_reduce(trial *call)
{
    uint32_t *input = make_input(call, call->count);
    uint32_t *output = call->rank != call->root ? NULL : call->in_place ? input : make_output(call, call->count);
    CHECK_OK(covey_reduce(call->comm, input, output, call->count, COVEY_UINT32, COVEY_SUM, call->root, NULL));
    check_sums(output, output != NULL ? call->count : 0, call->size, 0, call->round);
    check_words(input, input != output ? call->count : 0, call->rank, 0, call->round);
}

static void try_broadcast(trial *call)
{
    uint32_t *input = call->rank == call->root ? make_input(call, call->count) : NULL;
    uint32_t *output = call->in_place && input != NULL ? input : make_output(call, call->count);
    CHECK_OK(covey_broadcast(call->comm, input, output, call->count, COVEY_UINT32, call->root, NULL));
    check_words(output, call->count, call->root, 0, call->round);
}

static uint32_t *make_piece(trial *call, uint32_t *output)
{
    if (!call->in_place || output == NULL) {
        return make_input(call, call->counts[call->rank]);
    }
    fill_words(output + call->start, call->counts[call->rank], call->rank, call->round);
    return output + call->start;
}

static void try_all_gather(trial *call)
{
    uint32_t *output = make_output(call, call->total);
    uint32_t *input = make_piece(call, output);
    CHECK_OK(call->uneven ? covey_all_gather_uneven(call->comm, input, output, call->counts, COVEY_UINT32, NULL)
                          : covey_all_gather(call->comm, input, output, call->count, COVEY_UINT32, NULL));
    check_joined(call, output);
    check_untouched(call, input, call->counts[call->rank]);
}

static void try_gather(trial *call)
{
    uint32_t *output = call->rank == call->root ? make_output(call, call->total) : NULL;
    uint32_t *input = make_piece(call, output);
    CHECK_OK(call->uneven ? covey_gather_uneven(call->comm, input, output, call->counts, COVEY_UINT32, call->root, NULL)
                          : covey_gather(call->comm, input, output, call->count, COVEY_UINT32, call->root, NULL));
    if (output != NULL) {
        check_joined(call, output);
    }
    check_untouched(call, input, call->counts[call->rank]);
}

static void try_reduce_scatter(trial *call)
{
    uint32_t *input = make_input(call, call->total);
    uint32_t *output = call->in_place ? input + call->start : make_output(call, call->counts[call->rank]);
    CHECK_OK(call->uneven
                 ? covey_reduce_scatter_uneven(call->comm, input, output, call->counts, COVEY_UINT32, COVEY_SUM, NULL)
                 : covey_reduce_scatter(call->comm, input, output, call->count, COVEY_UINT32, COVEY_SUM, NULL));
    check_sums(output, call->counts[call->rank], call->size, call->start, call->round);
    check_untouched(call, input, call->total);
}

static void try_scatter(trial *call)
{
    uint32_t *input = call->rank == call->root ? make_input(call, call->total) : NULL;
    uint32_t *output =
        call->in_place && input != NULL ? input + call->start : make_output(call, call->counts[call->rank]);
    CHECK_OK(call->uneven
                 ? covey_scatter_uneven(call->comm, input, output, call->counts, COVEY_UINT32, call->root, NULL)
                 : covey_scatter(call->comm, input, output, call->count, COVEY_UINT32, call->root, NULL));
    check_words(output, call->counts[call->rank], call->root, call->start, call->round);
    check_untouched(call, input, input != NULL ? call->total : 0);
}

/* In place, what two ranks send each other must be equally long. */
static size_t pair_count(const trial *call, int sender, int receiver)
{
    const int mixed = (call->in_place ? sender : 2 * sender) + receiver + call->round;
    return call->uneven ? call->count * (size_t)(mixed % 3) / 2 : call->count;
}

static void try_all_to_all(trial *call)
{
    uint64_t sent[MOST_RANKS];
    uint64_t received[MOST_RANKS];
    size_t total_sent = 0;
    size_t total_received = 0;
    for (int peer = 0; peer < call->size; peer++) {
        total_sent += sent[peer] = pair_count(call, call->rank, peer);
        total_received += received[peer] = pair_count(call, peer, call->rank);
    }
    uint32_t *input = make_input(call, total_sent);
    uint32_t *output = call->in_place ? input : make_output(call, total_received);
    CHECK_OK(call->uneven ? covey_all_to_all_uneven(call->comm, input, sent, output, received, COVEY_UINT32, NULL)
                          : covey_all_to_all(call->comm, input, output, call->count, COVEY_UINT32, NULL));
    for (int peer = 0; peer < call->size; output += received[peer++]) {
        size_t first = 0;
        for (int earlier = 0; earlier < call->rank; earlier++) {
            first += pair_count(call, peer, earlier);
        }
        check_words(output, received[peer], peer, first, call->round);
    }
    check_untouched(call, input, total_sent);
}

static void run_trial(trial *call, void (*verb)(trial *))
{
    call->round++;
    call->root = call->round / 2 % call->size;
    call->total = 0;
    for (int rank = 0; rank < call->size; rank++) {
        call->counts[rank] = call->uneven ? call->count * (size_t)((rank + call->round) % 3) / 2 : call->count;
        call->start = rank == call->rank ? call->total : call->start;
        call->total += call->counts[rank];
    }
    call->fringes[0] = call->fringes[1] = NULL;
    verb(call);
    for (int arena = 0; arena < 2; arena++) {
        CHECK(call->fringes[arena] == NULL || *call->fringes[arena] == FRINGE);
    }
}

static void run_trials(trial *call)
{
    void (*const whole[])(trial *) = {try_all_reduce, try_reduce, try_broadcast};
    void (*const pieced[])(trial *) = {try_all_gather, try_gather, try_reduce_scatter, try_scatter, try_all_to_all};
    /* The last takes several steps even through the largest boxes. */
    const size_t totals[] = {0, 1, 7, 67, 1031, 4097, 65535, 65537, 700001};
    for (size_t index = 0; index < 2 * COUNT_OF(totals); index++) {
        const size_t total = totals[index / 2];
        call->in_place = index % 2 == 1;
        call->uneven = false;
        call->count = total;
        for (size_t verb = 0; verb < COUNT_OF(whole); verb++) {
            run_trial(call, whole[verb]);
        }
        call->count = total < 100 ? total : total / (size_t)call->size;
        for (size_t verb = 0; verb < 2 * COUNT_OF(pieced); verb++) {
            call->uneven = verb >= COUNT_OF(pieced);
            run_trial(call, pieced[verb % COUNT_OF(pieced)]);
        }
        CHECK_OK(covey_barrier(call->comm, NULL));
    }
}

typedef struct setting {
    placement memory;
    const char *large_algorithm;
} setting;

static void run_rank(covey_comm *comm, void *context)
{
    const setting *given = context;
    trial call = {.comm = comm, .rank = covey_comm_rank(comm), .size = covey_comm_size(comm)};
    covey_window *window = NULL;
    if (given->memory != PLAIN) {
        CHECK_OK(covey_window_allocate(comm, 2 * ARENA, COVEY_DEVICE_HOST, &window));
    }
    const bool is_plain = given->memory == PLAIN || (given->memory == MIXED && call.rank == 1);
    for (int arena = 0; arena < 2; arena++) {
        call.arenas[arena] = is_plain ? map_guarded(ARENA) : (char *)covey_window_local(window) + (size_t)arena * ARENA;
    }
    run_trials(&call);

    call.count = 100000;
    call.uneven = false;
    run_trial(&call, try_all_reduce);
    CHECK_STRING(covey_comm_last_algorithm(comm), given->large_algorithm);
    call.count = 8;
    run_trial(&call, try_all_reduce);
    CHECK_STRING(covey_comm_last_algorithm(comm), "host_one_shot");
    for (int arena = 0; is_plain && arena < 2; arena++) {
        unmap_guarded(call.arenas[arena], ARENA);
    }
}

static void one_rank_alone(void)
{
    check_comms(CHECK_THREADS, 1, NULL, run_rank, &(setting){PLAIN, "host_direct"});
}

static void plain_buffers_are_staged(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, run_rank, &(setting){PLAIN, "host_two_shot"});
    check_comms(CHECK_PROCESSES, 5, NULL, run_rank, &(setting){PLAIN, "host_two_shot"});
}

static void threads_need_no_staging(void)
{
    check_comms(CHECK_THREADS, 3, NULL, run_rank, &(setting){PLAIN, "host_direct"});
}

static void windows_need_no_staging(void)
{
    check_comms(CHECK_PROCESSES, 2, NULL, run_rank, &(setting){WINDOWS, "host_direct"});
}

static void windows_mix_with_plain_buffers(void)
{
    check_comms(CHECK_PROCESSES, 3, NULL, run_rank, &(setting){MIXED, "host_two_shot"});
}

int main(void)
{
    check_timeout(120);
    CHECK_RUN(one_rank_alone);
    CHECK_RUN(plain_buffers_are_staged);
    CHECK_RUN(threads_need_no_staging);
    CHECK_RUN(windows_need_no_staging);
    CHECK_RUN(windows_mix_with_plain_buffers);
}
