/* The module: the functions of the other files, and the choice of instructions. build.py defines TABLES and DIGEST. */
#include "native.h"

#define TABLE(name) extern PyMethodDef name##_methods[];
TABLES
#undef TABLE

bool use_avx2;

static bool cpu_has_avx2(void) {
#if HAVE_AVX2
    return __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}

static PyObject *allow_avx2(PyObject *self, PyObject *allowed) {
    use_avx2 = allowed == Py_True && cpu_has_avx2();
    return PyBool_FromLong(use_avx2);
}

static PyMethodDef methods[] = {
    {"allow_avx2", allow_avx2, METH_O, "Lets tests run the plain C of other CPUs. Returns whether AVX2 is now in use."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit__kernels(void) {
    use_avx2 = cpu_has_avx2();
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    bool failed = PyModule_AddStringConstant(module, "DIGEST", DIGEST) < 0;
#define TABLE(name) failed = failed || PyModule_AddFunctions(module, name##_methods) < 0;
    TABLES
    if (failed) Py_CLEAR(module);
    return module;
}
