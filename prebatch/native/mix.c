/* One window of one dataset in a mix, as `_deal` of format/mix_order.py defines it. */
#include "native.h"

enum { FORKS, ENDS, SHIFTS, LANE_OF_COLUMN, SLOTS, ROWS, BUFFERS };

typedef struct {
    Py_buffer buffers[BUFFERS];
    unsigned long long key;
    long long number, start, run, lanes, left, right;
} Mixed;

typedef struct {
    uint64_t draw;
    int64_t row;
} Ranked;

/* Turns a branch's row numbers into its parent's. A float gives nearly the quotient, and the remainder corrects it. */
static bool climb(const int64_t *fork, int64_t *numbers, int64_t count) {
    const int64_t a = fork[0], b = fork[1], c = fork[2];
    if (a < 1 || b < a || b > (int64_t)1 << 40 || c < 0 || c >= b) return false;
    const double ratio = (double)b / a, offset = (b - c - 0.5) / a;
    if (numbers[count - 1] * ratio + offset > 0x1p62) return false; /* The numbers rise. */
    for (int64_t i = 0; i < count; i++) {
        int64_t quotient = (int64_t)(numbers[i] * ratio + offset);
        int64_t rest = (int64_t)((uint64_t)numbers[i] * b - (uint64_t)quotient * a) + (b - c - 1);
        numbers[i] = (uint64_t)rest < (uint64_t)a ? quotient : quotient + rest / a - (rest % a < 0);
    }
    return true;
}

/* Draws are even, so after a pass into about twice as many buckets, few are out of order. */
static void sort_by_draw(const Ranked *given, int64_t count, Ranked *sorted, uint32_t *tally) {
    const int shift = __builtin_clzll(count) - 1;
    const int64_t buckets = (int64_t)1 << (64 - shift);
    memset(tally, 0, (buckets + 1) * sizeof *tally);
    for (int64_t i = 0; i < count; i++) tally[(given[i].draw >> shift) + 1]++;
    for (int64_t i = 0; i < buckets; i++) tally[i + 1] += tally[i];
    for (int64_t i = 0; i < count; i++) sorted[tally[given[i].draw >> shift]++] = given[i];
    for (int64_t i = 1, j; i < count; i++) {
        const Ranked own = sorted[i];
        for (j = i; j && sorted[j - 1].draw > own.draw; j--) sorted[j] = sorted[j - 1];
        sorted[j] = own;
    }
}

/* Fills `sorted` from `first` to before `stop`, which count places from the window's start, run by run. */
static bool sort_lane(const Mixed *m, int64_t first, int64_t stop, Ranked *given, Ranked *sorted, uint32_t *tally) {
    const int64_t *ends = m->buffers[ENDS].buf, *shifts = m->buffers[SHIFTS].buf, batches = m->buffers[ENDS].len / 8;
    int64_t at = 0;
    for (int64_t above = batches; at < above;) {
        const int64_t middle = (at + above) / 2;
        if (ends[middle] <= m->start + first) at = middle + 1;
        else above = middle;
    }
    for (int64_t count = 0; first < stop; at++) {
        if (at == batches) return false;
        for (int64_t place = m->start + first + count; place < ends[at] && first + count < stop; place++) {
            uint64_t x = (uint64_t)(place + 1) * 0x9E3779B97F4A7C15ULL + m->key;
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
            x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
            given[count++] = (Ranked){x ^ x >> 31, (int64_t)((uint64_t)shifts[at] + place)};
        }
        if (count && ((at + 1) % m->run == 0 || first + count == stop)) {
            sort_by_draw(given, count, sorted + first, tally);
            first += count, count = 0;
        }
    }
    return true;
}

/* Returns how many rows this host gets, or -1. `next` has zeros, and then `given` has room for all other work. */
static int64_t deal_mixed(const Mixed *m, int64_t size, int64_t *next, Ranked *given) {
    const int64_t *forks = m->buffers[FORKS].buf, *lane_of = m->buffers[LANE_OF_COLUMN].buf;
    const int64_t batch = m->buffers[LANE_OF_COLUMN].len / 8;
    int64_t *slots = m->buffers[SLOTS].buf, *rows = m->buffers[ROWS].buf, count = 0;
    Ranked *sorted = given + size;
    uint32_t *lanes = (uint32_t *)(sorted + size), *tally = lanes + size;

    for (int64_t i = 0; i < size; i++) slots[i] = m->number + i;
    for (int64_t fork = m->buffers[FORKS].len / 24; fork--;)
        if (!climb(forks + 3 * fork, slots, size)) return -1;
    for (int64_t i = 0, step = 0; i < size; i++) {
        int64_t column = slots[i] - step * batch;
        if ((uint64_t)column >= (uint64_t)batch) step = slots[i] / batch, column = slots[i] % batch;
        if (column < 0 || (uint64_t)lane_of[column] > (uint64_t)m->lanes + 1) return -1;
        lanes[i] = (uint32_t)lane_of[column];
        next[lanes[i] + 1]++;
        slots[i] = m->left <= column && column < m->right ? step * (m->right - m->left) + column - m->left : -1;
    }
    for (int64_t lane = 1; lane <= m->lanes + 1; lane++) next[lane] += next[lane - 1];
    for (int64_t lane = 1; lane <= m->lanes; lane++)
        if (!sort_lane(m, next[lane], next[lane + 1], given, sorted, tally)) return -1;
    for (int64_t i = 0; i < size; i++) {
        const int64_t place = next[lanes[i]]++;
        if (slots[i] < 0) continue;
        if (lanes[i] < 1 || lanes[i] > m->lanes) return -1;
        slots[count] = slots[i];
        rows[count++] = sorted[place].row;
    }
    return count;
}

static PyObject *mix_deal(PyObject *self, PyObject *arguments) {
    Mixed m;
    Py_buffer *b = m.buffers;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*KLLLLLLw*w*", b + FORKS, b + ENDS, b + SHIFTS, b + LANE_OF_COLUMN, &m.key,
                          &m.number, &m.start, &m.run, &m.lanes, &m.left, &m.right, b + SLOTS, b + ROWS))
        return NULL;
    const int64_t size = b[SLOTS].len / 8, batch = b[LANE_OF_COLUMN].len / 8, limit = (int64_t)1 << 62;
    bool is_valid = b[FORKS].len % 24 == 0 && b[ENDS].len == b[SHIFTS].len && b[SLOTS].len == b[ROWS].len &&
                    0 < size && size < INT32_MAX && fits(m.number, size, 1, limit) && fits(m.start, size, 1, limit) &&
                    m.run > 0 && 0 < m.lanes && m.lanes <= batch && batch < INT32_MAX && 0 <= m.left &&
                    m.left <= m.right && m.right <= batch;
    for (int i = 0; i < BUFFERS; i++) is_valid = is_valid && holds(b + i, b[i].len / 8, 8, 8);
    int64_t count = -1;
    if (is_valid) {
        int64_t *next = malloc((m.lanes + 3) * sizeof *next + 2 * size * sizeof(Ranked) + (5 * size + 1) * 4);
        Py_BEGIN_ALLOW_THREADS
        if (next) memset(next, 0, (m.lanes + 3) * sizeof *next);
        count = next ? deal_mixed(&m, size, next, (Ranked *)(next + m.lanes + 3)) : -2;
        free(next);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    if (count == -2) return PyErr_NoMemory();
    return count < 0 ? refuse("the window is out of bounds") : PyLong_FromLongLong(count);
}

PyMethodDef mix_methods[] = {
    {"mix_deal", mix_deal, METH_VARARGS,
     "(forks, ends, shifts, lane_of_column, key, number, start, run, lanes, left, right, slots, rows) -> how many"},
    {NULL},
};
