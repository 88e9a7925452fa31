#include "comm/recorder.h"

#include <inttypes.h>
#include <string.h>

#include "base/integer.h"
#include "base/types.h"
#include "comm/call_meeting.h"
#include "comm/cluster_state.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "covey_recorded_pack lays out a covey_recorded_call");

covey_ring *covey_recorder_of(const covey_comm *comm)
{
    const covey_calls *calls = comm->states[COVEY_MODULE_CALLS];
    calls = calls ? calls : comm->cluster->local->states[COVEY_MODULE_CALLS];
    return calls->ring;
}

covey_ring *covey_recorder_if_ready(const covey_comm *comm)
{
    return comm->phase == COVEY_PHASE_READY && *comm->failure_word == 0 ? covey_recorder_of(comm) : NULL;
}

/* ---- Amendments ---- */

static void mark(covey_ring *ring, int count, unsigned flag)
{
    const uint64_t total = ring->state / 2;
    for (uint64_t age = covey_smaller(covey_smaller((uint64_t)count, total), COVEY_RING_ENTRIES); age > 0; age--) {
        ring->entries[(total - age) % COVEY_RING_ENTRIES][2] |= covey_recorded_pack(0, 0, 0, flag, 0);
    }
}

void covey_ring_refuse(covey_ring *ring, int count, int collectives, bool is_on_gpu)
{
    mark(ring, count, COVEY_RECORDED_REFUSED);
    ring->collectives[is_on_gpu] -= (uint64_t)collectives;
}

void covey_recorder_note_captured(const covey_comm *comm, int count)
{
    covey_ring *ring = covey_recorder_of(comm);
    if (ring->has_captured == 0) {
        ring->has_captured = ring->state / 2 - covey_smaller((uint64_t)count, ring->state / 2) + 1;
    }
    mark(ring, count, COVEY_RECORDED_CAPTURED);
}

void covey_ring_note_tick(covey_ring *ring, uint64_t now)
{
    const uint64_t state = ring->state;
    if (state != ring->seen_state || ring->changed_at == 0) {
        ring->changed_at = now; /* first: a reader that finds the state seen also finds when */
        ring->seen_state = state;
    }
    ring->ticked_at = now;
}

/* ---- Reading ---- */

static bool is_message(const covey_recorded_call *call)
{
    return call->verb == COVEY_VERB_SEND || call->verb == COVEY_VERB_RECV;
}

static bool is_collective(const covey_recorded_call *call)
{
    return call->verb < COVEY_VERB_COUNT && !is_message(call);
}

static void read_entry(const covey_ring *ring, uint64_t index, covey_recorded_call *call)
{
    const _Atomic uint64_t *entry = ring->entries[index % COVEY_RING_ENTRIES];
    const uint64_t words[3] = {entry[0], entry[1], entry[2]};
    memcpy(call, words, sizeof words);
    const uint64_t first_captured = ring->has_captured;
    const bool may_follow_replays = (call->flags & COVEY_RECORDED_GPU) && first_captured && index + 1 >= first_captured;
    if (is_collective(call) && (may_follow_replays || (call->flags & COVEY_RECORDED_REFUSED))) {
        call->number = 0;
    }
}

/* Returns how many of the oldest calls the writer may have overwritten. */
static uint32_t read_ring(const covey_ring *ring, covey_last_calls *last)
{
    const uint64_t state = ring->state;
    const uint64_t since = ring->seen_state == state ? ring->changed_at : ring->ticked_at;
    const uint64_t now = covey_now();
    *last = (covey_last_calls){.total = state / 2,
                               .collectives = {ring->collectives[0], ring->collectives[1]},
                               .age = since != 0 && since < now ? now - since : 0,
                               .is_in_call = state % 2,
                               .has_captured = ring->has_captured != 0,
                               .message_tally = ring->message_tally,
                               .count = (uint32_t)covey_smaller(state / 2, COVEY_LAST_CALLS)};
    const uint64_t first = last->total - last->count;
    for (uint32_t index = 0; index < last->count; index++) {
        read_entry(ring, first + index, &last->calls[index]);
    }
    const uint64_t reached = ring->state / 2 + 1;
    return reached <= first + COVEY_RING_ENTRIES
               ? 0
               : (uint32_t)covey_smaller(reached - first - COVEY_RING_ENTRIES, last->count);
}

bool covey_recorder_read(const covey_comm *comm, int rank, covey_last_calls *last)
{
    enum { ATTEMPTS = 8 };
    *last = (covey_last_calls){0};
    if (comm->cluster) {
        const covey_layout *layout = comm->cluster->joined.layout;
        if (layout->host_of[rank] != layout->host_of[comm->rank] || !comm->cluster->local) {
            return false;
        }
        rank = layout->local_rank_of[rank];
        comm = comm->cluster->local;
    }
    if (!comm->header) {
        return false;
    }
    const covey_ring *ring = &covey_call_rings(comm)[rank];
    uint32_t lost = read_ring(ring, last);
    for (int attempt = 1; lost > 0 && attempt < ATTEMPTS; attempt++) {
        lost = read_ring(ring, last);
    }
    last->count -= lost;
    memmove(last->calls, last->calls + lost, last->count * sizeof *last->calls);
    return true;
}

bool covey_last_calls_have_request(const covey_last_calls *last)
{
    for (uint32_t index = 0; index < last->count && index < COVEY_LAST_CALLS; index++) {
        if (last->calls[index].flags & COVEY_RECORDED_REQUEST) {
            return true;
        }
    }
    return false;
}

bool covey_last_calls_may_meet(const covey_last_calls *last, bool is_busy)
{
    for (uint32_t index = (uint32_t)covey_smaller(last->count, COVEY_LAST_CALLS), age = 0; index-- > 0; age++) {
        const covey_recorded_call *call = &last->calls[index];
        if (is_collective(call) && !(call->flags & (COVEY_RECORDED_GPU | COVEY_RECORDED_REFUSED))) {
            const bool is_current = age == 0 || (call->flags & last->calls[index + age].flags & COVEY_RECORDED_GROUPED);
            return (last->is_in_call && is_current) || (is_busy && (call->flags & COVEY_RECORDED_REQUEST));
        }
    }
    return false;
}

/* ---- Text ---- */

const char *covey_recorded_name(const covey_recorded_call *call)
{
    switch (call->verb) {
    case COVEY_RECORDED_WINDOW_WAIT:
        return "window_wait";
    case COVEY_RECORDED_WINDOW_FLUSH:
        return "window_flush";
    case COVEY_RECORDED_SYNCHRONIZE:
        return "synchronize";
    default:
        return covey_verb_name((covey_verb)call->verb);
    }
}

static void write_arguments(covey_writer *writer, const covey_recorded_call *call)
{
    const covey_verb verb = (covey_verb)call->verb;
    const char *type = covey_type_name((covey_type)call->type);
    type = type ? type : "elements";
    if (call->flags & COVEY_RECORDED_UNEVEN) {
        covey_write(writer, " of uneven counts of %s", type);
    } else if (COVEY_VERB_IS_MODEL(verb)) {
        covey_write(writer, " of %s", type);
        if (covey_verb_count_noun(verb) != NULL) {
            covey_write(writer, " (%s %" PRIu64 ")", covey_verb_count_noun(verb), call->count);
        }
    } else if (verb < COVEY_VERB_BARRIER || is_message(call)) {
        covey_write(writer, " of %" PRIu64 " %s", call->count, type);
    }
    const char *op = call->flags & COVEY_RECORDED_CUSTOM_OP ? "a custom op"
                     : call->op == COVEY_SUM                ? NULL
                                                            : covey_builtin_op_name((covey_op)call->op);
    if (verb <= COVEY_VERB_REDUCE_SCATTER && op) {
        covey_write(writer, " by %s", op);
    }
    if (verb == COVEY_VERB_SEND || verb == COVEY_VERB_REDUCE || verb == COVEY_VERB_GATHER) {
        covey_write(writer, " to rank %d", call->peer);
    } else if (verb == COVEY_VERB_RECV || verb == COVEY_VERB_BROADCAST || verb == COVEY_VERB_SCATTER) {
        covey_write(writer, " from rank %d", call->peer);
    } else if (call->verb == COVEY_RECORDED_WINDOW_WAIT) {
        covey_write(writer, " for signal %d to reach %" PRIu64, call->peer, call->count);
    }
    if (is_message(call) && call->number != 0) {
        covey_write(writer, " with tag %" PRId64, (int64_t)call->number);
    }
}

/* `length` equal calls, from `call` on. */
static void write_run(covey_writer *writer, const covey_recorded_call *call, uint32_t length)
{
    const bool is_numbered = is_collective(call) && call->number != 0;
    covey_write(writer, "%s", covey_recorded_name(call));
    if (is_numbered) {
        covey_write(writer, " #%" PRIu64, call->number);
    }
    if (is_numbered && length > 1) {
        covey_write(writer, "-%" PRIu64, call->number + length - 1);
    }
    write_arguments(writer, call);
    covey_write(writer, "%s%s%s",
                call->flags & COVEY_RECORDED_CAPTURED ? " into a graph"
                : call->flags & COVEY_RECORDED_GPU    ? " on the GPU"
                                                      : "",
                call->flags & COVEY_RECORDED_GROUPED ? " in a group" : "",
                call->flags & COVEY_RECORDED_REQUEST ? " with a request" : "");
    const bool is_refused = call->flags & COVEY_RECORDED_REFUSED;
    if (!is_numbered && length > 1) {
        covey_write(writer, " (%s%u times)", is_refused ? "refused " : "", length);
    } else if (is_refused) {
        covey_write(writer, " (refused)");
    }
}

void covey_recorded_write(covey_writer *writer, const covey_recorded_call *call)
{
    write_run(writer, call, 1);
}

static bool repeats(const covey_recorded_call *call, const covey_recorded_call *next)
{
    covey_recorded_call expected = *call;
    expected.number += is_collective(call) && call->number != 0;
    return memcmp(&expected, next, sizeof expected) == 0;
}

void covey_last_calls_write(covey_writer *writer, const covey_last_calls *last, int most)
{
    const uint32_t count = (uint32_t)covey_smaller(last->count, COVEY_LAST_CALLS);
    uint32_t starts[COVEY_LAST_CALLS + 1];
    int runs = 0;
    for (uint32_t index = 0; index < count; index++) {
        const bool is_unfinished = last->is_in_call && index == count - 1;
        if (index == 0 || is_unfinished || !repeats(&last->calls[index - 1], &last->calls[index])) {
            starts[runs++] = index;
        }
    }
    starts[runs] = count;
    for (int run = runs > most ? runs - most : 0; run < runs; run++) {
        write_run(writer, &last->calls[starts[run]], starts[run + 1] - starts[run]);
        covey_write(writer, "%s", run + 1 < runs ? ", " : last->is_in_call ? " (unfinished)" : "");
    }
    if (runs == 0) {
        covey_write(writer, "no calls");
    }
}
