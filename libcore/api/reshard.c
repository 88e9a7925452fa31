/* Resharding's entry points. */
#include "model/reshard.h"

#include <inttypes.h>
#include <stdlib.h>

#include "api/model.h"
#include "base/types.h"
#include "comm/call.h"

#define MOST_ELEMENTS (UINT64_C(1) << 56) /* so that offsets in bytes have bits to spare */
#define MOST_MEMBERS (1 << 20)

static covey_status read_shape(const char *name, const uint64_t *shape, size_t dimension_count, covey_box *whole)
{
    if (dimension_count > COVEY_MAX_DIMENSIONS) {
        return COVEY_REFUSE("%s: the tensor has %zu dimensions, and %d is the most; merge some that are not sharded",
                            name, dimension_count, COVEY_MAX_DIMENSIONS);
    }
    if (shape == NULL && dimension_count != 0) {
        return COVEY_REFUSE("%s: shape is NULL; pass the whole tensor's %zu extents", name, dimension_count);
    }
    *whole = (covey_box){.dimensions = (int)dimension_count};
    uint64_t count = 1;
    for (size_t dimension = 0; dimension < dimension_count; dimension++) {
        const uint64_t extent = whole->extents[dimension] = shape[dimension];
        if (extent > MOST_ELEMENTS / count) {
            return COVEY_REFUSE("%s: the shape has more elements than any memory holds, from dimension %zu on", name,
                                dimension);
        }
        count *= extent != 0 ? extent : 1;
    }
    return COVEY_OK;
}

static covey_status check_counts(const char *name, const char *role, const covey_sharding *sharding, size_t index,
                                 const covey_box *whole)
{
    const covey_mesh_axis *axis = &sharding->axes[index];
    if (axis->dimension == COVEY_REPLICATE) {
        return COVEY_REFUSE("%s: axis %zu of %s replicates, and so takes no counts", name, index, role);
    }
    for (size_t earlier = 0; earlier < index; earlier++) {
        if (sharding->axes[earlier].dimension == axis->dimension) {
            return COVEY_REFUSE("%s: axis %zu of %s has counts, but axis %zu shards dimension %d first; only the first "
                                "may have them",
                                name, index, role, earlier, axis->dimension);
        }
    }
    uint64_t sum = 0;
    for (int position = 0; position < axis->length; position++) {
        sum = axis->counts[position] > UINT64_MAX - sum ? UINT64_MAX : sum + axis->counts[position];
    }
    if (sum != whole->extents[axis->dimension]) {
        return COVEY_REFUSE("%s: the counts of axis %zu of %s add up to %" PRIu64 ", but dimension %d has %" PRIu64,
                            name, index, role, sum, axis->dimension, whole->extents[axis->dimension]);
    }
    return COVEY_OK;
}

static covey_status check_axes(const char *name, const char *role, const covey_sharding *sharding,
                               const covey_box *whole, int size)
{
    int members = 1;
    for (size_t index = 0; index < sharding->axis_count; index++) {
        const covey_mesh_axis *axis = &sharding->axes[index];
        if (axis->length < 1) {
            return COVEY_REFUSE("%s: axis %zu of %s has the length %d; a mesh needs at least one rank", name, index,
                                role, axis->length);
        }
        if (axis->length > size / members) {
            return COVEY_REFUSE("%s: the mesh of %s has more places than the %d ranks that there can be", name, role,
                                size);
        }
        members *= axis->length;
        if (axis->dimension < COVEY_REPLICATE || axis->dimension >= whole->dimensions) {
            return COVEY_REFUSE("%s: axis %zu of %s shards dimension %d, but the tensor has %d dimensions", name, index,
                                role, axis->dimension, whole->dimensions);
        }
        if (axis->counts != NULL) {
            COVEY_TRY(check_counts(name, role, sharding, index, whole));
        }
    }
    return COVEY_OK;
}

static covey_status check_ranks(const char *name, const char *role, const covey_sharding *sharding, int size)
{
    const int members = covey_sharding_members(sharding);
    int32_t highest = 0;
    for (int member = 0; member < members; member++) {
        const int32_t rank = sharding->ranks[member];
        if (rank < 0 || rank >= size) {
            return COVEY_REFUSE("%s: the mesh of %s has rank %d, but ranks go from 0 to %d", name, role, rank,
                                size - 1);
        }
        highest = rank > highest ? rank : highest;
    }
    bool *seen = calloc((size_t)highest + 1, sizeof *seen);
    if (seen == NULL) {
        return covey_fail_memory();
    }
    int member = 0;
    for (; member < members && !seen[sharding->ranks[member]]; member++) {
        seen[sharding->ranks[member]] = true;
    }
    free(seen);
    if (member < members) {
        return COVEY_REFUSE("%s: the mesh of %s has rank %d twice; a rank holds one shard", name, role,
                            sharding->ranks[member]);
    }
    return COVEY_OK;
}

static covey_status read_sharding(const char *name, const char *role, const covey_sharding *given,
                                  const covey_box *whole, int size, covey_sharding *sharding)
{
    *sharding = (covey_sharding)COVEY_SHARDING_INIT;
    COVEY_TRY(covey_read_struct(name, "COVEY_SHARDING_INIT", given, sharding, sizeof *sharding));
    if (sharding->ranks == NULL || (sharding->axes == NULL && sharding->axis_count != 0)) {
        return COVEY_REFUSE("%s: %s has no mesh; give it ranks and axes", name, role);
    }
    if (sharding->axis_count > COVEY_MAX_DIMENSIONS) {
        return COVEY_REFUSE("%s: the mesh of %s has %zu axes, and %d is the most", name, role, sharding->axis_count,
                            COVEY_MAX_DIMENSIONS);
    }
    COVEY_TRY(check_axes(name, role, sharding, whole, size));
    return check_ranks(name, role, sharding, size);
}

covey_status covey_sharding_locate(const covey_sharding *sharding, const uint64_t *shape, size_t dimension_count,
                                   int rank, uint64_t *starts, uint64_t *extents)
{
    const char *name = "sharding_locate";
    covey_box whole = {0};
    covey_sharding checked;
    COVEY_TRY(read_shape(name, shape, dimension_count, &whole));
    COVEY_TRY(read_sharding(name, "the sharding", sharding, &whole, MOST_MEMBERS, &checked));
    if (dimension_count != 0 && (starts == NULL || extents == NULL)) {
        return COVEY_REFUSE("%s: starts and extents each need room for %zu numbers", name, dimension_count);
    }
    covey_box box;
    covey_sharding_box_of(&checked, &whole, rank, &box);
    for (size_t dimension = 0; dimension < dimension_count; dimension++) {
        starts[dimension] = box.starts[dimension];
        extents[dimension] = box.extents[dimension];
    }
    return COVEY_OK;
}

static uint64_t bytes_held(const covey_sharding *sharding, const covey_box *whole, int rank, size_t element)
{
    covey_box box;
    return covey_sharding_box_of(sharding, whole, rank, &box) ? covey_box_count(&box) * element : 0;
}

static uint64_t hash_sharding(uint64_t hash, const covey_sharding *sharding)
{
    hash = covey_hash_add(hash, sharding->axis_count);
    for (size_t index = 0; index < sharding->axis_count; index++) {
        const covey_mesh_axis *axis = &sharding->axes[index];
        hash = covey_hash_add(covey_hash_add(hash, (uint64_t)axis->length), (uint64_t)axis->dimension);
        for (int position = 0; axis->counts != NULL && position < axis->length; position++) {
            hash = covey_hash_add(hash, axis->counts[position]);
        }
    }
    const int members = covey_sharding_members(sharding);
    for (int member = 0; member < members; member++) {
        hash = covey_hash_add(hash, (uint64_t)sharding->ranks[member]);
    }
    return hash;
}

static covey_model_terms terms_of(const covey_box *whole, covey_type type, const covey_sharding *source,
                                  const covey_sharding *target)
{
    uint64_t hash = (uint64_t)whole->dimensions;
    for (int dimension = 0; dimension < whole->dimensions; dimension++) {
        hash = covey_hash_add(hash, whole->extents[dimension]);
    }
    return (covey_model_terms){.type = type,
                               .count = covey_box_count(whole),
                               .width = (uint32_t)covey_sharding_members(source),
                               .number = (uint16_t)covey_sharding_members(target),
                               .hash = hash_sharding(hash_sharding(hash, source), target)};
}

static covey_status carry_out(covey_model_run *run, const void *plan)
{
    bool fits = false;
    if (run->can_fuse) {
        COVEY_TRY(covey_reshard_fuse(run, plan, &fits));
    }
    return fits ? COVEY_OK : covey_reshard_compose(run, plan);
}

covey_status covey_reshard(covey_comm *comm, const void *input, void *output, const uint64_t *shape,
                           size_t dimension_count, covey_type type, const covey_sharding *source,
                           const covey_sharding *target, const covey_options *options)
{
    covey_model_entry entry;
    COVEY_TRY(covey_model_begin(&entry, comm, COVEY_VERB_RESHARD, options));
    const size_t element = covey_type_size(type);
    if (element == 0) {
        return COVEY_REFUSE("%s: %d is no covey_type", entry.name, (int)type);
    }
    covey_box whole = {0};
    covey_sharding from;
    covey_sharding to;
    COVEY_TRY(read_shape(entry.name, shape, dimension_count, &whole));
    COVEY_TRY(read_sharding(entry.name, "source", source, &whole, entry.size, &from));
    COVEY_TRY(read_sharding(entry.name, "target", target, &whole, entry.size, &to));

    const covey_reshard_buffers buffers = {.input = input,
                                           .output = output,
                                           .input_bytes = bytes_held(&from, &whole, entry.rank, element),
                                           .output_bytes = bytes_held(&to, &whole, entry.rank, element),
                                           .type = type};
    const size_t alignment = covey_type_size(covey_type_real(type));
    COVEY_TRY(covey_model_buffer(&entry, "input", input, buffers.input_bytes, alignment));
    COVEY_TRY(covey_model_buffer(&entry, "output", output, buffers.output_bytes, alignment));
    COVEY_TRY(covey_model_apart(&entry, "input", input, buffers.input_bytes, "output", output, buffers.output_bytes));

    covey_model_call call = {.terms = terms_of(&whole, type, &from, &to),
                             .bytes = buffers.input_bytes + buffers.output_bytes,
                             .body = carry_out,
                             .outputs = {{output, buffers.output_bytes, type}}};
    covey_reshard_plan *plan = NULL;
    COVEY_TRY(covey_reshard_plan_create(comm, &buffers, &whole, &from, &to, &plan, &call.argument_bytes));
    call.arguments = plan;
    const covey_status status = covey_model_issue(&entry, &call);
    free(plan);
    return status;
}
