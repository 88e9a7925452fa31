/* The GPU source files that the build embeds, from kernels/ and bindings/ir/. */
#ifndef COVEY_CUDA_EMBEDDED_H
#define COVEY_CUDA_EMBEDDED_H

#include <stddef.h>

#include "base/digest.h"

#define COVEY_EMBEDDED_MAX_FILES 128

typedef struct covey_embedded_file {
    const char *name; /* the base name */
    const char *text; /* terminated */
    size_t size;      /* without the terminator */
} covey_embedded_file;

/* Ends with a NULL name. */
extern const covey_embedded_file covey_embedded_files[];

typedef struct covey_embedded_set {
    int count;
    const covey_embedded_file *files[COVEY_EMBEDDED_MAX_FILES];
} covey_embedded_set;

const covey_embedded_file *covey_embedded_find(const char *name); /* or NULL */

/* The embedded file that this line of source includes, or NULL. */
const covey_embedded_file *covey_embedded_included_by(const char *line);

/* These add a file, and every embedded one that it may come to include. */
void covey_embedded_add(const covey_embedded_file *file, covey_embedded_set *set);
void covey_embedded_gather(const char *name, covey_embedded_set *set);

covey_digest covey_embedded_digest(void); /* of all the files */

#endif
