// The one parallel loop.
#pragma once

#include <cstdint>
#include <new>

namespace whiten::cpu {
namespace {

// Calls work(0) to work(items − 1), each on any thread of the OpenMP pool, which is PyTorch's own.
template <class Work>
void for_each_item(int64_t items, int threads, const Work& work) {
  if (items == 1 || threads == 1) {
    for (int64_t item = 0; item < items; ++item) work(item);
    return;
  }
  bool out_of_memory = false;  // an exception may not leave a parallel region
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(|| : out_of_memory)
  for (int64_t item = 0; item < items; ++item) {
    try {
      work(item);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace
}  // namespace whiten::cpu
