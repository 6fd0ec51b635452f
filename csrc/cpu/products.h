// Sums of matrix products, whole or as one triangle and its mirror image.
#pragma once

#include "panels.h"

namespace whiten::cpu {
namespace {

constexpr int kLargestBlock = 128, kSmallestBlock = 32;
constexpr int kDepth = 128;                 // of one pass over a block
constexpr int64_t kParallelWork = 1 << 18;  // multiply-adds; less is done sooner than threads wake

// With β = 0 the total is not read, as it may hold anything.
void blend(Matrix total, Matrix sum, int rows, int columns, float beta, float alpha) {
  for (int i = 0; i < rows; ++i) {
    float* __restrict to = total.at(i, 0);
    const float* __restrict from = sum.at(i, 0);
    for (int j = 0; j < columns; ++j) to[j] = beta == 0 ? alpha * from[j] : beta * to[j] + alpha * from[j];
  }
}

void product_block(const Products& call, int64_t group, int64_t top, int64_t left, int side) {
  const int rows = std::min<int64_t>(side, call.rows - top),
            columns = std::min<int64_t>(side, call.columns - left);
  const bool diagonal = call.symmetric && top == left;
  Panel<kLargestBlock, kLargestBlock> sum(columns);
  Panel<kLargestBlock, kDepth> a_panel(kDepth);
  Panel<kDepth, kLargestBlock> b_panel(columns);
  if (columns % kTileColumns) b_panel.zero(std::min<int64_t>(kDepth, call.depth));

  for (int term = 0; term < 2 && call.a[term].data; ++term) {
    for (int64_t k = 0; k < call.depth; k += kDepth) {
      const int depth = std::min<int64_t>(kDepth, call.depth - k);
      Matrix a = matrix_of(call.a[term], group).from(top, k);
      if (a.column != 1) {
        copy(a_panel, a, rows, depth);
        a = a_panel;
      }
      copy(b_panel, matrix_of(call.b[term], group).from(k, left), depth, columns);
      multiply(sum, a, b_panel, {rows, columns, depth, diagonal}, term > 0 || k > 0, [] {});
    }
  }

  for (int i = 0; diagonal && i < rows; ++i) {
    for (int j = 0; j < i; ++j) sum.data[i * sum.row + j] = sum.data[j * sum.row + i];
  }
  const Matrix total = matrix_of(call.total, group);
  blend(total.from(top, left), sum, rows, columns, call.beta, call.alpha);
  if (call.symmetric && !diagonal) {  // blended in turn, since the total itself need not be symmetric
    static_assert(kDepth >= kLargestBlock);
    copy(a_panel, sum.transposed(), columns, rows);
    blend(total.from(left, top), a_panel, columns, rows, call.beta, call.alpha);
  }
}

// The order of each sum does not depend on the blocks, so neither does the result on the threads.
void products(const Products& call, int threads) {
  if (call.groups * call.rows * call.columns * call.depth < kParallelWork) threads = 1;
  const auto blocks = [&](int side) {
    return call.groups * ceil_div(call.rows, side) * ceil_div(call.columns, side);
  };
  int side = kLargestBlock;
  while (threads > 1 && side > kSmallestBlock && blocks(side) < (call.symmetric ? 6 : 4) * threads) side /= 2;

  const int64_t down = ceil_div(call.rows, side), across = ceil_div(call.columns, side);
  for_each_item(blocks(side), threads, [&](int64_t block) {
    const int64_t i = block / across % down, j = block % across;
    if (!call.symmetric || i <= j) product_block(call, block / across / down, i * side, j * side, side);
  });
}

}  // namespace
}  // namespace whiten::cpu
