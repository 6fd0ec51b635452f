// What the CPU kernels compute. kernels.cpp is compiled once for each instruction set, and fills one table.
#pragma once

#include <cstdint>

namespace whiten::cpu {

constexpr int kWidestGroup = 128;  // for `moments` and `apply`; BLAS serves wider ones as well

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

// out = X x_matrix + X ⊙ x_scale + y y_matrix + offset, with X = x − shift. One of X's factors at most.
struct Apply {
  Shape shape;
  Array out, x, x_matrix, y, y_matrix;
  const float *shift, *x_scale, *offset;  // one for each channel; x_scale may be null
};

// M[k] = Mₖ and P[k] = Pₖ₊₁. Both are contiguous, (max(T, 1), groups, n, n), and so are the matrices below.
struct Iterates {
  int T;
  int64_t groups, n;
  float *M, *P;
};

// dP = Ṗ_T for Ṁ₀ = S.
struct Tangent {
  Iterates iterates;
  float *S, *dP;
};

// IterNorm on m × m matrices: what its two directions share. Vectors have one number for each channel.
struct SampleSide {
  Shape shape;
  Iterates iterates;
  float *Xc, *tau;      // (groups, m, size) and (groups)
  const float* weight;  // may be null
};

struct SampleForward {
  SampleSide side;
  Array x, y;
  const float* bias;  // may be null
  float *shift, *delta;
  float *running_mean, *running_matrix;  // both may be null
  float eps, momentum;
};

struct SampleBackward {
  SampleSide side;
  Array dy, dx;  // dx may be absent
  float *dweight, *dbias;
};

// Each gives the same bits whenever it is given the same number of threads.
struct Kernels {
  void (*moments)(const Moments&, int threads);
  void (*apply)(const Apply&, int threads);
  void (*iterate)(const Iterates&, int threads);  // fills them from M[0]
  void (*tangent)(const Tangent&, int threads);
  void (*sample_forward)(const SampleForward&, int threads);
  void (*sample_backward)(const SampleBackward&, int threads);
};

// By the number of floats in a vector.
extern const Kernels kKernels4, kKernels8, kKernels16;

}  // namespace whiten::cpu
