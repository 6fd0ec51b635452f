// whiten._cpu. It takes raw addresses and links against nothing of PyTorch's, so one build serves every
// version. whiten/_native.py is its only caller, and answers for the addresses. A few functions of plain
// numbers need no pybind11, whose headers would take twice as long to compile as the kernels do.
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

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

// Reads a call's fields, in the order of kernels.h, from a flat tuple of numbers. Address zero is an absent
// operand.
class Fields {
 public:
  explicit Fields(PyObject* tuple) : tuple_(tuple) {}

  // False, with an exception set, unless the tuple holds just this call.
  template <class Call>
  bool parse(Call& call) {
    take(call);
    if (!PyErr_Occurred() && next_ != PyTuple_GET_SIZE(tuple_))
      PyErr_SetString(PyExc_TypeError, "whiten: too many fields");
    return !PyErr_Occurred();
  }

 private:
  template <class First, class Second, class... Rest>
  void take(First& first, Second& second, Rest&... rest) {
    take(first), take(second, rest...);
  }

  PyObject* next() { return PyErr_Occurred() ? nullptr : PyTuple_GetItem(tuple_, next_++); }

  void take(int64_t& value) {
    if (PyObject* item = next()) value = PyLong_AsLongLong(item);
  }
  void take(int& value) {
    if (PyObject* item = next()) value = PyLong_AsLong(item);
  }
  void take(float& value) {
    if (PyObject* item = next()) value = PyFloat_AsDouble(item);
  }
  template <class T>
  void take(T*& address) {
    if (PyObject* item = next()) address = static_cast<T*>(PyLong_AsVoidPtr(item));
  }

  void take(Array& a) { take(a.data, a.strides[0], a.strides[1], a.strides[2]); }
  void take(Shape& s) { take(s.outer, s.inner, s.groups, s.size); }
  void take(Iterates& i) { take(i.T, i.groups, i.n, i.M, i.P); }
  void take(SampleSide& s) { take(s.shape, s.iterates, s.Xc, s.tau, s.weight); }
  void take(Tangent& c) { take(c.iterates, c.S, c.dP); }
  void take(SampleBackward& c) { take(c.side, c.dy, c.dx, c.dweight, c.dbias); }
  void take(SampleForward& c) {
    take(c.side, c.x, c.y, c.bias, c.shift, c.delta, c.running_mean, c.running_matrix, c.eps, c.momentum);
  }
  void take(Moments& c) { take(c.shape, c.x, c.y, c.shift, c.sums), require_narrow(c.shape); }
  void take(Apply& c) {
    take(c.shape, c.out, c.x, c.x_matrix, c.y, c.y_matrix, c.shift, c.x_scale, c.offset),
        require_narrow(c.shape);
  }

  static void require_narrow(const Shape& shape) {
    if (PyErr_Occurred() ||
        (shape.samples() > 0 && shape.groups > 0 && shape.size > 0 && shape.size <= kWidestGroup))
      return;
    PyErr_Format(PyExc_ValueError,
                 "whiten: the streaming kernels take a sample or more, in groups of 1 to %d channels",
                 kWidestGroup);
  }

  PyObject* tuple_;
  Py_ssize_t next_ = 0;
};

template <class Call, void (*Kernels::*kKernel)(const Call&, int)>
PyObject* run(PyObject*, PyObject* arguments) {
  const char* name;
  int threads;
  PyObject* fields;
  Call call = {};
  if (!PyArg_ParseTuple(arguments, "siO!", &name, &threads, &PyTuple_Type, &fields)) return nullptr;
  if (!Fields(fields).parse(call)) return nullptr;
  for (const InstructionSet& set : kSupported) {
    if (std::strcmp(set.name, name) != 0) continue;
    bool has_memory = true;
    PyThreadState* const state = PyEval_SaveThread();
    try {
      (set.kernels->*kKernel)(call, threads);
    } catch (const std::bad_alloc&) {
      has_memory = false;
    }
    PyEval_RestoreThread(state);
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
  }
  return PyErr_Format(PyExc_ValueError, "whiten: this processor has no kernels for %s", name);
}

PyObject* supported(PyObject*, PyObject*) {
  PyObject* names = PyList_New(kSupported.size());
  for (size_t i = 0; names && i < kSupported.size(); ++i) {
    PyList_SET_ITEM(names, i, PyUnicode_FromString(kSupported[i].name));
  }
  return names;
}

// It is only advice, so a system without huge pages is no error.
PyObject* advise_huge_pages(PyObject*, PyObject* arguments) {
  unsigned long address, bytes;
  if (!PyArg_ParseTuple(arguments, "kk", &address, &bytes)) return nullptr;
  const unsigned long page = sysconf(_SC_PAGESIZE), start = (address + page - 1) / page * page;
  const unsigned long end = (address + bytes) / page * page;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
  Py_RETURN_NONE;
}

constexpr char kDoc[] = "Takes an instruction set, the threads, and a tuple of the fields in kernels.h.";

PyMethodDef methods[] = {
    {"supported", supported, METH_NOARGS,
     "The instruction sets that this processor can run, narrowest first."},
    {"advise_huge_pages", advise_huge_pages, METH_VARARGS, "Takes an address and a length in bytes."},
    {"moments", run<Moments, &Kernels::moments>, METH_VARARGS, kDoc},
    {"apply", run<Apply, &Kernels::apply>, METH_VARARGS, kDoc},
    {"iterate", run<Iterates, &Kernels::iterate>, METH_VARARGS, kDoc},
    {"tangent", run<Tangent, &Kernels::tangent>, METH_VARARGS, kDoc},
    {"sample_forward", run<SampleForward, &Kernels::sample_forward>, METH_VARARGS, kDoc},
    {"sample_backward", run<SampleBackward, &Kernels::sample_backward>, METH_VARARGS, kDoc},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&module); }
