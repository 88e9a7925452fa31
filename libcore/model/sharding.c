#include "model/sharding.h"

#include "base/integer.h"

uint64_t covey_box_count(const covey_box *box)
{
    uint64_t count = 1;
    for (int dimension = 0; dimension < box->dimensions; dimension++) {
        count *= box->extents[dimension];
    }
    return count;
}

covey_box covey_box_intersect(const covey_box *a, const covey_box *b)
{
    covey_box both = {.dimensions = a->dimensions};
    for (int dimension = 0; dimension < a->dimensions; dimension++) {
        const uint64_t start = covey_larger(a->starts[dimension], b->starts[dimension]);
        const uint64_t end =
            covey_smaller(a->starts[dimension] + a->extents[dimension], b->starts[dimension] + b->extents[dimension]);
        both.starts[dimension] = start;
        both.extents[dimension] = end > start ? end - start : 0;
    }
    return both;
}

int covey_sharding_members(const covey_sharding *sharding)
{
    int members = 1;
    for (size_t axis = 0; axis < sharding->axis_count; axis++) {
        members *= sharding->axes[axis].length;
    }
    return members;
}

int covey_sharding_replicas(const covey_sharding *sharding)
{
    int replicas = 1;
    for (size_t axis = 0; axis < sharding->axis_count; axis++) {
        replicas *= sharding->axes[axis].dimension == COVEY_REPLICATE ? sharding->axes[axis].length : 1;
    }
    return replicas;
}

static void narrow(covey_box *box, const covey_mesh_axis *axis, int position)
{
    uint64_t *start = &box->starts[axis->dimension];
    uint64_t *extent = &box->extents[axis->dimension];
    if (axis->counts != NULL) {
        for (int before = 0; before < position; before++) {
            *start += axis->counts[before];
        }
        *extent = axis->counts[position];
        return;
    }
    const uint64_t chunk = covey_divide_up(*extent, (uint64_t)axis->length);
    const uint64_t skipped = covey_smaller(chunk * (uint64_t)position, *extent);
    *start += skipped;
    *extent = covey_smaller(chunk, *extent - skipped);
}

covey_shard covey_sharding_shard(const covey_sharding *sharding, const covey_box *whole, int member)
{
    int positions[COVEY_MAX_DIMENSIONS] = {0};
    for (size_t index = sharding->axis_count; index-- > 0;) {
        positions[index] = member % sharding->axes[index].length;
        member /= sharding->axes[index].length;
    }
    covey_shard shard = {.box = *whole};
    for (size_t index = 0; index < sharding->axis_count; index++) {
        const covey_mesh_axis *axis = &sharding->axes[index];
        if (axis->dimension == COVEY_REPLICATE) {
            shard.replica = shard.replica * axis->length + positions[index];
        } else {
            shard.index = shard.index * axis->length + positions[index];
            narrow(&shard.box, axis, positions[index]);
        }
    }
    return shard;
}

bool covey_sharding_box_of(const covey_sharding *sharding, const covey_box *whole, int rank, covey_box *box)
{
    const int members = covey_sharding_members(sharding);
    for (int member = 0; member < members; member++) {
        if (sharding->ranks[member] == rank) {
            *box = covey_sharding_shard(sharding, whole, member).box;
            return true;
        }
    }
    *box = (covey_box){.dimensions = whole->dimensions};
    return false;
}
