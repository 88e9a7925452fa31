/* Narrow transport where all that moves crosses the network. The plan's collectives become *rounds* of messages in one
 * script, and a round starts as soon as its tasks are done, while the one before it is still under way. Between
 * collectives, each direction of a link would wait for the other, which costs TCP a tenth of its rate. */
#include <stdlib.h>

#include "collective/cluster_script.h"
#include "model/narrow_pipeline.h"

enum { ROUNDS_AT_ONCE = 2 }; /* with more, a round would need a buffer that is still in use */

typedef struct stream {
    covey_script script;
    covey_narrow_pipeline *pipeline;
    uint64_t *counts;
    int round_parcels;

    uint64_t started, ended; /* rounds */
    covey_narrow_place running[ROUNDS_AT_ONCE];
    covey_narrow_place next;
    bool has_next, is_planned;
    covey_model_step step; /* of the next round, once it is planned */
    bool owes_output;
    uint64_t owed_chunk;
} stream;

static covey_parcel *parcels_of(const stream *self, uint64_t round)
{
    return self->script.parcels + round % ROUNDS_AT_ONCE * (size_t)self->round_parcels;
}

/* A receive and a send for each peer, even if they are empty, so that ranks which disagree find out. */
static covey_status start_round(stream *self, covey_exchange *exchange, const covey_envelope *envelope)
{
    const covey_model_step *step = &self->step;
    const int rank = self->pipeline->run->rank, size = self->pipeline->run->size, peers = size - 1;
    const bool gathers = step->verb == COVEY_VERB_ALL_GATHER;
    covey_parcel *parcels = parcels_of(self, self->started);
    char *input = (char *)step->input, *output = step->output;
    for (int peer = 0; peer < size; peer++) {
        covey_parcel receive = {.peer = peer, .envelope = *envelope, .memory = output};
        receive.envelope.tag += self->started;
        receive.envelope.bytes = gathers ? step->counts[peer] : step->recv_counts[peer];
        covey_parcel send = {.peer = peer, .envelope = receive.envelope, .memory = input};
        send.envelope.bytes = step->counts[gathers ? rank : peer];
        output += receive.envelope.bytes;
        input += gathers ? 0 : send.envelope.bytes;
        if (peer != rank) { /* each rank starts with another peer */
            const int turn = (peer + size - rank - 1) % size;
            parcels[turn] = receive;
            parcels[peers + turn] = send;
        }
    }
    for (int index = 0; index < 2 * peers; index++) {
        COVEY_TRY(index < peers ? covey_exchange_receive(exchange, &parcels[index])
                                : covey_exchange_send(exchange, &parcels[index]));
    }
    self->running[self->started++ % ROUNDS_AT_ONCE] = self->next;
    self->has_next = covey_narrow_advance(self->pipeline, &self->next);
    self->is_planned = false;
    return COVEY_OK;
}

static covey_status end_round(stream *self)
{
    const covey_parcel *parcels = parcels_of(self, self->ended);
    for (int index = 0; index < self->round_parcels; index++) {
        if (!parcels[index].is_done) {
            return COVEY_IN_PROGRESS;
        }
    }
    const covey_narrow_place place = self->running[self->ended++ % ROUNDS_AT_ONCE];
    self->owes_output = place.phase == self->pipeline->last_phase;
    self->owed_chunk = place.chunk;
    return COVEY_OK;
}

/* The network comes before the output, unless the next round would overwrite what the output is made from. */
static bool may_plan(const stream *self)
{
    const uint64_t running = self->started - self->ended;
    return self->has_next && running < ROUNDS_AT_ONCE &&
           (running == 0 || self->running[self->ended % ROUNDS_AT_ONCE].chunk != self->next.chunk) &&
           !(self->owes_output && self->owed_chunk % 2 == self->next.chunk % 2);
}

static covey_status advance(covey_script *script, covey_exchange *exchange, const covey_envelope *envelope)
{
    stream *self = (stream *)script;
    covey_narrow_pipeline *pipeline = self->pipeline;
    if (pipeline->chore.step(&pipeline->chore)) {
        return COVEY_OK;
    }
    if (self->is_planned) {
        return start_round(self, exchange, envelope);
    }
    if (may_plan(self)) {
        self->step = covey_narrow_plan(pipeline, self->next, self->counts);
        self->is_planned = true;
    } else if (self->owes_output) {
        covey_narrow_plan_output(pipeline, self->owed_chunk);
        self->owes_output = false;
    } else if (self->ended < self->started) {
        return end_round(self);
    } else {
        script->is_done = true;
    }
    return COVEY_OK;
}

covey_status covey_narrow_stream(covey_narrow_pipeline *pipeline, uint64_t *counts)
{
    const int round_parcels = 2 * (pipeline->run->size - 1), parcel_count = ROUNDS_AT_ONCE * round_parcels;
    covey_parcel *parcels = malloc((size_t)parcel_count * sizeof *parcels);
    if (parcels == NULL) {
        return covey_fail_memory();
    }
    for (int index = 0; index < parcel_count; index++) {
        parcels[index] = (covey_parcel){.is_done = true};
    }
    stream self = {.script = {.advance = advance, .parcels = parcels, .parcel_count = parcel_count},
                   .pipeline = pipeline,
                   .round_parcels = round_parcels,
                   .next = {0, pipeline->first_phase},
                   .has_next = true};
    self.counts = counts;
    const covey_status status =
        covey_model_collective(pipeline->run, &(covey_model_step){.verb = COVEY_VERB_BARRIER, .script = &self.script});
    free(parcels);
    return status;
}
