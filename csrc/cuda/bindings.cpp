// whiten._C. It takes raw addresses and links against nothing of PyTorch's, so one build serves every
// version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "plan.h"
#include "sequence.h"

namespace py = pybind11;
using namespace whiten;

namespace {

Dtype dtype_named(const std::string& name) {
  if (name == "torch.float32") return Dtype::kFloat32;
  if (name == "torch.bfloat16") return Dtype::kBfloat16;
  if (name == "torch.float16") return Dtype::kFloat16;
  throw py::value_error("whiten: no CUDA backward for " + name);
}

using LaunchingFields = std::pair<bool, bool>;
using GeometryFields = std::tuple<int, int, Strides, Strides, Strides>;

Geometry geometry_of(const GeometryFields& fields) {
  const auto& [outer, inner, dy, x, dx] = fields;
  return {outer, inner, dy, x, dx};
}

Spec read_spec(const py::kwargs& fields) {
  Spec spec;
  const auto read = [&](const char* name, auto& field) {
    field = fields[name].cast<std::remove_reference_t<decltype(field)>>();
  };
  spec.solver = static_cast<Solver>(fields["solver"].cast<int>());
  spec.activation = static_cast<Activation>(fields["activation"].cast<int>());
  for (const auto& [a, b] : fields["steps"].cast<std::vector<std::pair<float, float>>>())
    spec.steps.push_back({a, b});
  spec.geometry = geometry_of(fields["geometry"].cast<GeometryFields>());
  const auto dtypes = fields["dtypes"].cast<std::array<std::string, 3>>();
  spec.dtype = dtype_named(dtypes[0]);
  spec.weight_dtype = dtype_named(dtypes[1]);
  spec.bias_dtype = dtype_named(dtypes[2]);
  std::tie(spec.needs_dx, spec.needs_dweight, spec.needs_dbias) =
      fields["needs"].cast<std::tuple<bool, bool, bool>>();
  std::tie(spec.launching.overlap, spec.launching.replay) = fields["launching"].cast<LaunchingFields>();
  read("groups", spec.groups);
  read("size", spec.size);
  read("ld", spec.ld);
  read("width", spec.width);
  read("sample_side", spec.sample_side);
  read("synchronised", spec.synchronised);
  read("dense_affine", spec.dense_affine);
  read("state", spec.state);
  read("device", spec.device);
  read("multiprocessors", spec.multiprocessors);
  read("tile", spec.tile);
  return spec;
}

std::unique_ptr<Plan> make_plan(const py::kwargs& fields) {
  const Spec spec = read_spec(fields);
  const py::gil_scoped_release unlocked;  // the driver may load, or even compile, the kernels now
  return std::make_unique<Plan>(spec);
}

void run_plan(const Plan& plan, uintptr_t dy, uintptr_t x, uintptr_t weight, uintptr_t bias, uintptr_t state,
              uintptr_t scratch, uintptr_t dx, uintptr_t dweight, uintptr_t dbias, uintptr_t gated,
              uintptr_t stream, int stages) {
  const py::gil_scoped_release unlocked;  // a launch blocks once the stream's queue is full
  plan.run({dy, x, weight, bias, state, scratch, dx, dweight, dbias, gated}, stream, stages);
}

using KernelFields =
    std::tuple<std::string, uintptr_t, std::array<Binding, 3>, unsigned, unsigned, std::vector<Binding>>;

std::unique_ptr<Sequence> make_sequence(const std::vector<KernelFields>& given, int device,
                                        LaunchingFields launching) {
  std::vector<LoadedKernel> kernels;
  for (const auto& [name, function, grid, threads, shared_bytes, parameters] : given) {
    kernels.push_back({name, function, grid, threads, shared_bytes, parameters});
  }
  return std::make_unique<Sequence>(std::move(kernels), device, Launching{launching.first, launching.second});
}

bool run_sequence(const Sequence& sequence, const py::list& addresses, const py::tuple& numbers,
                  const py::tuple& sizes, uintptr_t stream) {
  Operands operands = {};
  size_t next = 0;
  for (const py::handle address : addresses) {
    if ((operands.at(next++) = address.cast<uintptr_t>()) % 16) return false;
  }
  for (const py::handle number : numbers) {
    const float value = number.cast<float>();
    std::memcpy(&operands.at(next++), &value, sizeof value);
  }
  for (const py::handle size : sizes) operands.at(next++) = size.cast<uint64_t>();
  const py::gil_scoped_release unlocked;
  sequence.run(operands, stream);
  return true;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("architectures", &architectures, "The architectures that the kernels were compiled for.");
  module.def("cuda_versions", &cuda_versions, "The driver's and the compiler's, as 12080 for 12.8.");
  module.def(
      "rehearse", [](const py::kwargs& fields) { return rehearse(read_spec(fields)); },
      "The (kernel, blocks, threads, shared bytes) of each launch of a Plan. Needs no GPU.");
  module.def("probe", &probe, py::arg("device"), py::call_guard<py::gil_scoped_release>(),
             "Empty if the kernels can run on the device, or else the error.");

  module.def("exchange_capture_mode", &exchange_capture_mode, py::arg("mode"),
             "Sets this thread's cudaStreamCaptureMode, and returns the one that it had.");
  module.def("can_overlap", &can_overlap, py::arg("device"), py::call_guard<py::gil_scoped_release>(),
             "Whether a kernel can be launched before the one that it depends on has ended.");

  py::class_<Sequence>(module, "Sequence", py::module_local())
      .def(py::init(&make_sequence), "Takes the fields of each LoadedKernel, the device and a Launching.")
      .def("run", &run_sequence,
           "Takes the operands, as addresses, floats and sizes, and the stream. Returns False, and launches "
           "nothing, if an address is off a 16-byte boundary.");

  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan), "Takes the fields of Spec, in plan.h, by keyword.")
      .def(
          "resized",
          [](const Plan& plan, const GeometryFields& fields) {
            return std::make_unique<Plan>(plan, geometry_of(fields));
          },
          "Takes the fields of a Geometry.")
      .def("run", &run_plan, "Takes the fields of Addresses, the stream and the stages.")
      .def("scratch_sections", &Plan::scratch_sections, "The (start, length) of each section, in floats.")
      .def("scratch_size", &Plan::scratch_size, "In floats.");
}
