/* The arithmetic of a loop's rows: the training order of format/order.py, and where each row is stored. */
#include "native.h"

static const int64_t LIMIT = (int64_t)1 << 56; /* Of any count here, so that no sum overflows. */

typedef struct {
    uint64_t draw;
    int64_t row;
} Drawn;

INLINE uint64_t draw(uint64_t key, uint64_t counter) {
    uint64_t x = (counter + 1) * 0x9E3779B97F4A7C15ULL + key;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

/* How many of `count` rising values are at most `value`. */
INLINE int64_t rank(const int64_t *values, int64_t count, int64_t value) {
    if (!count) return 0;
    const int64_t *low = values;
    for (; count > 1; count -= count / 2) low += low[count / 2] <= value ? count / 2 : 0;
    return low - values + (*low <= value);
}

/* How many of the first `slots` slots of batches lie in the columns from `left` to before `right`. */
INLINE int64_t slots_in(int64_t slots, int64_t batch, int64_t left, int64_t right) {
    int64_t column = slots % batch;
    return slots / batch * (right - left) + (column < left ? 0 : (column < right ? column : right) - left);
}

typedef struct {
    Py_buffer ends, shifts, edges, out;
    unsigned long long key;
    long long batch, first, last, start, size, phase, skip;
} Window;

/* Puts the rows of `count` places in the order of their draws. Draws are even, so a bucket holds about one. */
static bool sort_run(const Window *window, int64_t place, int64_t count, Drawn *sorted, uint32_t *counts) {
    const int64_t *ends = window->ends.buf, *shifts = window->shifts.buf, batches = window->ends.len / 8;
    int bits = 65 - __builtin_clzll(count);
    memset(counts, 0, sizeof *counts * (((size_t)1 << bits) + 1));
    for (int64_t i = 0; i < count; i++) counts[(draw(window->key, place + i) >> (64 - bits)) + 1]++;
    for (int64_t i = 0; i < (int64_t)1 << bits; i++) counts[i + 1] += counts[i];
    for (int64_t i = 0, at = rank(ends, batches, place); i < count; i++) {
        while (at < batches && ends[at] <= place + i) at++;
        if (at == batches) return false;
        uint64_t drawn = draw(window->key, place + i);
        sorted[counts[drawn >> (64 - bits)]++] = (Drawn){drawn, (int64_t)((uint64_t)shifts[at] + place + i)};
    }
    for (int64_t i = 1; i < count; i++) {
        Drawn own = sorted[i];
        int64_t j = i;
        for (; j && sorted[j - 1].draw > own.draw; j--) sorted[j] = sorted[j - 1];
        sorted[j] = own;
    }
    return true;
}

/* Returns how many rows the host gets; -1 for places past the end, or too little room; -2 for too little memory. */
static int64_t deal_window(const Window *w) {
    const int64_t *edges = w->edges.buf, end = w->phase + w->size, from = w->phase + (w->skip > 0 ? w->skip : 0);
    int64_t before = slots_in(from, w->batch, w->first, w->last), *out = w->out.buf;
    int64_t total = from < end ? slots_in(end, w->batch, w->first, w->last) - before : 0;
    if (total > w->out.len / 8) return -1;
    for (int64_t lane = 0; lane + 1 < w->edges.len / 8 && total > 0; lane++) {
        int64_t left = edges[lane], right = edges[lane + 1];
        if (left < 0 || right < left || right > w->batch) return -1;
        int64_t count = slots_in(end, w->batch, left, right) - slots_in(w->phase, w->batch, left, right), taken = 0;
        int64_t place = w->start + slots_in(end, w->batch, 0, left) - slots_in(w->phase, w->batch, 0, left);
        if (!count) continue;
        if (count > UINT32_MAX) return -2;
        Drawn *sorted = malloc(count * sizeof *sorted + (4 * count + 1) * sizeof(uint32_t));
        if (!sorted) return -2;
        if (!sort_run(w, place, count, sorted, (uint32_t *)(sorted + count))) total = -1;
        for (int64_t step = 0; total > 0 && step * w->batch < end; step++) {
            int64_t base = step * w->batch, target = step * (w->last - w->first) - w->first - before;
            for (int64_t column = left; column < right && base + column < end; column++) {
                if (base + column < w->phase) continue;
                if (base + column >= from && column >= w->first && column < w->last)
                    out[target + column] = sorted[taken].row;
                taken++;
            }
        }
        free(sorted);
    }
    return total;
}

static PyObject *deal(PyObject *self, PyObject *arguments) {
    Window w;
    if (!PyArg_ParseTuple(arguments, "y*y*y*KLLLLLLLw*", &w.ends, &w.shifts, &w.edges, &w.key, &w.batch, &w.first,
                          &w.last, &w.start, &w.size, &w.phase, &w.skip, &w.out))
        return NULL;
    int64_t count = -1, batches = w.ends.len / 8;
    if (holds(&w.ends, batches, 8, 8) && holds(&w.shifts, batches, 8, 8) && holds(&w.edges, w.edges.len / 8, 8, 8) &&
        holds(&w.out, w.out.len / 8, 8, 8) && fits(w.phase, 1, 1, w.batch) && w.batch < LIMIT && w.skip < LIMIT &&
        0 <= w.first && w.first <= w.last && w.last <= w.batch && fits(w.start, w.size, 1, LIMIT)) {
        Py_BEGIN_ALLOW_THREADS
        count = deal_window(&w);
        Py_END_ALLOW_THREADS
    }
    Py_buffer *buffers[] = {&w.ends, &w.shifts, &w.edges, &w.out};
    for (int i = 0; i < 4; i++) PyBuffer_Release(buffers[i]);
    if (count == -2) return PyErr_NoMemory();
    return count < 0 ? refuse("the window is out of bounds") : PyLong_FromLongLong(count);
}

/* Returns how many stored batches hold the rows, or -1 for a row before the first. `table` has `1 << bits` zeros. */
static int64_t locate_rows(const Py_buffer *arrays, int32_t *table, int bits) {
    const int64_t *first_row = arrays[0].buf, *rows = arrays[1].buf, batches = arrays[0].len / 8;
    int64_t *found = arrays[2].buf, count = 0, total = arrays[1].len / 8;
    int32_t *source = arrays[3].buf, *within = arrays[4].buf;
    if (!batches) return total ? -1 : 0;
    /* Searches go eight abreast, since each step of one waits for the step before. */
    for (int64_t i = 0; i < total; i += 8) {
        int64_t own[8], low[8] = {0}, width = total - i < 8 ? total - i : 8;
        for (int j = 0; j < 8; j++) own[j] = rows[i + (j < width ? j : 0)];
        for (int64_t left = batches; left > 1; left -= left / 2)
            for (int j = 0; j < 8; j++) low[j] += -(int64_t)(first_row[low[j] + left / 2] <= own[j]) & left / 2;
        for (int j = 0; j < width; j++) {
            if (own[j] < first_row[low[j]]) return -1;
            uint64_t slot = low[j] * 0x9E3779B97F4A7C15ULL >> (64 - bits);
            while (table[slot] && found[table[slot] - 1] != low[j]) slot = (slot + 1) & (((uint64_t)1 << bits) - 1);
            if (!table[slot]) found[count] = low[j], table[slot] = (int32_t)++count;
            source[i + j] = table[slot] - 1;
            within[i + j] = (int32_t)((uint64_t)own[j] - first_row[low[j]]);
        }
    }
    return count;
}

static PyObject *locate(PyObject *self, PyObject *arguments) {
    Py_buffer a[5];
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*w*", a, a + 1, a + 2, a + 3, a + 4)) return NULL;
    int64_t batches = a[0].len / 8, rows = a[1].len / 8, most = batches < rows ? batches : rows, count = -1;
    if (holds(a, batches, 8, 8) && holds(a + 1, rows, 8, 8) && holds(a + 2, most, 8, 8) && holds(a + 3, rows, 4, 4) &&
        holds(a + 4, rows, 4, 4) && most < INT32_MAX) {
        int bits = 66 - __builtin_clzll(most | 1);
        int32_t *table = calloc((size_t)1 << bits, sizeof *table);
        count = table ? locate_rows(a, table, bits) : -2;
        free(table);
    }
    for (int i = 0; i < 5; i++) PyBuffer_Release(a + i);
    return count == -2 ? PyErr_NoMemory() : count < 0 ? refuse("a row is out of bounds") : PyLong_FromLongLong(count);
}

static PyObject *set_bits(PyObject *self, PyObject *arguments) {
    Py_buffer a[4];
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", a, a + 1, a + 2, a + 3)) return NULL;
    const uint8_t *bits = a[0].buf;
    const int64_t *first = a[1].buf, *sizes = a[2].buf, ranges = a[1].len / 8, room = a[3].len / 4;
    int32_t *out = a[3].buf;
    int64_t count = 0;
    bool is_valid = holds(a + 1, ranges, 8, 8) && holds(a + 2, ranges, 8, 8) && holds(a + 3, room, 4, 4);
    for (int64_t i = 0; is_valid && i < ranges; i++) {
        is_valid = fits(first[i], sizes[i], 1, 8 * a[0].len) && sizes[i] <= room - count;
        for (int64_t j = 0, bit = first[i], size = is_valid ? sizes[i] : 0; j < size; j++, bit++) {
            out[count] = (int32_t)j;
            count += bits[bit >> 3] >> (bit & 7) & 1;
        }
    }
    for (int i = 0; i < 4; i++) PyBuffer_Release(a + i);
    return is_valid ? PyLong_FromLongLong(count) : refuse("a bit is out of bounds");
}

PyMethodDef order_methods[] = {
    {"deal", deal, METH_VARARGS, "(ends, shifts, edges, key, batch, first, last, start, size, phase, skip, out)"},
    {"locate", locate, METH_VARARGS, "(first_row, rows, stored_batches, source, within) -> stored batches"},
    {"set_bits", set_bits, METH_VARARGS, "(bits, first, sizes, out) -> how many"},
    {NULL},
};
