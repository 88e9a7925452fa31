/* Windows and registered buffers, for api/. Arguments are checked, and the communicator has been entered. */
#ifndef COVEY_COMM_WINDOW_H
#define COVEY_COMM_WINDOW_H

#include "comm/comm.h"

typedef struct covey_window_plan {
    bool allocate;
    void *memory; /* unless `allocate` */
    size_t bytes;
    unsigned kinds; /* covey_memory values as bits; an empty part may allow both */
    /* Not COVEY_OK if this rank has already failed, with the thread's error set. The others learn of it. */
    covey_status status;
    covey_status (*connect_gpus)(covey_comm *comm); /* called once all ranks have asked for GPU memory */
} covey_window_plan;

/* Collective. If a rank cannot make its part, all ranks fail alike, and the communicator stays usable. */
covey_status covey_window_create(covey_comm *comm, const covey_window_plan *plan, covey_window **window);

/* NULL once the window has been freed. */
covey_comm *covey_window_comm(const covey_window *window);
bool covey_window_is_inherited(const covey_window *window);
covey_status covey_window_destroy(covey_window *window);

covey_status covey_buffer_create(covey_comm *comm, void *memory, size_t bytes, covey_memory kind,
                                 covey_buffer **buffer);
covey_comm *covey_buffer_comm(const covey_buffer *buffer);
covey_status covey_buffer_destroy(covey_buffer *buffer);

#endif
