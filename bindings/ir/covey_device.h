/* Covey for GPU code: the C ABI on which the built-in kernels are written. It is linked into a kernel as LTO-IR.
 *
 * A *call* is one numbered step of a communicator, which a kernel on every rank takes together:
 *
 *     __shared__ covey_device_call call;
 *     covey_device_call_begin(&call, &launch, 0);
 *     ... greet, exchange packets, meet ...
 *     if (covey_device_call_leave(&call)) { ...mark the output as invalid... }
 *     covey_device_call_end(&call, 0);
 *
 * Functions marked "Block" must be reached by all threads of a one-dimensional block, and synchronise it.
 * Every wait ends when the communicator fails, as it does at the deadline, and then returns COVEY_DEVICE_FAILED.
 */
#ifndef COVEY_DEVICE_H
#define COVEY_DEVICE_H

#define COVEY_DEVICE_ABI_VERSION 1

#define COVEY_DEVICE_MAX_RANKS 64
#define COVEY_DEVICE_MAX_BLOCKS 256
#define COVEY_DEVICE_GREETING_WORDS 7

typedef enum covey_device_status { COVEY_DEVICE_OK = 0, COVEY_DEVICE_FAILED = 1 } covey_device_status;

typedef struct covey_device_comm covey_device_comm;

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

/* ---- The call -------------------------------------------------------------------------------------------------- */

/* Block. Tells every peer which call this is. With `wants_staging`, block 0 also tries to claim the large staging,
 * which communicators may share. If the communicator has already failed, go straight to leave. */
COVEY_DEVICE_API covey_device_status covey_device_call_begin(covey_device_call *call, const covey_device_launch *launch,
                                                             int wants_staging);

/* Block. Non-zero in the last block to leave, if the call failed and no further launch belongs to it. */
COVEY_DEVICE_API int covey_device_call_leave(covey_device_call *call);

/* Block. `paused` says that stages remain for the next launch. */
COVEY_DEVICE_API void covey_device_call_end(covey_device_call *call, int paused);

COVEY_DEVICE_API int covey_device_rank(const covey_device_call *call);
COVEY_DEVICE_API int covey_device_size(const covey_device_call *call);

/* A call is a row of *stages* with a wait between each two: the greeting ends stage 0, and meeting s ends stage s.
 * Where kernels must not wait for each other, the host gives each stage a launch of its own, and waits between them.
 * These give the stages that this launch may run. */
COVEY_DEVICE_API unsigned covey_device_first_stage(const covey_device_call *call);
COVEY_DEVICE_API unsigned covey_device_last_stage(const covey_device_call *call);

/* ---- Waiting --------------------------------------------------------------------------------------------------- */

/* Call this after each unsuccessful poll, with a counter that starts at 0, and give up when it fails. */
COVEY_DEVICE_API covey_device_status covey_device_keep_waiting(covey_device_call *call, unsigned *polls);

/* Fails the communicator, because `sender` sends `sent` bytes where `receiver` expects `expected`. */
COVEY_DEVICE_API void covey_device_report_size(covey_device_call *call, int sender, int receiver,
                                               unsigned long long sent, unsigned long long expected);

/* ---- Greetings: a few words to each peer, at the start of a call ----------------------------------------------- */

/* One thread of the grid sends each word, in stage 0. `peer` may be this rank. */
COVEY_DEVICE_API void covey_device_greet(covey_device_call *call, int peer, int word, unsigned long long value);

/* Block. Waits until every rank has begun the same call and has sent its first `words` words. Every call must do this
 * before it ends: it is what keeps a rank from running more than one call ahead. */
COVEY_DEVICE_API covey_device_status covey_device_await_greetings(covey_device_call *call, int words);

COVEY_DEVICE_API unsigned long long covey_device_greeting(const covey_device_call *call, int peer, int word);

/* ---- Packets: data that carries its own flags, and needs no fence ---------------------------------------------- */

/* Each index is sent to a peer at most once in a call, and the peer must receive it in that call. A warp is fastest
 * with 32 neighbouring indices that start at a multiple of 32. */
COVEY_DEVICE_API void covey_device_packet_send(covey_device_call *call, int peer, unsigned index,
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

COVEY_DEVICE_API const covey_device_comm *covey_device_comm_of(const covey_device_call *call);

/* ---- Mailboxes: talking to single peers, outside any call ------------------------------------------------------
 * A line or a word has one writer and one reader, and may lie in any memory that both reach, pinned host memory too.
 * None of these waits for a peer. */

/* Every thread calls this before it touches memory, since the launch may overlap the end of the kernel before it. */
COVEY_DEVICE_API void covey_device_follow_stream(void);

/* The first gives what this GPU knows. The second is for long waits: now and then it also asks the host. */
COVEY_DEVICE_API int covey_device_has_failed(const covey_device_comm *comm);
COVEY_DEVICE_API int covey_device_ask_for_failure(covey_device_comm *comm);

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
