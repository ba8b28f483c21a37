/* The bilinear rules of prebatch/ops/taps.py, step for step in float32, for axes that differ from image to image. */
#include "native.h"

/* The fields of an `Axis`, and what follows from them and the method. A pitch of 0 is none. */
typedef struct {
    float start, length, offset, flip, mirror, pitch, origin, ratio, half;
} Axis;

/* NaN gives `low`, so that whatever the arguments, the result converts to an integer. */
INLINE float between(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

INLINE void fill(const Axis a, bool pitched, int stored, int size, int32_t *restrict index, float *restrict weight) {
    const float far = 1 << 24;
    int last = pitched ? stored - 1 : (int)between(a.length - 1, 0, far);
    int step = !pitched && a.mirror ? -1 : 1, first = pitched ? 0 : (int)between(a.start, 0, far) + (step < 0) * last;
    int first_out = a.flip ? size - 1 : 0, out_step = a.flip ? -1 : 1;
    float edge = a.mirror ? a.length : 0, sign = a.mirror ? -1 : 1;
    for (int64_t i = 0; i < size; i++) {
        float position = (first_out + out_step * (int)i + a.offset + a.half) * a.ratio - a.half;
        if (pitched) {
            float centre = between(position, 0, a.length - 1) + 0.5f;
            position = a.origin + (a.start + (edge + sign * centre)) * a.pitch - 0.5f;
        }
        position = between(position, -far, far);
        int below = (int)position - ((int)position > position);
        float fraction = position - below;
        for (int tap = 0; tap < 2; tap++) {
            int at = below + tap < 0 ? 0 : below + tap;
            index[2 * i + tap] = first + step * (at > last ? last : at);
            weight[2 * i + tap] = tap ? fraction : 1 - fraction;
        }
    }
}

static PyObject *bilinear_taps(PyObject *self, PyObject *arguments) {
    Py_buffer axes, index, weight;
    int stored, size;
    if (!PyArg_ParseTuple(arguments, "y*iiw*w*", &axes, &stored, &size, &index, &weight)) return NULL;
    int64_t count = axes.len / sizeof(Axis), entries = 2 * (int64_t)size;
    if (stored < 1 || size < 1 || size > 1 << 24 || !holds(&axes, count, sizeof(Axis), 4) ||
        !holds(&index, count, 4 * entries, 4) || !holds(&weight, count, 4 * entries, 4)) {
        refuse("an array does not have the size that the shapes give");
    } else {
        Py_BEGIN_ALLOW_THREADS
        for (int64_t i = 0; i < count; i++) {
            Axis axis = ((Axis *)axes.buf)[i];
            int32_t *indices = (int32_t *)index.buf + i * entries;
            float *weights = (float *)weight.buf + i * entries;
            if (axis.pitch) fill(axis, true, stored, size, indices, weights);
            else fill(axis, false, stored, size, indices, weights);
        }
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&axes), PyBuffer_Release(&index), PyBuffer_Release(&weight);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef taps_methods[] = {
    {"bilinear_taps", bilinear_taps, METH_VARARGS, "bilinear_taps(axes, stored, size, index, weight)"},
    {NULL},
};
