/* The relay carries one-sided operations where loads, stores or atomics do not reach. Each rank has one thread for it,
 * which starts with the first window that needs it, sends the operations as frames, and applies those of its peers. */
#ifndef COVEY_COLLECTIVE_RELAY_H
#define COVEY_COLLECTIVE_RELAY_H

#include "collective/one_sided.h"
#include "comm/window.h"

extern const covey_module_ops covey_relay_module;

/* Takes on the windows that are not shared, and those on GPUs that lack atomics between them. */
extern const covey_window_attachment covey_relay_attachment;

/* Any call but a wait, on a host window that is not shared. A failure is the communicator's. */
covey_status covey_relay_one_sided(covey_comm *comm, const covey_one_sided *call);

#endif
