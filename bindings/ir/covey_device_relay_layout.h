/* The queue in which kernels hand one-sided operations to their rank's relay thread.
 *
 * Protocol. A thread draws a ticket from a counter in GPU memory, which gives it a slot in pinned host memory and a
 * lap. It waits until the slot's `open` is its lap, fills the slot, and releases the next lap's number into `posted`.
 * The relay takes slots in ticket order. When it has finished one, it releases that same number into `open`; or, if the
 * thread waits, into `answered`, and the thread then opens the slot itself. So each word has one writer at a time, and
 * the GPU needs no atomics on host memory.
 */
#ifndef COVEY_DEVICE_RELAY_LAYOUT_H
#define COVEY_DEVICE_RELAY_LAYOUT_H

#include "covey_device_layout.h"

#define COVEY_RELAY_SLOTS 1024

/* What `place`, `operand` and `detail` are. */
enum covey_relay_verb {
    COVEY_RELAY_PUT = 1,   /* offset, address of the input */
    COVEY_RELAY_GET,       /* offset, address of the output */
    COVEY_RELAY_PUT_VALUE, /* offset, value */
    COVEY_RELAY_ADD,       /* offset, value, type */
    COVEY_RELAY_FETCH_ADD, /* likewise; the thread waits, and then finds the old value in `operand` */
    COVEY_RELAY_SIGNAL,    /* index, value, op */
    COVEY_RELAY_COUNT,     /* index */
    COVEY_RELAY_FLUSH,     /* the thread waits */
    COVEY_RELAY_ARRIVE     /* a COVEY_RELAY_BARRIER; it has no window */
};

#define COVEY_RELAY_DETAIL_SHIFT 8
#define COVEY_RELAY_PEER_SHIFT 32

typedef struct covey_relay_slot {
    covey_word open, posted, answered;
    covey_word what;   /* the verb, and above it the detail and the peer */
    covey_word window; /* its number */
    covey_word place, operand, bytes;
} covey_relay_slot;

/* The teams WORLD and RAIL meet through the relays, in a job on several hosts. */
#define COVEY_RELAY_BARRIERS (2 * COVEY_DEVICE_BARRIERS)
#define COVEY_RELAY_BARRIER(team, index) (((team) == COVEY_DEVICE_RAIL ? COVEY_DEVICE_BARRIERS : 0) + (index))
#define COVEY_RELAY_RADIX 8 /* up to this many members, each tells all others */

/* How one such barrier stands. It lies in pinned memory, and the relay alone writes it. */
typedef struct covey_relay_gate {
    covey_word passed;  /* how often all members have arrived */
    covey_word awaited; /* the rank whose word the relay needs next, or COVEY_AWAITS_OWN_RANK */
} covey_relay_gate;

/* In GPU memory. A window's `relay` is the address of this. Across hosts, the rail's ranks follow it, as ints. */
typedef struct covey_relay_desk {
    covey_word tickets;
    covey_word slots, gates;                   /* address of the first of each */
    covey_word arrivals[COVEY_RELAY_BARRIERS]; /* how often this rank has arrived */
} covey_relay_desk;

#endif
