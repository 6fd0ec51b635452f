// Reading and writing part of an activation as a matrix of samples × channels, whatever its layout.
#pragma once

#include "halves.h"
#include "panels.h"
#include "prefetcher.h"

namespace whiten::cpu {
namespace {

constexpr int kWidestBand = 1024;  // channels

// Some samples of one wide group, or of a band of groups.
struct Region {
  int64_t first_sample, end_sample, first_channel;
  int channels;

  int samples() const { return end_sample - first_sample; }
  Region part(int64_t first, int count) const {
    return {first, std::min(first + count, end_sample), first_channel, channels};
  }
  Region columns(int left, int count) const {
    return {first_sample, end_sample, first_channel + left, std::min(count, channels - left)};
  }
};

inline Activation activation(const Layer& layer, void* data, const int64_t (&strides)[3]) {
  return {data, layer.dtype, {strides[0], strides[1], strides[2]}};
}

inline int element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

inline void* address(const Activation& array, int64_t element) {
  return static_cast<char*>(array.data) + element * element_bytes(array.dtype);
}

// A matrix of an activation's own elements.
struct Elements {
  void* data;
  Dtype dtype;
  int64_t row, column;  // strides

  // No matrix unless they are floats.
  Matrix floats() const {
    return dtype == Dtype::kFloat32 ? Matrix{static_cast<float*>(data), row, column} : Matrix{};
  }
  Elements transposed() const { return {data, dtype, column, row}; }
  uint16_t* half(int64_t i, int64_t j) const { return static_cast<uint16_t*>(data) + i * row + j * column; }
};

// Copies to a panel with contiguous rows or, with kWrite, from it. Halves are converted along memory.
template <bool kWrite>
void transfer(Matrix panel, Elements elements, int rows, int columns) {
  if (const Matrix floats = elements.floats(); floats.data)
    return kWrite ? copy(floats, panel, rows, columns) : copy(panel, floats, rows, columns);
  const auto convert = [&](float* floats, int64_t i, int64_t j, int count) {
    kWrite ? narrow_run(elements.half(i, j), floats, count, elements.dtype)
           : widen_run(floats, elements.half(i, j), count, elements.dtype);
  };
  if (elements.column == 1) {
    for (int i = 0; i < rows; ++i) convert(panel.at(i, 0), i, 0, columns);
  } else if (elements.row == 1) {
    constexpr int kRows = 64;
    Panel<kLine, kRows> turned(kRows);
    for (int left = 0; left < columns; left += kLine) {
      for (int top = 0; top < rows; top += kRows) {
        const int height = std::min(kRows, rows - top), width = std::min(kLine, columns - left);
        if (kWrite) copy(turned.transposed(), panel.from(top, left), height, width);
        for (int j = 0; j < width; ++j) convert(turned.at(j, 0), top, left + j, height);
        if (!kWrite) copy(panel.from(top, left), turned.transposed(), height, width);
      }
    }
  } else {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) convert(panel.at(i, j), i, j, 1);
    }
  }
}

// Calls visit(samples × channels, row in the region, samples) for each part of a region that two strides
// describe.
template <class Visit>
void for_each_run(const Activation& array, int64_t inner, const Region& region, const Visit& visit) {
  const int64_t outer_stride = array.strides[0], channel_stride = array.strides[1];
  const auto run_at = [&](int64_t start, int64_t sample_stride) {
    return Elements{address(array, start + region.first_channel * channel_stride), array.dtype, sample_stride,
                    channel_stride};
  };
  if (inner == 1) return visit(run_at(region.first_sample * outer_stride, outer_stride), 0, region.samples());
  int64_t image = region.first_sample / inner, pixel = region.first_sample % inner;
  for (int row = 0, rows; row < region.samples(); row += rows, ++image, pixel = 0) {
    rows = std::min<int64_t>(inner - pixel, region.samples() - row);
    visit(run_at(image * outer_stride + pixel * array.strides[2], array.strides[2]), row, rows);
  }
}

void read(Matrix panel, const Activation& array, int64_t inner, const Region& region) {
  for_each_run(array, inner, region, [&](Elements run, int row, int rows) {
    transfer<false>(panel.from(row, 0), run, rows, region.channels);
  });
}

void write(const Activation& array, Matrix panel, int64_t inner, const Region& region) {
  for_each_run(array, inner, region, [&](Elements run, int row, int rows) {
    transfer<true>(panel.from(row, 0), run, rows, region.channels);
  });
}

// A pass without products gives a prefetcher one turn for this many elements, which take about as long.
constexpr int kTurnElements = 8 * kLine;
inline int pass_turns(const Region& region) { return region.samples() * region.channels / kTurnElements; }

void prefetch(Prefetcher& prefetcher, const Activation& array, int64_t inner, const Region& region) {
  if (!array.data || region.samples() <= 0) return;
  if (inner > 1 && inner < kLine) return;  // small planes lie side by side, which the hardware foresees
  const int bytes = element_bytes(array.dtype);
  for_each_run(array, inner, region, [&](Elements run, int, int samples) {
    if (run.column == 1) {
      prefetcher.add(run.data, run.row * bytes, samples, region.channels * bytes);
    } else if (run.row == 1) {
      prefetcher.add(run.data, run.column * bytes, region.channels, samples * bytes);
    }
  });
}

// Turns y into y ⊙ act′(X K + offset). That sum is taken as `Apply` takes it, so it has the forward's bits.
struct Gate {
  Nonlinearity kind;
  Matrices K;
  const float* offset;  // one for each channel
  Activation out;       // keeps the result, if it has data
};

// With X = x − shift, and Y = the gated y or else X: XᵀY for each group, then sum(X) and sum(Y) as two more
// rows. Without `sums` it only gates.
struct Moments {
  Shape shape;
  Activation x, y;
  const float* shift;  // one for each channel
  double* sums;        // (groups, size + 2, size)
  Gate gate;
};

// out = act(X x_matrix + X ⊙ x_scale + y y_matrix + offset), with X = x − shift. One of X's factors at most.
// `out` may be y.
struct Apply {
  Shape shape;
  Activation out, x;
  Matrices x_matrix;
  Activation y;
  Matrices y_matrix;
  const float *shift, *x_scale, *offset;  // one for each channel; x_scale may be null
  Nonlinearity ending;
};

// One number for each channel of a region, and zeros for a vector that overhangs.
struct Row {
  alignas(64) float values[kWidestBand + kLine];

  Row(const float* channels, const Region& region, float if_absent = 0) {
    for (int j = 0; j < region.channels; ++j)
      values[j] = channels ? channels[region.first_channel + j] : if_absent;
    std::fill_n(values + region.channels, kLine, 0.0f);
  }
};

}  // namespace
}  // namespace whiten::cpu
