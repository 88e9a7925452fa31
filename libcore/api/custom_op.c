/* Entry points of ops, and what a custom one allows. */
#include "api/custom_op.h"

#include <stdio.h>
#include <string.h>

#include "api/arguments.h"
#include "base/scalar.h"
#include "base/types.h"
#include "collective/gpu_custom_op.h"
#include "comm/call.h"
#include "comm/window.h"
#include "cuda/device.h"

/* The forms that a config has of one stage. */
typedef struct forms {
    const char *stage;
    const char *source;
    bool block, scalar;
} forms;

static forms forms_of(const covey_op_config *config, int stage)
{
    const forms all[COVEY_STAGES] = {
        [COVEY_STAGE_COMBINE] = {"combine", config->combine, config->host_combine != NULL,
                                 config->scalar_combine != NULL},
        [COVEY_STAGE_PROLOGUE] = {"prologue", config->prologue, config->host_prologue != NULL,
                                  config->scalar_prologue != NULL},
        [COVEY_STAGE_EPILOGUE] = {"epilogue", config->epilogue, config->host_epilogue != NULL,
                                  config->scalar_epilogue != NULL},
    };
    return all[stage];
}

static bool is_complex(int32_t type)
{
    return covey_type_class_of((covey_type)type) == COVEY_CLASS_COMPLEX;
}

static covey_status check_type_field(const char *field, int32_t type)
{
    if (type != COVEY_TYPE_NONE && covey_type_size((covey_type)type) == 0) {
        return COVEY_REFUSE("op_create: %s is %d; pass a covey_type, or COVEY_TYPE_NONE", field, type);
    }
    return COVEY_OK;
}

static covey_status check_forms(const covey_op_config *config, int stage)
{
    const forms given = forms_of(config, stage);
    if (given.source != NULL && given.source[strspn(given.source, " \t\r\n")] == '\0') {
        return COVEY_REFUSE("op_create: the %s is blank; pass its source, or NULL for none", given.stage);
    }
    if (!given.scalar) {
        return COVEY_OK;
    }
    if (given.block) {
        return COVEY_REFUSE("op_create: both host_%s and scalar_%s are set; keep one", given.stage, given.stage);
    }
    if (config->element_type == COVEY_TYPE_NONE) {
        return COVEY_REFUSE("op_create: scalar_%s is set, but not element_type; say which type the function takes",
                            given.stage);
    }
    if (is_complex(config->element_type) || (stage == COVEY_STAGE_PROLOGUE && is_complex(config->input_type)) ||
        (stage == COVEY_STAGE_EPILOGUE && is_complex(config->output_type))) {
        return COVEY_REFUSE("op_create: a scalar %s cannot take or return a complex number or a struct of 16 bytes; "
                            "write a host_%s, which takes arrays",
                            given.stage, given.stage);
    }
    return COVEY_OK;
}

static covey_status check_config(const covey_op_config *config)
{
    if (covey_builtin_op_name((covey_op)config->base) == NULL) {
        return COVEY_REFUSE("op_create: the base is %d; pass a built-in op", config->base);
    }
    if (config->base == COVEY_PREMUL_SUM) {
        return COVEY_REFUSE("op_create: premul_sum cannot be a base; use sum, and multiply in a prologue");
    }
    if (config->reserved != 0) {
        return COVEY_REFUSE("op_create: the config's reserved field is set; initialise it with COVEY_OP_CONFIG_INIT");
    }
    COVEY_TRY(check_type_field("input_type", config->input_type));
    COVEY_TRY(check_type_field("output_type", config->output_type));
    COVEY_TRY(check_type_field("element_type", config->element_type));
    for (int stage = 0; stage < COVEY_STAGES; stage++) {
        COVEY_TRY(check_forms(config, stage));
    }
    return COVEY_OK;
}

covey_status covey_op_create(const covey_op_config *config, covey_op *op)
{
    if (config == NULL || op == NULL) {
        return COVEY_REFUSE("op_create: %s is NULL", config == NULL ? "the config" : "the place for the op");
    }
    *op = (covey_op)-1; /* which no call accepts, should the status be overlooked */
    covey_op_config known = COVEY_OP_CONFIG_INIT;
    COVEY_TRY(covey_read_struct("op_create", "COVEY_OP_CONFIG_INIT", config, &known, sizeof known));
    COVEY_TRY(check_config(&known));
    return covey_custom_op_add(&known, op);
}

static covey_status refuse_unknown(const char *function, covey_op op)
{
    if (covey_builtin_op_name(op) != NULL) {
        return COVEY_REFUSE("%s: %s is built in; pass an op from covey_op_create", function, covey_builtin_op_name(op));
    }
    return COVEY_REFUSE("%s: %d is not a covey_op; a custom op lasts from covey_op_create until covey_op_free, in the "
                        "process that made it",
                        function, (int)op);
}

covey_status covey_op_free(covey_op op)
{
    return covey_custom_op_remove(op) ? COVEY_OK : refuse_unknown("op_free", op);
}

/* Why an op cannot take a type. It is no error yet, since covey_op_supports only asks. */
typedef enum obstacle { NO_OBSTACLE, NO_TYPE, BASE, ELEMENT, INPUT, OUTPUT } obstacle;

static bool look_alike(covey_type first, covey_type second)
{
    return covey_type_widened(first) == covey_type_widened(second);
}

static obstacle find_obstacle(const covey_custom_op *op, covey_type type)
{
    if (covey_type_size(type) == 0) {
        return NO_TYPE;
    }
    if (!covey_builtin_op_supports((covey_op)op->config.base, type)) {
        return BASE;
    }
    if (op->config.element_type != COVEY_TYPE_NONE && !look_alike((covey_type)op->config.element_type, type)) {
        return ELEMENT;
    }
    if (!op->has[COVEY_STAGE_PROLOGUE] && !look_alike(covey_custom_op_input_type(op, type), type)) {
        return INPUT;
    }
    if (!op->has[COVEY_STAGE_EPILOGUE] && !look_alike(covey_custom_op_output_type(op, type), type)) {
        return OUTPUT;
    }
    return NO_OBSTACLE;
}

static covey_status check_type(const char *function, const covey_custom_op *op, covey_type type)
{
    const covey_op_config *config = &op->config;
    switch (find_obstacle(op, type)) {
    case NO_TYPE:
        return COVEY_REFUSE("%s: %d is not a covey_type", function, (int)type);
    case BASE:
        return COVEY_REFUSE("%s: the op %s reduces with %s, which is not defined on %s; convert the data, or use "
                            "another base",
                            function, config->name, covey_builtin_op_name((covey_op)config->base),
                            covey_type_name(type));
    case ELEMENT:
        return COVEY_REFUSE("%s: the op %s was written for %s, not %s; convert the data, or make an op for its type",
                            function, config->name, covey_type_name((covey_type)config->element_type),
                            covey_type_name(type));
    case INPUT:
        return COVEY_REFUSE("%s: the op %s reads %s and reduces %s; give it a prologue that converts", function,
                            config->name, covey_type_name((covey_type)config->input_type), covey_type_name(type));
    case OUTPUT:
        return COVEY_REFUSE("%s: the op %s reduces %s and writes %s; give it an epilogue that converts", function,
                            config->name, covey_type_name(type), covey_type_name((covey_type)config->output_type));
    default:
        return COVEY_OK;
    }
}

static covey_status check_code(const char *function, const covey_custom_op *op, bool on_gpu)
{
    for (int stage = 0; stage < COVEY_STAGES; stage++) {
        const forms given = forms_of(&op->config, stage);
        if (op->has[stage] && on_gpu && !given.source) {
            return COVEY_REFUSE("%s: the op %s has a host function for its %s, but no source, which GPU memory needs; "
                                "give it the source, or use host memory",
                                function, op->config.name, given.stage);
        }
        if (op->has[stage] && !on_gpu && !given.block && !given.scalar) {
            return COVEY_REFUSE("%s: the op %s has source for its %s, but no host function, which host memory needs; "
                                "give it one, or use GPU memory",
                                function, op->config.name, given.stage);
        }
    }
    return COVEY_OK;
}

const char *covey_op_name(covey_op op)
{
    if (op < COVEY_OP_FIRST_CUSTOM) {
        return covey_builtin_op_name(op);
    }
    covey_custom_op *custom = covey_custom_op_find(op);
    const char *name = custom != NULL ? custom->config.name : NULL;
    covey_custom_op_release(custom);
    return name;
}

int covey_op_supports(covey_op op, covey_type type)
{
    if (op < COVEY_OP_FIRST_CUSTOM) {
        return covey_builtin_op_supports(op, type);
    }
    covey_custom_op *custom = covey_custom_op_find(op);
    const bool supports = custom != NULL && find_obstacle(custom, type) == NO_OBSTACLE;
    covey_custom_op_release(custom);
    return supports;
}

covey_status covey_op_compile(covey_op op, covey_type type, int arch)
{
    covey_custom_op *custom = covey_custom_op_find(op);
    if (custom == NULL) {
        return refuse_unknown("op_compile", op);
    }
    covey_status status = check_type("op_compile", custom, type);
    status = status != COVEY_OK ? status : check_code("op_compile", custom, true);
    status = status != COVEY_OK ? status : covey_gpu_custom_op_compile(custom, type, arch);
    covey_custom_op_release(custom);
    return status;
}

covey_status covey_custom_op_resolve(covey_operation *operation)
{
    const char *function = covey_verb_name(operation->verb);
    covey_custom_op *op = covey_custom_op_find(operation->op);
    if (op == NULL) {
        return refuse_unknown(function, operation->op);
    }
    operation->custom = op;
    operation->op = (covey_op)op->config.base;
    COVEY_TRY(check_type(function, op, operation->type));
    if (operation->verb == COVEY_VERB_REDUCE && covey_custom_op_maps(op, operation->type)) {
        return COVEY_REFUSE("reduce: the op %s has a prologue, an epilogue or a conversion; use all_reduce or "
                            "reduce_scatter, which take those",
                            op->config.name);
    }
    return COVEY_OK;
}

/* Where a call's argument goes, for messages. */
typedef struct slot {
    const covey_operation *operation;
    const covey_op_parameter *parameter;
    int device; /* the call's, if it is known */
} slot;

enum { SLOT_TEXT_BYTES = 320 };

static const char *describe(const slot *place, char text[SLOT_TEXT_BYTES])
{
    snprintf(text, SLOT_TEXT_BYTES, "%s: the argument for \"%.*s\" of the op %s",
             covey_verb_name(place->operation->verb), place->parameter->declaration_length,
             place->parameter->declaration, place->operation->custom->config.name);
    return text;
}

static covey_status check_reach(const slot *place, const void *pointer)
{
    char text[SLOT_TEXT_BYTES];
    int ordinal = COVEY_DEVICE_AUTO;
    const covey_pointer_kind kind = covey_cuda_pointer_kind(pointer, &ordinal);
    if (kind == (place->operation->on_gpu ? COVEY_POINTER_PAGEABLE : COVEY_POINTER_DEVICE)) {
        return COVEY_REFUSE("%s is in %s memory and the buffers are not; copy it to their kind of memory",
                            describe(place, text), place->operation->on_gpu ? "host" : "GPU");
    }
    if (kind == COVEY_POINTER_DEVICE && place->device >= 0 && ordinal != place->device) {
        return COVEY_REFUSE("%s is on GPU %d, but this rank uses GPU %d; move it there", describe(place, text), ordinal,
                            place->device);
    }
    return COVEY_OK;
}

static covey_status bind_pointer(const slot *place, const covey_argument *argument, uint64_t *word)
{
    char text[SLOT_TEXT_BYTES];
    const void *pointer = argument->value;
    if (argument->kind == COVEY_ARGUMENT_WINDOW) {
        COVEY_TRY(covey_window_validate(argument->value, covey_verb_name(place->operation->verb)));
        pointer = covey_window_local(argument->value);
    } else if (argument->kind != COVEY_ARGUMENT_ARRAY) {
        return COVEY_REFUSE("%s must be an array or a window", describe(place, text));
    }
    *word = (uintptr_t)pointer;
    if (pointer == NULL) {
        return COVEY_OK;
    }
    if (place->parameter->type != COVEY_TYPE_NONE) {
        const covey_type type = (covey_type)place->parameter->type;
        if (argument->type != COVEY_TYPE_NONE && argument->type != place->parameter->type) {
            const char *given = covey_type_name((covey_type)argument->type);
            return COVEY_REFUSE("%s holds %s; pass an array of %s", describe(place, text),
                                given != NULL ? given : "no covey_type", covey_type_name(type));
        }
        if (*word % covey_type_size(type) != 0) {
            return COVEY_REFUSE("%s is not aligned to its elements; copy it to aligned memory", describe(place, text));
        }
    }
    return check_reach(place, pointer);
}

static covey_status bind_number(const slot *place, const covey_argument *argument, uint64_t *word)
{
    char text[SLOT_TEXT_BYTES];
    const covey_type type = (covey_type)place->parameter->type;
    if (argument->kind != COVEY_ARGUMENT_SCALAR) {
        return COVEY_REFUSE("%s must be a scalar", describe(place, text));
    }
    /* The description costs more than a small call, so it is made only to repeat a refusal. */
    if (covey_scalar_convert("", argument, type, word) == COVEY_OK) {
        return COVEY_OK;
    }
    return covey_scalar_convert(describe(place, text), argument, type, word);
}

covey_status covey_custom_op_bind(const covey_comm *comm, covey_operation *operation, const covey_options *options,
                                  covey_parameter_values *values)
{
    const char *function = covey_verb_name(operation->verb);
    const covey_custom_op *op = operation->custom;
    COVEY_TRY(check_code(function, op, operation->on_gpu));
    const size_t count = (size_t)op->parameters.count;
    const size_t given = options->arguments != NULL ? options->argument_count : 0;
    if (given != count) {
        return COVEY_REFUSE("%s: the op %s takes %zu argument%s (%s), but the call passes %zu", function,
                            op->config.name, count, count == 1 ? "" : "s",
                            count > 0 ? op->config.parameters : "it has no parameters", given);
    }
    if (count == 0) {
        return COVEY_OK;
    }
    *values = (covey_parameter_values){{0}};
    operation->arguments = values;
    for (size_t index = 0; index < count; index++) {
        const slot place = {operation, &op->parameters.each[index],
                            operation->device >= 0 ? operation->device : covey_comm_device(comm)};
        const covey_argument *argument = &options->arguments[index];
        COVEY_TRY(place.parameter->is_pointer ? bind_pointer(&place, argument, &values->words[index])
                                              : bind_number(&place, argument, &values->words[index]));
    }
    return COVEY_OK;
}
