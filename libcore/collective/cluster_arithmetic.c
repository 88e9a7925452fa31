#include "collective/cluster_arithmetic.h"

#include <string.h>

#include "base/types.h"
#include "bootstrap/layout.h"
#include "comm/cluster.h"
#include "comm/health.h"
#include "cpu/average.h"

static covey_type travelling_type(const covey_operation *operation)
{
    const enum covey_type_class class = covey_type_class_of(operation->type);
    if (operation->op != COVEY_AVG || (class & COVEY_CLASS_INTEGER) == 0) {
        return operation->type;
    }
    return class == COVEY_CLASS_SIGNED ? COVEY_INT64 : COVEY_UINT64;
}

void covey_arithmetic_set_up(covey_arithmetic *self, covey_comm *comm, const covey_operation *operation)
{
    *self = (covey_arithmetic){
        .operation = operation, .type = operation->type, .element = covey_type_size(operation->type)};
    if (!covey_verb_reduces(operation->verb)) {
        return;
    }
    const covey_layout *layout = covey_cluster_layout(comm);
    const covey_custom_op *custom = operation->custom;
    const int rank = covey_comm_rank(comm);
    const bool is_sum = operation->op == COVEY_AVG || operation->op == COVEY_PREMUL_SUM;
    self->site = (covey_custom_site){comm, rank, covey_cpu_simd((covey_simd)covey_comm_settings(comm)->simd)};
    self->type = travelling_type(operation);
    self->element = covey_type_size(self->type);
    self->divisor = operation->op == COVEY_AVG ? layout->size : 0;
    self->widens = self->type != operation->type;
    self->scales = operation->op == COVEY_PREMUL_SUM && covey_layout_local_size(layout, layout->host_of[rank]) == 1;
    self->maps_input = custom != NULL && covey_custom_op_maps_input(custom, operation->type);
    self->maps_output = custom != NULL && covey_custom_op_maps_output(custom, operation->type);
    self->has_combine = custom != NULL && custom->has[COVEY_STAGE_COMBINE];
    self->reduce = covey_cpu_reducer(self->site.simd, covey_type_real(self->type), is_sum ? COVEY_SUM : operation->op);
}

static size_t real_count(covey_type type, size_t count)
{
    return covey_type_real(type) == type ? count : 2 * count;
}

static covey_status outcome(const covey_arithmetic *self, bool has_succeeded)
{
    return has_succeeded ? COVEY_OK : covey_health_check(self->site.comm);
}

covey_status covey_arithmetic_combine(const covey_arithmetic *self, void *target, const void *left, const void *right,
                                      size_t count)
{
    if (self->has_combine) {
        return outcome(self, covey_custom_combine(&self->site, self->operation, target, left, right, count));
    }
    self->reduce(&(covey_reduction){.inputs = (const void *[]){left, right},
                                    .input_count = 2,
                                    .outputs = &target,
                                    .output_count = 1,
                                    .count = real_count(self->type, count)});
    return COVEY_OK;
}

covey_status covey_arithmetic_prepare(const covey_arithmetic *self, void *target, uint64_t first, size_t count)
{
    const covey_operation *operation = self->operation;
    const size_t own = covey_type_size(operation->type);
    if (count == 0) {
        return COVEY_OK;
    }
    const void *source = NULL;
    if (self->maps_input) {
        void *mapped = (char *)target + count * (self->element - own); /* at the end, so that it can widen in place */
        COVEY_TRY(outcome(self, covey_custom_map_input(&self->site, operation, mapped, first, count)));
        source = mapped;
    } else {
        source = (const char *)operation->input + first * own;
    }
    if (self->widens) {
        covey_cpu_extend(operation->type, target, source, count);
    } else if (self->scales) {
        const covey_reduction product = {.inputs = &source,
                                         .input_count = 1,
                                         .outputs = &target,
                                         .output_count = 1,
                                         .count = count,
                                         .scalars = &operation->scalar};
        covey_cpu_reducer(self->site.simd, self->type, COVEY_PREMUL_SUM)(&product);
    } else if (source != target) {
        memcpy(target, source, count * own);
    }
    return COVEY_OK;
}

void covey_arithmetic_divide(const covey_arithmetic *self, void *target, const void *sums, size_t count)
{
    const covey_type type = self->operation->type;
    covey_cpu_divide(self->site.simd, covey_type_real(type), target, sums, real_count(type, count), self->divisor);
}

covey_status covey_arithmetic_finish(const covey_arithmetic *self, void *sums, uint64_t first, size_t count)
{
    const covey_operation *operation = self->operation;
    const size_t own = covey_type_size(operation->type);
    void *target = self->maps_output ? sums : (char *)operation->output + first * own;
    if (self->divisor != 0) {
        covey_arithmetic_divide(self, target, sums, count);
    } else if (target != sums) {
        memcpy(target, sums, count * own);
    }
    return outcome(self, !self->maps_output || covey_custom_map_output(&self->site, operation, sums, first, count));
}
