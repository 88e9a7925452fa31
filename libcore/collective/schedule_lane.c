/* The fixed order is a tree over the hosts. At the level of `width`, the aligned groups of that many hosts pair up, and
 * a last group that has no partner goes up as it is. */
#include "collective/schedule_lane.h"

static const covey_spot source = {COVEY_SPACE_SOURCE, 0};
static const covey_spot result = {COVEY_SPACE_RESULT, 0};

static int host_count(const covey_lane *lane)
{
    return lane->draft->layout->host_count;
}

/* The width of the last level. */
static int top_width(int hosts)
{
    int width = 1;
    while (2 * width < hosts) {
        width *= 2;
    }
    return width;
}

static int host_at(const covey_lane *lane, int distance)
{
    const int hosts = host_count(lane);
    return ((lane->draft->host + distance) % hosts + hosts) % hosts;
}

/* Not for the logarithmic pattern, whose blocks lie in another order. */
static int block_of(const covey_lane *lane, int host)
{
    if (lane->block_count > 1) {
        return host;
    }
    return lane->owners[0] == (uint64_t)host ? 0 : -1;
}

static int rank_on(const covey_lane *lane, int host)
{
    const covey_draft *draft = lane->draft;
    return covey_layout_rank(draft->layout, host, covey_draft_carrier(draft, host, draft->lane));
}

static void send_to(covey_lane *lane, int host, int block, covey_spot from, uint64_t count)
{
    if (host != lane->origin) {
        covey_draft_send(lane->draft, rank_on(lane, host), lane->round, block, from, count);
    }
}

static void receive_from(covey_lane *lane, int host, int block, covey_spot to, uint64_t count)
{
    if (lane->draft->host != lane->origin) {
        covey_draft_receive(lane->draft, rank_on(lane, host), lane->round, block, to, count);
    }
}

static void send_block(covey_lane *lane, int host, int block, covey_spot vector)
{
    if (block >= 0) {
        send_to(lane, host, block, covey_spot_plus(vector, lane->offsets[block]), lane->counts[block]);
    }
}

static void receive_block(covey_lane *lane, int host, int block)
{
    if (block >= 0) {
        receive_from(lane, host, block, covey_spot_plus(result, lane->offsets[block]), lane->counts[block]);
    }
}

static void end_round(covey_lane *lane)
{
    covey_draft_wait(lane->draft);
    lane->round++;
}

static void combine(covey_lane *lane, covey_spot left, covey_spot right, covey_spot to, uint64_t count)
{
    covey_draft_step(lane->draft,
                     (covey_step){.kind = COVEY_STEP_COMBINE, .from = left, .with = right, .to = to, .count = count});
}

void covey_lane_begin(covey_lane *lane, covey_draft *draft, int sole_owner)
{
    const int hosts = draft->layout->host_count;
    *lane = (covey_lane){.draft = draft, .pattern = draft->schedule->choice.pattern, .own = -1, .origin = -1};
    lane->block_count = sole_owner < 0 ? hosts : 1;
    lane->owners = covey_draft_numbers(draft, lane->block_count);
    lane->offsets = covey_draft_numbers(draft, lane->block_count);
    lane->counts = covey_draft_numbers(draft, lane->block_count);

    /* Halving splits by the owner's lowest bit first, so with the bits reversed each half is one message. */
    const int top = top_width(hosts);
    int owner = sole_owner < 0 ? 0 : sole_owner;
    for (int block = 0; block < lane->block_count; block++) {
        lane->owners[block] = (uint64_t)owner;
        lane->own = owner == draft->host ? block : lane->own;
        if (lane->pattern != COVEY_PATTERN_LOGARITHMIC) {
            owner++;
            continue;
        }
        do {
            int bit = top;
            for (; owner & bit; bit /= 2) {
                owner ^= bit;
            }
            owner |= bit;
        } while (owner >= hosts);
    }
}

/* Halving and doubling */

/* Which host of the group at `first` holds that group's partial result for the block of `owner`. A pair's holder is
 * the holder in one of its halves, so a block moves once for each pair, and the whole job's holder is the owner. */
static int holder_in(int first, int width, int hosts, int owner)
{
    if (first + width <= hosts) {
        return first + (owner & (width - 1));
    }
    for (int half = width / 2; half > 0; half /= 2) {
        first += (owner & half) && first + half < hosts ? half : 0;
    }
    return first;
}

/* Blocks in a row that this host trades with one other at a level. */
typedef struct run {
    int first, end;
    int partner;
    bool is_kept; /* this host holds them for the pair */
    uint64_t offset, count;
} run;

static int partner_for(const covey_lane *lane, int width, int block, bool *is_kept)
{
    const int hosts = host_count(lane);
    const int me = lane->draft->host;
    const int group = me & ~(width - 1);
    const int owner = (int)lane->owners[block];
    if ((group ^ width) >= hosts || holder_in(group, width, hosts, owner) != me) {
        return -1;
    }
    *is_kept = (owner & width) == (me & width);
    return holder_in(group ^ width, width, hosts, owner);
}

/* `found` starts zeroed. */
static bool next_run(const covey_lane *lane, int width, run *found)
{
    int block = found->end;
    found->partner = -1;
    for (; block < lane->block_count && found->partner < 0; block++) {
        found->partner = partner_for(lane, width, block, &found->is_kept);
    }
    if (found->partner < 0) {
        return false;
    }
    found->first = block - 1;
    found->offset = lane->offsets[found->first];
    found->count = lane->counts[found->first];
    bool is_kept = false;
    for (; block < lane->block_count && partner_for(lane, width, block, &is_kept) == found->partner &&
           is_kept == found->is_kept;
         block++) {
        found->count += lane->counts[block];
    }
    found->end = block;
    return true;
}

static void reduce_by_halving(covey_lane *lane, covey_spot sums, covey_spot inbox, covey_spot final)
{
    const int me = lane->draft->host;
    covey_spot held = source;
    for (int width = 1; width < host_count(lane); width *= 2) {
        uint64_t filled = 0;
        for (run each = {0}; next_run(lane, width, &each);) {
            if (each.is_kept) {
                receive_from(lane, each.partner, each.first, covey_spot_plus(inbox, filled), each.count);
                filled += each.count;
            } else {
                send_to(lane, each.partner, each.first, covey_spot_plus(held, each.offset), each.count);
            }
        }
        end_round(lane);
        const covey_spot before = held;
        filled = 0;
        for (run each = {0}; next_run(lane, width, &each);) {
            if (!each.is_kept) {
                continue;
            }
            const covey_spot mine = covey_spot_plus(before, each.offset);
            const covey_spot theirs = covey_spot_plus(inbox, filled);
            const covey_spot to = 2 * width >= host_count(lane) ? final : covey_spot_plus(sums, each.offset);
            combine(lane, me < each.partner ? mine : theirs, me < each.partner ? theirs : mine, to, each.count);
            filled += each.count;
            held = sums;
        }
    }
}

static void spread_by_doubling(covey_lane *lane, covey_spot held)
{
    for (int width = top_width(host_count(lane)); width > 0; width /= 2) {
        for (run each = {0}; next_run(lane, width, &each);) {
            if (each.is_kept) {
                send_to(lane, each.partner, each.first, covey_spot_plus(held, each.offset), each.count);
            } else {
                receive_from(lane, each.partner, each.first, covey_spot_plus(result, each.offset), each.count);
            }
        }
        end_round(lane);
    }
}

/* Direct and ring */

/* Where the partial result of the group at `first` lies: in the slot of that host, unless it is this host's input. */
static covey_spot partial_of(const covey_lane *lane, covey_spot inbox, int first, int width)
{
    if (first == lane->draft->host && (width == 1 || first == host_count(lane) - 1)) {
        return covey_spot_plus(source, lane->offsets[lane->own]);
    }
    return covey_spot_plus(inbox, (uint64_t)first * lane->counts[lane->own]);
}

static void reduce_directly(covey_lane *lane, covey_spot inbox, covey_spot final)
{
    const int hosts = host_count(lane);
    const uint64_t count = lane->counts[lane->own];
    for (int distance = 1; distance < hosts; distance++) {
        const int behind = host_at(lane, -distance);
        receive_from(lane, behind, lane->own, partial_of(lane, inbox, behind, 1), count);
        send_block(lane, host_at(lane, distance), host_at(lane, distance), source);
    }
    end_round(lane);
    for (int width = 1; width < hosts; width *= 2) {
        for (int first = 0; first + width < hosts; first += 2 * width) {
            combine(lane, partial_of(lane, inbox, first, width), partial_of(lane, inbox, first + width, width),
                    2 * width >= hosts ? final : partial_of(lane, inbox, first, 2 * width), count);
        }
    }
}

static void reduce_around_ring(covey_lane *lane, covey_spot sums, covey_spot inbox, covey_spot final)
{
    for (int turn = 0; turn < host_count(lane) - 1; turn++) {
        const int block = block_of(lane, host_at(lane, -2 - turn));
        if (block >= 0) {
            receive_from(lane, host_at(lane, -1), block, inbox, lane->counts[block]);
        }
        send_block(lane, host_at(lane, 1), block_of(lane, host_at(lane, -1 - turn)), turn == 0 ? source : sums);
        end_round(lane);
        if (block >= 0) {
            combine(lane, inbox, covey_spot_plus(source, lane->offsets[block]),
                    block == lane->own ? final : covey_spot_plus(sums, lane->offsets[block]), lane->counts[block]);
        }
    }
}

void covey_lane_reduce(covey_lane *lane, covey_spot sums, covey_spot inbox, covey_spot final)
{
    if (lane->pattern == COVEY_PATTERN_TREE || lane->pattern == COVEY_PATTERN_LOGARITHMIC) {
        reduce_by_halving(lane, sums, inbox, final);
    } else if (lane->pattern == COVEY_PATTERN_RING && lane->draft->schedule->planner->allows_any_order) {
        reduce_around_ring(lane, sums, inbox, final);
    } else {
        reduce_directly(lane, inbox, final);
    }
}

void covey_lane_spread(covey_lane *lane)
{
    const covey_spot held = lane->draft->host == lane->origin ? source : result;
    if (lane->pattern == COVEY_PATTERN_TREE || lane->pattern == COVEY_PATTERN_LOGARITHMIC) {
        spread_by_doubling(lane, held);
        return;
    }
    const bool is_ring = lane->pattern == COVEY_PATTERN_RING;
    for (int distance = 1; distance < host_count(lane); distance++) {
        receive_block(lane, host_at(lane, is_ring ? -1 : -distance), block_of(lane, host_at(lane, -distance)));
        if (is_ring) {
            send_block(lane, host_at(lane, 1), block_of(lane, host_at(lane, 1 - distance)), held);
            end_round(lane);
        } else {
            send_block(lane, host_at(lane, distance), lane->own, held);
        }
    }
    end_round(lane);
}

void covey_lane_collect(covey_lane *lane, int host, covey_spot mine)
{
    for (int block = 0; block < lane->block_count; block++) {
        if (lane->draft->host == host && block != lane->own) {
            receive_block(lane, (int)lane->owners[block], block);
        } else if (lane->draft->host != host && block == lane->own) {
            send_to(lane, host, block, mine, lane->counts[block]);
        }
    }
    end_round(lane);
}

void covey_lane_deal(covey_lane *lane)
{
    for (int block = 0; block < lane->block_count; block++) {
        if (lane->draft->host == lane->origin) {
            send_block(lane, (int)lane->owners[block], block, source);
        } else if (block == lane->own) {
            receive_block(lane, lane->origin, block);
        }
    }
    end_round(lane);
}

void covey_lane_butterfly(covey_lane *lane, uint64_t count)
{
    const covey_spot inbox = {COVEY_SPACE_SCRATCH, 0};
    const int hosts = host_count(lane);
    const int me = lane->draft->host;
    covey_spot held = source;
    for (int width = 1; width < hosts; width *= 2) {
        const int left = me & ~(2 * width - 1);
        const int right = left + width;
        if (right >= hosts) {
            end_round(lane);
            continue;
        }
        /* A right group that is short serves the left one in turns. */
        const int right_size = hosts - right < width ? hosts - right : width;
        receive_from(lane, me < right ? right + (me - left) % right_size : me - width, 0, inbox, count);
        if (me + width < hosts && me < right) {
            send_to(lane, me + width, 0, held, count);
        }
        for (int host = me - width; me >= right && host < right; host += right_size) {
            send_to(lane, host, 0, held, count);
        }
        end_round(lane);
        combine(lane, me < right ? held : inbox, me < right ? inbox : held, result, count);
        held = result;
    }
}

void covey_lane_barrier(covey_lane *lane)
{
    for (int distance = 1; distance < host_count(lane); distance *= 2) {
        receive_from(lane, host_at(lane, -distance), 0, result, 0);
        send_to(lane, host_at(lane, distance), 0, source, 0);
        end_round(lane);
    }
}
