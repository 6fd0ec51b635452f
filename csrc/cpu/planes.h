// The two passes over one group of an NCHW activation. Vectors run along the samples, as memory does, so
// nothing is transposed.
#pragma once

#include <initializer_list>
#include <vector>

#include "activations.h"
#include "tiles.h"

namespace whiten::cpu {
namespace {

constexpr int kWidestPlanarGroup = 64, kSmallestPlane = 32;
constexpr int kRunElements = 1 << 14;  // of a panel, which holds a run of each plane
constexpr int kRunsInFloat = 64;       // then the moments move to double
constexpr int kRunStep = 4 * kLanes;   // samples, to a multiple of which a run is padded
constexpr int kDotRows = 4, kDotColumns = kTileVectors;

bool suits_planes(const Shape& shape, std::initializer_list<const Activation*> arrays) {
  const auto contiguous = [](const Activation* array) { return !array->data || array->strides[2] == 1; };
  return shape.size <= kWidestPlanarGroup && shape.inner >= kSmallestPlane &&
         std::all_of(arrays.begin(), arrays.end(), contiguous);
}

// Channels × samples, zeros at first.
class PlanePanel : public Matrix {
 public:
  PlanePanel(int rows, int columns) : Matrix{nullptr, padded_row(columns), 1}, storage_(rows * row / kLine) {
    data = reinterpret_cast<float*>(storage_.data());
  }

 private:
  struct alignas(64) Line {
    float values[kLine];
  };
  std::vector<Line> storage_;
};

// Cuts a region into runs of samples, and sees each as channels × samples.
class Runs {
 public:
  // A plane of `shortest` samples or more ends its run, which can then be used where it lies.
  Runs(const Shape& shape, const Region& region, int shortest)
      : longest(round_up(
            std::min<int64_t>(kRunElements / shape.size, region.end_sample - region.first_sample), kRunStep)),
        inner_(shape.inner),
        region_(region),
        end_with_planes_(inner_ >= shortest && inner_ % kRunStep == 0) {
    if (end_with_planes_) longest = std::min<int64_t>(longest, inner_);
  }

  Region from(int64_t sample) const {
    return region_.part(sample,
                        end_with_planes_ ? std::min<int64_t>(longest, inner_ - sample % inner_) : longest);
  }

  // The run where it lies, if its rows are as a panel's are, and otherwise no matrix.
  Matrix in_place(const Activation& array, const Region& run) const {
    const int64_t image = run.first_sample / inner_, pixel = run.first_sample % inner_;
    if (!array.data || array.dtype != Dtype::kFloat32) return {};
    if (pixel + run.samples() > inner_ || run.samples() % kRunStep) return {};
    const int64_t start = image * array.strides[0] + run.first_channel * array.strides[1] + pixel;
    return {static_cast<float*>(array.data) + start, array.strides[1], 1};
  }

  // The run where it lies, or else its copy in the panel, each row padded with its `padding` or with zeros.
  Matrix view_or_read(Matrix panel, const Activation& array, const Region& run,
                      const float* padding = nullptr) const {
    if (const Matrix view = in_place(array, run); view.data) return view;
    read(panel, array, run);
    for (int i = 0; run.samples() % kRunStep && i < run.channels; ++i)
      std::fill(panel.at(i, run.samples()), panel.at(i, padded(run)), padding ? padding[i] : 0);
    return panel;
  }

  void read(Matrix panel, const Activation& array, const Region& run) const {
    for_each_run(array, inner_, run, [&](Elements piece, int first, int samples) {
      transfer<false>(panel.from(0, first), piece.transposed(), run.channels, samples);
    });
  }

  void write(const Activation& array, Matrix panel, const Region& run) const {
    for_each_run(array, inner_, run, [&](Elements piece, int first, int samples) {
      transfer<true>(panel.from(0, first), piece.transposed(), run.channels, samples);
    });
  }

  static int padded(const Region& run) { return round_up(run.samples(), kRunStep); }

  int longest;

 private:
  int64_t inner_;
  Region region_;
  bool end_with_planes_;
};

// The sum of the vectors value(s) along one plane.
template <bool kExact, class Value>
inline double add_along(int samples, Prefetcher& prefetcher, Value value) {
  WideVector sum = {};
  for (int64_t s = 0; s < samples; s += kRunStep) {
    sum = sum + add_four<kExact>(value(s), value(s + kLanes), value(s + 2 * kLanes), value(s + 3 * kLanes));
    if (s % kTurnElements == 0) prefetcher.turn(1);
  }
  return sum.total();
}

// to = from − shift, whose rows are added to `sums`.
template <bool kExact>
void centre_and_add_planes(double* sums, Matrix to, Matrix from, const Region& run, const float* shift,
                           Prefetcher& prefetcher) {
  for (int i = 0; i < run.channels; ++i) {
    sums[i] +=
        add_along<kExact>(Runs::padded(run), prefetcher,
                          [to = to.at(i, 0), from = from.at(i, 0), shift = shift ? shift[i] : 0](int64_t s) {
                            const Vector centred = load(from + s) - shift;
                            store(to + s, centred);
                            return centred;
                          });
  }
}

// z = kept = y ⊙ act′(z), whose rows are added to `sums`.
void gate_and_add_planes(Nonlinearity kind, double* sums, Matrix z, Matrix kept, Matrix y, const Region& run,
                         Prefetcher& prefetcher) {
  with_kind(kind, [&](auto kind) {
    for (int i = 0; i < run.channels; ++i) {
      sums[i] += add_along<false>(Runs::padded(run), prefetcher,
                                  [kind, z = z.at(i, 0), kept = kept.at(i, 0), y = y.at(i, 0)](int64_t s) {
                                    const Vector gated = gate<kind()>(load(y + s), load(z + s));
                                    store(z + s, gated);
                                    store(kept + s, gated);
                                    return gated;
                                  });
    }
  });
}

// From a panel. GCC would otherwise load a vector again for each product that it is in.
inline Vector load_once(const float* from) { return *reinterpret_cast<const volatile Vector*>(from); }

// Adds the lanes of each dot product of a row of x and a row of y to a vector of `totals`.
WHITEN_NOINLINE void add_dots(Matrix totals, Matrix x, Matrix y, int size, int samples, bool upper,
                              Prefetcher& prefetcher) {
  int64_t wait = prefetcher.wait;
  for (int top = 0; top < size; top += kDotRows) {
    for (int left = upper ? top : 0; left < size; left += kDotColumns) {
      Vector sums[kDotRows][kDotColumns] = {};
      const float *a = x.data + top * x.row, *b = y.data + left * y.row;
      for (int s = 0; s < samples; s += kRunStep) {
#pragma GCC unroll 4
        for (int k = 0; k < kRunStep; k += kLanes) {
          Vector columns[kDotColumns];
#pragma GCC unroll 4
          for (int j = 0; j < kDotColumns; ++j) columns[j] = load_once(b + j * y.row);
#pragma GCC unroll 4
          for (int i = 0; i < kDotRows; ++i) {
            const Vector row = load_once(a + i * x.row);
#pragma GCC unroll 4
            for (int j = 0; j < kDotColumns; ++j) sums[i][j] += row * columns[j];
          }
          a += kLanes, b += kLanes;
          keep_in_register(a), keep_in_register(b);
        }
        prefetcher.turn_of(wait);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kDotRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kDotColumns; ++j) {
          float* const total = totals.at(top + i, left + j);
          store(total, load(total) + sums[i][j]);
        }
      }
    }
  }
  prefetcher.wait = wait;
}

// The left factor of a product over planes: the transposes of some matrices side by side, and then the
// offsets, which meet a row of ones.
class PlaneFactor : public PlanePanel {
 public:
  PlaneFactor(std::initializer_list<Matrices> all, const float* offset, const Region& region)
      : PlanePanel(region.channels, all.size() * region.channels + 1) {
    const int size = region.channels;
    for (const Matrices& matrices : all) {
      if (!matrices.data) continue;
      copy(from(0, ones), matrices[region.first_channel / size].transposed(), size, size);
      ones += size;
    }
    for (int i = 0; offset && i < size; ++i) *at(i, ones) = offset[region.first_channel + i];
  }

  int ones = 0;  // the number of that row
};

// As `region_moments`.
void plane_moments(const Moments& call, const Region& region, double* totals) {
  const int size = call.shape.size, rows = round_up(size, kDotRows);
  const bool symmetric = !call.y.data, gates = call.gate.kind != Nonlinearity::kNone;
  const Runs runs(call.shape, region, 256);  // each dot product ends in a load and a store
  const int longest = runs.longest;
  const PlanePanel x(rows + 1, longest), y(symmetric ? 0 : rows, longest), staged(gates ? size : 0, longest);
  const PlanePanel lanes(rows, rows * kLanes);
  const Matrix products{lanes.data, lanes.row, kLanes};
  const PlaneFactor K({call.gate.K}, call.gate.offset, region);
  std::fill_n(x.at(size, 0), longest, 1.0f);
  const float* const shift = call.shift + region.first_channel;
  double x_sums[kWidestPlanarGroup] = {}, y_sums[kWidestPlanarGroup] = {};
  if (totals) std::fill_n(totals += region.first_channel * (size + 2), size * size, 0.0);

  int unflushed = 0;
  for (Region run = runs.from(region.first_sample), next; run.samples() > 0; run = next) {
    next = runs.from(run.end_sample);
    const int samples = Runs::padded(run);
    const Extent extent{size, samples, size + 1};
    const int dots = rows * (symmetric ? rows / 2 + kDotColumns : rows) / (kDotRows * kDotColumns);
    Prefetcher prefetcher;
    for (const Activation* array : {&call.x, &call.y, &call.gate.out})
      prefetch(prefetcher, *array, call.shape.inner, next);
    prefetcher.spread_over((totals ? dots * samples / kRunStep : 0) + (gates ? extent.turns() : 0) +
                           (symmetric ? 1 : 2) * pass_turns(run));

    const auto centre = symmetric ? centre_and_add_planes<false> : centre_and_add_planes<true>;
    centre(x_sums, x, runs.view_or_read(x, call.x, run, shift), run, shift, prefetcher);
    if (gates) {
      multiply(y, {1, {{K, x}}}, extent, &prefetcher);
      const Matrix dy = runs.view_or_read(staged, call.y, run), kept = runs.in_place(call.gate.out, run);
      gate_and_add_planes(call.gate.kind, y_sums, y, kept.data ? kept : y, dy, run, prefetcher);
      if (call.gate.out.data && !kept.data) runs.write(call.gate.out, y, run);
    } else if (!symmetric) {
      centre_and_add_planes<false>(y_sums, y, runs.view_or_read(y, call.y, run), run, nullptr, prefetcher);
    }
    if (!totals) continue;
    add_dots(products, x, symmetric ? x : y, size, samples, symmetric, prefetcher);

    if (++unflushed < kRunsInFloat && next.samples() > 0) continue;
    for (int i = 0; i < size; ++i) {
      for (int j = symmetric ? i : 0; j < size; ++j) {
        totals[i * size + j] += WideVector::of(load(products.at(i, j))).total();
        if (symmetric) totals[j * size + i] = totals[i * size + j];
      }
    }
    if (next.samples() > 0) std::fill_n(lanes.data, rows * lanes.row, 0.0f);
    unflushed = 0;
  }
  if (!totals) return;
  std::copy_n(x_sums, size, totals + size * size);
  std::copy_n(symmetric ? x_sums : y_sums, size, totals + size * (size + 1));
}

// to = (from − shift) scale, along one plane.
inline void centre_plane(float* to, const float* from, int samples, float shift, float scale,
                         Prefetcher& prefetcher) {
  for (int64_t s = 0; s < samples; s += kRunStep) {
#pragma GCC unroll 4
    for (int v = 0; v < kRunStep; v += kLanes) store(to + s + v, (load(from + s + v) - shift) * scale);
    if (s % kTurnElements == 0) prefetcher.turn(1);
  }
}

// As `region_apply`, transposed, and as one product.
void plane_apply(const Apply& call, const Region& region) {
  const int size = call.shape.size;
  const Runs runs(call.shape, region, 64);
  const int longest = runs.longest;
  const PlaneFactor factor({call.x_matrix, call.y_matrix}, call.offset, region);
  const PlanePanel inputs(factor.ones + 1, longest), scaled(call.x_scale ? size : 0, longest);
  const PlanePanel result(size, longest);
  std::fill_n(inputs.at(factor.ones, 0), longest, 1.0f);
  const Matrix x = call.x_scale ? scaled.from(0, 0) : inputs.from(0, 0),
               y = inputs.from(factor.ones - size, 0);
  const Row shift(call.shift, region), scale(call.x_scale, region, 1);
  const Sum sum{1, {{factor, inputs}}, {{1, call.x_scale ? x : Matrix{}}}};
  const bool rectifies = call.ending == Nonlinearity::kRelu;

  for (Region run = runs.from(region.first_sample), next; run.samples() > 0; run = next) {
    next = runs.from(run.end_sample);
    const Extent extent{size, run.samples(), factor.ones + 1};
    Prefetcher prefetcher;
    for (const Activation* array : {&call.x, &call.y}) prefetch(prefetcher, *array, call.shape.inner, next);
    if (call.out.data != call.y.data) prefetch(prefetcher, call.out, call.shape.inner, next);
    prefetcher.spread_over(extent.turns() + (call.x.data ? pass_turns(run) : 0));
    if (call.x.data) {
      const Matrix from = runs.view_or_read(x, call.x, run);
      for (int i = 0; i < size; ++i)
        centre_plane(x.at(i, 0), from.at(i, 0), run.samples(), shift.values[i], scale.values[i], prefetcher);
    }
    if (call.y.data) runs.read(y, call.y, run);
    const Matrix target = runs.in_place(call.out, run), out = target.data ? target : result;
    multiply(out, sum, extent, &prefetcher, rectifies);
    if (!rectifies) activate(call.ending, out, size, run.samples());
    if (!target.data) runs.write(call.out, result, run);
  }
}

}  // namespace
}  // namespace whiten::cpu
