// The two passes over an activation. Each copies a chunk into a panel of samples × channels, whatever the
// layout, and multiplies there while the next chunk is fetched.
#pragma once

#include <memory>

#include "activations.h"

namespace whiten::cpu {
namespace {

constexpr int kChunk = 64;          // samples
constexpr int kChunksInFloat = 64;  // then the moments move to double, so their error does not grow with m
constexpr int kItemsPerThread = 4;  // so that a thread that is held up delays the rest but little
constexpr int64_t kItemElements = 1 << 15;  // at least, or setting an item up costs more than it saves

// A group's last tile overhangs into the next group, or into the padding after the last one.
class ChunkPanel : public Panel<kChunk, kWidestGroup + kTileColumns> {
 public:
  ChunkPanel(int channels, int size) : Panel(channels - size + round_up(size, kTileColumns)) {
    if (size % kTileColumns) zero(kChunk);
  }
};
using MatrixPanel = Panel<kWidestGroup, kWidestGroup>;  // the matrices of a band, one below the other

// Cuts an activation into bands of channels and splits of samples: one item of work for each pair.
class Partition {
 public:
  Partition(const Shape& shape, int threads)
      : shape_(shape),
        band_(std::min(kWidestGroup / shape.size, shape.groups) * shape.size),
        bands_(ceil_div(shape.channels(), band_)) {
    const int64_t wanted = threads == 1 ? 1 : ceil_div(kItemsPerThread * threads, bands_);
    split_ = round_up(std::max(ceil_div(shape.samples(), wanted), kItemElements / band_), kChunk);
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

void prefetch_chunk(Prefetcher& prefetcher, const Array& array, int64_t inner, const Region& chunk) {
  if (!array.data || chunk.samples() <= 0) return;
  if (inner > 1 && inner < kLine) return;  // small planes lie side by side, which the hardware foresees
  for_each_run(array, inner, chunk,
               [&](Matrix run, int, int samples) { prefetcher.add(run, samples, chunk.channels); });
}

// Adds up the panel's samples in the precision of Sum, after subtracting `shift` from them in place.
template <class Sum, bool kShifts>
void add_samples(double* sums, Matrix panel, const Region& chunk, const float* shift) {
  constexpr int kTwoLines = 2 * kLine;  // enough sums at once that none waits for its last addition
  const int samples = chunk.samples();
  const auto add_strip = [&](int j, auto width) {
    Sum strip[width] = {};
    float centre[width] = {};
    if (kShifts) std::copy_n(shift + j, width(), centre);
    for (int i = 0; i < samples; ++i) {
      float* values = panel.data + i * panel.row + j;
#pragma omp simd
      for (int k = 0; k < width(); ++k) strip[k] += kShifts ? values[k] -= centre[k] : values[k];
    }
    for (int k = 0; k < width; ++k) sums[j + k] += strip[k];
  };
  int j = 0;
  for (; j + kLine < chunk.channels; j += kTwoLines) add_strip(j, Constant<kTwoLines>());
  if (j < chunk.channels) add_strip(j, Constant<kLine>());
}

// Adds the moments of a region to `totals`, which is laid out as `call.sums` is.
void region_moments(const Moments& call, const Region& region, double* totals) {
  const int size = call.shape.size, groups = region.channels / size;
  const int64_t inner = call.shape.inner;
  const bool symmetric = !call.y.data;
  ChunkPanel x(region.channels, size), y(region.channels, size);
  MatrixPanel products(size);
  const Row shift(call.shift, region);

  for (int64_t start = region.first_sample; start < region.end_sample; start += kChunksInFloat * kChunk) {
    const int64_t end = std::min<int64_t>(start + kChunksInFloat * kChunk, region.end_sample);
    double x_sums[kWidestGroup] = {}, y_sums[kWidestGroup] = {};
    for (int64_t first = start; first < end; first += kChunk) {
      const Region chunk = region.part(first, kChunk), next = region.part(first + kChunk, kChunk);
      read(x, call.x, inner, chunk);
      if (symmetric) {
        add_samples<float, true>(x_sums, x, chunk, shift.values);
      } else {
        // This sum is multiplied by the mean of y. In float, a value that recurs, such as a ReLU's zero,
        // would be rounded the same way each time.
        add_samples<double, true>(x_sums, x, chunk, shift.values);
        read(y, call.y, inner, chunk);
        add_samples<float, false>(y_sums, y, chunk, nullptr);
      }
      const Extent extent{size, size, chunk.samples(), symmetric};
      Prefetcher prefetch;
      prefetch_chunk(prefetch, call.x, inner, next);
      prefetch_chunk(prefetch, call.y, inner, next);
      prefetch.spread_over(groups * extent.tiles());
      for (int c = 0; c < region.channels; c += size) {
        multiply(products.from(c, 0), x.from(0, c).transposed(), (symmetric ? x : y).from(0, c), extent,
                 first > start, prefetch);
      }
    }
    for (int c = 0; c < region.channels; c += size) {
      double* total = totals + (region.first_channel + c) * (size + 2);
      for (int i = 0; i < size; ++i, total += size) {
        const float* row = products.at(c + i, 0);
        const int mirrored = symmetric ? i : 0;
        for (int j = 0; j < mirrored; ++j) total[j] += *products.at(c + j, i);
        for (int j = mirrored; j < size; ++j) total[j] += row[j];
      }
      for (int j = 0; j < size; ++j) {
        total[j] += x_sums[c + j];
        total[size + j] += (symmetric ? x_sums : y_sums)[c + j];
      }
    }
  }
}

void moments(const Moments& call, int threads) {
  const Partition partition(call.shape, threads);
  const int64_t length = call.shape.channels() * (call.shape.size + 2), splits = partition.splits();
  const std::unique_ptr<double[]> partial(new double[splits * length]());
  for_each_item(partition.items(), threads, [&](int64_t item) {
    region_moments(call, partition.region(item), &partial[partition.split_of(item) * length]);
  });
  std::fill_n(call.sums, length, 0.0);
  for (int64_t split = 0; split < splits; ++split) {
    for (int64_t i = 0; i < length; ++i) call.sums[i] += partial[split * length + i];
  }
}

void read_matrices(MatrixPanel& panel, const Array& matrices, int size, const Region& region) {
  if (!matrices.data) return;
  if (size % kTileColumns) panel.zero(region.channels);
  for (int c = 0; c < region.channels; c += size) {
    copy(panel.from(c, 0), matrix_of(matrices, (region.first_channel + c) / size), size, size);
  }
}

// Calls visit(offset in a panel, channel) for each vector of a chunk.
template <class Visit>
void for_each_vector(const Region& chunk, int64_t row, const Visit& visit) {
  const int samples = chunk.samples(), channels = chunk.channels;
  for (int i = 0; i < samples; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < channels; j += kLanes) visit(i * row + j, j);
  }
}

void region_apply(const Apply& call, const Region& region) {
  const int size = call.shape.size, groups = region.channels / size;
  const int64_t inner = call.shape.inner;
  ChunkPanel x(region.channels, size), y(region.channels, size), out(region.channels, size);
  float *const x_data = x.data, *const out_data = out.data;
  MatrixPanel x_matrix(size), y_matrix(size);
  read_matrices(x_matrix, call.x_matrix, size, region);
  read_matrices(y_matrix, call.y_matrix, size, region);
  const Row shift(call.shift, region), scale(call.x_scale, region), offset(call.offset, region);
  const bool multiplies_x = call.x_matrix.data, multiplies_y = call.y_matrix.data;

  for (int64_t first = region.first_sample; first < region.end_sample; first += kChunk) {
    const Region chunk = region.part(first, kChunk), next = region.part(first + kChunk, kChunk);
    if (call.x.data) {
      read(x, call.x, inner, chunk);
      for_each_vector(chunk, x.row, [&](int64_t at, int j) {
        store(x_data + at, load(x_data + at) - load(shift.values + j));
      });
    }
    if (call.y.data) read(y, call.y, inner, chunk);

    const Extent extent{chunk.samples(), size, size};
    Prefetcher prefetch;
    prefetch_chunk(prefetch, call.out, inner, chunk);
    prefetch_chunk(prefetch, call.x, inner, next);
    prefetch_chunk(prefetch, call.y, inner, next);
    prefetch.spread_over(groups * extent.tiles() * (multiplies_x + multiplies_y));
    for (int c = 0; c < region.channels;
         c += size) {  // in order: each group overwrites the last one's overhang
      if (multiplies_x) multiply(out.from(0, c), x.from(0, c), x_matrix.from(c, 0), extent, false, prefetch);
      if (multiplies_y)
        multiply(out.from(0, c), y.from(0, c), y_matrix.from(c, 0), extent, multiplies_x, prefetch);
    }

    const bool scales = call.x_scale;
    for_each_vector(chunk, x.row, [&](int64_t at, int j) {
      const Vector sum = load(out_data + at) + load(offset.values + j);
      store(out_data + at, scales ? sum + load(x_data + at) * load(scale.values + j) : sum);
    });
    write(call.out, out, inner, chunk);
  }
}

void apply(const Apply& call, int threads) {
  const Partition partition(call.shape, threads);
  for_each_item(partition.items(), threads,
                [&](int64_t item) { region_apply(call, partition.region(item)); });
}

}  // namespace
}  // namespace whiten::cpu
