/* Crop, resize, flip and scale in one pass. prebatch/ops/compiled.py calls it; prebatch/ops/resample.py defines it.
 *
 * Each stored row that is needed is resampled across once, into a small ring of float rows. Each output row is then
 * blended from those, scaled and stored. So memory sees one read of the crop and one write of the result. */
#include "resample.h"
#if HAVE_AVX2
#include "resample_avx2.h"
#include "resample_bytes_avx2.h"
#else
typedef char Window;
#endif

enum { MAX_SIDE = 1 << 20, MAX_ROW_BYTES = 1 << 28, BYPASS_BYTES = 8 << 20, ROWS_AHEAD = 4 };

typedef struct {
    float *ring;
    int *held; /* The stored row in each place of the ring. */
    const float **rows;
    Window *windows;
    int32_t *spread;
    int64_t planned; /* The table that `windows` is for. */
    bool windows_fit, pairs_fit;
} Scratch;

INLINE size_t padded(size_t values) { return (values + 15) / 16 * 16; }

INLINE void across_pixels(const void *row, bool is_float, const int32_t *index, const float *weight, int size, int taps,
                          int channels, float *restrict out) {
#define AT(type, tap) ((const type *)row)[index[tap] * channels + c]
#define STORED(tap) (is_float ? AT(float, tap) : AT(uint8_t, tap))
    for (int x = 0; x < size; x++, index += taps, weight += taps)
        for (int c = 0; c < channels; c++) {
            float first = STORED(0), value = first;
            for (int tap = 1; tap < taps; tap++) value += (STORED(tap) - first) * weight[tap];
            *out++ = value;
        }
}

static void across(const Task *t, const Scratch *s, const uint8_t *row, int64_t table, float *out) {
    int size = t->across.size, taps = t->across.taps;
#if HAVE_AVX2
    if (s->pairs_fit) return across_pairs(row, s->windows, t->values, (__m256i *)out);
    if (s->windows_fit) return across_avx2(row, s->windows, taps, t->values, out);
#endif
    const int32_t *index = t->across.index + table * size * taps;
    const float *weight = t->across.weight + table * size * taps;
    if (t->kind >= FLOATS_TO_BYTES) across_pixels(row, true, index, weight, size, taps, t->channels, out);
    else if (t->channels == 3 && taps == 2) across_pixels(row, false, index, weight, size, 2, 3, out);
    else if (t->channels == 3 && taps == 1) across_pixels(row, false, index, weight, size, 1, 3, out);
    else across_pixels(row, false, index, weight, size, taps, t->channels, out);
}

INLINE void down_values(const Task *task, const float *const *rows, const float *weight, int taps, void *restrict out) {
    const Task t = *task;
    if (t.kind == BYTES_TO_BYTES || t.kind == FLOATS_TO_BYTES)
        for (size_t i = 0; i < t.values; i++) finish_value(&t, rows, weight, taps, i, true, out);
    else
        for (size_t i = 0; i < t.values; i++) finish_value(&t, rows, weight, taps, i, false, out);
}

static void down(const Task *t, const Scratch *s, const float *weight, void *out) {
    const float *const *rows = s->rows;
#if HAVE_AVX2
    if (s->pairs_fit) return down_pairs(t, (const __m256i *)rows[0], (const __m256i *)rows[1], weight[1], out);
    if (use_avx2 && t->kind != FLOATS_TO_BYTES) return down_avx2(t, rows, weight, out);
#endif
    if (t->down.taps == 1) down_values(t, (const float *[]){rows[0]}, weight, 1, out);
    else if (t->down.taps == 2) down_values(t, (const float *[]){rows[0], rows[1]}, (float[]){0, weight[1]}, 2, out);
    else down_values(t, rows, weight, t->down.taps, out);
}

static void plan(const Task *t, Scratch *s, int64_t table) {
#if HAVE_AVX2
    if (!s->windows || s->planned == table) return;
    size_t first = table * t->across.size * t->across.taps;
    const int32_t *index = t->across.index + first;
    const float *weight = t->across.weight + first;
    s->planned = table;
    if ((s->pairs_fit = s->spread && plan_pairs(t, index, weight, s->spread, s->windows))) return;
    if (t->values % 8) memset(s->windows + t->values / 8 * t->across.taps, 0, t->across.taps * sizeof(Window));
    s->windows_fit = t->channels == 3 ? plan_windows(t, index, weight, 3, s->windows)
                                      : plan_windows(t, index, weight, t->channels, s->windows);
#endif
}

static void blend_image(const Task *t, Scratch *s, const uint8_t *image, const int64_t *job, uint8_t *out) {
    int taps = t->down.taps, size = t->down.size;
    const int32_t *index = t->down.index + job[1] * size * taps;
    const float *weight = t->down.weight + job[1] * size * taps;
    const int32_t *columns = t->across.index + job[2] * t->across.size * t->across.taps;
    size_t one = columns[0], other = columns[(size_t)t->across.size * t->across.taps - 1];
    size_t pixel_bytes = t->in_row_bytes / t->across.stored;
    size_t left = (one < other ? one : other) * pixel_bytes, right = ((one < other ? other : one) + 1) * pixel_bytes;
    plan(t, s, job[2]);
    for (int place = 0; place < t->span; place++) s->held[place] = -1;
    for (int y = 0; y < size; y++, index += taps, weight += taps, out += t->out_row_bytes) {
        for (int tap = 0; tap < taps; tap++) {
            int row = index[tap], place = row % t->span;
            float *resampled = s->ring + place * padded(t->values);
            if (s->held[place] != row) {
                if (y + ROWS_AHEAD < size) { /* The CPU does not foresee the jumps between a crop's rows. */
                    const uint8_t *later = image + index[ROWS_AHEAD * taps + tap] * t->in_row_bytes;
                    for (size_t at = left; at < right; at += 64) __builtin_prefetch(later + at);
                }
                across(t, s, image + row * t->in_row_bytes, job[2], resampled);
            }
            s->held[place] = row, s->rows[tap] = resampled;
        }
        down(t, s, weight, out);
    }
}

INLINE void copy_pixels(const uint8_t *row, const int32_t *index, int size, size_t bytes, uint8_t *out) {
    for (int x = 0; x < size; x++) memcpy(out + x * bytes, row + index[x] * bytes, bytes);
}

static void copy_image(const Task *t, const uint8_t *image, const int64_t *job, uint8_t *out) {
    int size = t->across.size;
    const int32_t *rows = t->down.index + job[1] * t->down.size, *index = t->across.index + job[2] * size;
    bool is_run = true;
    for (int x = 0; x < size; x++) is_run &= index[x] == index[0] + x;
    for (int y = 0; y < t->down.size; y++, out += t->out_row_bytes) {
        const uint8_t *row = image + rows[y] * t->in_row_bytes;
        if (is_run) memcpy(out, row + index[0] * t->channels, t->out_row_bytes);
        else if (t->channels == 1) copy_pixels(row, index, size, 1, out);
        else if (t->channels == 2) copy_pixels(row, index, size, 2, out);
        else if (t->channels == 4) copy_pixels(row, index, size, 4, out);
        else copy_pixels(row, index, size, t->channels, out);
    }
}

static void *work(void *task) {
    Task *t = task;
    bool has_windows = use_avx2 && t->kind <= BYTES_TO_FLOATS;
    Scratch s = {
        .ring = aligned_alloc(64, t->span * padded(t->values) * sizeof(float)),
        .held = malloc(t->span * sizeof(int)),
        .rows = malloc(t->down.taps * sizeof(float *)),
        .windows = has_windows ? malloc((t->values / 8 + 4) * t->across.taps * sizeof(Window)) : NULL,
        .spread = t->in_integers ? malloc(3 * (t->values + 32) * sizeof(int32_t)) : NULL,
        .planned = -1,
    };
    for (int64_t number; s.ring && s.held && s.rows && (number = take(&t->queue)) >= 0;) {
        const int64_t *job = t->jobs + 3 * number;
        const uint8_t *image = t->images + job[0] * t->down.stored * t->in_row_bytes;
        uint8_t *out = t->out + number * t->down.size * t->out_row_bytes;
        if (t->kind == COPY) copy_image(t, image, job, out);
        else blend_image(t, &s, image, job, out);
    }
#if HAVE_AVX2
    _mm_sfence();
#endif
    free(s.ring), free(s.held), free(s.rows), free(s.windows), free(s.spread);
    return NULL;
}

/* Returns the number of tables, or -1 if they are not whole or point outside the image. */
static int64_t check_taps(Taps *taps, const Py_buffer *index, const Py_buffer *weight, Kind kind) {
    if (taps->stored < 1 || taps->size < 1 || taps->taps < 1 || taps->stored > MAX_SIDE) return -1;
    int64_t entries = (int64_t)taps->size * taps->taps, tables = index->len / 4 / entries;
    if (entries > MAX_ROW_BYTES || (kind == COPY && taps->taps != 1)) return -1;
    if (!holds(index, tables, 4 * entries, 4) || !holds(weight, kind == COPY ? 0 : tables, 4 * entries, 4)) return -1;
    taps->index = index->buf, taps->weight = weight->buf;
    int outside = 0;
    for (int64_t i = 0; i < tables * entries; i++) outside |= (uint32_t)taps->index[i] >= (uint32_t)taps->stored;
    return outside ? -1 : tables;
}

static int span_of(const Taps *taps, int64_t tables) {
    int most = 0;
    for (const int32_t *index = taps->index; index < taps->index + tables * taps->size * taps->taps;) {
        int low = *index, high = *index;
        for (int tap = 0; tap < taps->taps; tap++, index++)
            low = *index < low ? *index : low, high = *index > high ? *index : high;
        most = high - low > most ? high - low : most;
    }
    return most + 1;
}

enum { IMAGES, OUT, JOBS, DOWN_INDEX, DOWN_WEIGHT, ACROSS_INDEX, ACROSS_WEIGHT, SCALE, SHIFT, BUFFERS };

/* Completes the task, or says what is wrong with it. */
static const char *check(Task *t, const Py_buffer *b) {
    if ((unsigned)t->kind > COPY || t->channels < 1) return "the kind or the number of channels is not possible";
    int64_t downs = check_taps(&t->down, b + DOWN_INDEX, b + DOWN_WEIGHT, t->kind);
    int64_t acrosses = check_taps(&t->across, b + ACROSS_INDEX, b + ACROSS_WEIGHT, t->kind);
    if (downs < 0 || acrosses < 0) return "the taps do not have their size, or lie outside the image";
    int in = t->kind == FLOATS_TO_BYTES || t->kind == FLOATS_TO_FLOATS ? 4 : 1;
    int out = t->kind == BYTES_TO_FLOATS || t->kind == FLOATS_TO_FLOATS ? 4 : 1;
    t->values = (size_t)t->across.size * t->channels;
    t->in_row_bytes = (size_t)t->across.stored * t->channels * in, t->out_row_bytes = t->values * out;
    if (t->in_row_bytes > MAX_ROW_BYTES || t->out_row_bytes > MAX_ROW_BYTES) return "a row is too long";
    int64_t image_bytes = t->down.stored * t->in_row_bytes, images = b[IMAGES].len / image_bytes;
    int64_t count = t->queue.count = b[JOBS].len / 24, coefficients = out == 4 ? t->values : 0;
    if (!holds(b + IMAGES, images, image_bytes, in) || !holds(b + OUT, count, t->down.size * t->out_row_bytes, out) ||
        !holds(b + JOBS, count, 24, 8) || !holds(b + SCALE, coefficients, 4, 4) ||
        !holds(b + SHIFT, coefficients, 4, 4))
        return "an array does not have the size that the shapes give";
    t->images = b[IMAGES].buf, t->out = b[OUT].buf, t->jobs = b[JOBS].buf;
    t->scale = b[SCALE].buf, t->shift = b[SHIFT].buf;
    const uint64_t limits[3] = {images, downs, acrosses};
    for (int64_t i = 0; i < 3 * count; i++)
        if ((uint64_t)t->jobs[i] >= limits[i % 3]) return "a job names an image or a table that is not there";
    t->span = span_of(&t->down, downs);
#if HAVE_AVX2
    t->in_integers = use_avx2 && is_bilinear_in_bytes(t, downs, acrosses);
#endif
    t->bypass_cache = b[OUT].len >= BYPASS_BYTES; /* A batch this large has left the cache before it is used. */
    return NULL;
}

static PyObject *resample(PyObject *self, PyObject *arguments) {
    Py_buffer b[BUFFERS];
    Task t = {0};
    int kind, threads;
    if (!PyArg_ParseTuple(arguments, "y*w*y*ii(y*y*iii)(y*y*iii)(y*y*ff)i", b + IMAGES, b + OUT, b + JOBS, &kind,
                          &t.channels, b + DOWN_INDEX, b + DOWN_WEIGHT, &t.down.stored, &t.down.size, &t.down.taps,
                          b + ACROSS_INDEX, b + ACROSS_WEIGHT, &t.across.stored, &t.across.size, &t.across.taps,
                          b + SCALE, b + SHIFT, &t.low, &t.high, &threads))
        return NULL;
    t.kind = kind;
    const char *problem = check(&t, b);
    if (problem) refuse(problem);
    else run_in_threads(work, &t, &t.queue, threads);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef resample_methods[] = {
    {"resample", resample, METH_VARARGS,
     "resample(images, out, jobs, kind, channels, down, across, (scale, shift, low, high), threads)\n\n"
     "`down` and `across` are each (index, weight, stored pixels, output pixels, taps)."},
    {NULL},
};
