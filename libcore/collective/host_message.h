/* Tagged messages over a transport. Nothing here waits: messages are posted, and then advanced until they finish. */
#ifndef COVEY_COLLECTIVE_HOST_MESSAGE_H
#define COVEY_COLLECTIVE_HOST_MESSAGE_H

#include "collective/operation.h"
#include "comm/call_meeting.h"
#include "cpu/reduce.h"
#include "transport/transport.h"

/* The caller lends its memory from posting until `finished`, and leaves the fields alone. */
typedef struct covey_host_message {
    struct covey_host_message *next;
    void *owner; /* NULL for the copies that this module makes */
    int kind;    /* the frame that it sends next, or that announced it */
    int peer;
    bool is_send;
    int64_t tag;
    char *buffer;
    uint64_t bytes, done;
    uint64_t id, reference; /* of a large send; the reference is to the other side's buffer */
    uint64_t timeout, stalled_since;
} covey_host_message;

typedef struct covey_host_queue {
    covey_host_message *head, *tail;
} covey_host_queue;

typedef enum covey_host_stage_of_message {
    COVEY_QUEUE_POSTED,  /* receives that no send has matched */
    COVEY_QUEUE_OFFERED, /* large sends that no receive has matched */
    COVEY_QUEUE_CONTROL, /* in order: small sends, offers and answers that wait for room */
    COVEY_QUEUE_PUSHING, /* large sends whose receiver is ready */
    COVEY_QUEUE_PULLING, /* receives that read the sender's buffer */
    COVEY_QUEUE_CLEARED, /* receives that wait for pushed data */
    COVEY_QUEUE_FILLING, /* the one receive whose small message has partly come */
    COVEY_QUEUE_COUNT
} covey_host_stage_of_message;

/* All that goes on with one peer. */
typedef struct covey_host_link {
    covey_host_queue queues[COVEY_QUEUE_COUNT];
    covey_host_queue early; /* messages that came before their receives */
    uint64_t stalled_since;
    bool is_listed;
} covey_host_link;

typedef struct covey_host_messages {
    covey_calls *calls;
    covey_transport *transport;
    covey_simd simd;
    void (*finished)(void *owner);
    covey_host_link *links;
    int *busy; /* the peers with something in a queue, and perhaps others */
    int busy_count;
    size_t unfinished; /* posted messages, and copies of small sends that wait for room */
    size_t backlog;    /* the bytes of those copies */
    uint64_t next_id;
    bool has_moved;
} covey_host_messages;

covey_status covey_host_messages_open(covey_host_messages *self, covey_comm *comm, covey_transport *transport,
                                      void (*finished)(void *owner));
void covey_host_messages_close(covey_host_messages *self);

/* `finished(owner)` follows exactly once: perhaps at once, and after a failure from covey_host_messages_drop. */
covey_status covey_host_message_post(covey_host_messages *self, covey_host_message *message,
                                     const covey_operation *operation, void *owner);

/* Gives COVEY_IN_PROGRESS if it could do nothing. A `thorough` pass also takes in what nobody has asked for yet, which
 * makes room for the senders. */
covey_status covey_host_messages_advance(covey_host_messages *self, bool thorough);

/* Takes in all that has come from `peer`. */
covey_status covey_host_messages_drain(covey_host_messages *self, int peer);

/* Whether a message that has been taken in waits for its receive. */
bool covey_host_messages_holds(const covey_host_messages *self, int peer, int64_t tag);

/* Finishes or frees everything that concerns `peer`, except what has come from it. */
void covey_host_messages_drop(covey_host_messages *self, int peer);

/* ---- Slow waits, in host_message_inspect.c ---------------------------------------------------------------------- */

/* Looks for closed peers and passed deadlines, and lowers *deadline to the next one. Copies of small sends have a
 * deadline only while the rank `is_flushing` them. */
covey_status covey_host_messages_inspect(covey_host_messages *self, uint64_t now, bool is_flushing, uint64_t *deadline);

/* Sets the thread's error for a message whose peer is gone. */
covey_status covey_host_message_fail_for_loss(const covey_host_messages *self, const covey_host_message *message);

/* Adds the unmatched messages of `owner`, or with NULL all of them, to the wait graph. */
void covey_host_messages_list_waits(const covey_host_messages *self, const void *owner);

bool covey_host_messages_need_room(const covey_host_messages *self);

#endif
