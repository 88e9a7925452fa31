#include "collective/gpu_complaint.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "base/os.h"
#include "comm/cluster.h"
#include "comm/health.h"
#include "covey_device_relay_layout.h"

#define FUNCTION_NAME(suffix, name) "covey_device_" name,
#define MISUSE_WORDS(suffix, what, rule) {what, rule},

static const char *const function_names[] = {COVEY_DEVICE_FUNCTIONS(FUNCTION_NAME)};
static const struct misuse {
    const char *what, *rule;
} misuses[] = {COVEY_MISUSES(MISUSE_WORDS)};

/* A stray store of a kernel may have spoilt the details, so none is trusted as an index. */
static const char *function_name(covey_word function)
{
    return function < COVEY_FUNCTION_COUNT ? function_names[function] : "a device function";
}

covey_status covey_gpu_fail_pair(const covey_gpu *gpu, int sender, int receiver, uint64_t sent, uint64_t expected)
{
    sender = covey_outer_rank(gpu->comm, sender);
    receiver = covey_outer_rank(gpu->comm, receiver);
    const int pair[] = {sender < receiver ? sender : receiver, sender < receiver ? receiver : sender};
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, pair, sender == receiver ? 1 : 2,
                            "all_to_all disagrees: rank %d sends %" PRIu64 " bytes to rank %d, which expects %" PRIu64
                            " bytes; each receive count must equal the peer's send count",
                            sender, sent, receiver, expected);
}

covey_status covey_fail_overflow(int rank, uint64_t rows, uint64_t capacity)
{
    return covey_fail_ranks(COVEY_ERROR_ARGUMENT, &rank, 1,
                            "rank %d would receive %" PRIu64 " rows, but the capacity is %" PRIu64
                            ", so none was written; raise the capacity, or send it fewer",
                            rank, rows, capacity);
}

covey_status covey_fail_value(int rank, covey_device_value what, uint64_t index, int64_t value, uint64_t limit)
{
    if (what == COVEY_DEVICE_EXPERT) {
        return covey_fail_ranks(COVEY_ERROR_ARGUMENT, &rank, 1,
                                "element %" PRIu64 " of rank %d's experts is %" PRId64 ", but there are %" PRIu64
                                "; pass a lower number, or a negative one to drop the choice",
                                index, rank, value, limit);
    }
    return covey_fail_ranks(COVEY_ERROR_ARGUMENT, &rank, 1,
                            "element %" PRIu64 " of rank %d's send_counts is %" PRId64
                            "; none may be negative, and together they must fit the input's %" PRIu64 " rows",
                            index, rank, value, limit);
}

static covey_status fail_flow_size(const covey_gpu *gpu, const covey_word *details)
{
    const int sender = (int)details[0];
    const int own = covey_outer_rank(gpu->comm, gpu->rank);
    const int pair[] = {sender < own ? sender : own, sender < own ? own : sender};
    return covey_fail_ranks(COVEY_ERROR_MISMATCH, pair, 2,
                            "channel %llu of a flow disagrees: rank %d sends %llu bytes to rank %d, which expects %llu "
                            "bytes; a receive must have the size of its send",
                            details[1], sender, details[2], own, details[3]);
}

static covey_status fail_timeout(const covey_comm *job, const covey_word *details)
{
    const covey_word index = details[2];
    const covey_word value = details[3];
    const covey_word window = details[5];
    const int peer = details[1] < (covey_word)covey_comm_size(job) ? (int)details[1] : -1;
    char what[128] = "";
    const char *advice = "check that every rank's kernel runs, with all its blocks resident, and gets that far";
    switch (details[0]) {
    case COVEY_FUNCTION_SIGNAL_WAIT:
        (void)snprintf(what, sizeof what, " for signal %llu of window #%llu to reach %llu", index, window, value);
        advice = "check that a peer sends it, and that nothing holds up that peer's stream";
        break;
    case COVEY_FUNCTION_COUNTER_WAIT:
        (void)snprintf(what, sizeof what, " for counter %llu of window #%llu to reach %llu", index, window, value);
        advice = "check that this rank's kernels add to it that often";
        break;
    case COVEY_FUNCTION_BARRIER:
        if (peer < 0) {
            (void)snprintf(what, sizeof what, " for its relay at barrier %llu", index);
            advice = "check that no peer is stopped";
        } else {
            (void)snprintf(what, sizeof what, " for rank %d%s at barrier %llu", peer,
                           details[5] > COVEY_RELAY_RADIX ? ", or one that it waits for," : "", index);
        }
        break;
    case COVEY_FUNCTION_CHANNEL_SEND:
        (void)snprintf(what, sizeof what, " for rank %d to make room in channel %llu", peer, index);
        advice = "check that it receives, and is not itself waiting to send more than the ring holds";
        break;
    case COVEY_FUNCTION_CHANNEL_RECEIVE:
        (void)snprintf(what, sizeof what, " for rank %d to send on channel %llu", peer, index);
        break;
    default:
        if (peer >= 0) {
            (void)snprintf(what, sizeof what, " for rank %d", peer);
        } else if (details[1] == COVEY_AWAITS_OWN_RANK) {
            advice = "check that no peer is stopped";
        }
    }
    return covey_fail_ranks(COVEY_ERROR_TIMEOUT, &peer, peer >= 0,
                            "%s timed out after %g s in a kernel of rank %d, waiting%s; %s", function_name(details[0]),
                            (double)details[4] / COVEY_SECOND, covey_comm_rank(job), what, advice);
}

static covey_status fail_argument(int rank, covey_word kind, const covey_word *details)
{
    char what[256];
    if (kind == COVEY_COMPLAINT_RANK || kind == COVEY_COMPLAINT_INDEX) {
        (void)snprintf(what, sizeof what, "%s %lld, which is out of range; pass 0 to %lld",
                       kind == COVEY_COMPLAINT_RANK ? "rank" : "index", (long long)details[1],
                       (long long)details[2] - 1);
    } else if (kind == COVEY_COMPLAINT_RANGE) {
        (void)snprintf(what, sizeof what,
                       "%llu bytes at offset %lld, outside rank %llu's part of window #%llu, which has %llu bytes",
                       details[3], (long long)details[2], details[1], details[5], details[4]);
    } else if (kind == COVEY_COMPLAINT_MISUSE && details[1] < COVEY_MISUSE_COUNT) {
        (void)snprintf(what, sizeof what, "the %s %lld; %s", misuses[details[1]].what, (long long)details[2],
                       misuses[details[1]].rule);
    } else {
        (void)snprintf(what, sizeof what, "a window that has been freed; keep it until its last kernel has ended");
    }
    return covey_fail_ranks(COVEY_ERROR_ARGUMENT, &rank, 1, "a kernel of rank %d called %s with %s", rank,
                            function_name(details[0]), what);
}

covey_comm *covey_gpu_job(const covey_gpu *gpu)
{
    covey_comm *cluster = covey_cluster_around(gpu->comm);
    return cluster != NULL ? cluster : gpu->comm;
}

covey_status covey_gpu_hear_complaint(const covey_gpu *gpu)
{
    const covey_device_slot *slot = &gpu->board->slots[gpu->rank];
    const covey_word kind =
        covey_board_load(&slot->complaint); /* pairs with the release in the device library's lodge */
    const covey_word *details = slot->details;
    covey_comm *job = covey_gpu_job(gpu);
    const int own = covey_comm_rank(job);
    switch (kind) {
    case COVEY_COMPLAINT_NONE:
        return COVEY_OK;
    case COVEY_COMPLAINT_SIZE:
        return covey_gpu_fail_pair(gpu, (int)details[0], (int)details[1], details[2], details[3]);
    case COVEY_COMPLAINT_OVERLAP:
        return covey_fail_ranks(COVEY_ERROR_STATE, &own, 1,
                                "two collectives of one communicator ran at once on rank %d's GPU; order a graph's "
                                "replay with the communicator's other work, or give it a communicator of its own",
                                own);
    case COVEY_COMPLAINT_FLOW_SIZE:
        return fail_flow_size(gpu, details);
    case COVEY_COMPLAINT_TIMEOUT:
        return covey_health_fail(job, fail_timeout(job, details));
    case COVEY_COMPLAINT_OVERFLOW:
        return covey_health_fail(job, covey_fail_overflow((int)details[0], details[1], details[2]));
    case COVEY_COMPLAINT_VALUE:
        return covey_health_fail(job, covey_fail_value((int)details[0], (covey_device_value)details[1], details[2],
                                                       (int64_t)details[3], details[4]));
    default:
        return covey_health_fail(job, fail_argument(own, kind, details));
    }
}
