/* The memory that the core sets up and the device library reads. It is private to the two, which ship together.
 * Addresses are integers here, because they are the GPU's. */
#ifndef COVEY_DEVICE_LAYOUT_H
#define COVEY_DEVICE_LAYOUT_H

#include "covey_device.h"

typedef unsigned long long covey_word;

#define COVEY_LINE_BYTES 16                                    /* 8 of data and 8 of flags */
#define COVEY_GREETING_LINES (COVEY_DEVICE_GREETING_WORDS + 1) /* the first holds the signature's hash */
#define COVEY_MAX_LINES (1u << 20)                             /* in one half of an arena's lines */
#define COVEY_STAGE_BITS 24
#define COVEY_REFERENCE_OFFSET_BITS 52
#define COVEY_REGION_ROW 1025

enum covey_complaint { COVEY_COMPLAINT_NONE, COVEY_COMPLAINT_SIZE, COVEY_COMPLAINT_OVERLAP };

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
    covey_word complaint; /* written after the four below */
    covey_word complaint_sender, complaint_receiver, complaint_sent, complaint_expected;
    covey_word padding[3];
} covey_device_slot;

/* The part of a communicator that every block copies when a call begins. */
typedef struct covey_device_view {
    covey_word sequence; /* of the next call; the last block to leave advances it */
    covey_word failed;   /* this GPU's copy of the failure, so that a call need not ask the host */
    int rank, size;
    covey_word host_failed; /* address of the failure word in pinned memory */
    covey_word slots;       /* address of all ranks' covey_device_slot */
    /* An arena is what peers write to. It has two halves of lines, used by odd and even calls, each with all ranks'
     * greetings and then `peer_lines` for each other rank; then the meetings' flags, [block][rank]; then the spare
     * staging. */
    unsigned half_lines, peer_lines;
    unsigned meetings_offset, spare_offset;
    covey_word arena[COVEY_DEVICE_MAX_RANKS];
    covey_word staging[COVEY_DEVICE_MAX_RANKS];
} covey_device_view;

/* It is followed by the addresses at which regions start: COVEY_REGION_ROW of them for each rank. */
struct covey_device_comm {
    covey_device_view view;
    /* Of the running launch; see covey_device_call_leave. Replays count apart, so that one which overlaps an eager call
     * cannot keep that from signing its ticket. */
    covey_word leavers[2];
    covey_word running;        /* non-zero from a call's first launch to its last */
    covey_word done;           /* how many uncaptured calls have ended, which is the last one's ticket */
    covey_word next_host_poll; /* reads of host memory queue up, so the whole GPU takes turns at the failure word */
    /* For messages: the mailbox that this rank writes and the peer reads, and the reverse. 0 until they connect. */
    covey_word outbox[COVEY_DEVICE_MAX_RANKS];
    covey_word inbox[COVEY_DEVICE_MAX_RANKS];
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
} covey_launch_layout;

#endif
