/* A strided copy between two dense arrays.
 *
 * The bytes of a box are numbered in row-major order. On either side, byte x lies at
 *
 *     offset + x + the sum over the levels of x / span * gap
 *
 * so a box that is contiguous on both sides has no level, and any range of x can be copied by itself.
 */
#ifndef COVEY_MODEL_RESHARD_ROUTE_H
#define COVEY_MODEL_RESHARD_ROUTE_H

#include <stdbool.h>

#include "kernels/reshard_arguments.h"
#include "model/sharding.h"

typedef struct covey_route_level {
    uint64_t span, gaps[2];
} covey_route_level;

/* Arrays of two are indexed by COVEY_FROM and COVEY_TO. */
typedef struct covey_route {
    uint64_t offsets[2];
    uint64_t first, bytes; /* the range of x */
    int level_count;
    covey_route_level levels[COVEY_MAX_DIMENSIONS - 1]; /* by rising span */
} covey_route;

/* All that two boxes have in common, between arrays that hold one each. */
covey_route covey_route_between(const covey_box *from, const covey_box *to, uint64_t element_bytes);

/* Keeps the bytes whose place on the side COVEY_TO is at least `begin`, and less than `end`. */
void covey_route_clip(covey_route *route, uint64_t begin, uint64_t end);

/* Keeps the share `index` of `count` nearly equal ones. */
void covey_route_divide(covey_route *route, uint64_t index, uint64_t count);
uint64_t covey_route_longest_share(uint64_t bytes, uint64_t count);

/* Where byte x lies on that side. */
uint64_t covey_route_place(const covey_route *route, int side, uint64_t x);

/* Whether the range, which is not empty, has no gap on that side. */
bool covey_route_is_dense(const covey_route *route, int side);

/* Replaces a side by dense memory, in which the range starts at `place`. */
void covey_route_pack(covey_route *route, int side, uint64_t place);

void covey_route_copy(const covey_route *route, const void *from, void *to);

/* Appends a route to a kernel's argument. Returns NULL if that is full. */
covey_reshard_route *covey_route_encode(const covey_route *route, covey_reshard_routes *routes);

#endif
