/* What two ranks say to each other over streams of bytes: messages, each a header and then `bytes` of body.
 * Nothing here makes a system call, so all that a peer can say is tested on bytes alone. */
#ifndef COVEY_TRANSPORT_PROTOCOL_H
#define COVEY_TRANSPORT_PROTOCOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COVEY_PROTOCOL_MOST_PAYLOAD ((size_t)64 << 10)
#define COVEY_PROTOCOL_MOST_PIECE ((size_t)1 << 20)
#define COVEY_PROTOCOL_SLOTS 64 /* transfers that a rank may have under way with a peer */

typedef enum covey_protocol_kind {
    COVEY_PROTOCOL_WELCOME = 1, /* the lower rank has chosen this stream */
    COVEY_PROTOCOL_FRAME,
    COVEY_PROTOCOL_RECEIPT,
    COVEY_PROTOCOL_FAREWELL,
    COVEY_PROTOCOL_WRITE, /* a piece of one */
    COVEY_PROTOCOL_READ,  /* the request for a whole one, */
    COVEY_PROTOCOL_ANSWER /* and a piece of what it asked for */
} covey_protocol_kind;

/* Sets of kinds. */
enum {
    COVEY_PROTOCOL_CONTROL = 1 << COVEY_PROTOCOL_FRAME | 1 << COVEY_PROTOCOL_RECEIPT | 1 << COVEY_PROTOCOL_FAREWELL,
    COVEY_PROTOCOL_BULK = 1 << COVEY_PROTOCOL_WRITE | 1 << COVEY_PROTOCOL_READ | 1 << COVEY_PROTOCOL_ANSWER
};

/* Little-endian, with no padding. It travels as it lies. */
typedef struct covey_protocol_header {
    uint16_t kind;
    uint16_t slot; /* of the transfer, at the rank that started it */
    uint32_t bytes;
    union {
        struct {
            uint64_t words[4]; /* a frame's header. In a receipt, the first has a bit for each write that has landed */
            uint64_t credit;   /* bytes of the inbox that have been released */
        } control;
        struct {
            uint64_t exposure, offset, total; /* of the whole transfer */
            uint64_t position;                /* of this piece in it */
            uint64_t note;
        } piece;
    };
} covey_protocol_header;

/* Whether a header is of one of those kinds, and its sizes are within their bounds. */
bool covey_protocol_is_sound(const covey_protocol_header *header, uint32_t kinds);

#endif
