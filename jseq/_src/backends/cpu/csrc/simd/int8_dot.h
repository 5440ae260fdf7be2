// Dot products of four 8-bit integers, which make four multiply-adds in each lane. Part of
// kernel.cc.
//
// Weights are unsigned, with `kWeightZero` added, and activations signed: x86's instructions take
// one of each. Vectors of integers have the type of one of floats, as in bfloat16_dot.h.
#pragma once

#include "simd/bfloat16_dot.h"

#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
// Assemblers share no way to allow SDOT in a build for plain Armv8. So it is encoded from the
// numbers of its registers, which these symbols hold.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".equ .Ljseq_v\\n, \\n\n"
    ".endr");
#define JSEQ_SDOT ".inst 0x4e809400 + .Ljseq_%0 + (.Ljseq_%1 << 5) + (.Ljseq_%2 << 16)"
#else
#define JSEQ_SDOT "sdot %0.4s, %1.16b, %2.16b"
#endif

namespace jseq::JSEQ_ISA {

// Whether this build can use VNNI or SDOT on a CPU that has it. The tests' plain build of AVX-512's
// tiles emulates them.
#if defined(__aarch64__)
constexpr bool kHasInt8Dots = true;
#else
constexpr bool kHasInt8Dots = kLanes == 16;
#endif

// Stands for the elements of an 8-bit matrix, whose rows are taken four at a time. Without `kDots`,
// each two products are first summed in 16 bits, and gemm/quantize.h keeps that from overflowing.
template <bool kDots>
struct Quad {
  uint8_t bits;
};

template <bool kDots>
constexpr int kRowsAtOnce<Quad<kDots>> = 4;

template <int kWidth>
using Integers = typename VectorType<int32_t, kWidth>::type;

// What is left of `kWeightZero` in the weights that `LoadQuads` returns. SDOT takes signed ones.
#if defined(__aarch64__)
template <bool kDots>
constexpr int kLoadedZero = kDots ? 0 : kWeightZero;
#else
template <bool kDots>
constexpr int kLoadedZero = kWeightZero;
#endif

template <class V, bool kDots>
JSEQ_INLINE V LoadQuads(const Quad<kDots>* from) {
  Words<kWidthOf<V>> quads;
  __builtin_memcpy(&quads, from, sizeof(quads));
  return BitCast<V>(kLoadedZero<kDots> ? quads : quads ^ 0x80808080);
}

// sum + a . weights, in each lane, modulo 2^32. In assembly, so that no other code is compiled for
// these extensions, and so that AVX2's constant takes no register.
template <bool kDots, class V>
JSEQ_INLINE V AddQuadDot(V sum, V a, V weights) {
  using W = Words<kWidthOf<V>>;
#if defined(__AVX2__) && !defined(JSEQ_WIDEST)
  if constexpr (kDots) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(a));
  } else {
    static constexpr W kOnes = W{} + 0x10001;
    V pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(weights), "v"(a), "m"(kOnes));
  }
  return sum;
#else
  using S = Integers<kWidthOf<V>>;
  W total = BitCast<W>(sum);
  if constexpr (kDots) {
#if defined(__aarch64__) && !defined(JSEQ_WIDEST)
    asm(JSEQ_SDOT : "+w"(total) : "w"(weights), "w"(a));
#else
    for (int bit = 0; bit < 32; bit += 8) {
      const W weight = (BitCast<W>(weights) >> bit & 0xFF);
      total += weight * (W)((S)(BitCast<W>(a) << (24 - bit)) >> 24);
    }
#endif
  } else {
    using Unsigned = typename VectorType<uint16_t, 2 * kWidthOf<V>>::type;
    using Signed = typename VectorType<int16_t, 2 * kWidthOf<V>>::type;
    const Unsigned left = BitCast<Unsigned>(a), right = BitCast<Unsigned>(weights);
    const W pairs = (W)((Unsigned)((Signed)(left << 8) >> 8) * (right & 0xFF) +
                        (Unsigned)((Signed)left >> 8) * (right >> 8));
    total += (W)(((S)(pairs << 16) >> 16) + ((S)pairs >> 16));
  }
  return BitCast<V>(total);
#endif
}

}  // namespace jseq::JSEQ_ISA
