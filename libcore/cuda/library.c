#include "cuda/library.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* The list only grows, at its tail, by compare-and-swap, so that a fork at any moment leaves it whole. */
typedef struct added_directory {
    struct added_directory *_Atomic next;
    char path[];
} added_directory;

static added_directory *_Atomic added_directories;

enum { PLACE_SYSTEM, PLACE_CUDA_HOME, PLACE_CUDA_PATH, PLACE_DEFAULT_TOOLKIT, LAST_PLACES };

covey_status covey_library_path_add(const char *directory)
{
    if (!directory || !directory[0]) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "covey_library_path_add needs a directory");
    }
    const size_t size = strlen(directory) + 1;
    if (size > PATH_MAX) {
        return covey_fail(COVEY_ERROR_ARGUMENT, "covey_library_path_add got a path of over %d bytes", PATH_MAX - 1);
    }
    added_directory *added = calloc(1, sizeof *added + size);
    if (!added) {
        return covey_fail_memory();
    }
    memcpy(added->path, directory, size);
    for (added_directory *_Atomic *link = &added_directories;;) {
        added_directory *found = NULL;
        if (atomic_compare_exchange_strong(link, &found, added)) {
            return COVEY_OK;
        }
        if (strcmp(found->path, directory) == 0) {
            free(added);
            return COVEY_OK;
        }
        link = &found->next;
    }
}

bool covey_path_list_next(const char **list, char entry[PATH_MAX])
{
    *list += strspn(*list, ":");
    const size_t length = strcspn(*list, ":");
    snprintf(entry, PATH_MAX, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

static void *open_quietly(const char *path, int flags)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library) {
        (void)dlerror(); /* or the application would find our failure there */
    }
    return library;
}

static void *open_under(const char *directory, const char *folder, const char *name)
{
    char path[PATH_MAX];
    if (!directory || !directory[0] || snprintf(path, sizeof path, "%s/%s%s", directory, folder, name) >= PATH_MAX) {
        return NULL;
    }
    return open_quietly(path, 0);
}

static void *open_in_toolkit(const char *root, const char *name)
{
    void *library = open_under(root, "lib64/", name);
    return library ? library : open_under(root, "lib/", name);
}

void *covey_library_open_loaded(const char *name)
{
    return open_quietly(name, RTLD_NOLOAD);
}

int covey_library_place_count(const covey_settings *settings)
{
    int count = 1 + LAST_PLACES;
    char directory[PATH_MAX];
    for (const char *list = settings->cuda_library_path; covey_path_list_next(&list, directory);) {
        count++;
    }
    for (const added_directory *added = added_directories; added; added = added->next) {
        count++;
    }
    return count;
}

void *covey_library_open_at(const covey_settings *settings, int place, const char *name)
{
    char directory[PATH_MAX];
    for (const char *list = settings->cuda_library_path; covey_path_list_next(&list, directory);) {
        if (place-- == 0) {
            return open_under(directory, "", name);
        }
    }
    if (place-- == 0) {
        return covey_library_open_loaded(name);
    }
    for (const added_directory *added = added_directories; added; added = added->next) {
        if (place-- == 0) {
            return open_under(added->path, "", name);
        }
    }
    switch (place) {
    case PLACE_SYSTEM:
        return open_quietly(name, 0);
    case PLACE_CUDA_HOME:
        return open_in_toolkit(secure_getenv("CUDA_HOME"), name);
    case PLACE_CUDA_PATH:
        return open_in_toolkit(secure_getenv("CUDA_PATH"), name);
    default:
        return open_in_toolkit("/usr/local/cuda", name);
    }
}

void *covey_library_open(const covey_settings *settings, const char *name)
{
    void *library = NULL;
    for (int place = 0; !library && place < covey_library_place_count(settings); place++) {
        library = covey_library_open_at(settings, place, name);
    }
    return library;
}

bool covey_library_bind(void *library, const char *symbol, void *function)
{
    void *address = dlsym(library, symbol);
    if (!address) {
        (void)dlerror();
    }
    memcpy(function, (const void *)&address, sizeof address);
    return address != NULL;
}
