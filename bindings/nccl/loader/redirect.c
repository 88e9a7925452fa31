/* libcovey_redirect.so, which is preloaded beside the layer. A preloaded library answers for its name, but not for a
 * path, and PyTorch and JAX open the copy in NVIDIA's wheel by its path. This turns such a path into the name. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

typedef void *open_function(const char *file, int mode);

/* With any version, or none. NCCL's plugins, such as libnccl-net.so, are not it. */
static bool is_nccl(const char *file)
{
    static const char stem[] = "libnccl.so";
    const char *slash = strrchr(file, '/');
    const char *name = slash ? slash + 1 : file;
    if (strncmp(name, stem, sizeof stem - 1) != 0) {
        return false;
    }
    const char *version = name + sizeof stem - 1;
    return version[strspn(version, ".0123456789")] == '\0';
}

/* Not inlined, since a local whose address is taken can prevent the tail call below. */
__attribute__((noinline)) static open_function *next_dlopen(void)
{
    static open_function *_Atomic known;
    open_function *next = known;
    if (!next) {
        void *address = dlsym(RTLD_NEXT, "dlopen");
        memcpy((void *)&next, (const void *)&address, sizeof next);
        known = next;
    }
    return next;
}

/* This must end in a tail call: dlopen takes the run path and $ORIGIN from the library that it returns to. */
void *dlopen(const char *file, int mode)
{
    return next_dlopen()(file && is_nccl(file) ? "libnccl.so.2" : file, mode);
}
