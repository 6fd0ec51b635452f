// The backward as the host sees it. Nothing here needs a CUDA or a PyTorch header.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "../stages.h"

namespace whiten {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };
enum class Activation { kNone, kRelu, kSilu };

using Strides = std::array<int64_t, 3>;  // of (outer, channels, inner), in elements

// What changes from call to call: addresses, sizes, and the bits of numbers. Unused ones are zero.
using Operands = std::array<uint64_t, 40>;

// How a series of kernels reaches the GPU.
struct Launching {
  bool overlap;  // whether each may start before the last has ended; see `can_overlap`
  bool replay;   // whether the series becomes a CUDA graph when its operands recur
};

// What may differ between the calls of one problem.
struct Geometry {
  int outer, inner;
  Strides dy_strides, x_strides, dx_strides;
};

// Everything that stays the same from call to call. The names follow whiten/_core/problem.py.
struct Spec {
  Solver solver;
  Activation activation;
  std::vector<Step> steps;
  int groups, size;
  Geometry geometry;
  int ld, width;
  bool sample_side, synchronised, dense_affine;
  bool needs_dx, needs_dweight, needs_dbias;
  Dtype dtype, weight_dtype, bias_dtype;
  std::map<std::string, int64_t> state;  // where each section starts, in floats
  int device, multiprocessors;
  int tile;  // of the tiled solver, 32 or 64; 0 leaves the choice to the plan
  Launching launching;
};

// Device addresses. Zero stands for a tensor that is absent or not needed.
struct Addresses {
  uintptr_t dy, x, weight, bias, state, scratch, dx, dweight, dbias;
  uintptr_t gated;  // for dY ⊙ act'(z). It has the strides of dx, and for small groups may be dx itself.
};

using Launch = std::tuple<std::string, int64_t, int, size_t>;  // kernel, blocks, threads, shared bytes
using Span = std::pair<int64_t, int64_t>;                      // start and length, in floats

class Plan {
 public:
  explicit Plan(const Spec& spec);
  Plan(const Plan& sibling, const Geometry& geometry);  // which launches the same kernels, on other grids
  ~Plan();

  // Enqueues kernels and nothing else, so it is safe while the stream is being captured.
  void run(const Addresses& addresses, uintptr_t stream, int stages) const;

  const std::map<std::string, Span>& scratch_sections() const;
  int64_t scratch_size() const;  // in floats

 private:
  friend std::vector<Launch> rehearse(const Spec& spec);
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// The launches of a whole backward. Needs no GPU.
std::vector<Launch> rehearse(const Spec& spec);

std::vector<std::string> architectures();

// That which the driver supports, or zero without one, and that of the compiler: 12080 for 12.8.
std::pair<int, int> cuda_versions();

// Sets this thread's cudaStreamCaptureMode, and returns the one that it had.
int exchange_capture_mode(int mode);

// Empty if the kernels can run on the device, and otherwise CUDA's reason. Launches nothing.
std::string probe(int device);

// Whether the device, the driver and the code that was built for them all have dependent launches.
bool can_overlap(int device);

}  // namespace whiten
