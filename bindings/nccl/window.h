#ifndef COVEY_NCCL_WINDOW_H
#define COVEY_NCCL_WINDOW_H

#include "comm.h"

/* What a live handle stands for. */
typedef struct nccl_window_view {
    ncclComm_t comm;
    covey_window *core;
    void *memory;
} nccl_window_view;

/* Refuses NULL, and what is no live window. Unless `comm` is NULL, it must be that communicator's. */
ncclResult_t nccl_window_look_up(ncclWindow_t window, ncclComm_t comm, const char *function, nccl_window_view *view);

/* With NCCL_WIN_ENABLE=0, registering gives NULL, as it does where NCCL has no windows. */
bool nccl_windows_are_enabled(void);

#endif
