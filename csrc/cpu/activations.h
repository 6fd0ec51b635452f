// Reading and writing part of an activation as a matrix of samples × channels, whatever its layout.
#pragma once

#include "panels.h"

namespace whiten::cpu {
namespace {

// Some samples of up to kWidestGroup channels.
struct Region {
  int64_t first_sample, end_sample, first_channel;
  int channels;

  int samples() const { return end_sample - first_sample; }
  Region part(int64_t first, int count) const {
    return {first, std::min(first + count, end_sample), first_channel, channels};
  }
};

// Calls visit(samples × channels, row in the region, samples) for each part of a region that two strides
// describe.
template <class Visit>
void for_each_run(const Array& array, int64_t inner, const Region& region, const Visit& visit) {
  const auto [outer_stride, channel_stride, inner_stride] = array.strides;
  float* const band = array.data + region.first_channel * channel_stride;
  if (inner == 1) {
    return visit(Matrix{band + region.first_sample * outer_stride, outer_stride, channel_stride}, 0,
                 region.samples());
  }
  int64_t image = region.first_sample / inner, pixel = region.first_sample % inner;
  for (int row = 0, rows; row < region.samples(); row += rows, ++image, pixel = 0) {
    rows = std::min<int64_t>(inner - pixel, region.samples() - row);
    visit(Matrix{band + image * outer_stride + pixel * inner_stride, inner_stride, channel_stride}, row,
          rows);
  }
}

void read(Matrix panel, const Array& array, int64_t inner, const Region& region) {
  for_each_run(array, inner, region,
               [&](Matrix run, int row, int rows) { copy(panel.from(row, 0), run, rows, region.channels); });
}

void write(const Array& array, Matrix panel, int64_t inner, const Region& region) {
  for_each_run(array, inner, region,
               [&](Matrix run, int row, int rows) { copy(run, panel.from(row, 0), rows, region.channels); });
}

// One number for each channel of a region, and zeros for a tile that overhangs.
struct Row {
  alignas(64) float values[kWidestGroup + kTileColumns] = {};

  Row(const float* channels, const Region& region, float if_absent = 0) {
    for (int j = 0; j < region.channels; ++j)
      values[j] = channels ? channels[region.first_channel + j] : if_absent;
  }
};

}  // namespace
}  // namespace whiten::cpu
