/* Which part of a tensor each rank of a mesh holds. A *member* is a place in the mesh, counted row by row. */
#ifndef COVEY_MODEL_SHARDING_H
#define COVEY_MODEL_SHARDING_H

#include <stdbool.h>

#include "covey_models.h"

typedef struct covey_box {
    int dimensions;
    uint64_t starts[COVEY_MAX_DIMENSIONS], extents[COVEY_MAX_DIMENSIONS];
} covey_box;

typedef struct covey_shard {
    covey_box box;
    int index;   /* members that hold the same part have the same index */
    int replica; /* among those */
} covey_shard;

uint64_t covey_box_count(const covey_box *box);
covey_box covey_box_intersect(const covey_box *a, const covey_box *b);

/* These take a sharding that has been checked against `whole`. */
int covey_sharding_members(const covey_sharding *sharding);
int covey_sharding_replicas(const covey_sharding *sharding);
covey_shard covey_sharding_shard(const covey_sharding *sharding, const covey_box *whole, int member);

/* The box of a rank, which is empty outside the mesh. Returns whether it is inside. */
bool covey_sharding_box_of(const covey_sharding *sharding, const covey_box *whole, int rank, covey_box *box);

#endif
