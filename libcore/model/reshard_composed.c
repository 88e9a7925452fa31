/* A reshard as uneven all-to-alls: those that fetch, and then those that relay. Each of the two phases has as many
 * rounds as keep its scratch memory small, and a round moves an equal share of every route. */
#include <stdlib.h>

#include "base/integer.h"
#include "model/reshard.h"

#define MIB (UINT64_C(1) << 20)
#define ROUND_IN_CACHE MIB
#define ROUND_ELSEWHERE (16 * MIB) /* a network's pipeline drains after each */
#define BYTES_PER_BLOCK (32 << 10)

/* Local copies between two buffers. On the GPU they are collected, and share launches. */
typedef struct copier {
    covey_model_run *run;
    const void *from;
    void *to;
    uint64_t bytes;
    covey_reshard_copy_arguments arguments;
} copier;

/* What a rank sends in a phase, or what it receives. */
typedef struct traffic {
    int side;            /* of the routes, that is this rank's */
    char *array;         /* on that side */
    covey_route *routes; /* for each peer */
    uint64_t *counts;    /* likewise, the bytes of this round */
    char *packed;        /* where those lie back to back */
    bool is_in_place;    /* that is in `array` */
} traffic;

typedef struct phase {
    covey_model_run *run;
    traffic sent, received;
    uint64_t round, rounds;
} phase;

typedef covey_route (*router)(const covey_reshard_plan *plan, int sender, int receiver);

static void begin_copies(copier *copies, covey_model_run *run, const void *from, void *to)
{
    copies->run = run;
    copies->from = from;
    copies->to = to;
    copies->bytes = 0;
    copies->arguments.from = (uintptr_t)from;
    copies->arguments.to = (uintptr_t)to;
    copies->arguments.routes.count = copies->arguments.routes.level_count = 0;
}

static covey_status flush_copies(copier *copies)
{
    if (copies->bytes != 0) {
        COVEY_TRY(covey_model_launch(copies->run, COVEY_KERNEL_RESHARD_COPY,
                                     covey_divide_up(copies->bytes, BYTES_PER_BLOCK), &copies->arguments));
    }
    begin_copies(copies, copies->run, copies->from, copies->to);
    return COVEY_OK;
}

static covey_status add_copy(copier *copies, const covey_route *route)
{
    if (!copies->run->on_gpu) {
        covey_route_copy(route, copies->from, copies->to);
        return COVEY_OK;
    }
    while (route->bytes != 0 && covey_route_encode(route, &copies->arguments.routes) == NULL) {
        COVEY_TRY(flush_copies(copies));
    }
    copies->bytes += route->bytes;
    return COVEY_OK;
}

static covey_route share_of(const phase *now, const traffic *flow, int peer)
{
    covey_route share = flow->routes[peer];
    covey_route_divide(&share, now->round, now->rounds);
    return share;
}

/* Counts the round's bytes, and finds where they lie back to back: in the array itself if they can. */
static covey_status lay_out(const phase *now, traffic *flow)
{
    uint64_t start = 0;
    uint64_t bytes = 0;
    uint64_t most = 0; /* in any round, so that the scratch memory grows only once */
    flow->is_in_place = true;
    for (int peer = 0; peer < now->run->size; peer++) {
        const covey_route share = share_of(now, flow, peer);
        flow->counts[peer] = share.bytes;
        most += covey_route_longest_share(flow->routes[peer].bytes, now->rounds);
        if (share.bytes != 0) {
            const uint64_t place = covey_route_place(&share, flow->side, share.first);
            start = bytes == 0 ? place : start;
            flow->is_in_place &= place == start + bytes && covey_route_is_dense(&share, flow->side);
            bytes += share.bytes;
        }
    }
    if (flow->is_in_place) {
        flow->packed = bytes != 0 ? flow->array + start : NULL;
        return COVEY_OK;
    }
    void *scratch = NULL;
    COVEY_TRY(covey_model_scratch(now->run, flow->side, most, &scratch));
    flow->packed = scratch;
    return COVEY_OK;
}

/* Packs what is sent, or unpacks what was received. */
static covey_status repack(const phase *now, const traffic *flow)
{
    if (flow->is_in_place) {
        return COVEY_OK;
    }
    const bool packs = flow->side == COVEY_FROM;
    copier copies;
    begin_copies(&copies, now->run, packs ? flow->array : flow->packed, packs ? flow->packed : flow->array);
    uint64_t place = 0;
    for (int peer = 0; peer < now->run->size; peer++) {
        covey_route share = share_of(now, flow, peer);
        covey_route_pack(&share, !flow->side, place);
        COVEY_TRY(add_copy(&copies, &share));
        place += share.bytes;
    }
    return flush_copies(&copies);
}

static covey_status run_round(phase *now)
{
    COVEY_TRY(lay_out(now, &now->sent));
    COVEY_TRY(lay_out(now, &now->received));
    COVEY_TRY(repack(now, &now->sent));
    COVEY_TRY(covey_model_collective(now->run, &(covey_model_step){.verb = COVEY_VERB_ALL_TO_ALL,
                                                                   .input = now->sent.packed,
                                                                   .output = now->received.packed,
                                                                   .type = COVEY_UINT8,
                                                                   .counts = now->sent.counts,
                                                                   .recv_counts = now->received.counts}));
    return repack(now, &now->received);
}

/* `busiest` is about the most bytes that any rank sends or receives. */
static covey_status run_phase(phase *now, const covey_reshard_plan *plan, router route_of, uint64_t busiest)
{
    const covey_model_run *run = now->run;
    for (int peer = 0; peer < run->size; peer++) {
        now->sent.routes[peer] = route_of(plan, run->rank, peer);
        now->received.routes[peer] = route_of(plan, peer, run->rank);
    }
    now->sent.routes[run->rank].bytes = now->received.routes[run->rank].bytes = 0;
    const bool in_cache = !run->on_gpu && covey_comm_host_count(run->comm) == 1;
    now->rounds = covey_larger(covey_divide_up(busiest, in_cache ? ROUND_IN_CACHE : ROUND_ELSEWHERE), 1);
    for (now->round = 0; now->round < now->rounds; now->round++) {
        COVEY_TRY(run_round(now));
    }
    return COVEY_OK;
}

static covey_status run_phases(phase *now, const covey_reshard_plan *plan)
{
    const covey_reshard_buffers *buffers = covey_reshard_plan_buffers(plan);
    const covey_reshard_summary *summary = covey_reshard_plan_summary(plan);
    now->sent.array = (char *)buffers->input;
    now->received.array = buffers->output;
    const uint64_t fan = covey_divide_up((uint64_t)summary->target_replicas, (uint64_t)summary->source_replicas);
    COVEY_TRY(
        run_phase(now, plan, covey_reshard_plan_fetch, covey_larger(summary->most_wanted, summary->most_held * fan)));

    const covey_route kept = covey_reshard_plan_fetch(plan, now->run->rank, now->run->rank);
    copier copies;
    begin_copies(&copies, now->run, buffers->input, buffers->output);
    COVEY_TRY(add_copy(&copies, &kept));
    COVEY_TRY(flush_copies(&copies));
    if (summary->most_relayers == 1) {
        return COVEY_OK;
    }
    covey_model_name_algorithm(now->run, "relayed");
    now->sent.array = buffers->output;
    return run_phase(now, plan, covey_reshard_plan_relay, summary->most_wanted);
}

covey_status covey_reshard_compose(covey_model_run *run, const covey_reshard_plan *plan)
{
    if (run->on_gpu) { /* loads the kernel, before any step makes the stream wait */
        COVEY_TRY(covey_model_launch(run, COVEY_KERNEL_RESHARD_COPY, 0, NULL));
    }
    const size_t size = (size_t)run->size;
    covey_route *routes = calloc(2 * size, sizeof(covey_route) + sizeof(uint64_t));
    if (routes == NULL) {
        return covey_fail_memory();
    }
    uint64_t *counts = (uint64_t *)(routes + 2 * size);
    phase now = {.run = run,
                 .sent = {.side = COVEY_FROM, .routes = routes, .counts = counts},
                 .received = {.side = COVEY_TO, .routes = routes + size, .counts = counts + size}};
    const covey_status status = run_phases(&now, plan);
    free(routes);
    return status;
}
