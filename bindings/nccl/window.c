/* Windows. NCCL's handle points into GPU memory, for its device API. This one is the host's, and no kernel may take it.
 */
#include "window.h"

#include <stdlib.h>

#include "group.h"
#include "log.h"
#include "memory.h"
#include "one_sided.h"
#include "task.h"

struct ncclWindow_vidmem {
    nccl_chore chore; /* of leaving */
    ncclWindow_t next;
    nccl_window_view view;
};

typedef struct registration {
    nccl_task task;
    void *memory;
    size_t bytes;
    ncclWindow_t made; /* until it is handed over */
    ncclWindow_t *window;
} registration;

/* One list for the process, since the device API's queries name no communicator. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ncclWindow_t windows;

bool nccl_windows_are_enabled(void)
{
    return nccl_memory_variable("NCCL_WIN_ENABLE", 1) != 0;
}

/* With the lock held. */
static ncclWindow_t *find(ncclWindow_t window, ncclComm_t comm)
{
    ncclWindow_t *link = &windows;
    while (*link && *link != window) {
        link = &(*link)->next;
    }
    return *link && (!comm || window->view.comm == comm) ? link : NULL;
}

static ncclResult_t refuse(ncclWindow_t window, ncclComm_t comm, const char *function)
{
    nccl_fail(ncclInvalidArgument, "%s: %p is no window%s, or has been deregistered", function, (void *)window,
              comm ? " of this communicator" : "");
    return ncclInvalidArgument;
}

ncclResult_t nccl_window_look_up(ncclWindow_t window, ncclComm_t comm, const char *function, nccl_window_view *view)
{
    NCCL_TRY(nccl_check_pointer(window, function, "the window"));
    pthread_mutex_lock(&lock);
    const bool is_live = find(window, comm) != NULL;
    if (is_live) {
        *view = window->view;
    }
    pthread_mutex_unlock(&lock);
    return is_live ? ncclSuccess : refuse(window, comm, function);
}

void nccl_windows_drop(ncclComm_t comm)
{
    pthread_mutex_lock(&lock);
    for (ncclWindow_t *link = &windows; *link;) {
        ncclWindow_t window = *link;
        if (window->view.comm == comm) {
            *link = window->next;
            free(window);
        } else {
            link = &window->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

static bool leave(nccl_chore *chore, ncclComm_t comm, double patience)
{
    ncclWindow_t window = (ncclWindow_t)chore;
    nccl_memory *memory = comm->memory;
    pthread_mutex_unlock(&memory->lock);
    const bool is_done = covey_window_leave(window->view.core, patience) != COVEY_IN_PROGRESS;
    pthread_mutex_lock(&memory->lock);
    if (is_done) {
        free(window);
    }
    return is_done;
}

static void drop(nccl_chore *chore)
{
    free(chore);
}

static covey_status create(const registration *work, covey_window **window)
{
    ncclComm_t comm = work->task.comm;
    covey_window_config config = COVEY_WINDOW_CONFIG_INIT;
    config.flags = COVEY_WINDOW_REGISTER;
    config.memory = work->memory;
    config.bytes = work->bytes;
    config.device = comm->device;
    const covey_status status = covey_window_create(comm->core, &config, window);
    if (status != COVEY_ERROR_ARGUMENT) {
        return status;
    }
    /* NCCL also takes host memory. That was refused before anything was sent, so the peers are still waiting. */
    nccl_log(NCCL_LOG_WARN, NCCL_LOG_REG, "rank %d: calls stage the window at %p, and no put can reach it: %s",
             comm->rank, work->memory, covey_error_message());
    config.bytes = 0;
    return covey_window_create(comm->core, &config, window);
}

static ncclResult_t run(nccl_task *task)
{
    static const char function[] = "ncclCommWindowRegister";
    registration *work = (registration *)task;
    ncclWindow_t made = work->made;
    nccl_memory_catch_up(task->comm);
    NCCL_TRY(nccl_signals_create(task->comm, function));
    NCCL_TRY(nccl_from_core(function, create(work, &made->view.core)));
    pthread_mutex_lock(&lock);
    made->next = windows;
    windows = made;
    pthread_mutex_unlock(&lock);
    work->made = NULL;
    return ncclSuccess;
}

static void finish(nccl_task *task)
{
    const registration *work = (const registration *)task;
    if (work->made && !task->in_background) {
        *work->window = NULL;
    }
    free(work->made);
    nccl_comm_leave(task->comm);
    free(task);
}

static ncclResult_t submit(const char *function, ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window,
                           int flags)
{
    NCCL_TRY(nccl_comm_check_ready(comm, function));
    NCCL_TRY(nccl_check_pointer(window, function, "win"));
    *window = NULL;
    NCCL_TRY(nccl_check_pointer(memory, function, "buff"));
    if (bytes == 0 || bytes > PTRDIFF_MAX) {
        return nccl_fail(ncclInvalidArgument, "%s: the size is %td; a window has at least one byte", function,
                         (ptrdiff_t)bytes);
    }
    /* Every window serves every use here, so the flags change nothing. */
    if ((flags & NCCL_WIN_COLL_SYMMETRIC) && (flags & NCCL_WIN_GIN_ONLY)) {
        return nccl_fail(ncclInvalidArgument,
                         "%s: NCCL_WIN_GIN_ONLY excludes NCCL_WIN_COLL_SYMMETRIC; pass one of them", function);
    }
    if (!nccl_windows_are_enabled()) {
        return ncclSuccess;
    }
    registration *work = malloc(sizeof *work);
    ncclWindow_t made = malloc(sizeof *made);
    if (!work || !made || !nccl_memory_of(comm)) {
        free(work);
        free(made);
        return nccl_fail_memory(function);
    }
    *made = (struct ncclWindow_vidmem){.chore = {.attempt = leave, .drop = drop}, .view = {comm, NULL, memory}};
    *work = (registration){
        {.kind = NCCL_TASK_MEETS, .comm = comm, .run = run, .finish = finish}, memory, bytes, made, window};
    *window = made; /* now, since PyTorch's variable is gone when the background ends */
    nccl_comm_enter(comm);
    const ncclResult_t result = nccl_task_submit(&work->task);
    return result == ncclInProgress ? ncclSuccess : result; /* as under NCCL */
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window, int flags)
{
    return nccl_group_note(submit(__func__, comm, memory, bytes, window, flags));
}
NCCL_EXPORT(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    if (!window) {
        return ncclSuccess;
    }
    pthread_mutex_lock(&lock);
    ncclWindow_t *link = find(window, comm);
    if (link) {
        *link = window->next;
    }
    pthread_mutex_unlock(&lock);
    if (!link) {
        return refuse(window, comm, __func__);
    }
    nccl_memory *memory = comm->memory;
    pthread_mutex_lock(&memory->lock);
    nccl_chore_queue(memory, &window->chore);
    pthread_mutex_unlock(&memory->lock);
    nccl_chores_try(comm, &window->chore);
    return ncclSuccess;
}
NCCL_EXPORT(ncclCommWindowDeregister);

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **memory)
{
    NCCL_TRY(nccl_comm_check(comm, __func__));
    NCCL_TRY(nccl_check_pointer(memory, __func__, "outUserPtr"));
    nccl_window_view view = {0};
    NCCL_TRY(nccl_windows_are_enabled() ? nccl_window_look_up(window, comm, __func__, &view) : ncclSuccess);
    *memory = view.memory;
    return ncclSuccess;
}
NCCL_EXPORT(ncclWinGetUserPtr);
