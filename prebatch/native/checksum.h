/* XXH3 with 64 bits and no seed, as its specification defines it for inputs of more than 240 bytes. */
#ifndef PREBATCH_CHECKSUM_H
#define PREBATCH_CHECKSUM_H

#include "native.h"

enum { SHORTEST_INPUT = 241, STRIPE = 64, STRIPES = 16, READ_AHEAD = 4096 };

static const uint8_t SECRET[193] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

INLINE uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    return word;
}

INLINE void add_stripe(uint64_t *sums, const uint8_t *data, const uint8_t *secret) {
    for (int i = 0; i < 8; i++) {
        uint64_t word = word_at(data + 8 * i), keyed = word ^ word_at(secret + 8 * i);
        sums[i ^ 1] += word;
        sums[i] += (keyed & 0xFFFFFFFF) * (keyed >> 32);
    }
}

INLINE void scramble(uint64_t *sums) {
    for (int i = 0; i < 8; i++) sums[i] = (sums[i] ^ sums[i] >> 47 ^ word_at(SECRET + 128 + 8 * i)) * 0x9E3779B1U;
}

/* A copy that goes on beside a checksum, so that memory is read and written at once. Only AVX2 runs one. `to` and
 * `size` are multiples of 64, and `size` is at most the checksum's. */
typedef struct {
    uint8_t *to;
    const uint8_t *from;
    int64_t size;
} Errand;

#if HAVE_AVX2
#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))

AVX2 INLINE void stream_line(uint8_t *to, const uint8_t *from) {
    _mm256_stream_si256((__m256i *)to, LOAD(from));
    _mm256_stream_si256((__m256i *)(to + 32), LOAD(from + 32));
}

AVX2 static void add_stripes_avx2(uint64_t *sums, const uint8_t *data, int64_t stripes, Errand errand) {
    const __m256i prime = _mm256_set1_epi32((int)0x9E3779B1U);
    __m256i halves[2] = {LOAD(sums), LOAD(sums + 4)};
    for (int64_t first = 0; first < stripes; first += STRIPES) {
        __m256i words[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
        int count = stripes - first < STRIPES ? (int)(stripes - first) : STRIPES;
        for (int stripe = 0; stripe < count; stripe++) {
            int64_t at = (first + stripe) * STRIPE;
            __builtin_prefetch(data + at + READ_AHEAD, 0, 2);
            if (at < errand.size) stream_line(errand.to + at, errand.from + at);
            for (int i = 0; i < 2; i++) {
                __m256i word = LOAD(data + at + 32 * i);
                __m256i keyed = _mm256_xor_si256(word, LOAD(SECRET + 8 * stripe + 32 * i));
                words[i] = _mm256_add_epi64(words[i], word);
                halves[i] = _mm256_add_epi64(halves[i], _mm256_mul_epu32(keyed, _mm256_shuffle_epi32(keyed, 0x31)));
            }
        }
        for (int i = 0; i < 2; i++) {
            __m256i sum = halves[i] = _mm256_add_epi64(halves[i], _mm256_shuffle_epi32(words[i], 0x4E));
            if (count < STRIPES) continue;
            sum = _mm256_xor_si256(_mm256_xor_si256(sum, _mm256_srli_epi64(sum, 47)), LOAD(SECRET + 128 + 32 * i));
            __m256i high = _mm256_slli_epi64(_mm256_mul_epu32(_mm256_srli_epi64(sum, 32), prime), 32);
            halves[i] = _mm256_add_epi64(_mm256_mul_epu32(sum, prime), high);
        }
    }
    if (errand.size > stripes * STRIPE) stream_line(errand.to + stripes * STRIPE, errand.from + stripes * STRIPE);
    memcpy(sums, halves, sizeof halves);
}
#endif

/* `size` is at least SHORTEST_INPUT. */
static uint64_t checksum(const uint8_t *data, int64_t size, Errand errand) {
    uint64_t sums[8] = {0xC2B2AE3DU,           0x9E3779B185EBCA87ULL, 0xC2B2AE3D27D4EB4FULL, 0x165667B19E3779F9ULL,
                        0x85EBCA77C2B2AE63ULL, 0x85EBCA77U,           0x27D4EB2F165667C5ULL, 0x9E3779B1U};
    int64_t stripe = 0;
#if HAVE_AVX2
    if (use_avx2) add_stripes_avx2(sums, data, stripe = (size - 1) / STRIPE, errand);
#endif
    for (; stripe < (size - 1) / STRIPE; stripe++) {
        add_stripe(sums, data + stripe * STRIPE, SECRET + 8 * (stripe % STRIPES));
        if (stripe % STRIPES == STRIPES - 1) scramble(sums);
    }
    add_stripe(sums, data + size - STRIPE, SECRET + 121);

    uint64_t result = (uint64_t)size * 0x9E3779B185EBCA87ULL;
    for (int i = 0; i < 8; i += 2) {
        __uint128_t product =
            (__uint128_t)(sums[i] ^ word_at(SECRET + 11 + 8 * i)) * (sums[i + 1] ^ word_at(SECRET + 19 + 8 * i));
        result += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    result = (result ^ result >> 37) * 0x165667919E3779F9ULL;
    return result ^ result >> 32;
}

#endif
