// Vectors of WHITEN_LANES floats, in the compiler's own notation, which serves every instruction set.
#pragma once

#include <cstring>
#include <utility>

// Everything in these headers has internal linkage, or the linker could mix the instruction sets.
namespace whiten::cpu {
namespace {

constexpr int kLanes = WHITEN_LANES;
constexpr int kSquare = kLanes < 8 ? kLanes : 8;  // the side of a transposition in registers

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float HalfVector __attribute__((vector_size(2 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef float SquareRow __attribute__((vector_size(4 * kSquare)));

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class V = Vector>
inline V load(const float* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void store(float* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Lane by lane, which GCC makes one instruction of, where it splits __builtin_convertvector in two.
template <class To, class From, int... kLane>
inline To widen(From value, std::integer_sequence<int, kLane...>) {
  return To{value[kLane]...};
}

// Lanes of a, numbered from 0, and of b, numbered from kSquare.
template <int... kLane>
inline SquareRow shuffle(SquareRow a, SquareRow b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  typedef int Mask __attribute__((vector_size(4 * kSquare)));
  return __builtin_shuffle(a, b, Mask{kLane...});
#endif
}

// Swaps the two off-diagonal kHalf × kHalf blocks of each block twice that size, then does so within them.
template <int kHalf, int... kLane>
inline void transpose(SquareRow (&rows)[kSquare], std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 8
  for (int i = 0; i < kSquare; ++i) {
    if (i & kHalf) continue;
    const SquareRow a = rows[i], b = rows[i | kHalf];
    rows[i] = shuffle<(kLane & kHalf ? kSquare + kLane - kHalf : kLane)...>(a, b);
    rows[i | kHalf] = shuffle<(kLane & kHalf ? kSquare + kLane : kLane + kHalf)...>(a, b);
  }
  if constexpr (kHalf > 1) transpose<kHalf / 2>(rows, lanes);
}

inline void transpose(SquareRow (&rows)[kSquare]) {
  transpose<kSquare / 2>(rows, std::make_integer_sequence<int, kSquare>());
}

}  // namespace
}  // namespace whiten::cpu
