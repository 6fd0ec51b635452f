// What both extensions are told of a call: which stages to run, and which solver they have fused.
#pragma once

namespace whiten {

// The bits of `Stage` in whiten/_core/stages.py. One native call runs any neighbouring ones.
enum Stage {
  kMoments = 1 << 0,
  kSolve = 1 << 2,
  kReadRunning = 1 << 3,
  kApply = 1 << 4,
  kGradActivation = 1 << 5,
  kGradMoments = 1 << 6,
  kGradAffine = 1 << 8,
  kGradSolve = 1 << 9,
  kGradApply = 1 << 10,
};

// The values of `Fused` in whiten/_backends/fused.py.
enum class Solver {
  kRunning,       // none: the statistics are the buffers
  kElsewhere,     // one that PyTorch runs, between two native calls; it saves W and gives a full B
  kNewtonSchulz,  // saves τ, M and P
  kStandardise,   // SWBN with its matrix held; it and the next two save W and s, and B is diagonal
  kKl,
  kFrobenius,
};

constexpr int kMostSteps = 20;

// P ← a P − b P M, and M ← a² M − 2ab M² + b² M³.
struct Step {
  float a, b;
};

}  // namespace whiten
