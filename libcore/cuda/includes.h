/* The headers on disk that a source depends on, found without a compiler. */
#ifndef COVEY_CUDA_INCLUDES_H
#define COVEY_CUDA_INCLUDES_H

#include "base/digest.h"

/* Adds to `digest` every file that the source `name` might include, whatever its conditions say. `folders` are the -I
 * folders and `forced` the files that are included first; each is NULL or ends with NULL. False if the files cannot be
 * known, as when a macro names one. */
bool covey_includes_digest(const char *name, const char *text, const char *const *folders, const char *const *forced,
                           covey_digest *digest);

#endif
