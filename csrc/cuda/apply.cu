// The apply step on the feature side: dX = (dY - mean(dY)) Kᵀ + Xc B, in one pass over X, dY and dX.
#include "stream.cuh"

namespace whiten {
namespace {

template <class Element, bool kChannelsLast>
struct ApplyShared {
  using Share = Slice<Element, kChannelsLast>;
  using Scalar = typename Share::Scalar;
  using Matrix = Panel<Scalar, Depth::kAlongRows, kTile, kTile>;

  Matrix K, B;
  union {
    struct {
      Panel<Scalar, Share::kChannelDepth, kTile, kTile, Share::kExact> dy;
      Panel<Scalar, Share::kChannelDepth, kTile, kTile> x;
    } panels;
    ResultTile<Share> result;
  };
};

// A block writes one tile of channels for every `apply_splits`-th tile of samples. It starts from the last,
// which the moments have just left in L2. A band of one chunk keeps K and B in shared memory throughout.
//
// A 16-bit dY goes into the product as it is, which saves the low part, and mean(dY) Kᵀ comes off afterwards.
// SWBN's B is diagonal, so its X bypasses the tensor cores. In evaluation there is neither a mean nor a B.
// With one chunk, a thread writes only the elements that it has read, so dY may lie in dX's memory.
template <class Element, bool kChannelsLast>
__global__ void __launch_bounds__(kStreamThreads, kResidentStreamBlocks)
    apply_kernel(const __grid_constant__ Call call) {
  ptx::follow_previous_kernel();
  using Share = Slice<Element, kChannelsLast>;
  using Shared = ApplyShared<Element, kChannelsLast>;
  Shared& shared = shared_as<Shared>();
  const bool training = call.solver != Solver::kRunning, full_B = call.full_B(),
             diagonal_B = call.diagonal_B();

  int index = blockIdx.x;
  const int own_chunk = peel(index, call.chunks), band = peel(index, call.bands);
  const int first_tile = call.sample_tiles() - 1 - index;
  const Range outputs = channels_of(call, band, own_chunk);

  Share x, dy;
  dy.load(call, call.dy, samples_of(call, first_tile), channels_of(call, band, 0));
  x.load(call, call.x, full_B ? samples_of(call, first_tile) : Range{}, channels_of(call, band, 0));

  Centre<Share> centre;
  typename Share::PerChannel dy_mean, offset, diagonal;
  if (diagonal_B) diagonal.load(call.scratch.B, outputs);
  if (Share::kExact && training) offset.load(call.scratch.offset, outputs);

  for (int tile = first_tile; tile >= 0; tile -= call.apply_splits) {
    WarpSum sum;
    for (int chunk = 0; chunk < call.chunks; ++chunk) {
      const Range inputs = channels_of(call, band, chunk);
      if (call.chunks > 1 || tile == first_tile) {
        if (training) centre.load(call, full_B ? inputs : outputs);
        if (!Share::kExact && training) dy_mean.load(call.scratch.dy_mean, inputs);
#pragma unroll 1
        for (int second = 0; second <= full_B; ++second) {
          stage_matrix<Share>(call, second ? shared.B : shared.K, second ? call.scratch.B : call.state.K,
                              outputs, inputs);
        }
      }
#pragma unroll
      for (int r = 0; r < Share::kRows; ++r) {
        float values[Share::kWidth];
        if constexpr (Share::kExact) {
          dy.copy(r, shared.panels.dy);
        } else {
          dy.get(r, values);
#pragma unroll
          for (int e = 0; e < Share::kWidth; ++e) values[e] -= dy_mean(r, e);
          shared.panels.dy.store(Share::row(r), Share::column(), values);
        }
        if (full_B) {
          centre.get(x, r, values);
          shared.panels.x.store(Share::row(r), Share::column(), values);
        }
      }
      __syncthreads();

      const bool last = chunk + 1 == call.chunks;
      const int next_tile = last ? tile - call.apply_splits : tile;
      const Range next_inputs = channels_of(call, band, last ? 0 : chunk + 1);
      if (full_B ? next_tile >= 0 : diagonal_B && last) {
        x.load(call, call.x, samples_of(call, full_B ? next_tile : tile), full_B ? next_inputs : outputs);
      }
      if (next_tile >= 0) dy.load(call, call.dy, samples_of(call, next_tile), next_inputs);

      const auto& panels = shared.panels;
      add_band_product(call, sum, panels.dy, shared.K, inputs, outputs);
      if (full_B) add_band_product(call, sum, panels.x, shared.B, inputs, outputs);
      keep_groups_apart(call, sum, [&](int i, int j) {
        return product_within_group(call, panels.dy, shared.K, i, j) +
               (full_B ? product_within_group(call, panels.x, shared.B, i, j) : 0.0f);
      });
      __syncthreads();
    }

    shared.result.put(sum);
    __syncthreads();
    Share dx;
#pragma unroll
    for (int r = 0; r < Share::kRows; ++r) {
      float values[Share::kWidth];
      shared.result.get(r, values);
#pragma unroll
      for (int e = 0; e < Share::kWidth; ++e) values[e] -= offset(r, e);
      if (diagonal_B) {
        float xc[Share::kWidth];
        centre.get(x, r, xc);
#pragma unroll
        for (int e = 0; e < Share::kWidth; ++e) values[e] += xc[e] * diagonal(r, e);
      }
      dx.set(r, values);
    }
    dx.store(call, call.dx, samples_of(call, tile), outputs);
    __syncthreads();
  }
}

}  // namespace

void enqueue_apply(const Call& call, Queue& queue) {
  with_stream_format(call, [&](auto element, auto channels_last) {
    using Element = decltype(element);
    constexpr bool kChannelsLast = decltype(channels_last)::value;
    queue.launch("apply", apply_kernel<Element, kChannelsLast>,
                 int64_t{call.bands} * call.chunks * call.apply_splits, kStreamThreads,
                 sizeof(ApplyShared<Element, kChannelsLast>), call);
  });
}

}  // namespace whiten
