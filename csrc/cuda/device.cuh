// Small tools for device code: integers, the three dtypes, and sums in a fixed order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "plan.h"
#include "ptx.cuh"

namespace whiten {

constexpr int kWarp = 32;

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer a, Integer b) {
  return (a + b - 1) / b;
}

// Divides numbers below 2³¹ with a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  int value;
  uint32_t multiplier, shift;

  static Divisor of(int value) {
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }

  __device__ int quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

// Takes the fastest-moving coordinate off a flat index.
__device__ __forceinline__ int peel(int& index, int extent) {
  const int coordinate = index % extent;
  index /= extent;
  return coordinate;
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  return *static_cast<Layout*>(ptx::shared_memory());
}

// Sixteen bytes, which move between memory and registers in one instruction.
template <class Scalar>
struct alignas(16) Vector {
  Scalar at[4];

  __device__ Scalar& operator[](int i) { return at[i]; }
  __device__ const Scalar& operator[](int i) const { return at[i]; }
};

using Quad = Vector<float>;
using Words = Vector<uint32_t>;

// Global memory goes through intrinsics, because nvcc is free to take a plain vector access apart. Nothing
// counts as read-only, since it may come from the kernel before, which overlaps this one.
__device__ __forceinline__ Quad load_global(const float* address) {
  const float4 v = __ldcg(reinterpret_cast<const float4*>(address));
  return {v.x, v.y, v.z, v.w};
}

__device__ __forceinline__ void store_global(float* address, const Quad& v) {
  __stwb(reinterpret_cast<float4*>(address), float4{v[0], v[1], v[2], v[3]});
}

__device__ __forceinline__ Words load_global_words(const void* address) {
  const uint4 v = __ldcg(static_cast<const uint4*>(address));
  return {v.x, v.y, v.z, v.w};
}

__device__ __forceinline__ void store_global_words(void* address, const Words& v) {
  __stwb(static_cast<uint4*>(address), uint4{v[0], v[1], v[2], v[3]});
}

__device__ __forceinline__ Quad load_shared(const void* address) {
  const float4 v = *static_cast<const float4*>(address);
  return {v.x, v.y, v.z, v.w};
}

__device__ __forceinline__ void store_shared(void* address, const Quad& v) {
  *static_cast<float4*>(address) = {v[0], v[1], v[2], v[3]};
}

__device__ __forceinline__ void store_shared(void* address, const Words& v) {
  *static_cast<uint4*>(address) = {v[0], v[1], v[2], v[3]};
}

// The entries of a quad that lie in a row of `size` floats, if it starts at column `first`; the rest are
// zero.
struct QuadOfRow {
  const float* row;
  int first, size;
};

// Sets quads[i] to locate(i). If `aligned`, every quad lies on a 16-byte boundary, and wholly in or out.
template <int kCount, class Locate>
__device__ __forceinline__ void load_quads(Quad (&quads)[kCount], bool aligned, Locate locate) {
  const auto within = [](const QuadOfRow& at, int e) { return 0 <= at.first + e && at.first + e < at.size; };
  if (aligned) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const QuadOfRow at = locate(i);
      quads[i] = within(at, 0) ? load_global(at.row + at.first) : Quad{};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const QuadOfRow at = locate(i);
#pragma unroll
      for (int e = 0; e < 4; ++e) quads[i][e] = within(at, e) ? at.row[at.first + e] : 0.0f;
    }
  }
}

// Conversions between float and the elements that share a 32-bit word.
template <class Element>
struct Format;

template <>
struct Format<float> {
  using Bits = uint32_t;
  static constexpr Dtype kDtype = Dtype::kFloat32;
  static __device__ void unpack(uint32_t word, float* values) { values[0] = __uint_as_float(word); }
  static __device__ uint32_t pack(const float* values) { return __float_as_uint(values[0]); }
};

template <>
struct Format<__nv_bfloat16> {
  using Bits = uint16_t;
  static constexpr Dtype kDtype = Dtype::kBfloat16;
  static __device__ void unpack(uint32_t word, float* values) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  }
  static __device__ uint32_t pack(const float* values) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

template <>
struct Format<__half> {
  using Bits = uint16_t;
  static constexpr Dtype kDtype = Dtype::kFloat16;
  static __device__ void unpack(uint32_t word, float* values) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    values[0] = pair.x;
    values[1] = pair.y;
  }
  static __device__ uint32_t pack(const float* values) {
    const __half2 pair = __floats2half2_rn(values[0], values[1]);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

// Calls `function` with a value of the element type that `dtype` names.
template <class Function>
void with_element(Dtype dtype, Function function) {
  if (dtype == Dtype::kFloat32) function(float{});
  if (dtype == Dtype::kBfloat16) function(__nv_bfloat16{});
  if (dtype == Dtype::kFloat16) function(__half{});
}

__device__ __forceinline__ float load_as_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == Dtype::kFloat16) return __half2float(static_cast<const __half*>(data)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
}

__device__ __forceinline__ void store_from_float(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFloat32) static_cast<float*>(data)[index] = value;
  if (dtype == Dtype::kFloat16) static_cast<__half*>(data)[index] = __float2half_rn(value);
  if (dtype == Dtype::kBfloat16) static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
}

// The sum over the lanes whose indices differ only in the bits from kFrom up to, but without, kTo.
template <int kFrom = 1, int kTo = kWarp>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int bit = kFrom; bit < kTo; bit *= 2) value += __shfl_xor_sync(0xffffffffu, value, bit);
  return value;
}

// The sum over the block's threads that are equal modulo kColumns. `buffer` is shared memory for kColumns
// floats a warp, and is free again after the next barrier.
template <int kColumns = 1>
__device__ __forceinline__ float block_sum(float value, float* buffer) {
  value = warp_sum<kColumns>(value);
  if (lane_index() < kColumns) buffer[warp_index() * kColumns + lane_index()] = value;
  __syncthreads();
  float sum = 0.0f;
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) {
    sum += buffer[warp * kColumns + threadIdx.x % kColumns];
  }
  return sum;
}

}  // namespace whiten
