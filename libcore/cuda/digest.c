#include "cuda/digest.h"

#include <string.h>

#define BLOCK_BYTES 64

/* The fractions of the cube roots of the first 64 primes. */
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void absorb(uint32_t state[8], const uint8_t *block)
{
    uint32_t schedule[64];
    for (int i = 0; i < 16; i++, block += 4) {
        schedule[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 | block[3];
    }
    for (int i = 16; i < 64; i++) {
        const uint32_t far = schedule[i - 15];
        const uint32_t near = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + schedule[i - 7] +
                      (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    uint32_t work[8];
    memcpy(work, state, sizeof work);
    for (int i = 0; i < 64; i++) {
        const uint32_t a = work[0];
        const uint32_t e = work[4];
        const uint32_t choice = (e & work[5]) ^ (~e & work[6]);
        const uint32_t majority = (a & work[1]) ^ (a & work[2]) ^ (work[1] & work[2]);
        const uint32_t sum =
            work[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + round_constants[i] + schedule[i];
        for (int j = 7; j > 0; j--) {
            work[j] = work[j - 1];
        }
        work[4] += sum;
        work[0] = sum + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
    }
    for (int i = 0; i < 8; i++) {
        state[i] += work[i];
    }
}

covey_cuda_digest covey_cuda_digest_of(const void *bytes, size_t size)
{
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    const uint8_t *next = bytes;
    size_t left = size;
    for (; left >= BLOCK_BYTES; left -= BLOCK_BYTES, next += BLOCK_BYTES) {
        absorb(state, next);
    }
    uint8_t tail[2 * BLOCK_BYTES] = {0};
    memcpy(tail, next, left);
    tail[left] = 0x80;
    const size_t tail_bytes = left + 1 + 8 <= BLOCK_BYTES ? BLOCK_BYTES : sizeof tail;
    for (size_t i = 0; i < 8; i++) {
        tail[tail_bytes - 1 - i] = (uint8_t)((uint64_t)size * 8 >> 8 * i);
    }
    for (size_t done = 0; done < tail_bytes; done += BLOCK_BYTES) {
        absorb(state, tail + done);
    }
    covey_cuda_digest digest;
    for (size_t i = 0; i < sizeof digest.bytes; i++) {
        digest.bytes[i] = (uint8_t)(state[i / 4] >> (24 - 8 * (i % 4)));
    }
    return digest;
}

void covey_cuda_digest_extend(covey_cuda_digest *digest, const void *bytes, size_t size)
{
    const covey_cuda_digest pair[2] = {*digest, covey_cuda_digest_of(bytes, size)};
    *digest = covey_cuda_digest_of(pair, sizeof pair);
}
