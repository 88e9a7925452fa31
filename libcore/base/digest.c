#include "base/digest.h"

#include <string.h>

/* The first 32 bits of the fractions of the cube roots of the first 64 primes. */
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void absorb(uint32_t state[8], const uint8_t block[64])
{
    uint32_t schedule[64] = {0};
    for (int index = 0; index < 64; index++) {
        schedule[index / 4] = schedule[index / 4] << 8 | block[index];
    }
    for (int index = 16; index < 64; index++) {
        const uint32_t far = schedule[index - 15];
        const uint32_t near = schedule[index - 2];
        schedule[index] = schedule[index - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + schedule[index - 7] +
                          (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    uint32_t work[8];
    memcpy(work, state, sizeof work);
    for (int index = 0; index < 64; index++) {
        const uint32_t choice = (work[4] & work[5]) ^ (~work[4] & work[6]);
        const uint32_t majority = (work[0] & work[1]) ^ (work[0] & work[2]) ^ (work[1] & work[2]);
        const uint32_t first = work[7] + (rotate(work[4], 6) ^ rotate(work[4], 11) ^ rotate(work[4], 25)) + choice +
                               round_constants[index] + schedule[index];
        const uint32_t second = (rotate(work[0], 2) ^ rotate(work[0], 13) ^ rotate(work[0], 22)) + majority;
        memmove(work + 1, work, 7 * sizeof *work);
        work[4] += first;
        work[0] = first + second;
    }
    for (int index = 0; index < 8; index++) {
        state[index] += work[index];
    }
}

covey_digest covey_digest_of(const void *bytes, size_t count)
{
    /* The same of the square roots of the first 8 primes. */
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    const size_t rest = count % 64;
    for (size_t offset = 0; offset < count - rest; offset += 64) {
        absorb(state, (const uint8_t *)bytes + offset);
    }
    uint8_t tail[128] = {0};
    const size_t tail_bytes = rest < 56 ? 64 : 128;
    memcpy(tail, (const uint8_t *)bytes + (count - rest), rest);
    tail[rest] = 0x80;
    for (size_t index = 0; index < 8; index++) {
        tail[tail_bytes - 1 - index] = (uint8_t)((uint64_t)count * 8 >> 8 * index);
    }
    for (size_t offset = 0; offset < tail_bytes; offset += 64) {
        absorb(state, tail + offset);
    }
    covey_digest digest;
    for (int index = 0; index < 32; index++) {
        digest.bytes[index] = (uint8_t)(state[index / 4] >> (24 - 8 * (index % 4)));
    }
    return digest;
}

covey_digest covey_digest_with(covey_digest key, const char *text)
{
    const covey_digest both[2] = {key, covey_digest_of(text, strlen(text))};
    return covey_digest_of(both, sizeof both);
}

static covey_digest digest_after_pad(const covey_digest *key, uint8_t pad, const void *bytes, size_t count)
{
    uint8_t input[64 + COVEY_DIGEST_MOST_KEYED];
    for (size_t index = 0; index < 64; index++) {
        input[index] = pad ^ (index < sizeof key->bytes ? key->bytes[index] : 0);
    }
    memcpy(input + 64, bytes, count);
    return covey_digest_of(input, 64 + count);
}

covey_digest covey_digest_keyed(const covey_digest *key, const void *bytes, size_t count)
{
    const covey_digest inner = digest_after_pad(key, 0x36, bytes, count);
    return digest_after_pad(key, 0x5c, &inner, sizeof inner);
}

bool covey_digest_equal(const covey_digest *left, const covey_digest *right)
{
    volatile uint8_t difference = 0;
    for (size_t index = 0; index < sizeof left->bytes; index++) {
        difference |= left->bytes[index] ^ right->bytes[index];
    }
    return difference == 0;
}
