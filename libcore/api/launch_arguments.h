/* Checks a launch's arguments against the kernel's parameters, and turns them into what CUDA takes. */
#ifndef COVEY_API_LAUNCH_ARGUMENTS_H
#define COVEY_API_LAUNCH_ARGUMENTS_H

#include <stdalign.h>

#include "collective/gpu_launch.h"
#include "cuda/program.h"

typedef struct covey_bound_arguments {
    void *pointers[COVEY_PROGRAM_MAX_PARAMETERS];
    alignas(16) uint64_t values[COVEY_PROGRAM_MAX_PARAMETERS][2];
} covey_bound_arguments;

/* Where the arguments say that the launch belongs. */
typedef struct covey_launch_site {
    int ordinal;                                   /* or COVEY_DEVICE_AUTO */
    int witness;                                   /* the index of the argument that told, or -1 for the config */
    covey_comm *comms[COVEY_GPU_LAUNCH_MAX_COMMS]; /* each once, and entered */
    int comm_count;
} covey_launch_site;

/* Checks all that does not depend on the parameters. `site` starts with the config's device. */
covey_status covey_launch_survey(const covey_program *program, const covey_argument *arguments, int count,
                                 covey_launch_site *site);

/* After the survey, once its communicators have their GPU. Sets the order's parameters and its caller. */
covey_status covey_launch_bind(const covey_program *program, const covey_binary *binary,
                               const covey_argument *arguments, int count, covey_bound_arguments *bound,
                               covey_gpu_order *order);

#endif
