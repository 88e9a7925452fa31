#include "transport/protocol.h"

_Static_assert(sizeof(covey_protocol_header) == 48 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the wire format is fixed");

bool covey_protocol_is_sound(const covey_protocol_header *header, uint32_t kinds)
{
    if (header->kind > COVEY_PROTOCOL_ANSWER || (kinds >> header->kind & 1) == 0 ||
        header->slot >= COVEY_PROTOCOL_SLOTS) {
        return false;
    }
    switch (header->kind) {
    case COVEY_PROTOCOL_FRAME:
        return header->bytes <= COVEY_PROTOCOL_MOST_PAYLOAD;
    case COVEY_PROTOCOL_WRITE:
    case COVEY_PROTOCOL_ANSWER:
        return header->bytes <= COVEY_PROTOCOL_MOST_PIECE && header->piece.position <= header->piece.total &&
               header->bytes <= header->piece.total - header->piece.position &&
               (header->bytes > 0 || header->piece.total == 0);
    default:
        return header->bytes == 0;
    }
}
