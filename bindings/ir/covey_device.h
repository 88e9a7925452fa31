/* Covey for GPU code: a stable C ABI, which is linked into a kernel as LTO-IR. This header is its reference.
 *
 * Conventions
 *   - Handles come from the host (covey.h). A peer is a rank in the whole communicator. Offsets count bytes.
 *   - All threads of a `scope` call a function together, with the same arguments, and all get the same result.
 *     Functions marked "Block" have the scope of the block, and synchronise it.
 *   - Every wait ends when the communicator fails, as it does on abort and at its deadline, and then returns
 *     COVEY_DEVICE_FAILED. So does every later wait that is not already satisfied.
 *   - Arguments are trusted. A checked build of the library tests them, and fails the communicator with what it found.
 *
 * Later releases only add to this header, and IR that was built against it links with their library.
 */
#ifndef COVEY_DEVICE_H
#define COVEY_DEVICE_H

#define COVEY_DEVICE_ABI_VERSION 1

#define COVEY_DEVICE_MAX_RANKS 64   /* on one host */
#define COVEY_DEVICE_BARRIERS 256   /* of a communicator */
#define COVEY_DEVICE_SIGNALS 1024   /* of each rank's part of a window */
#define COVEY_DEVICE_COUNTERS 256   /* likewise */
#define COVEY_DEVICE_MAX_BLOCKS 256 /* of a call */
#define COVEY_DEVICE_GREETING_WORDS 7

typedef enum covey_device_status { COVEY_DEVICE_OK = 0, COVEY_DEVICE_FAILED = 1 } covey_device_status;

typedef enum covey_device_scope {
    COVEY_DEVICE_THREAD = 0,
    COVEY_DEVICE_WARP = 1, /* of 32 threads */
    COVEY_DEVICE_BLOCK = 2
} covey_device_scope;

typedef enum covey_device_team {
    COVEY_DEVICE_WORLD = 0,
    COVEY_DEVICE_NEAR = 1, /* the ranks that all reach each other's GPU memory by load and store */
    COVEY_DEVICE_RAIL = 2  /* the ranks at this one's position on each host */
} covey_device_team;

/* What a barrier orders. Bits. */
typedef enum covey_device_order {
    COVEY_DEVICE_RELAXED = 0,
    COVEY_DEVICE_ACQUIRE = 1, /* later accesses see what the peers released, or wrote in earlier kernels */
    COVEY_DEVICE_RELEASE = 2, /* the scope's earlier accesses come first; it costs a microsecond or more */
    COVEY_DEVICE_ACQUIRE_RELEASE = 3
} covey_device_order;

/* The next three have the values of covey.h's covey_signal_op, covey_type and covey_op. */
typedef enum covey_device_signal_op { COVEY_DEVICE_SIGNAL_ADD = 0, COVEY_DEVICE_SIGNAL_SET = 1 } covey_device_signal_op;

typedef enum covey_device_type {
    COVEY_DEVICE_BOOL = 0,
    COVEY_DEVICE_INT8 = 1,
    COVEY_DEVICE_UINT8 = 2,
    COVEY_DEVICE_INT16 = 3,
    COVEY_DEVICE_UINT16 = 4,
    COVEY_DEVICE_INT32 = 5,
    COVEY_DEVICE_UINT32 = 6,
    COVEY_DEVICE_INT64 = 7,
    COVEY_DEVICE_UINT64 = 8,
    COVEY_DEVICE_FLOAT8_E4M3 = 9,
    COVEY_DEVICE_FLOAT8_E5M2 = 10,
    COVEY_DEVICE_FLOAT16 = 11,
    COVEY_DEVICE_BFLOAT16 = 12,
    COVEY_DEVICE_FLOAT32 = 13,
    COVEY_DEVICE_FLOAT64 = 14
} covey_device_type;

typedef enum covey_device_op {
    COVEY_DEVICE_SUM = 0,
    COVEY_DEVICE_PRODUCT = 1,
    COVEY_DEVICE_MIN = 2,
    COVEY_DEVICE_MAX = 3,
    COVEY_DEVICE_AVG = 4,
    COVEY_DEVICE_AND = 6,
    COVEY_DEVICE_OR = 7,
    COVEY_DEVICE_XOR = 8
} covey_device_op;

/* What covey_device_report_value is about. */
typedef enum covey_device_value {
    COVEY_DEVICE_EXPERT = 0, /* an expert's number, where there are `limit` */
    COVEY_DEVICE_COUNT = 1   /* a count of rows to send, where the input has `limit` */
} covey_device_value;

typedef struct covey_device_comm covey_device_comm;
typedef struct covey_device_window covey_device_window;
typedef struct covey_device_flow covey_device_flow;

/* How long a thread has been waiting. It starts as zeroes. */
typedef struct covey_device_patience {
    unsigned long long opaque[2];
} covey_device_patience;

/* A block's end of one channel of a flow. It must be __shared__. */
typedef struct covey_device_channel {
    unsigned long long opaque[448];
} covey_device_channel;

/* What the host tells one launch about its call. It is passed as a kernel argument. */
typedef struct covey_device_launch {
    unsigned long long opaque[12];
} covey_device_launch;

/* A block's view of the call. It must be __shared__. */
typedef struct covey_device_call {
    unsigned long long opaque[704];
} covey_device_call;

/* Sixteen bytes of data. */
typedef struct covey_device_packet {
    unsigned words[4];
} covey_device_packet;

/* Eight bytes of data with a flag. In memory it must be aligned to 16 bytes, and start as zeroes. */
typedef struct covey_device_line {
    unsigned long long opaque[2];
} covey_device_line;

#if defined(__CUDACC__) || defined(__CUDA_ARCH__)
#define COVEY_DEVICE_API extern "C" __device__

/* The library's COVEY_DEVICE_ABI_VERSION. */
COVEY_DEVICE_API int covey_device_abi_version(void);

/* In a launch that may overlap the end of the kernel before it, every thread calls this before it touches memory. */
COVEY_DEVICE_API void covey_device_follow_stream(void);

/* Once a thread of each block has called this, such a launch after this kernel may start. Its blocks then take room on
 * the GPU, so call this only when the block will wait for no kernel that has yet to start. */
COVEY_DEVICE_API void covey_device_admit_follower(void);

/* ---- Ranks and teams ------------------------------------------------------------------------------------------- */

COVEY_DEVICE_API int covey_device_rank(const covey_device_comm *comm);
COVEY_DEVICE_API int covey_device_size(const covey_device_comm *comm);

/* A team's members are numbered from 0, in the order of their ranks. */
COVEY_DEVICE_API int covey_device_team_size(const covey_device_comm *comm, covey_device_team team);
COVEY_DEVICE_API int covey_device_team_rank(const covey_device_comm *comm, covey_device_team team);
COVEY_DEVICE_API int covey_device_team_peer(const covey_device_comm *comm, covey_device_team team, int member);

/* ---- Failure, and waits of your own ---------------------------------------------------------------------------- */

/* The first gives what this GPU knows. The second is for long waits: now and then it also asks the host. */
COVEY_DEVICE_API int covey_device_has_failed(const covey_device_comm *comm);
COVEY_DEVICE_API int covey_device_ask_for_failure(covey_device_comm *comm);

/* Call this after each unsuccessful poll, and give up when it fails. `peer` is whom a timeout blames, or -1. */
COVEY_DEVICE_API covey_device_status covey_device_keep_waiting(covey_device_comm *comm, covey_device_patience *patience,
                                                               int peer);

/* These fail the communicator with COVEY_ERROR_ARGUMENT and blame `rank`, and return once it has failed. The first says
 * that the rank would receive more rows than its capacity, the second that element `index` of its array is wrong. In a
 * call, follow them with covey_device_call_keep_waiting until that fails, which marks the call. */
COVEY_DEVICE_API void covey_device_report_overflow(covey_device_comm *comm, int rank, unsigned long long rows,
                                                   unsigned long long capacity);
COVEY_DEVICE_API void covey_device_report_value(covey_device_comm *comm, int rank, covey_device_value what,
                                                unsigned long long index, long long value, unsigned long long limit);

/* ---- Barriers --------------------------------------------------------------------------------------------------
 * Barrier `index` joins one scope on each rank of the team: usually the blocks with one blockIdx. It can be used again
 * at once, and in later kernels, but by one scope of a rank at a time. It does not flush puts.
 */

COVEY_DEVICE_API covey_device_status covey_device_barrier(covey_device_comm *comm, covey_device_team team, int index,
                                                          covey_device_order order, covey_device_scope scope);

/* Its two halves, for work in between. */
COVEY_DEVICE_API covey_device_status covey_device_barrier_arrive(covey_device_comm *comm, covey_device_team team,
                                                                 int index, covey_device_order order,
                                                                 covey_device_scope scope);
COVEY_DEVICE_API covey_device_status covey_device_barrier_wait(covey_device_comm *comm, covey_device_team team,
                                                               int index, covey_device_order order,
                                                               covey_device_scope scope);

/* ---- Windows --------------------------------------------------------------------------------------------------- */

COVEY_DEVICE_API covey_device_comm *covey_device_window_comm(const covey_device_window *window);
COVEY_DEVICE_API unsigned long long covey_device_window_bytes(const covey_device_window *window, int peer);

/* Whether loads and stores reach the peer's part. If not, its pointer is NULL. */
COVEY_DEVICE_API int covey_device_window_reaches(const covey_device_window *window, int peer);
COVEY_DEVICE_API void *covey_device_window_peer(const covey_device_window *window, int peer, unsigned long long offset);
COVEY_DEVICE_API void *covey_device_window_local(const covey_device_window *window, unsigned long long offset);

/* ---- Puts, gets, signals and counters --------------------------------------------------------------------------
 * These work for every peer, whether or not loads and stores reach it. A local buffer lies in global memory. A put or a
 * get may go on after it has returned: leave its buffer alone until a flush, or a counter, says that it has ended.
 */

COVEY_DEVICE_API covey_device_status covey_device_put(covey_device_window *window, int peer, unsigned long long offset,
                                                      const void *input, unsigned long long bytes,
                                                      covey_device_scope scope);
COVEY_DEVICE_API covey_device_status covey_device_get(covey_device_window *window, int peer, unsigned long long offset,
                                                      void *output, unsigned long long bytes, covey_device_scope scope);

/* One thread puts the low 1, 2, 4 or 8 `bytes` of `value`, at a multiple of that size. */
COVEY_DEVICE_API covey_device_status covey_device_put_value(covey_device_window *window, int peer,
                                                            unsigned long long offset, unsigned long long value,
                                                            int bytes);

/* One thread adds to an integer or a float of 32 or 64 bits, atomically among all such calls. `value` holds the bits of
 * the element. So does *before, of what was there; unless `before` is NULL the call waits for it. */
COVEY_DEVICE_API covey_device_status covey_device_atomic_add(covey_device_window *window, int peer,
                                                             unsigned long long offset, covey_device_type type,
                                                             unsigned long long value, unsigned long long *before);

/* Waits until the scope's puts, gets, additions and signals on the window have ended, and have arrived. */
COVEY_DEVICE_API covey_device_status covey_device_flush(covey_device_window *window, covey_device_scope scope);

/* Changes the peer's signal once, after all that the scope has put or stored into that peer's part. */
COVEY_DEVICE_API covey_device_status covey_device_signal(covey_device_window *window, int peer, int index,
                                                         unsigned long long value, covey_device_signal_op op,
                                                         covey_device_scope scope);

/* Waits until this rank's signal is at least `value`. The second replaces the communicator's timeout; ~0 is never. */
COVEY_DEVICE_API covey_device_status covey_device_signal_wait(covey_device_window *window, int index,
                                                              unsigned long long value, covey_device_scope scope);
COVEY_DEVICE_API covey_device_status covey_device_signal_wait_for(covey_device_window *window, int index,
                                                                  unsigned long long value,
                                                                  unsigned long long nanoseconds,
                                                                  covey_device_scope scope);
COVEY_DEVICE_API unsigned long long covey_device_signal_read(const covey_device_window *window, int index);

/* A counter is this rank's own. It goes up by 1 once the scope's puts and gets so far are done with their buffers. */
COVEY_DEVICE_API covey_device_status covey_device_counter_add(covey_device_window *window, int index,
                                                              covey_device_scope scope);
COVEY_DEVICE_API covey_device_status covey_device_counter_wait(covey_device_window *window, int index,
                                                               unsigned long long value, covey_device_scope scope);
COVEY_DEVICE_API unsigned long long covey_device_counter_read(const covey_device_window *window, int index);

/* ---- Copies and reductions -------------------------------------------------------------------------------------
 * The scope shares the work, and synchronises before and after it. Pointers are to global or shared memory, a peer's
 * too, and are fastest when aligned to 16 bytes.
 *
 * `scratch` is NULL, or shared memory of the scope's own, aligned to 16 bytes. With it, GPUs that have TMA (sm_90 and
 * later) move aligned global data through there, so that few threads can keep much of it under way.
 */

COVEY_DEVICE_API void covey_device_copy(void *output, const void *input, unsigned long long bytes,
                                        covey_device_scope scope, void *scratch, unsigned scratch_bytes);

/* Combines `count` elements of each input, in order and to the same bits as a collective, and stores the result to each
 * output. An output may be an input. With a constant type and op only their code is linked. */
COVEY_DEVICE_API void covey_device_reduce_copy(void *const *outputs, int output_count, const void *const *inputs,
                                               int input_count, unsigned long long count, covey_device_type type,
                                               covey_device_op op, covey_device_scope scope, void *scratch,
                                               unsigned scratch_bytes);

/* ---- Flows -----------------------------------------------------------------------------------------------------
 * A block opens one channel of a flow, and exchanges messages with the blocks that open it on other ranks. Messages
 * from one rank to another arrive in order, and a receive has the size of its send. A message takes as many slots as
 * it needs; a send waits while the ring is full, so a block must receive before it has sent a whole ring to a peer that
 * is also sending. The rings keep their place from one kernel to the next.
 *
 * All of these are "Block", for a block of whole warps.
 */

COVEY_DEVICE_API covey_device_status covey_device_channel_open(covey_device_channel *channel, covey_device_flow *flow,
                                                               int index);

/* Returns COVEY_DEVICE_FAILED if anything on the channel has. */
COVEY_DEVICE_API covey_device_status covey_device_channel_close(covey_device_channel *channel);

/* Any one thread may ask these. */
COVEY_DEVICE_API int covey_device_channel_rank(const covey_device_channel *channel);
COVEY_DEVICE_API int covey_device_channel_size(const covey_device_channel *channel);
COVEY_DEVICE_API unsigned covey_device_channel_slot_bytes(const covey_device_channel *channel);

COVEY_DEVICE_API covey_device_status covey_device_channel_send(covey_device_channel *channel, int peer,
                                                               const void *input, unsigned long long bytes);
COVEY_DEVICE_API covey_device_status covey_device_channel_receive(covey_device_channel *channel, int peer, void *output,
                                                                  unsigned long long bytes);

/* Receives `count` elements, and stores each combined with the one of `input`, in that order. `output` may be `input`.
 */
COVEY_DEVICE_API covey_device_status covey_device_channel_receive_reduce(covey_device_channel *channel, int peer,
                                                                         void *output, const void *input,
                                                                         unsigned long long count,
                                                                         covey_device_type type, covey_device_op op);

/* A message from registers: one packet for each thread, all in one slot, which the peer's same thread receives. A
 * failed receive gives all ones, which is NaN in every float type. */
COVEY_DEVICE_API covey_device_status covey_device_channel_send_packet(covey_device_channel *channel, int peer,
                                                                      const covey_device_packet *packet);
COVEY_DEVICE_API covey_device_status covey_device_channel_receive_packet(covey_device_channel *channel, int peer,
                                                                         covey_device_packet *packet);

/* The same with several ranks at once, which with lines of 16 bytes is quicker than one after another. A broadcast goes
 * to all other ranks. A gather receives packets[i] from rank first + i, and skips this rank and those past the last.
 * Its `count` should be a small constant. */
COVEY_DEVICE_API covey_device_status covey_device_channel_broadcast_packet(covey_device_channel *channel,
                                                                           const covey_device_packet *packet);
COVEY_DEVICE_API covey_device_status covey_device_channel_gather_packets(covey_device_channel *channel, int first,
                                                                         int count, covey_device_packet *packets);

/* ---- Multicast (NVLS) ------------------------------------------------------------------------------------------
 * One access to a multicast address goes to every rank's part of a window, and the switch does the reducing, in an
 * order of its own. Addresses are aligned to 16 bytes. Order these with the peers' accesses by a barrier.
 */

/* NULL unless the window has one: docs/multicast.md says when. */
COVEY_DEVICE_API void *covey_device_window_multicast(const covey_device_window *window, unsigned long long offset);

/* Whether load and reduce take them. With any others they trap. */
COVEY_DEVICE_API int covey_device_multicast_supports(covey_device_type type, covey_device_op op);

/* A barrier alone does not order a multicast access with a plain one to the same data, in either direction. Call this
 * after the barrier, before the later access. */
COVEY_DEVICE_API void covey_device_multicast_fence(covey_device_scope scope);

/* The reduction of all ranks' packets. */
COVEY_DEVICE_API void covey_device_multicast_load(covey_device_packet *packet, const void *address,
                                                  covey_device_type type, covey_device_op op);
COVEY_DEVICE_API void covey_device_multicast_store(void *address, const covey_device_packet *packet);

/* Combines the packet into every rank's. */
COVEY_DEVICE_API void covey_device_multicast_reduce(void *address, const covey_device_packet *packet,
                                                    covey_device_type type, covey_device_op op);

/* ---- Calls -----------------------------------------------------------------------------------------------------
 * A *call* is one numbered step of a communicator, which a kernel on every rank takes together, in order with the
 * built-in collectives and checked like them. They are written this way. The kernel has a covey_device_launch
 * parameter, a one-dimensional grid and block, and this shape:
 *
 *     __shared__ covey_device_call call;
 *     covey_device_call_begin(&call, &launch, 0);
 *     ... greet, exchange packets, meet ...
 *     if (covey_device_call_leave(&call)) { ...mark the output as invalid... }
 *     covey_device_call_end(&call, 0);
 */

/* Block. Tells every peer which call this is. With `wants_staging`, block 0 also tries to claim the large staging,
 * which communicators may share. If the communicator has already failed, go straight to leave. */
COVEY_DEVICE_API covey_device_status covey_device_call_begin(covey_device_call *call, const covey_device_launch *launch,
                                                             int wants_staging);

/* Block. Non-zero in the last block to leave, if the call failed and no further launch belongs to it. */
COVEY_DEVICE_API int covey_device_call_leave(covey_device_call *call);

/* Block. `paused` says that stages remain for the next launch. */
COVEY_DEVICE_API void covey_device_call_end(covey_device_call *call, int paused);

COVEY_DEVICE_API int covey_device_call_rank(const covey_device_call *call);
COVEY_DEVICE_API int covey_device_call_size(const covey_device_call *call);

/* A call is a row of *stages* with a wait between each two: the greeting ends stage 0, and meeting s ends stage s.
 * Where kernels must not wait for each other, the host gives each stage a launch of its own, and waits between them.
 * These give the stages that this launch may run. */
COVEY_DEVICE_API unsigned covey_device_first_stage(const covey_device_call *call);
COVEY_DEVICE_API unsigned covey_device_last_stage(const covey_device_call *call);

/* ---- Waiting --------------------------------------------------------------------------------------------------- */

/* Call this after each unsuccessful poll, with a counter that starts at 0, and give up when it fails. */
COVEY_DEVICE_API covey_device_status covey_device_call_keep_waiting(covey_device_call *call, unsigned *polls);

/* Fails the communicator, because `sender` sends `sent` bytes where `receiver` expects `expected`. */
COVEY_DEVICE_API void covey_device_report_size(covey_device_call *call, int sender, int receiver,
                                               unsigned long long sent, unsigned long long expected);

/* ---- Greetings: a few words to each peer, at the start of a call ----------------------------------------------- */

/* One thread of the grid sends each word, in stage 0. `peer` may be this rank. */
COVEY_DEVICE_API void covey_device_greet(covey_device_call *call, int peer, int word, unsigned long long value);

/* Block. Waits until every rank has begun the same call and has sent its first `words` words. Some block of every call
 * must do this: it is what keeps a rank from running more than one call ahead. */
COVEY_DEVICE_API covey_device_status covey_device_await_greetings(covey_device_call *call, int words);

COVEY_DEVICE_API unsigned long long covey_device_greeting(const covey_device_call *call, int peer, int word);

/* ---- Packets: data that carries its own flags, and needs no fence ---------------------------------------------- */

/* Each index is sent to a peer at most once in a call, and the peer must receive it in that call. A warp is fastest
 * with 32 neighbouring indices that start at a multiple of 32. */
COVEY_DEVICE_API void covey_device_packet_send(covey_device_call *call, int peer, unsigned index,
                                               covey_device_packet packet);

/* Delivers a packet to this rank as if `peer` had sent it, so that its blocks can tell each other something. The peer
 * must not send that index in this call. */
COVEY_DEVICE_API void covey_device_packet_echo(covey_device_call *call, int peer, unsigned index,
                                               covey_device_packet packet);

/* Never waits. Non-zero if the packet has arrived. */
COVEY_DEVICE_API int covey_device_packet_poll(covey_device_call *call, int peer, unsigned index,
                                              covey_device_packet *packet);

/* ---- Meetings: a barrier among the blocks that have one index on all ranks ------------------------------------- */

/* Block. Stages count up from 1, after the greetings. What the block wrote before arriving is visible to its
 * counterparts once they have waited for that stage. */
COVEY_DEVICE_API void covey_device_arrive(covey_device_call *call, unsigned stage);
COVEY_DEVICE_API covey_device_status covey_device_await(covey_device_call *call, unsigned stage);

/* ---- Peers' memory --------------------------------------------------------------------------------------------- */

/* Whether this call has the large staging. Only block 0 knows, in stage 0. */
COVEY_DEVICE_API int covey_device_has_large_staging(const covey_device_call *call);

/* Whether another communicator may get the large staging next. Peers must then have finished with it before the call
 * ends; otherwise their next greeting is soon enough. */
COVEY_DEVICE_API int covey_device_shares_large_staging(const covey_device_call *call);

/* A rank's staging, which may be used once it has greeted: the large one if it has that, or else the spare one. */
COVEY_DEVICE_API void *covey_device_staging(const covey_device_call *call, int rank, int large);

/* The address of a place in that rank's windows or registered buffers, from the reference that its host made. */
COVEY_DEVICE_API void *covey_device_resolve(const covey_device_comm *comm, int rank, unsigned long long reference);

COVEY_DEVICE_API const covey_device_comm *covey_device_call_comm(const covey_device_call *call);

/* ---- Lines and words: the parts of a protocol of your own ------------------------------------------------------
 * A line or a word has one writer and one reader, and may lie in any memory that both reach, pinned host memory too.
 * None of these waits for a peer. */

/* Adds 1 to a counter that only this GPU touches, and returns its old value. Whoever adds later sees all that this
 * thread had written or seen. */
COVEY_DEVICE_API unsigned long long covey_device_count(unsigned long long *counter);

/* A reader that finds the flag in what it polled has the value, without a fence. Only a flag's low 31 bits count. */
COVEY_DEVICE_API void covey_device_line_send(covey_device_line *line, unsigned flag, unsigned long long value);
COVEY_DEVICE_API covey_device_line covey_device_line_poll(const covey_device_line *line);
COVEY_DEVICE_API int covey_device_line_has_flag(covey_device_line seen, unsigned flag);
COVEY_DEVICE_API unsigned long long covey_device_line_value(covey_device_line seen);

/* Whoever acquires a released value sees all that the writer had written or seen. Store and poll order nothing. */
COVEY_DEVICE_API void covey_device_word_store(unsigned long long *word, unsigned long long value);
COVEY_DEVICE_API void covey_device_word_release(unsigned long long *word, unsigned long long value);
COVEY_DEVICE_API unsigned long long covey_device_word_poll(const unsigned long long *word);
COVEY_DEVICE_API unsigned long long covey_device_word_acquire(const unsigned long long *word);

/* Makes the thread's later stores and lines count as released. */
COVEY_DEVICE_API void covey_device_fence(void);

COVEY_DEVICE_API unsigned long long covey_device_clock(void); /* in nanoseconds */
COVEY_DEVICE_API void covey_device_sleep(unsigned nanoseconds);

#endif
#endif
