/* Word windows, byte ids and distorted projection codes: `TextFeatures.columns`, one text at a time. */
#include "text.h"

enum { PADDING = 64, BYTE_OFFSET = 3, DRAWS_PER_TOKEN = 5, CODE_POINT = 0x1FFFFF, KEPT = 1 << 21 };

typedef struct {
    Py_ssize_t words, width; /* In a window, and in a row of byte ids. */
    int random_window, bos, eos, split_on_space, has_vocabulary, has_separators;
    double distortion;
    bool separates[256];
    const uint32_t *characters; /* For each code point: its lower case, and KEPT if the vocabulary has it. */
    size_t known;
} Settings;

/* Token or word i is the bytes from edges[2i] to edges[2i + 1]. There are PADDING bytes to spare after the last. */
typedef struct {
    uint8_t *bytes;
    size_t *edges, count;
} Tokens;

typedef struct {
    uint8_t *text, *other; /* Each step that rewrites tokens goes from one to the other. */
    size_t *edges, *other_edges, *chosen, *units_before;
    uint16_t *units;
} Scratch;

INLINE uint32_t entry(const Settings *s, uint32_t code) { return code < s->known ? s->characters[code] : code; }

INLINE uint8_t ascii_lower(uint8_t byte) { return byte + ((uint8_t)(byte - 'A') < 26) * 32; }

/* `*has_capitals` says whether a character beyond ASCII has a lower case. */
static Tokens split(const Settings *s, uint8_t *bytes, size_t length, size_t *edges, bool *has_capitals) {
    size_t *edge = edges;
    uint64_t before = 1, wide, changed = 0;
    memset(bytes + length, ' ', PADDING);
    for (size_t first = 0; first <= length; first += 64) {
        uint64_t spaces = classify(bytes + first, &wide), changes = spaces ^ (spaces << 1 | before);
        for (; changes; changes &= changes - 1) *edge++ = first + __builtin_ctzll(changes);
        for (; wide; wide &= wide - 1) {
            const uint8_t *at = bytes + first + __builtin_ctzll(wide);
            uint32_t code = read_utf8(&at);
            changed |= (entry(s, code) & CODE_POINT) ^ code;
        }
        before = spaces >> 63;
    }
    *has_capitals = changed;
    return (Tokens){bytes, edges, (edge - edges) / 2};
}

static int32_t byte_ids(Tokens words, size_t width, uint8_t *restrict joined, int32_t *restrict ids) {
    size_t length = 0;
    for (size_t i = 0; i < words.count && length <= width; i++) {
        size_t start = words.edges[2 * i], size = words.edges[2 * i + 1] - start;
        if (size <= 16) memcpy(joined + length, words.bytes + start, 16); /* A fixed size is one instruction. */
        else memcpy(joined + length, words.bytes + start, size);
        joined[length + size] = ' ', length += size + 1;
    }
    length = length > width ? width : length - (length > 0);
    for (size_t i = 0; i < length; i++) ids[i] = joined[i] + BYTE_OFFSET;
    memset(ids + length, 0, 4 * (width - length));
    return length;
}

/* Puts spaces around separators, and goes to lower case. */
static Tokens lowered(const Settings *s, Tokens words, bool has_capitals, const Scratch *t) {
    if (!words.count) return words;
    size_t first = words.edges[0], last = words.edges[2 * words.count - 1];
    if (!has_capitals && !s->has_separators) {
        for (size_t i = first; i < last; i++) words.bytes[i] = ascii_lower(words.bytes[i]);
        return words;
    }
    uint8_t *out = t->other;
    for (const uint8_t *at = words.bytes + first; at < words.bytes + last;) {
        if (*at >= 0x80) {
            out = write_utf8(out, entry(s, read_utf8(&at)) & CODE_POINT);
            continue;
        }
        if (s->separates[*at]) *out++ = ' ';
        *out++ = ascii_lower(*at);
        if (s->separates[*at] && *at != '\'') *out++ = ' ';
        at++;
    }
    return split(s, t->other, out - t->other, t->edges, &has_capitals);
}

/* The first `limit` words or characters, without the characters that the vocabulary lacks. */
static Tokens tokens_of(const Settings *s, Tokens words, size_t limit, const Scratch *t) {
    if (s->split_on_space && !s->has_vocabulary)
        return (Tokens){words.bytes, words.edges, words.count < limit ? words.count : limit};
    uint8_t *bytes = words.bytes == t->text ? t->other : t->text, *out = bytes;
    size_t count = 0, *edges = t->other_edges;
    for (size_t i = 0; i < words.count && count < limit; i++) {
        uint8_t *end = words.bytes + words.edges[2 * i + 1];
        if (!s->split_on_space && i + 1 < words.count) *end++ = ' '; /* Between words, a space is a token too. */
        for (const uint8_t *at = words.bytes + words.edges[2 * i]; at < end && count < limit; count++) {
            edges[2 * count] = out - bytes;
            do {
                uint32_t code = read_utf8(&at);
                if (!s->has_vocabulary || entry(s, code) & KEPT) out = write_utf8(out, code);
            } while (s->split_on_space && at < end);
            edges[2 * count + 1] = out - bytes;
        }
    }
    return (Tokens){bytes, edges, count};
}

/* One of the text's UTF-16 units, for a draw from [0, 1). */
static uint16_t any_unit(Tokens tokens, double draw, const Scratch *t) {
    size_t count = 0, i = 0;
    for (size_t *edge = tokens.edges; i < tokens.count; i++, edge += 2)
        t->units_before[i] = count, count += count_units(tokens.bytes + edge[0], edge[1] - edge[0]);
    size_t wanted = draw * count;
    while (t->units_before[--i] > wanted) continue;
    to_utf16(tokens.bytes + tokens.edges[2 * i], tokens.bytes + tokens.edges[2 * i + 1], t->units);
    return t->units[wanted - t->units_before[i]];
}

/* Hashes the chosen tokens again, each with one UTF-16 unit deleted, moved or inserted. */
static void distort(const Settings *s, Tokens tokens, uint64_t seed, uint64_t *codes, const Scratch *t) {
    uint8_t *edited = tokens.bytes == t->text ? t->other : t->text;
    size_t count = 0;
    int remembered = -1; /* The unit last taken out. */
    for (size_t i = 0; i < tokens.count; i++) {
        t->chosen[count] = i;
        bool is_empty = tokens.edges[2 * i + 1] == tokens.edges[2 * i];
        count += (uniform(seed, 1 + DRAWS_PER_TOKEN * i) < s->distortion) & !is_empty;
    }
    for (size_t *i = t->chosen; i < t->chosen + count; i++) {
        const uint8_t *token = tokens.bytes + tokens.edges[2 * *i];
        int64_t bytes = tokens.edges[2 * *i + 1] - tokens.edges[2 * *i], draw = 1 + DRAWS_PER_TOKEN * *i;
        double kind = uniform(seed, draw + 1);
        bool inserts = kind >= 0.66;
        int unit = remembered;
        if ((remembered & -inserts) < 0) unit = any_unit(tokens, uniform(seed, draw + 4), t);
        uint64_t word = load(token) & first_bytes(bytes < 8 ? bytes : 0);
        bool is_short = bytes < 8 && !((word & HIGH_BITS) | (unit & -inserts) >> 7);
        int64_t length = is_short ? bytes : (int64_t)to_utf16(token, token + bytes, t->units);
        bool moves = !inserts & (kind >= 0.33) & (length > 2), removes = moves | (kind < 0.33), adds = moves | inserts;
        int64_t at = uniform(seed, draw + 2) * length, to = uniform(seed, draw + 3) * (length - 1);
        to = either(moves, to, at); /* Counted after the removal. */
        unit = either(removes, is_short ? token[at] : t->units[at], unit);
        remembered = either(removes, unit, remembered);
        if (is_short) { /* ASCII that fits in one register. */
            word = (word & first_bytes(at)) | (word >> 8 * removes & ~first_bytes(at));
            word = (word & first_bytes(to)) | (word & ~first_bytes(to)) << 8 * adds | (uint64_t)(unit * adds) << 8 * to;
            memcpy(edited, &word, 8), bytes += adds - removes;
        } else {
            if (removes) length--, memmove(t->units + at, t->units + at + 1, 2 * (length - at));
            if (adds) memmove(t->units + to + 1, t->units + to, 2 * (length++ - to)), t->units[to] = unit;
            bytes = from_utf16(t->units, length, edited);
        }
        hash_token(edited, bytes, codes + 2 * *i);
    }
}

static float projection_codes(const Settings *s, Tokens words, uint64_t seed, uint64_t *codes, const Scratch *t) {
    size_t tags = s->bos + s->eos;
    Tokens tokens = tokens_of(s, words, s->words - (tags ? tags : 1), t);
    if (s->bos) hash_token((const uint8_t *)"<BOS>\0\0", 5, codes), codes += 2;
    for (size_t i = 0, *edge = tokens.edges; i < tokens.count; i++, edge += 2)
        hash_token(tokens.bytes + edge[0], edge[1] - edge[0], codes + 2 * i);
    if (s->distortion > 0) distort(s, tokens, seed, codes, t);
    if (s->eos) hash_token((const uint8_t *)"<EOS>\0\0", 5, codes + 2 * tokens.count);
    memset(codes + 2 * (tokens.count + s->eos), 0, 16 * (s->words - tokens.count - tags));
    return tokens.count + tags;
}

enum { SEEDS, SEPARATORS, CHARACTERS, IDS, ID_COUNTS, CODES, CODE_COUNTS, BUFFERS };

typedef struct {
    const char *bytes;
    Py_ssize_t length;
} Text;

static bool make_rows(const Settings *s, const Text *texts, size_t count, size_t longest, const Py_buffer *b) {
    /* A separator makes three bytes of one, and nothing makes more. There are no more words than bytes. */
    size_t room = 3 * longest + 2 * PADDING;
    Scratch t = {malloc(room), malloc(room), malloc(16 * (longest + 1)), malloc(16 * s->words), malloc(8 * s->words),
                 malloc(8 * s->words), malloc(2 * room)};
    bool allocated = t.text && t.other && t.edges && t.other_edges && t.chosen && t.units_before && t.units;
    for (size_t row = 0; allocated && row < count; row++) {
        uint64_t seed = ((const uint64_t *)b[SEEDS].buf)[row];
        if (row + 1 < count) __builtin_prefetch(texts[row + 1].bytes), __builtin_prefetch(texts[row + 1].bytes + 64);
        bool has_capitals;
        memcpy(t.text, texts[row].bytes, texts[row].length);
        Tokens words = split(s, t.text, texts[row].length, t.edges, &has_capitals);
        if (words.count > (size_t)s->words) {
            words.edges += s->random_window ? 2 * (size_t)(uniform(seed, 0) * (words.count - s->words + 1)) : 0;
            words.count = s->words;
        }
        if (b[IDS].len) {
            int32_t *ids = (int32_t *)b[IDS].buf + row * s->width;
            ((int32_t *)b[ID_COUNTS].buf)[row] = byte_ids(words, s->width, t.other, ids);
        }
        if (b[CODES].len) {
            uint64_t *codes = (uint64_t *)b[CODES].buf + 2 * row * s->words;
            words = lowered(s, words, has_capitals, &t);
            ((float *)b[CODE_COUNTS].buf)[row] = projection_codes(s, words, seed, codes, &t);
        }
    }
    free(t.text), free(t.other), free(t.edges), free(t.other_edges);
    free(t.chosen), free(t.units_before), free(t.units);
    return allocated;
}

/* Completes the settings, unless something does not fit. */
static bool check(Settings *s, Py_ssize_t count, const Py_buffer *b) {
    if (s->words < 2 || s->words <= s->bos + s->eos || s->words > 1 << 24) return false;
    if (s->width < 1 || s->width > 1 << 24) return false;
    int64_t ids = b[IDS].len ? count : 0, codes = b[CODES].len ? count : 0;
    s->characters = b[CHARACTERS].buf, s->known = b[CHARACTERS].len / 4, s->has_separators = b[SEPARATORS].len;
    for (Py_ssize_t i = 0; i < b[SEPARATORS].len; i++) s->separates[((const uint8_t *)b[SEPARATORS].buf)[i]] = true;
    return holds(b + SEEDS, count, 8, 8) && holds(b + CHARACTERS, s->known, 4, 4) &&
           holds(b + IDS, ids, 4 * s->width, 4) && holds(b + ID_COUNTS, ids, 4, 4) &&
           holds(b + CODES, codes, 16 * s->words, 8) && holds(b + CODE_COUNTS, codes, 4, 4);
}

static PyObject *make_batch(Settings *s, PyObject *strings, const Py_buffer *b) {
    Py_ssize_t count = PyTuple_Size(strings), longest = 0, row = 0;
    if (!check(s, count, b)) return refuse("an array does not have the size that the settings give");
    Text *texts = malloc((count + 1) * sizeof(Text));
    if (!texts) return PyErr_NoMemory();
    for (; row < count && PyUnicode_Check(PyTuple_GetItem(strings, row)); row++) {
        if (!(texts[row].bytes = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(strings, row), &texts[row].length))) break;
        longest = texts[row].length > longest ? texts[row].length : longest;
    }
    if (row == count) {
        bool allocated;
        Py_BEGIN_ALLOW_THREADS
        allocated = make_rows(s, texts, count, longest, b);
        Py_END_ALLOW_THREADS
        if (!allocated) PyErr_NoMemory();
    }
    free(texts);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(row == count);
}

static PyObject *text_features(PyObject *self, PyObject *arguments) {
    PyObject *strings;
    Py_buffer b[BUFFERS];
    Settings s = {0};
    if (!PyArg_ParseTuple(arguments, "O!y*(nnpppppd)y*y*(w*w*w*w*)", &PyTuple_Type, &strings, b + SEEDS, &s.words,
                          &s.width, &s.random_window, &s.bos, &s.eos, &s.split_on_space, &s.has_vocabulary,
                          &s.distortion, b + SEPARATORS, b + CHARACTERS, b + IDS, b + ID_COUNTS, b + CODES,
                          b + CODE_COUNTS))
        return NULL;
    PyObject *result = make_batch(&s, strings, b);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    return result;
}

PyMethodDef text_methods[] = {
    {"text_features", text_features, METH_VARARGS,
     "text_features(texts, seeds, settings, separators, characters, (ids, their counts, codes, their counts))\n\n"
     "Empty outputs are skipped. Returns False, having done nothing, unless every text is a str."},
    {NULL},
};
