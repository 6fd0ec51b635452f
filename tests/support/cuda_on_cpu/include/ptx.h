// Stands in for csrc/cuda/ptx.cuh, whose include guard it takes. Memory is touched here, where the sanitizers
// see it, and the lanes of a warp exchange registers in instructions.cpp, where they do not.
#define WHITEN_PTX_CUH_

#include <cuda_runtime.h>

namespace cuda_on_cpu {

struct Copy {
  uint4* to;
  const uint4* from;
};

void require_shared_vector(const void* address);
void distribute_matrices(uint32_t (&words)[4], uint4 row, bool transposed);
void remember_copy(Copy copy);
bool take_finished_copy(int pending, Copy* copy);

}  // namespace cuda_on_cpu

namespace whiten::ptx {

void* shared_memory();
void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void commit_copies();

inline void follow_previous_kernel() {}  // which has always ended here

inline void load_matrices(uint32_t (&words)[4], const void* row, bool transposed = false) {
  cuda_on_cpu::require_shared_vector(row);
  cuda_on_cpu::distribute_matrices(words, *static_cast<const uint4*>(row), transposed);
}

inline void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  load_matrices(words, row, true);
}

// A copy may land at any time until it is waited for. So it spoils its target at once, and lands last thing.
inline void copy_async(void* shared, const void* global) {
  cuda_on_cpu::remember_copy({static_cast<uint4*>(shared), static_cast<const uint4*>(global)});
  *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
}

template <int kPending>
void wait_for_copies() {
  for (cuda_on_cpu::Copy copy; cuda_on_cpu::take_finished_copy(kPending, &copy);) *copy.to = *copy.from;
}

}  // namespace whiten::ptx
