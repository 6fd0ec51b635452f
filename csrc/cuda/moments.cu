// Moments on the feature side: C = Xcᵀ dY and the column sums, in one pass over X and dY.
// For small groups that pass takes the activation's gradient too.
#include "activation.cuh"

namespace whiten {
namespace {

template <class Element, bool kChannelsLast>
struct MomentsShared {
  using Share = Slice<Element, kChannelsLast>;
  using Steps = Gate<Element, kChannelsLast>;
  static constexpr int kSharers =
      kChannelsLast ? Share::kRowStep : Share::kLanes;  // threads with one channel

  union {
    struct {
      Panel<typename Share::Scalar, Share::kSampleDepth, kTile, kTile> x;
      Panel<typename Share::Scalar, Share::kSampleDepth, kTile, kTile, Share::kExact> dy;
    } panels;
    struct {
      float sums[kSharers][2 * kTile + 1];
      float dy_sum[kTile], rest[kTile];
    } ending;
    typename Steps::Samples centred;
  };
  struct Gating {
    typename Steps::Matrix K;
    typename Steps::Result z;
  } gating;  // last, since a launch that gates nothing leaves it out

  // Gates a tile of dY, and keeps it for the apply step if there is one.
  __device__ __forceinline__ void gate(const Call& call, const Share& x, Share& dy, Range samples,
                                       Range channels) {
    Steps::stage(call, centred, x, samples, channels);
    __syncthreads();
    WarpSum z;
    Steps::multiply(call, z, centred, gating.K, channels, channels);
    gating.z.put(z);
    __syncthreads();
    Steps::gate(call, dy, gating.z, channels);
    if (call.needs_dx) dy.store(call, call.gated, samples, channels);
  }
};

// The sums take X about a pivot, and the `rest` of the mean comes off at the end. Xc itself would lose the
// same bits in every equal sample, such as the zeros after a ReLU, and that error would grow with m wherever
// dY has a mean. So the pivot is the mean as a bfloat16, whose difference from another splits into two more
// with nothing left over. The rest has to be small beside the spread of X, or taking it off would cancel. For
// bfloat16 input it always is. Finer input can vary by less, so there `delta` has to vouch for the spread.
template <class Scalar>
struct Pivot {
  float value = 0.0f, rest = 0.0f;

  __device__ __forceinline__ Pivot(const Call& call, Range channels, int i) {
    if (i >= channels.count) return;
    const float shift = call.state.shift[channels.first + i], delta = call.state.delta[channels.first + i];
    const float mean = shift + delta, coarse = __bfloat162float(__float2bfloat16_rn(mean));
    value = std::is_same_v<Scalar, __nv_bfloat16> || fabsf(mean - coarse) <= fabsf(delta) ? coarse : mean;
    rest = (shift - value) + delta;
  }
};

// A block sums one tile of C over every `moment_splits`-th tile of samples. So the whole grid moves through
// the activation together, and the end of it is what stays in L2 for the apply step.
template <class Element, bool kChannelsLast>
__global__ void __launch_bounds__(kStreamThreads, kResidentStreamBlocks)
    moments_kernel(const __grid_constant__ Call call, bool gates) {
  ptx::follow_previous_kernel();
  using Share = Slice<Element, kChannelsLast>;
  using Shared = MomentsShared<Element, kChannelsLast>;
  using Scalar = typename Share::Scalar;
  Shared& shared = shared_as<Shared>();

  int index = blockIdx.x;
  const int dy_chunk = peel(index, call.chunks), x_chunk = peel(index, call.chunks);
  const int band = peel(index, call.bands), split = index;
  const Range x_channels = channels_of(call, band, x_chunk), dy_channels = channels_of(call, band, dy_chunk);
  const int row = warp_index() / 2 * kWarpTile, column = warp_index() % 2 * kWarpTile;

  Share x, dy;
  const auto fetch = [&](int tile) {
    x.load(call, call.x, samples_of(call, tile), x_channels);
    dy.load(call, call.dy, samples_of(call, tile), dy_channels);
  };
  fetch(split);
  if (gates) stage_matrix<Share>(call, shared.gating.K, call.state.K, x_channels, x_channels);
  typename Share::PerChannel pivot, x_sum, dy_sum;
#pragma unroll
  for (int i = 0; i < Share::kChannels; ++i) {
    pivot(i, i) = Pivot<Scalar>(call, x_channels, Share::channel(i, i)).value;
  }
  const int own_channel = threadIdx.x % kTile;
  const float rest = Pivot<Scalar>(call, x_channels, own_channel).rest;

  WarpSum C;
  int samples_seen = 0;
  for (int tile = split; tile < call.sample_tiles(); tile += call.moment_splits) {
    const int samples = samples_of(call, tile).count;
    samples_seen += samples;
    if (gates) shared.gate(call, x, dy, samples_of(call, tile), x_channels);
#pragma unroll
    for (int r = 0; r < Share::kRows; ++r) {
      float xc[Share::kWidth], gradient[Share::kWidth];
      x.get(r, xc);
      dy.get(r, gradient);
#pragma unroll
      for (int e = 0; e < Share::kWidth; ++e) {
        xc[e] = Share::sample(r, e) < samples ? xc[e] - pivot(r, e) : 0.0f;
        x_sum(r, e) += xc[e];
        dy_sum(r, e) += gradient[e];
      }
      shared.panels.x.store(Share::row(r), Share::column(), xc);
      dy.copy(r, shared.panels.dy);
    }
    __syncthreads();

    if (tile + call.moment_splits < call.sample_tiles()) fetch(tile + call.moment_splits);
    // Groups that divide a warp's tile have nothing in the two quadrants off the diagonal.
    if (row < x_channels.count && column < dy_channels.count &&
        (row == column || kWarpTile % call.size.value)) {
#pragma unroll 1
      for (int depth = 0; depth < kTile; depth += 4 * shared.panels.x.kStep) {
        C.add<4>(shared.panels.x, row, shared.panels.dy, column, depth);
      }
    }
    __syncthreads();
  }

  auto& ending = shared.ending;
  float* sums = ending.sums[kChannelsLast ? threadIdx.x / Share::kLanes : threadIdx.x % Share::kLanes];
#pragma unroll
  for (int i = 0; i < Share::kChannels; ++i) {
    sums[Share::channel(i, i)] = dy_sum(i, i);
    sums[kTile + Share::channel(i, i)] = x_sum(i, i);
  }
  __syncthreads();
  static_assert(kStreamThreads == 2 * kTile);
  float sum = 0.0f;
#pragma unroll
  for (int sharer = 0; sharer < Shared::kSharers; ++sharer) sum += ending.sums[sharer][threadIdx.x];
  if (threadIdx.x < kTile) {
    ending.dy_sum[own_channel] = sum;
  } else {
    ending.rest[own_channel] = rest;
    sum -= rest * samples_seen;
  }
  float* partial = call.scratch.partials + int64_t{blockIdx.x} * kPartialSize;
  partial[kTile * kTile + threadIdx.x] = sum;
  __syncthreads();

  C.for_each_pair([&](int i, int j, float2 pair) {
    pair.x -= ending.rest[row + i] * ending.dy_sum[column + j];
    pair.y -= ending.rest[row + i] * ending.dy_sum[column + j + 1];
    __stwb(reinterpret_cast<float2*>(partial + (row + i) * kTile + column + j), pair);
  });
}

constexpr int kReduceThreads = 256;
constexpr int kPartialQuads = kPartialSize / 4;

// Puts entry (row, column) of a summed share in its place, if it has one.
__device__ __forceinline__ void place(const Call& call, const Moments& moments, Range x_channels,
                                      Range dy_channels, int row, int column, float value) {
  const int c = call.size.value, i = x_channels.first + row, j = dy_channels.first + column;
  if (row < kTile) {
    const int within_group = j - call.size.quotient(i) * c;
    if (row < x_channels.count && column < dy_channels.count && 0 <= within_group && within_group < c) {
      moments.C[int64_t{i} * c + within_group] = value;
    }
  } else if (x_channels.first == dy_channels.first && column < dy_channels.count) {
    (row == kTile ? moments.dy_sum : moments.x_sum)[j] = value;
  }
}

// Adds up the blocks' shares in a fixed order, with `sharers` threads for every four entries.
__global__ void __launch_bounds__(kReduceThreads)
    reduce_kernel(const __grid_constant__ Call call, int sharers) {
  ptx::follow_previous_kernel();
  const int quads = kReduceThreads / sharers, sharer = threadIdx.x / quads;
  int index = blockIdx.x;
  const int entry = 4 * (peel(index, ceil_div(kPartialQuads, quads)) * quads + threadIdx.x % quads);
  const bool exists = entry < kPartialSize;

  const float* partials = call.scratch.partials + int64_t{index} * kPartialSize + entry;
  const int64_t split_stride = int64_t{call.bands} * call.chunks * call.chunks * kPartialSize;
  Quad sum = {};
  const auto add = [&](const Quad& term) {
#pragma unroll
    for (int e = 0; e < 4; ++e) sum[e] += term[e];
  };
#pragma unroll 8
  for (int split = sharer; split < (exists ? call.moment_splits : 0); split += sharers) {
    add(load_global(partials + split * split_stride));
  }

  auto& shared = shared_as<Quad[kReduceThreads]>();
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (sharer > 0 || !exists) return;
  for (int other = 1; other < sharers; ++other) add(shared[other * quads + threadIdx.x]);

  const int dy_chunk = peel(index, call.chunks), x_chunk = peel(index, call.chunks), band = index;
  const Range x_channels = channels_of(call, band, x_chunk), dy_channels = channels_of(call, band, dy_chunk);
  const Scratch& scratch = call.scratch;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int row = entry / kTile, column = entry % kTile + e;
    place(call, scratch.local, x_channels, dy_channels, row, column, sum[e]);
    if (scratch.total.C != scratch.local.C)
      place(call, scratch.total, x_channels, dy_channels, row, column, sum[e]);
  }
}

}  // namespace

void enqueue_moments(const Call& call, bool gates, Queue& queue) {
  const int64_t tiles = int64_t{call.bands} * call.chunks * call.chunks;
  with_stream_format(call, [&](auto element, auto channels_last) {
    using Element = decltype(element);
    constexpr bool kChannelsLast = decltype(channels_last)::value;
    using Shared = MomentsShared<Element, kChannelsLast>;
    queue.launch("moments", moments_kernel<Element, kChannelsLast>, tiles * call.moment_splits,
                 kStreamThreads, sizeof(Shared) - (gates ? 0 : sizeof(typename Shared::Gating)), call, gates);
  });

  int sharers = 1;
  while (sharers < 32 && 8 * sharers < call.moment_splits) sharers *= 2;
  queue.launch("reduce", reduce_kernel, tiles * ceil_div(kPartialQuads, kReduceThreads / sharers),
               kReduceThreads, sizeof(Quad[kReduceThreads]), call, sharers);
}

}  // namespace whiten
