/* The inner loops of resample.c. */

/* One tap of eight neighbouring output values. Each four are picked from 16 stored bytes. */
typedef struct {
    int32_t pick[8];
    float weight[8];
    int64_t start[2];
} Window;

/* Returns false if some four values lie too far apart, as when a row shrinks more than about four times. */
INLINE bool plan_windows(const Task *t, const int32_t *index, const float *weight, int channels, Window *windows) {
    int taps = t->across.taps, last = t->in_row_bytes - 16, reach = 0;
    for (size_t first = 0; first < t->values; first += 4) {
        int pixel[4], channel[4], half = first / 4 % 2;
        for (int i = 0; i < 4; i++) {
            unsigned value = first + i < t->values ? first + i : t->values - 1;
            pixel[i] = value / channels * taps, channel[i] = value % channels;
        }
        for (int tap = 0; tap < taps; tap++) {
            Window *window = windows + first / 8 * taps + tap;
            int at[4], start = last;
            for (int i = 0; i < 4; i++) {
                at[i] = index[pixel[i] + tap] * channels + channel[i];
                start = at[i] < start ? at[i] : start;
            }
            for (int i = 0; i < 4; i++) {
                reach |= at[i] - start;
                window->pick[4 * half + i] = (at[i] - start) | ~0xFF;
                window->weight[4 * half + i] = weight[pixel[i] + tap];
            }
            window->start[half] = start;
        }
    }
    return last >= 0 && reach < 16;
}

AVX2 INLINE __m256i picked(const uint8_t *row, const Window *window) {
    __m256i bytes = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(row + window->start[0])));
    bytes = _mm256_inserti128_si256(bytes, _mm_loadu_si128((const __m128i *)(row + window->start[1])), 1);
    return _mm256_shuffle_epi8(bytes, _mm256_loadu_si256((const __m256i *)window->pick));
}

AVX2 INLINE void across_windows(const uint8_t *row, const Window *window, int taps, size_t values, float *out) {
    for (size_t i = 0; i < values; i += 8, window += taps) {
        __m256 first = _mm256_cvtepi32_ps(picked(row, window)), value = first;
        for (int tap = 1; tap < taps; tap++)
            value += (_mm256_cvtepi32_ps(picked(row, window + tap)) - first) * _mm256_loadu_ps(window[tap].weight);
        _mm256_storeu_ps(out + i, value);
    }
}

AVX2 static void across_avx2(const uint8_t *row, const Window *windows, int taps, size_t values, float *out) {
    if (taps == 1) across_windows(row, windows, 1, values, out);
    else if (taps == 2) across_windows(row, windows, 2, values, out);
    else across_windows(row, windows, taps, values, out);
}

AVX2 INLINE __m256 blended(const float *const *rows, const float *weight, int taps, size_t i) {
    __m256 first = _mm256_loadu_ps(rows[0] + i), value = first;
    for (int tap = 1; tap < taps; tap++) value += (_mm256_loadu_ps(rows[tap] + i) - first) * weight[tap];
    return value;
}

AVX2 INLINE void down_to_floats(const Task *t, const float *const *rows, const float *weight, int taps, float *out) {
    const __m256 low = _mm256_set1_ps(t->low), high = _mm256_set1_ps(t->high);
    const float *scale = t->scale, *shift = t->shift;
    size_t i = 0, values = t->values;
    bool bypass = t->bypass_cache && (uintptr_t)out % 32 == 0;
    for (; i + 8 <= values; i += 8) {
        __m256 value = _mm256_min_ps(high, _mm256_max_ps(low, blended(rows, weight, taps, i)));
        value = value * _mm256_loadu_ps(scale + i) + _mm256_loadu_ps(shift + i);
        if (bypass) _mm256_stream_ps(out + i, value);
        else _mm256_storeu_ps(out + i, value);
    }
    for (; i < values; i++) finish_value(t, rows, weight, taps, i, false, out);
}

AVX2 INLINE void down_to_bytes(const Task *t, const float *const *rows, const float *weight, int taps, uint8_t *out) {
    size_t i = 0, values = t->values;
    bool bypass = t->bypass_cache && ((uintptr_t)out | values) % 32 == 0;
    for (; i + 32 <= values; i += 32) {
        __m256i n[4];
        for (int k = 0; k < 4; k++) n[k] = _mm256_cvtps_epi32(blended(rows, weight, taps, i + 8 * k));
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(n[0], n[1]), _mm256_packs_epi32(n[2], n[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        if (bypass) _mm256_stream_si256((__m256i *)(out + i), bytes);
        else _mm256_storeu_si256((__m256i *)(out + i), bytes);
    }
    for (; i < values; i++) finish_value(t, rows, weight, taps, i, true, out);
}

AVX2 INLINE void down_to(const Task *t, const float *const *rows, const float *weight, int taps, void *out) {
    if (t->kind == BYTES_TO_BYTES) down_to_bytes(t, rows, weight, taps, out);
    else down_to_floats(t, rows, weight, taps, out);
}

/* Not for FLOATS_TO_BYTES, whose values may be beyond what converts to an integer. */
AVX2 static void down_avx2(const Task *t, const float *const *rows, const float *weight, void *out) {
    /* From copies, the compiler can see that stores do not change them. */
    if (t->down.taps == 1) down_to(t, (const float *[]){rows[0]}, weight, 1, out);
    else if (t->down.taps == 2) down_to(t, (const float *[]){rows[0], rows[1]}, (float[]){0, weight[1]}, 2, out);
    else down_to(t, rows, weight, t->down.taps, out);
}
