// The covariance in double, for a solver that needs eigenvalues which float's rounding would hide.
#pragma once

#include <vector>

#include "chunks.h"

namespace whiten::cpu {
namespace {

constexpr int kExactRows = 4, kExactColumns = kLanes;  // a tile: two vectors of doubles in each row

// products += xᵀ x, for the tiles that reach the upper triangle. Rows of both are `stride` apart.
void add_exact_products(double* products, const double* x, int64_t stride, int size, int samples,
                        Prefetcher& prefetcher) {
  for (int top = 0; top < size; top += kExactRows) {
    for (int left = top / kExactColumns * kExactColumns; left < size; left += kExactColumns) {
      WideVector sums[kExactRows] = {};
      const double* row = x;
#pragma GCC unroll 2
      for (int k = 0; k < samples; ++k, row += stride) {
        const Doubles low = load<Doubles>(row + left), high = load<Doubles>(row + left + kLanes / 2);
#pragma GCC unroll 4
        for (int i = 0; i < kExactRows; ++i)
          sums[i].low += row[top + i] * low, sums[i].high += row[top + i] * high;
      }
#pragma GCC unroll 4
      for (int i = 0; i < kExactRows; ++i) sums[i].add_to(products + (top + i) * stride + left);
      prefetcher.turn(samples / (2 * kTurn));
    }
  }
}

// As `region_moments`, of x alone. The subtraction and the products of floats are all but exact in double.
void exact_moments(const Moments& call, const Region& region, double* totals) {
  const int size = call.shape.size, groups = region.channels / size, padded = round_up(size, kLanes);
  const int64_t stride = padded_row(2 * padded) / 2;
  const int64_t group_stride = (padded + 1) * stride;  // the products, and then the sums
  const ChunkPanel panel(size, size);
  const Row shift(call.shift, region);
  std::vector<double> memory(kChunk * stride + groups * group_stride + kLine / 2);
  double* const x = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(double);
  double* const products = x + kChunk * stride;

  for (int64_t first = region.first_sample; first < region.end_sample; first += kChunk) {
    const Region chunk = region.part(first, kChunk);
    Prefetcher prefetcher;
    prefetch(prefetcher, call.x, call.shape.inner, region.part(first + kChunk, kChunk));
    prefetcher.spread_over(groups * padded * padded / (2 * kExactRows * kExactColumns) * kChunk /
                           (2 * kTurn));
    for (int group = 0; group < groups; ++group) {
      const Matrix from = view_or_read(panel, call.x, call.shape, chunk.columns(group * size, size));
      double* const own = products + group * group_stride;
      for (int j = 0; j < size; j += kLanes) {
        const WideVector negated = WideVector::of(-load(shift.values + group * size + j));
        WideVector sum = {};
        for (int i = 0, samples = chunk.samples(); i < samples; ++i) {
          const WideVector centred = WideVector::of(load(from.data + i * from.row + j)) + negated;
          store(x + i * stride + j, centred.low);
          store(x + i * stride + j + kLanes / 2, centred.high);
          sum = sum + centred;
        }
        sum.add_to(own + padded * stride + j);
      }
      add_exact_products(own, x, stride, size, chunk.samples(), prefetcher);
    }
  }
  for (int group = 0; group < groups; ++group) {
    const double* const own = products + group * group_stride;
    double* const total = totals + (region.first_channel + group * size) * (size + 2);
    for (int i = 0; i < size; ++i) {
      for (int j = i; j < size; ++j) total[i * size + j] = total[j * size + i] = own[i * stride + j];
      total[size * size + i] = total[size * (size + 1) + i] = own[padded * stride + i];
    }
  }
}

}  // namespace
}  // namespace whiten::cpu
