#include "plugin_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>

static struct {
    int (*query_capture)(void *stream, int *status);
    int (*get_device)(int *device, int ordinal);
    int (*retain)(void **context, int device);
    int (*release)(int device);
    int (*push)(void *context);
    int (*pop)(void **context);
    bool is_whole;
} driver;

static void bind_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (library) {
        driver.query_capture = (int (*)(void *, int *))dlsym(library, "cuStreamIsCapturing");
        driver.get_device = (int (*)(int *, int))dlsym(library, "cuDeviceGet");
        driver.retain = (int (*)(void **, int))dlsym(library, "cuDevicePrimaryCtxRetain");
        driver.release = (int (*)(int))dlsym(library, "cuDevicePrimaryCtxRelease_v2");
        driver.push = (int (*)(void *))dlsym(library, "cuCtxPushCurrent_v2");
        driver.pop = (int (*)(void **))dlsym(library, "cuCtxPopCurrent_v2");
    }
    driver.is_whole =
        driver.query_capture && driver.get_device && driver.retain && driver.release && driver.push && driver.pop;
}

static bool has_driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_driver);
    return driver.is_whole;
}

bool nccl_stream_is_capturing(void *stream)
{
    int status = 0;
    return stream && has_driver() && driver.query_capture(stream, &status) == 0 && status != 0;
}

bool nccl_device_enter(int ordinal)
{
    int device = 0;
    void *context = NULL;
    if (!has_driver() || driver.get_device(&device, ordinal) != 0 || driver.retain(&context, device) != 0) {
        return false;
    }
    if (driver.push(context) != 0) {
        driver.release(device);
        return false;
    }
    return true;
}

void nccl_device_leave(int ordinal)
{
    int device = 0;
    void *context = NULL;
    driver.pop(&context);
    if (driver.get_device(&device, ordinal) == 0) {
        driver.release(device);
    }
}
