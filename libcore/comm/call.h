/* Numbered calls on the host: each rank publishes what it is doing in a fixed slot, which slow waits inspect. */
#ifndef COVEY_COMM_CALL_H
#define COVEY_COMM_CALL_H

#include "comm/comm.h"
#include "comm/signature.h"

extern const covey_module_ops covey_calls_module;

const char *covey_verb_name(covey_verb verb);
const char *covey_verb_count_noun(covey_verb verb); /* what the count of a call for a model is, or NULL */
uint64_t covey_signature_hash(const covey_signature *signature);

/* Makes `first` also stand for `next`, which runs after it under the same sequence number. */
void covey_signature_fuse(covey_signature *first, const covey_signature *next);

/* One step of a hash. For a given `hash` it is one-to-one, so sequences that differ in one value never collide. */
static inline uint64_t covey_hash_add(uint64_t hash, uint64_t value)
{
    hash = ((hash ^ value) + UINT64_C(0x9e3779b97f4a7c15)) * UINT64_C(0xd6e8feb86659fd93);
    hash = (hash ^ (hash >> 32)) * UINT64_C(0xd6e8feb86659fd93);
    return hash ^ (hash >> 29);
}

/* Writes a call as "all_reduce #41", and returns `text`. A stage of a cluster's call gets the name of that. */
const char *covey_call_name(const covey_comm *comm, covey_verb verb, uint64_t number, bool is_on_gpu, char *text,
                            size_t capacity);

/* Sets the thread's error to a mismatch that gives each side's arguments and blames the minority. `signatures` has one
 * entry for each rank, NULL where it is unknown. `number` counts calls from 1. */
covey_status covey_signature_mismatch(const covey_comm *comm, uint64_t number,
                                      const covey_signature *const *signatures);

/* Notes a GPU collective, so that a rank which waits in a host call in its place gets a mismatch. */
void covey_call_note_gpu(covey_comm *comm, const covey_signature *signature, bool captured);

#define COVEY_EXCHANGE_MAX_BYTES 1024

/* A small blocking all-gather for control traffic, numbered and checked like any host collective. It runs after this
 * rank's earlier host collectives. `timeout` is in nanoseconds. With no bytes it is a barrier. */
covey_status covey_call_exchange(covey_comm *comm, const covey_signature *signature, uint64_t timeout, const void *mine,
                                 size_t bytes, void *all);

/* The host engine, which lies above, orders exchanges among its collectives. It sets this when it opens. */
typedef covey_status (*covey_exchanger)(covey_comm *comm, const covey_signature *signature, uint64_t timeout,
                                        const void *mine, size_t bytes, void *all);
void covey_call_set_exchanger(covey_comm *comm, covey_exchanger exchanger);

/* Wakes every rank that sleeps in a host wait, so that it looks at the communicator's health. Safe from any thread, at
 * any time after the shared memory is mapped. */
void covey_call_wake_all(covey_comm *comm);

#endif
