/* Compiled code on disk: one writable folder over any number of read-only ones. docs/kernel-cache.md has the format. */
#ifndef COVEY_CUDA_CACHE_H
#define COVEY_CUDA_CACHE_H

#include <limits.h>

#include "base/digest.h"
#include "cuda/jit.h"

typedef struct covey_cache {
    char writable[PATH_MAX]; /* empty if the user has no cache directory */
    const char *read_only;   /* separated by colons */
    bool required;           /* a failure to write is an error, and not a warning */
} covey_cache;

typedef struct covey_cache_entry {
    char file[200];
    covey_digest key;
} covey_cache_entry;

/* `directory` is as for covey_jit_build. The cache refers to the settings. */
covey_status covey_cache_choose(const covey_settings *settings, const char *directory, covey_cache *cache);

covey_cache_entry covey_cache_name(const char *name, int arch, int cuda_major, const covey_digest *content);

/* Anything but a whole, trusted file with this key is a miss. */
bool covey_cache_read(const covey_cache *cache, const covey_cache_entry *entry, covey_jit_image *image);

/* Reads the entry, or else calls `make` and stores its result. Of several callers one makes it while the rest wait. */
covey_status covey_cache_read_or_make(const covey_cache *cache, const covey_cache_entry *entry,
                                      covey_status (*make)(const void *context, covey_jit_image *image),
                                      const void *context, covey_jit_image *image);

#endif
