/* A chunk takes time inside the host, on the wire, and waiting for rounds to end. The first chunk pays all three, and
 * each later one the largest, with the waiting shared among the chunks that are under way.
 *
 * Ranks must choose alike on any processor and in any rounding mode, so times are whole picoseconds.
 */
#include "collective/cost.h"

#include "base/integer.h"
#include "collective/advice.h"
#include "collective/cluster_gpu_letters.h"
#include "collective/exchange.h"

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define MICROSECOND ((uint64_t)1000000)
#define MEGA ((uint64_t)1000000)
#define GIGA ((uint64_t)1000000000)

#define PAIR_CHUNK_BYTES (16 * MIB)
#define MOST_BUTTERFLY_BYTES (256 * KIB) /* beyond two hosts, where it sends more than a ring */
#define LEAST_SLICE_BYTES ((uint64_t)256)
#define MEMORY_RATE (8 * GIGA) /* what one core copies or combines */
#define BLOCK_RATE (16 * GIGA) /* what a thread block moves in an all-reduce of plain memory, on an H100 */
#define GPU_COPY_RATE (1000 * GIGA)

/* What one core moves through sockets each way, and that if its share of a chunk stays in its cache. */
#define TCP_RATE (2300 * MEGA)
#define TCP_CACHED_RATE (2750 * MEGA)
#define TCP_CACHED_SHARE MIB

enum { BLOCKS_WITHIN_HOST = 32, LETTER_BLOCKS = 8, LETTER_CHUNKS_AT_ONCE = 4 };

#define PATTERN_NAME(suffix, name) name,
const char *const covey_pattern_names[] = {COVEY_PATTERNS(PATTERN_NAME) NULL};

/* What the busiest host of a lane does for one chunk. */
typedef struct traffic {
    uint64_t rounds, messages, bytes, combined;
    uint64_t spreading_rounds; /* those among them that end in no combining, though the call reduces */
} traffic;

typedef struct priced {
    covey_estimate estimate;
    uint64_t time;
} priced;

static uint64_t time_for(uint64_t bytes, uint64_t rate)
{
    return bytes * MEGA / covey_larger(rate / MEGA, 1);
}

static uint64_t multiply(uint64_t left, uint64_t right)
{
    uint64_t product = 0;
    return __builtin_mul_overflow(left, right, &product) ? UINT64_MAX : product;
}

static uint64_t pieces_of(const covey_planner *planner, const covey_question *question)
{
    return covey_verb_has_pieces(question->verb) ? (uint64_t)planner->layout->size : 1;
}

uint64_t covey_question_bytes(const covey_planner *planner, const covey_question *question)
{
    return multiply(question->count, question->element_size * pieces_of(planner, question));
}

bool covey_verb_can_use(covey_verb verb, covey_pattern pattern, bool allows_any_order)
{
    switch (verb) {
    case COVEY_VERB_ALL_REDUCE:
        return true;
    case COVEY_VERB_BARRIER:
        return pattern == COVEY_PATTERN_BUTTERFLY;
    case COVEY_VERB_ALL_TO_ALL:
    case COVEY_VERB_GATHER:
    case COVEY_VERB_SCATTER:
        return pattern == COVEY_PATTERN_DIRECT;
    default:
        if (pattern == COVEY_PATTERN_RING) {
            return allows_any_order || !covey_verb_reduces(verb);
        }
        return pattern == COVEY_PATTERN_TREE ? !covey_verb_has_pieces(verb) : pattern != COVEY_PATTERN_BUTTERFLY;
    }
}

static bool can_use(const covey_planner *planner, covey_verb verb, covey_pattern pattern)
{
    return covey_verb_can_use(verb, pattern, planner->allows_any_order);
}

int covey_cost_most_lanes(const covey_planner *planner, const covey_question *question)
{
    const covey_layout *layout = planner->layout;
    if (covey_verb_has_pairs(question->verb)) {
        const bool has_rails = question->verb == COVEY_VERB_ALL_TO_ALL && !question->is_uneven &&
                               layout->most_local == layout->fewest_local;
        return has_rails ? layout->most_local : 1;
    }
    return question->verb == COVEY_VERB_BARRIER ? 1 : layout->fewest_local;
}

/* One pass over a lane's vector, which reduces it or spreads it. */
static traffic pass_of(covey_pattern pattern, uint64_t hosts, uint64_t bytes)
{
    const uint64_t levels = 64 - (uint64_t)__builtin_clzll((hosts - 1) | 1);
    const uint64_t most = bytes - bytes / hosts;
    const uint64_t top = (uint64_t)1 << (levels - 1);
    /* The hosts of a short last group each serve several of the group before. */
    const uint64_t turns = covey_divide_up(top, covey_larger(hosts - top, 1));
    const bool is_whole = hosts == 2 * top;
    switch (pattern) {
    case COVEY_PATTERN_DIRECT: /* many senders crowd a switch's port */
        return (traffic){1, hosts - 1, most + most * (levels - 1) / 32, most, 0};
    case COVEY_PATTERN_RING:
        return (traffic){hosts - 1, hosts - 1, most, most, 0};
    case COVEY_PATTERN_LOGARITHMIC:
        return (traffic){levels, is_whole ? levels : levels + hosts / 2, is_whole ? most : most + bytes / 2, most, 0};
    case COVEY_PATTERN_TREE:
        return (traffic){levels, levels, levels * bytes, levels * bytes, 0};
    default:
        return (traffic){levels, levels - 1 + turns, (levels - 1 + turns) * bytes, levels * bytes, 0};
    }
}

static traffic add(traffic reducing, traffic spreading)
{
    return (traffic){reducing.rounds + spreading.rounds, reducing.messages + spreading.messages,
                     reducing.bytes + spreading.bytes, reducing.combined, spreading.rounds};
}

static traffic traffic_of(const covey_planner *planner, covey_verb verb, const covey_choice *choice, uint64_t bytes)
{
    const uint64_t hosts = (uint64_t)planner->layout->host_count;
    const covey_pattern pattern = choice->pattern;
    if (covey_verb_has_pairs(verb)) {
        const uint64_t peers = choice->lanes > 1 ? hosts - 1 : (uint64_t)planner->layout->size - 1;
        return (traffic){1, peers, bytes - bytes / hosts, 0, 0};
    }
    const uint64_t share = bytes / (uint64_t)choice->lanes;
    const traffic pass = pass_of(pattern, hosts, share);
    const traffic direct = pass_of(COVEY_PATTERN_DIRECT, hosts, share);
    if (verb == COVEY_VERB_ALL_REDUCE && pattern != COVEY_PATTERN_BUTTERFLY) {
        return add(pattern == COVEY_PATTERN_RING && !planner->allows_any_order ? direct : pass, pass);
    }
    if ((verb != COVEY_VERB_REDUCE && verb != COVEY_VERB_BROADCAST) || pattern == COVEY_PATTERN_TREE) {
        return pass;
    }
    return pattern == COVEY_PATTERN_RING ? (traffic){hosts - 1, 1, share, share, 0} : add(pass, direct);
}

static uint64_t local_rate(const covey_planner *planner, const covey_question *question, int blocks)
{
    return question->on_gpu ? covey_smaller(planner->facts.gpu_rate, (uint64_t)blocks * BLOCK_RATE) : MEMORY_RATE;
}

static uint64_t local_time(const covey_planner *planner, const covey_question *question, const covey_choice *choice,
                           uint64_t bytes)
{
    const uint64_t ranks = (uint64_t)planner->layout->most_local;
    const uint64_t start = question->on_gpu ? 6 * MICROSECOND : MICROSECOND;
    if (ranks == 1) {
        return start;
    }
    /* A carrier takes its share from each of the others, or gives it to them. */
    const uint64_t stages = covey_verb_has_pieces(question->verb) || question->verb == COVEY_VERB_BROADCAST ? 1 : 2;
    return stages * (start + time_for(bytes / (uint64_t)choice->lanes * (ranks - 1),
                                      local_rate(planner, question, choice->blocks)));
}

static covey_way way_of(const covey_facts *facts, uint64_t share, uint64_t message_bytes)
{
    if (share <= COVEY_COST_MOST_SHUTTLED) {
        return COVEY_WAY_SMALL;
    }
    if (facts->has_gpu_direct) {
        return message_bytes > COVEY_EXCHANGE_SMALL ? COVEY_WAY_DIRECT : COVEY_WAY_STAGED_FOR_GPU;
    }
    return facts->may_combine_on_gpu && share >= COVEY_COST_LEAST_FOR_GPU ? COVEY_WAY_STAGED_FOR_GPU : COVEY_WAY_STAGED;
}

/* What a stream spends on a chunk beside its stages: filling and emptying the slot, meeting the proxy, and combining.
 * The microseconds were measured on an H200. */
static uint64_t stream_time(const covey_facts *facts, covey_verb verb, covey_way way, uint64_t copied,
                            const traffic *each)
{
    if (way == COVEY_WAY_NONE) {
        return 0;
    }
    const uint64_t rate = way == COVEY_WAY_DIRECT ? GPU_COPY_RATE : facts->pcie_rate;
    const uint64_t time = (way == COVEY_WAY_SMALL ? 4 : 12) * MICROSECOND + time_for(copied, rate);
    if (way < COVEY_WAY_STAGED_FOR_GPU || !covey_verb_reduces(verb)) {
        return time;
    }
    return time + (each->rounds - each->spreading_rounds) * 15 * MICROSECOND + time_for(each->combined, rate);
}

static uint64_t latency_of(const covey_facts *facts)
{
    return (facts->has_rdma ? 3 : 10) * MICROSECOND;
}

/* Of one rank, which has `share` bytes of a chunk. */
static uint64_t network_rate(const covey_facts *facts, const covey_question *question, uint64_t share)
{
    const uint64_t tcp_rate = !question->on_gpu && share <= TCP_CACHED_SHARE ? TCP_CACHED_RATE : TCP_RATE;
    const uint64_t rate = facts->has_rdma ? facts->nic_rate : covey_smaller(facts->nic_rate, tcp_rate);
    return question->on_gpu ? covey_smaller(rate, facts->pcie_rate) : rate;
}

static priced price(const covey_planner *planner, const covey_question *question, covey_pattern pattern, int lanes,
                    uint64_t chunk_bytes)
{
    const covey_facts *facts = &planner->facts;
    const uint64_t pieces = pieces_of(planner, question);
    const uint64_t slice_bytes = covey_larger(chunk_bytes / pieces / LEAST_SLICE_BYTES, 1) * LEAST_SLICE_BYTES;
    covey_choice choice = {pattern, lanes, covey_larger(slice_bytes / question->element_size, 1), 0};
    const uint64_t bytes = covey_smaller(question->count, choice.slice) * question->element_size * pieces;
    const uint64_t chunks = covey_larger(covey_divide_up(question->count, choice.slice), 1);
    choice.blocks =
        question->on_gpu ? (int)covey_smaller(COVEY_COST_MOST_BLOCKS, covey_larger(bytes / (64 * KIB), 1)) : 0;

    const traffic each = traffic_of(planner, question->verb, &choice, bytes);
    const uint64_t share = covey_verb_has_pairs(question->verb) ? bytes : bytes / (uint64_t)lanes;
    const uint64_t senders =
        question->verb == COVEY_VERB_ALL_TO_ALL ? (uint64_t)planner->layout->most_local : (uint64_t)lanes;
    const uint64_t rate =
        covey_smaller(network_rate(facts, question, share), facts->nic_rate * (uint64_t)facts->nic_count / senders);
    const uint64_t message_bytes = each.bytes / covey_larger(each.messages, 1);
    const uint64_t trips = message_bytes > COVEY_EXCHANGE_SMALL ? 3 : 1;
    const uint64_t latency = latency_of(facts);
    const uint64_t overhead = facts->has_rdma ? MICROSECOND / 2 : 5 * MICROSECOND;
    const covey_way way = question->on_gpu ? way_of(facts, share, message_bytes) : COVEY_WAY_NONE;
    const bool cpu_combines = covey_verb_reduces(question->verb) && way < COVEY_WAY_STAGED_FOR_GPU;
    const bool is_lopsided = question->verb == COVEY_VERB_ALL_GATHER || question->verb == COVEY_VERB_REDUCE_SCATTER;
    const uint64_t copied = share + share / (is_lopsided ? (uint64_t)planner->layout->host_count : 1);

    /* One thread works a rank's sockets and combines, but a NIC that does RDMA works beside it. */
    const uint64_t moving = time_for(each.bytes, rate);
    const uint64_t working =
        each.messages * trips * overhead + (cpu_combines ? time_for(each.combined, MEMORY_RATE) : 0);
    const uint64_t wire = moving + working;
    /* Nobody waits for a write's receipt, which is its third trip. The host waits for its slowest lane. */
    const uint64_t wait = each.rounds * covey_smaller(trips, 2) * latency + (uint64_t)(lanes - 1) * latency / 16;
    const uint64_t local =
        local_time(planner, question, &choice, bytes) + stream_time(facts, question->verb, way, copied, &each);
    /* On host memory, the thread that works the sockets runs the stages too. */
    const uint64_t busy = facts->has_rdma ? covey_larger(moving, working) : question->on_gpu ? wire : wire + local;
    const uint64_t first = local + wire + wait;
    const uint64_t later = covey_larger(covey_larger(local, busy), first / COVEY_SCHEDULE_DEPTH);
    const uint64_t time = first + covey_smaller(multiply(chunks - 1, later), UINT64_MAX - first);
    return (priced){{choice, COVEY_REASON_MODEL, way, (double)time * 1e-12, (double)local * 1e-12, (double)wire * 1e-12,
                     (double)wait * 1e-12, message_bytes},
                    time};
}

static priced best_for(const covey_planner *planner, const covey_question *question, covey_pattern pattern)
{
    const int most = covey_cost_most_lanes(planner, question);
    if (covey_verb_has_pairs(question->verb)) {
        return price(planner, question, pattern, most, PAIR_CHUNK_BYTES);
    }
    /* Over RDMA, ranks that would have to share a NIC leave it to the nearest. */
    const int nics = planner->facts.nic_count;
    const int lanes = planner->facts.has_rdma && nics < most ? nics : most;
    /* A lane's share of a chunk should stay in the cache, unless that would cut it into crumbs. With GPUDirect
     * the CPU never sees it. */
    const bool is_direct = question->on_gpu && planner->facts.has_gpu_direct;
    const uint64_t share = is_direct ? 16 * MIB : covey_smaller(16 * MIB, (uint64_t)planner->layout->host_count * MIB);
    const uint64_t largest = covey_smaller(share * (uint64_t)lanes, COVEY_COST_MOST_CHUNK);
    priced best = price(planner, question, pattern, lanes, largest);
    const priced alone = lanes > 1 ? price(planner, question, pattern, 1, share) : best;
    best = alone.time <= best.time ? alone : best;
    /* The threads of TCP work side by side only on a share of several stripes. */
    const uint64_t least = question->on_gpu && !planner->facts.has_rdma ? (uint64_t)lanes * MIB : 0;
    for (uint64_t chunk = largest / 2; chunk >= covey_larger(largest / 8, least); chunk /= 2) {
        if (chunk < covey_question_bytes(planner, question)) {
            const priced smaller = price(planner, question, pattern, lanes, chunk);
            best = smaller.time < best.time ? smaller : best;
        }
    }
    return best;
}

bool covey_cost_of(const covey_planner *planner, const covey_question *question, covey_pattern pattern,
                   covey_estimate *best)
{
    if (!can_use(planner, question->verb, pattern)) {
        return false;
    }
    *best = best_for(planner, question, pattern).estimate;
    return true;
}

covey_estimate covey_cost_vary(const covey_planner *planner, const covey_question *question, covey_pattern pattern,
                               int lanes, uint64_t chunk_bytes)
{
    return price(planner, question, pattern, lanes, chunk_bytes).estimate;
}

/* On GPU memory a chunk holds its place from the receiver's credit until it has been copied out: five trips, and a
 * meeting with a kernel and a copy at each end. */
double covey_cost_of_send(const covey_planner *planner, const covey_question *question, covey_way *way)
{
    const covey_facts *facts = &planner->facts;
    const uint64_t whole = covey_question_bytes(planner, question);
    const uint64_t bytes = covey_smaller(whole, question->on_gpu ? COVEY_LETTER_CHUNK : COVEY_COST_MOST_CHUNK);
    const bool is_written = bytes > COVEY_EXCHANGE_SMALL;
    const uint64_t wire = time_for(bytes, network_rate(facts, question, UINT64_MAX));
    const double later_chunks = bytes > 0 ? (double)(whole - bytes) / (double)bytes : 0;
    if (!question->on_gpu) {
        *way = COVEY_WAY_NONE;
        return ((double)((is_written ? 3 : 1) * latency_of(facts) + wire) + later_chunks * (double)wire) * 1e-12;
    }
    *way = facts->has_gpu_direct && is_written ? COVEY_WAY_DIRECT : COVEY_WAY_STAGED;
    const uint64_t blocks_rate = LETTER_BLOCKS * BLOCK_RATE;
    const uint64_t copy =
        time_for(bytes, *way == COVEY_WAY_DIRECT ? blocks_rate : covey_smaller(blocks_rate, facts->pcie_rate));
    const uint64_t first = (is_written ? 5 : 1) * latency_of(facts) + 2 * (4 * MICROSECOND + copy) + wire;
    const uint64_t later = covey_larger(covey_larger(wire, copy), first / LETTER_CHUNKS_AT_ONCE);
    return ((double)first + later_chunks * (double)later) * 1e-12;
}

/* As if every link were busy at its nominal rate. */
double covey_cost_within_host(const covey_planner *planner, const covey_question *question)
{
    const double ranks = planner->layout->most_local;
    const covey_verb verb = question->verb;
    const double passes = verb == COVEY_VERB_ALL_REDUCE ? 2 * (ranks - 1) / ranks
                          : covey_verb_has_pieces(verb) ? (ranks - 1) / ranks
                                                        : 1;
    const double rate = (double)local_rate(planner, question, BLOCKS_WITHIN_HOST);
    return (question->on_gpu ? 6e-6 : 1e-6) + passes * (double)covey_question_bytes(planner, question) / rate;
}

static const covey_rule *find_rule(const covey_planner *planner, const covey_question *question)
{
    for (int index = 0; index < planner->rule_count; index++) {
        const covey_rule *rule = &planner->rules[index];
        if (rule->verb == question->verb && rule->on_gpu == question->on_gpu &&
            covey_question_bytes(planner, question) <= rule->most_bytes &&
            can_use(planner, rule->verb, rule->pattern)) {
            return rule;
        }
    }
    return NULL;
}

static covey_estimate follow(const covey_planner *planner, const covey_question *question, const covey_rule *rule)
{
    const covey_choice usual = best_for(planner, question, rule->pattern).estimate.choice;
    const int most = covey_cost_most_lanes(planner, question);
    int lanes = rule->lanes == 0 ? usual.lanes : rule->lanes;
    if (lanes < most && covey_verb_has_pairs(question->verb)) {
        lanes = 1;
    }
    const uint64_t usual_bytes = usual.slice * question->element_size * pieces_of(planner, question);
    const uint64_t chunk_bytes =
        rule->chunk_bytes ? covey_smaller(rule->chunk_bytes, COVEY_COST_MOST_CHUNK) : usual_bytes;
    covey_estimate estimate =
        price(planner, question, rule->pattern, lanes < most ? lanes : most, chunk_bytes).estimate;
    estimate.reason = COVEY_REASON_TABLE;
    return estimate;
}

/* Returns false if the call can use none of them. */
static bool best_allowed(const covey_planner *planner, const covey_question *question, covey_estimate *best)
{
    bool is_found = false;
    for (unsigned rest = planner->allowed[question->verb]; rest != 0; rest &= rest - 1) {
        covey_estimate each;
        if (covey_cost_of(planner, question, (covey_pattern)__builtin_ctz(rest), &each) &&
            (!is_found || each.seconds < best->seconds)) {
            *best = each;
            is_found = true;
        }
    }
    return is_found;
}

covey_estimate covey_cost_choose(const covey_planner *planner, const covey_question *question)
{
    covey_estimate forced;
    if (best_allowed(planner, question, &forced)) {
        forced.reason = COVEY_REASON_SETTING;
        return forced;
    }
    if (question->advice != 0) {
        const covey_advice advice = covey_advice_unpack(question->advice);
        const covey_rule advised = {
            .pattern = (covey_pattern)advice.algorithm, .lanes = advice.lanes, .chunk_bytes = advice.chunk_bytes};
        covey_estimate estimate = follow(planner, question, &advised);
        estimate.reason = COVEY_REASON_TUNER;
        return estimate;
    }
    const covey_rule *rule = find_rule(planner, question);
    if (rule) {
        return follow(planner, question, rule);
    }
    const bool may_send_more =
        planner->layout->host_count == 2 || covey_question_bytes(planner, question) <= MOST_BUTTERFLY_BYTES;
    priced best = {.time = UINT64_MAX};
    for (int pattern = 0; pattern < COVEY_PATTERN_COUNT; pattern++) {
        if (can_use(planner, question->verb, (covey_pattern)pattern) &&
            (may_send_more || pattern != COVEY_PATTERN_BUTTERFLY)) {
            const priced each = best_for(planner, question, (covey_pattern)pattern);
            best = best.estimate.choice.lanes == 0 || each.time < best.time ? each : best;
        }
    }
    return best.estimate;
}
