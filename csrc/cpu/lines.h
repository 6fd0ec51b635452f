// The passes over float32 groups of 16 adjacent channels, which are one cache line. Their products are so
// short that passes over panels would add a third. So a few samples at a time are centred, multiplied and
// finished in one go, and the processor overlaps one block's loads and stores with the next one's arithmetic.
#pragma once

#include <initializer_list>

#include "chunks.h"

namespace whiten::cpu {
namespace {

constexpr int kLineVectors = kLine / kLanes, kBlockRows = tile_rows(kLineVectors);
constexpr int kFloatsAhead = 1024;  // how far the prefetches run ahead

bool suits_lines(const Shape& shape, std::initializer_list<const Activation*> arrays) {
  const auto suits = [](const Activation* array) {
    return !array->data || (array->dtype == Dtype::kFloat32 && array->strides[1] == 1);
  };
  return shape.size == kLine && shape.inner == 1 && std::all_of(arrays.begin(), arrays.end(), suits);
}

// A few samples of one group, in registers. Its matrices have contiguous rows.
template <int kRows>
class LineBlock {
 public:
  // Calls visit(a vector of the block, its place in `lines`, its first channel).
  template <class Visit>
  WHITEN_INLINE void with(Matrix lines, const Visit& visit) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, lines.data += lines.row) {
      keep_in_register(lines.data);
#pragma GCC unroll 4
      for (int v = 0; v < kLineVectors; ++v) visit(vectors_[i][v], lines.data + v * kLanes, v * kLanes);
    }
  }

  // Calls visit(a vector of the block, its sample, its first channel).
  template <class Visit>
  WHITEN_INLINE void for_each(const Visit& visit) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kLineVectors; ++v) visit(vectors_[i][v], i, v * kLanes);
    }
  }

  // Stores from − shift in `to`, which is contiguous, and starts again from zero.
  WHITEN_INLINE void centre(float* to, Matrix from, const float* shift) {
    with(from, [=](Vector& value, float* at, int j) { value = load(at) - load(shift + j); });
    for_each([=](Vector& value, int i, int j) { store(to + i * kLine + j, std::exchange(value, Vector{})); });
  }

  // Adds a b, in the order of `multiply`. b is contiguous.
  WHITEN_INLINE void add_product(const float* a, int64_t a_row, const float* b) {
#pragma GCC unroll 4
    for (int k = 0; k < kLine; ++k, a += 1, b += kLine) {
      keep_in_register(a), keep_in_register(b);
      for_each([=](Vector& sum, int i, int j) { sum += a[i * a_row] * load(b + j); });
    }
  }

  WHITEN_INLINE void add_to_rows(const float* offset) {
    for_each([=](Vector& sum, int, int j) { sum += load(offset + j); });
  }

  WHITEN_INLINE void write(Matrix to) {
    with(to, [](Vector value, float* at, int) { store(at, value); });
  }

  WHITEN_INLINE void prefetch(Matrix lines) {
    with(lines, [](Vector, float* at, int j) {
      if (j == 0) __builtin_prefetch(at);
    });
  }

 private:
  Vector vectors_[kRows][kLineVectors];
};

// Adds contiguous lines to `sums`, which are rounded to float on the way unless they are to be exact.
template <int kRows, bool kExact>
WHITEN_INLINE inline void add_lines(double* sums, const float* lines) {
#pragma GCC unroll 4
  for (int j = 0; j < kLine; j += kLanes) {
    Vector rounded = load(lines + j);
    WideVector exact = WideVector::of(rounded);
#pragma GCC unroll 8
    for (int i = 1; i < kRows; ++i) {
      rounded += load(lines + i * kLine + j);
      exact = exact + WideVector::of(load(lines + i * kLine + j));
    }
    (kExact ? exact : WideVector::of(rounded)).add_to(sums + j);
  }
}

// Calls work(a number of rows as a constant, the first of them) until all are done.
template <class Work>
inline void for_each_block(int64_t rows, const Work& work) {
  int64_t top = 0;
  for (; top + kBlockRows <= rows; top += kBlockRows) work(Constant<kBlockRows>(), top);
  for (; top + 4 <= rows; top += 4) work(Constant<4>(), top);
  for (; top < rows; ++top) work(Constant<1>(), top);
}

// Some lines of a matrix with contiguous rows.
inline Matrix lines_at(Matrix matrix, int64_t top, int64_t left) {
  return {matrix.data + top * matrix.row + left, matrix.row, 1};
}

// One group's share of a chunk, for a ReLU's gate.
struct GatedLines {
  Matrix x, y, kept;
  const float *shift, *K, *offset;
  double *x_sums, *y_sums;
};

// Leaves X and Y in contiguous panels, and Y in `kept` as well.
void gate_lines(const GatedLines group, float* X, float* Y, int64_t samples, Prefetcher& prefetcher) {
  for_each_block(samples, [=, &prefetcher](auto rows, int64_t top) {
    LineBlock<rows> block;
    float *const own_X = X + top * kLine, *const own_Y = Y + top * kLine;
    block.centre(own_X, lines_at(group.x, top, 0), group.shift);
    add_lines<rows, true>(group.x_sums, own_X);
    prefetcher.turn(2);
    const int64_t next = std::min(top + rows, samples - rows);
    block.prefetch(lines_at(group.x, next, 0));
    block.prefetch(lines_at(group.y, next, 0));
    block.add_product(own_X, kLine, group.K);
    block.add_to_rows(group.offset);
    block.with(lines_at(group.y, top, 0),
               [](Vector& z, float* dy, int) { z = gate<Nonlinearity::kRelu>(load(dy), z); });
    block.write(lines_at(group.kept, top, 0));
    block.for_each([=](Vector gated, int i, int j) { store(own_Y + i * kLine + j, gated); });
    add_lines<rows, false>(group.y_sums, own_Y);
    prefetcher.turn(3);
  });
}

// As `region_moments`, with a ReLU's gate.
void line_moments(const Moments& call, const Region& region, double* totals) {
  const MatrixPanel K(call.gate.K, kLine, region);
  const Row shift(call.shift, region), offset(call.gate.offset, region);
  const Panel<kChunk, kLine> X(kLine), Y(kLine);
  add_up_chunks(call, region, totals, [&](const Region& chunk, Prefetcher& prefetcher, ChunkSums& sums) {
    const Matrix x = in_place(call.x, call.shape, chunk), y = in_place(call.y, call.shape, chunk);
    const Matrix out = in_place(call.gate.out, call.shape, chunk);
    const Extent extent{kLine, kLine, chunk.samples()};
    prefetcher.spread_over(chunk.channels / kLine * (extent.turns() + 5 * kChunk / kBlockRows));
    for (int c = 0; c < chunk.channels; c += kLine) {
      const Matrix kept = out.data ? out.from(0, c) : Y.from(0, 0);
      const GatedLines group{x.from(0, c), y.from(0, c),      kept,       shift.values + c,
                             K.at(c, 0),   offset.values + c, sums.x + c, sums.y + c};
      gate_lines(group, X.data, Y.data, chunk.samples(), prefetcher);
      sums.add_product(c, X, Y, extent, prefetcher);
    }
  });
}

// As `region_apply`, where x has a matrix.
template <bool kHasY>
void line_apply(const Apply& call, const Region& region) {
  const MatrixPanel x_matrix(call.x_matrix, kLine, region), y_matrix(call.y_matrix, kLine, region);
  const Row shift(call.shift, region), offset(call.offset, region);
  const Matrix x = in_place(call.x, call.shape, region), y = in_place(call.y, call.shape, region);
  const Matrix out = in_place(call.out, call.shape, region);
  const Nonlinearity ending = call.ending;
  const int64_t samples = region.end_sample - region.first_sample, channels = region.channels;
  const int64_t ahead = ceil_div(kFloatsAhead, channels);
  alignas(64) float centred[kBlockRows * kLine];
  for_each_block(samples, [&](auto rows, int64_t top) {
    const int64_t later = std::min(top + ahead, samples - rows);
    for (int64_t c = 0; c < channels; c += kLine) {
      // The groups share out the lines of the later rows, in the order of memory where those have no gaps.
      const auto share = [&](Matrix matrix) {
        return matrix.row == channels ? Matrix{matrix.data + later * channels + c * rows, kLine, 1}
                                      : lines_at(matrix, later, c);
      };
      LineBlock<rows> block;
      block.centre(centred, lines_at(x, top, c), shift.values + c);
      block.prefetch(share(x));
      block.add_product(centred, kLine, x_matrix.data + c * kLine);
      if constexpr (kHasY) {
        block.prefetch(share(y));
        block.add_product(lines_at(y, top, c).data, y.row, y_matrix.data + c * kLine);
      }
      if (out.data != y.data) block.prefetch(share(out));
      block.add_to_rows(offset.values + c);
      if (!kHasY && ending == Nonlinearity::kRelu) block.for_each([](Vector& z, int, int) { z = relu(z); });
      block.write(lines_at(out, top, c));
    }
    if (ending == Nonlinearity::kSilu) activate(ending, lines_at(out, top, 0), rows, channels);
  });
}

}  // namespace
}  // namespace whiten::cpu
