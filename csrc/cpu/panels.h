// Matrices with any strides, panels in the cache, and copies between them.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "vectors.h"

namespace whiten::cpu {
namespace {

struct Matrix {
  float* data;
  int64_t row, column;  // strides

  float* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  Matrix from(int64_t i, int64_t j) const { return {at(i, j), row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// Contiguous n × n matrices, one for each group. Absent ones have no data.
struct Matrices {
  float* data;
  int64_t n;
  bool transposed;

  Matrix operator[](int64_t group) const {
    const Matrix matrix{data + group * n * n, n, 1};
    return transposed ? matrix.transposed() : matrix;
  }
};

// Room for whole vectors, in an odd number of cache lines, which spreads a column over all the cache's sets.
constexpr int64_t padded_row(int64_t columns) { return (ceil_div(columns, kLine) | 1) * kLine; }

// A row-major matrix on the stack, whose rows have room for whole vectors.
template <int kRows, int kColumns>
class Panel : public Matrix {
 public:
  explicit Panel(int64_t columns) : Matrix{storage_, padded_row(columns), 1} {}
  Panel(const Panel&) = delete;

  // Stale bits in the padding would change no result, but could be denormal numbers, which are slow.
  void zero(int64_t rows) { std::memset(storage_, 0, rows * row * sizeof(float)); }

 private:
  alignas(64) float storage_[kRows * padded_row(kColumns)];
};

inline void copy_elements(Matrix to, Matrix from, int rows, int columns) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) *to.at(i, j) = *from.at(i, j);
  }
}

// The rows of `to` are contiguous, and so are the columns of `from`.
WHITEN_INLINE inline void copy_square(Matrix to, Matrix from) {
  SquareRow square[kSquare];
#pragma GCC unroll 8
  for (int j = 0; j < kSquare; ++j) square[j] = load<SquareRow>(from.data + j * from.column);
  transpose(square);
#pragma GCC unroll 8
  for (int i = 0; i < kSquare; ++i) store(to.data + i * to.row, square[i]);
}

// A last vector or square that would overhang steps back instead, and copies some elements twice.
void copy(Matrix to, Matrix from, int rows, int columns) {
  if (rows < kSquare && to.column != from.column) return copy_elements(to, from, rows, columns);
  if (columns < kSquare) return copy_elements(to, from, rows, columns);
  const int last_row = rows - kSquare, last_column = columns - kSquare;
  if (to.column == 1 && from.column == 1 && columns % kLine == 0) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += kLine) {
#pragma GCC unroll 4
        for (int v = 0; v < kLine; v += kLanes)
          store(to.data + i * to.row + j + v, load(from.data + i * from.row + j + v));
      }
    }
  } else if (to.column == 1 && from.column == 1) {
    for (int i = 0; i < rows; ++i) {
      float* target = to.data + i * to.row;
      const float* source = from.data + i * from.row;
#pragma GCC unroll 2
      for (int j = 0; j < last_column; j += kSquare) store(target + j, load<SquareRow>(source + j));
      store(target + last_column, load<SquareRow>(source + last_column));
    }
  } else if (rows >= kSquare && (to.column == 1 ? from.row == 1 : to.row == 1 && from.column == 1)) {
    // Down the columns: the side whose columns are contiguous is the one that lies in main memory.
    for (int j = 0; j < columns; j += kSquare) {
      // Planes that are 4 KiB apart share a set of the cache, where a square's loads would miss one at a
      // time.
      for (int k = j; to.column == 1 && from.column >= 256 && k < std::min(j + kSquare, columns); ++k) {
        for (int i = 0; i < rows; i += kLine) __builtin_prefetch(from.at(i, k));
      }
      for (int i = 0; i < rows; i += kSquare) {
        const int top = std::min(i, last_row), left = std::min(j, last_column);
        const Matrix target = to.from(top, left), source = from.from(top, left);
        to.column == 1 ? copy_square(target, source) : copy_square(target.transposed(), source.transposed());
      }
    }
  } else {
    copy_elements(to, from, rows, columns);
  }
}

WHITEN_INLINE inline void mirror_square(Matrix matrix) {
  SquareRow rows[kSquare], columns[kSquare], lane = {};
#pragma GCC unroll 8
  for (int i = 0; i < kSquare; ++i) columns[i] = rows[i] = load<SquareRow>(matrix.at(i, 0)), lane[i] = i;
  transpose(columns);
#pragma GCC unroll 8
  for (int i = 0; i < kSquare; ++i)
    store(matrix.at(i, 0), lane < static_cast<float>(i) ? columns[i] : rows[i]);
}

// The rows are contiguous.
void mirror_upper_triangle(Matrix matrix, int n) {
  const int64_t row = matrix.row, whole = n / kSquare * kSquare;
  for (int64_t top = 0; top < whole; top += kSquare) {
    for (int64_t left = 0; left < top; left += kSquare)
      copy_square({matrix.data + top * row + left, row, 1}, {matrix.data + left * row + top, 1, row});
    mirror_square({matrix.data + top * row + top, row, 1});
  }
  for (int64_t i = whole; i < n; ++i) {
    for (int64_t j = 0; j < i; ++j) matrix.data[i * row + j] = matrix.data[j * row + i];
  }
}

}  // namespace
}  // namespace whiten::cpu
