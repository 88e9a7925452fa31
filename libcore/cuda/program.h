/* The caller's GPU code, and what it builds into. None of this needs a GPU or the driver. */
#ifndef COVEY_CUDA_PROGRAM_H
#define COVEY_CUDA_PROGRAM_H

#include "cuda/declaration.h"
#include "cuda/jit.h"

#define COVEY_PROGRAM_MAX_PARAMETERS 256

typedef enum covey_parameter_kind {
    COVEY_PARAMETER_UNKNOWN = 0, /* of an entry in IR or PTX: only its size is known */
    COVEY_PARAMETER_SCALAR = 1,  /* an enum counts as its underlying type */
    COVEY_PARAMETER_POINTER = 2,
    COVEY_PARAMETER_STRUCT = 3, /* anything else by value */
    COVEY_PARAMETER_COMM = 4,   /* these three are pointers to covey_device_comm, _window and _flow */
    COVEY_PARAMETER_WINDOW = 5,
    COVEY_PARAMETER_FLOW = 6,
    COVEY_PARAMETER_LAUNCH = 7 /* a covey_device_launch by value */
} covey_parameter_kind;

typedef struct covey_parameter {
    uint32_t bytes;
    uint8_t kind; /* a covey_parameter_kind */
    /* The covey_type of a scalar or of what a pointer points to. COVEY_TYPE_NONE for all else, such as pointers to
     * void, to plain char and to structs. */
    int8_t type;
} covey_parameter;

/* A program, built for one architecture. */
typedef struct covey_binary {
    covey_jit_image cubin;
    char *entry; /* the name for cuModuleGetFunction */
    bool waits;  /* the entry can wait for peers */
    int parameter_count;
    covey_parameter parameters[COVEY_PROGRAM_MAX_PARAMETERS];
} covey_binary;

/* It never changes, so any threads may build it at once. */
typedef struct covey_program covey_program;

/* Checks every field of the config but its size, and copies all that it points to. */
covey_status covey_program_create(const covey_kernel_config *config, covey_program **program);
void covey_program_free(covey_program *program); /* takes NULL */

/* The entry's name as the caller gave it. */
const char *covey_program_name(const covey_program *program);

/* Whether its source shows how the entry declares parameter `index` of `count`. */
bool covey_program_find_parameter(const covey_program *program, int index, int count,
                                  char declaration[COVEY_DECLARATION_BYTES]);

/* From the cache if it is there; a hit loads no compiler. Faults of the code give COVEY_ERROR_COMPILE. */
covey_status covey_program_build(const covey_settings *settings, const covey_program *program, int arch,
                                 covey_binary *binary);
void covey_binary_release(covey_binary *binary); /* takes one that is zeroed, as a failed build leaves it */

/* What covey_kernel_code gives, for any `kind`; it refuses those that make no sense. Text is terminated. */
covey_status covey_program_code(const covey_settings *settings, const covey_program *program, int arch,
                                covey_code_kind kind, covey_jit_image *image);

#endif
