/* Loads the CUDA driver. `state` only moves forward. covey_cuda is written under the lock, before the store of BOUND,
 * which pairs with the loads of `state` that precede every use. */
#include "cuda/driver.h"

#include <dlfcn.h>
#include <link.h>

#include "base/error.h"
#include "base/os.h"
#include "cuda/library.h"

#define DRIVER_NAME "libcuda.so.1"
#define OLDEST_DRIVER 12000
#define INSTALL_ADVICE "install NVIDIA's driver, release 525 or later"

enum { ABSENT, BOUND, INITIALISED, FORKED };

covey_cuda_driver covey_cuda;

static _Atomic int state;
static _Atomic unsigned long long
    loads_when_absent; /* the loader's count of loads when the driver was last not found */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handler_once = PTHREAD_ONCE_INIT;

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    if (state == INITIALISED) {
        state = FORKED;
    }
}

static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static void take_lock(void)
{
    pthread_once(&fork_handler_once, install_fork_handler);
    pthread_mutex_lock(&lock);
}

#define ROW(name, symbol, parameters) {#symbol, &covey_cuda.name},

static covey_status bind_functions(void *library)
{
    static const struct {
        const char *symbol;
        void *function;
    } required[] = {COVEY_CUDA_FUNCTIONS(ROW)}, optional[] = {COVEY_CUDA_OPTIONAL_FUNCTIONS(ROW)};

    if (!covey_library_bind(library, "cuDriverGetVersion", (void *)&covey_cuda.cuDriverGetVersion) ||
        covey_cuda.cuDriverGetVersion(&covey_cuda.version) != CUDA_SUCCESS) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, DRIVER_NAME " is a stub and no working driver; " INSTALL_ADVICE);
    }
    if (covey_cuda.version < OLDEST_DRIVER) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "the NVIDIA driver supports only CUDA %d.%d, and Covey needs CUDA 12; " INSTALL_ADVICE,
                          covey_cuda.version / 1000, covey_cuda.version % 1000 / 10);
    }
    for (size_t i = 0; i < sizeof required / sizeof *required; i++) {
        if (!covey_library_bind(library, required[i].symbol, required[i].function)) {
            return covey_fail(COVEY_ERROR_UNAVAILABLE, DRIVER_NAME " lacks %s; " INSTALL_ADVICE, required[i].symbol);
        }
    }
    for (size_t i = 0; i < sizeof optional / sizeof *optional; i++) {
        covey_library_bind(library, optional[i].symbol, optional[i].function);
    }
    state = BOUND;
    return COVEY_OK;
}

static covey_status adopt(void *library)
{
    const covey_status status = bind_functions(library);
    if (status != COVEY_OK) {
        dlclose(library);
    }
    return status;
}

static covey_status find_driver(void)
{
    /* Two drivers in one process would not know each other's pointers, so one that is loaded beats any path. */
    void *library = covey_library_open_loaded(DRIVER_NAME);
    if (!library) {
        covey_settings settings;
        COVEY_TRY(covey_settings_read(&settings));
        library = covey_library_open(&settings, DRIVER_NAME);
    }
    if (!library) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE,
                          "no GPU can be used, because the NVIDIA driver (" DRIVER_NAME
                          ") was not found; " INSTALL_ADVICE
                          ", give the container its GPUs, or name the driver's folder in COVEY_CUDA_LIBRARY_PATH");
    }
    return adopt(library);
}

static const char *name_of(CUresult result)
{
    const char *name = NULL;
    return covey_cuda.cuGetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "an unknown error";
}

static const char *advice_for_start(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_NO_DEVICE:
        return "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_STUB_LIBRARY:
        return DRIVER_NAME " is the toolkit's stub; take its folder off the library path, and " INSTALL_ADVICE;
    case CUDA_ERROR_NOT_INITIALIZED:
        return "if this process was forked after its parent used CUDA, start it afresh instead";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return DRIVER_NAME " does not match the kernel module; reboot, or reinstall the driver";
    case CUDA_ERROR_SYSTEM_NOT_READY:
        return "start nvidia-fabricmanager";
    case CUDA_ERROR_MPS_CONNECTION_FAILED:
        return "restart the MPS daemon, or check CUDA_MPS_PIPE_DIRECTORY";
    default:
        return "check that nvidia-smi works";
    }
}

static covey_status initialise(void)
{
    if (state == FORKED) {
        return covey_fail(COVEY_ERROR_STATE, "this process was forked after its parent used CUDA, so it cannot use a "
                                             "GPU; fork before the first GPU call, or start the process afresh");
    }
    if (state == ABSENT) {
        COVEY_TRY(find_driver());
    }
    const CUresult result = covey_cuda.cuInit(0);
    if (result != CUDA_SUCCESS) {
        return covey_fail(COVEY_ERROR_UNAVAILABLE, "no GPU can be used, because cuInit gave %s (%d): %s",
                          name_of(result), (int)result, advice_for_start(result));
    }
    state = INITIALISED;
    return COVEY_OK;
}

covey_status covey_cuda_load(void)
{
    if (state == INITIALISED) {
        return COVEY_OK;
    }
    take_lock();
    const covey_status status = initialise();
    pthread_mutex_unlock(&lock);
    return status;
}

static int read_load_count(struct dl_phdr_info *object, size_t size, void *count)
{
    (void)size;
    *(unsigned long long *)count = object->dlpi_adds;
    return 1;
}

static void adopt_if_loaded(void)
{
    void *library = covey_library_open_loaded(DRIVER_NAME);
    if (!library) {
        return;
    }
    const covey_error earlier = *covey_error_current();
    if (adopt(library) != COVEY_OK) {
        covey_error_restore(&earlier); /* an unusable driver is no failure of a call on host memory */
    }
}

bool covey_cuda_is_present(void)
{
    const int seen = state;
    if (seen != ABSENT) {
        return seen != FORKED;
    }
    unsigned long long loads = 0;
    dl_iterate_phdr(read_load_count, &loads);
    if (loads == loads_when_absent) {
        return false;
    }
    take_lock();
    if (state == ABSENT) {
        adopt_if_loaded();
    }
    const bool present = state != ABSENT;
    if (!present) {
        loads_when_absent = loads;
    }
    pthread_mutex_unlock(&lock);
    return present;
}

covey_status covey_cuda_fail(const char *name, CUresult result)
{
    const char *text = NULL;
    if (covey_cuda.cuGetErrorString(result, &text) != CUDA_SUCCESS || !text) {
        text = "the driver has no description of it";
    }
    return covey_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? COVEY_ERROR_MEMORY : COVEY_ERROR_CUDA,
                      "%s failed with %s (%d): %s", name, name_of(result), (int)result, text);
}

covey_status covey_gpu_count(int *count)
{
    if (!count) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "covey_gpu_count needs a place to store the count");
    }
    *count = 0;
    COVEY_TRY(covey_cuda_load());
    return COVEY_CUDA(cuDeviceGetCount, count);
}

covey_status covey_gpu_current(int *device)
{
    if (!device) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "covey_gpu_current needs a place to store the device");
    }
    *device = 0;
    COVEY_TRY(covey_cuda_load());
    CUcontext context = NULL;
    COVEY_TRY(COVEY_CUDA(cuCtxGetCurrent, &context));
    return context ? COVEY_CUDA(cuCtxGetDevice, device) : COVEY_OK;
}
