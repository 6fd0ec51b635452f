// Shares the two passes over an activation among the threads.
#pragma once

#include <memory>

#include "chunks.h"
#include "exact.h"
#include "lines.h"
#include "planes.h"
#include "wide.h"

namespace whiten::cpu {
namespace {

constexpr int64_t kItemElements = 1 << 16;  // at least, or setting an item up costs more than it saves

// Cuts an activation into bands of channels and splits of samples: one item of work for each pair.
class Partition {
 public:
  // With several items for each thread, one that is held up delays the rest but little.
  Partition(const Shape& shape, bool one_group, int threads, int items_per_thread)
      : shape_(shape),
        band_((one_group ? 1 : groups_in_band(shape, threads)) * shape.size),
        bands_(ceil_div(shape.channels(), band_)) {
    const int64_t wanted = threads == 1 ? 1 : ceil_div(items_per_thread * threads, bands_);
    split_ = round_up(
        std::max(ceil_div(shape.samples(), wanted), kItemElements / std::min<int64_t>(band_, 256)), kChunk);
  }

  int64_t splits() const { return ceil_div(shape_.samples(), split_); }
  int64_t items() const { return splits() * bands_; }
  int64_t split_of(int64_t item) const { return item / bands_; }

  Region region(int64_t item) const {
    const int64_t sample = split_of(item) * split_, channel = item % bands_ * band_;
    const int channels = std::min(band_, shape_.channels() - channel);
    return {sample, std::min(sample + split_, shape_.samples()), channel, channels};
  }

 private:
  Shape shape_;
  int64_t band_, bands_, split_;
};

// The planes' dot products end by adding up their lanes, which few samples would not repay.
bool moments_suit_planes(const Moments& call) {
  return suits_planes(call.shape, {&call.x, &call.y, &call.gate.out}) &&
         call.shape.samples() >= 32 * call.shape.size;
}

auto moments_kernel(const Moments& call) {
  if (call.shape.size > kWidestGroup) return wide_moments;
  if (moments_suit_planes(call)) return plane_moments;
  const bool has_relu = call.sums && call.gate.kind == Nonlinearity::kRelu;
  return has_relu && suits_lines(call.shape, {&call.x, &call.y, &call.gate.out}) ? line_moments
                                                                                 : region_moments;
}

auto apply_kernel(const Apply& call) {
  if (suits_planes(call.shape, {&call.out, &call.x, &call.y})) return plane_apply;
  if (!call.x_matrix.data || !suits_lines(call.shape, {&call.out, &call.x, &call.y})) return region_apply;
  return call.y.data ? &line_apply<true> : &line_apply<false>;
}

void moments(const Moments& call, int threads, bool exact = false) {
  const auto kernel = exact ? exact_moments : moments_kernel(call);
  const bool wide = kernel == wide_moments, planar = kernel == plane_moments;
  // Few items, as each split has its own partial sums.
  const Partition partition(call.shape, wide || planar, threads, wide ? 1 : 4);
  const int64_t length = call.sums ? call.shape.channels() * (call.shape.size + 2) : 0,
                splits = partition.splits();
  const std::unique_ptr<double[]> partial(new double[(splits - 1) * length]);  // of all but the first split
  for_each_item(partition.items(), threads, [&](int64_t item) {
    const int64_t split = partition.split_of(item);
    kernel(call, partition.region(item), split && length ? &partial[(split - 1) * length] : call.sums);
  });
  if (splits == 1 || !length) return;
  constexpr int kPiece = 512;
  for_each_item(ceil_div(length, kPiece), splits * length > kItemElements ? threads : 1, [&](int64_t piece) {
    const int64_t start = piece * kPiece, count = std::min<int64_t>(kPiece, length - start);
    for (int64_t split = 0; split < splits - 1; ++split) {
#pragma omp simd
      for (int64_t i = start; i < start + count; ++i) call.sums[i] += partial[split * length + i];
    }
  });
}

void apply(const Apply& call, int threads) {
  const auto kernel = apply_kernel(call);
  const Partition partition(call.shape, kernel == plane_apply, threads, 16);
  for_each_item(partition.items(), threads, [&](int64_t item) { kernel(call, partition.region(item)); });
}

}  // namespace
}  // namespace whiten::cpu
