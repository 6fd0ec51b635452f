// The argument that every kernel takes, and the steps that make up a backward.
//
//   feature side:  (activation.cu →) moments.cu → solve_small.cu, or solve.cu (→ solve_tiled.cu) → apply.cu
//   sample side:   sample_side.cu → solve_tiled.cu → sample_side.cu
#pragma once

#include "device.cuh"
#include "plan.h"
#include "queue.cuh"

namespace whiten {

constexpr int kTile =
    64;  // channels or samples in a streamed tile, and the largest group solved by one block

// A block's share of the moments: a tile of C, then the sums of dY, then those of Xc.
constexpr int kPartialSize = (kTile + 2) * kTile;

struct Tensor {
  void* data;
  int64_t outer, channel, inner;  // strides
  bool vectorised;                // whether 16-byte pieces are contiguous and aligned
};

struct Parameter {
  void* data;
  Dtype dtype;
};

// What the forward saved; see `Recipe.state` in whiten/_core/problem.py.
struct State {
  const float *shift, *delta, *count, *K, *tau, *M, *P, *Q, *W, *s;
};

struct Moments {
  float* C;       // (G, c, c): Xcᵀ dY
  float* dy_sum;  // (C)
  float* x_sum;   // (C): the sum of Xc, which over all ranks is only the rounding error of the mean
};

struct Scratch {
  float* partials;       // one share per block, of the moments or of the sample side's S
  Moments local, total;  // of this rank, and of all ranks; one and the same unless they are exchanged
  float* dy_mean;        // (C)
  float* offset;         // (C): mean(dY) Kᵀ
  float* H;              // (G, c, c): C Γᵀ, for Newton-Schulz with a dense weight
  float* B;              // (G, ld, ld), or SWBN's diagonal as (C)

  // The tiled solver's matrices, each (G, ld, ld). The tangents Ṁₖ and Ṗₖ alternate between two.
  float *S, *dQ, *dM[2], *dP[2];
  float* traces;  // (G, upper tiles): the terms of -2 τ dτ

  // The sample side's centred dY, G = dYc γ and V = P_T dYc/√τ, each (G, ld, width). Until V is
  // written, its place holds the gated dY.
  float *dYc, *G, *V;
  float* dweight_parts;  // (G, ld / tile, width)
};

struct Call {
  Solver solver;
  Activation activation;
  Dtype dtype;
  int T;
  Step steps[kMostSteps];
  int groups, channels;
  Divisor size, inner;
  int samples;  // on this rank
  int ld, width;
  bool needs_dx, needs_dweight, needs_dbias;
  bool dense_affine;
  bool batch_centred;  // whether `total.x_sum` covers just the samples that the mean was taken over

  // A band is a run of channels that depends on no other: one large group, which is `chunks` tiles wide, or
  // as many small groups as fit into one tile.
  int band_size, bands, chunks;
  int moment_splits, apply_splits;  // blocks that share the samples of one tile, or the depth of one sum
  int tile;                         // of the tiled solver

  Tensor dy, x, dx;
  Tensor gated;  // dY ⊙ act'(z), with the strides of dx
  Parameter weight, bias, dweight, dbias;
  State state;
  Scratch scratch;

  __host__ __device__ bool iterated() const { return solver == Solver::kNewtonSchulz; }
  __host__ __device__ bool diagonal_B() const { return solver >= Solver::kStandardise; }
  __host__ __device__ bool full_B() const { return solver != Solver::kRunning && !diagonal_B(); }
  __host__ __device__ bool tiled() const { return size.value > kTile; }
  __host__ __device__ bool channels_last() const { return inner.value == 1; }
  __host__ __device__ int sample_tiles() const { return static_cast<int>(ceil_div<int64_t>(samples, kTile)); }
  __host__ __device__ int upper_tiles() const { return (ld / tile) * (ld / tile + 1) / 2; }
  __host__ __device__ int64_t matrix_size() const { return int64_t{ld} * ld; }
  __host__ __device__ int64_t stack_size() const { return groups * matrix_size(); }

  // The state holds M₀ and Q₀ first, but P₁, unless T = 0.
  __host__ __device__ const float* M(int k) const { return state.M + k * stack_size(); }
  __host__ __device__ const float* Q(int k) const { return state.Q + k * stack_size(); }
  __host__ __device__ const float* P(int k) const { return state.P + (k > 0 ? k - 1 : 0) * stack_size(); }

  // A diagonal weight. A dense one goes into `scratch.H` instead.
  __device__ float gamma(int channel) const {
    return weight.data && !dense_affine ? load_as_float(weight.data, weight.dtype, channel) : 1.0f;
  }

  __device__ float beta(int channel) const {
    return bias.data ? load_as_float(bias.data, bias.dtype, channel) : 0.0f;
  }
};

// Blocks of a streaming kernel on a multiprocessor: one multiplies while the other moves data.
constexpr int kResidentStreamBlocks = 2;

void enqueue_gate(const Call& call, Queue& queue);
void enqueue_moments(const Call& call, bool gates, Queue& queue);
void enqueue_solve(const Call& call, Queue& queue);
void enqueue_small_solve(const Call& call, Queue& queue);
void enqueue_apply(const Call& call, Queue& queue);
void enqueue_sample_side(const Call& call, Queue& queue);

// From S to B, except for the multiple of I, which is left as terms in `traces`.
void enqueue_tangent_chain(const Call& call, Queue& queue);
void enqueue_trace_term(const Call& call, Queue& queue);

}  // namespace whiten
