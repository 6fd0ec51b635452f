// A sum of products and scaled matrices that fit the cache, one tile of registers at a time.
#pragma once

#include "nonlinearities.h"
#include "panels.h"
#include "prefetcher.h"

namespace whiten::cpu {
namespace {

// The largest tile is 6 rows of 2 vectors in AVX2's 16 registers, and of 4 in the 32 of AVX-512 and NEON.
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int tile_rows(int vectors) { return vectors < kTileVectors ? 8 : 6; }
constexpr int kMostAddends = kMostPowers + 1;  // one for a product that was taken apart
constexpr int kTurn = 4;                       // steps of the depth in one turn of the innermost loop

struct Pair {
  Matrix a, b;
};

struct Scaled {
  float scale;
  Matrix matrix;
};

// α Σ a b + Σ scale · matrix. Each list ends at its first term without data.
struct Sum {
  float alpha;
  Pair products[2];
  Scaled addends[kMostAddends];
};

struct Extent {
  int rows, columns, depth;
  bool upper = false;  // leaves out most of what lies below the diagonal

  // Roughly, and no more than, how many turns one product takes.
  int turns() const {
    const int vectors = ceil_div(columns, kLanes);
    const int tiles = ceil_div(rows, tile_rows(vectors)) * ceil_div(vectors, kTileVectors);
    return (upper ? tiles / 2 + 1 : tiles) * (depth / kTurn);
  }
};

struct Tiling {
  Matrix out;
  const Sum& sum;
  int depth;
  bool rectifies;
  Prefetcher& prefetcher;
};

// In an unrolled loop, GCC would otherwise give each address a register of its own, and spill them.
template <class Float>
WHITEN_INLINE inline void keep_in_register(Float*& address) {
  asm("" : "+r"(address));
}

// A run of tiles, down a column or across a row. The sums start from zero, so that a long sum is rounded as
// short ones are.
template <int kRows, int kVectors>
WHITEN_NOINLINE void multiply_tiles(const Tiling& tiling, int64_t top, int64_t left, int count, bool down) {
  const Sum& sum = tiling.sum;
  Prefetcher& prefetcher = tiling.prefetcher;
  int64_t wait = prefetcher.wait;
  for (; count > 0; --count, down ? top += kRows : left += kVectors * kLanes) {
    Vector sums[kRows][kVectors] = {};
    // Calls visit(a sum, its place in the matrix).
    const auto for_each_sum = [&](Matrix matrix, const auto& visit) WHITEN_INLINE {
      float* row = matrix.data + top * matrix.row + left;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i, row += matrix.row) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) visit(sums[i][v], row + v * kLanes);
      }
    };
    for (const Pair& pair : sum.products) {
      if (!pair.a.data) break;
      const int64_t a_row = pair.a.row, a_step = pair.a.column, b_step = pair.b.row;
      const float *a = pair.a.data + top * a_row, *b = pair.b.data + left;
      const auto step = [&]() WHITEN_INLINE {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sums[i][v] += a[i * a_row] * load(b + v * kLanes);
        }
        a += a_step, b += b_step;
        keep_in_register(a), keep_in_register(b);
      };
      int steps = tiling.depth;
      for (; steps >= kTurn; steps -= kTurn) {
#pragma GCC unroll 4
        for (int k = 0; k < kTurn; ++k) step();
        prefetcher.turn_of(wait);
      }
      for (; steps > 0; --steps) step();
    }
    if (const float alpha = sum.alpha; alpha != 1)
      for_each_sum(tiling.out, [&](Vector& value, float*) { value *= alpha; });
    for (const Scaled& addend : sum.addends) {
      if (!addend.matrix.data) break;
      for_each_sum(addend.matrix, [&](Vector& value, float* at) { value += addend.scale * load(at); });
    }
    if (tiling.rectifies) for_each_sum(tiling.out, [](Vector& value, float*) { value = relu(value); });
    for_each_sum(tiling.out, [](Vector& value, float* at) { store(at, value); });
  }
  prefetcher.wait = wait;
}

// Rows `top` to `bottom` of `across` tiles, side by side.
template <int kVectors>
void multiply_rows(const Tiling& tiling, int top, int bottom, int left, int across) {
  const auto take = [&](auto rows, int count) {
    if (across == 1 && count > 0) multiply_tiles<rows, kVectors>(tiling, top, left, count, true);
    for (int i = 0; across > 1 && i < count; ++i)
      multiply_tiles<rows, kVectors>(tiling, top + i * rows, left, across, false);
    top += count * rows;
  };
  constexpr int kRows = tile_rows(kVectors);
  const int rows = bottom - top;
  // Under 4 rows, each sum waits for its last, so 4 + 4 is better than 6 + 2.
  take(Constant<kRows>(), rows / kRows - (kRows == 6 && rows > 6 && rows % 6 == 2));
  take(Constant<4>(), (bottom - top) / 4);
  take(Constant<2>(), (bottom - top) / 2);
  take(Constant<1>(), bottom - top);
}

void multiply_rectangle(const Tiling& tiling, int top, int bottom, int left, int right) {
  if (top >= bottom || left >= right) return;
  const int vectors = ceil_div(right - left, kLanes), across = vectors / kTileVectors;
  if (across) multiply_rows<kTileVectors>(tiling, top, bottom, left, across);
  left += across * kTileColumns;
  if (vectors % kTileVectors == 1) multiply_rows<1>(tiling, top, bottom, left, 1);
  if constexpr (kTileVectors == 4) {
    if (vectors % 4 == 2) multiply_rows<2>(tiling, top, bottom, left, 1);
    if (vectors % 4 == 3) multiply_rows<3>(tiling, top, bottom, left, 1);
  }
}

// out = sum, or its ReLU. All but the left factors have contiguous rows, which are used up to a whole number
// of vectors. `out` may be an addend, and a left factor if its rows are no longer than a tile's.
void multiply(Matrix out, const Sum& sum, Extent extent, Prefetcher* prefetcher = nullptr,
              bool rectifies = false) {
  Prefetcher idle;
  const Tiling tiling{out, sum, extent.depth, rectifies, prefetcher ? *prefetcher : idle};
  if (!extent.upper) return multiply_rectangle(tiling, 0, extent.rows, 0, extent.columns);
  for (int top = 0; top < extent.rows; top += kLine) {
    const int bottom = std::min(top + kLine, extent.rows);
    int left = top;
    if constexpr (kLanes < kLine) {  // three quarters of the square on the diagonal
      const int middle = std::min(top + kLine / 2, bottom);
      multiply_rectangle(tiling, top, middle, top, bottom);
      multiply_rectangle(tiling, middle, bottom, middle, bottom);
      left = bottom;
    }
    multiply_rectangle(tiling, top, bottom, left, extent.columns);
  }
}

}  // namespace
}  // namespace whiten::cpu
