/* Bilinear from bytes to bytes, in 16-bit integers that hold 64 times each value: twice as many fit in a vector.
 * Before its last rounding, a result is within 0.05 of a level of what floats give.
 *
 * A `Window` holds both taps here. Four make 32 values, in the order that two packing steps put right. */

/* Whether the task is of this sort. */
static bool is_bilinear_in_bytes(const Task *t, int64_t downs, int64_t acrosses) {
    if (t->kind != BYTES_TO_BYTES || t->down.taps != 2 || t->across.taps != 2 || t->in_row_bytes < 16) return false;
    int outside = 0;
    for (int axis = 0; axis < 2; axis++) {
        const float *weight = axis ? t->across.weight : t->down.weight;
        int64_t count = 2 * (axis ? acrosses * t->across.size : downs * t->down.size);
        for (int64_t i = 0; i < count; i++) outside |= !((weight[i] >= 0) & (weight[i] <= 1));
    }
    return !outside;
}

/* `spread` is room for three int32 for each value, rounded up to 32. Returns false if some four lie too far apart. */
AVX2 INLINE bool plan_pairs_of(const Task *t, const int32_t *index, const float *weight, int channels, int32_t *spread,
                               Window *windows) {
    size_t count = (t->values + 31) / 32 * 32, i = 0;
    int32_t *firsts = spread, *seconds = spread + count, *weights = spread + 2 * count;
    for (int x = 0; x < t->across.size; x++) {
        int32_t second = weight[2 * x + 1] * (1 << 14) + 0.5f;
        for (int c = 0; c < channels; c++, i++) {
            firsts[i] = index[2 * x] * channels + c, seconds[i] = index[2 * x + 1] * channels + c;
            weights[i] = second << 16 | ((1 << 14) - second);
        }
    }
    for (; i < count; i++) firsts[i] = firsts[i - 1], seconds[i] = seconds[i - 1], weights[i] = 0;
    __m128i reach = _mm_setzero_si128(), last = _mm_set1_epi32(t->in_row_bytes - 16);
    for (i = 0; i < count; i += 4) {
        __m128i a = _mm_loadu_si128((__m128i *)(firsts + i)), b = _mm_loadu_si128((__m128i *)(seconds + i));
        __m128i start = _mm_min_epi32(_mm_min_epi32(a, b), last);
        start = _mm_min_epi32(start, _mm_shuffle_epi32(start, 0x4E));
        start = _mm_min_epi32(start, _mm_shuffle_epi32(start, 0xB1));
        a = _mm_sub_epi32(a, start), b = _mm_sub_epi32(b, start), reach |= a | b;
        Window *window = windows + i / 32 * 4 + i / 4 % 4;
        int half = i / 16 % 2;
        _mm_storeu_si128((__m128i *)window->pick + half, a | _mm_slli_epi32(b, 16) | _mm_set1_epi16(-256));
        memcpy(window->weight + 4 * half, weights + i, 16);
        window->start[half] = _mm_cvtsi128_si32(start);
    }
    return _mm_testz_si128(reach, _mm_set1_epi32(~15));
}

AVX2 static bool plan_pairs(const Task *t, const int32_t *index, const float *weight, void *spread, Window *windows) {
    return t->channels == 3 ? plan_pairs_of(t, index, weight, 3, spread, windows)
                            : plan_pairs_of(t, index, weight, t->channels, spread, windows);
}

AVX2 static void across_pairs(const uint8_t *row, const Window *window, size_t values, __m256i *out) {
    for (const __m256i *end = out + (values + 31) / 32 * 2; out < end; window += 2) {
        __m256i sums[2];
        for (int i = 0; i < 2; i++)
            sums[i] = _mm256_madd_epi16(picked(row, window + i), _mm256_loadu_si256((const __m256i *)window[i].weight));
        *out++ = _mm256_packs_epi32(_mm256_srli_epi32(sums[0], 8), _mm256_srli_epi32(sums[1], 8));
    }
}

AVX2 static void down_pairs(const Task *t, const __m256i *first, const __m256i *second, float weight, uint8_t *out) {
    const __m256i share = _mm256_set1_epi16(weight * 32767 + 0.5f);
    bool bypass = t->bypass_cache && ((uintptr_t)out | t->values) % 32 == 0;
    for (int64_t left = t->values; left > 0; left -= 32, out += 32) {
        __m256i halves[2];
        for (int i = 0; i < 2; i++, first++, second++) {
            __m256i value = _mm256_add_epi16(*first, _mm256_mulhrs_epi16(_mm256_sub_epi16(*second, *first), share));
            __m256i is_even = _mm256_andnot_si256(_mm256_srli_epi16(value, 6), _mm256_set1_epi16(1));
            halves[i] = _mm256_mulhrs_epi16(_mm256_sub_epi16(value, is_even), _mm256_set1_epi16(1 << 9)); /* To even. */
        }
        __m256i bytes = _mm256_packus_epi16(halves[0], halves[1]);
        if (bypass) _mm256_stream_si256((__m256i *)out, bytes);
        else if (left >= 32) _mm256_storeu_si256((__m256i *)out, bytes);
        else memcpy(out, &(__m256i[]){bytes}, left);
    }
}
