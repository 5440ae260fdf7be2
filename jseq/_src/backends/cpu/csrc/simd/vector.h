// Vectors of any width, on the extensions of GCC and Clang. Part of kernel.cc.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "routines.h"

#ifdef JSEQ_SANITIZED  // Inlined and unrolled, all their checks would take minutes to compile.
#define JSEQ_INLINE inline
#define JSEQ_LAMBDA
#define JSEQ_UNROLL
#else
#define JSEQ_INLINE inline __attribute__((always_inline))
#define JSEQ_LAMBDA __attribute__((always_inline))
#define JSEQ_UNROLL _Pragma("GCC unroll 16")
#endif

namespace jseq::JSEQ_ISA {

// The tests define JSEQ_WIDEST to run AVX-512's tiles on CPUs that lack it.
#if defined(__AVX512F__) || defined(JSEQ_WIDEST)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int kWidth>
struct VectorType {
  typedef T type __attribute__((vector_size(kWidth * sizeof(T))));
};
// GCC would keep a vector of one in memory.
template <class T>
struct VectorType<T, 1> {
  using type = T;
};
template <int kWidth>
using Floats = typename VectorType<float, kWidth>::type;
template <int kWidth>
using Words = typename VectorType<uint32_t, kWidth>::type;
template <class V>
constexpr int kWidthOf = sizeof(V) / sizeof(float);

template <class To, class From>
JSEQ_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <class V>
JSEQ_INLINE V Splat(float value) {
  return value - V{};  // Unlike adding zero, this is an identity, so only a broadcast remains.
}

template <class V>
JSEQ_INLINE V Load(const float* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
JSEQ_INLINE void Store(float* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

// sum + a * b. Left to choose among the forms of FMA, GCC shuffles the sums between registers.
template <class V>
JSEQ_INLINE V MultiplyAdd(V sum, V a, V b) {
#if defined(__FMA__) && defined(__x86_64__) && !defined(__clang__) && !defined(JSEQ_WIDEST)
  if constexpr (kWidthOf<V> == kLanes) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return sum + a * b;
}

// Hides a value from the optimiser, which then cannot trade one induction variable for several.
template <class T>
JSEQ_INLINE T Opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

JSEQ_INLINE Index Least(Index a, Index b) { return a < b ? a : b; }

// The address may lie outside any array.
JSEQ_INLINE void Prefetch(const void* near, Index bytes_ahead = 0) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(near) + bytes_ahead));
}

// A mask of every lane. The unmasked intrinsics of AVX-512 draw false warnings from GCC 12.
constexpr uint16_t kAll = 0xFFFF;

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class V>
JSEQ_INLINE Words<kWidthOf<V>> LoadHalfWords(const void* from) {
  typename VectorType<uint16_t, kWidthOf<V>>::type halves;
  __builtin_memcpy(&halves, from, sizeof(halves));
#if defined(__AVX2__)
  if constexpr (kWidthOf<V> == 8) return (Words<8>)_mm256_cvtepu16_epi32((__m128i)halves);
#endif
#if defined(__AVX512F__)
  if constexpr (kWidthOf<V> == 16)
    return (Words<16>)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)halves);
#endif
  if constexpr (kWidthOf<V> == 1) {
    return halves;
  } else {
    return __builtin_convertvector(halves, Words<kWidthOf<V>>);
  }
}

template <class V>
JSEQ_INLINE V Load(const Bfloat16* from) {
  return BitCast<V>(LoadHalfWords<V>(from) << 16);
}

template <class V>
JSEQ_INLINE V Load(const Float16* from) {
#if defined(__F16C__)
  if constexpr (kWidthOf<V> == 8) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#endif
#if defined(__AVX512F__)
  if constexpr (kWidthOf<V> == 16)
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256((const __m256i*)from));
#endif
#if defined(__aarch64__)
  if constexpr (kWidthOf<V> == 4)
    return (V)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#endif
  using W = Words<kWidthOf<V>>;
  const W half = LoadHalfWords<V>(from), exponent = half & 0x7C00;
  const W rebiased = ((half & 0x7FFF) << 13) + (112u << 23);
  // A subnormal is given the least exponent and a leading one, which is then subtracted.
  const W small = BitCast<W>(BitCast<V>(rebiased + (1u << 23)) - 0x1p-14f);
  const W magnitude = exponent == 0        ? small
                      : exponent == 0x7C00 ? rebiased + (112u << 23)
                                           : rebiased;
  return BitCast<V>(magnitude | (half & 0x8000) << 16);
}

// Calls `use` with `data` as a pointer to its type.
template <class F>
JSEQ_INLINE void WithType(const void* data, Dtype dtype, F use) {
  if (dtype == Dtype::kBfloat16) return use(static_cast<const Bfloat16*>(data));
  if (dtype == Dtype::kFloat16) return use(static_cast<const Float16*>(data));
  use(static_cast<const float*>(data));
}

// Covers begin..end with the widest vectors that fit, calling `use(a vector of that type, index)`.
// Nothing is read or written past the end, so no array needs padding.
template <int kWidth = kLanes, class F>
JSEQ_INLINE void ForVectors(Index begin, Index end, F use) {
  for (; begin + kWidth <= end; begin += kWidth) use(Floats<kWidth>{}, begin);
  if constexpr (kWidth > 1) {
    if (begin < end) ForVectors<kWidth / 2>(begin, end, use);
  }
}

// NaN passes through.
template <class V>
JSEQ_INLINE V Clamp(V x, float low, float high) {
  const V lows = Splat<V>(low), highs = Splat<V>(high);
#if defined(__AVX2__)
  // These return their second operand if either is NaN. GCC would compare and blend instead.
  if constexpr (kWidthOf<V> == 8) return _mm256_min_ps(highs, _mm256_max_ps(lows, x));
#endif
#if defined(__AVX512F__)
  if constexpr (kWidthOf<V> == 16)
    return _mm512_maskz_min_ps(kAll, highs, _mm512_maskz_max_ps(kAll, lows, x));
#endif
  x = x < lows ? lows : x;
  return x > highs ? highs : x;
}

// Swaps the off-diagonal blocks of size kBlock within each pair of blocks: a stage of a transpose.
template <int kBlock, class V, int... kLane>
JSEQ_INLINE void SwapBlocks(V& a, V& b, std::integer_sequence<int, kLane...>) {
  constexpr int kWidth = kWidthOf<V>;
#if defined(__clang__)
#define JSEQ_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JSEQ_SHUFFLE(...) __builtin_shuffle(a, b, Words<kWidth>{__VA_ARGS__})
#endif
  const V upper = JSEQ_SHUFFLE((kLane & kBlock ? kWidth + kLane - kBlock : kLane)...);
  b = JSEQ_SHUFFLE((kLane & kBlock ? kWidth + kLane : kLane + kBlock)...);
  a = upper;
#undef JSEQ_SHUFFLE
}

template <class V, int kBlock = kWidthOf<V> / 2>
JSEQ_INLINE void TransposeSquare(V* rows) {
  if constexpr (kBlock > 0) {
    JSEQ_UNROLL
    for (int row = 0; row < kWidthOf<V>; ++row) {
      if (row & kBlock) continue;
      SwapBlocks<kBlock>(rows[row], rows[row + kBlock],
                         std::make_integer_sequence<int, kWidthOf<V>>{});
    }
    TransposeSquare<V, kBlock / 2>(rows);
  }
}

}  // namespace jseq::JSEQ_ISA
