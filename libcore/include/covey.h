/* Covey: collective communication on GPU and host memory.
 *
 * This header is the stable C ABI and its reference.
 *
 * Conventions
 *   - A function that can fail returns a covey_status, and covey_error_message() then describes the failure.
 *   - A struct starts with its own size. Initialise it with its _INIT macro; later releases only append fields.
 *     A NULL config or options pointer means the defaults.
 *   - Counts are in elements. Times are in seconds; 0 means "the default" and INFINITY means "never".
 *   - "Collective" means that all ranks make the call, in the same order and with the same grouping.
 *   - One thread at a time uses a communicator. The queries, covey_comm_check, covey_comm_abort and the request
 *     functions may be called from any thread at any time.
 */
#ifndef COVEY_H
#define COVEY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COVEY_VERSION_MAJOR 0
#define COVEY_VERSION_MINOR 1
#define COVEY_VERSION_PATCH 0

/* The loaded library's version, as major * 10000 + minor * 100 + patch. */
int covey_version(void);

/* ---- Errors ---------------------------------------------------------------------------------------------------- */

typedef enum covey_status {
    COVEY_OK = 0,
    COVEY_IN_PROGRESS = 1,        /* no error: a request, or a non-blocking creation, has not finished */
    COVEY_ERROR_ARGUMENT = 2,     /* refused before anything was sent; the communicator stays usable */
    COVEY_ERROR_STATE = 3,        /* not allowed now: in a group, in a capture, in a forked child */
    COVEY_ERROR_MISMATCH = 4,     /* ranks disagree */
    COVEY_ERROR_TIMEOUT = 5,      /* a deadline passed */
    COVEY_ERROR_PEER_LOST = 6,    /* a rank died, or closed while it was needed */
    COVEY_ERROR_ABORTED = 7,      /* a rank called covey_comm_abort, or was interrupted */
    COVEY_ERROR_DEADLOCK = 8,     /* messages wait for each other in a cycle */
    COVEY_ERROR_INTERRUPTED = 9,  /* covey_config.interrupt ended the wait */
    COVEY_ERROR_UNAVAILABLE = 10, /* this machine lacks something: a GPU, a driver, a compiler */
    COVEY_ERROR_MEMORY = 11,
    COVEY_ERROR_SYSTEM = 12,
    COVEY_ERROR_CUDA = 13,
    COVEY_ERROR_COMPILE = 14, /* the caller's GPU code does not compile or link; the message has the compiler's log */
    COVEY_ERROR_REVOKED = 15  /* a rank called covey_comm_revoke, or a shrink or a grow replaced the communicator */
} covey_status;

const char *covey_status_name(covey_status status);

/* What the last failed call on this thread reported. Valid until this thread's next failed call. After a communicator's
 * failure, lines that follow the first may list each rank's last calls. */
const char *covey_error_message(void);

/* Stores up to `capacity` of the ranks that the last failed call on this thread blamed, and returns how many it did. */
int covey_error_ranks(int *ranks, int capacity);

/* The same for their numbers in the job (see covey_comm_job_rank). If the ranks at fault were themselves held up by a
 * rank of another communicator, it is that one which this gives. */
int covey_error_job_ranks(int *ranks, int capacity);

/* What was wrong with those job ranks. If they differ, it is the one that comes first here. */
typedef enum covey_cause {
    COVEY_CAUSE_NONE = 0,       /* no rank is at fault, or the status says all that is known */
    COVEY_CAUSE_DIED = 1,       /* it was killed or crashed, or abandoned the communicator */
    COVEY_CAUSE_SILENT = 2,     /* it is stopped, or cut off */
    COVEY_CAUSE_LEFT = 3,       /* it closed the communicator, or exited, while it was needed */
    COVEY_CAUSE_ABSENT = 4,     /* it is alive, but never made the call */
    COVEY_CAUSE_GPU_BEFORE = 5, /* it made the call, but its GPU has not reached it */
    COVEY_CAUSE_GPU_INSIDE = 6, /* its GPU has begun the call, and is stuck in it */
    COVEY_CAUSE_STALLED = 7     /* it is alive and in the call on the host, but gets no further */
} covey_cause;

covey_cause covey_error_cause(void);
const char *covey_cause_name(covey_cause cause); /* such as "gpu_before"; NULL for a value that is none */

/* ---- Logs ------------------------------------------------------------------------------------------------------ */

typedef enum covey_log_level {
    COVEY_LOG_OFF = 0,
    COVEY_LOG_ERROR = 1,
    COVEY_LOG_WARN = 2,
    COVEY_LOG_INFO = 3,
    COVEY_LOG_DEBUG = 4,
    COVEY_LOG_SLOW = 5 /* fallbacks that cost speed. It ranks between WARN and INFO, and is the default */
} covey_log_level;

/* Takes one line, without a newline, on any thread. It returns 0 to leave the line to stderr and COVEY_LOG. It must not
 * call Covey. A line of COVEY_LOG_SLOW comes as COVEY_LOG_WARN. */
typedef int (*covey_log_callback)(covey_log_level level, const char *line, void *context);

/* Offers every line of this process to `callback`, whatever COVEY_LOG says. NULL ends that. Once this has returned, the
 * earlier callback is not running and is not called again. */
void covey_log_redirect(covey_log_callback callback, void *context);

typedef struct covey_log_record {
    size_t size;
    int32_t level;         /* a covey_log_level */
    int32_t rank;          /* this process's in the job, or -1 if it has none yet, or several */
    const char *subsystem; /* static; docs/settings.md lists them */
    const char *line;
} covey_log_record;

typedef int (*covey_log_record_callback)(const covey_log_record *record, void *context);

/* As covey_log_redirect, with more said of each line. Either of the two replaces the other's callback. */
void covey_log_redirect_records(covey_log_record_callback callback, void *context);

/* For a layer that keeps a log of its own: shows it every line too, whatever COVEY_LOG says, and whoever takes the
 * line. The callback's result is ignored. There is one in a process, and the rest is as for covey_log_redirect. */
void covey_log_observe(covey_log_record_callback callback, void *context);

/* Logs a line as Covey's own, of the subsystem "settings". */
void covey_log_write(covey_log_level level, const char *text);

/* ---- Settings -----------------------------------------------------------------------------------------------------
 * A name is as in docs/settings.md, in any letter case, with or without COVEY_. Any thread may call these.
 */

/* Where a value came from. A later one wins, and a config or a call's options win over all. */
typedef enum covey_setting_source {
    COVEY_SETTING_DEFAULT = 0,
    COVEY_SETTING_FILE = 1,
    COVEY_SETTING_PLUGIN = 2,
    COVEY_SETTING_ENVIRONMENT = 3,
    COVEY_SETTING_PROGRAM = 4 /* covey_setting_set */
} covey_setting_source;

/* For this process, and the communicators that it creates from now on. NULL takes an earlier value back. An unknown
 * name or a bad value is refused. */
covey_status covey_setting_set(const char *name, const char *value);

/* For a layer that has variables of its own, and must leave the process's other communicators alone. Until its next
 * call, this thread reads the settings with `defaults` below every source, and `overrides` above all. Each is NULL, or
 * names and values in turn and then NULL, and is not copied. They do not configure the log. A bad value fails what
 * reads it. */
void covey_setting_scope(const char *const *defaults, const char *const *overrides);

/* The value that a new communicator would get, as text; a secret is not shown. 1 KiB is enough. `source` may be NULL.
 */
covey_status covey_setting_get(const char *name, char *value, size_t capacity, covey_setting_source *source);

/* Where that value came from, for people: "default", "line 3 of /etc/covey/settings.conf", "plugin site", "environment"
 * or "program". It is cut to fit. */
covey_status covey_setting_origin(const char *name, char *text, size_t capacity);

/* The settings, from index 0 until the result is 0. The strings are static, and any pointer may be NULL. */
int covey_setting_describe(int index, const char **name, const char **default_value, const char **description);

/* ---- Types and ops --------------------------------------------------------------------------------------------- */

typedef enum covey_type {
    COVEY_BOOL = 0,
    COVEY_INT8 = 1,
    COVEY_UINT8 = 2,
    COVEY_INT16 = 3,
    COVEY_UINT16 = 4,
    COVEY_INT32 = 5,
    COVEY_UINT32 = 6,
    COVEY_INT64 = 7,
    COVEY_UINT64 = 8,
    COVEY_FLOAT8_E4M3 = 9, /* the "fn" form: no infinity, and overflow gives NaN */
    COVEY_FLOAT8_E5M2 = 10,
    COVEY_FLOAT16 = 11,
    COVEY_BFLOAT16 = 12,
    COVEY_FLOAT32 = 13,
    COVEY_FLOAT64 = 14,
    COVEY_COMPLEX64 = 15,
    COVEY_COMPLEX128 = 16
} covey_type;

/* A reduction starts from rank 0's element and combines the others in rank order. Floats of 8 and 16 bits are
 * combined in float32 and rounded once, to nearest even, without saturation. Nothing is contracted or flushed to zero,
 * and a NaN result is the type's positive quiet NaN. Integers wrap. Any non-zero bool is true, and results are 0 or 1.
 */
typedef enum covey_op {
    COVEY_SUM = 0,        /* all types; "or" on bool */
    COVEY_PRODUCT = 1,    /* all but complex; "and" on bool */
    COVEY_MIN = 2,        /* all but complex; NaN wins, and -0 is below +0 */
    COVEY_MAX = 3,        /* as min */
    COVEY_AVG = 4,        /* all but bool: the sum, divided by the ranks. Integers round toward zero, and below 64 bits
                             their sum does not wrap */
    COVEY_PREMUL_SUM = 5, /* integers and real floats: each rank's input times that rank's covey_options.scalar */
    COVEY_AND = 6,        /* bool and integers */
    COVEY_OR = 7,
    COVEY_XOR = 8,
    COVEY_OP_FIRST_CUSTOM = 256, /* covey_op_create gives values in this range */
    COVEY_OP_LAST_CUSTOM = 0x7fffffff
} covey_op;

/* For a value that is no type or op, the size is 0 and the name is NULL. A custom op's name lasts until it is freed. */
size_t covey_type_size(covey_type type);
const char *covey_type_name(covey_type type);
const char *covey_op_name(covey_op op);
int covey_op_supports(covey_op op, covey_type type);

/* ---- Communicators --------------------------------------------------------------------------------------------- */

typedef struct covey_comm covey_comm;

#define COVEY_DEVICE_AUTO (-1) /* as a communicator's device: the GPU that holds the first GPU buffer it is given */
#define COVEY_DEVICE_HOST (-2) /* as a place to allocate: host memory */

typedef enum covey_config_flag {
    /* Creation returns COVEY_IN_PROGRESS and a handle at once. covey_comm_check tells when it is ready, any call that
     * needs the peers waits until then, and covey_comm_abort cancels it. */
    COVEY_CONFIG_NONBLOCKING = 1,
    /* For covey_comm_split: take 2 MiB of GPU memory, and borrow the parent's staging whenever that is free. */
    COVEY_CONFIG_SHARE = 2,
    /* Every call behaves as with COVEY_CALL_COPY_ENGINE. */
    COVEY_CONFIG_COPY_ENGINE = 4,
    /* For programs that were written to NCCL's rules, which are looser; docs/gpu.md lists what changes. All ranks must
     * set it, and communicators that descend from this one inherit it. */
    COVEY_CONFIG_LENIENT = 8,
    /* Replays of graphs take their turn among the communicator's calls, in the order of launching, on any streams. Each
     * captured call adds an event's node to its graph. It is inherited too. */
    COVEY_CONFIG_ORDER_REPLAYS = 16
} covey_config_flag;

typedef struct covey_config {
    size_t size;
    double timeout;         /* for calls; the default is COVEY_TIMEOUT, or 10 minutes */
    double connect_timeout; /* for creation; the default is COVEY_CONNECT_TIMEOUT, or 10 minutes */
    const char *name;       /* for errors and logs; copied */
    /* Polled several times a second by a thread that waits inside a call. A non-zero result aborts the communicator,
     * and the call returns COVEY_ERROR_INTERRUPTED. Covey's own threads never call it. */
    int (*interrupt)(void *context);
    void *interrupt_context;
    int32_t device;     /* a CUDA ordinal, or COVEY_DEVICE_AUTO */
    int32_t max_blocks; /* the most thread blocks a kernel may use; 0 lets Covey choose */
    uint64_t flags;     /* covey_config_flag bits */
} covey_config;

#define COVEY_CONFIG_INIT {sizeof(covey_config), 0, 0, NULL, NULL, NULL, COVEY_DEVICE_AUTO, 0, 0}

#define COVEY_UNIQUE_ID_BYTES 128

/* Names a communicator that is about to exist, and holds its secret. Copy it to the ranks by any private means. */
typedef struct covey_unique_id {
    uint8_t bytes[COVEY_UNIQUE_ID_BYTES];
} covey_unique_id;

covey_status covey_unique_id_create(covey_unique_id *id);

/* For ranks that are all on this host. It never leads to a network port. */
covey_status covey_unique_id_create_local(covey_unique_id *id);

/* For a maker that need not be on rank 0's host. A thread of this process listens, and tells the ranks where rank 0 is,
 * so the process must live until they have joined. The id serves one creation, whose end also ends the thread. */
covey_status covey_unique_id_create_brokered(covey_unique_id *id);

/* Each way to create a communicator is collective, and stores NULL in *comm if it fails. */
covey_status covey_comm_create(const covey_unique_id *id, int rank, int size, const covey_config *config,
                               covey_comm **comm);

/* By address: "host:port" or "[ipv6]:port". Rank 0 listens until all have joined. */
covey_status covey_comm_connect(const char *address, int rank, int size, const covey_config *config, covey_comm **comm);

/* From the launcher's environment. The innermost wins: covey run, torchrun, mpirun, srun. With none, one rank alone. */
covey_status covey_comm_create_from_environment(const covey_config *config, covey_comm **comm);

/* Gathers `bytes` from each rank into `all`, in rank order, and returns 0 on success. */
typedef int (*covey_all_gather_callback)(void *context, const void *mine, void *all, size_t bytes);

/* Through the caller's own all-gather, which runs on the calling thread before this returns. */
covey_status covey_comm_create_from_callback(covey_all_gather_callback all_gather, void *context, int rank, int size,
                                             const covey_config *config, covey_comm **comm);

/* All `size` ranks at once, in this process. `devices` gives each rank's device, or is NULL for config's. A thread
 * that drives several ranks puts their calls in a group, or asks for requests. Windows need a thread for each rank. */
covey_status covey_comm_create_all(int size, const int *devices, const covey_config *config, covey_comm **comms);

#define COVEY_COLOR_NONE (-1)

/* Collective. Ranks of one color form a communicator, ordered by key and then by rank; COVEY_COLOR_NONE gives NULL.
 * What `config` leaves at its default is inherited. Parent and child may be closed in either order. */
covey_status covey_comm_split(covey_comm *comm, int color, int key, const covey_config *config, covey_comm **child);

int covey_comm_rank(const covey_comm *comm);
int covey_comm_size(const covey_comm *comm);
int covey_comm_local_rank(const covey_comm *comm); /* among the ranks on this host */
int covey_comm_local_size(const covey_comm *comm);
int covey_comm_device(const covey_comm *comm); /* COVEY_DEVICE_AUTO until it is known */
const char *covey_comm_name(const covey_comm *comm);

/* A rank's number in the job, which splitting, shrinking and growing keep: the one that its launcher gave it, or else
 * its rank in the communicator that this one descends from. A rank that joins gets a new one. -1 for no rank. */
int covey_comm_job_rank(const covey_comm *comm, int rank);

/* Hosts are numbered from 0, in the order of their lowest ranks. A rank that there is not gives -1. Until a
 * non-blocking creation has ended, these and the local rank and size may answer as if all ranks were on one host. */
int covey_comm_host_count(const covey_comm *comm);
int covey_comm_host_of(const covey_comm *comm, int rank);

/* What carries data between hosts, such as "tcp" or "verbs", or "" on one host. It is valid as long as the handle. */
const char *covey_comm_transport(const covey_comm *comm);

/* Never waits. Returns COVEY_OK, COVEY_IN_PROGRESS during creation, or the failure, which is sticky. */
covey_status covey_comm_check(covey_comm *comm);

/* Whether a call of this rank's is unfinished, on host or GPU, or a replay is under way. Never waits. */
int covey_comm_is_busy(covey_comm *comm);

/* Waits for all calls made so far, on host and GPU, and then checks. Replays of a graph are not calls: synchronise
 * their stream first. */
covey_status covey_comm_synchronize(covey_comm *comm);

/* Fails the communicator on all ranks, and ends every wait on it, on host and GPU. It must still be closed. */
covey_status covey_comm_abort(covey_comm *comm);

/* As covey_comm_abort, but the failure is COVEY_ERROR_PEER_LOST, as if this rank had died. The message has a copy of
 * `reason`, such as "its thread panicked". Any thread may call it. */
covey_status covey_comm_abandon(covey_comm *comm, const char *reason);

/* Waits for this rank's calls, then frees the communicator, its windows and its registrations, even if it returns an
 * error. It does not wait for the other ranks to close. A failure that was already reported is not returned again.
 * Graphs that captured the communicator must not be replayed afterwards. Inside one of its callbacks it is refused,
 * and frees nothing. */
covey_status covey_comm_close(covey_comm *comm);

/* Keep the handle valid beyond covey_comm_close, until the last release, for owners that cannot know when another
 * closes it. The queries then still answer, closing again and aborting do nothing, and all else gives
 * COVEY_ERROR_STATE. Any thread may call them. */
void covey_comm_retain(covey_comm *comm);
void covey_comm_release(covey_comm *comm);

/* How owners that do not know of each other keep to one thread at a time: each claims the communicator around its
 * calls, and around a group that holds some. A claim never waits: while one stands, the next gives COVEY_ERROR_STATE,
 * on the same thread too. A program that is the only owner needs neither. */
covey_status covey_comm_claim(covey_comm *comm);
void covey_comm_unclaim(covey_comm *comm);

/* ---- Changing the ranks -------------------------------------------------------------------------------------------
 * Shrinking and growing give a new communicator, which inherits what `config` leaves at its default; its
 * connect_timeout bounds the wait. Once they have succeeded the old one is revoked, so that its windows and graphs
 * fail. It must still be closed, before or after the new one, and cannot be shrunk again. They store NULL if they fail,
 * and can be tried again. docs/elastic.md has the rules.
 */

/* Ends every wait on the communicator, on all ranks, with COVEY_ERROR_REVOKED, and returns once none of this rank's
 * work touches its buffers. Windows keep their contents, and every rank can go on to shrink. Any thread may call it.
 * It gives COVEY_ERROR_TIMEOUT if other work on a stream still holds up a call after 3 s. */
covey_status covey_comm_revoke(covey_comm *comm);

typedef enum covey_shrink_flag {
    /* Also leave out the ranks that the survivors agree are gone: those that have died, left or fallen silent, before
     * or during the call, those that a timeout has blamed, and those that do not come in time. */
    COVEY_SHRINK_AGREE = 1,
    /* Ranks that are cut off may be shrinking too. So of the ranks that are neither listed nor known to have ended, the
     * survivors must be more than half, or half with the lowest. This lifts that rule. */
    COVEY_SHRINK_MINORITY = 2,
    /* Replace nothing: the old communicator stays as it is, and can be shrunk again. Not with COVEY_SHRINK_AGREE. */
    COVEY_SHRINK_KEEP = 4
} covey_shrink_flag;

/* Collective among the ranks that stay, which all pass the same list and flags, and keep their order. It works on a
 * communicator that has failed in any way. A rank in the list need not call it, and if it does gets NULL. One that the
 * others have agreed to leave out gets COVEY_ERROR_PEER_LOST, and may join again. */
covey_status covey_comm_shrink(covey_comm *comm, const int *excluded, int excluded_count, uint64_t flags,
                               const covey_config *config, covey_comm **shrunk);

/* Collective. Admits `count` new ranks, which call covey_comm_join with the same address, where rank 0 listens until
 * then. If they do not all come, it fails on all ranks, and `comm` stays usable. */
covey_status covey_comm_grow(covey_comm *comm, const char *address, int count, const covey_config *config,
                             covey_comm **grown);

#define COVEY_RANK_ANY (-1)

/* Waits for a communicator to grow at `address`. Newcomers get the ranks that they ask for, the members take the lowest
 * of the others in their old order, and those that ask for COVEY_RANK_ANY the rest. So if newcomers ask for the numbers
 * that a shrink vacated, every member gets its old number back. */
covey_status covey_comm_join(const char *address, int rank, const covey_config *config, covey_comm **comm);

/* The map from the communicator that this one was split, shrunk or grown from; a newcomer has it too. The size is 0 if
 * there was none. A rank that is not in both gives -1. */
int covey_comm_old_size(const covey_comm *comm);
int covey_comm_old_rank(const covey_comm *comm, int rank);
int covey_comm_new_rank(const covey_comm *comm, int old_rank);

/* ---- Giving GPU memory back ------------------------------------------------------------------------------------ */

/* Collective. Waits for this rank's calls, and frees the GPU memory that Covey keeps for the communicator, but not its
 * windows'. Until it is resumed, calls on GPU memory are refused with COVEY_ERROR_STATE, and a replay fails the
 * communicator. Calls on host memory work. Graphs that were captured before are valid again afterwards.
 * Suspending twice, resuming first, and either in a group or a capture are refused with COVEY_ERROR_STATE. With graphs
 * it needs 2 MiB free, and otherwise fails on all with COVEY_ERROR_MEMORY. A replayed kernel that uses only windows and
 * barriers fails the communicator only if it has to wait. */
covey_status covey_comm_suspend(covey_comm *comm);

/* Collective. If a rank has no room, it fails on all with COVEY_ERROR_MEMORY, and can be tried again. */
covey_status covey_comm_resume(covey_comm *comm);

/* Bytes that this rank holds for a communicator. What it maps of its peers' is theirs. */
typedef struct covey_memory_stats {
    size_t size;
    uint64_t gpu;             /* Covey's own, now */
    uint64_t gpu_suspendable; /* the part of that which suspending would free */
    uint64_t gpu_suspended;   /* what resuming will take again */
    uint64_t gpu_windows;     /* of the windows and flows that Covey allocated */
    uint64_t host;            /* its share of the shared memory that is in use, and buffers for the network */
    uint64_t host_pinned;     /* the part of that which is pinned */
    uint64_t host_windows;
    int32_t is_suspended;
    int32_t reserved;
} covey_memory_stats;

#define COVEY_MEMORY_STATS_INIT {sizeof(covey_memory_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0}

/* Never waits. Any thread may call it. */
covey_status covey_comm_memory_stats(covey_comm *comm, covey_memory_stats *stats);

/* ---- Options of a call ----------------------------------------------------------------------------------------- */

typedef struct covey_request covey_request;

typedef enum covey_memory {
    COVEY_MEMORY_AUTO = 0, /* found from the pointers; a call that has none is a host call */
    COVEY_MEMORY_HOST = 1,
    COVEY_MEMORY_GPU = 2 /* device, managed or pinned memory */
} covey_memory;

typedef enum covey_call_flag {
    /* A collective that only moves data uses the GPU's copy engines, and no kernel of Covey's (see docs/gpu.md). All
     * ranks must ask for it, and they meet on the host before it is queued. Reductions and messages ignore it. */
    COVEY_CALL_COPY_ENGINE = 1,
    /* Refuse the call with COVEY_ERROR_STATE if a graph would capture it, for a caller that could not keep its buffers
     * for the replays. In a group, it is the group's end that refuses. */
    COVEY_CALL_NO_CAPTURE = 2,
    /* A one-sided call on a GPU window starts after this rank's earlier one-sided calls and kernel launches on the
     * communicator, whatever their streams. A capture and other calls ignore it. */
    COVEY_CALL_IN_ORDER = 4,
    /* In a call on GPU memory, a `scalar` in pinned memory is read when the call runs, like one in GPU memory. */
    COVEY_CALL_LATE_SCALAR = 8
} covey_call_flag;

/* Narrow transport: what the float32 or bfloat16 data of a sum or an average travels as. It is added in float32. All
 * ranks get the same bits, which are not those of a plain call; docs/narrow-transport.md bounds the error. */
typedef enum covey_wire {
    COVEY_WIRE_NONE = 0, /* the call's own type */
    COVEY_WIRE_BFLOAT16 = 1,
    /* Blocks of 128 elements share a scale. A NaN or an infinity turns its whole block to NaN. */
    COVEY_WIRE_FLOAT8 = 2,
    COVEY_WIRE_INT8 = 3
} covey_wire;

typedef enum covey_argument_kind {
    COVEY_ARGUMENT_SCALAR =
        0, /* `value` points to one element of `type`, which is converted if the parameter can hold it */
    COVEY_ARGUMENT_ARRAY = 1,  /* `value` is the array, of `bytes` bytes (0 if unknown), with elements of `type` */
    COVEY_ARGUMENT_BYTES = 2,  /* `value` points to `bytes` bytes, such as a struct, that are passed as they are */
    COVEY_ARGUMENT_COMM = 3,   /* `value` is a covey_comm; for a covey_device_comm *, or a covey_device_launch */
    COVEY_ARGUMENT_WINDOW = 4, /* a covey_window; for a covey_device_window *, or a pointer to its local elements */
    COVEY_ARGUMENT_FLOW = 5    /* a covey_flow; for a covey_device_flow * */
} covey_argument_kind;

#define COVEY_TYPE_NONE (-1)

/* A value for a parameter of the caller's own code: a kernel, or a custom op. */
typedef struct covey_argument {
    int32_t kind; /* a covey_argument_kind */
    int32_t type; /* a covey_type, or COVEY_TYPE_NONE */
    const void *value;
    size_t bytes;
} covey_argument;

/* A call on host memory returns when it is done. A call on GPU memory is ordered on `stream`, and can be captured in a
 * CUDA graph. All ranks use the same kind of memory in a call. */
typedef struct covey_options {
    size_t size;
    void *stream; /* a CUstream or cudaStream_t; NULL is the default stream */
    /* If set, the call returns at once and stores a request here. The work progresses by itself; on the GPU it starts
     * after what `stream` holds now, and does not hold that stream up. */
    covey_request **request;
    /* For COVEY_PREMUL_SUM: one element of the call's type. In host memory it is read now, in GPU memory when the call
     * runs. */
    const void *scalar;
    /* A CUevent, made without timing, that fires once the call's thread blocks have all started. With a request too,
     * a collective returns only once it has been launched. */
    void *launch_event;
    double timeout;     /* the default is the communicator's */
    int32_t memory;     /* a covey_memory */
    int32_t max_blocks; /* the default is the communicator's */
    uint64_t flags;     /* covey_call_flag bits */
    /* For a custom op: one for each of its parameters. They are read before the call returns. */
    const covey_argument *arguments;
    size_t argument_count;
    int32_t wire;     /* a covey_wire, for all-reduce and reduce-scatter. All ranks pass the same */
    int32_t reserved; /* 0 */
} covey_options;

#define COVEY_OPTIONS_INIT {sizeof(covey_options), NULL, NULL, NULL, NULL, 0, COVEY_MEMORY_AUTO, 0, 0, NULL, 0, 0, 0}

/* ---- Collectives -----------------------------------------------------------------------------------------------
 * Pointers need only be aligned to the element. A call is in place if its buffers overlap as its comment says; any
 * other overlap is refused. A buffer that a rank does not use, or that is empty, may be NULL.
 * The _uneven forms take one count for each rank, and the pieces lie back to back in rank order. Every rank passes the
 * same counts, except to all-to-all. The arrays are read before the call returns.
 */

/* In place if input == output. */
covey_status covey_all_reduce(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              covey_op op, const covey_options *options);

/* Only the root uses output. In place if input == output. */
covey_status covey_reduce(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                          covey_op op, int root, const covey_options *options);

/* Only the root uses input. In place if input == output. */
covey_status covey_broadcast(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                             int root, const covey_options *options);

/* Each rank gives `count` elements. In place if input is this rank's piece of output. */
covey_status covey_all_gather(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              const covey_options *options);
covey_status covey_all_gather_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                     covey_type type, const covey_options *options);

/* Each rank gets `count` elements. In place if output is this rank's piece of input. */
covey_status covey_reduce_scatter(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                                  covey_op op, const covey_options *options);
covey_status covey_reduce_scatter_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                         covey_type type, covey_op op, const covey_options *options);

/* Each rank sends `count` elements to each. In place if input == output and the two arrays of counts are equal. */
covey_status covey_all_to_all(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type,
                              const covey_options *options);
covey_status covey_all_to_all_uneven(covey_comm *comm, const void *input, const uint64_t *send_counts, void *output,
                                     const uint64_t *recv_counts, covey_type type, const covey_options *options);

/* Each rank gives `count` elements, and only the root uses output. In place if input is the root's piece of output. */
covey_status covey_gather(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type, int root,
                          const covey_options *options);
covey_status covey_gather_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                 covey_type type, int root, const covey_options *options);

/* Each rank gets `count` elements, and only the root uses input. In place if output is the root's piece of input. */
covey_status covey_scatter(covey_comm *comm, const void *input, void *output, uint64_t count, covey_type type, int root,
                           const covey_options *options);
covey_status covey_scatter_uneven(covey_comm *comm, const void *input, void *output, const uint64_t *counts,
                                  covey_type type, int root, const covey_options *options);

/* A barrier of the hosts' threads, or with COVEY_MEMORY_GPU of the streams. */
covey_status covey_barrier(covey_comm *comm, const covey_options *options);

/* ---- Messages --------------------------------------------------------------------------------------------------
 * A receive takes the oldest message from `peer` that has its tag, and their sizes in bytes must be equal. A small send
 * finishes without waiting for its receive (docs/messages.md gives the sizes). `peer` may be the rank itself.
 */

covey_status covey_send(covey_comm *comm, const void *input, uint64_t count, covey_type type, int peer, int64_t tag,
                        const covey_options *options);
covey_status covey_recv(covey_comm *comm, void *output, uint64_t count, covey_type type, int peer, int64_t tag,
                        const covey_options *options);

/* Never waits. COVEY_OK if a message on host memory with that tag has come from `peer`, and no receive has taken it;
 * otherwise COVEY_IN_PROGRESS. If none can come, since `peer` has closed, it gives COVEY_ERROR_PEER_LOST, and the
 * communicator stays usable. */
covey_status covey_message_probe(covey_comm *comm, int peer, int64_t tag);

/* ---- Groups ----------------------------------------------------------------------------------------------------
 * Between begin and end, this thread's collectives and messages are checked and collected, on any communicators, and
 * take no request of their own. The outermost end runs them together: none waits for another, none may read what
 * another writes, and small ones share a launch.
 */

covey_status covey_group_begin(void);

/* With `request` NULL this behaves like one call: it waits for host work, and orders GPU work on its streams. */
covey_status covey_group_end(covey_request **request);

/* Leaves the innermost group, and drops the calls made in it. */
covey_status covey_group_cancel(void);

/* How many groups this thread has open. */
int covey_group_depth(void);

/* ---- Requests -------------------------------------------------------------------------------------------------- */

/* Never waits. Returns COVEY_IN_PROGRESS, or the outcome. */
covey_status covey_request_test(covey_request *request);

/* Blocks this thread until the work is done, on the GPU too. */
covey_status covey_request_wait(covey_request *request);

/* Makes `stream` wait for the request's GPU work. Blocks only for host work, and until GPU work has been launched. */
covey_status covey_request_order(covey_request *request, void *stream);

/* Calls `callback` once, when the work is done: now, from one of Covey's threads, or from a thread that is in a
 * blocking call on the communicator. It must not block, or make calls on the communicator. */
covey_status covey_request_notify(covey_request *request, void (*callback)(void *context), void *context);

/* Frees the handle. Unfinished work goes on, and still needs its buffers. A request may outlive its communicator. */
void covey_request_free(covey_request *request);

/* ---- Windows and registered buffers ----------------------------------------------------------------------------
 * Any pointer works in any call. Data inside a window or a registered buffer is read and written where it lies, with no
 * staging copy. Registering memory that cannot be shared succeeds; the _is_shared query then gives 0, and calls stage.
 */

/* Memory that can always be shared, on a GPU or on COVEY_DEVICE_HOST. It starts zeroed. */
covey_status covey_memory_allocate(int device, size_t bytes, void **memory);
covey_status covey_memory_free(void *memory);

typedef struct covey_window covey_window;

/* Collective. Allocates zeroed memory on COVEY_DEVICE_HOST or on this rank's GPU. Sizes may differ between ranks. */
covey_status covey_window_allocate(covey_comm *comm, size_t bytes, int device, covey_window **window);

/* Collective. Makes a window of the caller's memory, which must stay allocated until the window is freed. */
covey_status covey_window_register(covey_comm *comm, void *memory, size_t bytes, covey_window **window);

typedef enum covey_window_flag {
    COVEY_WINDOW_REGISTER = 1, /* use `memory`, in place of allocating */
    /* If any rank sets it, the ranks that state a type must state the same, or all fail with COVEY_ERROR_MISMATCH. */
    COVEY_WINDOW_ONE_TYPE = 2
} covey_window_flag;

#define COVEY_WINDOW_LABEL_BYTES 256

typedef struct covey_window_config {
    size_t size;
    void *memory; /* with COVEY_WINDOW_REGISTER */
    size_t bytes;
    /* As for covey_window_allocate. Memory that is registered must lie there, unless this is COVEY_DEVICE_AUTO. */
    int32_t device;
    int32_t type; /* of this rank's elements: a covey_type, or COVEY_TYPE_NONE */
    /* For the peers to read, or NULL. It is copied, and with its NUL has at most COVEY_WINDOW_LABEL_BYTES. Python takes
     * extents, such as "2,3", for the part's shape. */
    const char *label;
    /* Unless NULL, called once, on any thread, when no window of this process uses or retains `memory` any more. That
     * holds if the creation fails too, unless the config cannot be read. It must not call the communicator. */
    void (*release)(void *context);
    void *context;
    uint64_t flags; /* covey_window_flag bits */
} covey_window_config;

#define COVEY_WINDOW_CONFIG_INIT \
    {sizeof(covey_window_config), NULL, 0, COVEY_DEVICE_AUTO, COVEY_TYPE_NONE, NULL, NULL, NULL, 0}

/* Collective. Either of the two above, with more to say. Each rank may use any of the three. */
covey_status covey_window_create(covey_comm *comm, const covey_window_config *config, covey_window **window);

void *covey_window_local(const covey_window *window);
size_t covey_window_bytes(const covey_window *window, int rank);
void *covey_window_peer(const covey_window *window, int rank);  /* NULL if loads and stores cannot reach that rank's */
int covey_window_device(const covey_window *window);            /* a CUDA ordinal, or COVEY_DEVICE_HOST */
int covey_window_is_shared(const covey_window *window);         /* whether they reach all */
int covey_window_reaches(const covey_window *window, int rank); /* by load and store */

/* What that rank's config had, or else COVEY_TYPE_NONE and "". The label is valid as long as the handle. */
int covey_window_type(const covey_window *window, int rank);
const char *covey_window_label(const covey_window *window, int rank);

/* Collective. Waits for the communicator's calls first. The handle is freed even if the communicator has failed. */
covey_status covey_window_free(covey_window *window);

/* Frees this rank's handle of a window of registered GPU memory, and is not collective: ranks leave in any order, or
 * never, but none may call covey_window_free. No peer may use this rank's part afterwards. It treats calls in flight,
 * and `timeout`, as covey_buffer_withdraw does. */
covey_status covey_window_leave(covey_window *window, double timeout);

/* Keep a window's memory mapped beyond covey_window_free or covey_comm_close, for arrays that view it, until the last
 * release. Any thread may call them, and they are not collective. */
void covey_window_retain(covey_window *window);
void covey_window_release(covey_window *window);

/* Whether retaining keeps that rank's part. It must be in reach, and be empty, or Covey's memory, or registered in this
 * process with a `release`. Any other stays its owner's to free. */
int covey_window_keeps(const covey_window *window, int rank);

/* COVEY_ERROR_STATE once a retained window has been freed, or its communicator closed. Any thread may call it. */
covey_status covey_window_check(const covey_window *window);

typedef struct covey_buffer covey_buffer;

/* Not collective. The memory must stay allocated until it is deregistered. */
covey_status covey_buffer_register(covey_comm *comm, void *memory, size_t bytes, covey_buffer **buffer);
int covey_buffer_is_shared(const covey_buffer *buffer);
covey_status covey_buffer_deregister(covey_buffer *buffer);

/* As covey_buffer_register, but it does not wait for the peers to map the memory, which a peer whose GPU waits for this
 * rank may be unable to do. The buffer is not shared until covey_buffer_settle has seen that they all have. */
covey_status covey_buffer_offer(covey_comm *comm, void *memory, size_t bytes, covey_buffer **buffer);

/* Waits up to `timeout` seconds, with 0 not at all, for the peers to answer an offer. It gives COVEY_IN_PROGRESS while
 * one has not. After COVEY_OK, covey_buffer_is_shared is final. */
covey_status covey_buffer_settle(covey_buffer *buffer, double timeout);

/* Deregisters GPU memory, and waits at most `timeout` seconds, with 0 not at all. Later calls stage it. While earlier
 * ones may still use it, this gives COVEY_IN_PROGRESS and keeps the handle: call it again, or close. Otherwise the
 * peers get the rest of that time to unmap it, and do so later if they are late. Host memory is simply deregistered. */
covey_status covey_buffer_withdraw(covey_buffer *buffer, double timeout);

/* Calls `callback` as the handle is freed, by deregistering or by a close, when the memory is no longer needed. It
 * replaces an earlier one, and must not call the communicator. */
void covey_buffer_notify(covey_buffer *buffer, void (*callback)(void *context), void *context);

/* ---- One-sided calls ---------------------------------------------------------------------------------------------
 * One rank reads or writes another's part of a window, and that rank makes no call. They work for every peer, this rank
 * too, whether or not loads and stores reach it. Offsets count bytes. The local buffer is of the window's kind, host or
 * GPU. On a GPU window a call is ordered on the options' stream, and can be captured. None takes a request, or may be
 * in a group. A local buffer may not overlap the range in the window, but a copy onto itself is allowed and does
 * nothing.
 *
 * Once a call has ended (has returned, or on a GPU has run), its local buffers are done with: a get has its data. What
 * it wrote to the peer is known to have arrived only after a flush, or when a later signal to that peer is seen.
 */

/* Every rank's part of a window has this many signals: 64-bit counters that start at 0. */
#define COVEY_WINDOW_SIGNALS 1024

typedef enum covey_signal_op { COVEY_SIGNAL_ADD = 0, COVEY_SIGNAL_SET = 1 } covey_signal_op;

covey_status covey_window_put(covey_window *window, int peer, size_t offset, const void *input, size_t bytes,
                              const covey_options *options);
covey_status covey_window_get(covey_window *window, int peer, size_t offset, void *output, size_t bytes,
                              const covey_options *options);

/* Changes the peer's signal `index`, after all that this rank has put into that peer's part. */
covey_status covey_window_signal(covey_window *window, int peer, int index, uint64_t value, covey_signal_op op,
                                 const covey_options *options);

/* A put and then a signal, at the cost of one call. */
covey_status covey_window_put_signal(covey_window *window, int peer, size_t offset, const void *input, size_t bytes,
                                     int index, uint64_t value, covey_signal_op op, const covey_options *options);

/* Waits until this rank's signal `index` is at least `value`, and resets nothing. The deadline fails the communicator.
 */
covey_status covey_window_wait(covey_window *window, int index, uint64_t value, const covey_options *options);

/* This rank's signal as it is now. It waits for no stream. */
covey_status covey_window_read_signal(covey_window *window, int index, uint64_t *value);

/* Adds `count` elements to the peer's, each atomically among all such calls. The type is an integer or a float of 32 or
 * 64 bits, and `offset` a multiple of its size. `before`, unless NULL, receives what each element held. On a GPU window
 * a single element of `input` may lie in plain host memory, and is then read at once. */
covey_status covey_window_atomic_add(covey_window *window, int peer, size_t offset, const void *input, void *before,
                                     uint64_t count, covey_type type, const covey_options *options);

/* Waits until this rank's puts, additions and signals on the window have arrived. */
covey_status covey_window_flush(covey_window *window, const covey_options *options);

/* ---- Handles for GPU code ----------------------------------------------------------------------------------------
 * covey_kernel_launch passes these by itself. A kernel that is launched by other means takes them as pointers, and must
 * have ended before their owner is freed. covey_device.h has the functions that they are for.
 */

/* A covey_device_comm *. The first time, it waits until every rank has a GPU, as a first GPU collective does. */
covey_status covey_comm_device_handle(covey_comm *comm, void **handle);

/* A covey_device_window *, for a GPU window. */
covey_status covey_window_device_handle(covey_window *window, void **handle);

/* For GPU code that cannot link the device library: arrays in GPU memory with a 64-bit address for each rank, of its
 * part and of its signals. The address is 0 where loads and stores do not reach. Either place may be NULL.
 * Signals are unavailable if the window reaches other hosts by NVLink, but not all of them. */
covey_status covey_window_device_tables(covey_window *window, const void **parts, const void **signals);

/* A flow is GPU memory for kernels that stream data to each other. It has `channels` channels, each for one thread
 * block on every rank, and in each channel a ring of slots from every rank to every other. */
typedef struct covey_flow covey_flow;

typedef enum covey_flow_protocol {
    COVEY_FLOW_BULK = 0,   /* data, a fence, and then a flag: the most bandwidth */
    COVEY_FLOW_LINE16 = 1, /* flags in every 16 bytes, half of which are data: the least latency */
    /* A flag in every 128 bytes. That is safe only within a GPU and over NVLink; elsewhere LINE16 stands in. */
    COVEY_FLOW_LINE128 = 2
} covey_flow_protocol;

typedef struct covey_flow_config {
    size_t size;
    int32_t protocol; /* a covey_flow_protocol */
    int32_t channels;
    int32_t slots;      /* in a ring: a power of two, at least 2 */
    int32_t slot_bytes; /* of data; a multiple of 16 */
} covey_flow_config;

#define COVEY_FLOW_CONFIG_INIT {sizeof(covey_flow_config), COVEY_FLOW_BULK, 1, 4, 32768}

/* Collective, with one config on all ranks, whose GPUs must reach each other by load and store. */
covey_status covey_flow_create(covey_comm *comm, const covey_flow_config *config, covey_flow **flow);
covey_flow_protocol covey_flow_protocol_in_use(const covey_flow *flow);
covey_status covey_flow_device_handle(covey_flow *flow, void **handle); /* a covey_device_flow * */

/* As covey_window_free. Closing the communicator frees its flows too. */
covey_status covey_flow_free(covey_flow *flow);

/* ---- The caller's kernels ----------------------------------------------------------------------------------------
 * A kernel is compiled, linked with the device library (covey_device.h) and cached by content. Any thread may use one
 * at any time, for any GPU.
 */

typedef struct covey_kernel covey_kernel;

typedef enum covey_code_kind {
    COVEY_CODE_SOURCE = 0, /* CUDA C++ */
    COVEY_CODE_LTO_IR = 1,
    COVEY_CODE_PTX = 2,
    COVEY_CODE_CUBIN = 3,  /* only as an output */
    COVEY_CODE_BITCODE = 4 /* LLVM's; only as an output, of the device library */
} covey_code_kind;

typedef struct covey_code {
    int32_t kind;     /* a covey_code_kind */
    const char *name; /* what errors call it; may be NULL */
    const void *bytes;
    size_t size; /* 0 for text that ends with a NUL */
} covey_code;

typedef enum covey_build_flag {
    /* The device library checks ranks, offsets, indices and handles, and fails the communicator with what it found. */
    COVEY_BUILD_CHECKED = 1,
    /* The library's source is compiled as part of the kernel's, which must be the only code. That is slower to build,
     * and the options' macros reach the library too. */
    COVEY_BUILD_INLINE = 2
} covey_build_flag;

typedef struct covey_kernel_config {
    size_t size;
    const char *name; /* of the __global__ function; in source, a C++ name or a template's instance will do */
    const covey_code *code;
    size_t code_count;
    const char *const *options; /* for NVRTC, such as "-DTILE=4" and "-I/some/folder", until NULL; may be NULL */
    uint64_t flags;             /* covey_build_flag bits */
} covey_kernel_config;

#define COVEY_KERNEL_CONFIG_INIT {sizeof(covey_kernel_config), NULL, NULL, 0, NULL, 0}

/* Copies the config, and compiles nothing yet. */
covey_status covey_kernel_create(const covey_kernel_config *config, covey_kernel **kernel);

/* Compiles and links for `arch` (90 for sm_90), or finds the result in the cache. It needs no GPU and no driver. */
covey_status covey_kernel_compile(covey_kernel *kernel, int arch);

/* The linked cubin or PTX, or the LTO-IR of a kernel of one source before linking, which later releases can link. The
 * bytes stay valid until the kernel is freed. */
covey_status covey_kernel_code(covey_kernel *kernel, int arch, covey_code_kind kind, const void **bytes, size_t *size);

/* Compiles and loads for a GPU, as the first launch there would. Loading waits for the kernels that run in the context.
 */
covey_status covey_kernel_load(covey_kernel *kernel, int device);

typedef enum covey_launch_option {
    COVEY_LAUNCH_OVERSUBSCRIBE = 1, /* allow a waiting grid that cannot all be resident */
    /* The launch may overlap the end of the kernel before it. Every thread must then call covey_device_follow_stream
     * before it touches memory. */
    COVEY_LAUNCH_EARLY = 2,
    COVEY_LAUNCH_NO_CAPTURE = 4 /* as COVEY_CALL_NO_CAPTURE */
} covey_launch_option;

typedef struct covey_launch_config {
    size_t size;
    uint32_t grid[3], block[3];
    size_t shared_bytes; /* dynamic shared memory */
    void *stream;
    int32_t device; /* a CUDA ordinal, or COVEY_DEVICE_AUTO for that of the arguments, or else the current one */
    uint64_t flags; /* covey_launch_option bits */
} covey_launch_config;

#define COVEY_LAUNCH_CONFIG_INIT {sizeof(covey_launch_config), {1, 1, 1}, {1, 1, 1}, 0, NULL, COVEY_DEVICE_AUTO, 0}

/* Checks the arguments against the kernel's parameters, and launches it. If the kernel can wait for peers, its grid
 * must fit on the GPU beside the same grid of every rank that runs there at the same time. The launch counts as a call
 * of each communicator that it is given, by itself or through a window or flow, and can be captured. */
covey_status covey_kernel_launch(covey_kernel *kernel, const covey_launch_config *config,
                                 const covey_argument *arguments, size_t argument_count);

/* Launches in flight, and graphs that captured it, stay valid. */
void covey_kernel_free(covey_kernel *kernel);

/* Writes the device library for `arch` to the file `path`, for other toolchains: as LTO-IR, as PTX, as one source file,
 * or, if clang is installed, as bitcode. Of the flags only COVEY_BUILD_CHECKED counts. */
covey_status covey_device_library_write(int arch, covey_code_kind kind, uint64_t flags, const char *path);

/* ---- Custom ops --------------------------------------------------------------------------------------------------
 * The caller's code inside the built-in reductions. For element i of the input,
 *
 *     result = epilogue(combine(...combine(prologue(x of rank 0), prologue(x of rank 1))..., prologue(x of the last)))
 *
 * The prologue runs on the rank whose input it is, and the epilogue on each rank that gets the result, exactly once for
 * each element and with that rank's arguments. Only all-reduce and reduce-scatter take those two. Floats of 8 and 16
 * bits appear as float32, and are rounded as covey_op says: to the call's type after the prologue and after the last
 * combine, and to the output's after the epilogue. At those points a NaN of any real float type becomes the canonical
 * one. A bool appears as 0 or 1. Other integers and complex numbers pass as they are, so a combine may take one for any
 * struct of its size.
 */

#define COVEY_OP_MAX_PARAMETERS 16

/* Sets accumulated[i] to the combination of itself and next[i]. `type` is the call's, or float32 for narrower floats.
 */
typedef void (*covey_host_combine)(void *accumulated, const void *next, uint64_t count, covey_type type, void *context);

/* Sets output[i] from input[i]. `first` is the index of element 0 in this rank's input (prologue) or output (epilogue).
 * arguments[k] points to the value of parameter k. */
typedef void (*covey_host_map)(void *output, const void *input, uint64_t first, uint64_t count,
                               const void *const *arguments, void *context);

/* A function of one element, cast to this type. A combine is `T f(T a, T b)`, and a prologue or an epilogue is
 * `R f(T x, uint64_t i, parameters...)`, which may leave out any number of its last parameters. No type is complex. */
typedef void (*covey_host_scalar)(void);

typedef struct covey_op_config {
    size_t size;
    const char *name; /* for errors; ranks compare it, and the texts below */
    int32_t base;     /* the built-in op that reduces if there is no combine; not COVEY_PREMUL_SUM */
    /* What the buffers hold, if not the call's type (COVEY_TYPE_NONE). The prologue and the epilogue convert, and
     * among float32 and the narrower floats none is needed. Buffers whose elements differ in size may not overlap. */
    int32_t input_type, output_type;
    /* For GPU memory. Each is NULL, a C expression, or source that defines a function of the field's name. */
    const char *combine;    /* of a and b */
    const char *prologue;   /* of x, its index i in this rank's input, and the parameters */
    const char *epilogue;   /* of x, its index i in this rank's output, and the parameters */
    const char *parameters; /* as C declares them: "float scale, const float *bias"; numbers and pointers only */
    /* For host memory. They may run on Covey's threads, and of Covey they may call only covey_op_fail. */
    covey_host_combine host_combine;
    covey_host_map host_prologue, host_epilogue;
    void *context;
    void (*release)(void *context); /* called once the op is freed and no call uses it; may be NULL */
    /* Each stands in for the host function above. They are simpler and slower, and need `element_type`. */
    covey_host_scalar scalar_combine, scalar_prologue, scalar_epilogue;
    /* What the functions take the call's elements for, or COVEY_TYPE_NONE for anything. A call of another type is
     * refused. Float32 and the narrower floats count as one. */
    int32_t element_type;
    int32_t reserved;
} covey_op_config;

#define COVEY_OP_CONFIG_INIT  \
    {sizeof(covey_op_config), \
     NULL,                    \
     COVEY_SUM,               \
     COVEY_TYPE_NONE,         \
     COVEY_TYPE_NONE,         \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     NULL,                    \
     COVEY_TYPE_NONE,         \
     0}

/* Not collective. It copies the config, and if it fails it does not call `release`. The op works with any communicator
 * of this process. */
covey_status covey_op_create(const covey_op_config *config, covey_op *op);

/* Compiles its kernels for calls of `type` into the cache, as its first GPU call would. It needs no GPU. */
covey_status covey_op_compile(covey_op op, covey_type type, int arch);

/* Calls in flight, and graphs that captured it, stay valid. No later op gets the same value. */
covey_status covey_op_free(covey_op op);

/* For a host function that cannot give its result, before it returns and on its thread. What it gave is not used: the
 * communicator fails on all ranks with COVEY_ERROR_ABORTED, and with a copy of `reason` in the message. */
void covey_op_fail(const char *reason);

/* ---- Streams, copies and graphs ----------------------------------------------------------------------------------
 * The little of CUDA that a program with no other GPU library needs. A stream is a CUstream on the GPU `device`, and
 * may be anyone's. Any thread may call these. They refuse a stream that is capturing with COVEY_ERROR_STATE, and leave
 * its capture intact, unless they say otherwise.
 */

/* The stream does not wait for the default stream. Freeing it does not wait for its work, which goes on. */
covey_status covey_stream_create(int device, void **stream);
void covey_stream_free(int device, void *stream);

/* Blocks until the stream's work is done. */
covey_status covey_stream_synchronize(int device, void *stream);

/* Makes `later` wait for what `earlier` holds now. Both are on `device`. They may also be two streams of one
 * capture. */
covey_status covey_stream_order(int device, void *later, void *earlier);

/* Calls `callback` once, now or from one of Covey's threads, when what the stream holds now has ended, well or not. It
 * must not block. If this fails, it is not called. */
covey_status covey_stream_notify(int device, void *stream, void (*callback)(void *context), void *context);

/* Copies between any two kinds of memory; the ranges may not overlap. With COVEY_DEVICE_HOST both are host memory, and
 * the options are not used. Otherwise it is ordered on the options' stream, and host or managed memory is done with on
 * return: a target has its data, and a source may be reused. A copy within GPU memory does not block, and can be
 * captured. */
covey_status covey_memory_copy(int device, void *target, const void *source, size_t bytes,
                               const covey_options *options);

typedef struct covey_graph covey_graph;

/* Between these two, which one thread calls, work on `stream` is recorded and does not run. Other threads' work on
 * other streams goes on. The end always ends the capture; with `graph` NULL it drops what was recorded. */
covey_status covey_graph_begin(int device, void *stream);
covey_status covey_graph_end(int device, void *stream, covey_graph **graph);

/* Queues a replay. One thread at a time launches a graph. */
covey_status covey_graph_launch(covey_graph *graph, void *stream);

/* Replays that are queued still run. */
void covey_graph_free(covey_graph *graph);

/* ---- Introspection and tools ----------------------------------------------------------------------------------- */

/* The name of the algorithm that this rank chose for its latest call, or "". The string is static. */
const char *covey_comm_last_algorithm(const covey_comm *comm);

/* How many GPUs this process can use. Initialises the CUDA driver, but no context. With no usable driver it gives
 * COVEY_ERROR_UNAVAILABLE, and the message says what to install. */
covey_status covey_gpu_count(int *count);

/* The GPU of this thread's current context, as cudaSetDevice leaves it, or 0 if it has none. It fails as the above. */
covey_status covey_gpu_current(int *device);

/* The index that NVML and nvidia-smi give a CUDA ordinal, or -1 without NVML and under MIG. It may start NVML. */
covey_status covey_gpu_nvml_index(int device, int *index);

/* The names of the built-in kernels, from index 0 until NULL. */
const char *covey_kernel_name(int index);

/* Compiles a built-in kernel for `arch` (90 for sm_90) into `directory`, or with NULL into the writable cache.
 * It needs NVRTC and nvJitLink, but no GPU and no driver. */
covey_status covey_kernel_precompile(const char *name, int arch, const char *directory);

/* Writes a built-in kernel's PTX, as it is after linking, to the file `path`. */
covey_status covey_kernel_write_ptx(const char *name, int arch, const char *path);

/* Adds a directory in which to look for NVRTC and nvJitLink, as the Python package does for NVIDIA's wheels. */
covey_status covey_library_path_add(const char *directory);

/* Writes this host's GPUs and NICs as a topology file holds them. It may ask NVML, but starts no CUDA context. Text
 * that does not fit is refused; 64 KiB is enough. */
covey_status covey_topology_describe(char *text, size_t capacity);

/* Writes how a collective such as "all_reduce" would cross hosts, and why, under the settings in the environment.
 * `bytes` is the size of its larger buffer, and `hosts` places the `size` ranks as COVEY_PRETEND_HOSTS does. It sends
 * nothing. For "send", which goes from the first rank to the last, and for one host, it gives only an estimate. Text
 * that does not fit is refused; 4 KiB is enough. */
covey_status covey_plan_describe(const char *collective, uint64_t bytes, int on_gpu, int size, const char *hosts,
                                 char *text, size_t capacity);

/* Takes the whole of a JSON text, which ends with a NUL, once and before the function that it was given to returns. */
typedef void (*covey_text_callback)(const char *text, void *context);

/* What the job that holds the process `pid` is doing now, or with 0 all of this user's jobs on this host. It works on
 * one that hangs, and waits up to `timeout` for ranks to answer. docs/status.md has the format. */
covey_status covey_job_describe(int pid, double timeout, covey_text_callback callback, void *context);

/* The facts about this machine that `covey doctor` judges: one part, such as "network", or with NULL all of them. It
 * reads /sys, /proc and /dev under `root`, unless that is NULL. A fault that it finds is a fact, and no error. It
 * starts no CUDA context. docs/doctor.md has the parts and the format. */
covey_status covey_machine_describe(const char *part, const char *root, covey_text_callback callback, void *context);

/* ---- Traces -------------------------------------------------------------------------------------------------------
 * docs/trace-format.md has the format. COVEY_TRACE starts one without these, or warns if it cannot. Both may record at
 * once, and stopping ends the program's first. Any thread may call them.
 */

/* Records the calls of all of this process's communicators, in a new file in `directory`, which is made if need be. */
covey_status covey_trace_start(const char *directory);

/* Writes what is left, and stores how many calls were dropped, unless `dropped` is NULL. */
covey_status covey_trace_stop(uint64_t *dropped);

#define COVEY_TAG_BYTES 64

/* Labels this thread's later calls, for traces, profilers and NVTX. The text is copied, and with its NUL has at most
 * COVEY_TAG_BYTES. NULL or "" ends that. */
covey_status covey_trace_set_tag(const char *tag);
const char *covey_trace_tag(void); /* valid until this thread sets another */

#ifdef __cplusplus
}
#endif

#endif
