#include "api/record.h"

#include "comm/health.h"

/* A send adds a hash of its two ranks and its tag, and its receive takes that away. The hash is odd, so that like
 * messages do not cancel out. A `sign` of -1 takes a call back. */
static void tally(const covey_comm *comm, covey_ring *ring, const covey_operation *call, int sign)
{
    const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
    const bool is_send = call->verb == COVEY_VERB_SEND;
    const uint64_t own = (uint32_t)covey_comm_rank(comm), peer = (uint32_t)call->root;
    const uint64_t mixed = ((uint64_t)call->tag * golden + (is_send ? own << 32 | peer : peer << 32 | own)) * golden;
    const int hash = (int)((mixed ^ mixed >> 32) * golden >> 48 | 1);
    const uint16_t sum = atomic_load_explicit(&ring->message_tally, memory_order_relaxed);
    atomic_store_explicit(&ring->message_tally, (uint16_t)(sum + sign * (is_send ? hash : -hash)),
                          memory_order_relaxed);
}

__attribute__((noinline)) void covey_record_calls(const covey_comm *comm, covey_ring *ring,
                                                  const covey_operation *batch, int count, bool has_request)
{
    const unsigned shared = (count > 1 ? COVEY_RECORDED_GROUPED : 0) | (has_request ? COVEY_RECORDED_REQUEST : 0);
    for (const covey_operation *call = batch; call < batch + count; call++) {
        const unsigned flags = shared | (call->on_gpu ? COVEY_RECORDED_GPU : 0) |
                               (call->counts ? COVEY_RECORDED_UNEVEN : 0) |
                               (call->custom ? COVEY_RECORDED_CUSTOM_OP : 0);
        const bool is_message = covey_verb_is_message(call->verb);
        if (is_message) {
            tally(comm, ring, call, 1);
        }
        covey_ring_add(ring, call->count, is_message ? (uint64_t)call->tag : covey_ring_count(ring, call->on_gpu),
                       covey_recorded_pack(call->verb, call->type, call->op, flags, call->root));
    }
}

/* An error that leaves the communicator sound is a refusal. */
__attribute__((cold, noinline)) void covey_record_error(const covey_comm *comm, covey_ring *ring,
                                                        const covey_operation *batch, int count)
{
    if (*covey_health_word(comm) != 0) {
        return;
    }
    int collectives = 0;
    for (int index = 0; index < count; index++) {
        if (covey_verb_is_message(batch[index].verb)) {
            tally(comm, ring, &batch[index], -1);
        } else {
            collectives++;
        }
    }
    covey_ring_refuse(ring, count, collectives, batch->on_gpu);
}
