#include <cuda.h>
#include <dlfcn.h>

#include "replays.cuh"
#include "sequence.h"

namespace whiten {
namespace {

// Triton adds pointers to scratch memory of its own after a kernel's parameters. Ours use none, so those are
// null, and the driver reads only as many as the kernel has.
constexpr size_t kMaxParameters = 40, kMaxHiddenParameters = 4;

// The runtime launches only kernels that it has registered. The driver is looked up late, so that the
// extension imports on a machine without one.
decltype(&cuLaunchKernelEx) driver_launch() {
  static const auto function = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    return library ? dlsym(library, "cuLaunchKernelEx") : nullptr;
  }();
  if (!function) check(cudaErrorInsufficientDriver, "looking up cuLaunchKernelEx");
  return reinterpret_cast<decltype(&cuLaunchKernelEx)>(function);
}

void launch(const LoadedKernel& kernel, const Operands& operands, cudaStream_t stream, bool overlap) {
  // Every value is in the low bytes of its slot, whatever its type.
  uint64_t values[kMaxParameters + kMaxHiddenParameters] = {};
  void* pointers[std::size(values)];
  for (size_t i = 0; i < std::size(values); ++i) pointers[i] = &values[i];
  const auto value = [&](const Binding& binding) -> uint64_t {
    return (binding.first < 0 ? 0 : operands[binding.first]) + binding.second;
  };
  std::transform(kernel.parameters.begin(), kernel.parameters.end(), values, value);

  CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const unsigned x = value(kernel.grid[0]), y = value(kernel.grid[1]), z = value(kernel.grid[2]);
  const CUlaunchConfig config = {x, y, z, kernel.threads, 1, 1, kernel.shared_bytes, stream, &early, overlap};
  const CUresult result =
      driver_launch()(&config, reinterpret_cast<CUfunction>(kernel.function), pointers, {});
  check(static_cast<cudaError_t>(result), kernel.name.c_str());  // the two APIs number their errors alike
}

}  // namespace

struct Sequence::Impl {
  std::vector<LoadedKernel> kernels;
  int device;
  Launching launching;
  Replays replays;
};

Sequence::Sequence(std::vector<LoadedKernel> kernels, int device, Launching launching)
    : impl_(new Impl{std::move(kernels), device, launching, {}}) {
  const auto unknown = [](const Binding& binding) {
    return binding.first >= int{std::tuple_size_v<Operands>};
  };
  for (const auto& [name, function, grid, threads, shared_bytes, parameters] : impl_->kernels) {
    if (parameters.size() > kMaxParameters || std::any_of(parameters.begin(), parameters.end(), unknown) ||
        std::any_of(grid.begin(), grid.end(), unknown)) {
      throw std::invalid_argument("whiten: " + name + " has too many parameters or operands");
    }
  }
}

Sequence::~Sequence() = default;

void Sequence::run(const Operands& operands, uintptr_t stream) const {
  const DeviceGuard guard(impl_->device);
  const auto callers = reinterpret_cast<cudaStream_t>(stream);
  const auto enqueue = [&](cudaStream_t target) {
    for (size_t i = 0; i < impl_->kernels.size(); ++i) {
      launch(impl_->kernels[i], operands, target, impl_->launching.overlap && i > 0);
    }
  };
  impl_->launching.replay ? impl_->replays.run(operands, callers, enqueue) : enqueue(callers);
}

}  // namespace whiten
