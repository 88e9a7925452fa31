/* Registered memory.
 *
 * No registration can go stale, because none outlives a promise that its memory stays mapped: it belongs to a transfer
 * or to an exposure. Transfers from or to exposed memory share one registration, which can be found only until the
 * memory is concealed. Remote rights lie in another, which conceal destroys at once. */
#ifndef COVEY_TRANSPORT_VERBS_MEMORY_H
#define COVEY_TRANSPORT_VERBS_MEMORY_H

#include "transport/verbs_device.h"

#ifdef COVEY_HAS_VERBS

typedef struct covey_registration {
    unsigned references;
    struct ibv_mr *regions[COVEY_VERBS_RAILS];
} covey_registration;

/* Registers a range that is not empty on every rail, with ibv_access_flags. */
covey_status covey_registration_create(const covey_rails *rails, const covey_extent *extent, int access,
                                       covey_registration **registration);
void covey_registration_release(covey_registration *registration); /* it accepts NULL */

/* Whether every rail has just been seen to write and read that GPU's memory correctly. */
bool covey_rails_reach_gpu(const covey_rails *rails, int ordinal);

#endif
#endif
