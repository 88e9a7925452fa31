#include "collective/gpu_kernels.h"

#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "collective/gpu_marks.h"
#include "collective/gpu_messages.h"
#include "collective/gpu_plan.h"

#define FIRST_PATIENCE (100 * COVEY_MILLISECOND)
#define LONGEST_PATIENCE (3 * COVEY_SECOND)
#define REST_AFTER_PATIENCE 30 /* so waiting in vain takes at most one part in this many of the time */

typedef struct user {
    struct user *next;
    const covey_gpu *gpu;
} user;

struct covey_gpu_kernels {
    struct covey_gpu_kernels *next;
    covey_cuda_device *device;
    user *users;            /* guarded by contexts_lock */
    int references;         /* likewise: its users, and the loads of other kernels */
    pthread_mutex_t lock;   /* held while compiling and loading */
    pthread_rwlock_t queue; /* read by calls that queue work, written by a load */
    uint64_t patience;      /* how long the next load waits for a quiet moment */
    uint64_t impatient_until;
    bool unavailable[COVEY_KERNEL_COUNT];
    covey_jit_image images[COVEY_KERNEL_COUNT]; /* compiled, and not loaded yet */
    CUmodule modules[COVEY_KERNEL_COUNT];
    _Atomic(CUfunction) functions[COVEY_KERNEL_COUNT];
};

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static struct covey_gpu_kernels *contexts;

/* With contexts_lock held. */
static struct covey_gpu_kernels *find(const covey_cuda_device *device)
{
    struct covey_gpu_kernels *kernels = contexts;
    while (kernels != NULL && kernels->device != device) {
        kernels = kernels->next;
    }
    return kernels;
}

bool covey_gpu_kernels_are_open(const covey_cuda_device *device)
{
    pthread_mutex_lock(&contexts_lock);
    const bool open = find(device) != NULL;
    pthread_mutex_unlock(&contexts_lock);
    return open;
}

covey_status covey_gpu_kernels_open(covey_gpu *gpu)
{
    user *added = malloc(sizeof *added);
    if (added == NULL) {
        return covey_fail_memory();
    }
    pthread_mutex_lock(&contexts_lock);
    struct covey_gpu_kernels *kernels = find(gpu->device);
    if (kernels == NULL && (kernels = calloc(1, sizeof *kernels)) != NULL) {
        kernels->next = contexts;
        kernels->device = gpu->device;
        kernels->patience = FIRST_PATIENCE;
        pthread_mutex_init(&kernels->lock, NULL);
        pthread_rwlock_init(&kernels->queue, NULL);
        contexts = kernels;
    }
    if (kernels != NULL) {
        *added = (user){kernels->users, gpu};
        kernels->users = added;
        kernels->references++;
    }
    pthread_mutex_unlock(&contexts_lock);
    gpu->kernels = kernels;
    if (kernels == NULL) {
        free(added);
        return covey_fail_memory();
    }
    return COVEY_OK;
}

/* With the context current. */
static void release(struct covey_gpu_kernels *kernels)
{
    pthread_mutex_lock(&contexts_lock);
    const bool last = --kernels->references == 0;
    for (struct covey_gpu_kernels **link = &contexts; last && *link != NULL; link = &(*link)->next) {
        if (*link == kernels) {
            *link = kernels->next;
            break;
        }
    }
    pthread_mutex_unlock(&contexts_lock);
    if (!last) {
        return;
    }
    for (int kernel = 0; kernel < COVEY_KERNEL_COUNT; kernel++) {
        free(kernels->images[kernel].bytes);
        if (kernels->modules[kernel] != NULL) {
            covey_cuda.cuModuleUnload(kernels->modules[kernel]);
        }
    }
    covey_gpu_store_sweep(kernels->device);
    pthread_rwlock_destroy(&kernels->queue);
    pthread_mutex_destroy(&kernels->lock);
    free(kernels);
}

void covey_gpu_kernels_close(covey_gpu *gpu)
{
    struct covey_gpu_kernels *kernels = gpu->kernels;
    if (kernels == NULL) {
        return;
    }
    gpu->kernels = NULL;
    pthread_mutex_lock(&contexts_lock);
    user **place = &kernels->users;
    while ((*place)->gpu != gpu) {
        place = &(*place)->next;
    }
    user *removed = *place;
    *place = removed->next;
    pthread_mutex_unlock(&contexts_lock);
    free(removed);
    release(kernels);
}

static covey_status compile(const covey_gpu *gpu, covey_builtin kernel)
{
    covey_jit_image *image = &gpu->kernels->images[kernel];
    if (image->bytes != NULL) {
        return COVEY_OK;
    }
    return covey_gpu_kernel_build(covey_comm_settings(gpu->comm), kernel, gpu->device->identity.arch, NULL, image);
}

covey_status covey_gpu_load_function(const void *cubin, const char *entry, CUmodule *module, CUfunction *function)
{
    if (*module == NULL) {
        COVEY_TRY(COVEY_CUDA(cuModuleLoadData, module, cubin));
    }
    COVEY_TRY(COVEY_CUDA(cuModuleGetFunction, function, *module, entry));
    /* A driver that loads lazily must finish now, and not at the first launch. */
    int registers = 0;
    COVEY_TRY(COVEY_CUDA(cuFuncGetAttribute, &registers, CU_FUNC_ATTRIBUTE_NUM_REGS, *function));
    return covey_cuda.cuFuncLoad != NULL ? COVEY_CUDA(cuFuncLoad, *function) : COVEY_OK;
}

static covey_status load_module(struct covey_gpu_kernels *kernels, covey_builtin kernel)
{
    CUfunction function = NULL;
    COVEY_TRY(covey_gpu_load_function(kernels->images[kernel].bytes, covey_gpu_kernel_entry(kernel),
                                      &kernels->modules[kernel], &function));
    free(kernels->images[kernel].bytes);
    kernels->images[kernel] = (covey_jit_image){0};
    atomic_store(&kernels->functions[kernel], function);
    return COVEY_OK;
}

static covey_status load(const covey_gpu *gpu, covey_builtin kernel)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(gpu->device, &scope));
    const covey_status status = load_module(gpu->kernels, kernel);
    covey_cuda_leave(&scope);
    return status;
}

enum { MAX_FIRST_KERNELS = 4 };

/* The kernels of a context's first call, for as many threads as have a core. */
typedef struct errands {
    const covey_gpu *gpu;
    covey_builtin kernels[MAX_FIRST_KERNELS];
    int count;
    _Atomic int taken;
} errands;

static void *compile_ahead(void *argument)
{
    errands *list = argument;
    /* One rank compiles a kernel while the others wait for the cache, so ranks start at different ones. */
    const int first = list->gpu->rank * list->count / list->gpu->size;
    for (int next; (next = atomic_fetch_add(&list->taken, 1)) < list->count;) {
        (void)compile(list->gpu, list->kernels[(first + next) % list->count]); /* an error comes again when needed */
    }
    return NULL;
}

static covey_status load_general(const covey_gpu *gpu, covey_builtin wanted)
{
    /* COVEY_KERNEL_ANY is loaded last, since it tells other threads that they may launch. */
    errands list = {
        gpu, {COVEY_KERNEL_ANY, COVEY_KERNEL_ANY + COVEY_KERNEL_LARGE, COVEY_KERNEL_MESSAGES, wanted}, 3, 0};
    list.count += wanted % COVEY_KERNEL_LARGE >= COVEY_KERNEL_ONE_SIDED && !covey_gpu_kernel_is_loaded(gpu, wanted);
    cpu_set_t cores;
    const int threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : list.count;
    pthread_t helpers[MAX_FIRST_KERNELS];
    int started = 0;
    while (started + 1 < threads && started + 1 < list.count &&
           covey_thread_start(&helpers[started], "covey-compile", compile_ahead, &list) == COVEY_OK) {
        started++;
    }
    compile_ahead(&list);
    while (started > 0) {
        pthread_join(helpers[--started], NULL);
    }
    for (int i = list.count - 1; i >= 0; i--) {
        const covey_builtin kernel = list.kernels[i];
        const bool is_general = kernel % COVEY_KERNEL_LARGE < COVEY_KERNEL_ONE_SIDED;
        if (is_general || gpu->kernels->images[kernel].bytes != NULL) {
            COVEY_TRY(compile(gpu, kernel));
            COVEY_TRY(load(gpu, kernel));
        }
    }
    return COVEY_OK;
}

static covey_status prepare(const covey_gpu *gpu, covey_builtin wanted)
{
    struct covey_gpu_kernels *kernels = gpu->kernels;
    pthread_mutex_lock(&kernels->lock);
    const covey_status status =
        covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_ANY) ? COVEY_OK : load_general(gpu, wanted);
    pthread_mutex_unlock(&kernels->lock);
    return status;
}

covey_status covey_gpu_kernels_prepare(covey_gpu *gpu, const covey_operation *operation)
{
    return covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_ANY) ? COVEY_OK
                                                             : prepare(gpu, covey_gpu_plan_kernel(gpu, operation));
}

covey_status covey_gpu_kernels_prepare_for_waits(covey_gpu *gpu)
{
    if (!covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_ANY)) {
        COVEY_TRY(prepare(gpu, COVEY_KERNEL_ONE_SIDED));
    }
    return covey_gpu_kernels_prepare_one_sided(gpu);
}

static bool is_quiet(const struct covey_gpu_kernels *kernels)
{
    bool quiet = true;
    pthread_mutex_lock(&contexts_lock);
    for (const user *each = kernels->users; each != NULL; each = each->next) {
        const covey_gpu *gpu = each->gpu;
        if (!covey_gpu_lane_is_idle(&gpu->lane)) {
            (void)covey_gpu_lane_refresh(gpu, &gpu->lane); /* for the next look */
        }
        const bool replay_waits = covey_board_load(&gpu->board->slots[gpu->rank].call) % 2 != 0;
        quiet &= atomic_load(&gpu->network_waits) == 0 || covey_board_load(&gpu->board->failed) != 0;
        quiet &= covey_gpu_messages_are_quiet(gpu) && !replay_waits && covey_gpu_lane_is_idle(&gpu->lane) &&
                 covey_gpu_marks_are_passed(gpu);
    }
    pthread_mutex_unlock(&contexts_lock);
    return quiet;
}

typedef struct loading {
    covey_status (*load)(void *context);
    void *context;
} loading;

static covey_status load_if_quiet(struct covey_gpu_kernels *kernels, const loading *job)
{
    if (pthread_rwlock_trywrlock(&kernels->queue) != 0) {
        return COVEY_IN_PROGRESS;
    }
    const covey_status status = is_quiet(kernels) ? job->load(job->context) : COVEY_IN_PROGRESS;
    pthread_rwlock_unlock(&kernels->queue);
    return status;
}

/* COVEY_IN_PROGRESS if no quiet moment came. A host that runs far ahead of its GPU needs long, so patience grows. But a
 * call may stay in flight for hours, so after a vain wait the next calls only look. It needs the kernels' lock. */
static covey_status load_when_quiet(struct covey_gpu_kernels *kernels, const loading *job, const char *title)
{
    const uint64_t start = covey_now();
    covey_status status = load_if_quiet(kernels, job);
    if (status != COVEY_IN_PROGRESS || start < kernels->impatient_until) {
        return status;
    }
    while (status == COVEY_IN_PROGRESS && covey_now() - start < kernels->patience) {
        covey_gpu_pause(start);
        status = load_if_quiet(kernels, job);
    }
    if (status != COVEY_IN_PROGRESS) {
        kernels->patience = FIRST_PATIENCE;
        return status;
    }
    covey_log(COVEY_LOG_INFO, "the kernel %s cannot be loaded while another call waits, so a slower one stands in",
              title);
    kernels->impatient_until = start + REST_AFTER_PATIENCE * kernels->patience;
    kernels->patience = 2 * kernels->patience < LONGEST_PATIENCE ? 2 * kernels->patience : LONGEST_PATIENCE;
    return status;
}

/* Waiting here lets other threads queue what the calls in flight need, which the driver's own wait might not. */
static covey_status load_anyway(struct covey_gpu_kernels *kernels, const loading *job)
{
    const uint64_t start = covey_now();
    covey_status status = load_if_quiet(kernels, job);
    while (status == COVEY_IN_PROGRESS && covey_now() - start < LONGEST_PATIENCE) {
        covey_gpu_pause(start);
        status = load_if_quiet(kernels, job);
    }
    if (status != COVEY_IN_PROGRESS) {
        return status;
    }
    covey_log(COVEY_LOG_WARN, "loading a kernel waits for a call that is in flight in its CUDA context; if that call "
                              "needs the kernel, both wait until the timeout, so load kernels beforehand");
    return job->load(job->context);
}

covey_status covey_gpu_kernels_load_other(covey_cuda_device *device, covey_gpu_urgency urgency,
                                          covey_status (*load_it)(void *context), void *context)
{
    covey_cuda_scope scope;
    COVEY_TRY(covey_cuda_enter_relaxed(device, &scope));
    pthread_mutex_lock(&contexts_lock);
    struct covey_gpu_kernels *kernels = find(device);
    if (kernels != NULL) {
        kernels->references++;
    }
    pthread_mutex_unlock(&contexts_lock);
    const loading job = {load_it, context};
    covey_status status = COVEY_OK;
    if (kernels == NULL) {
        status = load_it(context);
    } else if (urgency == COVEY_GPU_LOAD_ANYWAY) {
        status = load_anyway(kernels, &job);
    } else {
        pthread_mutex_lock(&kernels->lock);
        status = load_when_quiet(kernels, &job, "that a call would prefer");
        pthread_mutex_unlock(&kernels->lock);
    }
    if (kernels != NULL) {
        release(kernels);
    }
    covey_cuda_leave(&scope);
    return status;
}

typedef struct wanted_builtin {
    const covey_gpu *gpu;
    covey_builtin kernel;
} wanted_builtin;

static covey_status load_wanted(void *context)
{
    const wanted_builtin *wanted = context;
    return load(wanted->gpu, wanted->kernel);
}

static covey_status prepare_special(covey_gpu *gpu, covey_builtin kernel)
{
    if (covey_gpu_kernel_is_loaded(gpu, kernel)) {
        return COVEY_OK;
    }
    covey_status status = COVEY_OK;
    pthread_mutex_lock(&gpu->kernels->lock);
    if (!covey_gpu_kernel_is_loaded(gpu, kernel)) {
        const loading job = {load_wanted, &(wanted_builtin){gpu, kernel}};
        status = compile(gpu, kernel);
        status = status != COVEY_OK ? status : load_anyway(gpu->kernels, &job);
    }
    pthread_mutex_unlock(&gpu->kernels->lock);
    return status;
}

covey_status covey_gpu_kernels_prepare_one_sided(covey_gpu *gpu)
{
    return prepare_special(gpu, COVEY_KERNEL_ONE_SIDED);
}

covey_status covey_gpu_kernels_prepare_builtin(covey_gpu *gpu, covey_builtin kernel, CUfunction *function)
{
    if (!covey_gpu_kernel_is_loaded(gpu, COVEY_KERNEL_ANY)) {
        COVEY_TRY(prepare(gpu, kernel));
    }
    COVEY_TRY(prepare_special(gpu, kernel));
    *function = atomic_load(&gpu->kernels->functions[kernel]);
    return COVEY_OK;
}

covey_status covey_gpu_kernels_prepare_for_network(covey_gpu *gpu)
{
    CUfunction ferry = NULL;
    return covey_gpu_kernels_prepare_builtin(gpu, COVEY_KERNEL_FERRY, &ferry);
}

bool covey_gpu_kernel_is_loaded(const covey_gpu *gpu, covey_builtin kernel)
{
    return atomic_load(&gpu->kernels->functions[kernel]) != NULL;
}

CUfunction covey_gpu_kernel_get(covey_gpu *gpu, covey_builtin kernel)
{
    struct covey_gpu_kernels *kernels = gpu->kernels;
    CUfunction function = atomic_load(&kernels->functions[kernel]);
    if (function != NULL) {
        return function;
    }
    pthread_mutex_lock(&kernels->lock);
    if (atomic_load(&kernels->functions[kernel]) == NULL && !kernels->unavailable[kernel]) {
        covey_status status = compile(gpu, kernel);
        const loading job = {load_wanted, &(wanted_builtin){gpu, kernel}};
        status = status != COVEY_OK ? status : load_when_quiet(kernels, &job, covey_gpu_kernel_title(kernel));
        if (status != COVEY_OK && status != COVEY_IN_PROGRESS) {
            kernels->unavailable[kernel] = true;
            covey_log(COVEY_LOG_SLOW, "a slower kernel stands in for %s: %s", covey_gpu_kernel_title(kernel),
                      covey_error_message());
        }
    }
    pthread_mutex_unlock(&kernels->lock);
    function = atomic_load(&kernels->functions[kernel]);
    const covey_builtin general = COVEY_KERNEL_ANY + (kernel < COVEY_KERNEL_LARGE ? 0 : COVEY_KERNEL_LARGE);
    return function != NULL ? function : atomic_load(&kernels->functions[general]);
}

void covey_gpu_kernels_hold(const covey_gpu *gpu)
{
    pthread_rwlock_rdlock(&gpu->kernels->queue);
}

void covey_gpu_kernels_unhold(const covey_gpu *gpu)
{
    pthread_rwlock_unlock(&gpu->kernels->queue);
}

covey_status covey_gpu_launch(const covey_gpu *gpu, CUfunction function, unsigned blocks, const covey_gpu_turn *turn,
                              void *argument, CUevent started)
{
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = {blocks, 1, 1, COVEY_KERNEL_THREADS, 1, 1, 0, turn->stream, attributes, 0};
    const bool recent_driver = covey_cuda.version >= 12030;
    /* The launch may overlap the end of the kernel before it, for which the device library then waits. */
    if (recent_driver && gpu->device->identity.arch >= 90) {
        attributes[config.numAttrs++] = (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                            {.programmaticStreamSerializationAllowed = 1}};
    }
    bool fires_early = started != NULL && recent_driver && !turn->captured;
    if (fires_early) {
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT, {.launchCompletionEvent = {started, 0}}};
    }
    CUresult result = covey_cuda.cuLaunchKernelEx(&config, function, &argument, NULL);
    if (result == CUDA_ERROR_INVALID_VALUE && fires_early) {
        /* An event that records time cannot fire early. */
        fires_early = false;
        config.numAttrs--;
        result = covey_cuda.cuLaunchKernelEx(&config, function, &argument, NULL);
    }
    COVEY_TRY(covey_cuda_check("cuLaunchKernelEx", result));
    return started == NULL || fires_early ? COVEY_OK : COVEY_CUDA(cuEventRecord, started, turn->stream);
}
