// What the CPU kernels compute. kernels.cpp is compiled once for each instruction set, and fills one table.
#pragma once

#include <cstdint>

namespace whiten::cpu {

constexpr int kWidestGroup = 128;  // for `moments` and `apply`; wider ones are ordinary matrix products

// Three strides, in floats: (outer, channels, inner) of an activation, or (groups, rows, columns) of a batch
// of matrices. An absent one has no data.
struct Array {
  float* data;
  int64_t strides[3];
};

// Sample s of an activation is (s / inner, s % inner).
struct Shape {
  int64_t outer, inner, groups, size;

  int64_t samples() const { return outer * inner; }
  int64_t channels() const { return groups * size; }
};

// With X = x − shift, and Y = y or else X: XᵀY for each group, then sum(X) and sum(Y) as two more rows.
struct Moments {
  Shape shape;
  Array x, y;
  const float* shift;  // one for each channel
  double* sums;        // (groups, size + 2, size)
};

// out = X x_matrix + X ⊙ x_scale + y y_matrix + offset, with X = x − shift. Either matrix may be absent.
struct Apply {
  Shape shape;
  Array out, x, x_matrix, y, y_matrix;
  const float *shift, *x_scale, *offset;  // one for each channel; x_scale may be null
};

// total ← β total + α (a[0] b[0] + a[1] b[1]). The second pair may be absent. Rows of `total` are contiguous.
struct Products {
  int64_t groups, rows, columns, depth;
  float beta, alpha;
  bool symmetric;  // the sum of products is, so only one triangle of it is computed
  Array total, a[2], b[2];
};

// Each gives the same bits whenever it is given the same number of threads.
struct Kernels {
  void (*moments)(const Moments&, int threads);
  void (*apply)(const Apply&, int threads);
  void (*products)(const Products&, int threads);
};

// By the number of floats in a vector.
extern const Kernels kKernels4, kKernels8, kKernels16;

}  // namespace whiten::cpu
