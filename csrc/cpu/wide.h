// The covariance of a group that is too wide for one panel: its upper triangle, in square blocks.
#pragma once

#include <vector>

#include "chunks.h"
#include "products.h"

namespace whiten::cpu {
namespace {

constexpr int kStripRow = padded_row(kStrip);

// Writes the moments of some samples of one group to `totals`, which is laid out as `call.sums` is.
void wide_moments(const Moments& call, const Region& region, double* totals) {
  const int size = region.channels, strips = ceil_div(size, kStrip), blocks = strips * (strips + 1) / 2;
  const auto width = [&](int strip) { return up_to(size, strip * kStrip, kStrip); };
  const Scratch x_memory(1, strips, kChunk, kStripRow), products_memory(1, blocks, kStrip, kStripRow);
  const Stack x = x_memory.of(0), products = products_memory.of(0);
  // Calls visit(i, j, the product of strips i and j). Strip j stays in the cache while the others pass it.
  const auto for_each_block = [&](const auto& visit) {
    for (int j = 0, block = 0; j < strips; ++j) {
      for (int i = 0; i <= j; ++i) visit(i, j, products[block++]);
    }
  };
  std::fill_n(x[strips - 1].data, kChunk * kStripRow, 0.0f);
  std::vector<float> shift(strips * kStrip);
  std::copy_n(call.shift + region.first_channel, size, shift.begin());
  std::vector<double> x_sums(strips * kStrip);
  const int64_t c = size;
  double* const total = totals + region.first_channel * (c + 2);
  std::fill_n(total, c * c, 0.0);

  for (int64_t start = region.first_sample; start < region.end_sample; start += kChunksInFloat * kChunk) {
    const int64_t end = std::min<int64_t>(start + kChunksInFloat * kChunk, region.end_sample);
    for (int64_t first = start; first < end; first += kChunk) {
      const Region chunk = region.part(first, kChunk);
      Prefetcher prefetcher;
      for (int strip = 0; strip < strips; ++strip) {
        const int left = strip * kStrip;
        const Region part{first, chunk.end_sample, region.first_channel + left, width(strip)};
        read(x[strip], call.x, call.shape.inner, part);
        centre_and_add<false>(&x_sums[left], x[strip], x[strip], part, &shift[left], prefetcher);
      }
      prefetch(prefetcher, call.x, call.shape.inner, region.part(first + kChunk, kChunk));
      prefetcher.spread_over(strips * strips / 2 * Extent{kStrip, kStrip, kChunk}.turns());
      for_each_block([&](int i, int j, Matrix block) {
        const Extent extent{width(i), width(j), chunk.samples(), i == j};
        multiply(block, {1, {{x[i].transposed(), x[j]}}, {{1, first > start ? block : Matrix{}}}}, extent,
                 &prefetcher);
      });
    }
    for_each_block([&](int i, int j, Matrix block) {
      if (i == j) mirror_upper_triangle(block, width(i));
      const auto add = [&](int i, int j, Matrix from) {
        for (int row = 0; row < width(i); ++row) {
          double* const to = total + (i * kStrip + row) * c + j * kStrip;
          const int columns = width(j);
#pragma omp simd
          for (int column = 0; column < columns; ++column) to[column] += from.at(row, 0)[column];
        }
      };
      add(i, j, block);
      if (i == j) return;
      Panel<kStrip, kStrip> turned(kStrip);
      copy(turned, block.transposed(), width(j), width(i));
      add(j, i, turned);
    });
  }
  for (const int64_t row : {c, c + 1}) std::copy_n(x_sums.begin(), c, total + row * c);
}

}  // namespace
}  // namespace whiten::cpu
