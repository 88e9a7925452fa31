#include "api/launch_arguments.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "api/arguments.h"
#include "base/scalar.h"
#include "base/types.h"
#include "collective/gpu_arena.h"
#include "collective/gpu_flow.h"
#include "comm/lifecycle.h"
#include "comm/window.h"
#include "cuda/memory.h"

#define NAME_BYTES (256 + COVEY_DECLARATION_BYTES)

/* One argument under scrutiny. Errors count them from 1, as compilers do. */
typedef struct subject {
    const covey_program *program;
    int index, count;
    const covey_argument *argument;
    const covey_parameter *parameter; /* NULL during the survey */
} subject;

static void name_subject(const subject *it, char *text, size_t capacity)
{
    char declaration[COVEY_DECLARATION_BYTES];
    const bool known = covey_program_find_parameter(it->program, it->index, it->count, declaration);
    (void)snprintf(text, capacity, "launch of %.200s: argument %d%s%s%s", covey_program_name(it->program),
                   it->index + 1, known ? " (" : "", known ? declaration : "", known ? ")" : "");
}

COVEY_PRINTF(2, 3) static covey_status refuse(const subject *it, const char *format, ...)
{
    char name[NAME_BYTES];
    char reason[512];
    name_subject(it, name, sizeof name);
    va_list rest;
    va_start(rest, format);
    (void)vsnprintf(reason, sizeof reason, format, rest);
    va_end(rest);
    return COVEY_REFUSE("%s %s", name, reason);
}

/* ---- The survey ------------------------------------------------------------------------------------------------ */

static covey_status place_on(const subject *it, int ordinal, covey_launch_site *site)
{
    if (site->ordinal == COVEY_DEVICE_AUTO) {
        site->ordinal = ordinal;
        site->witness = it->index;
    }
    if (site->ordinal == ordinal) {
        return COVEY_OK;
    }
    if (site->witness < 0) {
        return refuse(it, "belongs to GPU %d, but the launch asks for GPU %d; move it, or leave the device out",
                      ordinal, site->ordinal);
    }
    return refuse(it,
                  "belongs to GPU %d, but argument %d to GPU %d; move it, or reach a peer's memory through a window",
                  ordinal, site->witness + 1, site->ordinal);
}

static covey_status survey_array(const subject *it, covey_launch_site *site)
{
    if (!it->argument->value) {
        return it->argument->bytes == 0 ? COVEY_OK
                                        : refuse(it, "is NULL, but its size is %zu bytes", it->argument->bytes);
    }
    COVEY_TRY(covey_cuda_load());
    int ordinal = COVEY_DEVICE_AUTO;
    switch (covey_cuda_pointer_kind(it->argument->value, &ordinal)) {
    case COVEY_POINTER_PAGEABLE:
        return refuse(it, "is in host memory, which a GPU cannot reach; pass device, managed or pinned memory");
    case COVEY_POINTER_DEVICE:
        return covey_cuda_is_mapped_across(it->argument->value) ? COVEY_OK : place_on(it, ordinal, site);
    default:
        return COVEY_OK;
    }
}

/* A window's part serves every GPU that has mapped it, so it has its say after all the other arguments. */
static covey_status survey_mapped_array(const subject *it, covey_launch_site *site)
{
    const void *array = it->argument->value;
    if (it->argument->kind != COVEY_ARGUMENT_ARRAY || !covey_cuda_is_mapped_across(array)) {
        return COVEY_OK;
    }
    int preferred = site->ordinal;
    if (preferred == COVEY_DEVICE_AUTO && covey_cuda.cuCtxGetDevice(&preferred) != CUDA_SUCCESS) {
        preferred = COVEY_DEVICE_AUTO;
    }
    return place_on(it, covey_cuda_choose_gpu_for(array, preferred), site);
}

static covey_status survey_comm(const subject *it, covey_comm *comm, covey_launch_site *site)
{
    for (int i = 0; i < site->comm_count; i++) {
        if (site->comms[i] == comm) {
            return COVEY_OK;
        }
    }
    if (site->comm_count == COVEY_GPU_LAUNCH_MAX_COMMS) {
        return refuse(it, "is of yet another communicator, and a launch takes at most %d", COVEY_GPU_LAUNCH_MAX_COMMS);
    }
    COVEY_TRY(covey_comm_validate(comm, "kernel_launch"));
    COVEY_TRY(covey_comm_enter(comm));
    site->comms[site->comm_count++] = comm;
    return covey_comm_device(comm) >= 0 ? place_on(it, covey_comm_device(comm), site) : COVEY_OK;
}

static covey_status survey_window(const subject *it, const covey_window *window, covey_launch_site *site)
{
    if (covey_window_is_inherited(window) || !covey_window_comm(window)) {
        char name[NAME_BYTES];
        name_subject(it, name, sizeof name);
        return covey_window_validate(window, name);
    }
    if (covey_window_device(window) < 0) {
        return refuse(it, "is a window in host memory; a kernel takes one that was made on the GPU");
    }
    return survey_comm(it, covey_window_comm(window), site);
}

static covey_status survey(const subject *it, covey_launch_site *site)
{
    const covey_argument *argument = it->argument;
    if (argument->kind < COVEY_ARGUMENT_SCALAR || argument->kind > COVEY_ARGUMENT_FLOW) {
        return refuse(it, "has the kind %d, which is no covey_argument_kind", argument->kind);
    }
    const bool has_type = argument->kind == COVEY_ARGUMENT_SCALAR ||
                          (argument->type != COVEY_TYPE_NONE &&
                           (argument->kind == COVEY_ARGUMENT_ARRAY || argument->kind == COVEY_ARGUMENT_WINDOW));
    if (has_type && covey_type_size((covey_type)argument->type) == 0) {
        return refuse(it, "has the type %d, which is no covey_type", argument->type);
    }
    if (argument->kind == COVEY_ARGUMENT_ARRAY) {
        return survey_array(it, site);
    }
    if (!argument->value) {
        return refuse(it, "has a value that is NULL; only an array may be");
    }
    switch (argument->kind) {
    case COVEY_ARGUMENT_COMM:
        return survey_comm(it, (covey_comm *)argument->value, site);
    case COVEY_ARGUMENT_WINDOW:
        return survey_window(it, argument->value, site);
    case COVEY_ARGUMENT_FLOW:
        return survey_window(it, covey_flow_window((covey_flow *)argument->value), site);
    default:
        return COVEY_OK;
    }
}

covey_status covey_launch_survey(const covey_program *program, const covey_argument *arguments, int count,
                                 covey_launch_site *site)
{
    for (int i = 0; i < count; i++) {
        COVEY_TRY(survey(&(subject){program, i, count, &arguments[i], NULL}, site));
    }
    for (int i = 0; i < count; i++) {
        COVEY_TRY(survey_mapped_array(&(subject){program, i, count, &arguments[i], NULL}, site));
    }
    return COVEY_OK;
}

/* ---- Binding --------------------------------------------------------------------------------------------------- */

static covey_status refuse_kind(const subject *it)
{
    static const char *const given[] = {
        [COVEY_ARGUMENT_SCALAR] = "a number",   [COVEY_ARGUMENT_ARRAY] = "an array",
        [COVEY_ARGUMENT_BYTES] = "plain bytes", [COVEY_ARGUMENT_COMM] = "a communicator",
        [COVEY_ARGUMENT_WINDOW] = "a window",   [COVEY_ARGUMENT_FLOW] = "a flow"};
    static const char *const wanted[] = {[COVEY_PARAMETER_SCALAR] = "a number; pass one",
                                         [COVEY_PARAMETER_POINTER] = "a pointer; pass an array or a window",
                                         [COVEY_PARAMETER_COMM] = "a covey_device_comm *; pass a communicator",
                                         [COVEY_PARAMETER_WINDOW] = "a covey_device_window *; pass the window itself",
                                         [COVEY_PARAMETER_FLOW] = "a covey_device_flow *; pass a flow",
                                         [COVEY_PARAMETER_LAUNCH] = "a covey_device_launch; pass a communicator"};
    const char *what = given[it->argument->kind];
    if (it->parameter->kind == COVEY_PARAMETER_UNKNOWN || it->parameter->kind == COVEY_PARAMETER_STRUCT) {
        return refuse(it, "is %s, but the kernel takes a value of %u bytes; pass its bytes", what,
                      it->parameter->bytes);
    }
    return refuse(it, "is %s, but the kernel takes %s", what, wanted[it->parameter->kind]);
}

/* Of a parameter in IR or PTX only the size is known, so a number keeps its class and takes that size. */
static int type_of_size(const covey_argument *scalar, unsigned bytes)
{
    const covey_type given = (covey_type)scalar->type;
    if (covey_type_size(given) == bytes) {
        return given;
    }
    enum covey_type_class class = covey_type_class_of(given);
    if (class & COVEY_CLASS_BITS) {
        const int8_t *top = (const int8_t *)scalar->value + covey_type_size(given) - 1; /* hosts are little-endian */
        const bool negative = class == COVEY_CLASS_SIGNED && *top < 0;
        class = negative ? COVEY_CLASS_SIGNED : COVEY_CLASS_UNSIGNED;
    }
    /* Floats of under 32 bits have several formats, which a size does not tell apart. */
    for (covey_type type = class == COVEY_CLASS_FLOAT ? COVEY_FLOAT32 : COVEY_INT8; type <= COVEY_COMPLEX128; type++) {
        if (covey_type_class_of(type) == class && covey_type_size(type) == bytes) {
            return type;
        }
    }
    return COVEY_TYPE_NONE;
}

static covey_status bind_scalar(const subject *it, void *value)
{
    const covey_parameter *parameter = it->parameter;
    const covey_type given = (covey_type)it->argument->type;
    int type = COVEY_TYPE_NONE;
    if (parameter->kind == COVEY_PARAMETER_SCALAR && parameter->type != COVEY_TYPE_NONE) {
        type = (int)parameter->type;
    } else if (parameter->kind == COVEY_PARAMETER_SCALAR || parameter->kind == COVEY_PARAMETER_UNKNOWN) {
        type = type_of_size(it->argument, parameter->bytes);
    } else if (parameter->kind == COVEY_PARAMETER_STRUCT && covey_type_size(given) == parameter->bytes &&
               (covey_type_real(given) != given || covey_type_widened(given) != given)) {
        type = given; /* C has no such types, so code declares them as structs */
    }
    if (type == COVEY_TYPE_NONE) {
        return refuse_kind(it);
    }
    if (covey_scalar_convert("", it->argument, (covey_type)type, value) == COVEY_OK) {
        return COVEY_OK;
    }
    char name[NAME_BYTES]; /* only now, since it takes longer than all the checks */
    name_subject(it, name, sizeof name);
    return covey_scalar_convert(name, it->argument, (covey_type)type, value);
}

static covey_status check_bytes(const subject *it)
{
    const int kind = it->parameter->kind;
    if (kind != COVEY_PARAMETER_UNKNOWN && kind != COVEY_PARAMETER_SCALAR && kind != COVEY_PARAMETER_STRUCT) {
        return refuse_kind(it);
    }
    if (it->argument->bytes != it->parameter->bytes) {
        return refuse(it, "has %zu bytes, but the kernel takes %u; check the struct's fields and padding",
                      it->argument->bytes, it->parameter->bytes);
    }
    return COVEY_OK;
}

static covey_status bind_address(const subject *it, covey_parameter_kind kind, uint64_t address, uint64_t *value)
{
    const covey_parameter *parameter = it->parameter;
    *value = address;
    const bool may_be = parameter->kind == COVEY_PARAMETER_UNKNOWN && parameter->bytes == sizeof address;
    return parameter->kind == kind || may_be ? COVEY_OK : refuse_kind(it);
}

static covey_status bind_elements(const subject *it, const void *elements, uint64_t *value)
{
    COVEY_TRY(bind_address(it, COVEY_PARAMETER_POINTER, (uintptr_t)elements, value));
    if (it->parameter->kind == COVEY_PARAMETER_UNKNOWN || it->parameter->type == COVEY_TYPE_NONE) {
        return COVEY_OK;
    }
    const covey_type wanted = (covey_type)it->parameter->type;
    const covey_type given = it->argument->type == COVEY_TYPE_NONE ? wanted : (covey_type)it->argument->type;
    if (given != wanted && covey_type_real(given) != wanted) {
        return refuse(it, "holds %s, but the kernel takes a pointer to %s; convert it, or declare a void *",
                      covey_type_name(given), covey_type_name(wanted));
    }
    if (*value % covey_type_size(covey_type_real(wanted)) != 0) {
        return refuse(it, "starts at %p, which is not aligned for %s; copy it", elements, covey_type_name(wanted));
    }
    return COVEY_OK;
}

static covey_status bind_comm(const subject *it, uint64_t *value, void **pointer, covey_gpu_order *order)
{
    covey_comm *comm = (covey_comm *)it->argument->value;
    covey_gpu *gpu = covey_gpu_of(covey_comm_on_host(comm));
    const bool may_be_call =
        it->parameter->kind == COVEY_PARAMETER_UNKNOWN && it->parameter->bytes == sizeof(covey_device_launch);
    if (it->parameter->kind != COVEY_PARAMETER_LAUNCH && !may_be_call) {
        return bind_address(it, COVEY_PARAMETER_COMM, covey_gpu_device_comm(gpu), value);
    }
    COVEY_TRY(covey_cluster_refuse(comm, "a kernel with a covey_device_launch"));
    if (order->caller) {
        return refuse(it, "is for a second covey_device_launch, but a launch is one call; take a covey_device_comm *");
    }
    order->caller = gpu;
    *pointer = &order->call;
    return COVEY_OK;
}

static covey_status bind_one(const subject *it, uint64_t *value, void **pointer, covey_gpu_order *order)
{
    const covey_argument *argument = it->argument;
    *pointer = value;
    switch (argument->kind) {
    case COVEY_ARGUMENT_SCALAR:
        return bind_scalar(it, value);
    case COVEY_ARGUMENT_ARRAY:
        return bind_elements(it, argument->value, value);
    case COVEY_ARGUMENT_BYTES:
        *pointer = (void *)argument->value;
        return check_bytes(it);
    case COVEY_ARGUMENT_COMM:
        return bind_comm(it, value, pointer, order);
    case COVEY_ARGUMENT_WINDOW:
        return it->parameter->kind == COVEY_PARAMETER_POINTER
                   ? bind_elements(it, covey_window_local(argument->value), value)
                   : bind_address(it, COVEY_PARAMETER_WINDOW, covey_window_handle(argument->value), value);
    default:
        return bind_address(it, COVEY_PARAMETER_FLOW, (uintptr_t)covey_flow_address(argument->value), value);
    }
}

covey_status covey_launch_bind(const covey_program *program, const covey_binary *binary,
                               const covey_argument *arguments, int count, covey_bound_arguments *bound,
                               covey_gpu_order *order)
{
    if (count != binary->parameter_count) {
        return COVEY_REFUSE("launch of %.200s: the kernel takes %d argument%s, but was given %d", order->name,
                            binary->parameter_count, binary->parameter_count == 1 ? "" : "s", count);
    }
    order->parameters = bound->pointers;
    for (int i = 0; i < count; i++) {
        const subject it = {program, i, count, &arguments[i], &binary->parameters[i]};
        COVEY_TRY(bind_one(&it, bound->values[i], &bound->pointers[i], order));
    }
    return COVEY_OK;
}
