/* One-sided calls by the host's own loads and stores. */
#include <string.h>

#include "base/error.h"
#include "collective/host_plan.h"
#include "collective/one_sided.h"
#include "comm/signal.h"
#include "comm/window.h"
#include "cpu/float_mode.h"
#include "cpu/reduce.h"
#include "transport/bell.h"

/* The additions are relaxed: a signal or a flush orders them. */
#define DEFINE_INTEGER_ADD(name, word)                                                           \
    static void name(word *target, const word *input, word *before, size_t count)                \
    {                                                                                            \
        for (size_t index = 0; index < count; index++) {                                         \
            const word old = __atomic_fetch_add(&target[index], input[index], __ATOMIC_RELAXED); \
            if (before) {                                                                        \
                before[index] = old;                                                             \
            }                                                                                    \
        }                                                                                        \
    }

#define DEFINE_FLOAT_ADD(name, real)                                                                               \
    static void name(real *target, const real *input, real *before, size_t count)                                  \
    {                                                                                                              \
        for (size_t index = 0; index < count; index++) {                                                           \
            real old, sum;                                                                                         \
            __atomic_load(&target[index], &old, __ATOMIC_RELAXED);                                                 \
            do {                                                                                                   \
                sum = old + input[index];                                                                          \
            } while (                                                                                              \
                !__atomic_compare_exchange(&target[index], &old, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)); \
            if (before) {                                                                                          \
                before[index] = old;                                                                               \
            }                                                                                                      \
        }                                                                                                          \
    }

/* NOLINTBEGIN(bugprone-macro-parentheses, readability-non-const-parameter) */
DEFINE_INTEGER_ADD(add_32, uint32_t)
DEFINE_INTEGER_ADD(add_64, uint64_t)
DEFINE_FLOAT_ADD(add_float32, float)
DEFINE_FLOAT_ADD(add_float64, double)
/* NOLINTEND(bugprone-macro-parentheses, readability-non-const-parameter) */

void covey_host_atomic_add(void *target, const void *input, void *before, size_t bytes, covey_type type)
{
    const size_t size = covey_type_size(type);
    const covey_float_mode mode = covey_float_mode_enter();
    if (type == COVEY_FLOAT32) {
        add_float32(target, input, before, bytes / size);
    } else if (type == COVEY_FLOAT64) {
        add_float64(target, input, before, bytes / size);
    } else if (size == sizeof(uint32_t)) {
        add_32(target, input, before, bytes / size);
    } else {
        add_64(target, input, before, bytes / size);
    }
    covey_float_mode_leave(mode);
}

static char *target_of(const covey_one_sided *call)
{
    return (char *)covey_window_peer(call->window, call->peer) + call->offset;
}

static void copy(const covey_comm *comm, void *output, const void *input, size_t bytes)
{
    if (covey_host_plan_streams(covey_comm_size(comm), bytes)) {
        covey_cpu_copy_streaming(covey_cpu_simd(covey_comm_settings(comm)->simd), output, input, bytes);
    } else {
        memcpy(output, input, bytes);
    }
}

static covey_status move_data(const covey_comm *comm, const covey_one_sided *call)
{
    COVEY_TRY(covey_window_begin_visit(call->window, call->peer, call->name));
    if (call->verb == COVEY_ONE_SIDED_ATOMIC_ADD) {
        covey_host_atomic_add(target_of(call), call->input, call->output, call->bytes, call->type);
    } else if (call->verb == COVEY_ONE_SIDED_GET) {
        copy(comm, call->output, target_of(call), call->bytes);
    } else {
        copy(comm, target_of(call), call->input, call->bytes);
    }
    covey_window_end_visit(call->window, call->peer);
    return COVEY_OK;
}

covey_status covey_host_one_sided(covey_comm *comm, const covey_one_sided *call)
{
    if (call->verb == COVEY_ONE_SIDED_WAIT) {
        return covey_signal_wait(call->window, call->index, call->value, call->timeout);
    }
    if (call->bytes > 0) {
        COVEY_TRY(move_data(comm, call));
    }
    if (call->verb == COVEY_ONE_SIDED_SIGNAL || call->verb == COVEY_ONE_SIDED_PUT_SIGNAL) {
        covey_signal_send(call->window, call->peer, call->index, call->value, call->op);
    } else if (call->verb == COVEY_ONE_SIDED_FLUSH) {
        covey_fence(); /* pairs with whatever this rank next tells a peer by */
    }
    return COVEY_OK;
}
