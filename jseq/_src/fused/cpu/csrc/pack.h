// Copies that rearrange a matrix for the product, and widen it to float. Part of kernel.cc.
#pragma once

#include "simd.h"

namespace jseq::JSEQ_ISA {

// A selected column's place in the matrix, and how many follow it there.
JSEQ_INLINE Columns Locate(const Selection& source, Index column) {
  const Columns* range = source.ranges;
  while (column >= range->count) column -= range++->count;
  return {range->first + column, range->count - column};
}

// Packs `rows` rows from `row` on, and the selected columns in `window`, into strips that lie
// `strip_stride` apart.
__attribute__((noinline)) inline void Pack(const Selection& source, Index row, Index rows,
                                           Columns window, float* packed, Index strip_stride) {
  const Index stride = source.row_stride;
  WithType(source.matrix.From(row * stride).data, source.matrix.dtype, [&](const auto* data) {
    for (Index done = 0, run; done < window.count; done += run) {
      const Columns here = Locate(source, window.first + done);
      run = Least(Least(kStrip - done % kStrip, window.count - done), here.count);
      const auto* from = data + here.first;
      float* to = packed + done / kStrip * strip_stride + done % kStrip;
      for (Index k = 0; k < rows; ++k) {
        ForVectors(0, run, [&](auto v, Index j) JSEQ_LAMBDA {
          Store(to + k * kStrip + j, Load<decltype(v)>(from + k * stride + j));
        });
      }
    }
  });
}

inline void Widen(Weight vector, Index count, float* out) {
  // Packed strips of a single row are that row.
  Pack({vector, count, {{0, count}}, 1}, 0, 1, {0, count}, out, kStrip);
}

template <class T, class V>
JSEQ_INLINE void TransposeRows(const void* const* source, Index columns, float* out,
                               Index out_stride) {
  constexpr int kWidth = kWidthOf<V>;
  const T* rows[kWidth];
  JSEQ_UNROLL
  for (int i = 0; i < kWidth; ++i) rows[i] = static_cast<const T*>(source[i]);
  Index j = 0;
  for (; j + kWidth <= columns; j += kWidth) {
    V square[kWidth];
    JSEQ_UNROLL
    for (int i = 0; i < kWidth; ++i) square[i] = Load<V>(rows[i] + j);
    TransposeSquare(square);
    JSEQ_UNROLL
    for (int i = 0; i < kWidth; ++i) Store(out + (j + i) * out_stride, square[i]);
  }
  for (; j < columns; ++j) {
    for (int i = 0; i < kWidth; ++i) Store(out + j * out_stride + i, Load<Floats<1>>(rows[i] + j));
  }
}

inline void Transpose(const void* const* source, Dtype dtype, Index rows, Index columns, float* out,
                      Index out_stride) {
  WithType(nullptr, dtype, [&](const auto* type) {
    using T = std::remove_const_t<std::remove_pointer_t<decltype(type)>>;
    // Squares of more than eight take more shuffles for each element.
    ForVectors<(kLanes < 8 ? kLanes : 8)>(0, rows, [&](auto v, Index i) JSEQ_LAMBDA {
      TransposeRows<T, decltype(v)>(source + i, columns, out + i, out_stride);
    });
  });
}

}  // namespace jseq::JSEQ_ISA
