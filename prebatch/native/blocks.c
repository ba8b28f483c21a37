/* The `blocks` codec. prebatch/format/blocks.py is the definition, and these give the same bits. */
#include "native.h"
#if HAVE_AVX2
#include "blocks_avx2.h"
#endif

enum { MAX_SIDE = 16384, TOP = 7, SIGNED = 0x8080, LARGE_BYTES = 64 << 10 };

/* Planes are padded to `rows` x `columns`; the two of colour have half of each. */
typedef struct {
    int height, width, channels;
    size_t rows, columns, frame_bytes, image_bytes;
} Size;

/* Colour planes hold their values plus 128. */
typedef struct {
    uint8_t *luma, *chroma[2];
    int16_t *sums, *tall[2], *wide[2];
    int32_t *difference;
} Scratch;

static bool measure(Size *s) {
    if (s->height < 1 || s->height > MAX_SIDE || s->width < 1 || s->width > MAX_SIDE) return false;
    if (s->channels != 1 && s->channels != 3) return false;
    s->rows = (s->height + 7) & ~7, s->columns = (s->width + 7) & ~7;
    s->frame_bytes = s->rows * s->columns / 4 * (s->channels == 3 ? 3 : 2);
    s->image_bytes = (size_t)s->height * s->width * s->channels;
    return true;
}

/* One allocation, which starts at `luma`. */
static bool allocate(Scratch *t, const Size *s) {
    size_t plane = s->rows * s->columns / 4, row = 6 * s->columns; /* The longest is `sums`. */
    uint8_t *at = t->luma = malloc(7 * row + 2 * plane);
    if (!at) return false;
    t->sums = (int16_t *)(at += row);
    for (int i = 0; i < 2; i++) t->tall[i] = (int16_t *)(at += row), t->wide[i] = (int16_t *)(at += row);
    t->difference = (int32_t *)(at += row);
    t->chroma[0] = at + row, t->chroma[1] = at + row + plane;
    return true;
}

INLINE int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

INLINE uint8_t saturate(int16_t value) {
    value = value < 0 ? 0 : value;
    return value > 255 ? 255 : value;
}

/* Compilers know this form as one vector instruction. */
INLINE int16_t scaled(int16_t value, int16_t factor) { return (((int32_t)value * factor >> 14) + 1) >> 1; }

/* A row of `count` blocks, to four rows of pixels. */
INLINE void decode_blocks(const uint8_t *blocks, size_t count, int sign, uint8_t *out) {
    size_t done = 0;
#if HAVE_AVX2
    if (use_avx2) done = decode_blocks_avx2(blocks, count, sign, out);
#endif
    for (; done < count; done++) {
        const uint8_t *block = blocks + 8 * done;
        int low = block[0] ^ (sign & 128), high = block[1] ^ (sign & 128);
        uint8_t values[TOP + 1];
        uint64_t levels = 0;
        for (int level = 0; level <= TOP; level++) values[level] = low + scaled((high - low) * level, 4681);
        for (int i = 0; i < 6; i++) levels |= (uint64_t)block[2 + i] << 8 * i;
        for (int i = 0; i < 16; i++) out[4 * (count * (i / 4) + done) + i % 4] = values[levels >> 3 * i & TOP];
    }
}

INLINE void decode_chroma(const uint8_t *frame, const Size *s, const Scratch *t) {
    size_t count = s->columns / 8, rows = s->rows / 8;
    frame += s->rows * s->columns / 2;
    for (int plane = 0; plane < 2; plane++)
        for (size_t row = 0; row < rows; row++)
            decode_blocks(frame + 8 * count * (plane * rows + row), count, SIGNED, t->chroma[plane] + 16 * count * row);
}

/* Fills `tall` with the colour of row y, times 4, and with each end repeated. */
INLINE void interpolate_down(int y, const Size *s, const Scratch *t) {
    size_t count = s->columns / 2, other = clamp(y / 2 + (y % 2 ? 1 : -1), 0, s->rows / 2 - 1);
    for (int plane = 0; plane < 2; plane++) {
        const uint8_t *near = t->chroma[plane] + y / 2 * count, *far = t->chroma[plane] + other * count;
        int16_t *restrict tall = t->tall[plane];
        for (size_t x = 0; x < count; x++) tall[x + 1] = 3 * near[x] + far[x] - 4 * 128;
        tall[0] = tall[1], tall[count + 1] = tall[count];
    }
}

/* Fills `wide` from `tall` with the colour of each pixel, times 16, from an even column on. */
INLINE void interpolate_across(size_t first, const Size *s, const Scratch *t) {
    for (int plane = 0; plane < 2; plane++) {
        int16_t *restrict tall = t->tall[plane], *restrict wide = t->wide[plane];
        for (size_t x = first / 2, count = s->columns / 2; x < count; x++) {
            wide[2 * x] = 3 * tall[x + 1] + tall[x];
            wide[2 * x + 1] = 3 * tall[x + 1] + tall[x + 2];
        }
    }
}

INLINE void to_rgb(const uint8_t *restrict luma, const Size *s, const Scratch *t, uint8_t *restrict out) {
    size_t x = 0, width = s->width;
#if HAVE_AVX2
    /* A batch of large photos has left the cache before it is used. */
    bool bypass_cache = s->image_bytes >= LARGE_BYTES && ((uintptr_t)out | width) % 32 == 0;
    if (use_avx2) x = to_rgb_avx2(luma, t->tall[0], t->tall[1], width, bypass_cache, out);
#endif
    interpolate_across(x, s, t);
    const int16_t *blue = t->wide[0], *red = t->wide[1];
    for (; x < width; x++) {
        out[3 * x] = saturate(luma[x] + scaled(red[x], 2871));
        out[3 * x + 1] = saturate(luma[x] - scaled(blue[x], 705) - scaled(red[x], 1463));
        out[3 * x + 2] = saturate(luma[x] + scaled(blue[x], 3629));
    }
}

INLINE void decode(const uint8_t *frame, const Size *s, const Scratch *t, uint8_t *image) {
    if (s->channels == 3) decode_chroma(frame, s, t);
    for (int y = 0; y < s->height; y++, image += s->width * s->channels) {
        if (y % 4 == 0) decode_blocks(frame + y * s->columns / 2, s->columns / 4, 0, t->luma);
        const uint8_t *luma = t->luma + y % 4 * s->columns;
        if (s->channels == 1) {
            memcpy(image, luma, s->width);
        } else {
            interpolate_down(y, s, t);
            to_rgb(luma, s, t, image);
        }
    }
}

INLINE void find_levels(const int32_t *values, int low, int high, int32_t *levels) {
    int step = (TOP << 16) / (high > low ? high - low : 1);
#pragma GCC unroll 1 /* Unrolled first, it would not be vectorised. */
    for (int i = 0; i < 16; i++) levels[i] = clamp(((values[i] - low) * step + (1 << 15)) >> 16, 0, TOP);
}

/* Four rows of pixels, to a row of `count` blocks. */
INLINE void encode_blocks(const uint8_t *pixels, size_t count, int sign, uint8_t *block) {
    for (size_t done = 0; done < count; done++, block += 8) {
        uint8_t bytes[16];
        int32_t values[16], levels[16], low = 255, high = 0;
        for (int r = 0; r < 4; r++) memcpy(bytes + 4 * r, pixels + 4 * (count * r + done), 4);
#pragma GCC unroll 1
        for (int i = 0; i < 16; i++) {
            values[i] = bytes[i];
            low = values[i] < low ? values[i] : low, high = values[i] > high ? values[i] : high;
        }
        find_levels(values, low, high, levels);
        if (high - low > TOP) {
            int x = 0, y = 0, xx = 0, xy = 0;
#pragma GCC unroll 1
            for (int i = 0; i < 16; i++)
                x += levels[i], y += values[i], xx += levels[i] * levels[i], xy += levels[i] * values[i];
            int divisor = 16 * xx - x * x, intercept = y * xx - x * xy, slope = 16 * xy - x * y;
            low = clamp((intercept + divisor / 2) / divisor, 0, 255); /* Levels 0 and TOP both occur: divisor > 0. */
            high = clamp((intercept + TOP * slope + divisor / 2) / divisor, 0, 255);
            find_levels(values, low, high, levels);
        }
        uint64_t bits = 0;
        for (int i = 0; i < 16; i++) bits |= (uint64_t)levels[i] << 3 * i;
        block[0] = low ^ (sign & 128), block[1] = high ^ (sign & 128);
        for (int i = 0; i < 6; i++) block[2 + i] = bits >> 8 * i;
    }
}

/* Row y, or the nearest that the image has. */
INLINE const uint8_t *row_of(const uint8_t *image, int y, const Size *s) {
    return image + (size_t)clamp(y, 0, s->height - 1) * s->width * s->channels;
}

/* Fills row y of both colour planes. */
INLINE void halve_chroma(const uint8_t *image, int y, const Size *s, const Scratch *t) {
    static const int weights[2][3] = {{-43, -85, 128}, {128, -107, -21}};
    const uint8_t *a = row_of(image, 2 * y - 1, s), *b = row_of(image, 2 * y, s);
    const uint8_t *c = row_of(image, 2 * y + 1, s), *d = row_of(image, 2 * y + 2, s);
    size_t width = s->width, columns = s->columns;
    int16_t *restrict sums = t->sums;
    for (size_t i = 0; i < 3 * width; i++) sums[i] = 5 * (b[i] + c[i]) - a[i] - d[i];
    for (int plane = 0; plane < 2; plane++) {
        const int *w = weights[plane];
        int32_t *restrict row = t->difference;
        uint8_t *restrict out = t->chroma[plane] + y * columns / 2;
        for (size_t x = 0; x < width; x++)
            row[x + 1] = w[0] * sums[3 * x] + w[1] * sums[3 * x + 1] + w[2] * sums[3 * x + 2];
        row[0] = row[1];
        for (size_t x = width; x <= columns; x++) row[x + 1] = row[width];
        for (size_t x = 0; x < columns / 2; x++) {
            int sum = 5 * (row[2 * x + 1] + row[2 * x + 2]) - row[2 * x] - row[2 * x + 3];
            out[x] = clamp((sum + (1 << 13)) >> 14, -128, 127) + 128;
        }
    }
}

INLINE void find_luma(const uint8_t *restrict pixels, int y, const Size *s, const Scratch *t, uint8_t *restrict out) {
    size_t width = s->width, columns = s->columns;
    if (s->channels == 1) {
        memcpy(out, pixels, width);
        memset(out + width, pixels[width - 1], columns - width);
        return;
    }
    interpolate_down(y, s, t);
    interpolate_across(0, s, t);
    int16_t *restrict sums = t->sums, *blue = t->wide[0], *red = t->wide[1];
    for (size_t x = 0; x < width; x++) sums[x] = pixels[3 * x] + pixels[3 * x + 1] + pixels[3 * x + 2];
    for (size_t x = width; x < columns; x++) sums[x] = sums[width - 1];
    for (size_t x = 0; x < columns; x++) {
        int16_t offsets = scaled(red[x], 2871) - scaled(blue[x], 705) - scaled(red[x], 1463) + scaled(blue[x], 3629);
        out[x] = saturate((int16_t)(sums[x] - offsets + 1) / 3);
    }
}

INLINE void encode(const uint8_t *image, const Size *s, const Scratch *t, uint8_t *frame) {
    if (s->channels == 3) {
        size_t count = s->columns / 8, rows = s->rows / 8;
        uint8_t *chroma = frame + s->rows * s->columns / 2;
        for (size_t y = 0; y < s->rows / 2; y++) halve_chroma(image, y, s, t);
        for (int plane = 0; plane < 2; plane++)
            for (size_t row = 0; row < rows; row++, chroma += 8 * count)
                encode_blocks(t->chroma[plane] + 16 * count * row, count, SIGNED, chroma);
        decode_chroma(frame, s, t);
    }
    for (size_t y = 0; y < s->rows; y++) {
        find_luma(row_of(image, y, s), y, s, t, t->luma + y % 4 * s->columns);
        if (y % 4 == 3) encode_blocks(t->luma, s->columns / 4, 0, frame + (y - 3) * s->columns / 2);
    }
}

INLINE void convert(bool encoding, const uint8_t *from, uint8_t *to, size_t count, const Size *s, const Scratch *t) {
    for (size_t i = 0; i < count; i++) {
        if (encoding) encode(from + i * s->image_bytes, s, t, to + i * s->frame_bytes);
        else decode(from + i * s->frame_bytes, s, t, to + i * s->image_bytes);
    }
}

#if HAVE_AVX2
AVX2 static void convert_avx2(bool encoding, const uint8_t *from, uint8_t *to, size_t count, const Size *s,
                              const Scratch *t) {
    convert(encoding, from, to, count, s, t);
    _mm_sfence();
}
#endif

static PyObject *run(PyObject *arguments, bool encoding) {
    Py_buffer from, to;
    Py_ssize_t count;
    Size s;
    Scratch t;
    if (!PyArg_ParseTuple(arguments, "y*w*niii", &from, &to, &count, &s.height, &s.width, &s.channels)) return NULL;
    if (!measure(&s) || !holds(encoding ? &from : &to, count, s.image_bytes, 1) ||
        !holds(encoding ? &to : &from, count, s.frame_bytes, 1)) {
        refuse("the frames or the pixels do not have the size that the shape gives");
    } else if (!allocate(&t, &s)) {
        PyErr_NoMemory();
    } else {
        Py_BEGIN_ALLOW_THREADS
#if HAVE_AVX2
        if (use_avx2) convert_avx2(encoding, from.buf, to.buf, count, &s, &t);
        else
#endif
            convert(encoding, from.buf, to.buf, count, &s, &t);
        Py_END_ALLOW_THREADS
        free(t.luma);
    }
    PyBuffer_Release(&from), PyBuffer_Release(&to);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *encode_frames(PyObject *self, PyObject *arguments) { return run(arguments, true); }
static PyObject *decode_frames(PyObject *self, PyObject *arguments) { return run(arguments, false); }

PyMethodDef blocks_methods[] = {
    {"encode_blocks", encode_frames, METH_VARARGS, "encode_blocks(images, frames, count, height, width, channels)"},
    {"decode_blocks", decode_frames, METH_VARARGS, "decode_blocks(frames, images, count, height, width, channels)"},
    {NULL},
};
