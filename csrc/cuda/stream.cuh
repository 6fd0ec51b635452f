// Moves tiles of 64 samples × 64 channels between an activation, registers and shared memory.
#pragma once

#include "call.cuh"
#include "tensor_core.cuh"

namespace whiten {

constexpr int kStreamThreads = 128;  // 2 × 2 warps

// The part of a tile's samples or channels that exists.
struct Range {
  int first, count;
};

__device__ __forceinline__ Range samples_of(const Call& call, int tile) {
  return {tile * kTile, min(kTile, call.samples - tile * kTile)};
}

__device__ __forceinline__ Range channels_of(const Call& call, int band, int chunk) {
  const int first = band * call.band_size + chunk * kTile;
  return {first, min(min(kTile, call.band_size - chunk * kTile), call.channels - first)};
}

__device__ __forceinline__ int64_t sample_offset(const Call& call, const Tensor& tensor, uint32_t sample) {
  const uint32_t outer = call.inner.quotient(sample), inner = sample - outer * call.inner.value;
  return outer * tensor.outer + inner * tensor.inner;
}

// One thread's share of a tile: 16 bytes from each of a few rows. A tile keeps the orientation that it has in
// memory, so its rows are samples if kChannelsLast, and channels otherwise.
template <class Element, bool kChannelsLast>
class Slice {
 public:
  static constexpr int kWidth = 16 / sizeof(Element);
  static constexpr int kLanes = kTile / kWidth;  // threads along a row
  static constexpr int kRowStep = kStreamThreads / kLanes;
  static constexpr int kRows = kTile / kRowStep;
  static constexpr int kChannels = kChannelsLast ? kWidth : kRows;  // that one thread meets

  // What the tensor cores multiply, and whether an element goes into that without a low part.
  using Scalar = std::conditional_t<std::is_same_v<Element, __nv_bfloat16>, __nv_bfloat16, float>;
  static constexpr bool kExact = sizeof(Element) == 2;

  // The directions of a sum over a tile's channels, and of one over its samples.
  static constexpr Depth kChannelDepth = kChannelsLast ? Depth::kAlongRows : Depth::kDownColumns;
  static constexpr Depth kSampleDepth = kChannelsLast ? Depth::kDownColumns : Depth::kAlongRows;

  // Element e of this thread's row r, within the tile.
  static __device__ int row(int r) { return threadIdx.x / kLanes + r * kRowStep; }
  static __device__ int column(int e = 0) { return threadIdx.x % kLanes * kWidth + e; }
  static __device__ int sample(int r, int e) { return kChannelsLast ? row(r) : column(e); }
  static __device__ int channel(int r, int e) { return kChannelsLast ? column(e) : row(r); }

  // A number for each channel that this thread meets.
  struct PerChannel {
    float values[kChannels] = {};

    __device__ float& operator()(int r, int e) { return values[kChannelsLast ? e : r]; }

    __device__ __forceinline__ void load(const float* all, Range channels) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        values[i] = channel(i, i) < channels.count ? all[channels.first + channel(i, i)] : 0.0f;
      }
    }
  };

  // Starts the loads, and leaves zeros outside the ranges. Nothing waits for them until `get`.
  __device__ __forceinline__ void load(const Call& call, const Tensor& tensor, Range samples,
                                       Range channels) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows_[r] = {};
    visit(
        call, tensor, samples, channels, [&](int r, const Bits* at) { rows_[r] = load_global_words(at); },
        [&](int r, int e, const Bits* at) { rows_[r][e / kPerWord] |= uint32_t{*at} << e % kPerWord * 16; });
  }

  __device__ __forceinline__ void store(const Call& call, const Tensor& tensor, Range samples,
                                        Range channels) const {
    visit(
        call, tensor, samples, channels, [&](int r, Bits* at) { store_global_words(at, rows_[r]); },
        [&](int r, int e, Bits* at) {
          *at = static_cast<Bits>(rows_[r][e / kPerWord] >> e % kPerWord * 16);
        });
  }

  __device__ __forceinline__ void get(int r, float (&values)[kWidth]) const {
#pragma unroll
    for (int w = 0; w < 4; ++w) Format<Element>::unpack(rows_[r][w], values + w * kPerWord);
  }

  __device__ __forceinline__ void set(int r, const float (&values)[kWidth]) {
#pragma unroll
    for (int w = 0; w < 4; ++w) rows_[r][w] = Format<Element>::pack(values + w * kPerWord);
  }

  // Puts row r into a panel as it is.
  template <class Factor>
  __device__ __forceinline__ void copy(int r, Factor& panel) const {
    if constexpr (std::is_same_v<Element, Scalar>) {
      store_shared(&panel.planes[0][row(r)][column()], rows_[r]);
    } else {
      float values[kWidth];
      get(r, values);
      panel.store(row(r), column(), values);
    }
  }

 private:
  using Bits = typename Format<Element>::Bits;
  static constexpr int kPerWord = kWidth / 4;

  // Calls `whole` with the address of each row within the ranges or, if the tensor's strides or alignment
  // rule out vectors, `single` with that of each element.
  template <class Whole, class Single>
  static __device__ __forceinline__ void visit(const Call& call, const Tensor& tensor, Range samples,
                                               Range channels, Whole whole, Single single) {
    const int rows = (kChannelsLast ? samples : channels).count;
    const int columns = (kChannelsLast ? channels : samples).count;
    const int64_t row_step = kRowStep * (kChannelsLast ? tensor.outer : tensor.channel);
    const auto top_of_column = [&](int e) {
      const uint32_t s = static_cast<uint32_t>(samples.first) + sample(0, e);
      const int64_t offset = kChannelsLast ? s * tensor.outer : sample_offset(call, tensor, s);
      return static_cast<Bits*>(tensor.data) + offset + (channels.first + channel(0, e)) * tensor.channel;
    };
    if (tensor.vectorised) {
      Bits* top = top_of_column(0);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (row(r) < rows && column() < columns) whole(r, top + r * row_step);
      }
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        Bits* top = top_of_column(e);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (row(r) < rows && column(e) < columns) single(r, e, top + r * row_step);
        }
      }
    }
  }

  Words rows_[kRows];
};

// The mean of the input, in the two parts that the forward kept.
template <class Share>
struct Centre {
  typename Share::PerChannel shift, delta;

  __device__ __forceinline__ void load(const Call& call, Range channels) {
    shift.load(call.state.shift, channels);
    delta.load(call.state.delta, channels);
  }

  // Row r of Xc.
  __device__ __forceinline__ void get(const Share& x, int r, float (&values)[Share::kWidth]) {
    x.get(r, values);
#pragma unroll
    for (int e = 0; e < Share::kWidth; ++e) values[e] = (values[e] - shift(r, e)) - delta(r, e);
  }
};

// Stages a tile of the block-diagonal matrix whose blocks are the (G, ld, ld) array `matrices`.
template <class Share, class Matrix>
__device__ __forceinline__ void stage_matrix(const Call& call, Matrix& panel, const float* matrices,
                                             Range rows, Range columns) {
  constexpr int kQuads = Share::kWidth / 4;  // in a row
  Quad quads[Share::kRows * kQuads];
  load_quads(quads, call.ld % 4 == 0, [&](int i) {
    const int row = Share::row(i / kQuads), channel = rows.first + row;
    const int group = call.size.quotient(channel), start = group * call.size.value;
    return QuadOfRow{matrices + (int64_t{group} * call.ld + channel - start) * call.ld,
                     columns.first + Share::column(i % kQuads * 4) - start, row < rows.count ? call.ld : 0};
  });
#pragma unroll
  for (int r = 0; r < Share::kRows; ++r) {
    float values[Share::kWidth];
#pragma unroll
    for (int e = 0; e < Share::kWidth; ++e) values[e] = quads[r * kQuads + e / 4][e % 4];
    panel.store(Share::row(r), Share::column(), values);
  }
}

// This warp's corner of a product of samples and a matrix.
__device__ __forceinline__ int first_sample_of_warp() { return warp_index() % 2 * kWarpTile; }
__device__ __forceinline__ int first_channel_of_warp() { return warp_index() / 2 * kWarpTile; }

// Adds this warp's share of a tile of samples times a tile of a band's matrix.
template <class Samples, class Matrix>
__device__ __forceinline__ void add_band_product(const Call& call, WarpSum& sum, const Samples& samples,
                                                 const Matrix& matrix, Range inputs, Range outputs) {
  constexpr int kSteps = kWarpTile / Matrix::kStep;
  const int row = first_sample_of_warp(), column = first_channel_of_warp();
  // Groups that divide a warp's tile take nothing from the other half of the channels.
  const bool halves = kWarpTile % call.size.value == 0;
  const int end = column >= outputs.count ? 0 : halves ? column + kWarpTile : inputs.count;
#pragma unroll 1
  for (int depth = halves ? column : 0; depth < end; depth += kWarpTile) {
    if constexpr (Matrix::kTf32) {
      sum.add<kSteps>(samples, row, matrix, column, depth);
    } else {  // the bias of the tensor cores is far below the rounding of a bfloat16 result
      sum.accumulate<kSteps>(samples, row, matrix, column, depth);
    }
  }
}

// One entry of that product, without the zeros between the groups.
template <class Samples, class Matrix>
__device__ __forceinline__ float product_within_group(const Call& call, const Samples& samples,
                                                      const Matrix& matrix, int sample, int channel) {
  const int first = call.size.quotient(channel) * call.size.value, end = min(first + call.size.value, kTile);
  float sum = 0.0f;
#pragma unroll 1
  for (int k = first; k < end; ++k) sum += samples.at(sample, k) * matrix.at(channel, k);
  return sum;
}

// Those zeros turn NaN or infinity in one group into NaN in the others of its band. So a thread that holds a
// result that is not finite takes alone(sample, channel) for it instead.
template <class Alone>
__device__ __forceinline__ void keep_groups_apart(const Call& call, WarpSum& sum, Alone alone) {
  if (call.band_size == call.size.value) return;
  sum.replace_nonfinite(
      [&](int i, int j) { return alone(first_sample_of_warp() + i, first_channel_of_warp() + j); });
}

// Takes a product from the warps that worked it out to the threads whose Slice it is.
template <class Share>
struct ResultTile {
  static constexpr bool kChannelsLast = Share::kChannelDepth == Depth::kAlongRows;
  alignas(16) float values[kTile][kTile + (kChannelsLast ? 8 : 4)];  // free of bank conflicts

  __device__ __forceinline__ void put(const WarpSum& sum) {
    const int row = first_sample_of_warp(), column = first_channel_of_warp();
    sum.for_each_pair([&](int i, int j, float2 pair) {
      if constexpr (kChannelsLast) {
        reinterpret_cast<float2&>(values[row + i][column + j]) = pair;
      } else {
        values[column + j][row + i] = pair.x;
        values[column + j + 1][row + i] = pair.y;
      }
    });
  }

  __device__ __forceinline__ void get(int r, float (&row)[Share::kWidth]) const {
#pragma unroll
    for (int e = 0; e < Share::kWidth; e += 4) {
      const Quad quad = load_shared(&values[Share::row(r)][Share::column(e)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) row[e + i] = quad[i];
    }
  }
};

// Calls `function` with a value of the activation's element type, and its orientation as a constant.
template <class Function>
void with_stream_format(const Call& call, Function function) {
  with_element(call.dtype, [&](auto element) {
    call.channels_last() ? function(element, std::true_type{}) : function(element, std::false_type{});
  });
}

}  // namespace whiten
