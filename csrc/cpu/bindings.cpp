// whiten._cpu. It takes raw addresses and links against nothing of PyTorch's, so one build serves every
// version. whiten/_native.py is its only caller, and answers for the addresses. Four functions of plain
// numbers need no pybind11, whose headers would take twice as long to compile as the kernels do.
#include <Python.h>

#include <cstring>
#include <vector>

#include "kernels.h"

using namespace whiten::cpu;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor can run, narrowest first.
std::vector<InstructionSet> detect() {
#if defined(WHITEN_EVERY_WIDTH)  // the tests' build, in which the compiler splits vectors that are too wide
  return {{"4 lanes", &kKernels4}, {"8 lanes", &kKernels8}, {"16 lanes", &kKernels16}};
#elif defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  if (!__builtin_cpu_supports("avx512f")) return {{"AVX2", &kKernels8}};
  return {{"AVX2", &kKernels8}, {"AVX-512", &kKernels16}};
#else
  return {{"NEON", &kKernels4}};
#endif
}

const std::vector<InstructionSet> kSupported = detect();

// Converters for PyArg_ParseTuple's "O&". An address of zero stands for an absent operand.

int to_address(PyObject* object, void** address) {
  *address = PyLong_AsVoidPtr(object);
  return !PyErr_Occurred();
}

int to_array(PyObject* object, Array* array) {
  return PyArg_ParseTuple(object, "O&lll", to_address, &array->data, &array->strides[0], &array->strides[1],
                          &array->strides[2]);
}

int to_shape(PyObject* object, Shape* shape) {
  if (!PyArg_ParseTuple(object, "llll", &shape->outer, &shape->inner, &shape->groups, &shape->size))
    return false;
  if (shape->groups > 0 && shape->size > 0 && shape->size <= kWidestGroup) return true;
  PyErr_Format(PyExc_ValueError, "whiten: the streaming kernels take groups of 1 to %d channels",
               kWidestGroup);
  return false;
}

template <class Call>
PyObject* run(const char* name, void (*Kernels::*kernel)(const Call&, int), const Call& call, int threads) {
  for (const InstructionSet& set : kSupported) {
    if (std::strcmp(set.name, name) != 0) continue;
    bool has_memory = true;
    PyThreadState* const state = PyEval_SaveThread();
    try {
      (set.kernels->*kernel)(call, threads);
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
    PyEval_RestoreThread(state);
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
  }
  return PyErr_Format(PyExc_ValueError, "whiten: this processor has no kernels for %s", name);
}

PyObject* moments(PyObject*, PyObject* arguments) {
  const char* name;
  int threads;
  Moments call;
  if (!PyArg_ParseTuple(arguments, "siO&O&O&O&O&", &name, &threads, to_shape, &call.shape, to_array, &call.x,
                        to_array, &call.y, to_address, &call.shift, to_address, &call.sums)) {
    return nullptr;
  }
  return run(name, &Kernels::moments, call, threads);
}

PyObject* apply(PyObject*, PyObject* arguments) {
  const char* name;
  int threads;
  Apply call;
  if (!PyArg_ParseTuple(arguments, "siO&O&O&O&O&O&O&O&O&", &name, &threads, to_shape, &call.shape, to_array,
                        &call.out, to_array, &call.x, to_array, &call.x_matrix, to_array, &call.y, to_array,
                        &call.y_matrix, to_address, &call.shift, to_address, &call.x_scale, to_address,
                        &call.offset)) {
    return nullptr;
  }
  return run(name, &Kernels::apply, call, threads);
}

PyObject* products(PyObject*, PyObject* arguments) {
  const char* name;
  int threads, symmetric;
  Products call = {};
  if (!PyArg_ParseTuple(arguments, "si(llll)ffpO&O&O&|O&O&", &name, &threads, &call.groups, &call.rows,
                        &call.columns, &call.depth, &call.beta, &call.alpha, &symmetric, to_array,
                        &call.total, to_array, &call.a[0], to_array, &call.b[0], to_array, &call.a[1],
                        to_array, &call.b[1])) {
    return nullptr;
  }
  call.symmetric = symmetric;
  return run(name, &Kernels::products, call, threads);
}

PyObject* supported(PyObject*, PyObject*) {
  PyObject* names = PyList_New(kSupported.size());
  for (size_t i = 0; names && i < kSupported.size(); ++i) {
    PyList_SET_ITEM(names, i, PyUnicode_FromString(kSupported[i].name));
  }
  return names;
}

PyMethodDef methods[] = {
    {"supported", supported, METH_NOARGS,
     "The instruction sets that this processor can run, narrowest first."},
    {"moments", moments, METH_VARARGS, "Takes an instruction set, the threads, and Moments of kernels.h."},
    {"apply", apply, METH_VARARGS, "Takes an instruction set, the threads, and Apply of kernels.h."},
    {"products", products, METH_VARARGS, "Takes an instruction set, the threads, and Products of kernels.h."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&module); }
