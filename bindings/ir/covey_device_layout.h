/* The memory that the core sets up and the device library reads. It is private to the two, which ship together.
 * Addresses are integers here, because they are the GPU's. */
#ifndef COVEY_DEVICE_LAYOUT_H
#define COVEY_DEVICE_LAYOUT_H

#include "covey_device.h"
#include "covey_device_stamp.h"

typedef unsigned long long covey_word;

#define COVEY_LINE_BYTES 16                                    /* 8 of data and 8 of flags */
#define COVEY_GREETING_LINES (COVEY_DEVICE_GREETING_WORDS + 1) /* the first holds the signature's hash */
#define COVEY_MAX_LINES (1u << 20)                             /* in one half of an arena's lines */
#define COVEY_STAGE_BITS 24
#define COVEY_REFERENCE_OFFSET_BITS 52
#define COVEY_REGION_ROW 1025

#define COVEY_TEAMS 3
#define COVEY_NEAR_MAX_RANKS 576 /* in an NVLink domain that spans hosts */
#define COVEY_COMPLAINT_DETAILS 6

/* In place of the peer that a kernel waits for. */
#define COVEY_AWAITED_BITS 24
#define COVEY_AWAITS_ANYONE 0xffffff
#define COVEY_AWAITS_OWN_RANK 0xfffffe /* its other blocks, or its relay */

/* Why a kernel fails its communicator, and the details that it gives. `function` is a covey_device_function. */
enum covey_complaint {
    COVEY_COMPLAINT_NONE,
    COVEY_COMPLAINT_SIZE, /* sender, receiver, bytes sent, bytes expected */
    COVEY_COMPLAINT_OVERLAP,
    COVEY_COMPLAINT_FLOW_SIZE, /* sender, channel, the low 32 bits of the bytes sent, bytes expected */
    COVEY_COMPLAINT_TIMEOUT,   /* function, peer, index, value wanted, nanoseconds, window or team size */
    COVEY_COMPLAINT_RANK,      /* function, rank, how many there are */
    COVEY_COMPLAINT_RANGE,     /* function, peer, offset, bytes, the part's bytes, window */
    COVEY_COMPLAINT_INDEX,     /* function, index, how many there are */
    COVEY_COMPLAINT_FREED,     /* function */
    COVEY_COMPLAINT_MISUSE,    /* function, a covey_misuse, the value at fault */
    COVEY_COMPLAINT_OVERFLOW,  /* rank, rows, capacity */
    COVEY_COMPLAINT_VALUE      /* rank, a covey_device_value, index, value, limit */
};

/* X(ENUM suffix, what the value at fault is, the rule) */
#define COVEY_MISUSES(X)                                                                          \
    X(ALIGNMENT, "offset", "it must be a multiple of the element's size")                         \
    X(TYPE, "type", "it must be an integer or a float of 32 or 64 bits")                          \
    X(VALUE_BYTES, "size", "it must be 1, 2, 4 or 8 bytes")                                       \
    X(TEAM, "team", "it must be COVEY_DEVICE_WORLD, _NEAR or _RAIL")                              \
    X(ADDRESS, "offset", "that rank registered memory that is not aligned to the element's size") \
    X(SIGNAL_OP, "op", "it must be COVEY_DEVICE_SIGNAL_ADD or _SET")                              \
    X(SCOPE, "scope", "it must be COVEY_DEVICE_THREAD, _WARP or _BLOCK")                          \
    X(WARP, "warp size", "the scope of a warp needs all 32 threads")                              \
    X(SELF, "peer", "a channel leads to other ranks only")                                        \
    X(BLOCK, "block size", "a channel needs whole warps")                                         \
    X(SLOT, "block size", "the flow's slot_bytes must be at least 16 for each thread")

#define COVEY_MISUSE_ENUM(suffix, what, rule) COVEY_MISUSE_##suffix,
enum covey_misuse { COVEY_MISUSES(COVEY_MISUSE_ENUM) COVEY_MISUSE_COUNT };
#undef COVEY_MISUSE_ENUM

/* X(ENUM suffix, name without covey_device_) */
#define COVEY_DEVICE_FUNCTIONS(X)           \
    X(KEEP_WAITING, "keep_waiting")         \
    X(TEAM_SIZE, "team_size")               \
    X(TEAM_RANK, "team_rank")               \
    X(TEAM_PEER, "team_peer")               \
    X(BARRIER, "barrier")                   \
    X(WINDOW_BYTES, "window_bytes")         \
    X(WINDOW_REACHES, "window_reaches")     \
    X(WINDOW_PEER, "window_peer")           \
    X(WINDOW_LOCAL, "window_local")         \
    X(WINDOW_MULTICAST, "window_multicast") \
    X(PUT, "put")                           \
    X(GET, "get")                           \
    X(PUT_VALUE, "put_value")               \
    X(ATOMIC_ADD, "atomic_add")             \
    X(FLUSH, "flush")                       \
    X(SIGNAL, "signal")                     \
    X(SIGNAL_WAIT, "signal_wait")           \
    X(SIGNAL_READ, "signal_read")           \
    X(COUNTER_ADD, "counter_add")           \
    X(COUNTER_WAIT, "counter_wait")         \
    X(COUNTER_READ, "counter_read")         \
    X(CHANNEL_OPEN, "channel_open")         \
    X(CHANNEL_SEND, "channel_send")         \
    X(CHANNEL_RECEIVE, "channel_receive")

#define COVEY_FUNCTION_ENUM(suffix, name) COVEY_FUNCTION_##suffix,
enum covey_device_function { COVEY_DEVICE_FUNCTIONS(COVEY_FUNCTION_ENUM) COVEY_FUNCTION_COUNT };
#undef COVEY_FUNCTION_ENUM

/* What a rank's kernels tell the hosts, in pinned memory. A kernel that meets its peers promptly writes nothing here.
 */
typedef struct covey_device_slot {
    /* Twice the sequence number of the last call that waited long, plus 1 while it runs. The fields up to `timeout`
     * are written before that bit is set, and do not change while it is. */
    covey_word call;
    covey_word signature[3];
    covey_word timeout;
    covey_word arrival;   /* the last stage that ended its launch: sequence << COVEY_STAGE_BITS | stage, plus 1 */
    covey_word gate;      /* the stream waits for this to be non-zero between the launches of a call */
    covey_word done;      /* the host's copy of covey_device_comm.done, made when it wants to know */
    covey_word complaint; /* written after its details */
    covey_word details[COVEY_COMPLAINT_DETAILS];
    /* Slow waits outside calls change this as they go: the time, above the peer's COVEY_AWAITED_BITS. */
    covey_word waiting;
    /* Slow waits in a call change `pulse` as they go, and `pulse_call` is the `call` in which one last did. */
    covey_word pulse, pulse_call;
    /* What they last saw of the peers, a bit for each: who has begun the call `census_call`, and who has ended more or
     * fewer calls than this rank. */
    covey_word census_begun, census_apart, census_call;
    covey_word running; /* the host's copy of covey_device_comm.running, made when it wants to know */
    covey_word mapping; /* the stream sets it around a prologue or an epilogue that runs apart from its call */
    covey_word padding[9];
} covey_device_slot;

/* The part of a communicator that every block copies when a call begins. */
typedef struct covey_device_view {
    covey_word sequence; /* of the next call; the last block to leave advances it */
    covey_word failed;   /* this GPU's copy of the failure, so that a call need not ask the host; see has_failed */
    int rank, size;
    covey_word host_failed; /* address of the failure word in pinned memory */
    covey_word slots;       /* address of all ranks' covey_device_slot */
    covey_stamp_post stamps;
    /* An arena is what peers write to. It has two halves of lines, used by odd and even calls, each with all ranks'
     * greetings and then `peer_lines` for each other rank; then the meetings' flags, [block][rank]; then the spare
     * staging. */
    unsigned half_lines, peer_lines;
    unsigned meetings_offset, spare_offset;
    covey_word arena[COVEY_DEVICE_MAX_RANKS];
    covey_word staging[COVEY_DEVICE_MAX_RANKS];
} covey_device_view;

/* How often this rank and a peer have each arrived at one barrier. */
typedef struct covey_barrier_pair {
    covey_word own_count, peer_count;
} covey_barrier_pair;

/* It is followed by the addresses at which regions start: COVEY_REGION_ROW of them for each rank. In a job on several
 * hosts it is the local communicator's, and only the barriers and what follows them know of the job. */
struct covey_device_comm {
    covey_device_view view;
    /* Of the running launch; see covey_device_call_leave. Replays count apart, so that one which overlaps an eager call
     * cannot keep that from signing its ticket. */
    covey_word leavers[2];
    covey_word running;        /* non-zero from a call's first launch to its last */
    covey_word done;           /* how many uncaptured calls have ended, which is the last one's ticket */
    covey_word next_host_poll; /* reads of host memory queue up, so the whole GPU takes turns at the failure word */
    covey_word next_census;
    /* For messages: the mailbox that this rank writes and the peer reads, and the reverse. 0 until they connect. */
    covey_word outbox[COVEY_DEVICE_MAX_RANKS];
    covey_word inbox[COVEY_DEVICE_MAX_RANKS];

    covey_word timeout;      /* of waits outside calls, in nanoseconds */
    covey_word complained;   /* the first complaint sets it */
    covey_word own_barriers; /* as in `mates` */
    struct covey_device_members {
        int rank, size;
    } teams[COVEY_TEAMS];
    covey_word desk;        /* address of the covey_relay_desk; 0 on one host */
    unsigned relayed_teams; /* a bit for each that meets through the relays */
    /* The ranks of this host, or of its domain. They come last, so that only those in use need to be written. */
    struct covey_device_mate {
        covey_word barriers; /* address of a covey_barrier_pair for each index and each mate */
        int job_rank;
    } mates[COVEY_NEAR_MAX_RANKS];
};

/* A handle is the address of one of these, which is a multiple of this, plus the `generation` that it had. */
#define COVEY_WINDOW_ALIGNMENT 4096

/* A covey_device_window's tables, each with a word for every rank. */
enum covey_window_table {
    COVEY_TABLE_PARTS, /* addresses; 0 where loads and stores do not reach */
    COVEY_TABLE_BYTES,
    COVEY_TABLE_SIGNALS, /* addresses of `signals`, or 0 */
    COVEY_TABLE_COUNT
};

/* A rank's part of a GPU window. Its memory outlives the window, until the communicator closes.
 *
 * The relay's copies are not atomic against kernels. So where a domain spans hosts but not the job, a signal is
 * *split*: it is the sum of a near word, to which the domain's kernels add, and a far word, which the relay alone
 * writes. A set always goes through the relay, which stores its value less the near word. A reader takes the near word
 * between two equal readings of the far one. An addition or a set for a member of the domain is a *detour*, which later
 * signals must not overtake: they too go through the relay, until a flush has covered all detours. */
struct covey_device_window {
    covey_word generation; /* below COVEY_WINDOW_ALIGNMENT; it changes when the window is freed */
    covey_word comm;       /* address of the covey_device_comm */
    covey_word number;     /* among the communicator's windows, from 1; the same on all ranks */
    covey_word multicast;  /* its multicast address, or 0 */
    /* 0, or the address of the relay's queue. Signals, counters and additions then all go through the relay, to this
     * rank too, and so do puts and gets for peers with no address. Split signals are the exception. */
    covey_word relay;
    int rank, size;
    covey_word far_signals; /* address of the far words, or 0 unless signals are split */
    covey_word detours, flushed_detours;
    covey_word padding[7]; /* keeps the counters off the line of the fixed fields */
    covey_word counters[COVEY_DEVICE_COUNTERS];
    covey_word signals[COVEY_DEVICE_SIGNALS];
    covey_word tables[1]; /* and on, as far as they need */
};

/* The values of covey_flow_protocol. */
enum covey_protocol { COVEY_PROTOCOL_BULK, COVEY_PROTOCOL_LINE16, COVEY_PROTOCOL_LINE128 };

#define COVEY_FLOW_MAX_CHANNELS 512
#define COVEY_FLOW_LABEL_BYTES 128 /* at the start of each slot */

typedef struct covey_flow_shape {
    covey_word comm; /* address of the covey_device_comm */
    int rank, size, protocol, channels;
    unsigned slots, slot_bytes, slot_stride, rings_offset;
    covey_word padding;
} covey_flow_shape;

/* One end of a channel's two rings with a peer, in steps. The peer writes `credit`. */
typedef struct covey_flow_link {
    covey_word sent, received, credit, padding;
} covey_flow_link;

/* The start of a rank's part of a flow. Then come COVEY_DEVICE_MAX_RANKS links for each channel, and from rings_offset
 * the rings that lead here: [channel][other rank][slot]. The part is long enough for the links of the most channels,
 * since a block loads its own before it knows whether its channel exists. */
struct covey_device_flow {
    covey_flow_shape shape;
    covey_word padding[2];
    covey_word parts[COVEY_DEVICE_MAX_RANKS];
};

enum covey_launch_flag {
    COVEY_LAUNCH_STEPPED = 1,      /* the call has several launches */
    COVEY_LAUNCH_GATED = 2,        /* and the stream waits at the gate between them */
    COVEY_LAUNCH_KEEPS_STAGING = 4 /* the large staging is this communicator's alone, and needs no lock */
};

#define COVEY_ALL_STAGES 0xffffffffu

/* The inside of covey_device_launch. */
typedef struct covey_launch_layout {
    covey_word comm; /* address of the covey_device_comm */
    covey_word hash; /* of the signature */
    covey_word signature[3];
    covey_word timeout;
    covey_word ticket;                /* 0 in a graph */
    unsigned first_stage, last_stage; /* the call's last launch has COVEY_ALL_STAGES */
    covey_word flags;
    covey_word staging_lock; /* address of the word that guards this rank's large staging; 0 if there is none to take */
    covey_word stamp_id;     /* the call's id for profilers, or 0 */
} covey_launch_layout;

#endif
