// The two passes over an activation. Each copies a chunk into a panel of samples × channels, whatever the
// layout, and multiplies there while the next chunk is fetched.
#pragma once

#include <memory>

#include "activations.h"

namespace whiten::cpu {
namespace {

constexpr int kChunk = 64;          // samples
constexpr int kChunksInFloat = 64;  // then the moments move to double, so their error does not grow with m
constexpr int64_t kItemElements = 1 << 16;  // at least, or setting an item up costs more than it saves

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
  // With several items for each thread, one that is held up delays the rest but little.
  Partition(const Shape& shape, int threads, int items_per_thread)
      : shape_(shape),
        band_(std::min(kWidestGroup / shape.size, shape.groups) * shape.size),
        bands_(ceil_div(shape.channels(), band_)) {
    const int64_t wanted = threads == 1 ? 1 : ceil_div(items_per_thread * threads, bands_);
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

// Asks for a chunk a few cache lines at a time, between tiles. The hardware cannot foresee short
// rows.
class Prefetcher {
 public:
  void add(Matrix matrix, int rows, int columns) {
    if (count_ == kCapacity) return;
    if (matrix.column == 1) {
      runs_[count_++] = {matrix.data, matrix.row, rows, columns};
    } else if (matrix.row == 1) {
      runs_[count_++] = {matrix.data, matrix.column, columns, rows};
    }
  }

  void spread_over(int tiles) {
    int rows = 0;
    for (int i = 0; i < count_; ++i) rows += runs_[i].rows;
    rows_per_tile_ = ceil_div(rows, std::max(tiles, 1));
  }

  void operator()() {
    for (int done = 0; done < rows_per_tile_ && next_ < count_; ++done) {
      Rows& run = runs_[next_];
      for (int j = 0; j < run.length; j += kLine) __builtin_prefetch(run.data + j, 0, 2);
      run.data += run.stride;
      if (--run.rows == 0) ++next_;
    }
  }

 private:
  struct Rows {
    const float* data;
    int64_t stride;
    int rows, length;
  };
  static constexpr int kCapacity = 12;
  Rows runs_[kCapacity];
  int count_ = 0, next_ = 0, rows_per_tile_ = 0;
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
  using Sums = std::conditional_t<std::is_same_v<Sum, float>, Vector, Doubles>;
  using Floats = std::conditional_t<std::is_same_v<Sum, float>, Vector, HalfVector>;
  constexpr int kStep = sizeof(Sums) / sizeof(Sum), kSteps = kLine / kStep;
  const int samples = chunk.samples();
  for (int j = 0; j < chunk.channels; j += kLine) {
    Floats centre[kSteps];
    Sums even[kSteps] = {}, odd[kSteps] = {};  // two, as each addition waits for the one before
#pragma GCC unroll 8
    for (int v = 0; v < kSteps; ++v) centre[v] = kShifts ? load<Floats>(shift + j + v * kStep) : Floats{};
    const auto add = [&](Sums(&line)[kSteps], float* values) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int v = 0; v < kSteps; ++v) {
        Floats value = load<Floats>(values + v * kStep);
        if (kShifts) store(values + v * kStep, value -= centre[v]);
        line[v] += widen<Sums>(value, std::make_integer_sequence<int, kStep>());
      }
    };
    float* values = panel.data + j;
    for (int i = 0; i + 1 < samples; i += 2, values += 2 * panel.row)
      add(even, values), add(odd, values + panel.row);
    if (samples % 2) add(even, values);
#pragma GCC unroll 8
    for (int v = 0; v < kSteps; ++v) {
      const Sums line = even[v] + odd[v];
#pragma GCC unroll 16
      for (int lane = 0; lane < kStep; ++lane) sums[j + v * kStep + lane] += line[lane];
    }
  }
}

// Writes the moments of a region to `totals`, which is laid out as `call.sums` is.
void region_moments(const Moments& call, const Region& region, double* totals) {
  const int size = call.shape.size, groups = region.channels / size;
  const int64_t inner = call.shape.inner;
  const bool symmetric = !call.y.data;
  ChunkPanel x(region.channels, size), y(region.channels, size);
  MatrixPanel products(size);
  const Row shift(call.shift, region);
  std::fill_n(totals + region.first_channel * (size + 2), region.channels * (size + 2), 0.0);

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
        const Matrix total = products.from(c, 0), so_far = first > start ? total : Matrix{};
        multiply(total, x.from(0, c).transposed(), (symmetric ? x : y).from(0, c), so_far, extent, prefetch);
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
  const Partition partition(call.shape, threads, 4);  // few, as each split has its own partial sums
  const int64_t length = call.shape.channels() * (call.shape.size + 2), splits = partition.splits();
  const std::unique_ptr<double[]> partial(new double[splits * length]);
  for_each_item(partition.items(), threads, [&](int64_t item) {
    region_moments(call, partition.region(item), &partial[partition.split_of(item) * length]);
  });
  constexpr int kPiece = 512;
  for_each_item(ceil_div(length, kPiece), splits > 1 ? threads : 1, [&](int64_t piece) {
    const int64_t start = piece * kPiece, count = std::min<int64_t>(kPiece, length - start);
    std::copy_n(&partial[start], count, call.sums + start);
    for (int64_t split = 1; split < splits; ++split) {
#pragma omp simd
      for (int64_t i = start; i < start + count; ++i) call.sums[i] += partial[split * length + i];
    }
  });
}

void read_matrices(MatrixPanel& panel, const Array& matrices, int size, const Region& region) {
  if (!matrices.data) return;
  if (size % kTileColumns) panel.zero(region.channels);
  for (int c = 0; c < region.channels; c += size) {
    copy(panel.from(c, 0), matrix_of(matrices, (region.first_channel + c) / size), size, size);
  }
}

// Calls visit(offset in a panel, the rows' vectors there) for each vector of a chunk.
template <class Visit, class... Rows>
void for_each_vector(const Region& chunk, int64_t stride, const Visit& visit, const Rows&... rows) {
  const int64_t end = chunk.samples() * stride;
  for (int j = 0; j < chunk.channels; j += kLanes) {
    [&](auto... vectors) {
#pragma GCC unroll 4
      for (int64_t at = j; at < end; at += stride) visit(at, vectors...);
    }(load(rows.values + j)...);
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
  const Row shift(call.shift, region), scale(call.x_scale, region);
  Row offset(call.offset, region);
  const bool multiplies_x = call.x_matrix.data, multiplies_y = call.y_matrix.data;

  for (int64_t first = region.first_sample; first < region.end_sample; first += kChunk) {
    const Region chunk = region.part(first, kChunk), next = region.part(first + kChunk, kChunk);
    if (call.x.data) read(x, call.x, inner, chunk);
    if (multiplies_x) {
      const auto centre = [=](int64_t at, Vector by) { store(x_data + at, load(x_data + at) - by); };
      for_each_vector(chunk, x.row, centre, shift);
    }
    if (call.y.data) read(y, call.y, inner, chunk);

    const Extent extent{chunk.samples(), size, size};
    Prefetcher prefetch;
    prefetch_chunk(prefetch, call.out, inner, chunk);
    prefetch_chunk(prefetch, call.x, inner, next);
    prefetch_chunk(prefetch, call.y, inner, next);
    prefetch.spread_over(groups * extent.tiles() * (multiplies_x + multiplies_y));
    // In order: each group overwrites the last one's overhang.
    for (int c = 0; c < region.channels; c += size) {
      const Matrix total = out.from(0, c), offsets{offset.values + c, 0, 1};
      if (multiplies_x) multiply(total, x.from(0, c), x_matrix.from(c, 0), offsets, extent, prefetch);
      const Matrix so_far = multiplies_x ? total : offsets;
      if (multiplies_y) multiply(total, y.from(0, c), y_matrix.from(c, 0), so_far, extent, prefetch);
    }
    if (call.x_scale) {
      const auto add_scaled = [=](int64_t at, Vector centre, Vector factor) {
        store(out_data + at, load(out_data + at) + (load(x_data + at) - centre) * factor);
      };
      for_each_vector(chunk, x.row, add_scaled, shift, scale);
    }
    write(call.out, out, inner, chunk);
  }
}

void apply(const Apply& call, int threads) {
  const Partition partition(call.shape, threads, 16);
  for_each_item(partition.items(), threads,
                [&](int64_t item) { region_apply(call, partition.region(item)); });
}

}  // namespace
}  // namespace whiten::cpu
