// Launches kernels that Triton has compiled and loaded, all in one call from Python.
#pragma once

#include "plan.h"

namespace whiten {

// The value of a parameter or of a grid's length is that of an operand plus a constant, or the constant alone
// if the operand is -1.
using Binding = std::pair<int, int64_t>;

struct LoadedKernel {
  std::string name;
  uintptr_t function;  // a CUfunction, which must outlive the sequence
  std::array<Binding, 3> grid;
  unsigned threads, shared_bytes;
  std::vector<Binding> parameters;
};

class Sequence {
 public:
  Sequence(std::vector<LoadedKernel> kernels, int device, Launching launching);
  ~Sequence();

  void run(const Operands& operands, uintptr_t stream) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace whiten
