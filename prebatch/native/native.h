/* What every file of kernels shares.
 *
 * A file NAME.c defines `PyMethodDef NAME_methods[]`, and the build adds those functions to the module. Each function
 * checks every offset, length and shape against the buffers that it was given, and then releases the GIL. */
#ifndef PREBATCH_NATIVE_H
#define PREBATCH_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Functions marked AVX2 exist only `#if HAVE_AVX2`, and may be called only `if (use_avx2)`. */
#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2")))
#else
#define HAVE_AVX2 0
#endif
extern bool use_avx2;

#define INLINE static inline __attribute__((always_inline))

/* Whether `count` items of `size` bytes, from byte `offset`, lie inside `length` bytes. Nothing here can overflow. */
INLINE bool fits(int64_t offset, int64_t count, int64_t size, int64_t length) {
    int64_t bytes;
    return offset >= 0 && count >= 0 && size >= 0 && offset <= length && !__builtin_mul_overflow(count, size, &bytes) &&
           bytes <= length - offset;
}

/* Whether a buffer is exactly `count` items of `size` bytes, at an address that is a multiple of `alignment`. */
INLINE bool holds(const Py_buffer *buffer, int64_t count, int64_t size, size_t alignment) {
    return fits(0, count, size, buffer->len) && count * size == buffer->len &&
           (!buffer->len || (uintptr_t)buffer->buf % alignment == 0);
}

/* Raises ValueError. */
INLINE PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

#endif
