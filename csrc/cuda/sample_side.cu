// Moments and apply for Newton-Schulz's sample side, where m < c and the solver's matrices are m × m.
//
//   S = (G Xcᵀ + Xc Gᵀ)/(2√τ)      V = P_T dYc/√τ      dX = V γ + B Xc      dγ = colsum(V ⊙ Xc)
//
// V does not depend on the chain, so it shares a launch with S, which alone would leave most of the GPU idle.
#include "activation.cuh"
#include "matrix_tile.cuh"

namespace whiten {
namespace {

constexpr int kCentreColumns = 8;  // for one block

// Where a tile of a (G, ld, width) array lies.
struct WideTile {
  int top, left, group;
  int64_t column_start, corner;

  __device__ WideTile(const Call& call, int index) {
    left = peel(index, call.width / call.tile) * call.tile;
    group = peel(index, call.groups);
    top = index * call.tile;
    column_start = int64_t{group} * call.ld * call.width + left;
    corner = column_start + int64_t{top} * call.width;
  }

  // The product of a (G, ld, ld) array and a (G, ld, width) one.
  __device__ Sum product(const Call& call, const float* square, const float* wide) const {
    const Term term = {square + group * call.matrix_size() + int64_t{top} * call.ld, wide + column_start};
    return {term, term, 1, call.ld, call.ld, call.width};
  }
};

// A tile of dY ⊙ act'(z), with z = P_T Xc γ/√τ + β. Its padding is left unwritten.
template <int kSize>
__global__ void __launch_bounds__(kMatrixThreads, MatrixTile<kSize>::kResidentBlocks)
    sample_gate_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  const WideTile at(call, blockIdx.x);
  MatrixTile<kSize> white;
  float scale;
  white.template add<Depth::kAlongRows, Depth::kDownColumns>(
      at.product(call, call.P(call.T), call.state.K),
      [&] { scale = 1.0f / sqrtf(call.state.tau[at.group]); });

#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int j = at.left + white.column() + e, channel = at.group * call.size.value + j;
    if (j >= call.size.value) break;
    const float gamma = call.gamma(channel), beta = call.beta(channel);
#pragma unroll
    for (int q = 0; q < white.kQuads; ++q) {
      const int sample = at.top + white.row(q);
      if (sample >= call.samples) break;
      const int64_t offset = sample_offset(call, call.dy, sample) + channel * call.dy.channel;
      const float z = white.quads[q][e] * scale * gamma + beta;
      call.scratch.V[at.corner + white.row(q) * call.width + white.column() + e] =
          gated(call.activation, z, load_as_float(call.dy.data, call.dtype, offset));
    }
  }
}

// dβ, and dYc and G as padded float32 matrices.
template <class Element>
__global__ void __launch_bounds__(kMatrixThreads) centre_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  constexpr int kRowStep = kMatrixThreads / kCentreColumns;
  int index = blockIdx.x;
  const int j = peel(index, call.width / kCentreColumns) * kCentreColumns + threadIdx.x % kCentreColumns;
  const int group = index, channel = group * call.size.value + j, first = threadIdx.x / kCentreColumns;
  const bool exists = j < call.size.value;
  const int samples = exists ? call.samples : 0;
  const auto dy = [&](int i) {
    if (call.activation != Activation::kNone)
      return call.scratch.V[(int64_t{group} * call.ld + i) * call.width + j];
    const int64_t offset = sample_offset(call, call.dy, i) + channel * call.dy.channel;
    return load_as_float(call.dy.data, Format<Element>::kDtype, offset);
  };

  const float gamma = exists ? call.gamma(channel) : 0.0f;
  float sum = 0.0f;
#pragma unroll 8
  for (int i = first; i < samples; i += kRowStep) sum += dy(i);
  sum = block_sum<kCentreColumns>(sum, &shared_as<float>());
  if (call.needs_dbias && exists && first == 0)
    store_from_float(call.dbias.data, call.dbias.dtype, channel, sum);

  const float mean = sum / *call.state.count;
  for (int top = first; top < call.ld; top += 8 * kRowStep) {
    float centred[8];  // all loads come before the stores, which might alias them for all the compiler knows
#pragma unroll
    for (int r = 0; r < 8; ++r)
      centred[r] = top + r * kRowStep < samples ? dy(top + r * kRowStep) - mean : 0.0f;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      if (top + r * kRowStep >= call.ld) break;
      const int64_t at = (int64_t{group} * call.ld + top + r * kRowStep) * call.width + j;
      call.scratch.dYc[at] = centred[r];
      call.scratch.G[at] = centred[r] * gamma;
    }
  }
}

// A tile of S, or of one of `moment_splits` matrices that add up to it.
template <int kSize>
__device__ __forceinline__ void write_S(const Call& call, int index) {
  const UpperTile at(peel(index, call.upper_tiles()), kSize);
  const int group = peel(index, call.groups), split = index, steps = call.width / kTile;
  const int begin = steps * split / call.moment_splits * kTile,
            end = steps * (split + 1) / call.moment_splits * kTile;
  const int64_t start = int64_t{group} * call.ld * call.width + begin;
  const int64_t rows = start + int64_t{at.top} * call.width, columns = start + int64_t{at.left} * call.width;
  const float *G = call.scratch.G, *Xc = call.state.K;

  MatrixTile<kSize> S;
  float scale;
  S.template add<Depth::kAlongRows, Depth::kAlongRows>(
      {{G + rows, Xc + columns}, {Xc + rows, G + columns}, 2, end - begin, call.width, call.width},
      [&] { scale = 0.5f / sqrtf(call.state.tau[group]); });
  S.assign([&](int q, int e) { return S.quads[q][e] * scale; });
  float* out = call.moment_splits > 1 ? call.scratch.partials + split * call.stack_size() : call.scratch.S;
  S.store_symmetric(out + group * call.matrix_size(), call.ld, at.top, at.left);
}

// A tile of V, and its rows' share of dγ.
template <int kSize>
__device__ __forceinline__ void write_V(const Call& call, int index) {
  const WideTile at(call, index);
  MatrixTile<kSize> V, Xc;
  float scale;
  V.template add<Depth::kAlongRows, Depth::kDownColumns>(at.product(call, call.P(call.T), call.scratch.dYc),
                                                         [&] {
                                                           Xc.load(call.state.K + at.corner, call.width);
                                                           scale = 1.0f / sqrtf(call.state.tau[at.group]);
                                                         });
  V.assign([&](int q, int e) { return V.quads[q][e] * scale; });
  V.store(call.scratch.V + at.corner, call.width);
  if (!call.needs_dweight) return;

  auto& terms = shared_as<float[kSize][kSize]>();
  V.assign([&](int q, int e) { return V.quads[q][e] * Xc.quads[q][e]; });
  __syncthreads();
#pragma unroll
  for (int q = 0; q < V.kQuads; ++q) store_shared(&terms[V.row(q)][V.column()], V.quads[q]);
  __syncthreads();
  if (threadIdx.x >= kSize) return;
  float sum = 0.0f;
#pragma unroll 8
  for (int i = 0; i < kSize; ++i) sum += terms[i][threadIdx.x];
  const int64_t part = (int64_t{at.group} * call.ld + at.top) / kSize;
  call.scratch.dweight_parts[part * call.width + at.left + threadIdx.x] = sum;
}

template <int kSize>
__global__ void __launch_bounds__(kMatrixThreads, MatrixTile<kSize>::kResidentBlocks)
    sample_moments_kernel(const __grid_constant__ Call call, int S_blocks) {
  ptx::follow_previous_kernel();
  const int block = blockIdx.x;
  block < S_blocks ? write_S<kSize>(call, block) : write_V<kSize>(call, block - S_blocks);
}

__global__ void __launch_bounds__(kMatrixThreads) sample_reduce_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  const int64_t entry = 4 * (int64_t{blockIdx.x} * kMatrixThreads + threadIdx.x);
  Quad sum = {};
#pragma unroll 4
  for (int split = 0; split < call.moment_splits; ++split) {
    const Quad term = load_global(call.scratch.partials + split * call.stack_size() + entry);
#pragma unroll
    for (int e = 0; e < 4; ++e) sum[e] += term[e];
  }
  store_global(call.scratch.S + entry, sum);
}

// The top row of tiles adds up dγ.
__device__ __forceinline__ void write_dweight(const Call& call, const WideTile& at) {
  const int j = at.left + threadIdx.x, parts = call.ld / call.tile;
  if (!call.needs_dweight || at.top > 0 || j >= min(at.left + call.tile, call.size.value)) return;
  const float* column = call.scratch.dweight_parts + int64_t{at.group} * parts * call.width + j;
  float sum = 0.0f;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) sum += column[int64_t{part} * call.width];
  store_from_float(call.dweight.data, call.dweight.dtype, at.group * call.size.value + j, sum);
}

template <int kSize>
__global__ void __launch_bounds__(kMatrixThreads, MatrixTile<kSize>::kResidentBlocks)
    sample_apply_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  const WideTile at(call, blockIdx.x);
  if (!call.needs_dx) return write_dweight(call, at);

  MatrixTile<kSize> dX, V, Xc;
  const int c = call.size.value, left = at.left + dX.column();
  float gamma[4], diagonal;
  const Sum product = at.product(call, call.scratch.B, call.state.K);
  dX.template add<Depth::kAlongRows, Depth::kDownColumns>(product, [&] {
    V.load(call.scratch.V + at.corner, call.width);
    Xc.load(call.state.K + at.corner, call.width);
#pragma unroll
    for (int e = 0; e < 4; ++e) gamma[e] = call.gamma(at.group * c + min(left + e, c - 1));
    diagonal = trace_term(call, at.group);
    write_dweight(call, at);
  });

#pragma unroll
  for (int q = 0; q < dX.kQuads; ++q) {
    const int sample = at.top + dX.row(q);
    const int64_t offset = sample_offset(call, call.dx, sample);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float value = V.quads[q][e] * gamma[e] + (dX.quads[q][e] + diagonal * Xc.quads[q][e]);
      if (sample < call.samples && left + e < c) {
        store_from_float(call.dx.data, call.dtype, offset + (at.group * c + left + e) * call.dx.channel,
                         value);
      }
    }
  }
}

}  // namespace

void enqueue_sample_side(const Call& call, Queue& queue) {
  const int64_t tile_row = int64_t{call.groups} * call.width / call.tile,
                wide_tiles = tile_row * call.ld / call.tile;
  if (call.activation != Activation::kNone) {
    with_tile_size(call, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      queue.launch("sample_gate", sample_gate_kernel<kSize>, wide_tiles, kMatrixThreads,
                   MatrixTile<kSize>::kSharedBytes, call);
    });
  }
  with_element(call.dtype, [&](auto element) {
    queue.launch("centre", centre_kernel<decltype(element)>,
                 int64_t{call.groups} * call.width / kCentreColumns, kMatrixThreads,
                 sizeof(float[kMatrixThreads / kWarp][kCentreColumns]), call);
  });
  if (!call.needs_dx && !call.needs_dweight) return;

  with_tile_size(call, [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    constexpr size_t kSharedBytes = MatrixTile<kSize>::kSharedBytes;
    const int S_blocks = call.needs_dx ? call.groups * call.upper_tiles() * call.moment_splits : 0;
    queue.launch("sample_moments", sample_moments_kernel<kSize>, S_blocks + wide_tiles, kMatrixThreads,
                 kSharedBytes, call, S_blocks);
    if (call.needs_dx && call.moment_splits > 1) {
      queue.launch("sample_reduce", sample_reduce_kernel, call.stack_size() / (4 * kMatrixThreads),
                   kMatrixThreads, 0, call);
    }
    if (call.needs_dx) enqueue_tangent_chain(call, queue);
    queue.launch("sample_apply", sample_apply_kernel<kSize>, call.needs_dx ? wide_tiles : tile_row,
                 kMatrixThreads, kSharedBytes, call);
  });
}

}  // namespace whiten
