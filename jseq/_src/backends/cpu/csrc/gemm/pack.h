// Copies that rearrange a matrix for the product, and change its dtype. Part of kernel.cc.
#pragma once

#include "simd/math.h"

namespace jseq::JSEQ_ISA {

// A selected column's place in the matrix, and how many follow it there.
JSEQ_INLINE Columns Locate(const Selection& source, Index column) {
  const Columns* range = source.ranges;
  while (column >= range->count) column -= range++->count;
  return {range->first + column, range->count - column};
}

// Packs `rows` rows from `row` on, and the selected columns in `window`, into strips that lie
// `strip_stride` apart. `dtype` is float32 or the matrix's own.
__attribute__((noinline)) inline void Pack(const Selection& source, Index row, Index rows,
                                           Columns window, Dtype dtype, void* packed,
                                           Index strip_stride) {
  const Index stride = source.row_stride;
  const auto copy = [&](const auto* matrix, auto* strips) JSEQ_LAMBDA {
    for (Index done = 0, run; done < window.count; done += run) {
      const Columns here = Locate(source, window.first + done);
      run = Least(Least(kStrip - done % kStrip, window.count - done), here.count);
      const auto* from = matrix + row * stride + here.first;
      auto* to = strips + done / kStrip * strip_stride + done % kStrip;
      ForVectors(0, run, [&](auto v, Index j) JSEQ_LAMBDA {
        for (Index k = 0; k < rows; ++k) {
          if constexpr (sizeof(*to) == 2) {
            __builtin_memcpy(to + k * kStrip + j, from + k * stride + j, sizeof(v) / 2);
          } else {
            Store(to + k * kStrip + j, Load<decltype(v)>(from + k * stride + j));
          }
        }
      });
    }
  };
  if (dtype != Dtype::kFloat32)
    return copy(static_cast<const uint16_t*>(source.matrix.data), static_cast<uint16_t*>(packed));
  WithType(source.matrix.data, source.matrix.dtype,
           [&](const auto* matrix) { copy(matrix, static_cast<float*>(packed)); });
}

inline void Widen(Weight vector, Index count, float* out) {
  WithType(vector.data, vector.dtype, [&](const auto* from) JSEQ_LAMBDA {
    ForVectors(0, count,
               [&](auto v, Index j) JSEQ_LAMBDA { Store(out + j, Load<decltype(v)>(from + j)); });
  });
}

template <class V>
JSEQ_INLINE void StoreHalfWords(uint16_t* to, Words<kWidthOf<V>> words) {
  if constexpr (kWidthOf<V> == 1) {
    *to = words;
  } else {
    const auto halves =
        __builtin_convertvector(words, typename VectorType<uint16_t, kWidthOf<V>>::type);
    __builtin_memcpy(to, &halves, sizeof(halves));
  }
}

template <class V>
JSEQ_INLINE auto Float16Bits(V x) {
  const V size = Abs(RoundToFloat16(x));
  // Adding 0.5 shifts a float16 subnormal's significand into the low bits.
  const auto finite =
      size < 0x1p-14f ? Bits(size + 0.5f) & 0x3FF : (Bits(size) >> 13) - (112 << 10);
  const auto bits = size < kInfinity ? finite : Bits(size) >> 13 & 0x7FFF;
  return bits | (Bits(x) >> 16 & 0x8000);
}

template <class V>
JSEQ_INLINE void StoreFloat16(uint16_t* to, V x) {
#if defined(__F16C__)
  if constexpr (kWidthOf<V> == 4) return _mm_storel_epi64((__m128i*)to, _mm_cvtps_ph(x, 0));
  if constexpr (kWidthOf<V> == 8) return _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, 0));
#endif
#if defined(__AVX512F__)
  if constexpr (kWidthOf<V> == 16)
    return _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtps_ph(kAll, x, 0));
#endif
  StoreHalfWords<V>(to, Float16Bits(x));
}

inline void Narrow(const float* vector, Index count, Dtype dtype, void* out) {
  uint16_t* const to = static_cast<uint16_t*>(out);
  if (dtype == Dtype::kFloat16) {
    return ForVectors(0, count, [&](auto v, Index j) JSEQ_LAMBDA {
      StoreFloat16(to + j, Load<decltype(v)>(vector + j));
    });
  }
  ForVectors(0, count, [&](auto v, Index j) JSEQ_LAMBDA {
    using V = decltype(v);
    StoreHalfWords<V>(to + j, Bits(RoundToBfloat16(Load<V>(vector + j))) >> 16);
  });
}

// With `kPairs`, each two rows become one of pairs of bfloat16.
template <bool kPairs, class T, class V>
JSEQ_INLINE void TransposeRows(const void* const* source, Index columns, float* out,
                               Index out_stride) {
  constexpr int kWidth = kWidthOf<V>, kRows = kWidth << kPairs;
  const T* rows[kRows];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = static_cast<const T*>(source[i]);
  const auto load = [&](auto v, int i, Index j) JSEQ_LAMBDA {
    using W = decltype(v);
    if constexpr (kPairs) {
      const auto rounded = [&](int row) JSEQ_LAMBDA {
        const W wide = Load<W>(rows[row] + j);
        return Bits(std::is_same_v<T, Bfloat16> ? wide : RoundToBfloat16(wide));
      };
      return BitCast<W>(rounded(2 * i) >> 16 | rounded(2 * i + 1));
    } else {
      return Load<W>(rows[i] + j);
    }
  };
  Index j = 0;
  for (; j + kWidth <= columns; j += kWidth) {
    V square[kWidth];
    JSEQ_UNROLL
    for (int i = 0; i < kWidth; ++i) square[i] = load(V{}, i, j);
    TransposeSquare(square);
    JSEQ_UNROLL
    for (int i = 0; i < kWidth; ++i) Store(out + (j + i) * out_stride, square[i]);
  }
  for (; j < columns; ++j) {
    for (int i = 0; i < kWidth; ++i) Store(out + j * out_stride + i, load(Floats<1>{}, i, j));
  }
}

template <bool kPairs>
void Transpose(const void* const* source, Dtype dtype, Index rows, Index columns, float* out,
               Index out_stride) {
  WithType(nullptr, dtype, [&](const auto* type) {
    using T = std::decay_t<decltype(*type)>;
    // Squares of more than eight take more shuffles for each element.
    ForVectors<(kLanes < 8 ? kLanes : 8)>(0, rows >> kPairs, [&](auto v, Index i) JSEQ_LAMBDA {
      TransposeRows<kPairs, T, decltype(v)>(source + (i << kPairs), columns, out + i, out_stride);
    });
  });
}

}  // namespace jseq::JSEQ_ISA
