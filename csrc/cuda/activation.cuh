// Turns dY into dY ⊙ act'(z), a tile at a time, with z = Xc K + bias worked out again from X.
#pragma once

#include "stream.cuh"

namespace whiten {

// A NaN in z lets ReLU's gradient pass, as in PyTorch.
__device__ __forceinline__ float gated(Activation activation, float z, float dy) {
  if (activation == Activation::kRelu) return z <= 0.0f ? 0.0f : dy;
  const float sigmoid = __fdividef(1.0f, 1.0f + __expf(-z));
  return dy * sigmoid * (1.0f + z * (1.0f - sigmoid));
}

// The steps for one tile, with a barrier after each: `stage` a chunk of X, `multiply` it, and once the sum
// over the chunks is in a ResultTile, `gate` dY.
template <class Element, bool kChannelsLast>
struct Gate {
  using Share = Slice<Element, kChannelsLast>;
  using Samples = Panel<typename Share::Scalar, Share::kChannelDepth, kTile, kTile>;
  using Matrix = Panel<typename Share::Scalar, Depth::kDownColumns, kTile, kTile>;  // K as it is stored
  using Result = ResultTile<Share>;

  static __device__ __forceinline__ void stage(const Call& call, Samples& panel, const Share& x,
                                               Range samples, Range channels) {
    Centre<Share> centre;
    centre.load(call, channels);
#pragma unroll
    for (int r = 0; r < Share::kRows; ++r) {
      float xc[Share::kWidth];
      centre.get(x, r, xc);
#pragma unroll
      for (int e = 0; e < Share::kWidth; ++e) xc[e] = Share::sample(r, e) < samples.count ? xc[e] : 0.0f;
      panel.store(Share::row(r), Share::column(), xc);
    }
  }

  static __device__ __forceinline__ void multiply(const Call& call, WarpSum& z, const Samples& xc,
                                                  const Matrix& K, Range inputs, Range outputs) {
    add_band_product(call, z, xc, K, inputs, outputs);
    keep_groups_apart(call, z, [&](int i, int j) { return product_within_group(call, xc, K, i, j); });
  }

  static __device__ __forceinline__ void gate(const Call& call, Share& dy, const Result& products,
                                              Range channels) {
    typename Share::PerChannel bias;
#pragma unroll
    for (int i = 0; i < Share::kChannels; ++i) {
      if (Share::channel(i, i) < channels.count)
        bias(i, i) = call.beta(channels.first + Share::channel(i, i));
    }
#pragma unroll
    for (int r = 0; r < Share::kRows; ++r) {
      float z[Share::kWidth], gradient[Share::kWidth];
      products.get(r, z);
      dy.get(r, gradient);
#pragma unroll
      for (int e = 0; e < Share::kWidth; ++e) {
        gradient[e] = gated(call.activation, z[e] + bias(r, e), gradient[e]);
      }
      dy.set(r, gradient);
    }
  }
};

}  // namespace whiten
