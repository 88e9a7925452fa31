/* For C tests that need a GPU, real or simulated.
 *
 *     int main(void)
 *     {
 *         check_gpu_select();                  // before any rank starts
 *         ... check_gpu_open(ordinal); ...     // on each rank
 *     }
 *
 * A process that has opened a GPU cannot fork ranks that use one, so run threads as ranks inside a forked child.
 */
#ifndef COVEY_TESTS_CHECK_GPU_H
#define COVEY_TESTS_CHECK_GPU_H

#include <dlfcn.h>
#include <limits.h>

#include "tests/c/check.h"
#include "tests/simulator/simulator.h"

/* What covey_cuda has, also for a test that links the shared core, which does not export that. */
static struct {
    COVEY_CUDA_FUNCTIONS(COVEY_CUDA_MEMBER)
} cuda;

/* The driver's functions that covey_cuda lacks. The counters' are NULL on a real GPU. */
static struct {
    SIMULATOR_USER_FUNCTIONS(COVEY_CUDA_MEMBER)
    SIMULATOR_OWN_FUNCTIONS(COVEY_CUDA_MEMBER)
} user_cuda;

#define CHECK_CUDA(call) CHECK_EQUAL(call, CUDA_SUCCESS)

/* Makes Covey load the simulator of this program's build, or skips the test. */
static inline void check_gpu_select_simulator(void)
{
    char program[PATH_MAX];
    CHECK(realpath("/proc/self/exe", program));
    *strrchr(program, '/') = '\0';
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/../../simulator/libcuda.so.1", program);
    if (access(path, R_OK) != 0) {
        check_skip("this build has no GPU simulator");
    }
    *strrchr(path, '/') = '\0';
    CHECK(setenv("COVEY_CUDA_LIBRARY_PATH", path, 1) == 0);
    snprintf(path, sizeof path, "%s/../../simulator/cache", program);
    CHECK(setenv("COVEY_CACHE_DIR", path, 1) == 0);
    CHECK(unsetenv("CUDA_VISIBLE_DEVICES") == 0);
}

/* Chooses a real GPU if there is one and SIMULATOR_FORCE is unset. Returns whether it chose the simulator. */
static inline bool check_gpu_select(void)
{
    if (!getenv("SIMULATOR_FORCE") && access("/dev/nvidiactl", R_OK) == 0) {
        return false;
    }
    check_gpu_select_simulator();
    return true;
}

static inline void check_gpu_bind_(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    CHECK(library);
#define CHECK_GPU_FIND_CORES_(name, symbol, parameters) *(void **)&cuda.name = dlsym(library, #symbol);
#define CHECK_GPU_FIND_(name, symbol, parameters) *(void **)&user_cuda.name = dlsym(library, #symbol);
#define CHECK_GPU_NEED_(name, symbol, parameters) CHECK(user_cuda.name);
    COVEY_CUDA_FUNCTIONS(CHECK_GPU_FIND_CORES_)
    SIMULATOR_USER_FUNCTIONS(CHECK_GPU_FIND_)
    SIMULATOR_OWN_FUNCTIONS(CHECK_GPU_FIND_)
    SIMULATOR_USER_FUNCTIONS(CHECK_GPU_NEED_)
}

/* Makes the primary context of a GPU current on this thread. `ordinal` wraps around, and the one taken is returned. */
static inline int check_gpu_open(int ordinal)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int count = 0;
    CHECK_OK(covey_gpu_count(&count));
    pthread_once(&once, check_gpu_bind_);
    CUdevice device = 0;
    CUcontext context = NULL;
    CHECK_CUDA(cuda.cuDeviceGet(&device, ordinal % count));
    CHECK_CUDA(cuda.cuDevicePrimaryCtxRetain(&context, device));
    CHECK_CUDA(user_cuda.cuCtxSetCurrent(context));
    return ordinal % count;
}

#endif
