// Overlaps the wait for main memory with the products.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace whiten::cpu {
namespace {

// Asks for the next part of an activation from inside the products' innermost loops, a few cache lines at a
// time. The hardware fetches nothing while a product runs in the cache, and cannot foresee short rows.
class Prefetcher {
 public:
  // The stride and the length are in bytes.
  void add(const void* data, int64_t stride, int rows, int length) {
    if (count_ == kCapacity) return;
    if (stride == length) length *= rows, rows = 1;
    runs_[count_++] = {reinterpret_cast<uintptr_t>(data), stride, rows, length};
    bursts_ += rows * ceil_div(length, kBurstBytes);
  }

  // Starts, given about how many turns the loops will take.
  void spread_over(int64_t turns) {
    if (count_ == 0) return;
    period_ = std::max<int64_t>(kTicks * turns / bursts_, kTicks);
    wait = 0;
    start_row(runs_[0]);
  }

  // A hot loop keeps its own copy of `wait`, in a register, and stores it back afterwards.
  WHITEN_INLINE void turn_of(int64_t& own_wait) {
    if ((own_wait -= kTicks) < 0) own_wait += fetch();
  }
  // For work outside those loops that takes as long as `count` turns.
  WHITEN_INLINE void turn(int count) {
    for (wait -= count * kTicks; wait < 0;) wait += fetch();
  }

  int64_t wait = kNever;

 private:
  static constexpr int kTicks = 16;  // in a turn, so that bursts can be a fraction of one apart
  static constexpr int64_t kNever = INT64_MAX / 2;

  WHITEN_INLINE int64_t fetch() {
#pragma GCC unroll 4
    for (int offset = 0; offset < kBurstBytes; offset += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + offset), 0, 2);
    next_ += kBurstBytes;
    if (next_ < row_end_) return period_;
    run_->start += run_->stride;
    if (--run_->rows == 0 && ++run_ == runs_ + count_) return kNever;
    start_row(*run_);
    return period_;
  }

  struct Rows {
    uintptr_t start;
    int64_t stride;
    int rows, length;
  };

  void start_row(const Rows& run) { next_ = run.start, row_end_ = run.start + run.length; }

  static constexpr int kCapacity = 48, kLineBytes = kLine * sizeof(float), kBurstBytes = 4 * kLineBytes;
  Rows runs_[kCapacity];
  Rows* run_ = runs_;
  uintptr_t next_ = 0, row_end_ = 0;
  int count_ = 0, bursts_ = 0, period_ = 0;
};

}  // namespace
}  // namespace whiten::cpu
