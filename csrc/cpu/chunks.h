// The two passes over a region of an activation in any layout. Each centres a chunk into a panel of samples ×
// channels, and multiplies there while the next chunk is fetched.
#pragma once

#include "activations.h"
#include "tiles.h"

namespace whiten::cpu {
namespace {

constexpr int kChunk = 64;          // samples
constexpr int kChunksInFloat = 64;  // then the moments move to double, so their error does not grow with m
constexpr int kApplyChunk = 48;     // whole tiles
constexpr int kSlab = 64;           // channels

constexpr int kBandMatrixFloats = 256 * padded_row(64);

// How many groups a region may hold. Where channels are adjacent, a narrow band reads memory in short runs,
// which pays only if there are too few samples to share out.
int64_t groups_in_band(const Shape& shape, int threads) {
  const bool wide = shape.inner == 1 && shape.size % kLanes == 0 && shape.samples() >= 1024 * threads;
  const int64_t channels =
      wide ? std::min<int64_t>(kWidestBand, kBandMatrixFloats / padded_row(shape.size)) : kWidestGroup;
  return std::clamp<int64_t>(channels / shape.size, 1, shape.groups);
}

// How many channels of a chunk are taken at a time: few, so that they stay in the first cache. A group that
// ends inside a vector overhangs into the next, which must then come after it in the same panel.
int slab_width(const Region& region, int size) {
  return size % kLanes ? region.channels : std::max(kSlab / size, 1) * size;
}

class ChunkPanel : public Panel<kChunk, kWidestGroup + kLine> {
 public:
  ChunkPanel(int channels, int size) : Panel(channels - size + round_up(size, kLanes)) {
    if (size % kLanes) zero(kChunk);
  }
};

// The matrices of a region's groups, one below the other. `groups_in_band` makes them fit.
class MatrixPanel : public Panel<kBandMatrixFloats / kLine, kLine> {
 public:
  MatrixPanel(const Matrices& matrices, int size, const Region& region) : Panel(size) {
    if (!matrices.data) return;
    if (size % kLanes) zero(region.channels);
    for (int c = 0; c < region.channels; c += size)
      copy(from(c, 0), matrices[(region.first_channel + c) / size], size, size);
  }
};

// The chunk where it lies, if its rows are whole vectors as a panel's are, and otherwise no matrix.
Matrix in_place(const Activation& array, const Shape& shape, const Region& chunk) {
  if (array.dtype != Dtype::kFloat32) return {};
  if (!array.data || shape.inner != 1 || array.strides[1] != 1 || shape.size % kLanes) return {};
  const int64_t start = chunk.first_sample * array.strides[0] + chunk.first_channel;
  return {static_cast<float*>(array.data) + start, array.strides[0], 1};
}

// The chunk where it lies if a tile can take it so, or else its copy in the panel.
Matrix view_or_read(Matrix panel, const Activation& array, const Shape& shape, const Region& chunk) {
  if (const Matrix view = in_place(array, shape, chunk); view.data) return view;
  read(panel, array, shape.inner, chunk);
  return panel;
}

// Calls visit(j, the vectors value(i, j) of four samples i) for each vector of channels j. Zeros make up the
// last four.
template <class Value, class Visit>
inline void for_each_four(const Region& chunk, Prefetcher& prefetcher, Value value, Visit visit) {
  const int64_t samples = chunk.samples(), channels = chunk.channels;
  int64_t i = 0;
  for (; i + 4 <= samples; i += 4) {
    for (int64_t j = 0; j < channels; j += kLanes) {
      const Vector a = value(i, j), b = value(i + 1, j), c = value(i + 2, j), d = value(i + 3, j);
      visit(j, a, b, c, d);
    }
    prefetcher.turn(ceil_div(4 * channels, kTurnElements));
  }
  for (; i < samples; ++i) {
    for (int64_t j = 0; j < channels; j += kLanes) visit(j, value(i, j), Vector{}, Vector{}, Vector{});
  }
}

// Adds the vector value(i, j) to `sums` at j, for each sample i and each vector of channels j.
template <bool kExact, class Value>
inline void add_samples(double* sums, const Region& chunk, Prefetcher& prefetcher, Value value) {
  for_each_four(chunk, prefetcher, value,
                [=](int64_t j, auto... four) { add_four<kExact>(four...).add_to(sums + j); });
}

// A `value` that stores from − shift as it goes.
inline auto centring(Matrix to, Matrix from, const float* shift) {
  return [=](int64_t i, int64_t j) {
    const Vector centred = load(from.data + i * from.row + j) - load(shift + j);
    store(to.data + i * to.row + j, centred);
    return centred;
  };
}

// to = from − shift, whose samples are added to `sums`.
template <bool kExact>
void centre_and_add(double* sums, Matrix to, Matrix from, const Region& chunk, const float* shift,
                    Prefetcher& prefetcher) {
  add_samples<kExact>(sums, chunk, prefetcher, centring(to, from, shift));
}

// z = kept = y ⊙ act′(z), whose samples are added to `sums`.
void gate_and_add(Nonlinearity kind, double* sums, Matrix z, Matrix kept, Matrix y, const Region& chunk,
                  Prefetcher& prefetcher) {
  with_kind(kind, [&](auto kind) {
    add_samples<false>(sums, chunk, prefetcher, [=](int64_t i, int64_t j) {
      const Vector gated = gate<kind()>(load(y.data + i * y.row + j), load(z.data + i * z.row + j));
      store(z.data + i * z.row + j, gated);
      store(kept.data + i * kept.row + j, gated);
      return gated;
    });
  });
}

// A region's moments over some chunks, with the products in float and one group below the other.
struct ChunkSums {
  ChunkSums(const Region& region, int size) : products({}, size, region) {}

  // Adds Xᵀ Y to the products of the group that starts at channel c of the region.
  void add_product(int c, Matrix X, Matrix Y, Extent extent, Prefetcher& prefetcher) const {
    const Matrix total = products.from(c, 0);
    multiply(total, {1, {{X.transposed(), Y}}, {{1, has_products ? total : Matrix{}}}}, extent, &prefetcher);
  }

  // `totals` is laid out as `Moments` says.
  void add_to(double* totals, const Region& region, int size, bool symmetric) const {
    for (int c = 0; c < region.channels; c += size) {
      if (symmetric) mirror_upper_triangle(products.from(c, 0), size);
      double* total = totals + (region.first_channel + c) * (size + 2);
      for (int i = 0; i < size; ++i, total += size) {
        const float* const row = products.at(c + i, 0);
#pragma omp simd
        for (int j = 0; j < size; ++j) total[j] += row[j];
      }
      for (int j = 0; j < size; ++j) total[j] += x[c + j], total[size + j] += (symmetric ? x : y)[c + j];
    }
  }

  MatrixPanel products;
  double x[kWidestBand + kLine], y[kWidestBand + kLine];
  bool has_products = false;
};

// Calls work(a chunk, a prefetcher of the next one, the sums to add it to), and writes the region's moments
// to `totals` if there are any.
template <class Work>
void add_up_chunks(const Moments& call, const Region& region, double* totals, const Work& work) {
  const int size = call.shape.size;
  ChunkSums sums(region, size);
  if (totals) std::fill_n(totals + region.first_channel * (size + 2), region.channels * (size + 2), 0.0);
  for (int64_t start = region.first_sample; start < region.end_sample; start += kChunksInFloat * kChunk) {
    const int64_t end = std::min<int64_t>(start + kChunksInFloat * kChunk, region.end_sample);
    for (double* row : {sums.x, sums.y}) std::fill_n(row, region.channels + kLine, 0.0);
    for (int64_t first = start; first < end; first += kChunk) {
      Prefetcher prefetcher;
      for (const Activation* array : {&call.x, &call.y, &call.gate.out})
        prefetch(prefetcher, *array, call.shape.inner, region.part(first + kChunk, kChunk));
      sums.has_products = first > start;
      work(region.part(first, kChunk), prefetcher, sums);
    }
    if (totals) sums.add_to(totals, region, size, !call.y.data);
  }
}

// Writes the moments of a region to `totals`, which is laid out as `call.sums` is.
void region_moments(const Moments& call, const Region& region, double* totals) {
  const Shape& shape = call.shape;
  const int size = shape.size, groups = region.channels / size, width = slab_width(region, size);
  const bool symmetric = !call.y.data, gates = call.gate.kind != Nonlinearity::kNone;
  const ChunkPanel x(width, size), y_panel(width, size), z(width, size);
  const MatrixPanel K(call.gate.K, size, region);
  const Row shift(call.shift, region);
  Row offset(call.gate.offset, region);

  // Y, given X in its panel.
  const auto read_y = [&](const Region& slab, int left, double* sums, Prefetcher& prefetcher) -> Matrix {
    const Matrix y = view_or_read(y_panel, call.y, shape, slab);
    if (!gates) {
      add_samples<false>(sums, slab, prefetcher,
                         [=](int64_t i, int64_t j) { return load(y.data + i * y.row + j); });
      return y;
    }
    for (int c = 0; c < slab.channels; c += size) {
      const Sum sum{1, {{x.from(0, c), K.from(left + c, 0)}}, {{1, {offset.values + left + c, 0, 1}}}};
      multiply(z.from(0, c), sum, {slab.samples(), size, size}, &prefetcher);
    }
    const Matrix kept = in_place(call.gate.out, shape, slab);
    gate_and_add(call.gate.kind, sums, z, kept.data ? kept : z.from(0, 0), y, slab, prefetcher);
    if (call.gate.out.data && !kept.data) write(call.gate.out, z, shape.inner, slab);
    return z;
  };

  add_up_chunks(call, region, totals, [&](const Region& chunk, Prefetcher& prefetcher, ChunkSums& sums) {
    const Extent extent{size, size, chunk.samples(), symmetric};
    const int products = gates && totals ? 2 : 1, passes = symmetric ? 1 : 2;
    prefetcher.spread_over(products * groups * extent.turns() + passes * pass_turns(chunk));
    for (int left = 0; left < region.channels; left += width) {
      const Region slab = chunk.columns(left, width);
      // The backward multiplies this sum by the mean of y. In float, a value that recurs, such as a ReLU's
      // zero, would be rounded the same way each time.
      const auto centre = symmetric ? centre_and_add<false> : centre_and_add<true>;
      centre(sums.x + left, x, view_or_read(x, call.x, shape, slab), slab, shift.values + left, prefetcher);
      const Matrix y = symmetric ? x.from(0, 0) : read_y(slab, left, sums.y + left, prefetcher);
      for (int c = 0; totals && c < slab.channels; c += size)
        sums.add_product(left + c, x.from(0, c), y.from(0, c), extent, prefetcher);
    }
  });
}

void centre(Matrix to, Matrix from, const Region& chunk, const float* shift, Prefetcher& prefetcher) {
  for_each_four(chunk, prefetcher, centring(to, from, shift), [](auto...) {});
}

void scale_columns(Matrix matrix, const Region& chunk, const float* scale) {
  const int64_t samples = chunk.samples(), channels = chunk.channels;
  for (int64_t i = 0; i < samples; ++i) {
    float* const row = matrix.data + i * matrix.row;
    for (int64_t j = 0; j < channels; j += kLanes) store(row + j, load(row + j) * load(scale + j));
  }
}

void region_apply(const Apply& call, const Region& region) {
  const Shape& shape = call.shape;
  const int size = shape.size, groups = region.channels / size, width = slab_width(region, size);
  ChunkPanel x(width, size), y_panel(width, size), out_panel(width, size);
  const MatrixPanel x_matrix(call.x_matrix, size, region), y_matrix(call.y_matrix, size, region);
  const Row shift(call.shift, region), scale(call.x_scale, region);
  Row offset(call.offset, region);
  const int products = !!call.x_matrix.data + !!call.y_matrix.data;
  const bool rectifies = call.ending == Nonlinearity::kRelu;
  const bool out_is_y = call.out.data == call.y.data;
  const bool overwrites_y = out_is_y && size > kTileColumns;  // before the row's last tile has read it

  for (int64_t first = region.first_sample; first < region.end_sample; first += kApplyChunk) {
    const Region chunk = region.part(first, kApplyChunk), next = region.part(chunk.end_sample, kApplyChunk);
    const Extent extent{chunk.samples(), size, size};
    Prefetcher prefetcher;
    for (const Activation* array : {&call.x, &call.y}) prefetch(prefetcher, *array, shape.inner, next);
    if (!out_is_y) prefetch(prefetcher, call.out, shape.inner, next);
    prefetcher.spread_over(groups * extent.turns() * products + (call.x.data ? pass_turns(chunk) : 0));
    for (int left = 0; left < region.channels; left += width) {
      const Region slab = chunk.columns(left, width);
      if (call.x.data) centre(x, view_or_read(x, call.x, shape, slab), slab, shift.values + left, prefetcher);
      if (call.x_scale) scale_columns(x, slab, scale.values + left);
      Matrix y = overwrites_y ? Matrix{} : in_place(call.y, shape, slab);
      if (call.y.data && !y.data) read(y = y_panel, call.y, shape.inner, slab);
      const Matrix target = in_place(call.out, shape, slab), out = target.data ? target : out_panel;
      for (int c = 0; c < slab.channels; c += size) {  // in order: each overwrites the last one's overhang
        Sum sum{1, {}, {{1, {offset.values + left + c, 0, 1}}}};
        if (call.x_matrix.data) sum.products[0] = {x.from(0, c), x_matrix.from(left + c, 0)};
        if (call.y_matrix.data) sum.products[products - 1] = {y.from(0, c), y_matrix.from(left + c, 0)};
        if (call.x_scale) sum.addends[1] = {1, x.from(0, c)};
        multiply(out.from(0, c), sum, extent, &prefetcher, rectifies);
      }
      if (!rectifies) activate(call.ending, out, slab.samples(), slab.channels);
      if (!target.data) write(call.out, out, shape.inner, slab);
    }
  }
}

}  // namespace
}  // namespace whiten::cpu
