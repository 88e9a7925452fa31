#include "collective/gpu_catalogue.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "collective/engine.h"
#include "kernels/collectives_arguments.h"

#define TYPES (COVEY_FLOAT64 + 1)
#define OPS (COVEY_XOR + 1)

static char names[COVEY_KERNEL_COUNT][32]; /* empty where the op does not take the type */
static pthread_once_t names_once = PTHREAD_ONCE_INIT;

static covey_kernel kernel_for(covey_type type, covey_op op)
{
    return COVEY_KERNEL_FIRST_REDUCTION + (int)covey_type_real(type) * OPS + (int)op;
}

covey_kernel covey_gpu_kernel_of(const covey_operation *operation)
{
    return covey_verb_reduces(operation->verb) ? kernel_for(operation->type, operation->op) : COVEY_KERNEL_ANY;
}

static void name_kernels(void)
{
    (void)snprintf(names[COVEY_KERNEL_ANY], sizeof names[0], "any");
    (void)snprintf(names[COVEY_KERNEL_MESSAGES], sizeof names[0], "messages");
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
    for (int kernel = 0; kernel < COVEY_KERNEL_COUNT; kernel++) {
        if (names[kernel][0] != '\0' && index-- == 0) {
            return names[kernel];
        }
    }
    return NULL;
}

/* A job for the compiler, with the storage that it points to. */
typedef struct recipe {
    covey_jit_job job;
    const char *defines[3];
    char type[32], op[32];
} recipe;

static void write_recipe(covey_kernel kernel, int arch, recipe *made)
{
    pthread_once(&names_once, name_kernels);
    *made = (recipe){.job = {.name = names[kernel],
                             .source = kernel == COVEY_KERNEL_MESSAGES ? "messages.cu" : "collectives.cu",
                             .defines = made->defines,
                             .arch = arch,
                             .max_registers = COVEY_KERNEL_REGISTERS}};
    if (kernel >= COVEY_KERNEL_FIRST_REDUCTION) {
        (void)snprintf(made->type, sizeof made->type, "COVEY_KERNEL_TYPE=%d",
                       (kernel - COVEY_KERNEL_FIRST_REDUCTION) / OPS);
        (void)snprintf(made->op, sizeof made->op, "COVEY_KERNEL_OP=%d", (kernel - COVEY_KERNEL_FIRST_REDUCTION) % OPS);
        made->defines[0] = made->type;
        made->defines[1] = made->op;
    }
}

const char *covey_gpu_kernel_title(covey_kernel kernel)
{
    pthread_once(&names_once, name_kernels);
    return names[kernel];
}

covey_status covey_gpu_kernel_build(const covey_settings *settings, covey_kernel kernel, int arch,
                                    covey_jit_image *image)
{
    recipe wanted;
    write_recipe(kernel, arch, &wanted);
    return covey_jit_build(settings, &wanted.job, NULL, image);
}

static covey_status find_recipe(const char *name, int arch, covey_settings *settings, recipe *found)
{
    pthread_once(&names_once, name_kernels);
    for (int kernel = 0; kernel < COVEY_KERNEL_COUNT && name[0] != '\0'; kernel++) {
        if (strcmp(names[kernel], name) == 0) {
            write_recipe(kernel, arch, found);
            return covey_settings_read(settings);
        }
    }
    write_recipe(COVEY_KERNEL_ANY, arch, found);
    return covey_fail(COVEY_ERROR_ARGUMENT,
                      "no built-in kernel is named \"%.100s\"; the names are any, messages, and ones like sum_float32",
                      name);
}

covey_status covey_gpu_kernel_precompile(const char *name, int arch, const char *directory)
{
    covey_settings settings;
    recipe found;
    covey_jit_image image = {0};
    COVEY_TRY(find_recipe(name, arch, &settings, &found));
    COVEY_TRY(covey_jit_build(&settings, &found.job, directory, &image));
    free(image.bytes);
    return COVEY_OK;
}

covey_status covey_gpu_kernel_write_ptx(const char *name, int arch, const char *path)
{
    covey_settings settings;
    recipe found;
    covey_jit_image image = {0};
    COVEY_TRY(find_recipe(name, arch, &settings, &found));
    COVEY_TRY(covey_jit_build_ptx(&settings, &found.job, &image));
    const size_t length = strnlen(image.bytes, image.size);
    FILE *file = fopen(path, "we");
    bool written = file != NULL && fwrite(image.bytes, 1, length, file) == length;
    written = file != NULL && fclose(file) == 0 && written;
    const covey_status status = written ? COVEY_OK : covey_fail_errno("cannot write %s", path);
    free(image.bytes);
    return status;
}
