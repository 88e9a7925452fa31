/* nccl-tests gives each rank of a process a GPU of its own. Preloaded, this shows it more GPUs than there are, and maps
 * them round the real ones. It covers only the calls in which nccl-tests names a device.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dlfcn.h>

#define SHOWN_GPUS 256

int cudaGetDeviceCount(int *count);
int cudaSetDevice(int device);
int cudaDeviceGetAttribute(int *value, int attribute, int device);
int cudaGetDeviceProperties(void *properties, int device);
int cudaGetDeviceProperties_v2(void *properties, int device); /* its name in CUDA 12 */

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define REAL(name) (__extension__(__typeof__(&name)) dlsym(RTLD_NEXT, #name))

static int real_device(int device)
{
    int count = 0;
    return REAL(cudaGetDeviceCount)(&count) == 0 && count > 0 ? device % count : device;
}

int cudaGetDeviceCount(int *count)
{
    int status = REAL(cudaGetDeviceCount)(count);
    if (status == 0 && *count > 0) {
        *count = SHOWN_GPUS;
    }
    return status;
}

int cudaSetDevice(int device)
{
    return REAL(cudaSetDevice)(real_device(device));
}

int cudaDeviceGetAttribute(int *value, int attribute, int device)
{
    return REAL(cudaDeviceGetAttribute)(value, attribute, real_device(device));
}

int cudaGetDeviceProperties(void *properties, int device)
{
    return REAL(cudaGetDeviceProperties)(properties, real_device(device));
}

int cudaGetDeviceProperties_v2(void *properties, int device)
{
    return REAL(cudaGetDeviceProperties_v2)(properties, real_device(device));
}
