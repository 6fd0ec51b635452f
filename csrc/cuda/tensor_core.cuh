// Products on tensor cores, with each factor split into a high and a low part.
//
// high·high + high·low + low·high keeps about 21 bits of a product with TF32 parts, and 16 with bfloat16
// parts.
#pragma once

#include "device.cuh"

namespace whiten {

constexpr int kWarpTile = 32;  // rows and columns of a warp's share of a product

// The direction in which a factor's summed index runs in memory.
enum class Depth { kAlongRows, kDownColumns };

// A factor in shared memory. Floats are split into TF32 parts as they are read, which halves the traffic;
// bfloat16 parts are stored as two planes. A factor that is `kExact` has no low part.
template <class Scalar_, Depth kDepth_, int kRows, int kColumns, bool kExact_ = false>
struct Panel {
  using Scalar = Scalar_;
  static constexpr Depth kDepth = kDepth_;
  static constexpr bool kExact = kExact_;
  static constexpr bool kTf32 = std::is_same_v<Scalar, float>;
  static constexpr int kStep = 32 / sizeof(Scalar);  // the depth of one instruction

  // The padding spreads the reads of a fragment over all 32 banks.
  static constexpr int kPitch = kColumns + (kTf32 && kDepth == Depth::kAlongRows ? 4 : 8);
  alignas(16) Scalar planes[kTf32 || kExact ? 1 : 2][kRows][kPitch];

  __device__ __forceinline__ float at(int index, int depth) const {
    const int row = kDepth == Depth::kAlongRows ? index : depth, column = index + depth - row;
    if constexpr (kTf32) {
      return planes[0][row][column];
    } else if constexpr (kExact) {
      return __bfloat162float(planes[0][row][column]);
    } else {
      return __bfloat162float(planes[0][row][column]) + __bfloat162float(planes[1][row][column]);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void store(int row, int column, const float (&values)[kCount]) {
    if constexpr (kTf32) {
#pragma unroll
      for (int e = 0; e < kCount; e += 4) {
        store_shared(&planes[0][row][column + e],
                     Quad{values[e], values[e + 1], values[e + 2], values[e + 3]});
      }
    } else {
      static_assert(kCount == 8);
      Words high, low;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        float rounded[2];
        high[w] = Format<Scalar>::pack(values + 2 * w);
        Format<Scalar>::unpack(high[w], rounded);
        const float rest[2] = {values[2 * w] - rounded[0], values[2 * w + 1] - rounded[1]};
        low[w] = Format<Scalar>::pack(rest);
      }
      store_shared(&planes[0][row][column], high);
      if constexpr (!kExact) store_shared(&planes[1][row][column], low);
    }
  }
};

// Sixteen rows of a factor, one instruction deep, as four quadrants. The left factor's quadrants go down and
// then along the depth, and the right factor's the other way round; see ptx.cuh.
struct Fragment {
  uint32_t high[4], low[4];

  template <bool kLeft, class Factor>
  __device__ __forceinline__ void load(const Factor& panel, int first, int depth) {
    read<kLeft>(high, panel, 0, first, depth);
    if constexpr (!Factor::kExact && !Factor::kTf32) read<kLeft>(low, panel, 1, first, depth);
    if constexpr (!Factor::kExact && Factor::kTf32) {
      // Integer rounding is cheaper than cvt.rna.tf32. It may turn a NaN into zero, but `low` keeps it.
      constexpr uint32_t kKept = 0xffffe000u, kHalfUnit = 0x1000u;
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const float value = __uint_as_float(high[q]);
        high[q] = (high[q] + kHalfUnit) & kKept;
        low[q] = __float_as_uint(value - __uint_as_float(high[q])) & kKept;
      }
    }
  }

 private:
  template <bool kLeft, class Factor>
  static __device__ __forceinline__ void read(uint32_t (&words)[4], const Factor& panel, int plane, int first,
                                              int depth) {
    const auto row_of = [&](int q) { return first + 8 * (kLeft ? q % 2 : q / 2); };
    const auto depth_of = [&](int q) { return depth + Factor::kStep / 2 * (kLeft ? q / 2 : q % 2); };
    const auto& values = panel.planes[plane];
    const int lane = lane_index();
    if constexpr (Factor::kDepth == Depth::kAlongRows) {
      ptx::load_matrices(words, &values[row_of(lane / 8) + lane % 8][depth_of(lane / 8)]);
    } else if constexpr (!Factor::kTf32) {
      ptx::load_matrices_transposed(words, &values[depth_of(lane / 8) + lane % 8][row_of(lane / 8)]);
    } else {
#pragma unroll
      for (int q = 0; q < 4; ++q)
        words[q] = __float_as_uint(values[depth_of(q) + lane % 4][row_of(q) + lane / 4]);
    }
  }
};

// A warp's 32 × 32 sum, as 2 × 4 pieces of 16 × 8.
class WarpSum {
 public:
  // Adds Σₖ left(row + i, k) right(column + j, k), over kSteps instructions' worth of k from `depth` on.
  template <int kSteps, class Left, class Right>
  __device__ __forceinline__ void accumulate(const Left& left, int row, const Right& right, int column,
                                             int depth) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment a[2], b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i].template load<true>(left, row + 16 * i, depth + step * Left::kStep);
        b[i].template load<false>(right, column + 16 * i, depth + step * Left::kStep);
      }
      if constexpr (!Left::kExact) multiply<Left::kTf32>(a[0].low, a[1].low, b[0].high, b[1].high);
      if constexpr (!Right::kExact) multiply<Left::kTf32>(a[0].high, a[1].high, b[0].low, b[1].low);
      multiply<Left::kTf32>(a[0].high, a[1].high, b[0].high, b[1].high);
    }
  }

  // The same, for long sums. Tensor cores round towards zero whenever they add, and that bias would build up,
  // so each short run starts from zero and joins the total by an ordinary addition.
  template <int kSteps, class Left, class Right>
  __device__ __forceinline__ void add(const Left& left, int row, const Right& right, int column, int depth) {
    WarpSum run;
    run.accumulate<kSteps>(left, row, right, column, depth);
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) {
#pragma unroll
      for (int e = 0; e < 4; ++e) pieces_[piece][e] += run.pieces_[piece][e];
    }
  }

  // Calls visitor(i, j, pair) with entries (i, j) and (i, j + 1) of the sum, for each pair that this lane
  // holds.
  template <class Visitor>
  __device__ __forceinline__ void for_each_pair(Visitor visitor) const {
#pragma unroll
    for (int n = 0; n < kEntries; n += 2) {
      visitor(row_of(n), column_of(n), float2{pieces_[n / 4][n % 4], pieces_[n / 4][n % 4 + 1]});
    }
  }

  // Takes entry(i, j) for each of this lane's entries that is not finite. That is rare, so the loop is
  // rolled.
  template <class Entry>
  __device__ __forceinline__ void replace_nonfinite(Entry entry) {
    float total = 0.0f;
    for_each_pair([&](int, int, float2 pair) { total += pair.x + pair.y; });
    if (isfinite(total)) return;
#pragma unroll 1
    for (int n = 0; n < kEntries; ++n) {
      const float value = entry(row_of(n), column_of(n));
#pragma unroll
      for (int k = 0; k < kEntries; ++k) {  // an index that is no constant would move the sum to the stack
        float& own = pieces_[k / 4][k % 4];
        own = k == n && !isfinite(own) ? value : own;
      }
    }
  }

 private:
  using Part = uint32_t[4];
  static constexpr int kEntries = 32;  // of one lane

  static __device__ int row_of(int n) { return n / 16 * 16 + n / 2 % 2 * 8 + lane_index() / 4; }
  static __device__ int column_of(int n) { return n / 4 % 4 * 8 + lane_index() % 4 * 2 + n % 2; }

  template <bool kTf32>
  __device__ __forceinline__ void multiply(const Part& a0, const Part& a1, const Part& b0, const Part& b1) {
#pragma unroll
    for (int piece = 0; piece < 8; ++piece) {
      const Part& a = piece < 4 ? a0 : a1;
      const uint32_t* b = (piece % 4 < 2 ? b0 : b1) + piece % 2 * 2;
      if constexpr (kTf32) {
        ptx::mma_tf32(pieces_[piece], a, b[0], b[1]);
      } else {
        ptx::mma_bf16(pieces_[piece], a, b[0], b[1]);
      }
    }
  }

  float pieces_[8][4] = {};
};

}  // namespace whiten
