/* Chooses a norm's kernel, from facts that all ranks share, and fills in its argument. */
#include "base/integer.h"
#include "collective/gpu_staging.h"
#include "collective/gpu_team.h"
#include "covey_models.h"
#include "kernels/norm_arguments.h"
#include "model/norm.h"

#define STRIP_PACKETS (COVEY_NORM_STRIP_BYTES / sizeof(covey_device_packet))

/* Up to here one quick hop beats two on four ranks, though it sends twice as much. */
#define QUICK_STRIPS 128

_Static_assert(COVEY_MAX_HIDDEN * sizeof(float) <= (size_t)COVEY_NORM_MAX_STRIPS * COVEY_NORM_STRIP_BYTES,
               "the kernels must have room for the longest row");

/* In the order of each type's rows in the catalogue, where all but the last are followed by their regular kind. Then
 * come the quick kernel, and its kind for a pair. */
typedef enum method { ONE_HOP, TWO_HOPS, PAIR, LARGE, LOCAL } method;

static covey_builtin kernel_of(covey_type type, method way, bool is_regular)
{
    const covey_builtin first = type == COVEY_FLOAT16    ? COVEY_KERNEL_NORM_ONE_HOP_FLOAT16
                                : type == COVEY_BFLOAT16 ? COVEY_KERNEL_NORM_ONE_HOP_BFLOAT16
                                                         : COVEY_KERNEL_NORM_ONE_HOP_FLOAT32;
    return first + 2 * (covey_builtin)way + is_regular;
}

static covey_builtin quick_kernel_of(covey_type type, int ranks)
{
    return kernel_of(type, LOCAL, false) + 1 + (ranks == 2);
}

/* The exponent of the least power of two that is no less. */
static unsigned bits_for(uint64_t count)
{
    unsigned bits = 0;
    while (UINT64_C(1) << bits < count) {
        bits++;
    }
    return bits;
}

static covey_norm_arguments describe(const covey_norm *norm)
{
    covey_norm_arguments arguments = {.input = (uintptr_t)norm->input,
                                      .residual = (uintptr_t)norm->residual,
                                      .weight = (uintptr_t)norm->weight,
                                      .output = (uintptr_t)norm->output,
                                      .scale = (uintptr_t)norm->scale,
                                      .token_scales = (uintptr_t)norm->token_scales,
                                      .tokens = (unsigned)norm->tokens,
                                      .hidden = (unsigned)norm->hidden,
                                      .row_bytes = (unsigned)covey_norm_row_bytes(norm),
                                      .output_type = (int)norm->output_type,
                                      .eps = norm->eps};
    arguments.strips = (unsigned)covey_divide_up(arguments.row_bytes, COVEY_NORM_STRIP_BYTES);
    arguments.span_bits = bits_for(arguments.strips);
    const uint64_t all = arguments.input | arguments.residual | arguments.weight | arguments.output;
    arguments.flags = (all | arguments.row_bytes) % sizeof(covey_device_packet) != 0 ? COVEY_NORM_RAGGED : 0;
    return arguments;
}

/* A row is one block's work. Short ones fill at least a quarter of its warps. */
static uint64_t useful_blocks(const covey_norm_arguments *arguments)
{
    return covey_smaller(arguments->tokens, covey_divide_up((uint64_t)arguments->tokens << arguments->span_bits,
                                                            COVEY_NORM_TILE_STRIPS / 4));
}

covey_status covey_norm_prepare_on_gpu(covey_model_run *run, const covey_norm *norm)
{
    return covey_model_launch(run, kernel_of(norm->type, LOCAL, false), 0, NULL);
}

covey_status covey_norm_finish_on_gpu(covey_model_run *run, const covey_norm *norm)
{
    covey_norm_arguments arguments = describe(norm);
    return covey_model_launch(run, kernel_of(norm->type, LOCAL, false), useful_blocks(&arguments), &arguments);
}

static bool has_regular_rows(const covey_norm_arguments *arguments)
{
    return arguments->row_bytes % COVEY_NORM_STRIP_BYTES == 0 && arguments->strips <= COVEY_NORM_TILE_STRIPS;
}

/* As far as the facts that all ranks share can tell. */
static bool may_be_quick(const covey_model_run *run, const covey_norm_arguments *arguments)
{
    const covey_gpu_team *team = run->gpu->team;
    return run->size > 1 && run->size <= COVEY_NORM_QUICK_RANKS && team->direct && !team->stepped &&
           arguments->tokens != 0 && has_regular_rows(arguments);
}

static method choose(const covey_model_run *run, const covey_norm_arguments *arguments)
{
    const covey_gpu_team *team = run->gpu->team;
    const uint64_t peers = (uint64_t)run->size - 1;
    const uint64_t strips = (uint64_t)arguments->tokens * arguments->strips;
    if (peers == 0 || strips == 0) {
        return ONE_HOP;
    }
    const uint64_t limit = covey_comm_settings(run->comm)->gpu_small_limit;
    uint64_t room = team->layout->peer_packets / STRIP_PACKETS;
    if (limit != 0) {
        room = covey_smaller(room, covey_divide_up(limit / peers, COVEY_NORM_STRIP_BYTES));
    }
    if (peers == 1) {
        return strips <= room ? ONE_HOP : PAIR;
    }
    const bool fits_two_hops = run->size <= COVEY_NORM_TILE_STRIPS && 2 * covey_divide_up(strips, peers + 1) <= room;
    /* At a gate, a stage costs a context switch. */
    if (strips <= room && (team->gated || !fits_two_hops || (strips <= QUICK_STRIPS && may_be_quick(run, arguments)))) {
        return ONE_HOP;
    }
    return fits_two_hops ? TWO_HOPS : LARGE;
}

/* Whether this rank may use the quicker kind of kernel. */
static bool is_regular(const covey_model_run *run, const covey_norm_arguments *arguments, method way)
{
    return !(arguments->flags & COVEY_NORM_RAGGED) && has_regular_rows(arguments) && (way != ONE_HOP || run->size == 2);
}

/* Returns how many blocks the quick kernel needs for one hop, or 0 if this rank cannot use it. */
static uint64_t plan_quick(const covey_model_run *run, covey_norm_arguments *arguments)
{
    const uint64_t packets = (uint64_t)arguments->tokens * arguments->strips * STRIP_PACKETS;
    const uint64_t echoes = (uint64_t)arguments->tokens * 2 * COVEY_NORM_TILE_STRIPS;
    if (!may_be_quick(run, arguments) || (arguments->flags & COVEY_NORM_RAGGED) ||
        packets + echoes > run->gpu->team->layout->peer_packets) {
        return 0;
    }
    /* A row that fits a block stays whole, and a longer one is best spread over half of each block's warps. */
    const unsigned row_bits = arguments->span_bits + 1, block_bits = bits_for(COVEY_NORM_TILE_STRIPS);
    for (unsigned bits = row_bits > block_bits ? block_bits - 1 : row_bits; bits <= block_bits; bits++) {
        const uint64_t blocks = covey_divide_up((uint64_t)arguments->tokens << row_bits, UINT64_C(1) << bits);
        if (covey_model_blocks(run, blocks) == blocks) {
            arguments->warp_bits = bits;
            return blocks;
        }
    }
    return 0;
}

/* Chunks of even size, each at most what one half of that much staging holds. */
static unsigned chunk_rows(const covey_norm_arguments *arguments, uint64_t ranks, uint64_t half_bytes, bool is_direct)
{
    const uint64_t strips = half_bytes / COVEY_NORM_STRIP_BYTES / ranks * ranks;
    const uint64_t most = covey_larger(strips / arguments->strips, 1) * (is_direct ? ranks : 1);
    return (unsigned)covey_divide_up(arguments->tokens, covey_divide_up(arguments->tokens, most));
}

/* Returns the last stage, if the call stages its input. `agree` in kernels/norm_large.cu mirrors this. */
static unsigned plan_large(covey_model_run *run, const covey_norm *norm, method way, covey_norm_arguments *arguments)
{
    const covey_gpu_team *team = run->gpu->team;
    const uint64_t bytes = norm->tokens * arguments->row_bytes;
    const uint64_t halves[] = {team->layout->spare_bytes / 2,
                               covey_smaller(team->live_bytes, COVEY_GPU_STAGING_BYTES / 2)};
    for (int large = 0; large < 2; large++) {
        arguments->chunk_rows[large][false] = chunk_rows(arguments, (uint64_t)run->size, halves[large], false);
        arguments->chunk_rows[large][true] =
            way == PAIR ? arguments->tokens : chunk_rows(arguments, (uint64_t)run->size, halves[large], true);
    }
    /* A pair that reads each other's input waits for a receipt for each row, within one stage. */
    const bool may_offer = way == LARGE || (!team->stepped && norm->tokens <= team->layout->peer_packets);
    if (may_offer && arguments->input % sizeof(covey_device_packet) == 0) {
        arguments->input_reference = covey_gpu_reference(run->gpu, -1, norm->input, bytes);
    }
    if (2 * bytes * (uint64_t)team->sharers > run->gpu->device->identity.l2_bytes / 2) {
        arguments->flags |= COVEY_NORM_STREAMING;
    }
    covey_model_name_algorithm(run, arguments->input_reference != 0 ? "direct"
                                    : team->direct                  ? "staged"
                                                                    : "host-staged");
    const uint64_t chunks = covey_divide_up(norm->tokens, arguments->chunk_rows[team->keeps_staging][false]);
    return (unsigned)chunks + (way == PAIR ? 1 : 2);
}

covey_status covey_norm_fuse(covey_model_run *run, const covey_norm *norm)
{
    covey_norm_arguments arguments = describe(norm);
    arguments.rank_divider = (unsigned)covey_divide_up(UINT64_C(1) << 32, (uint64_t)run->size);
    arguments.share_bits = bits_for(covey_divide_up(arguments.strips, (uint64_t)run->size));
    const method way = choose(run, &arguments);
    uint64_t useful = useful_blocks(&arguments);
    covey_model_fusion fusion = {.kernel = kernel_of(norm->type, way, is_regular(run, &arguments, way)),
                                 .arguments = &arguments};
    if (way == ONE_HOP || way == TWO_HOPS) {
        fusion.last_stage = way == ONE_HOP ? 1 : 2;
        covey_model_name_algorithm(run, way == ONE_HOP ? "one-hop" : "two-hop");
        const uint64_t quick_blocks = way == ONE_HOP ? plan_quick(run, &arguments) : 0;
        if (quick_blocks != 0) {
            fusion.kernel = quick_kernel_of(norm->type, run->size);
            useful = quick_blocks;
        }
        useful += run->size > 1 && !run->gpu->team->stepped; /* a block with only the greetings to await */
    } else {
        fusion.last_stage = plan_large(run, norm, way, &arguments);
        useful = covey_smaller(useful, run->gpu->team->layout->peer_packets); /* each block may send a receipt */
    }
    fusion.blocks = covey_model_blocks(run, useful);
    return covey_model_fuse(run, &fusion);
}
