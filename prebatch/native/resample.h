/* What resample.c and its vector loops share. */
#include "parallel.h"

/* Which stored pixels make each output pixel along an axis: [tables, size, taps]. */
typedef struct {
    const int32_t *index;
    const float *weight;
    int stored, size, taps;
} Taps;

typedef enum { BYTES_TO_BYTES, BYTES_TO_FLOATS, FLOATS_TO_BYTES, FLOATS_TO_FLOATS, COPY } Kind;

typedef struct {
    Kind kind;
    const uint8_t *images;
    uint8_t *out;
    const int64_t *jobs; /* For each result: the numbers of its image, and of its tables down and across. */
    Queue queue;
    Taps down, across;
    int channels;               /* For COPY, the bytes of a pixel. */
    int span;                   /* No output row draws on stored rows that are this far apart. */
    const float *scale, *shift; /* For each value of an output row. */
    float low, high;            /* Values are kept between these before they are scaled. */
    size_t values;              /* In an output row. */
    size_t in_row_bytes, out_row_bytes;
    bool bypass_cache, in_integers;
} Task;

/* Sums differences from the first tap, as prebatch/ops/resample.py does, and stores value i of an output row. */
INLINE void finish_value(const Task *t, const float *const *rows, const float *weight, int taps, size_t i,
                         bool to_bytes, void *out) {
    float first = rows[0][i], value = first;
    for (int tap = 1; tap < taps; tap++) value += (rows[tap][i] - first) * weight[tap];
    if (to_bytes) {
        value = value > 0 ? value : 0;
        value = value < 255 ? value : 255;
        ((uint8_t *)out)[i] = (int32_t)((value + 0x1p23f) - 0x1p23f); /* Rounds halves to even. */
    } else {
        value = value < t->low ? t->low : value;
        value = value > t->high ? t->high : value;
        ((float *)out)[i] = value * t->scale[i] + t->shift[i];
    }
}
