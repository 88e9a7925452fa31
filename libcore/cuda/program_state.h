/* The inside of a program. */
#ifndef COVEY_CUDA_PROGRAM_STATE_H
#define COVEY_CUDA_PROGRAM_STATE_H

#include "cuda/compiler.h"
#include "cuda/program.h"

/* What Covey has to know of the caller's NVRTC options. The lists end with NULL. */
typedef struct covey_program_options {
    const char *compile[COVEY_COMPILER_MAX_OPTIONS + 2];
    const char *link[8]; /* the linker generates the code, so it is told again what matters to that */
    const char *folders[COVEY_COMPILER_MAX_OPTIONS + 1];
    const char *forced_includes[COVEY_COMPILER_MAX_OPTIONS + 1];
    int arch; /* 0 if they name none */
    char arch_suffix;
    char registers[32];
} covey_program_options;

struct covey_program {
    char *name;
    uint64_t flags;
    size_t code_count;
    covey_code *code; /* each has a name and a size, and a NUL after its bytes */
    char *given_options[COVEY_COMPILER_MAX_OPTIONS + 1];
    covey_program_options options;
    covey_digest digest; /* of all the above */
};

/* The entry's own name, the "reduce" of "space::reduce<float>": gives its length. */
size_t covey_program_identifier(const covey_program *program, const char **start);

/* The result points into `given`, which ends with NULL. */
covey_status covey_program_options_read(char *const *given, covey_program_options *options);

#endif
