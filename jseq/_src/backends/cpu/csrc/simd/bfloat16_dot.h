// Dot products of pairs of bfloat16, which make two multiply-adds in each lane. Part of kernel.cc.
#pragma once

#include <type_traits>

#include "simd/vector.h"

namespace jseq::JSEQ_ISA {

// The tests' plain build of AVX-512's tiles emulates them.
constexpr bool kHasDots = kLanes == 16;

// Stands for the elements of a bfloat16 matrix whose rows are taken two at a time.
struct Paired : Bfloat16 {};

// How many rows of a matrix one step of a product takes.
template <class T>
constexpr int kRowsAtOnce = std::is_same_v<T, Paired> ? 2 : 1;
// How many bytes of weights that is for each column.
template <class T>
constexpr int kLaneBytes = sizeof(T) * kRowsAtOnce<T>;

// Each lane's pair, from the rows at `upper` and `apart` elements after it. A vector of pairs has
// the type of one of floats. `copy` gets the two rows as they lie in a strip.
template <class V>
JSEQ_INLINE V LoadPairs(const Paired* upper, Index apart, Paired* copy = nullptr) {
#if defined(__AVX512F__)
  const __m512i rows =
      __builtin_constant_p(apart) && apart == kStrip
          ? _mm512_loadu_si512(upper)
          : _mm512_maskz_inserti64x4(
                0xFF, _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i*)upper)),
                _mm256_loadu_si256((const __m256i*)(upper + apart)), 1);
  if (copy) _mm512_storeu_si512(copy, rows);
  const Words<16> lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (V)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), rows);
#else
  if (copy) {
    __builtin_memcpy(copy, upper, sizeof(V) / 2);
    __builtin_memcpy(copy + kStrip, upper + apart, sizeof(V) / 2);
  }
  return BitCast<V>(LoadHalfWords<V>(upper) | LoadHalfWords<V>(upper + apart) << 16);
#endif
}

template <class V>
JSEQ_INLINE V SplatWord(const void* word) {
  uint32_t bits;
  __builtin_memcpy(&bits, word, sizeof(bits));
  return BitCast<V>(Words<kWidthOf<V>>{} + bits);
}

// sum + a . b, in each lane. In assembly, so that no other code is compiled for this extension.
template <class V>
JSEQ_INLINE V AddDot(V sum, V a, V b) {
#if defined(__AVX512F__)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  const auto left = BitCast<Words<kWidthOf<V>>>(a), right = BitCast<Words<kWidthOf<V>>>(b);
  sum += BitCast<V>(left & 0xFFFF0000) * BitCast<V>(right & 0xFFFF0000);
  return sum + BitCast<V>(left << 16) * BitCast<V>(right << 16);
#endif
}

}  // namespace jseq::JSEQ_ISA
