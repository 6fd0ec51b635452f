// The coupled Newton-Schulz recurrence, its divided difference and its tangent. See docs/algebra.md.
#pragma once

#include "products.h"

namespace whiten::cpu {
namespace {

// One group's iterates.
struct Chain {
  Chain(const Iterates& iterates, int64_t group, int threads)
      : T(iterates.T),
        M{iterates.M + group * iterates.n * iterates.n, iterates.n,
          iterates.groups * iterates.n * iterates.n},
        P{iterates.P + group * iterates.n * iterates.n, M.columns, M.step},
        square{iterates.n, iterates.n, iterates.n, threads} {}

  Matrix last_P() const { return P[std::max(T, 1) - 1]; }

  int T;
  Stack M, P;
  Job square;
};

// P_T = p I + (A − eI) U. Uₖ₊₁ = rₖ Uₖ − 0.5 Eₖ with Eₖ = Pₖ Dₖ is one product a step, where U and D take
// two.
class DividedDifference {
 public:
  static constexpr int kScratch = 4;

  // Takes the first step, from U₀ = 0 and E₀ = I, unless T = 0.
  DividedDifference(const Chain& chain, float e, Stack scratch)
      : a_(e),
        p_(chain.T ? r() : 1),
        U_(scratch[0]),
        E_(scratch[1]),
        next_E_(scratch[2]),
        ratio_(scratch[3]) {
    evaluate(U_, {0, {}, {{0, chain.M[0]}}, chain.T ? -0.5f : 0}, chain.square);
  }

  void step(const Chain& chain, int k, Matrix Q) {
    // Eₖ₊₁/Eₖ = (1.5 I − 0.5 M)(r² I + (0.25 a − 1.5) M + 0.25 Q), whose M³ is at hand in the next M.
    const float a = a_, r2 = r() * r();
    const float of_Q = 0.375f - 0.125f * a, of_M = 0.375f * a - 0.5f * r2 - 1.125f;
    const Sum ratio{0, {}, {{of_Q, Q}, {of_M, chain.M[k]}, {-0.5f, chain.M[k + 1]}}, 1.5f * r2};
    evaluate(k ? ratio_ : next_E_, ratio, chain.square);
    if (k) evaluate_symmetric(next_E_, {1, {{E_, ratio_}}}, chain.square);
    std::swap(E_, next_E_);
    a_ *= r() * r();
    p_ *= r();
    evaluate(U_, {0, {}, {{static_cast<float>(r()), U_}, {-0.5f, E_}}}, chain.square);
  }

  float p() const { return p_; }
  Matrix U() const { return U_; }

 private:
  double r() const { return 1.5 - 0.5 * a_; }

  double a_, p_;
  Matrix U_, E_, next_E_, ratio_;
};

// Fills the iterates from M[0]. Q is scratch memory.
void iterate_chain(const Chain& chain, Matrix Q, DividedDifference* difference = nullptr) {
  const auto& [T, M, P, square] = chain;
  evaluate(P[0], {0, {}, {{T ? -0.5f : 0, M[0]}}, T ? 1.5f : 1}, square);
  for (int k = 0; k + 1 < T; ++k) {
    evaluate_symmetric(Q, {1, {{M[k], M[k]}}}, square);
    evaluate_symmetric(M[k + 1], {0.25f, {{Q, M[k]}}, {{2.25f, M[k]}, {-1.5f, Q}}}, square);
    evaluate_symmetric(P[k + 1], {-0.5f, {{P[k], M[k + 1]}}, {{1.5f, P[k]}}}, square);
    if (difference) difference->step(chain, k, Q);
  }
}

constexpr int kTangentScratch = 4;

// dP = Ṗ_T for Ṁ₀ = S.
void chain_tangent(const Chain& chain, Matrix dP, Matrix S, Stack scratch) {
  const auto& [T, M, P, square] = chain;
  const Matrix F = scratch[0], dQ = scratch[1], next_dM = scratch[2];
  Matrix dM = S, next_dP = scratch[3];
  if (T > 1 && T % 2 == 0) std::swap(dP, next_dP);  // so that the last one is the caller's

  evaluate(dP, {0, {}, {{T ? -0.5f : 0, S}}}, square);
  for (int k = 0; k + 1 < T; ++k) {
    // With F = Ṁ M: Q̇ = F + Fᵀ, and Q̇ M + Q Ṁ = F M + M Q̇, which needs no Q.
    evaluate(F, {1, {{dM, M[k]}}}, square);
    add_transpose(dQ, F, square);
    evaluate_symmetric(next_dM, {0.25f, {{F, M[k]}, {M[k], dQ}}, {{2.25f, dM}, {-1.5f, dQ}}}, square);
    dM = next_dM;
    evaluate_symmetric(next_dP, {-0.5f, {{dP, M[k + 1]}, {P[k], dM}}, {{1.5f, dP}}}, square);
    std::swap(dP, next_dP);
  }
}

void iterate(const Iterates& call, int threads) {
  const Scratch Q(call.groups, 1, call.n, call.n);
  for_each_group(call.groups, call.n * call.n * call.n, threads, [&](int64_t group, int threads) {
    iterate_chain(Chain(call, group, threads), Q.of(group)[0]);
  });
}

void tangent(const Tangent& call, int threads) {
  const int64_t groups = call.iterates.groups, n = call.iterates.n;
  const Scratch scratch(groups, kTangentScratch, n, n);
  const Stack S{call.S, n, n * n}, dP{call.dP, n, n * n};
  for_each_group(groups, n * n * n, threads, [&](int64_t group, int threads) {
    chain_tangent(Chain(call.iterates, group, threads), dP[group], S[group], scratch.of(group));
  });
}

}  // namespace
}  // namespace whiten::cpu
