// Overlaps the wait for main memory with the products.
#pragma once

#include "panels.h"

namespace whiten::cpu {
namespace {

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
    int lines = 0;
    for (int i = 0; i < count_; ++i) lines += runs_[i].rows * ceil_div(runs_[i].length, kLine);
    lines_per_tile_ = ceil_div(lines, std::max(tiles, 1));
  }

  void operator()() {
    for (int left = lines_per_tile_; left > 0 && next_ < count_;) {
      Rows& run = runs_[next_];
      int column = column_;
      for (; column < run.length && left > 0; column += kLine, --left)
        __builtin_prefetch(run.data + column, 0, 2);
      column_ = column < run.length ? column : 0;
      if (column_) return;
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
  int count_ = 0, next_ = 0, column_ = 0, lines_per_tile_ = 0;
};

}  // namespace
}  // namespace whiten::cpu
