/* CUDA and NVML number GPUs differently, and both know their UUIDs. */
#include "nvml_index.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { UUID_BYTES = 16, TEXT_BYTES = 96, CACHED_DEVICES = 64 };

/* As NVML spells it. */
static bool spell_uuid(int device, char *text)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) {
        return false;
    }
    int (*get_device)(int *, int) = (int (*)(int *, int))dlsym(driver, "cuDeviceGet");
    int (*get_uuid)(unsigned char *, int) = (int (*)(unsigned char *, int))dlsym(driver, "cuDeviceGetUuid_v2");
    int handle = 0;
    unsigned char uuid[UUID_BYTES];
    const bool has_uuid = get_device && get_uuid && get_device(&handle, device) == 0 && get_uuid(uuid, handle) == 0;
    dlclose(driver);
    int length = snprintf(text, TEXT_BYTES, "GPU");
    for (int index = 0; has_uuid && index < UUID_BYTES; index++) {
        const bool starts_group = index % 2 == 0 && index != 2 && index <= 10;
        length +=
            snprintf(text + length, (size_t)(TEXT_BYTES - length), "%s%02x", starts_group ? "-" : "", uuid[index]);
    }
    return has_uuid;
}

static int search(const char *wanted)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW); /* never closed, as not every release survives that */
    if (!nvml) {
        return -1;
    }
    int (*start)(void) = (int (*)(void))dlsym(nvml, "nvmlInit_v2");
    int (*stop)(void) = (int (*)(void))dlsym(nvml, "nvmlShutdown");
    int (*get_count)(unsigned *) = (int (*)(unsigned *))dlsym(nvml, "nvmlDeviceGetCount_v2");
    int (*get_handle)(unsigned, void **) = (int (*)(unsigned, void **))dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*get_uuid)(void *, char *, unsigned) = (int (*)(void *, char *, unsigned))dlsym(nvml, "nvmlDeviceGetUUID");
    if (!start || !stop || !get_count || !get_handle || !get_uuid || start() != 0) {
        return -1;
    }
    int found = -1;
    unsigned count = 0;
    (void)get_count(&count);
    for (unsigned index = 0; index < count && found < 0; index++) {
        void *handle = NULL;
        char text[TEXT_BYTES] = "";
        if (get_handle(index, &handle) == 0 && get_uuid(handle, text, sizeof text) == 0 && strcmp(text, wanted) == 0) {
            found = (int)index;
        }
    }
    stop();
    return found;
}

int nccl_nvml_index(int device)
{
    static atomic_int cache[CACHED_DEVICES]; /* the answer plus 2, since starting NVML is slow */
    const bool is_cached = device >= 0 && device < CACHED_DEVICES;
    if (is_cached && cache[device] != 0) {
        return cache[device] - 2;
    }
    char uuid[TEXT_BYTES];
    const int index = spell_uuid(device, uuid) ? search(uuid) : -1;
    if (is_cached) {
        cache[device] = index + 2;
    }
    return index;
}
