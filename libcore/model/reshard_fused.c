/* The host's side of kernels/reshard.cu. */
#include <string.h>

#include "base/integer.h"
#include "base/types.h"
#include "collective/gpu_plan.h"
#include "collective/gpu_staging.h"
#include "collective/gpu_team.h"
#include "model/reshard.h"

#define BYTES_PER_BLOCK (32 << 10) /* a tile for each warp */

_Static_assert(sizeof(covey_reshard_arguments) <= 4096, "the most that a kernel takes");

typedef struct load {
    unsigned routes, levels, slots;
    uint64_t sent, received; /* both count what the rank keeps */
} load;

/* All ranks' routes, from which they all draw the same conclusions. */
typedef struct survey {
    load loads[COVEY_DEVICE_MAX_RANKS];
    unsigned char slots[COVEY_DEVICE_MAX_RANKS]; /* this rank's, in each peer's staging */
    unsigned crossings;                          /* the routes between two ranks */
    uint64_t longest;                            /* of those */
    load most;
} survey;

static void note_route(survey *all, const covey_route *route, int sender, int receiver)
{
    load *from = &all->loads[sender];
    load *to = &all->loads[receiver];
    from->sent += route->bytes;
    to->received += route->bytes;
    from->routes++;
    from->levels += (unsigned)route->level_count;
    if (sender != receiver) {
        to->routes++;
        to->levels += (unsigned)route->level_count;
        to->slots++;
        all->crossings++;
        all->longest = covey_larger(all->longest, route->bytes);
    }
}

static void take_survey(const covey_model_run *run, const covey_reshard_plan *plan, survey *all)
{
    memset(all, 0, sizeof *all);
    for (int sender = 0; sender < run->size; sender++) {
        for (int receiver = 0; receiver < run->size; receiver++) {
            const covey_route route = covey_reshard_plan_fetch(plan, sender, receiver);
            if (sender == run->rank) {
                all->slots[receiver] = (unsigned char)all->loads[receiver].slots;
            }
            if (route.bytes != 0) {
                note_route(all, &route, sender, receiver);
            }
        }
    }
    for (int rank = 0; rank < run->size; rank++) {
        const load *each = &all->loads[rank];
        all->most = (load){.routes = (unsigned)covey_larger(all->most.routes, each->routes),
                           .levels = (unsigned)covey_larger(all->most.levels, each->levels),
                           .slots = (unsigned)covey_larger(all->most.slots, each->slots),
                           .sent = covey_larger(all->most.sent, each->sent),
                           .received = covey_larger(all->most.received, each->received)};
    }
}

/* Returns whether there was anything to add. The survey has shown that it fits. */
static bool add_route(covey_reshard_routes *routes, covey_route route, covey_reshard_way way, int peer, unsigned slot)
{
    covey_reshard_route *added = route.bytes != 0 ? covey_route_encode(&route, routes) : NULL;
    if (added != NULL) {
        added->way = (unsigned char)way;
        added->peer = (unsigned char)peer;
        added->slot = (unsigned char)slot;
    }
    return added != NULL;
}

static void list_routes(const covey_model_run *run, const covey_reshard_plan *plan, const survey *all,
                        covey_reshard_routes *routes)
{
    /* Each rank starts at another peer, so that at any moment they use different links. */
    for (int distance = 1; distance < run->size; distance++) {
        const int peer = (run->rank + distance) % run->size;
        add_route(routes, covey_reshard_plan_fetch(plan, run->rank, peer), COVEY_RESHARD_SEND, peer, all->slots[peer]);
    }
    unsigned slot = 0;
    for (int peer = 0; peer < run->size; peer++) {
        if (peer != run->rank) {
            slot +=
                add_route(routes, covey_reshard_plan_fetch(plan, peer, run->rank), COVEY_RESHARD_RECEIVE, peer, slot);
        }
    }
    add_route(routes, covey_reshard_plan_fetch(plan, run->rank, run->rank), COVEY_RESHARD_KEEP, run->rank, 0);
}

static covey_reshard_pipeline pipeline_of(const survey *all, uint64_t room_for_route)
{
    const uint64_t slot_bytes = covey_larger(room_for_route / 2 / COVEY_KERNEL_GRAIN, 1) * COVEY_KERNEL_GRAIN;
    return (covey_reshard_pipeline){.chunks = (unsigned)covey_larger(covey_divide_up(all->longest, slot_bytes), 1),
                                    .slot_bytes = (unsigned)slot_bytes};
}

static void plan_pipelines(const covey_model_run *run, const survey *all, covey_reshard_pipeline pipelines[2])
{
    const covey_gpu_team *team = run->gpu->team;
    const uint64_t slots = covey_larger(all->most.slots, 1);
    /* On one GPU, ranks that receive little leave their share of its cache to the others. */
    const uint64_t live = team->sharers == run->size
                              ? team->live_bytes * (uint64_t)run->size / covey_larger(all->crossings, 1)
                              : team->live_bytes / slots;
    pipelines[0] = pipeline_of(all, team->layout->spare_bytes / slots);
    pipelines[1] = pipeline_of(all, covey_smaller(live, COVEY_GPU_STAGING_BYTES / slots));
}

static void offer_buffers(covey_model_run *run, const covey_reshard_buffers *buffers,
                          covey_reshard_arguments *arguments)
{
    const covey_gpu *gpu = run->gpu;
    const covey_operation operation = {.verb = COVEY_VERB_RESHARD,
                                       .input = buffers->input,
                                       .output = buffers->output,
                                       .input_bytes = buffers->input_bytes,
                                       .output_bytes = buffers->output_bytes};
    uint64_t input = 0;
    uint64_t output = 0;
    arguments->flags = covey_gpu_expose(gpu, &operation, &input, &output);
    arguments->input_reference = input;
    arguments->output_reference = output;
    const bool is_shared = input != 0 || output != 0 || run->size == 1;
    covey_model_name_algorithm(run, is_shared ? "direct" : gpu->team->direct ? "staged" : "host-staged");
    const uint64_t touched = (buffers->input_bytes + buffers->output_bytes) * (uint64_t)gpu->team->sharers;
    if (touched > gpu->device->identity.l2_bytes / 2) {
        arguments->flags |= COVEY_KERNEL_STREAMING;
    }
}

covey_status covey_reshard_fuse(covey_model_run *run, const covey_reshard_plan *plan, bool *fits)
{
    survey all;
    take_survey(run, plan, &all);
    *fits = all.most.routes <= COVEY_RESHARD_ROUTES && all.most.levels <= COVEY_RESHARD_LEVELS;
    if (!*fits) {
        return COVEY_OK;
    }
    const covey_reshard_buffers *buffers = covey_reshard_plan_buffers(plan);
    covey_reshard_arguments arguments = {.input = (uintptr_t)buffers->input,
                                         .output = (uintptr_t)buffers->output,
                                         .output_bytes = buffers->output_bytes,
                                         .type = (unsigned char)covey_type_real(buffers->type),
                                         .prefers_pushing = all.most.sent <= all.most.received};
    offer_buffers(run, buffers, &arguments);
    plan_pipelines(run, &all, arguments.pipelines);
    list_routes(run, plan, &all, &arguments.routes);

    const covey_gpu_team *team = run->gpu->team;
    const bool is_direct = team->one_context && team->direct; /* there every buffer is exposed */
    /* The grid is the least that any rank offers, so an idle rank offers as much as the busiest. */
    const uint64_t useful = covey_divide_up(covey_larger(all.most.sent, all.most.received), BYTES_PER_BLOCK);
    return covey_model_fuse(
        run,
        &(covey_model_fusion){.kernel = COVEY_KERNEL_RESHARD,
                              .arguments = &arguments,
                              .blocks = covey_model_blocks(run, useful),
                              .last_stage = (is_direct ? 1 : arguments.pipelines[team->keeps_staging].chunks) + 1});
}
