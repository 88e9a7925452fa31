/* How the entry points for streams, copies and graphs reach a stream that may be anyone's. They need no
 * covey_cuda_device, whose end waits for the context's kernels. */
#ifndef COVEY_API_STREAM_H
#define COVEY_API_STREAM_H

#include "cuda/device.h"

/* A stream, with its context current and kept alive. */
typedef struct covey_stream_site {
    const char *function; /* for errors */
    CUstream stream;
    CUdevice gpu;
    CUcontext context;
    bool holds_primary;
    covey_cuda_scope scope;
} covey_stream_site;

/* Refuses a stream of another GPU. */
covey_status covey_stream_enter(const char *function, int device, void *stream, covey_stream_site *site);
void covey_stream_leave(const covey_stream_site *site);

/* With the stream held (cuda/capture.h). */
covey_status covey_stream_refuse_capture(const covey_stream_site *site);

/* Waits, outside the driver, for what the stream holds now, and then for what `queue` adds unless that is NULL. It
 * holds the stream itself, and refuses a capture. */
covey_status covey_stream_wait(const covey_stream_site *site, covey_status (*queue)(CUstream stream, const void *work),
                               const void *work);

#endif
