// Vectors of WHITEN_LANES floats, in the compiler's own notation, which serves every instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define WHITEN_INLINE __attribute__((always_inline))
#define WHITEN_NOINLINE __attribute__((noinline))

// Everything in these headers has internal linkage, or the linker could mix the instruction sets.
namespace whiten::cpu {
namespace {

constexpr int kLanes = WHITEN_LANES;
constexpr int kLine = 16;                         // floats in a cache line
constexpr int kSquare = kLanes < 8 ? kLanes : 8;  // the side of a transposition in registers

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float HalfVector __attribute__((vector_size(2 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float SquareRow __attribute__((vector_size(4 * kSquare)));

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V = Vector>
inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Lane by lane, which GCC makes one instruction of, where it splits __builtin_convertvector in two.
template <int... kLane>
inline Doubles widen(HalfVector value, std::integer_sequence<int, kLane...>) {
  return Doubles{value[kLane]...};
}

// The lanes of a Vector, in double.
struct WideVector {
  Doubles low, high;

  static WideVector of(Vector value) {
    HalfVector halves[2];
    store(halves, value);
    constexpr auto lanes = std::make_integer_sequence<int, kLanes / 2>();
    return {widen(halves[0], lanes), widen(halves[1], lanes)};
  }

  WideVector operator+(const WideVector& other) const { return {low + other.low, high + other.high}; }

  void add_to(double* sums) const {
    store(sums, load<Doubles>(sums) + low);
    store(sums + kLanes / 2, load<Doubles>(sums + kLanes / 2) + high);
  }

  double total() const {
    const Doubles both = low + high;
    double sum = 0;
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes / 2; ++lane) sum += both[lane];
    return sum;
  }
};

// The sum of four vectors, which is rounded to float unless it is to be exact.
template <bool kExact>
inline WideVector add_four(Vector a, Vector b, Vector c, Vector d) {
  if (!kExact) return WideVector::of((a + b) + (c + d));
  return (WideVector::of(a) + WideVector::of(b)) + (WideVector::of(c) + WideVector::of(d));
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

// Turns each square of four lanes by two rounds of interleaving, and then swaps the squares off the diagonal.
// Each of these shuffles is one instruction.
template <int... kLane>
WHITEN_INLINE inline void transpose(SquareRow (&rows)[kSquare], std::integer_sequence<int, kLane...>) {
#pragma GCC unroll 2
  for (int top = 0; top < kSquare; top += 4) {
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
      const SquareRow before[] = {rows[top], rows[top + 1], rows[top + 2], rows[top + 3]};
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const SquareRow a = before[i], b = before[i + 2];
        rows[top + 2 * i] = shuffle<(kLane / 4 * 4 + kLane % 4 / 2 + kLane % 2 * kSquare)...>(a, b);
        rows[top + 2 * i + 1] = shuffle<(kLane / 4 * 4 + kLane % 4 / 2 + kLane % 2 * kSquare + 2)...>(a, b);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 4; i < kSquare; ++i) {
    const SquareRow a = rows[i - 4], b = rows[i];
    rows[i - 4] = shuffle<(kLane + kLane / 4 * 4)...>(a, b);
    rows[i] = shuffle<(kLane + kLane / 4 * 4 + 4)...>(a, b);
  }
}

WHITEN_INLINE inline void transpose(SquareRow (&rows)[kSquare]) {
  transpose(rows, std::make_integer_sequence<int, kSquare>());
}

}  // namespace
}  // namespace whiten::cpu
