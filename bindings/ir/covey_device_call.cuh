/* Calls: the numbered steps that all ranks take together.
 *
 * Lines. A line is two 8-byte words, each with 4 bytes of data and the call's 4-byte flag, so a reader that sees both
 * flags has the data, without a fence. Odd and even calls use different halves of the arena. No rank ends a call before
 * all have greeted it, so while a rank reads one half, peers can be writing only the other.
 *
 * Meetings. Block b of rank r owns the word [b][r] in every peer's arena, and stores there the call's sequence number
 * and the stage that it has finished.
 *
 * Slow waits. A wait that lasts publishes the call in the rank's slot and polls the host's failure word. The hosts'
 * monitors compare the slots, keep the deadline, and set that word.
 */
#ifndef COVEY_DEVICE_CALL_CUH
#define COVEY_DEVICE_CALL_CUH

namespace
{

/* The four 16-bit counts in `leavers`. */
constexpr covey_word LEFT = 1, LEFT_FAILED = 1ull << 16, LEFT_PUBLISHED = 1ull << 32, LEFT_LOCKED = 1ull << 48;

struct Call {
    covey_device_view view;
    covey_launch_layout launch;
    covey_word greetings[COVEY_DEVICE_MAX_RANKS][COVEY_GREETING_LINES];
    covey_word next_poll;
    covey_word leavers;         /* the sum over all blocks, in the last one to leave; 0 in the others */
    unsigned failed, published; /* any thread may set these, atomically */
    bool locked;                /* this block took the large staging's lock */
};

static_assert(sizeof(Call) <= sizeof(covey_device_call), "the ABI's storage is too small");
static_assert(sizeof(covey_launch_layout) <= sizeof(covey_device_launch), "the ABI's storage is too small");

__device__ __forceinline__ Call &inside(covey_device_call *call)
{
    return *reinterpret_cast<Call *>(call);
}

__device__ __forceinline__ const Call &inside(const covey_device_call *call)
{
    return *reinterpret_cast<const Call *>(call);
}

__device__ __forceinline__ covey_device_comm *comm_of(const Call &call)
{
    return at<covey_device_comm>(call.launch.comm);
}

__device__ __forceinline__ covey_device_slot *slot_of(const Call &call, int rank)
{
    return at<covey_device_slot>(call.view.slots) + rank;
}

__device__ __forceinline__ bool any_leaver(const Call &call, covey_word field)
{
    return call.leavers / field % LEFT_FAILED != 0;
}

/* Never 0, which is what a fresh arena holds. */
__device__ __forceinline__ unsigned flag_of(const Call &call)
{
    return static_cast<unsigned>(call.view.sequence) | 0x80000000u;
}

__device__ __forceinline__ ulonglong2 *lines_of(const Call &call, int rank)
{
    return at<ulonglong2>(call.view.arena[rank]) + (call.view.sequence & 1 ? call.view.half_lines : 0);
}

__device__ __forceinline__ void write_line(const Call &call, ulonglong2 *line, unsigned low, unsigned high)
{
    const covey_word flag = static_cast<covey_word>(flag_of(call)) << 32;
    store_pair_relaxed(line, make_ulonglong2(flag | low, flag | high));
}

__device__ __forceinline__ bool has_arrived(const Call &call, ulonglong2 line)
{
    return (static_cast<unsigned>(line.x >> 32) == flag_of(call)) &
           (static_cast<unsigned>(line.y >> 32) == flag_of(call));
}

__device__ __forceinline__ covey_word data_of(ulonglong2 line)
{
    return line.y << 32 | static_cast<unsigned>(line.x);
}

/* A packet's second line lies 32 lines after its first, so that each of a warp's two accesses is contiguous. */
__device__ __forceinline__ ulonglong2 *packet_line(const Call &call, int sender, int receiver, unsigned index)
{
    const unsigned first =
        call.view.size * COVEY_GREETING_LINES + (sender - (sender > receiver)) * call.view.peer_lines;
    return lines_of(call, receiver) + (first + (index & ~31u) + index);
}

__device__ __forceinline__ void write_greeting(const Call &call, int peer, int line, covey_word value)
{
    write_line(call, lines_of(call, peer) + (call.view.rank * COVEY_GREETING_LINES + line),
               static_cast<unsigned>(value), static_cast<unsigned>(value >> 32));
}

__device__ __forceinline__ covey_word *meeting_word(const Call &call, int writer, int reader)
{
    return at<covey_word>(call.view.arena[reader] + call.view.meetings_offset) + (blockIdx.x * call.view.size + writer);
}

__device__ __forceinline__ covey_word stage_token(const Call &call, unsigned stage)
{
    return call.view.sequence << COVEY_STAGE_BITS | stage;
}

/* Several blocks may do this at once; they write the same values. */
__device__ __forceinline__ void publish(const Call &call)
{
    covey_device_slot *slot = slot_of(call, call.view.rank);
    for (int i = 0; i < 3; i++) {
        store_relaxed(&slot->signature[i], call.launch.signature[i]);
    }
    store_relaxed(&slot->timeout, call.launch.timeout);
    store_release(&slot->call, call.view.sequence << 1 | 1); /* pairs with the monitor's acquire in gpu_watch.c */
}

/* How many calls a rank has ended. It lies in that rank's arena, where it would meet itself. */
__device__ __forceinline__ covey_word *progress_word(const Call &call, int rank)
{
    return at<covey_word>(call.view.arena[rank] + call.view.meetings_offset) + rank;
}

/* Tells the host how far the peers have come. A GPU that is held up or stuck cannot say so itself, and a write to host
 * memory would slow every small call. */
__device__ __forceinline__ void take_census(const Call &call, covey_word now)
{
    constexpr covey_word CENSUS_INTERVAL = 20000000; /* nanoseconds */
    covey_device_slot *slot = slot_of(call, call.view.rank);
    store_relaxed(&slot->pulse, now);
    store_relaxed(&slot->pulse_call, call.view.sequence << 1 | 1);
    if (now < load_relaxed(&comm_of(call)->next_census)) {
        return;
    }
    store_relaxed(&comm_of(call)->next_census, now + CENSUS_INTERVAL);
    const covey_word own = load_relaxed(progress_word(call, call.view.rank));
    covey_word begun = 0, apart = 0;
#pragma unroll 1
    for (int peer = 0; peer < call.view.size; peer++) {
        const covey_word greeting = load_relaxed(&lines_of(call, call.view.rank)[peer * COVEY_GREETING_LINES].x);
        begun |= static_cast<covey_word>(greeting >> 32 == flag_of(call)) << peer;
        apart |= static_cast<covey_word>(load_relaxed(progress_word(call, peer)) != own) << peer;
    }
    store_relaxed(&slot->census_begun, begun);
    store_relaxed(&slot->census_apart, apart);
    store_release(&slot->census_call, call.view.sequence << 1 | 1); /* pairs with the acquire in gpu_laggards.c */
}

/* True for one of the block's threads that ask in each interval. */
__device__ __forceinline__ bool take_turn_in_block(Call &call, covey_word now)
{
    const covey_word due = atomicAdd(&call.next_poll, 0ull);
    return now >= due && atomicCAS(&call.next_poll, due, now + POLL_INTERVAL / 2) == due;
}

} // namespace

/* A launch looks for this name in the linked code, to learn whether the kernel can wait for peers. */
extern "C" __device__ __noinline__ bool covey_library_wait_in_call(covey_device_call *handle)
{
    Call &call = inside(handle);
    if (atomicOr(&call.failed, 0u) != 0) {
        return false;
    }
    const covey_word now = clock_nanoseconds();
    if (take_turn_in_block(call, now)) {
        covey_device_comm *comm = comm_of(call);
        const bool has_turn = take_turn_at_host(comm, now);
        /* Waits outside the call may take all the turns, so block 0 does not depend on getting one. */
        if (has_turn || (blockIdx.x == 0 && atomicOr(&call.published, 0u) == 0)) {
            atomicExch(&call.published, 1u);
            take_census(call, now);
            publish(call);
            copy_failure_from_host(comm);
        }
        if (has_failed(comm)) {
            atomicExch(&call.failed, 1u);
            return false;
        }
    }
    sleep_nanoseconds(NAP);
    return true;
}

namespace
{

__device__ __forceinline__ bool wait_in_call(Call &call)
{
    return covey_library_wait_in_call(reinterpret_cast<covey_device_call *>(&call));
}

__device__ __forceinline__ bool keep_waiting(Call &call, unsigned &polls)
{
    if (polls < PATIENT_POLLS) {
        polls++;
        return true;
    }
    return wait_in_call(call);
}

/* As complain, but the call fails too. */
__device__ __noinline__ void complain_in_call(Call &call, covey_complaint kind, int sender, int receiver,
                                              covey_word sent, covey_word expected)
{
    lodge(comm_of(call), kind, sender, receiver, sent, expected, 0, 0);
    while (wait_in_call(call)) {
    }
}

__device__ __forceinline__ covey_device_status block_status(bool thread_failed)
{
    return __syncthreads_or(thread_failed) ? COVEY_DEVICE_FAILED : COVEY_DEVICE_OK;
}

/* The gate only saves a spin: whoever passes it still waits for the flags. The last rank to arrive opens all gates. */
__device__ __forceinline__ void arrive_at_gate(const Call &call)
{
    const covey_word arrival = stage_token(call, call.launch.last_stage) + 1;
    covey_device_slot *own = slot_of(call, call.view.rank);
    store_relaxed(&own->gate, 0);
    store_release(&own->arrival, arrival); /* so that no opening comes before the closing above */
    fence_sequential();                    /* of two ranks that arrive at once, one sees the other */
    bool all = true;
    for (int rank = 0; rank < call.view.size; rank++) {
        /* A rank whose gate was opened late may be further on. The board starts as zeroes. */
        const covey_word seen = load_relaxed(&slot_of(call, rank)->arrival);
        all &= seen != 0 && static_cast<long long>(seen - arrival) >= 0;
    }
    if (all) {
        fence_acquire_release(); /* pairs with the others' release of their arrival */
        for (int rank = 0; rank < call.view.size; rank++) {
            store_relaxed(&slot_of(call, rank)->gate, 1);
        }
    }
}

/* Flags repeat after 2^31 calls. Each call refreshes one line that it has finished with, so none gets that old. */
__device__ __forceinline__ void refresh_one_line(const Call &call)
{
    const unsigned line = static_cast<unsigned>(call.view.sequence >> 1) % COVEY_MAX_LINES;
    if (line < call.view.half_lines) {
        write_line(call, lines_of(call, call.view.rank) + line, 0, 0);
    }
}

/* Peers that have yet to run a stage of a failed call then wait, and learn of the failure before they touch this rank's
 * buffers. */
__device__ __forceinline__ void take_back_greetings(const Call &call)
{
    for (int peer = 0; peer < call.view.size; peer++) {
        write_greeting(call, peer, 0, ~call.launch.hash);
    }
}

__device__ __forceinline__ ulonglong2 *stamp_of(const Call &call)
{
    return reinterpret_cast<ulonglong2 *>(at<covey_stamp>(call.view.stamps.rings) +
                                          call.view.sequence % COVEY_STAMP_SLOTS);
}

__device__ __forceinline__ void open_stamp(const Call &call)
{
    stamp_of(call)[0] = make_ulonglong2(call.view.sequence + 1, clock_nanoseconds());
}

__device__ __forceinline__ void close_stamp(const Call &call)
{
    const covey_word flags =
        (any_leaver(call, LEFT_FAILED) ? COVEY_STAMP_FAILED : 0) | (call.launch.ticket == 0 ? COVEY_STAMP_REPLAY : 0);
    ulonglong2 *stamp = stamp_of(call);
    stamp[1] = make_ulonglong2(call.launch.stamp_id, flags);
    stamp[2] = make_ulonglong2(call.launch.signature[0], call.launch.signature[2]);
    stamp[3] = make_ulonglong2(clock_nanoseconds(), call.view.sequence + 1);
}

__device__ __forceinline__ void finish_call(const Call &call)
{
    covey_device_comm *comm = comm_of(call);
    if (call.view.stamps.rings != 0) {
        close_stamp(call);
    }
    refresh_one_line(call);
    comm->view.sequence = call.view.sequence + 1;
    comm->running = 0;
    store_relaxed(progress_word(call, call.view.rank), call.view.sequence + 1);
    if (any_leaver(call, LEFT_PUBLISHED) || (call.launch.flags & COVEY_LAUNCH_STEPPED)) {
        store_release(&slot_of(call, call.view.rank)->call, call.view.sequence << 1);
    }
    /* Every block had finished with the staging before it left. After a failure a peer may yet write to it, so it then
     * stays locked for good. */
    if (any_leaver(call, LEFT_LOCKED) && !any_leaver(call, LEFT_FAILED)) {
        atomicExch(at<covey_word>(call.launch.staging_lock), 0ull);
    }
    if (call.launch.ticket != 0) {
        add_to_own_counter(&comm->done, 1); /* pairs with the streams' waits and the host's reads in gpu_lane.c */
    }
}

} // namespace

COVEY_DEVICE_API covey_device_status covey_device_call_begin(covey_device_call *handle,
                                                             const covey_device_launch *launch_handle,
                                                             int wants_staging)
{
    Call &call = inside(handle);
    const covey_launch_layout &launch = *reinterpret_cast<const covey_launch_layout *>(launch_handle);
    covey_device_comm *comm = at<covey_device_comm>(launch.comm);
    const bool opens = blockIdx.x == 0 && launch.first_stage == 0;
    if (threadIdx.x == blockDim.x - 1) { /* this needs nothing from the earlier kernel, and so overlaps its end */
        call.launch = launch;
        call.next_poll = 0;
        call.published = 0;
    }
    wait_for_earlier_kernel();

    for (unsigned i = threadIdx.x; i < sizeof(covey_device_view) / sizeof(covey_word); i += blockDim.x) {
        reinterpret_cast<covey_word *>(&call.view)[i] = __ldcg(reinterpret_cast<const covey_word *>(&comm->view) + i);
    }
    bool failed = false, overlapped = false;
    if (threadIdx.x == blockDim.x - 1) {
        failed = __ldcg(&comm->view.failed) != 0;
        if ((launch.flags & COVEY_LAUNCH_STEPPED) && blockIdx.x == 0) {
            failed |= load_relaxed(at<covey_word>(__ldcg(&comm->view.host_failed))) != 0;
        }
        call.failed = failed;
    }
    /* Each trip to memory has a warp of its own, so that none waits for another. */
    if (threadIdx.x == blockDim.x * 3 / 4) {
        overlapped = opens && atomicExch(&comm->running, 1ull) != 0;
    }
    if (threadIdx.x == blockDim.x / 2) {
        const bool tries = opens && wants_staging && launch.staging_lock != 0;
        call.locked = tries && atomicCAS(at<covey_word>(launch.staging_lock), 0ull, 1ull) == 0;
    }
    const bool is_stopped = __syncthreads_or(failed || overlapped);
    if (opens && call.view.stamps.rings != 0) {
        if (threadIdx.x == blockDim.x / 2) {
            open_stamp(call);
        }
        __syncthreads(); /* no peer may end the call before it has begun here; traces align their clocks by that */
    }
    if (is_stopped) {
        if (failed) {
            has_failed(comm); /* tells the host, if the cause is that the communicator is suspended */
        }
        if (overlapped) {
            complain_in_call(call, COVEY_COMPLAINT_OVERLAP, 0, 0, 0, 0);
        }
        return COVEY_DEVICE_FAILED;
    }
    if (opens) {
        for (int peer = threadIdx.x; peer < call.view.size; peer += blockDim.x) {
            write_greeting(call, peer, 0, launch.hash);
        }
        if ((launch.flags & COVEY_LAUNCH_STEPPED) && threadIdx.x == 0) {
            publish(call); /* the waits between launches cannot */
        }
    }
    return COVEY_DEVICE_OK;
}

COVEY_DEVICE_API int covey_device_call_leave(covey_device_call *handle)
{
    Call &call = inside(handle);
    __syncthreads();
    if (threadIdx.x == 0) {
        covey_word *counter = &comm_of(call)->leavers[call.launch.ticket != 0];
        covey_word leavers = LEFT + (call.failed ? LEFT_FAILED : 0) + (call.published ? LEFT_PUBLISHED : 0) +
                             (call.locked ? LEFT_LOCKED : 0);
        if (gridDim.x > 1) {
            /* The last block vouches for the others' writes only if it signs the ticket or the slot. */
            const bool vouches = call.launch.ticket != 0 || call.failed || call.published;
            leavers += vouches ? add_to_own_counter(counter, leavers) : atomicAdd(counter, leavers);
        }
        const bool last = leavers % LEFT_FAILED == gridDim.x;
        if (last && gridDim.x > 1) {
            *counter = 0;
        }
        call.leavers = last ? leavers : 0;
    }
    __syncthreads();
    return any_leaver(call, LEFT_FAILED) && call.launch.last_stage == COVEY_ALL_STAGES;
}

COVEY_DEVICE_API void covey_device_call_end(covey_device_call *handle, int paused)
{
    Call &call = inside(handle);
    const bool failed = any_leaver(call, LEFT_FAILED);
    if (failed) {
        __syncthreads(); /* the output is marked before the ticket is signed */
    }
    if (call.leavers == 0 || threadIdx.x != 0) {
        return;
    }
    if (failed) {
        store_relaxed(&comm_of(call)->view.failed, 1);
        take_back_greetings(call);
    }
    if (call.launch.last_stage == COVEY_ALL_STAGES) {
        finish_call(call);
    } else if (call.launch.flags & COVEY_LAUNCH_GATED) {
        if (paused && !failed) {
            arrive_at_gate(call);
        } else {
            store_relaxed(&slot_of(call, call.view.rank)->gate, 1);
        }
    }
}

COVEY_DEVICE_API int covey_device_call_rank(const covey_device_call *call)
{
    return inside(call).view.rank;
}

COVEY_DEVICE_API int covey_device_call_size(const covey_device_call *call)
{
    return inside(call).view.size;
}

COVEY_DEVICE_API unsigned covey_device_first_stage(const covey_device_call *call)
{
    return inside(call).launch.first_stage;
}

COVEY_DEVICE_API unsigned covey_device_last_stage(const covey_device_call *call)
{
    return inside(call).launch.last_stage;
}

COVEY_DEVICE_API covey_device_status covey_device_call_keep_waiting(covey_device_call *call, unsigned *polls)
{
    return keep_waiting(inside(call), *polls) ? COVEY_DEVICE_OK : COVEY_DEVICE_FAILED;
}

COVEY_DEVICE_API void covey_device_report_size(covey_device_call *call, int sender, int receiver,
                                               unsigned long long sent, unsigned long long expected)
{
    complain_in_call(inside(call), COVEY_COMPLAINT_SIZE, sender, receiver, sent, expected);
}

COVEY_DEVICE_API void covey_device_greet(covey_device_call *call, int peer, int word, unsigned long long value)
{
    write_greeting(inside(call), peer, word + 1, value);
}

COVEY_DEVICE_API covey_device_status covey_device_await_greetings(covey_device_call *handle, int words)
{
    Call &call = inside(handle);
    bool failed = false;
    /* From the top of the block down, where a small call has threads to spare. */
    for (int i = blockDim.x - 1 - threadIdx.x; i < call.view.size * COVEY_GREETING_LINES; i += blockDim.x) {
        const int line = i % COVEY_GREETING_LINES;
        if (line > words) {
            continue;
        }
        const ulonglong2 *source = lines_of(call, call.view.rank) + i;
        for (unsigned polls = 0; !failed; failed = !keep_waiting(call, polls)) {
            ulonglong2 seen;
            seen.y = load_relaxed(&source->y);
            seen.x =
                load_acquire(&source->x); /* pairs with the start of the peer's kernel, which released its buffers */
            /* A rank in another call is waited for like an absent one, until the monitor names the mismatch. */
            if (has_arrived(call, seen) && (line != 0 || data_of(seen) == call.launch.hash)) {
                call.greetings[i / COVEY_GREETING_LINES][line] = data_of(seen);
                break;
            }
        }
    }
    return block_status(failed);
}

COVEY_DEVICE_API unsigned long long covey_device_greeting(const covey_device_call *call, int peer, int word)
{
    return inside(call).greetings[peer][word + 1];
}

COVEY_DEVICE_API void covey_device_packet_send(covey_device_call *handle, int peer, unsigned index,
                                               covey_device_packet packet)
{
    const Call &call = inside(handle);
    ulonglong2 *line = packet_line(call, call.view.rank, peer, index);
    write_line(call, line, packet.words[0], packet.words[1]);
    write_line(call, line + 32, packet.words[2], packet.words[3]);
}

COVEY_DEVICE_API void covey_device_packet_echo(covey_device_call *handle, int peer, unsigned index,
                                               covey_device_packet packet)
{
    const Call &call = inside(handle);
    ulonglong2 *line = packet_line(call, peer, call.view.rank, index);
    write_line(call, line, packet.words[0], packet.words[1]);
    write_line(call, line + 32, packet.words[2], packet.words[3]);
}

COVEY_DEVICE_API int covey_device_packet_poll(covey_device_call *handle, int peer, unsigned index,
                                              covey_device_packet *packet)
{
    const Call &call = inside(handle);
    const ulonglong2 *line = packet_line(call, peer, call.view.rank, index);
    const ulonglong2 first = load_pair_relaxed(line);
    const ulonglong2 second = load_pair_relaxed(line + 32);
    *packet = {{static_cast<unsigned>(first.x), static_cast<unsigned>(first.y), static_cast<unsigned>(second.x),
                static_cast<unsigned>(second.y)}};
    return has_arrived(call, first) & has_arrived(call, second);
}

COVEY_DEVICE_API void covey_device_arrive(covey_device_call *handle, unsigned stage)
{
    const Call &call = inside(handle);
    __syncthreads();
    for (int peer = threadIdx.x; peer < call.view.size; peer += blockDim.x) {
        if (peer != call.view.rank) {
            /* pairs with the acquire in covey_device_await */
            store_release(meeting_word(call, call.view.rank, peer), stage_token(call, stage));
        }
    }
}

COVEY_DEVICE_API covey_device_status covey_device_await(covey_device_call *handle, unsigned stage)
{
    Call &call = inside(handle);
    bool failed = false;
    for (int peer = threadIdx.x; peer < call.view.size; peer += blockDim.x) {
        const covey_word *word = meeting_word(call, peer, call.view.rank);
        unsigned polls = 0;
        /* A peer is at most one stage ahead. */
        while (peer != call.view.rank && !failed && load_acquire(word) - stage_token(call, stage) > 1) {
            failed = !keep_waiting(call, polls);
        }
    }
    return block_status(failed);
}

COVEY_DEVICE_API int covey_device_has_large_staging(const covey_device_call *call)
{
    return inside(call).locked || (inside(call).launch.flags & COVEY_LAUNCH_KEEPS_STAGING);
}

COVEY_DEVICE_API int covey_device_shares_large_staging(const covey_device_call *call)
{
    return inside(call).launch.staging_lock != 0;
}

COVEY_DEVICE_API void *covey_device_staging(const covey_device_call *handle, int rank, int large)
{
    const covey_device_view &view = inside(handle).view;
    return at<void>(large ? view.staging[rank] : view.arena[rank] + view.spare_offset);
}

COVEY_DEVICE_API void *covey_device_resolve(const covey_device_comm *comm, int rank, unsigned long long reference)
{
    const covey_word index = reference >> COVEY_REFERENCE_OFFSET_BITS;
    const covey_word start = __ldcg(reinterpret_cast<const covey_word *>(comm + 1) + rank * COVEY_REGION_ROW + index);
    return at<void>(start + (reference - (index << COVEY_REFERENCE_OFFSET_BITS)));
}

COVEY_DEVICE_API const covey_device_comm *covey_device_call_comm(const covey_device_call *call)
{
    return comm_of(inside(call));
}

#endif
