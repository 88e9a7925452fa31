#include "transport/transport.h"

#include "base/error.h"

covey_status covey_transport_check_frame(const covey_transport *transport, const covey_frame *frame)
{
    return frame->bytes <= transport->most_payload
               ? COVEY_OK
               : covey_fail(COVEY_ERROR_ARGUMENT, "a frame holds at most %zu bytes, not %zu", transport->most_payload,
                            frame->bytes);
}

bool covey_transport_exposes_no_gpu(covey_transport *transport, int device)
{
    (void)transport, (void)device;
    return false;
}
