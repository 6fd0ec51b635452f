// The coupled Newton-Schulz recurrence and its tangent. See docs/algebra.md.
#pragma once

#include "products.h"

namespace whiten::cpu {
namespace {

// One group's iterates: M[k] = Mₖ and P[k] = Pₖ₊₁. Where a polynomial of `*products` products has taken the
// steps' place, only the first M and the last P are those; see polynomial.h.
struct Chain {
  Chain(const Layer& layer, float* state, int64_t group, int threads)
      : T(layer.T),
        steps(layer.steps),
        polynomials(layer.polynomials),
        products(state + layer.products + group),
        M{state + layer.M + group * layer.side * layer.side, layer.side,
          layer.shape.groups * layer.side * layer.side},
        P{M.data + (layer.P - layer.M), M.columns, M.step},
        square{layer.side, layer.side, layer.side, threads} {}

  Matrix last_P() const { return P[std::max(T, 1) - 1]; }
  Step first_step() const { return T ? steps[0] : Step{1, 0}; }  // which leaves P₀ = I

  int T;
  const Step* steps;
  const Polynomial* polynomials;
  float* products;
  Stack M, P;
  Job square;
};

// Fills the iterates from M[0]. Q comes as M[0]² if there are two steps or more, and is overwritten.
void take_steps(const Chain& chain, Matrix Q) {
  const auto& [T, steps, polynomials, products, M, P, square] = chain;
  evaluate(P[0], {1, {}, {{-chain.first_step().b, M[0]}}}, square);
  add_to_diagonal(P[0], square.rows, chain.first_step().a);
  for (int k = 0; k + 1 < T; ++k) {
    const auto [a, b] = steps[k];
    if (k > 0) evaluate_symmetric(Q, {1, {{M[k], M[k]}}}, square);
    evaluate_symmetric(M[k + 1], {b * b, {{Q, M[k]}}, {{a * a, M[k]}, {-2 * a * b, Q}}}, square);
    evaluate_symmetric(P[k + 1], {-steps[k + 1].b, {{P[k], M[k + 1]}}, {{steps[k + 1].a, P[k]}}}, square);
  }
}

constexpr int kStepsTangentScratch = 4;

// dP = Ṗ_T for Ṁ₀ = S.
void tangent_of_steps(const Chain& chain, Matrix dP, Matrix S, Stack scratch) {
  const auto& [T, steps, polynomials, products, M, P, square] = chain;
  const Matrix F = scratch[0], dQ = scratch[1], next_dM = scratch[2];
  Matrix dM = S, next_dP = scratch[3];
  if (T > 1 && T % 2 == 0) std::swap(dP, next_dP);  // so that the last one is the caller's

  evaluate(dP, {1, {}, {{-chain.first_step().b, S}}}, square);
  for (int k = 0; k + 1 < T; ++k) {
    const auto [a, b] = steps[k];
    const Step next = steps[k + 1];
    // With F = Ṁ M: Q̇ = F + Fᵀ, and Q̇ M + Q Ṁ = F M + M Q̇, which needs no Q.
    evaluate(F, {1, {{dM, M[k]}}}, square);
    add_transpose(dQ, F, square);
    evaluate_symmetric(next_dM, {b * b, {{F, M[k]}, {M[k], dQ}}, {{a * a, dM}, {-2 * a * b, dQ}}}, square);
    dM = next_dM;
    evaluate_symmetric(next_dP, {-next.b, {{dP, M[k + 1]}, {P[k], dM}}, {{next.a, dP}}}, square);
    std::swap(dP, next_dP);
  }
}

}  // namespace
}  // namespace whiten::cpu
