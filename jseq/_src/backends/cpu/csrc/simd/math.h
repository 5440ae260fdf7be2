// The functions of a float that a program may call, beside the standard cells' two. Part of
// kernel.cc. Each is within a few roundings of the truth, and treats infinities and NaN as IEEE
// does.
#pragma once

#include "builtin/cells.h"

namespace jseq::JSEQ_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr uint32_t kSignBit = 0x80000000;

template <class V>
JSEQ_INLINE auto Bits(V x) {
  return BitCast<Words<kWidthOf<V>>>(x);
}

template <class V>
JSEQ_INLINE auto Signed(V x) {
  return BitCast<typename VectorType<int32_t, kWidthOf<V>>::type>(x);
}

// Unlike `Splat`, it leaves the bits of an integer alone however it is compiled.
template <class V>
JSEQ_INLINE V SplatBits(float value) {
  return BitCast<V>(Words<kWidthOf<V>>{} + Bits(value));
}

template <class V, class Mask>
JSEQ_INLINE V Truth(Mask holds) {
  return holds ? Splat<V>(1) : V{};
}

template <class To, class From>
JSEQ_INLINE To Converted(From x) {
  if constexpr (kWidthOf<From> == 1) {
    return static_cast<To>(x);
  } else {
    return __builtin_convertvector(x, To);
  }
}

template <class V>
JSEQ_INLINE V ToFloat(V x) {
  return Converted<V>(Signed(x));
}

// As in XLA, it saturates, and NaN becomes 0.
template <class V>
JSEQ_INLINE auto ToInt(V x) {
  using Ints = decltype(Signed(x));
  const Ints within = Converted<Ints>(x == x ? Clamp(x, -0x1p31f, 0x1.fffffep30f) : V{});
  return x >= 0x1p31f ? Ints{} + INT32_MAX : within;
}

// As in XLA, a quotient by 0 is -1, and one that overflows wraps.
JSEQ_INLINE uint32_t Quotient(int64_t a, int64_t b) { return b ? a / b : -1; }

template <class V>
JSEQ_INLINE V Abs(V x) {
  return BitCast<V>(Bits(x) & ~kSignBit);
}

template <class V>
JSEQ_INLINE V WithSignOf(V x, V magnitude) {
  return BitCast<V>(Bits(magnitude) | (Bits(x) & kSignBit));
}

// As in XLA, a NaN wins, and -0 is less than +0.
template <class V>
JSEQ_INLINE V Greater(V a, V b) {
  return ((a > b) | (a != a)) ? a : a == b ? BitCast<V>(Bits(a) & Bits(b)) : b;
}

template <class V>
JSEQ_INLINE V Lesser(V a, V b) {
  return ((a < b) | (a != a)) ? a : a == b ? BitCast<V>(Bits(a) | Bits(b)) : b;
}

// The coefficients start with the constant.
template <class V, class... Floats>
JSEQ_INLINE V Polynomial(V x, float constant, Floats... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Splat<V>(constant);
  } else {
    return Polynomial(x, higher...) * x + constant;
  }
}

template <class V, class F>
JSEQ_INLINE V LaneByLane(V a, V b, F function) {
  float first[kWidthOf<V>], second[kWidthOf<V>];
  Store(first, a);
  Store(second, b);
  for (int n = 0; n < kWidthOf<V>; ++n) first[n] = function(first[n], second[n]);
  return Load<V>(first);
}

template <class V, class F>
JSEQ_INLINE float AcrossLanes(V x, F join) {
  if constexpr (kWidthOf<V> == 1) {
    return x;
  } else {
    struct Halves {
      Floats<kWidthOf<V> / 2> low, high;
    };
    const auto [low, high] = BitCast<Halves>(x);
    return AcrossLanes(join(low, high), join);
  }
}

template <class V>
JSEQ_INLINE V Sqrt(V x) {
#if defined(__AVX512F__)
  if constexpr (kWidthOf<V> == 16) return _mm512_maskz_sqrt_ps(kAll, x);
#endif
#if defined(__AVX2__)
  if constexpr (kWidthOf<V> == 8) return _mm256_sqrt_ps(x);
#endif
#if defined(__x86_64__)
  if constexpr (kWidthOf<V> == 4) return _mm_sqrt_ps(x);
#endif
  return LaneByLane(x, x, [](float a, float) { return __builtin_sqrtf(a); });
}

// To the nearest integer, and a tie to the even one.
template <class V>
JSEQ_INLINE V Round(V x) {
  const V size = Abs(x);
  return size < 0x1p23f ? WithSignOf(x, (size + 0x1p23f) - 0x1p23f) : x;
}

template <class V>
JSEQ_INLINE V RoundToBfloat16(V x) {
  const auto bits = Bits(x);
  return x == x ? BitCast<V>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
                : Splat<V>(__builtin_nanf(""));
}

template <class V>
JSEQ_INLINE V RoundToFloat16(V x) {
  // Adding and subtracting a number 2^13 times as large rounds to float16's precision.
  const V size = Abs(x);
  const V large = BitCast<V>(Bits(Clamp(size, 0x1p-14f, 0x1p16f)) & 0x7F800000) * 0x1p13f;
  const V rounded = (size + large) - large;
  return WithSignOf(x, rounded > 65504.f ? Splat<V>(kInfinity) : rounded);
}

constexpr float kLog2OfE = 1.44269504f, kLn2 = 0.693147181f;

// exp(x), or 2^x, is factor * power * (1 + rest). The factor is 2 for a large x and otherwise 1, so
// that the power of two neither overflows nor underflows before the result does.
template <bool kBinary, class V>
struct Reduced {
  V factor, power, rest;

  JSEQ_INLINE explicit Reduced(V x) {
    // ln 2 in two parts, of which the first is short enough for its multiples to be exact.
    constexpr float kLn2First = 0x1.62e4p-1f, kLn2Rest = 1.42860682e-6f;
    x = kBinary ? Clamp(x, -127.f, 128.f) : Clamp(x, -88.f, 89.f);
    factor = x > 1.f ? Splat<V>(2) : Splat<V>(1);
    // Adding this rounds to an integer, and leaves the power's biased exponent in the low bits.
    const V rounder = (0x1.8p23f + 128) - factor;
    const V shifted = (kBinary ? x : x * kLog2OfE) + rounder, n = shifted - rounder;
    const V r = kBinary ? (x - n) * kLn2 : (x - n * kLn2First) - n * kLn2Rest;
    power = BitCast<V>(Bits(shifted) << 23);
    rest = r + r * r * Polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  }
};

template <bool kBinary = false, class V>
JSEQ_INLINE V Exp(V x) {
  const Reduced<kBinary, V> e(x);
  return e.power * (e.factor * e.rest + e.factor);
}

template <class V>
JSEQ_INLINE V Expm1(V x) {
  const Reduced<false, V> e(x);
  const V inverse = 1.5f - 0.5f * e.factor;
  return WithSignOf(x, e.factor * (e.power * e.rest + (e.power - inverse)));
}

template <bool kBinary = false, class V>
JSEQ_INLINE V Log(V x) {
  // x = 2^n m, with m within a factor of root two of 1. Then log m = 2 atanh((m - 1) / (m + 1)).
  constexpr uint32_t kOne = 0x3F800000, kRootHalf = 0x3F3504F3;
  const auto moved = Bits(x) + (kOne - kRootHalf);
  const V n = BitCast<V>(moved >> 23 | 0x4B000000) - (0x1p23f + 127);
  const V m = BitCast<V>((moved & 0x7FFFFF) + kRootHalf), s = (m - 1.f) / (m + 1.f);
  const V of_m = s * Polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const V log = kBinary ? n + of_m * kLog2OfE : n * kLn2 + of_m;
  const V undefined = x == 0.f ? Splat<V>(-kInfinity) : Splat<V>(__builtin_nanf(""));
  return x > 0.f ? (x < kInfinity ? log : x) : undefined;
}

template <class V>
JSEQ_INLINE V Log1p(V x) {
  const V sum = x + 1.f, lost = (x - (sum - 1.f)) / sum;
  return WithSignOf(x, Log(sum) + (lost == lost ? lost : V{}));
}

template <class V>
JSEQ_INLINE V Atan(V x) {
  // The angle from the nearest multiple of pi / 4, whose tangent is small enough for the series.
  const V size = Abs(x), one = Splat<V>(1);
  const auto is_steep = size > 2.41421356f, is_flat = size < 0.41421356f;
  const V t = (is_steep ? -one : is_flat ? size : size - 1.f) /
              (is_steep ? size : is_flat ? one : size + 1.f);
  const V nearest = is_steep ? Splat<V>(1.57079633f) : is_flat ? V{} : Splat<V>(0.785398163f);
  const V series = Polynomial(t * t, -1 / 3.f, 1 / 5.f, -1 / 7.f, 1 / 9.f, -1 / 11.f, 1 / 13.f,
                              -1 / 15.f, 1 / 17.f);
  return WithSignOf(x, nearest + (t + t * t * t * series));
}

// sin(x + kQuarterTurns pi / 2)
template <int kQuarterTurns, class V>
JSEQ_INLINE V Sine(V x) {
  // x = n pi / 2 + r. Each part of pi / 2 but the last is short enough for exact multiples of it.
  constexpr float kRounder = 0x1.8p23f, kLargest = 4096;
  const V shifted = x * 0.636619772f + kRounder, n = shifted - kRounder;
  const V r = (((x - n * 0x1.92p0f) - n * 0x1.fb4p-12f) - n * 0x1.444p-24f) - n * 0x1.68c234p-39f;
  const V square = r * r;
  const V sine = r * Polynomial(square, 1.f, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const V cosine =
      Polynomial(square, 1.f, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const auto quarter = Bits(shifted) + kQuarterTurns;
  const V near = BitCast<V>(Bits((quarter & 1) != 0 ? cosine : sine) ^ (quarter & 2) << 30);
  if (AcrossLanes(Abs(x), [](auto a, auto b) JSEQ_LAMBDA { return a + b; }) <= kLargest) return near;
  return LaneByLane(x, near, [](float a, float known) {
    return Abs(a) <= kLargest ? known : kQuarterTurns ? __builtin_cosf(a) : __builtin_sinf(a);
  });
}

template <class V>
JSEQ_INLINE V Erfc(V x) {
  // A least-squares fit of erfc(z) exp(z^2) / t for z up to 10.5, good to 7e-8.
  const V z = Abs(x), t = 1.f / (1.f + 0.5f * z);
  const V fit =
      Polynomial(t - 0.5f, 0.510791361f, 0.68716085f, 0.558939099f, 0.145750135f, -0.1718705f,
                 -0.103155799f, 0.0954784825f, 0.0490832999f, -0.0602044128f);
  const V tail = Exp(-z * z) * t * fit;
  return x < 0.f ? 2.f - tail : tail;
}

template <class V>
JSEQ_INLINE V Erf(V x) {
  const V series = Polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f,
                              1 / 9360.f, -1 / 75600.f);
  return Abs(x) < 0.75f ? x * 1.12837917f * series : WithSignOf(x, 1.f - Erfc(Abs(x)));
}

}  // namespace jseq::JSEQ_ISA
