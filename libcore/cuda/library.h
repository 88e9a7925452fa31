/* Finds and binds NVIDIA's shared libraries. */
#ifndef COVEY_CUDA_LIBRARY_H
#define COVEY_CUDA_LIBRARY_H

#include <limits.h>

#include "base/settings.h"

/* Copies the next non-empty entry of a colon-separated list, and advances the list. False at its end. */
bool covey_path_list_next(const char **list, char entry[PATH_MAX]);

/* Opens the library `name` from one place, or gives NULL. Places count from 0 to covey_library_place_count, best first:
 * COVEY_CUDA_LIBRARY_PATH, what the process has loaded, the added directories, the system, and toolkits. */
void *covey_library_open_at(const covey_settings *settings, int place, const char *name);
int covey_library_place_count(const covey_settings *settings);

/* These give NULL if there is none. */
void *covey_library_open(const covey_settings *settings, const char *name);
void *covey_library_open_loaded(const char *name);

/* Stores the address of `symbol`, or NULL, in the function pointer at `function`. */
bool covey_library_bind(void *library, const char *symbol, void *function);

#endif
