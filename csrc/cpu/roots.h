// Matrix roots from their eigenpairs, and their gradients. See whiten/_linalg/spectral.py.
#pragma once

#include <cmath>

#include "products.h"

namespace whiten::cpu {
namespace {

float pth_root(float value, int p) { return p == 2 ? std::sqrt(value) : std::pow(double{value}, 1.0 / p); }

// With r = λ^(1/p), those are 1/(rᵢ + rⱼ) for the root, and −1/(rᵢ rⱼᵖ + … + rᵢᵖ rⱼ) for an inverse root.
void times_divided_differences(Matrix R, const float* values, int64_t n, int degree, float* scratch) {
  const int p = std::abs(degree);
  float *const r = scratch, *const divisor = r + n, *const power = divisor + n;
  for (int64_t j = 0; j < n; ++j) r[j] = pth_root(values[j], p);
  for (int64_t i = 0; i < n; ++i) {
    const float own = r[i];
    float* const row = R.at(i, 0);
#pragma omp simd
    for (int64_t j = 0; j < n; ++j) divisor[j] = power[j] = degree < 0 ? -own * r[j] : 1;
    for (int k = 1; k < p; ++k) {
#pragma omp simd
      for (int64_t j = 0; j < n; ++j) divisor[j] = divisor[j] * own + (power[j] *= r[j]);
    }
#pragma omp simd
    for (int64_t j = 0; j < n; ++j) row[j] /= divisor[j];
  }
}

// Qᵀ R Q. R is diagonal for the root, and Q sym(gradient) Qᵀ times the divided differences for its gradient.
// Small matrices are copied into rows of whole vectors, which the tiles take where they lie.
void one_root(const Roots& call, int64_t index, Stack scratch, int threads) {
  const int64_t n = call.n;
  const bool small = n <= kLargestInPlace;
  const auto own = [&](float* matrices) { return Matrix{matrices + index * n * n, n, 1}; };
  const auto staged = [&](Matrix matrix, int k) {
    return small ? copy(scratch[k], matrix, n, n), scratch[k] : matrix;
  };
  const float* const values = call.values + index * n;
  const Matrix Q = staged(own(call.Q), 1), R = small ? scratch[2] : own(call.out), RQ = scratch[0];
  const auto product = [&](Matrix out, Matrix a, Matrix b, bool symmetric) {
    if (!small) return evaluate(out, {1, {{a, b}}}, {n, n, n, threads}, symmetric);
    multiply(out, {1, {{a, b}}}, {int(n), int(n), int(n), symmetric});
    if (symmetric) mirror_upper_triangle(out, n);
  };
  if (call.gradient) {
    const Matrix G = own(call.gradient), QS = RQ;
    copy(R, G.transposed(), n, n);
    for_each_entry(n, [&](int64_t i, int64_t j) { R.at(i, 0)[j] = 0.5f * (R.at(i, 0)[j] + G.at(i, 0)[j]); });
    product(QS, Q, R, false);
    product(R, QS, staged(Q.transposed(), 3), true);
    times_divided_differences(R, values, n, call.degree, QS.data);
    product(RQ, R, Q, false);
  } else {
    for (int64_t i = 0; i < n; ++i) {
      const float r = pth_root(values[i], std::abs(call.degree)), root = call.degree < 0 ? 1 / r : r;
#pragma omp simd
      for (int64_t j = 0; j < scratch.columns; ++j) RQ.at(i, 0)[j] = root * Q.at(i, 0)[j];
    }
  }
  product(R, Q.transposed(), RQ, true);
  if (small) copy(own(call.out), R, n, n);
}

void roots(const Roots& call, int threads) {
  const int64_t n = call.n, products = n * n * n, matrices = n <= kLargestInPlace ? 4 : 1;
  const int64_t row = n <= kLargestInPlace ? round_up(n, kLanes) : n,
                run = ceil_div(kParallelElements, products);
  for_each_group(ceil_div(call.count, run), products, threads, [&](int64_t item, int threads) {
    const Scratch scratch(1, matrices, n, row);
    if (row > n) std::fill_n(scratch.of(0).data, matrices * n * row, 0.0f);
    for (int64_t index = item * run; index < std::min((item + 1) * run, call.count); ++index)
      one_root(call, index, scratch.of(0), threads);
  });
}

}  // namespace
}  // namespace whiten::cpu
