/* SHA-256, as FIPS 180-4 defines it. */
#ifndef COVEY_CUDA_DIGEST_H
#define COVEY_CUDA_DIGEST_H

#include <stddef.h>
#include <stdint.h>

typedef struct covey_cuda_digest {
    uint8_t bytes[32];
} covey_cuda_digest;

covey_cuda_digest covey_cuda_digest_of(const void *bytes, size_t size);

/* Replaces `digest` by one of both it and the bytes. Where one piece ends and the next begins is part of the result. */
void covey_cuda_digest_extend(covey_cuda_digest *digest, const void *bytes, size_t size);

#endif
