/* A lane keeps the launches that share some GPU memory in call order, whatever streams they are given.
 *
 * Each uncaptured call has a ticket, which its last launch writes as it ends. So a change of stream
 * costs one stream wait, staying on one costs nothing, and nothing ever touches an earlier stream, which may be gone.
 *
 * A replay has no ticket. Where replays must be ordered too, then from the first capture on every call waits for the
 * event `latest` and records it. In a graph those are nodes, which act on the event when the graph is launched.
 */
#ifndef COVEY_COLLECTIVE_GPU_LANE_H
#define COVEY_COLLECTIVE_GPU_LANE_H

#include <stdatomic.h>

#include "base/os.h"
#include "covey_device_layout.h"
#include "cuda/driver.h"

/* How long kernels get to end after a failure, and the monitor to name a better cause for a timeout. */
#define COVEY_GPU_GRACE (3 * COVEY_SECOND)

struct covey_gpu;

typedef struct covey_gpu_lane {
    covey_word *done; /* in the board's pinned part */
    /* Where launches write. At first that is `done`. A write to host memory adds microseconds to a small kernel, so the
     * owner may point this at GPU memory; `done` is then a copy, which covey_gpu_lane_refresh brings up to date. */
    CUdeviceptr done_on_device;
    _Atomic uint64_t issued;
    uint64_t longest_timeout; /* of the calls since the lane was last drained */
    unsigned long long stream_id;
    uint64_t capture_id; /* of the capture that `captured` was last recorded in */
    CUevent captured;
    bool orders_replays;
    CUevent latest;   /* NULL until it is needed */
    CUstream opener;  /* records it the first time */
    CUgraphNode leaf; /* records it in the capture `capture_id` */
} covey_gpu_lane;

/* One call's passage through a lane. */
typedef struct covey_gpu_turn {
    CUstream stream;
    bool captured;
    uint64_t capture_id;
    uint64_t ticket; /* 0 if captured */
} covey_gpu_turn;

/* All of these need the device's context to be current, but is_idle. */
covey_status covey_gpu_lane_open(const struct covey_gpu *gpu, covey_word *done, covey_gpu_lane *lane);
covey_status covey_gpu_lane_open_without_tickets(covey_gpu_lane *lane); /* it orders replays, and is always idle */
void covey_gpu_lane_close(covey_gpu_lane *lane);

/* Finds out whether the stream is being captured. It changes nothing, and refuses a stream that cannot take work. */
covey_status covey_gpu_turn_begin(CUstream stream, covey_gpu_turn *turn);

/* The error for a call that must not be captured, on a stream that is capturing. */
covey_status covey_gpu_refuse_capture(const char *name);

/* Between these two the caller launches on turn->stream, and has turn->ticket written to `done` last. */
covey_status covey_gpu_lane_enter(covey_gpu_lane *lane, covey_gpu_turn *turn, uint64_t timeout);
covey_status covey_gpu_lane_leave(covey_gpu_lane *lane, const covey_gpu_turn *turn);

/* As far as `done` tells. It never calls CUDA. */
bool covey_gpu_lane_is_idle(const covey_gpu_lane *lane);

/* Starts bringing `done` up to date, and never waits. It fails if a fault has stopped the context. */
covey_status covey_gpu_lane_refresh(const struct covey_gpu *gpu, const covey_gpu_lane *lane);

/* Fails once a stream has not reached its next `noun` for so long that no wait for a peer can be the cause. */
covey_status covey_gpu_check_stall(int rank, const char *noun, uint64_t waited, uint64_t timeout);

/* COVEY_IN_PROGRESS while there is work left, with a number that changes whenever that advances. */
typedef covey_status (*covey_gpu_look)(void *context, uint64_t *progress);

/* Waits until no work is left, zeroes the timeout, and then checks the communicator. After a failure it waits a few
 * seconds at most. */
covey_status covey_gpu_drain(covey_comm *comm, const char *noun, uint64_t *longest_timeout, covey_gpu_look look,
                             void *context);

/* That, until the lane is idle. */
covey_status covey_gpu_lane_drain(struct covey_gpu *gpu, covey_gpu_lane *lane);

/* Makes `waiter` wait for what `stream` holds now. `event` is scratch. */
covey_status covey_gpu_stream_follow(CUstream waiter, CUstream stream, CUevent event);

/* A non-blocking stream of the highest priority. */
covey_status covey_gpu_stream_create(CUstream *stream);

/* A pause in a wait that began at `start`: it yields at first, and then sleeps longer and longer. */
void covey_gpu_pause(uint64_t start);

#endif
