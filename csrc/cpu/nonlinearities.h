// ReLU and SiLU, and their derivatives. Both pass NaN on, as PyTorch's do.
#pragma once

#include <initializer_list>

#include "panels.h"

namespace whiten::cpu {
namespace {

inline Vector relu(Vector z) { return z < 0 ? Vector{} : z; }

// exp(−|z|), to about one rounding, and zero where that would be denormal.
inline Vector decay(Vector z) {
  constexpr float kLeast = -87, kRounder = 0x1.8p23f, kLog2e = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // a multiple of the first is exact
  const Vector x = z < 0 ? z : -z;
  const Vector rounded = x * kLog2e + kRounder, n = rounded - kRounder;  // n is in the low bits of `rounded`
  const Vector r = (x - n * kLn2High) - n * kLn2Low;
  Vector series = r * (1.0f / 5040) + 1.0f / 720;
#pragma GCC unroll 6
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Vector two_to_n = reinterpret_cast<Vector>((reinterpret_cast<Bits>(rounded) + 127) << 23);
  return x < kLeast ? Vector{} : series * two_to_n;
}

inline Vector silu(Vector z) {
  const Vector t = decay(z);
  return (z < 0 ? z * t : z) / (1 + t);
}

// dy ⊙ act′(z).
template <Nonlinearity kKind>
inline Vector gate(Vector dy, Vector z) {
  if (kKind == Nonlinearity::kRelu) return z <= 0 ? Vector{} : dy;
  const Vector t = decay(z), larger = 1 / (1 + t), smaller = t * larger;  // σ(|z|) and σ(−|z|)
  return dy * ((z < 0 ? smaller : larger) + z * smaller * larger);
}

// Calls work(the kind, as a constant). It is not kNone.
template <class Work>
void with_kind(Nonlinearity kind, const Work& work) {
  if (kind == Nonlinearity::kRelu) return work(std::integral_constant<Nonlinearity, Nonlinearity::kRelu>());
  work(std::integral_constant<Nonlinearity, Nonlinearity::kSilu>());
}

// In place, on contiguous rows, up to a whole number of vectors.
void activate(Nonlinearity kind, Matrix z, int rows, int columns) {
  if (kind == Nonlinearity::kNone) return;
  with_kind(kind, [=](auto kind) {
    for (int i = 0; i < rows; ++i) {
      float* const row = z.data + i * z.row;
      for (int j = 0; j < columns; j += kLanes)
        store(row + j, kind() == Nonlinearity::kRelu ? relu(load(row + j)) : silu(load(row + j)));
    }
  });
}

}  // namespace
}  // namespace whiten::cpu
