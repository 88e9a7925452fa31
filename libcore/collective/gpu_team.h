/* How a communicator's ranks sit on GPUs, and what follows for the way that they wait.
 *
 * On GPUs of their own, or under MPS, kernels run side by side, and one launch spins on its peers' flags.
 * Contexts that take turns on one GPU would lose a time slice for each spin. They give each stage of a call a launch of
 * its own, and the stream waits at a *gate* between two launches, which gives the GPU up.
 * Threads that share a context form a *cohort*. Loading a module or freeing memory there waits for all kernels, so a
 * spinning one could deadlock. They also launch stage by stage, all on one stream, and meet on the host in between, so
 * that no kernel ever waits for another. */
#ifndef COVEY_COLLECTIVE_GPU_TEAM_H
#define COVEY_COLLECTIVE_GPU_TEAM_H

#include "collective/gpu_arena.h"

typedef struct covey_gpu_team {
    /* The same on all ranks. */
    bool direct;        /* every pair maps each other's GPU memory */
    bool gated;         /* some ranks take turns on a GPU */
    bool stepped;       /* that, or some share a context */
    bool one_context;   /* all share it */
    size_t live_bytes;  /* how much of its large staging a rank should use */
    bool keeps_staging; /* all have their large staging for themselves; only a stepped team asks for that */
    const covey_gpu_layout *layout;

    /* This rank's own. */
    int sharers; /* ranks on this GPU, this one too */

    CUdeviceptr staging_lock;        /* 0 unless its kernels take a lock to use the large staging */
    struct covey_gpu_cohort *cohort; /* NULL if it is alone in its context */
    CUevent handover;                /* scratch, between the caller's stream and the cohort's */
} covey_gpu_team;

/* Waits until all ranks have attached, connects them, and sets gpu->team. A failure is the communicator's. */
covey_status covey_gpu_team_form(covey_gpu *gpu, uint64_t timeout);
void covey_gpu_team_disband(covey_gpu *gpu);

/* Whether two ranks that have attached take turns on one GPU. */
bool covey_gpu_take_turns(const covey_gpu *gpu, int a, int b);

/* Takes the lane's turn for a collective. A cohort's uncaptured call moves to the cohort's stream, which turn->stream
 * then is, and leave brings it back to `stream` once the whole cohort has queued the call. */
covey_status covey_gpu_team_enter(covey_gpu *gpu, covey_gpu_turn *turn, uint64_t timeout);
covey_status covey_gpu_team_leave(covey_gpu *gpu, const covey_gpu_turn *turn, CUstream stream);

/* Between two stages: returns once the rest of the cohort has queued the first, or the communicator has failed. */
covey_status covey_gpu_team_step(covey_gpu *gpu, const covey_gpu_turn *turn);

#endif
