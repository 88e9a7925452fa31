/* The plan of a composed call with narrow transport, which narrow_composed.c describes. */
#ifndef COVEY_MODEL_NARROW_PIPELINE_H
#define COVEY_MODEL_NARROW_PIPELINE_H

#include "bootstrap/layout.h"
#include "model/narrow.h"

#define COVEY_NARROW_BUFFERS 5

/* Names one of the call's collectives. */
typedef struct covey_narrow_place {
    uint64_t chunk;
    int phase;
} covey_narrow_place;

typedef struct covey_narrow_pipeline {
    covey_chore chore; /* does the tasks, in the order in which they were added */
    covey_model_run *run;
    const covey_narrow_call *call;
    const covey_layout *layout; /* NULL on one host */
    covey_simd simd;
    uint64_t slice, chunks;
    int first_phase, last_phase;
    char *buffers[COVEY_NARROW_BUFFERS][2];

    covey_narrow_task *tasks; /* room for two for each rank */
    int task_count, tasks_done;
    size_t elements_done; /* of the next task */
} covey_narrow_pipeline;

/* Moves to the next collective, and says whether there is one. */
bool covey_narrow_advance(const covey_narrow_pipeline *self, covey_narrow_place *at);

/* Adds the tasks that come before a collective, and describes it. `counts` has room for two for each rank. */
covey_model_step covey_narrow_plan(covey_narrow_pipeline *self, covey_narrow_place at, uint64_t *counts);

/* Adds the tasks that follow a chunk's last collective. */
void covey_narrow_plan_output(covey_narrow_pipeline *self, uint64_t chunk);

/* Runs the whole plan on host memory, where each host has one rank. `counts` is as above. */
covey_status covey_narrow_stream(covey_narrow_pipeline *pipeline, uint64_t *counts);

#endif
