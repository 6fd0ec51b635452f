// IterNorm when a group has fewer samples than features. The matrices are small enough that PyTorch's cost
// for each operation would be most of the time, so each direction is one call.
#pragma once

#include <cmath>

#include "activations.h"
#include "newton_schulz.h"

namespace whiten::cpu {
namespace {

constexpr int kStrip = 64;  // channels

// One group of a call. Its samples × channels matrices are m × c.
struct Group {
  Group(const SampleSide& call, int64_t index, int threads)
      : m(call.shape.samples()),
        c(call.shape.size),
        index(index),
        threads(threads),
        chain(call.iterates, index, threads),
        Xc{call.Xc + index * m * c, c, 1} {}

  // Calls work(region of the activation, its first column in the group) for each strip of channels.
  template <class Work>
  void for_each_strip(const Work& work) const {
    for_each_item(ceil_div(c, kStrip), m * c > kParallelElements ? threads : 1, [&](int64_t strip) {
      const int64_t left = strip * kStrip;
      work(Region{0, m, index * c + left, static_cast<int>(std::min<int64_t>(kStrip, c - left))}, left);
    });
  }

  int64_t m, c, index;
  int threads;
  Chain chain;
  Matrix Xc;
};

// Calls visit(i, j) for each sample and channel of a strip.
template <class Visit>
void for_each_element(const Region& strip, const Visit& visit) {
  const int samples = strip.samples(), channels = strip.channels;
  for (int64_t i = 0; i < samples; ++i) {
#pragma omp simd
    for (int j = 0; j < channels; ++j) visit(i, j);
  }
}

// Subtracts each channel's mean from a strip, and calls keep(channel of the strip, sum, mean).
template <class Keep>
void centre(float* values, int64_t row, const Region& strip, const Keep& keep) {
  double sums[kStrip] = {};
  float means[kStrip];
  for_each_element(strip, [&](int64_t i, int j) { sums[j] += values[i * row + j]; });
  for (int j = 0; j < strip.channels; ++j) keep(j, sums[j], means[j] = sums[j] / strip.samples());
  for_each_element(strip, [&](int64_t i, int j) { values[i * row + j] -= means[j]; });
}

// Stores M₀ = A, and returns τ. One that overflowed becomes NaN, not an output of zeros.
float normalise(const Group& group, float eps) {
  const Matrix A = group.chain.M[0];
  evaluate_symmetric(A, {1.0f / group.m, {{group.Xc, group.Xc.transposed()}}},
                     {group.m, group.m, group.c, group.threads});
  double trace = 0;
  for (int64_t i = 0; i < group.m; ++i) trace += *A.at(i, i);
  float tau = trace + group.c * double{eps};
  if (!std::isfinite(tau)) tau = NAN;
  for (int64_t i = 0; i < group.m * group.m; ++i) A.data[i] /= tau;  // 1/τ could be denormal
  for (int64_t i = 0; i < group.m; ++i) *A.at(i, i) += eps / tau;
  return tau;
}

void group_forward(const SampleForward& call, const Group& group, Stack squares, Stack samples) {
  const SampleSide& side = call.side;
  const int64_t m = group.m, c = group.c;
  group.for_each_strip([&](const Region& strip, int64_t left) {
    float *const Xc = group.Xc.at(0, left), *const shift = call.shift + strip.first_channel;
    read(group.Xc.from(0, left), call.x, side.shape.inner, strip);
    std::copy_n(Xc, strip.channels, shift);
    for_each_element(strip, [&](int64_t i, int j) { Xc[i * c + j] -= shift[j]; });
    centre(Xc, c, strip, [&](int j, double, float mean) { call.delta[strip.first_channel + j] = mean; });
  });

  const float tau = side.tau[group.index] = normalise(group, call.eps), scale = 1 / std::sqrt(tau);
  const Matrix Z = samples[0], V = samples[1], Y = samples[1];
  evaluate(Z, {0, {}, {{scale, group.Xc}}}, {m, c, 0, group.threads});
  if (call.running_matrix && std::isfinite(tau)) {
    DividedDifference difference(group.chain, call.eps / tau, squares.from(1));
    iterate_chain(group.chain, squares[0], &difference);
    // W = (p I + Zᵀ U Z/m)/√τ is large, and need not exist.
    const float momentum = call.momentum;
    const Matrix running{call.running_matrix + group.index * c * c, c, 1};
    evaluate(V, {scale / m, {{difference.U(), Z}}}, {m, c, m, group.threads});
    Sum blended{momentum, {{Z.transposed(), V}}, {}, momentum * difference.p() * scale};
    if (momentum != 1) blended.addends[0] = {1 - momentum, running};
    evaluate(running, blended, {c, c, m, group.threads}, Symmetric::kProducts);  // a loaded one may not be
    for (int64_t j = group.index * c; j < (group.index + 1) * c; ++j) {
      call.running_mean[j] =
          (1.0 - momentum) * call.running_mean[j] + momentum * (double{call.shift[j]} + call.delta[j]);
    }
  } else {
    iterate_chain(group.chain, squares[0]);
  }

  evaluate(Y, {1, {{group.chain.last_P(), Z}}}, {m, c, m, group.threads});
  group.for_each_strip([&](const Region& strip, int64_t left) {
    const Row weight(side.weight, strip, 1), bias(call.bias, strip);
    float* const y = Y.at(0, left);
    for_each_element(
        strip, [&](int64_t i, int j) { y[i * c + j] = y[i * c + j] * weight.values[j] + bias.values[j]; });
    write(call.y, Y.from(0, left), side.shape.inner, strip);
  });
}

double inner_product(Matrix a, Matrix b, int64_t n) {
  double sums[kLine] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLine <= n * n; i += kLine) {
#pragma omp simd
    for (int j = 0; j < kLine; ++j) sums[j] += double{a.data[i + j]} * b.data[i + j];
  }
  for (; i < n * n; ++i) total += double{a.data[i]} * b.data[i];
  for (const double sum : sums) total += sum;
  return total;
}

void group_backward(const SampleBackward& call, const Group& group, Stack squares, Stack samples) {
  const SampleSide& side = call.side;
  const Chain& chain = group.chain;
  const int64_t m = group.m, c = group.c;
  const float tau = side.tau[group.index], scale = 1 / std::sqrt(tau);
  const Matrix G = samples[0], dX = samples[1];
  group.for_each_strip([&](const Region& strip, int64_t left) {
    read(G.from(0, left), call.dy, side.shape.inner, strip);
    centre(G.at(0, left), c, strip,
           [&](int j, double sum, float) { call.dbias[strip.first_channel + j] = sum; });
  });

  evaluate(dX, {scale, {{chain.last_P(), G}}}, {m, c, m, group.threads});
  group.for_each_strip([&](const Region& strip, int64_t left) {
    const Row weight(side.weight, strip, 1);
    float *const g = G.at(0, left), *const whitened = dX.at(0, left), *const Xc = group.Xc.at(0, left);
    double dweight[kStrip] = {};  // colsum(dY ⊙ W Xc), as W is symmetric
    for_each_element(strip, [&](int64_t i, int j) {
      dweight[j] += whitened[i * c + j] * Xc[i * c + j];
      whitened[i * c + j] *= weight.values[j];
      g[i * c + j] *= weight.values[j];
    });
    std::copy_n(dweight, strip.channels, call.dweight + strip.first_channel);
  });
  if (!call.dx.data) return;

  const Matrix S = squares[0], B = squares[1], H = squares[2];
  evaluate(H, {0.5f * scale, {{G, group.Xc.transposed()}}}, {m, m, c, group.threads});
  add_transpose(S, H, chain.square);
  chain_tangent(chain, B, S, squares.from(2));
  const float on_diagonal = -inner_product(B, chain.M[0], m) - 0.5 * inner_product(S, chain.last_P(), m);
  // B takes one 1/√τ and the product the other, since m·τ can overflow.
  evaluate(B, {0, {}, {{2 * scale / m, B}}, 2 * scale / m * on_diagonal}, chain.square);
  evaluate(dX, {scale, {{B, group.Xc}}, {{1, dX}}}, {m, c, m, group.threads});
  group.for_each_strip(
      [&](const Region& strip, int64_t left) { write(call.dx, dX.from(0, left), side.shape.inner, strip); });
}

template <class Call, void (*kGroupStep)(const Call&, const Group&, Stack, Stack), int kSquares>
void sample_side(const Call& call, int threads) {
  const int64_t groups = call.side.shape.groups, m = call.side.shape.samples(), c = call.side.shape.size;
  const Scratch squares(groups, kSquares, m, m), samples(groups, 2, m, c);
  for_each_group(groups, m * c * c, threads, [&](int64_t group, int threads) {
    kGroupStep(call, Group(call.side, group, threads), squares.of(group), samples.of(group));
  });
}

constexpr auto sample_forward = sample_side<SampleForward, group_forward, 1 + DividedDifference::kScratch>;
constexpr auto sample_backward = sample_side<SampleBackward, group_backward, 2 + kTangentScratch>;

}  // namespace
}  // namespace whiten::cpu
