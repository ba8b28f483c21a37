/* Copies scattered rows, and checks the pages that they lie in. gather.py defines what each function does. */
#include "checksum.h"

enum {
    PAGE = 16 << 10, /* As in gather.py. */
    LINE = 64,
    STREAMED_ROW = 1024, /* Rows of this size go past the cache, which spares reading the target first. */
    BYTES_AHEAD = 4096,
    ROWS_AHEAD = 16,
};

/* A buffer and, where its file's pages are still to be checked, the file, their checksums and which have passed. */
typedef struct {
    Py_buffer data, file, sums, passed;
} Source;

typedef struct {
    Source *sources;
    Py_ssize_t source_count;
    Py_buffer source, begin, size; /* For each row; `size` may have one for all. */
    int64_t count, size_step;
} Spans;

#define SOURCE(spans, i) ((spans)->sources + ((const int32_t *)(spans)->source.buf)[i])
#define BEGIN(spans, i) (((const int64_t *)(spans)->begin.buf)[i])
#define SIZE(spans, i) (((const int64_t *)(spans)->size.buf)[(i) * (spans)->size_step])
#define START(spans, i) ((const uint8_t *)SOURCE(spans, i)->data.buf + BEGIN(spans, i))

static void release(Spans *spans) {
    for (Py_ssize_t i = 0; spans->sources && i < spans->source_count; i++) {
        Source *each = spans->sources + i;
        Py_buffer *buffers[] = {&each->data, &each->file, &each->sums, &each->passed};
        for (int j = 0; j < 4 && buffers[j]->obj; j++) PyBuffer_Release(buffers[j]);
    }
    free(spans->sources);
    PyBuffer_Release(&spans->source);
    PyBuffer_Release(&spans->begin);
    PyBuffer_Release(&spans->size);
}

static bool hold_pages(Source *source, PyObject *pages) {
    if (!PyTuple_Check(pages)) return refuse("pages must be a tuple");
    if (!PyArg_ParseTuple(pages, "y*y*w*", &source->file, &source->sums, &source->passed)) return false;
    int64_t count = (source->file.len + PAGE - 1) / PAGE;
    int64_t offset = (int64_t)((uintptr_t)source->data.buf - (uintptr_t)source->file.buf);
    if (source->file.len < PAGE || !holds(&source->sums, count, 8, 1) || source->passed.len != count ||
        !fits(offset, source->data.len, 1, source->file.len))
        return refuse("the pages are not those of the buffer's file");
    return true;
}

/* Takes the buffers, and checks that every row lies in its own. */
static bool hold(Spans *spans, PyObject *buffers, PyObject *pages) {
    int64_t count = spans->count = spans->source.len / 4;
    spans->size_step = spans->size.len != 8;
    spans->source_count = PyList_Size(buffers);
    if (!holds(&spans->source, count, 4, 4) || !holds(&spans->begin, count, 8, 8) ||
        !holds(&spans->size, spans->size_step ? count : 1, 8, 8))
        return refuse("the arrays differ in length");
    if (!(spans->sources = calloc(spans->source_count + 1, sizeof(Source)))) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < spans->source_count; i++) {
        PyObject *buffer = PyList_GetItem(buffers, i), *own = pages == Py_None ? pages : PyList_GetItem(pages, i);
        if (!buffer || !own || PyObject_GetBuffer(buffer, &spans->sources[i].data, PyBUF_SIMPLE) < 0) return false;
        if (own != Py_None && !hold_pages(spans->sources + i, own)) return false;
    }
    for (int64_t i = 0; i < count; i++) {
        int32_t source = ((const int32_t *)spans->source.buf)[i];
        if (source < 0 || source >= spans->source_count ||
            !fits(BEGIN(spans, i), SIZE(spans, i), 1, spans->sources[source].data.len))
            return refuse("a row is out of bounds");
    }
    return true;
}

#if HAVE_AVX2
/* Fetches `next` as it nears the end, so that memory is kept busy from one row to the next. */
AVX2 static void stream(uint8_t *to, const uint8_t *from, int64_t size, const uint8_t *next) {
    int64_t at = -(uintptr_t)to % LINE, ahead = size < BYTES_AHEAD ? size : BYTES_AHEAD;
    memcpy(to, from, at);
    if (size >= 2 * PAGE) { /* Four parts at once keep more of memory's banks busy. */
        int64_t part = (size - at) / (8 * LINE) * (2 * LINE);
        for (int64_t end = at + part; at < end; at += 2 * LINE)
            for (int i = 0; i < 8; i++) {
                int64_t own = at + i / 2 * part + i % 2 * LINE;
                __builtin_prefetch(from + own + BYTES_AHEAD / 4, 0, 2);
                stream_line(to + own, from + own);
            }
        at += 3 * part;
    }
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch(at + ahead < size ? from + at + ahead : next + (at + ahead - size), 0, 2);
        stream_line(to + at, from + at);
    }
    memcpy(to + at, from + at, size - at);
}
#endif

INLINE void copy(uint8_t *to, const uint8_t *from, int64_t size, const uint8_t *next) {
#if HAVE_AVX2
    if (size >= STREAMED_ROW && use_avx2) return stream(to, from, size, next);
#endif
    if (size) memcpy(to, from, size);
}

/* Checks each page that the row touches, and copies the row in the same pass over memory. */
static bool copy_checking(uint8_t *to, const uint8_t *from, int64_t size, const Source *source, const uint8_t *next) {
    const uint8_t *file = source->file.buf;
    uint8_t *passed = source->passed.buf;
    int64_t first = from - file, done = 0;
    for (int64_t page = first / PAGE; size && page * PAGE < first + size; page++) {
        if (__atomic_load_n(passed + page, __ATOMIC_RELAXED)) continue;
        int64_t start = ((page + 1) * PAGE < source->file.len ? (page + 1) * PAGE : source->file.len) - PAGE;
        Errand errand = {0};
        if (to && use_avx2 && size >= PAGE) {
            int64_t begin = start > first ? start - first : 0, end = start + PAGE - first;
            begin = begin > done + LINE ? begin : done;
            begin += -(uintptr_t)(to + begin) % LINE;
            int64_t part = ((end < size ? end : size) - begin) / LINE * LINE;
            if (part > 0) {
                copy(to + done, from + done, begin - done, from + begin);
                errand = (Errand){to + begin, from + begin, part < PAGE ? part : PAGE};
                done = begin + errand.size;
            }
        }
        uint64_t expected = word_at((const uint8_t *)source->sums.buf + 8 * page);
        if (checksum(file + start, PAGE, errand) != expected) return false;
        __atomic_store_n(passed + page, 1, __ATOMIC_RELAXED);
    }
    if (to) copy(to + done, from + done, size - done, next);
    return true;
}

/* Small rows of one size, end to end and already checked: the loop that a table or a text spends its time in. */
INLINE void copy_small(const Spans *given, uint8_t *out, int64_t size) {
    const Spans copied = *given, *spans = &copied; /* Stores to `out` cannot change a copy. */
    int64_t ahead = size < 256 ? 2 * ROWS_AHEAD : ROWS_AHEAD / 2;
    bool is_whole_lines = HAVE_AVX2 && size >= 4 * LINE && ((uintptr_t)out | size) % LINE == 0;
    for (int64_t i = 0; i < spans->count; i++, out += size) {
        const uint8_t *from = START(spans, i), *later = START(spans, i + ahead < spans->count ? i + ahead : i);
        for (int64_t at = 0; at < size; at += LINE) __builtin_prefetch(later + at);
        if (size > 8) __builtin_prefetch(later + size - 1);
        if (is_whole_lines) {
#if HAVE_AVX2
            for (int64_t at = 0; at < size; at += 16)
                _mm_stream_si128((__m128i *)(out + at), _mm_loadu_si128((const __m128i *)(from + at)));
#endif
        } else if (size >= 16 && size <= 32) {
            memcpy(out, from, 16);
            memcpy(out + size - 16, from + size - 16, 16);
        } else {
            memcpy(out, from, size);
        }
    }
}

/* Returns the first row that lies in a damaged page, or -1. */
static int64_t copy_all(const Spans *spans, uint8_t *out, const int64_t *places, bool has_pages) {
    int64_t damaged = -1, count = spans->count, width = out && count && !places && !has_pages ? SIZE(spans, 0) : 0;
    bool is_small = width && width < STREAMED_ROW;
    if (width == 4) copy_small(spans, out, 4);
    else if (width == 8) copy_small(spans, out, 8);
    else if (is_small) copy_small(spans, out, width);
    for (int64_t i = 0; !is_small && i < count && damaged < 0; i++) {
        int64_t size = SIZE(spans, i), later = i + (size < 256 ? 2 * ROWS_AHEAD : ROWS_AHEAD / 2);
        if (later < count && SIZE(spans, later) < STREAMED_ROW) {
            const uint8_t *row = START(spans, later), *end = row + SIZE(spans, later);
            for (row -= (uintptr_t)row % LINE; row < end; row += LINE) __builtin_prefetch(row, 0, 2);
        }
        const uint8_t *from = START(spans, i), *next = i + 1 < count ? START(spans, i + 1) : from;
        uint8_t *to = out ? out + (places ? places[i] : i * size) : NULL;
        if (SOURCE(spans, i)->file.obj) damaged = copy_checking(to, from, size, SOURCE(spans, i), next) ? -1 : i;
        else if (to) copy(to, from, size, next);
    }
#if HAVE_AVX2
    _mm_sfence();
#endif
    return damaged;
}

static bool has_room(const Spans *spans, const Py_buffer *out, const Py_buffer *places) {
    if (!places->buf) return !spans->size_step && fits(0, spans->count, SIZE(spans, 0), out->len);
    if (!holds(places, spans->count, 8, 8)) return false;
    for (int64_t i = 0; i < spans->count; i++)
        if (!fits(((const int64_t *)places->buf)[i], SIZE(spans, i), 1, out->len)) return false;
    return true;
}

static PyObject *copy_spans(PyObject *self, PyObject *arguments) {
    Spans spans = {0};
    PyObject *buffers, *pages, *result = NULL;
    Py_buffer out = {0}, places = {0};
    if (!PyArg_ParseTuple(arguments, "O!y*y*y*O|w*y*", &PyList_Type, &buffers, &spans.source, &spans.begin,
                          &spans.size, &pages, &out, &places))
        return NULL;
    if (hold(&spans, buffers, pages)) {
        if (out.obj && spans.count && !has_room(&spans, &out, &places)) {
            refuse("a row is out of bounds");
        } else {
            int64_t damaged;
            Py_BEGIN_ALLOW_THREADS
            damaged = copy_all(&spans, out.buf, places.buf, pages != Py_None);
            Py_END_ALLOW_THREADS
            result = PyLong_FromLongLong(damaged);
        }
    }
    release(&spans);
    PyBuffer_Release(&out);
    PyBuffer_Release(&places);
    return result;
}

static PyObject *span_objects(PyObject *self, PyObject *arguments) {
    Spans spans = {0};
    PyObject *buffers;
    int is_text;
    if (!PyArg_ParseTuple(arguments, "O!y*y*y*p", &PyList_Type, &buffers, &spans.source, &spans.begin, &spans.size,
                          &is_text))
        return NULL;
    PyObject *result = hold(&spans, buffers, Py_None) ? PyList_New(spans.count) : NULL;
    for (int64_t i = 0; result && i < spans.count; i++) {
        for (int64_t at = 0; i + 4 < spans.count && at < SIZE(&spans, i + 4) && at < STREAMED_ROW; at += LINE)
            __builtin_prefetch(START(&spans, i + 4) + at);
        const char *from = (const char *)START(&spans, i);
        PyObject *value = is_text ? PyUnicode_DecodeUTF8(from, SIZE(&spans, i), NULL)
                                  : PyBytes_FromStringAndSize(from, SIZE(&spans, i));
        if (!value || PyList_SetItem(result, i, value) < 0) Py_CLEAR(result);
    }
    release(&spans);
    return result;
}

static PyObject *long_checksum(PyObject *self, PyObject *arguments) {
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "y*", &data)) return NULL;
    uint64_t sum = 0;
    bool is_long = data.len >= SHORTEST_INPUT;
    /* Handing the GIL to one of many downloading threads costs more than a short checksum. */
    PyThreadState *state = data.len > 32 * PAGE ? PyEval_SaveThread() : NULL;
    if (is_long) sum = checksum(data.buf, data.len, (Errand){0});
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&data);
    return is_long ? PyLong_FromUnsignedLongLong(sum) : refuse("the input is too short");
}

PyMethodDef gather_methods[] = {
    {"copy_spans", copy_spans, METH_VARARGS, "(buffers, source, begin, size, pages[, out[, places]]) -> damaged row"},
    {"span_objects", span_objects, METH_VARARGS, "(buffers, source, begin, size, is_text) -> list"},
    {"long_checksum", long_checksum, METH_VARARGS, "(data) -> XXH3"},
    {NULL},
};
