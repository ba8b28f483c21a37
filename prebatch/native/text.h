/* The pieces of text.c that work on one character or one token. Text is UTF-8 from a `str`, so it is well formed. */
#include "native.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Words are loaded in little-endian order."
#endif

#define HIGH_BITS 0x8080808080808080u

INLINE uint64_t load(const uint8_t *at) {
    uint64_t word;
    return memcpy(&word, at, 8), word;
}

/* Ones in the first `count` bytes, of which there are at most 7. */
INLINE uint64_t first_bytes(size_t count) { return ((uint64_t)1 << 8 * count) - 1; }

INLINE size_t high_bits_in(uint64_t word) { return ((word & HIGH_BITS) >> 7) * 0x0101010101010101u >> 56; }

/* Without a branch, which a random condition would mispredict. */
INLINE int64_t either(bool condition, int64_t chosen, int64_t other) { return other ^ ((chosen ^ other) & -condition); }

INLINE int utf8_length(uint8_t lead) { return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0); }

/* It reads up to 8 bytes past the character. */
INLINE uint32_t read_utf8(const uint8_t **at) {
    uint32_t word = __builtin_bswap32(load(*at)), length = utf8_length(**at);
    uint32_t lead = word >> 24 & 0x7F >> (length - (length == 1));
    *at += length;
    return (lead << 18 | (word >> 4 & 0x3F000) | (word >> 2 & 0xFC0) | (word & 0x3F)) >> 6 * (4 - length);
}

INLINE uint8_t *write_utf8(uint8_t *at, uint32_t code) {
    if (code < 0x80) return *at = code, at + 1;
    int more = 1 + (code >= 0x800) + (code >= 0x10000);
    *at++ = 0xFF80 >> more | code >> 6 * more;
    while (more--) *at++ = 0x80 | (code >> 6 * more & 0x3F);
    return at;
}

/* Returns the number of UTF-16 units. */
INLINE size_t to_utf16(const uint8_t *at, const uint8_t *end, uint16_t *units) {
    size_t count = 0;
    while (at < end) {
        uint32_t code = read_utf8(&at);
        if (code >= 0x10000) units[count++] = 0xD7C0 + (code >> 10), code = 0xDC00 | (code & 0x3FF);
        units[count++] = code;
    }
    return count;
}

/* The same number, eight bytes at a time: every byte but a continuation is a unit, and the lead of four is two. */
INLINE size_t count_units(const uint8_t *at, size_t left) {
    for (size_t count = left;; left -= 8, at += 8) {
        uint64_t word = left < 8 ? load(at) & first_bytes(left) : load(at);
        uint64_t continuations = word & ~(word << 1), leads = word & word << 1 & word << 2 & word << 3;
        count += high_bits_in(leads) - high_bits_in(continuations);
        if (left <= 8) return count;
    }
}

/* Half of a surrogate pair becomes U+FFFD. Returns the number of bytes. */
INLINE size_t from_utf16(const uint16_t *units, size_t count, uint8_t *out) {
    uint8_t *at = out;
    for (size_t i = 0; i < count; i++) {
        uint32_t code = units[i];
        if (code >> 11 == 0x1B) {
            bool is_pair = code < 0xDC00 && i + 1 < count && units[i + 1] >> 10 == 0x37;
            code = is_pair ? (code - 0xD7C0) << 10 | (units[++i] & 0x3FF) : 0xFFFD;
        }
        at = write_utf8(at, code);
    }
    return at - out;
}

/* Bit i says whether byte i of 64 is ASCII whitespace; in `*wide`, whether it starts a character beyond ASCII. */
INLINE uint64_t classify(const uint8_t *bytes, uint64_t *wide) {
    uint64_t spaces = *wide = 0;
#if HAVE_AVX2
    if (use_avx2) { /* SSE2 is enough, but this lets tests reach the loop below. */
        for (int i = 0; i < 64; i += 16) {
            typedef uint8_t Bytes __attribute__((vector_size(16)));
            Bytes some = (Bytes)_mm_loadu_si128((const __m128i *)(bytes + i));
            spaces |= (uint64_t)_mm_movemask_epi8((__m128i)((some == ' ') | (some - '\t' < 5))) << i;
            *wide |= (uint64_t)_mm_movemask_epi8((__m128i)(some >= 0xC0)) << i;
        }
        return spaces;
    }
#endif
    for (int i = 0; i < 64; i++) {
        spaces |= (uint64_t)(bytes[i] == ' ' || (uint8_t)(bytes[i] - '\t') < 5) << i;
        *wide |= (uint64_t)(bytes[i] >= 0xC0) << i;
    }
    return spaces;
}

/* `uniform` in prebatch/ops/text_distortion.py. */
INLINE double uniform(uint64_t seed, uint64_t counter) {
    uint64_t x = (seed + counter + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (int64_t)((x ^ x >> 31) >> 11) * 0x1p-53;
}

INLINE uint64_t shifted(uint64_t word) { return word ^ word >> 47; }

INLINE uint64_t sign_extended(uint64_t word) {
    uint64_t high = word & HIGH_BITS;
    return word | -((high & -high) << 1);
}

/* `codes_of` in prebatch/ops/text_hash.py. It reads up to 8 bytes past the token. */
INLINE void hash_token(const uint8_t *at, size_t left, uint64_t *code) {
    const uint64_t a = 0xC6A4A7935BD1E995u, b = 0x9E3779B97F4A7835u;
    if (!left) at = (const uint8_t *)"<null>\0", left = 6;
    uint64_t u = left * a, v = 0;
    for (; left >= 8; left -= 8, at += 8) v ^= u = (u ^ shifted(sign_extended(load(at)) * a) * a) * a;
    if (left) v ^= u = (u ^ sign_extended(load(at) & first_bytes(left))) * a;
    u = shifted(u) * a;
    code[0] = shifted(u), code[1] = shifted((v ^ u) * b) * b;
}
