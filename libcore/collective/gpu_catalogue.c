#include "collective/gpu_catalogue.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "collective/engine.h"
#include "cuda/export.h"
#include "kernels/collectives_arguments.h"

#define TYPES (COVEY_FLOAT64 + 1)
#define OPS (COVEY_XOR + 1)

typedef struct model_kernel {
    const char *name, *source, *entry, *defines[4];
} model_kernel;

#define ROW(suffix, name, source, entry, ...) [COVEY_KERNEL_##suffix] = {name, source, entry, {__VA_ARGS__}},
static const model_kernel model_kernels[COVEY_KERNEL_FIRST_REDUCTION] = {COVEY_MODEL_KERNELS(ROW)};
#undef ROW

static const model_kernel *model_kernel_of(covey_builtin kernel)
{
    return kernel < COVEY_KERNEL_FIRST_REDUCTION && model_kernels[kernel].name != NULL ? &model_kernels[kernel] : NULL;
}

static char names[COVEY_KERNEL_LARGE][48]; /* empty where the op does not take the type */
static pthread_once_t names_once = PTHREAD_ONCE_INIT;

static covey_builtin kernel_for(covey_type type, covey_op op)
{
    return COVEY_KERNEL_FIRST_REDUCTION + (int)covey_type_real(type) * OPS + (int)op;
}

covey_builtin covey_gpu_kernel_of(const covey_operation *operation)
{
    return covey_verb_reduces(operation->verb) ? kernel_for(operation->type, operation->op) : COVEY_KERNEL_ANY;
}

static void name_kernels(void)
{
    (void)snprintf(names[COVEY_KERNEL_ANY], sizeof names[0], "any");
    (void)snprintf(names[COVEY_KERNEL_MESSAGES], sizeof names[0], "messages");
    (void)snprintf(names[COVEY_KERNEL_ONE_SIDED], sizeof names[0], "one_sided");
    (void)snprintf(names[COVEY_KERNEL_MULTICAST], sizeof names[0], "multicast");
    (void)snprintf(names[COVEY_KERNEL_FERRY], sizeof names[0], "ferry");
    (void)snprintf(names[COVEY_KERNEL_DOMAIN_CHECK], sizeof names[0], "domain_check");
    for (covey_builtin kernel = COVEY_KERNEL_MARK; kernel < COVEY_KERNEL_FIRST_REDUCTION; kernel++) {
        (void)snprintf(names[kernel], sizeof names[0], "%s", model_kernels[kernel].name);
    }
    for (int type = 0; type < TYPES; type++) {
        for (int op = 0; op < OPS; op++) {
            if (covey_op_supports((covey_op)op, (covey_type)type)) {
                (void)snprintf(names[kernel_for((covey_type)type, (covey_op)op)], sizeof names[0], "%s_%s",
                               covey_op_name((covey_op)op), covey_type_name((covey_type)type));
            }
        }
    }
}

const char *covey_gpu_kernel_name(int index)
{
    pthread_once(&names_once, name_kernels);
    for (int kernel = 0; kernel < COVEY_KERNEL_LARGE; kernel++) {
        if (names[kernel][0] != '\0' && index-- == 0) {
            return names[kernel];
        }
    }
    return NULL;
}

const char *covey_gpu_kernel_title(covey_builtin kernel)
{
    pthread_once(&names_once, name_kernels);
    return names[kernel % COVEY_KERNEL_LARGE];
}

const char *covey_gpu_kernel_entry(covey_builtin kernel)
{
    if (model_kernel_of(kernel) != NULL) {
        return model_kernels[kernel].entry;
    }
    return kernel == COVEY_KERNEL_MESSAGES       ? "covey_messages"
           : kernel == COVEY_KERNEL_ONE_SIDED    ? "covey_one_sided"
           : kernel == COVEY_KERNEL_MULTICAST    ? "covey_multicast"
           : kernel == COVEY_KERNEL_FERRY        ? "covey_ferry"
           : kernel == COVEY_KERNEL_DOMAIN_CHECK ? "covey_domain_check"
           : kernel < COVEY_KERNEL_LARGE         ? "covey_small"
                                                 : "covey_large";
}

static bool has_two_kernels(covey_builtin family)
{
    return family == COVEY_KERNEL_ANY || family >= COVEY_KERNEL_FIRST_REDUCTION;
}

/* A job for the compiler, with the storage that it points to. */
typedef struct recipe {
    covey_jit_job job;
    const char *defines[4];
    char name[64], type[32], op[32];
} recipe;

/* For both kernels of a family, in one module. */
static void write_family_recipe(covey_builtin family, int arch, recipe *made)
{
    *made = (recipe){.job = {.name = covey_gpu_kernel_title(family),
                             .source = family == COVEY_KERNEL_MESSAGES ? "messages.cu" : "collectives.cu",
                             .defines = made->defines,
                             .arch = arch,
                             .max_registers = COVEY_KERNEL_REGISTERS}};
    if (family == COVEY_KERNEL_ONE_SIDED || family == COVEY_KERNEL_MULTICAST) {
        made->job.source = family == COVEY_KERNEL_ONE_SIDED ? "one_sided.cu" : "multicast.cu";
        made->job.library = COVEY_JIT_LIBRARY_WHOLE;
    }
    if (family == COVEY_KERNEL_FERRY || family == COVEY_KERNEL_DOMAIN_CHECK) {
        made->job.source = family == COVEY_KERNEL_FERRY ? "ferry.cu" : "domain_check.cu";
    }
    if (model_kernel_of(family) != NULL) {
        made->job.source = model_kernels[family].source;
        made->job.defines = model_kernels[family].defines;
    }
    if (family >= COVEY_KERNEL_FIRST_REDUCTION) {
        const int pair = family - COVEY_KERNEL_FIRST_REDUCTION;
        (void)snprintf(made->type, sizeof made->type, "COVEY_KERNEL_TYPE=%d", pair / OPS);
        (void)snprintf(made->op, sizeof made->op, "COVEY_KERNEL_OP=%d", pair % OPS);
        made->defines[0] = made->type;
        made->defines[1] = made->op;
    }
}

covey_status covey_gpu_kernel_build(const covey_settings *settings, covey_builtin kernel, int arch,
                                    const char *directory, covey_jit_image *image)
{
    const covey_builtin family = kernel % COVEY_KERNEL_LARGE;
    recipe wanted;
    write_family_recipe(family, arch, &wanted);
    if (has_two_kernels(family)) {
        (void)snprintf(wanted.name, sizeof wanted.name, "%s_%s", wanted.job.name, kernel == family ? "small" : "large");
        wanted.job.name = wanted.name;
        wanted.defines[family == COVEY_KERNEL_ANY ? 0 : 2] =
            kernel == family ? "COVEY_WITHOUT_LARGE=1" : "COVEY_WITHOUT_SMALL=1";
    }
    return covey_jit_build(settings, &wanted.job, directory, image);
}

static covey_status find_family(const char *name, covey_builtin *family)
{
    for (*family = 0; *family < COVEY_KERNEL_LARGE && name[0] != '\0'; ++*family) {
        if (strcmp(covey_gpu_kernel_title(*family), name) == 0) {
            return COVEY_OK;
        }
    }
    *family = COVEY_KERNEL_ANY;
    return covey_fail(COVEY_ERROR_ARGUMENT,
                      "no built-in kernel is named \"%.100s\"; the names are any, messages, one_sided, multicast, "
                      "ferry, domain_check, those of the calls for models, and ones like sum_float32",
                      name);
}

covey_status covey_gpu_kernel_precompile(const char *name, int arch, const char *directory)
{
    covey_settings settings;
    covey_builtin family = COVEY_KERNEL_ANY;
    COVEY_TRY(find_family(name, &family));
    COVEY_TRY(covey_settings_read(&settings));
    for (int large = 0; large < (has_two_kernels(family) ? 2 : 1); large++) {
        covey_jit_image image = {0};
        COVEY_TRY(covey_gpu_kernel_build(&settings, family + large * COVEY_KERNEL_LARGE, arch, directory, &image));
        free(image.bytes);
    }
    return COVEY_OK;
}

covey_status covey_gpu_kernel_write_ptx(const char *name, int arch, const char *path)
{
    covey_settings settings;
    covey_builtin family = COVEY_KERNEL_ANY;
    COVEY_TRY(find_family(name, &family));
    COVEY_TRY(covey_settings_read(&settings));
    recipe found;
    write_family_recipe(family, arch, &found);
    covey_jit_image image = {0};
    COVEY_TRY(covey_jit_build_ptx(&settings, &found.job, &image));
    image.size = strnlen(image.bytes, image.size);
    const covey_status status = covey_export_image(&image, path);
    free(image.bytes);
    return status;
}
