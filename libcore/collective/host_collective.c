/* A staged collective runs in rounds with a meeting between them. Round r consumes chunk r - 1 and stages chunk r. In
 * two shots a chunk takes two rounds: an odd one reduces it, and an even one collects it and stages the next.
 *
 * Unless it is small, its first meeting also carries each rank's offer of its buffers. A rank with plain buffers knows
 * that the data will be staged, and stages its first chunk at once; one whose buffers peers can reach withholds it.
 * Every rank reads the same offers and so takes the same path: direct if all can be reached, and else staged, from the
 * start again if anyone withheld. Only ranks with mixed kinds of buffers pay for that extra meeting.
 */
#include "collective/host_collective.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/integer.h"
#include "collective/remark.h"
#include "comm/health.h"

_Static_assert(sizeof(covey_host_offer) == COVEY_LINE, "an offer ends with the word before the data");

enum { ALIGNED_FROM = 512 };

/* The odd tail spreads the trays over the sets of the cache. */
static size_t tray_stride(const covey_host_facts *facts)
{
    return covey_round_up(covey_host_plan_tray_bytes(facts), 2 * (size_t)COVEY_APART) + COVEY_APART;
}

size_t covey_host_collective_area_bytes(int size)
{
    const covey_host_facts largest = {.size = size, .crowded = true, .box_capacity = covey_box_capacity(size)};
    return (size_t)size * (size_t)size * tray_stride(&largest);
}

covey_status covey_host_collective_open(covey_host_collective *self, covey_comm *comm, covey_transport *transport,
                                        void *area)
{
    const int size = covey_comm_size(comm);
    *self = (covey_host_collective){
        .calls = covey_calls_of(comm),
        .transport = transport,
        .facts = {.size = size, .crowded = covey_comm_is_crowded(comm), .box_capacity = covey_box_capacity(size)},
        .rank = covey_comm_rank(comm),
        .size = size,
        .simd = covey_cpu_simd((covey_simd)covey_comm_settings(comm)->simd),
    };
    self->trays = area;
    self->tray_stride = tray_stride(&self->facts);
    /* Padded, because they change in every call and other ranks may be threads that allocate next to them. */
    const size_t each = covey_round_up(((size_t)size + 1) * sizeof(uint64_t), COVEY_APART);
    char *room = aligned_alloc(COVEY_APART, 3 * each);
    if (room == NULL) {
        return covey_fail_memory();
    }
    self->scalars = (uint64_t *)(void *)room;
    self->inputs = (const void **)(void *)(room + each);
    self->outputs = (void **)(void *)(room + 2 * each);
    return COVEY_OK;
}

void covey_host_collective_close(covey_host_collective *self)
{
    free(self->scalars);
}

static void name_algorithm(const covey_host_collective *self, const char *name)
{
    covey_comm_set_algorithm(self->calls->comm, name);
    for (int index = 0; self->members[0].operation->remark != NULL && index < self->member_count; index++) {
        covey_remark_choice(self->members[index].operation, 1, name, "shared_memory", false);
    }
}

/* Adds collectives while they are small and fit, and returns how many entries of the batch they span. Messages do not
 * count, since they lie differently in each rank's batch. */
static int gather_members(covey_host_collective *self, const covey_operation *batch, int count, size_t *filled)
{
    int span = 0;
    *filled = COVEY_STAMP_BYTES;
    self->member_count = 0;
    for (int index = 0; index < count && self->member_count < COVEY_MOST_FUSED; index++) {
        const covey_operation *operation = &batch[index];
        if (covey_verb_is_message(operation->verb)) {
            continue;
        }
        covey_host_member *member = &self->members[self->member_count];
        covey_host_plan_make(&self->facts, operation, &member->plan);
        member->operation = operation;
        const bool may_map = operation->custom != NULL && !operation->only_combines;
        member->maps_input = may_map && covey_custom_op_maps_input(operation->custom, operation->type);
        member->maps_output = may_map && covey_custom_op_maps_output(operation->custom, operation->type);
        member->offset = *filled + (operation->op == COVEY_PREMUL_SUM ? sizeof(uint64_t) : 0);
        if (!member->plan.is_small || member->plan.footprint >= ALIGNED_FROM) {
            member->offset = covey_round_up(member->offset, COVEY_LINE);
        }
        /* In place, the lines are in the cache already. */
        member->streams = !member->plan.is_small && operation->input != operation->output &&
                          covey_host_plan_streams(self->size, operation->output_bytes);
        const size_t end = member->offset + member->plan.footprint;
        if (self->member_count > 0 && (!member->plan.is_small || end > covey_host_plan_fusion_limit(&self->facts))) {
            break;
        }
        self->member_count++;
        span = index + 1;
        *filled = end;
        if (!member->plan.is_small) {
            break;
        }
    }
    return span;
}

static uint64_t hash_pair(int sender, int receiver, uint64_t count)
{
    return covey_hash_add(covey_hash_add(0, (uint64_t)sender << 32 | (uint64_t)receiver), count);
}

static void offer_counts(const covey_host_collective *self, covey_host_offer *offer)
{
    const covey_host_member *member = &self->members[0];
    const covey_operation *operation = member->operation;
    uint64_t *starts = (uint64_t *)(void *)(offer + 1);
    uint64_t *received = starts + self->size + 1;
    uint64_t longest = 0;
    uint64_t balance = 0;
    starts[0] = 0;
    for (int peer = 0; peer < self->size; peer++) {
        const uint64_t sent = operation->counts[peer];
        starts[peer + 1] = starts[peer] + sent;
        received[peer] = operation->recv_counts[peer];
        longest = sent > longest ? sent : longest;
        balance += hash_pair(self->rank, peer, sent) - hash_pair(peer, self->rank, received[peer]);
    }
    offer->longest = longest * member->plan.element;
    offer->balance = balance;
}

static bool is_uneven_all_to_all(const covey_operation *operation)
{
    return operation->verb == COVEY_VERB_ALL_TO_ALL && operation->counts != NULL;
}

static void make_offer(covey_host_collective *self)
{
    const covey_host_member *member = &self->members[0];
    covey_host_offer *offer = (covey_host_offer *)(void *)covey_outbox(self->calls);
    covey_host_offer mine = {.scalar = member->operation->scalar};
    covey_host_direct_offer(self, &mine);
    const bool withholds = mine.is_reachable && member->operation->input_bytes > 0;
    if (!withholds) {
        covey_host_stage(self, member, 0);
    }
    if (is_uneven_all_to_all(member->operation)) {
        offer_counts(self, offer);
    }
    /* Last and together, since peers are polling this line. */
    offer->input = mine.input;
    offer->output = mine.output;
    offer->is_reachable = mine.is_reachable;
    offer->has_withheld = withholds;
    offer->scalar = mine.scalar;
}

/* Peers would take a failed rank's arrival to mean that its data is good. */
static void join(covey_host_collective *self, size_t bytes)
{
    if (!self->has_failed) {
        covey_meeting_join(self->calls, bytes);
    }
}

static void end_round(covey_host_collective *self)
{
    join(self, COVEY_LINE);
    self->trays_are_swapped ^= self->members[0].plan.uses_trays;
}

static void start_small(covey_host_collective *self, size_t filled, bool is_exchange)
{
    for (int index = 0; index < self->member_count; index++) {
        covey_host_stage(self, &self->members[index], 0);
    }
    join(self, filled);
    self->phase = COVEY_HOST_SMALL;
    if (!is_exchange) {
        name_algorithm(self, self->member_count > 1 ? "host_fused" : "host_one_shot");
    }
}

static bool is_as_planned(const covey_host_collective *self, const covey_operation *operation)
{
    const covey_signature *planned = &self->planned;
    const uint64_t rest = planned->rest ^ operation->outer;
    const bool is_same_op = operation->custom == NULL ? operation->op == planned->op && rest == 0
                                                      : planned->op == COVEY_SIGNATURE_CUSTOM_OP &&
                                                            rest == covey_custom_op_hash(operation->custom);
    return self->is_planned && operation->counts == NULL && operation->whole.verb == 0 &&
           operation->count == planned->count && operation->verb == planned->verb && operation->type == planned->type &&
           is_same_op && operation->root == planned->root;
}

int covey_host_collective_start(covey_host_collective *self, const covey_operation *batch, int count, uint64_t number,
                                const covey_signature *signature)
{
    covey_host_member *first = &self->members[0];
    if (count == 1 && signature == NULL && is_as_planned(self, batch)) {
        first->operation = batch;
        covey_call_repeat(self->calls, number);
        start_small(self, first->offset + first->plan.footprint, false);
        return 1;
    }
    size_t filled;
    const int span = gather_members(self, batch, count, &filled);
    covey_signature signatures[COVEY_MOST_FUSED];
    signatures[0] = signature != NULL ? *signature : covey_operation_signature(first->operation, 1, self->size);
    for (int index = 1; index < self->member_count; index++) {
        signatures[index] = covey_operation_signature(self->members[index].operation, 1, self->size);
    }
    covey_call_begin(self->calls, number, signatures, self->member_count);
    if (first->plan.is_small) {
        start_small(self, filled, signature != NULL);
    } else {
        make_offer(self);
        end_round(self);
        self->phase = COVEY_HOST_OFFERED;
    }
    self->planned = signatures[0];
    self->is_planned = first->plan.is_small && self->member_count == 1 && signature == NULL && signatures[0].flags == 0;
    return span;
}

void covey_host_collective_finish_small(covey_host_collective *self)
{
    for (int index = 0; index < self->member_count; index++) {
        covey_host_consume(self, &self->members[index], 0);
    }
    self->phase = COVEY_HOST_IDLE;
}

static covey_status report_pair(const covey_host_collective *self)
{
    const char *type = covey_type_name(self->members[0].operation->type);
    char call[64];
    covey_call_name(self->calls->comm, COVEY_VERB_ALL_TO_ALL, covey_call_ordinal(self->calls, self->calls->number),
                    false, call, sizeof call);
    for (int sender = 0; sender < self->size; sender++) {
        const uint64_t *starts = covey_host_tables_of(self, sender);
        for (int receiver = 0; receiver < self->size; receiver++) {
            const uint64_t sent = starts[receiver + 1] - starts[receiver];
            const uint64_t expected = covey_host_tables_of(self, receiver)[self->size + 1 + sender];
            if (sent == expected) {
                continue;
            }
            const int from = covey_outer_rank(self->calls->comm, sender);
            const int to = covey_outer_rank(self->calls->comm, receiver);
            const int pair[2] = {from < to ? from : to, from < to ? to : from};
            return covey_fail_ranks(COVEY_ERROR_MISMATCH, pair, sender == receiver ? 1 : 2,
                                    "%s disagrees: rank %d sends %" PRIu64 " %s to rank %d, which expects %" PRIu64
                                    " %s",
                                    call, from, sent, type, to, expected, type);
        }
    }
    return covey_fail(COVEY_ERROR_MISMATCH, "%s disagrees in its counts", call);
}

static covey_status agree_on_counts(covey_host_collective *self)
{
    uint64_t longest = 0;
    uint64_t balance = 0;
    for (int rank = 0; rank < self->size; rank++) {
        const covey_host_offer *offer = covey_host_offer_of(self, rank);
        longest = offer->longest > longest ? offer->longest : longest;
        balance += offer->balance;
    }
    covey_host_plan_set_longest(&self->members[0].plan, longest);
    return balance == 0 ? COVEY_OK : report_pair(self);
}

static covey_status choose_path(covey_host_collective *self)
{
    if (is_uneven_all_to_all(self->members[0].operation)) {
        COVEY_TRY(agree_on_counts(self));
    }
    bool are_reachable = true;
    bool has_withheld = false;
    for (int rank = 0; rank < self->size; rank++) {
        are_reachable &= covey_host_offer_of(self, rank)->is_reachable != 0;
        has_withheld |= covey_host_offer_of(self, rank)->has_withheld != 0;
    }
    self->phase = are_reachable ? COVEY_HOST_DIRECT : COVEY_HOST_STAGED;
    self->round = has_withheld ? 0 : 1;
    self->distance = 0;
    self->moved = 0;
    name_algorithm(self, are_reachable                    ? "host_direct"
                         : self->members[0].plan.two_shot ? "host_two_shot"
                                                          : "host_staged");
    return COVEY_OK;
}

static void run_round(covey_host_collective *self)
{
    const covey_host_member *member = &self->members[0];
    const bool two_shot = member->plan.two_shot;
    const uint64_t round = self->round++;
    const uint64_t chunk = two_shot ? round / 2 : round;
    if (two_shot && round % 2 == 1) {
        covey_host_consume(self, member, chunk);
        end_round(self);
        return;
    }
    if (chunk > 0) {
        (two_shot ? covey_host_collect : covey_host_consume)(self, member, chunk - 1);
    }
    if (chunk == member->plan.chunks) {
        self->phase = COVEY_HOST_IDLE;
        return;
    }
    covey_host_stage(self, member, chunk);
    end_round(self);
}

/* The closing meeting tells each rank that its output is whole and that nobody reads its input any more. */
static covey_status run_direct(covey_host_collective *self)
{
    const covey_status status = covey_host_direct_advance(self);
    if (status == COVEY_OK) {
        join(self, COVEY_LINE);
        self->phase = COVEY_HOST_LEAVING;
    }
    return status == COVEY_IN_PROGRESS ? COVEY_OK : status;
}

static covey_status take_step(covey_host_collective *self)
{
    if (self->calls->stamp != 0 && !covey_meeting_poll(self->calls)) {
        return COVEY_IN_PROGRESS;
    }
    if (self->phase == COVEY_HOST_OFFERED) {
        COVEY_TRY(choose_path(self));
    }
    if (self->phase == COVEY_HOST_DIRECT) {
        return run_direct(self);
    }
    if (self->phase == COVEY_HOST_STAGED) {
        run_round(self);
    } else if (self->phase == COVEY_HOST_SMALL) {
        covey_host_collective_finish_small(self);
    } else {
        self->phase = COVEY_HOST_IDLE;
    }
    return COVEY_OK;
}

covey_status covey_host_collective_advance(covey_host_collective *self)
{
    const covey_status status = self->has_failed ? COVEY_OK : take_step(self);
    return self->has_failed ? covey_health_check(self->calls->comm) : status;
}
