#include "loader.h"

#include <dlfcn.h>
#include <string.h>

#include "report.h"

void *loader_open(const char *path)
{
    /* Open MPI's plugins need its symbols to be global. */
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    if (!library) {
        fail("cannot load %s: %s", path, dlerror());
    }
    return library;
}

void *loader_find(void *library, const char *name)
{
    void *address = dlsym(library, name);
    if (!address) {
        fail("%s; a newer release of this library is needed", dlerror());
    }
    return address;
}

void loader_bind(void *library, const char *name, void *pointer)
{
    void *address = loader_find(library, name);
    memcpy(pointer, (const void *)&address, sizeof address);
}
