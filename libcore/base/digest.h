/* SHA-256. What is derived through it reveals neither its source nor anything else derived from that. */
#ifndef COVEY_BASE_DIGEST_H
#define COVEY_BASE_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct covey_digest {
    uint8_t bytes[32];
} covey_digest;

covey_digest covey_digest_of(const void *bytes, size_t count);

/* A digest of both, where different pairs never give the same input. */
covey_digest covey_digest_with(covey_digest key, const char *text);

#define COVEY_DIGEST_MOST_KEYED 192

/* The HMAC of up to COVEY_DIGEST_MOST_KEYED bytes. */
covey_digest covey_digest_keyed(const covey_digest *key, const void *bytes, size_t count);

/* Takes the same time wherever they differ. */
bool covey_digest_equal(const covey_digest *left, const covey_digest *right);

#endif
