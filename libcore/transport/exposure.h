/* The memory that a rank has exposed, for a transport that checks each access itself. */
#ifndef COVEY_TRANSPORT_EXPOSURE_H
#define COVEY_TRANSPORT_EXPOSURE_H

#include "transport/transport.h"

typedef struct covey_exposure {
    covey_extent extent;
    int peer;
    uint32_t rights; /* 0 while the entry is free */
    uint32_t generation, next_free;
} covey_exposure;

/* Valid as zeroes. */
typedef struct covey_exposures {
    covey_exposure *entries;
    uint32_t count, capacity;
    uint32_t first_free; /* an index plus 1, or 0 */
} covey_exposures;

/* A name is never 0, and stays invalid once it is removed. */
covey_status covey_exposures_add(covey_exposures *self, const covey_extent *extent, int peer, uint32_t rights,
                                 uint64_t *name);
void covey_exposures_remove(covey_exposures *self, uint64_t name);
void covey_exposures_free(covey_exposures *self);

/* NULL for a name that is not valid now. The entry may move when another is added. */
const covey_exposure *covey_exposures_find(const covey_exposures *self, uint64_t name);

/* Takes any numbers, and gives where that range lies only if `peer` has the right to all of it. */
bool covey_exposures_admit(const covey_exposures *self, uint64_t name, int peer, enum covey_right right,
                           uint64_t offset, uint64_t bytes, char **memory);

#endif
