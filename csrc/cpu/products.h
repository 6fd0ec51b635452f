// Sums of matrix products and scaled matrices, whole or as one triangle and its mirror image.
#pragma once

#include <new>

#include "panels.h"

namespace whiten::cpu {
namespace {

constexpr int kLargestBlock = 128, kSmallestBlock = 32;
// Up to these, sharing the work costs more than it saves.
constexpr int64_t kParallelProducts = 1 << 20, kParallelElements = 1 << 15;

// Contiguous matrices, `step` floats apart.
struct Stack {
  float* data;
  int64_t columns, step;

  Matrix operator[](int64_t k) const { return {data + k * step, columns, 1}; }
  Stack from(int k) const { return {data + k * step, columns, step}; }
};

// Some matrices for each group, uninitialised.
class Scratch {
 public:
  Scratch(int64_t groups, int count, int64_t rows, int64_t columns)
      : count_(count),
        columns_(columns),
        step_(rows * columns),
        data_(static_cast<float*>(operator new(groups * count * step_ * sizeof(float), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  Stack of(int64_t group) const { return {data_ + group * count_ * step_, columns_, step_}; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  int64_t count_, columns_, step_;
  float* data_;
};

struct Pair {
  Matrix a, b;
};

struct Scaled {
  float scale;
  Matrix matrix;
};

// α Σ a b + Σ scale · matrix + diagonal · I. Terms that are left out have no data.
struct Sum {
  float alpha;
  Pair products[2];
  Scaled addends[3];
  float diagonal;
};

// The result is rows × columns, and each product sums over `depth`.
struct Job {
  int64_t rows, columns, depth;
  int threads;
};

using BlockPanel = Panel<kLargestBlock, kLargestBlock>;

struct Block {
  int64_t top, left;
  int rows, columns;
};

void multiply_block(Matrix total, const Sum& sum, const Block& block, int64_t whole_depth, bool upper) {
  BlockPanel a_panel(kLargestBlock), b_panel(block.columns);
  if (block.columns % kTileColumns) b_panel.zero(std::min<int64_t>(kLargestBlock, whole_depth));
  bool adds = false;
  for (const Pair& pair : sum.products) {
    for (int64_t k = 0; pair.a.data && k < whole_depth; k += kLargestBlock, adds = true) {
      const int depth = std::min<int64_t>(kLargestBlock, whole_depth - k);
      Matrix a = pair.a.from(block.top, k);
      if (a.column != 1) {
        copy(a_panel, a, block.rows, depth);
        a = a_panel;
      }
      copy(b_panel, pair.b.from(k, block.left), depth, block.columns);
      multiply(total, a, b_panel, {block.rows, block.columns, depth, upper}, adds, [] {});
    }
  }
}

void mirror_upper_triangle(Matrix matrix, int n) {
  for (int top = 0; top < n; top += kSquare) {
    const int rows = std::min(kSquare, n - top);
    copy(matrix.from(top, 0), matrix.transposed().from(top, 0), rows, top);
    for (int i = top; i < top + rows; ++i) {
      for (int j = top; j < i; ++j) *matrix.at(i, j) = *matrix.at(j, i);
    }
  }
}

// Writes a block of the sum, given that block of its products. `out` may be an addend.
void write_block(Matrix out, const Sum& sum, const Block& block, Matrix products) {
  const int columns = block.columns;
  BlockPanel transposed(columns);
  Scaled terms[3];
  int count = 0;
  if (sum.products[0].a.data) terms[count++] = {sum.alpha, products};
  for (const Scaled& addend : sum.addends) {
    if (!addend.matrix.data) break;
    Matrix matrix = addend.matrix.from(block.top, block.left);
    if (matrix.column != 1) {  // as only one of them may be
      copy(transposed, matrix, block.rows, columns);
      matrix = transposed;
    }
    terms[count++] = {addend.scale, matrix};
  }
  for (int i = 0; i < block.rows; ++i) {
    float* const row = out.at(block.top + i, block.left);
    const auto add = [&](auto count) {
      const float* from[count];
      float scale[count];
      for (int t = 0; t < count; ++t) from[t] = terms[t].matrix.at(i, 0), scale[t] = terms[t].scale;
#pragma omp simd
      for (int j = 0; j < columns; ++j) {
        float value = scale[0] * from[0][j];
        if constexpr (count() > 1) value += scale[1] * from[1][j];
        if constexpr (count() > 2) value += scale[2] * from[2][j];
        row[j] = value;
      }
    };
    count == 1 ? add(Constant<1>()) : count == 2 ? add(Constant<2>()) : add(Constant<3>());
    if (block.top == block.left) row[i] += sum.diagonal;
  }
}

// out = sum, of three terms at most, the products counting as one. `out` has contiguous rows, and is no
// factor. The order of each element's sum does not depend on the blocks, so neither does the result on the
// threads.
void evaluate(Matrix out, const Sum& sum, Job job, bool symmetric = false) {
  const int64_t elements = job.rows * job.columns;
  const bool shared =
      sum.products[0].a.data ? elements * job.depth > kParallelProducts : elements > kParallelElements;
  const int threads = shared ? job.threads : 1;
  const auto blocks = [&](int side) { return ceil_div(job.rows, side) * ceil_div(job.columns, side); };
  int side = kLargestBlock;
  while (threads > 1 && side > kSmallestBlock && blocks(side) < 2 * threads) side /= 2;

  const int64_t down = ceil_div(job.rows, side), across = ceil_div(job.columns, side);
  const auto up_to = [&](int64_t end, int64_t start) {
    return static_cast<int>(std::min<int64_t>(side, end - start));
  };
  for_each_item(blocks(side), threads, [&](int64_t item) {
    // The main diagonal comes last: where its blocks are half the work, they fill in at the end.
    const int64_t i = item % down, j = (i + across - 1 - item / down) % across;
    if (symmetric && i > j) return;
    const Block block{i * side, j * side, up_to(job.rows, i * side), up_to(job.columns, j * side)};
    BlockPanel products(block.columns);
    multiply_block(products, sum, block, job.depth, symmetric && i == j);
    if (symmetric && i == j) mirror_upper_triangle(products, block.rows);
    write_block(out, sum, block, products);
    if (symmetric && i < j) {
      BlockPanel mirrored(block.rows);
      copy(mirrored, products.transposed(), block.columns, block.rows);
      write_block(out, sum, {block.left, block.top, block.columns, block.rows}, mirrored);
    }
  });
}

// For products that add up to a symmetric matrix. The addends need not.
void evaluate_symmetric(Matrix out, const Sum& sum, Job job) { evaluate(out, sum, job, true); }

// Calls work(group, threads for it). The threads share out the groups if they can, and otherwise each matrix.
template <class Work>
void for_each_group(int64_t groups, int64_t largest_product, int threads, const Work& work) {
  const bool by_group = largest_product <= kParallelProducts || groups % threads == 0 || groups > 4 * threads;
  for_each_item(groups, by_group ? threads : 1, [&](int64_t group) { work(group, by_group ? 1 : threads); });
}

}  // namespace
}  // namespace whiten::cpu
