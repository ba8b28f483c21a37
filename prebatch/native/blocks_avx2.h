/* The two inner loops of the `blocks` decoder. Each leaves a row's remainder to the plain C in blocks.c. */

/* Four blocks at a time, a row of them to a vector. Returns how many were done. */
AVX2 static size_t decode_blocks_avx2(const uint8_t *blocks, size_t count, int sign, uint8_t *out) {
/* Shuffles that copy one byte of each block, or two, into 16 bits for each of its four columns. */
#define EACH_BLOCK(bytes) _mm256_add_epi8(_mm256_set1_epi16(bytes), _mm256_set_epi64x(NEXT, 0, NEXT, 0))
#define NEXT 0x0808080808080808
#define BYTE(at) EACH_BLOCK((int16_t)(0x8000 + at))
#define PAIR(at) EACH_BLOCK(0x101 * at + 0x100)
    /* A row's 12 bits lie in one pair of bytes. Multiplying moves each level to the top of its 16 bits. */
    const __m256i pairs[4] = {PAIR(2), PAIR(3), PAIR(5), PAIR(6)};
    const __m256i lifts[2] = {_mm256_set1_epi64x(0x0010008004002000), _mm256_set1_epi64x(0x0001000800400200)};
    size_t done = 0;
    for (; done + 4 <= count; done += 4) {
        __m256i four = _mm256_loadu_si256((const __m256i *)(blocks + 8 * done)) ^ _mm256_set1_epi64x(sign);
        __m256i low = _mm256_shuffle_epi8(four, BYTE(0));
        __m256i range = _mm256_sub_epi16(_mm256_shuffle_epi8(four, BYTE(1)), low), rows[4];
        for (int r = 0; r < 4; r++) {
            __m256i levels = _mm256_mullo_epi16(_mm256_shuffle_epi8(four, pairs[r]), lifts[r % 2]);
            __m256i sevenths = _mm256_mullo_epi16(_mm256_srli_epi16(levels, 13), range);
            rows[r] = _mm256_add_epi16(low, _mm256_mulhrs_epi16(sevenths, _mm256_set1_epi16(4681)));
        }
        for (int r = 0; r < 4; r += 2) {
            __m256i two = _mm256_permute4x64_epi64(_mm256_packus_epi16(rows[r], rows[r + 1]), 0xD8);
            uint8_t *upper = out + 4 * (count * r + done);
            _mm_storeu_si128((__m128i *)upper, _mm256_castsi256_si128(two));
            _mm_storeu_si128((__m128i *)(upper + 4 * count), _mm256_extracti128_si256(two, 1));
        }
    }
    return done;
}

/* For each channel, where each of 16 pixels' 48 bytes lies among 8 even pixels and then 8 odd ones; -1 for nowhere. */
#define SIXTEEN(F) F(0), F(8), F(1), F(9), F(2), F(10), F(3), F(11), F(4), F(12), F(5), F(13), F(6), F(14), F(7), F(15)
#define RED(at) at, -1, -1
#define GREEN(at) -1, at, -1
#define BLUE(at) -1, -1, at
static const int8_t WEAVE[3][48] = {{SIXTEEN(RED)}, {SIXTEEN(GREEN)}, {SIXTEEN(BLUE)}};

/* `interpolate_across` and `to_rgb` for 32 pixels at a time, even and odd apart. Returns how many were done. */
AVX2 static size_t to_rgb_avx2(const uint8_t *luma, const int16_t *blues, const int16_t *reds, size_t width,
                               bool bypass_cache, uint8_t *out) {
#define LOAD(from) _mm256_loadu_si256((const __m256i *)(from))
#define SCALED(value, factor) (Shorts) _mm256_mulhrs_epi16((__m256i)(value), _mm256_set1_epi16(factor))
    typedef int16_t Shorts __attribute__((vector_size(32)));
    size_t x = 0;
    for (; x + 32 <= width; x += 32, out += 96, blues += 16, reds += 16) {
        Shorts pairs = (Shorts)LOAD(luma + x), values[3][2];
        for (int odd = 0; odd < 2; odd++) {
            Shorts y = (odd ? pairs >> 8 : pairs) & 255;
            Shorts blue = (Shorts)LOAD(blues + 1) * 3 + (Shorts)LOAD(blues + 2 * odd);
            Shorts red = (Shorts)LOAD(reds + 1) * 3 + (Shorts)LOAD(reds + 2 * odd);
            values[0][odd] = y + SCALED(red, 2871);
            values[1][odd] = y - SCALED(blue, 705) - SCALED(red, 1463);
            values[2][odd] = y + SCALED(blue, 3629);
        }
        __m256i thirds[3] = {{0}};
        for (int channel = 0; channel < 3; channel++) {
            __m256i packed = _mm256_packus_epi16((__m256i)values[channel][0], (__m256i)values[channel][1]);
            for (int i = 0; i < 3; i++) {
                __m256i places = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)WEAVE[channel] + i));
                thirds[i] |= _mm256_shuffle_epi8(packed, places);
            }
        }
        __m256i ordered[3] = {_mm256_permute2x128_si256(thirds[0], thirds[1], 0x20),
                              _mm256_permute2x128_si256(thirds[2], thirds[0], 0x30),
                              _mm256_permute2x128_si256(thirds[1], thirds[2], 0x31)};
        for (int i = 0; i < 3; i++) {
            if (bypass_cache) _mm256_stream_si256((__m256i *)out + i, ordered[i]);
            else _mm256_storeu_si256((__m256i *)out + i, ordered[i]);
        }
    }
    return x;
}
