/* How a kernel waits, and how it fails its communicator.
 *
 * A wait polls eagerly for a while. After that the GPU's waiting threads take turns at reading the host's failure word,
 * and at telling the rank's slot whom they wait for. A wait outside a call keeps its own deadline, on the GPU's clock,
 * since the host need not have seen the launch. */
#ifndef COVEY_DEVICE_WAIT_CUH
#define COVEY_DEVICE_WAIT_CUH

#include "covey_ptx.cuh"

#define COVEY_INLINE static __device__ __forceinline__

/* For a function that is large until the link has folded its constant arguments. */
#ifdef __inline_hint__
#define COVEY_DEVICE_FOLDED COVEY_DEVICE_API __inline_hint__
#else
#define COVEY_DEVICE_FOLDED COVEY_DEVICE_API
#endif

constexpr unsigned PATIENT_POLLS = 256;      /* about 100 microseconds */
constexpr covey_word POLL_INTERVAL = 200000; /* nanoseconds between reads of host memory */
constexpr unsigned NAP = 500;                /* nanoseconds between slow polls */

template <class T> COVEY_INLINE T *at(covey_word address)
{
    return reinterpret_cast<T *>(address);
}

/* A field that the host wrote before the launch, and that no kernel changes. */
template <class T> COVEY_INLINE T fixed(const T &field)
{
    return __ldg(&field);
}

COVEY_INLINE covey_device_status status_of(bool ok)
{
    return ok ? COVEY_DEVICE_OK : COVEY_DEVICE_FAILED;
}

COVEY_INLINE covey_device_slot *own_slot(const covey_device_comm *comm)
{
    return at<covey_device_slot>(fixed(comm->view.slots)) + fixed(comm->view.rank);
}

/* While the communicator is suspended, the word is the address at which to tell the host that a kernel ran. */
COVEY_INLINE bool has_failed(const covey_device_comm *comm)
{
    const covey_word failed = load_relaxed(&comm->view.failed);
    if (failed > 1) {
        store_relaxed(at<covey_word>(failed), 1); /* pairs with covey_gpu_find_replay */
    }
    return failed != 0;
}

/* True for one of the GPU's threads that ask in each interval. */
COVEY_INLINE bool take_turn_at_host(covey_device_comm *comm, covey_word now)
{
    const covey_word due = load_relaxed(&comm->next_host_poll);
    return now >= due && atomicCAS(&comm->next_host_poll, due, now + POLL_INTERVAL) == due;
}

COVEY_INLINE void copy_failure_from_host(covey_device_comm *comm)
{
    if (load_relaxed(at<covey_word>(fixed(comm->view.host_failed))) != 0) {
        store_relaxed(&comm->view.failed, 1);
    }
}

COVEY_INLINE bool ask_for_failure(covey_device_comm *comm)
{
    if (take_turn_at_host(comm, clock_nanoseconds())) {
        copy_failure_from_host(comm);
    }
    return has_failed(comm);
}

/* The details are as enum covey_complaint lists them. Only the GPU's first complaint counts. */
COVEY_INLINE void lodge(covey_device_comm *comm, covey_complaint kind, covey_word first, covey_word second,
                        covey_word third, covey_word fourth, covey_word fifth, covey_word sixth)
{
    if (atomicExch(&comm->complained, 1ull) != 0) {
        return;
    }
    covey_device_slot *slot = own_slot(comm);
    const covey_word details[COVEY_COMPLAINT_DETAILS] = {first, second, third, fourth, fifth, sixth};
#pragma unroll
    for (int i = 0; i < COVEY_COMPLAINT_DETAILS; i++) {
        store_relaxed(&slot->details[i], details[i]);
    }
    store_release(&slot->complaint, kind); /* pairs with the monitor's acquire in gpu_complaint.c */
}

/* Returns once the monitor has made the complaint the communicator's failure, so the host cannot miss it. */
static __device__ __noinline__ void complain(covey_device_comm *comm, covey_complaint kind, covey_word first = 0,
                                             covey_word second = 0, covey_word third = 0, covey_word fourth = 0,
                                             covey_word fifth = 0, covey_word sixth = 0)
{
    lodge(comm, kind, first, second, third, fourth, fifth, sixth);
    while (!ask_for_failure(comm)) {
        sleep_nanoseconds(20 * NAP);
    }
}

COVEY_DEVICE_API int covey_device_abi_version(void)
{
    return COVEY_DEVICE_ABI_VERSION;
}

COVEY_DEVICE_API void covey_device_follow_stream(void)
{
    wait_for_earlier_kernel();
}

COVEY_DEVICE_API void covey_device_admit_follower(void)
{
    start_later_kernel();
}

COVEY_DEVICE_API int covey_device_has_failed(const covey_device_comm *comm)
{
    return has_failed(comm);
}

COVEY_DEVICE_API int covey_device_ask_for_failure(covey_device_comm *comm)
{
    return ask_for_failure(comm);
}

COVEY_DEVICE_API void covey_device_report_overflow(covey_device_comm *comm, int rank, unsigned long long rows,
                                                   unsigned long long capacity)
{
    complain(comm, COVEY_COMPLAINT_OVERFLOW, rank, rows, capacity);
}

COVEY_DEVICE_API void covey_device_report_value(covey_device_comm *comm, int rank, covey_device_value what,
                                                unsigned long long index, long long value, unsigned long long limit)
{
    complain(comm, COVEY_COMPLAINT_VALUE, rank, what, index, value, limit);
}

#ifndef COVEY_DEVICE_CALLS_ONLY

struct Patience {
    covey_word polls;
    covey_word since; /* when the wait became slow */
};

static_assert(sizeof(Patience) == sizeof(covey_device_patience), "the ABI's storage has another size");

/* What a timeout reports. */
struct Awaited {
    covey_device_function function;
    int peer; /* a rank of the job, or COVEY_AWAITS_ANYONE or COVEY_AWAITS_OWN_RANK */
    int index;
    covey_word value, window;
    covey_word timeout; /* 0 for the communicator's */
};

/* One slow poll's wait. It returns the new Patience::since, or 0 once the communicator has failed. */
COVEY_INLINE covey_word wait_slowly(covey_device_comm *comm, covey_word since, const Awaited &what)
{
    const covey_word now = clock_nanoseconds();
    if (take_turn_at_host(comm, now)) {
        store_relaxed(&own_slot(comm)->waiting,
                      now << COVEY_AWAITED_BITS | (static_cast<unsigned>(what.peer) & COVEY_AWAITS_ANYONE));
        copy_failure_from_host(comm);
    }
    if (has_failed(comm)) {
        return 0;
    }
    const covey_word timeout = what.timeout != 0 ? what.timeout : fixed(comm->timeout);
    if (since != 0 && now > since && now - since > timeout) {
        complain(comm, COVEY_COMPLAINT_TIMEOUT, what.function, what.peer, what.index, what.value, timeout, what.window);
        return 0;
    }
    sleep_nanoseconds(NAP);
    return since != 0 ? since : now | 1;
}

/* A launch looks for this name in the linked code, to learn whether the kernel can wait for peers. */
extern "C" __device__ __noinline__ covey_word covey_library_wait_for_peers(covey_device_comm *comm, covey_word since,
                                                                           Awaited what)
{
    return wait_slowly(comm, since, what);
}

static __device__ __noinline__ covey_word wait_for_host(covey_device_comm *comm, covey_word since,
                                                        covey_device_function function)
{
    return wait_slowly(comm, since, {function, COVEY_AWAITS_OWN_RANK});
}

COVEY_INLINE bool keep_waiting(covey_device_comm *comm, Patience &patience, const Awaited &what)
{
    if (patience.polls < PATIENT_POLLS) {
        patience.polls++;
        return true;
    }
    patience.since = covey_library_wait_for_peers(comm, patience.since, what);
    return patience.since != 0;
}

/* For a wait that needs no other block to run. */
COVEY_INLINE bool keep_waiting_for_host(covey_device_comm *comm, Patience &patience, covey_device_function function)
{
    if (patience.polls < PATIENT_POLLS) {
        patience.polls++;
        return true;
    }
    patience.since = wait_for_host(comm, patience.since, function);
    return patience.since != 0;
}

COVEY_DEVICE_API covey_device_status covey_device_keep_waiting(covey_device_comm *comm, covey_device_patience *patience,
                                                               int peer)
{
    Patience inside = {patience->opaque[0], patience->opaque[1]};
    const bool ok = keep_waiting(comm, inside, {COVEY_FUNCTION_KEEP_WAITING, peer < 0 ? COVEY_AWAITS_ANYONE : peer});
    *patience = {{inside.polls, inside.since}};
    return status_of(ok);
}

#endif
#endif
