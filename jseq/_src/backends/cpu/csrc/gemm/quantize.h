// Rounds the left operand of an int8 product, one row at a time. Part of kernel.cc.
#pragma once

#include "simd/int8_dot.h"
#include "simd/math.h"

namespace jseq::JSEQ_ISA {

// Lane n takes the value of lane n ^ kDistance.
template <int kDistance, class V, int... kLane>
JSEQ_INLINE V Exchanged(V v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, Words<kLanes>{(kLane ^ kDistance)...});
#endif
}

template <int kDistance, class V>
JSEQ_INLINE V Exchanged(V v) {
  return Exchanged<kDistance>(v, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance = kLanes / 2, class V, class F>
JSEQ_INLINE auto ReduceLanes(V v, F combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return ReduceLanes<kDistance / 2>(combine(v, Exchanged<kDistance>(v)), combine);
  }
}

// The least and the greatest of zero and some vectors. NaN may be ignored.
struct Extremes {
  using V = Floats<kLanes>;
  V low{}, high{};

  JSEQ_INLINE void Add(V v) {
    low = low < v ? low : v;
    high = high > v ? high : v;
  }
  JSEQ_INLINE float Low() const {
    return ReduceLanes(low, [](V a, V b) JSEQ_LAMBDA { return a < b ? a : b; });
  }
  JSEQ_INLINE float High() const {
    return ReduceLanes(high, [](V a, V b) JSEQ_LAMBDA { return a > b ? a : b; });
  }
};

// Stores the low byte of each lane, which must be within int8's range.
JSEQ_INLINE void StoreBytes(char* to, Integers<kLanes> values) {
#if defined(__AVX512F__)  // GCC would convert the lanes one by one.
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(kAll, (__m512i)values));
#elif defined(__AVX2__) && !defined(JSEQ_WIDEST)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                         _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(halves, halves));
#else
  const auto bytes = __builtin_convertvector(values, VectorType<int8_t, kLanes>::type);
  __builtin_memcpy(to, &bytes, sizeof(bytes));
#endif
}

// Scales a row into `remainder`, less its offsets if they make up most of it. Otherwise taking them
// out would gain little, and a sparse row would lose its exact zeros.
JSEQ_INLINE void ScaleRow(const Quantizing& job) {
  using V = Floats<kLanes>;
  constexpr float kMost = 5.f / 6;  // of the sum of squares
  const auto add = [](auto a, auto b) JSEQ_LAMBDA { return a + b; };
  const Index depth = job.depth, whole = depth & -kLanes;
  const float *const row = job.row, *const scales = job.scales, *const offsets = job.offsets;
  float* const values = job.remainder;
  V squares{}, dots[kOffsets] = {};
  for (Index k = 0; k < whole; k += kLanes) {
    const V v = Load<V>(row + k) * Load<V>(scales + k);
    Store(values + k, v);
    squares += v * v;
    for (int n = 0; offsets && n < kOffsets; ++n) dots[n] += v * Load<V>(offsets + n * depth + k);
  }
  // The last few values go one at a time, since no array but `remainder` is padded.
  float last_squares = 0, shares[kOffsets] = {};
  if (whole < depth) Store(values + whole, V{});
  for (Index k = whole; k < depth; ++k) {
    const float v = values[k] = row[k] * scales[k];
    last_squares += v * v;
    for (int n = 0; offsets && n < kOffsets; ++n) shares[n] += v * offsets[n * depth + k];
  }
  if (!offsets) return;

  float along = 0;
  for (int n = 0; n < kOffsets; ++n) {
    shares[n] += ReduceLanes(dots[n], add);
    along += shares[n] * shares[n];
  }
  const bool is_offset = along > kMost * (ReduceLanes(squares, add) + last_squares);
  for (int n = 0; n < kOffsets; ++n) job.shares[n] = is_offset ? shares[n] : 0;
  for (int n = 0; is_offset && n < kOffsets; ++n) {
    ForVectors(0, depth, [&](auto v, Index k) JSEQ_LAMBDA {
      using Some = decltype(v);
      Store(values + k, Load<Some>(values + k) - shares[n] * Load<Some>(offsets + n * depth + k));
    });
  }
}

// The integers of a row span its range. Without dot products they also span the range of the sums
// of neighbours, which costs about half a bit: two products then sum to at most 255 * 128, so that
// vpmaddubsw never saturates.
template <bool kDots>
bool Quantize(const Quantizing& job) {
  using V = Floats<kLanes>;
  using S = Integers<kLanes>;
  // Rounding a value and the zero point moves each by half a step.
  constexpr float kSteps = 126, kRounder = 0x1.8p23f, kLeastReach = 1e-30f;
  constexpr float kCoarse = 8;  // a value of fewer steps keeps under four bits
  const auto add = [](auto a, auto b) JSEQ_LAMBDA { return a + b; };
  const Index depth = job.depth, padded = (depth + kLanes - 1) & -kLanes;
  float* const values = job.remainder;
  if (job.row) ScaleRow(job);

  Extremes singles, pairs;
  Words<kLanes> poison{};  // has the bits of a NaN if any value is not finite
  for (Index k = 0; k < padded; k += kLanes) {
    const V v = Load<V>(values + k);
    singles.Add(v);
    if constexpr (!kDots) pairs.Add(v + Exchanged<1>(v));
    poison |= Bits(v - v);
  }
  float centre = singles.Low() / 2 + singles.High() / 2, reach = singles.High() - centre;
  if constexpr (!kDots) {
    centre = pairs.Low() / 4 + pairs.High() / 4;
    reach = Greater(Greater(singles.High() - centre, centre - singles.Low()),
                    pairs.High() - 2 * centre);
  }
  reach = Greater(reach, kLeastReach);
  const Index bytes = (depth + 3) & -4;
  char* const out = reinterpret_cast<char*>(job.out);
  RowScale scale{__builtin_nanf(""), 0, 0};
  const auto either = [](auto a, auto b) JSEQ_LAMBDA { return a | b; };
  if (ReduceLanes(poison, either) || !(reach < kInfinity)) {
    __builtin_memset(out, 0, bytes);
    __builtin_memcpy(out + bytes, &scale, sizeof(scale));
    return false;
  }

  const float inverse = kSteps / reach, shifted_zero = centre * inverse + kRounder;
  scale.step = reach * (1 / kSteps);
  scale.zero = shifted_zero - kRounder;
  S total{};
  for (Index k = 0; k < padded; k += kLanes) {
    const S integers = (S)(Bits(Load<V>(values + k) * inverse + kRounder) - Bits(shifted_zero));
    StoreBytes(out + k, integers);
    total += integers;
  }
  // The product does not read the last vector's padding.
  const int32_t unread = -static_cast<int32_t>(scale.zero) * static_cast<int32_t>(padded - bytes);
  scale.first_sum = -kLoadedZero<kDots> * (ReduceLanes(total, add) - unread);
  __builtin_memcpy(out + bytes, &scale, sizeof(scale));
  if (!job.may_refine) return false;

  S votes{};  // A comparison that holds is -1.
  for (Index k = 0; k < padded; k += kLanes) {
    const V size = Abs(Load<V>(values + k));
    const S is_fine = size >= kCoarse * scale.step;
    votes += is_fine + is_fine - (size > 0.f);
  }
  if (ReduceLanes(votes, add) <= 0) return false;
  for (Index k = 0; k < padded; k += kLanes) {
    const V v = Load<V>(values + k);
    Store(values + k, v - ((v * inverse + kRounder) - kRounder) * scale.step);
  }
  return true;
}

}  // namespace jseq::JSEQ_ISA
