// Copies that rearrange a matrix for the product, and widen it to float. Part of kernel.cc.
#pragma once

#include "product.h"

namespace jseq::JSEQ_ISA {

// Copies `count` columns of a few rows to the packed columns from `column` on.
template <class T>
JSEQ_INLINE void PackRange(const T* from, Index width, Index rows, Index count, float* packed,
                           Index strip_stride, Index column) {
  for (Index done = 0, run; done < count; done += run) {
    const Index lane = (column + done) % kStrip;
    float* to = packed + (column + done) / kStrip * strip_stride + lane;
    run = Least(kStrip - lane, count - done);
    const auto copy = [&](Index run) JSEQ_LAMBDA {
      for (Index k = 0; k < rows; ++k) {
        // The hardware follows neither so many short reads nor writes that jump between strips.
        Prefetch(from + k * width + done, 4 * kStrip * sizeof(T));
        Prefetch(to + k * kStrip, 2 * strip_stride * sizeof(float));
        ForVectors(0, run, [&](auto v, Index j) JSEQ_LAMBDA {
          Store(to + k * kStrip + j, Load<decltype(v)>(from + k * width + done + j));
        });
      }
    };
    run == kStrip ? copy(kStrip) : copy(run);  // The usual width is known when compiling.
  }
}

inline void Pack(Weight matrix, Index depth, Index width, const Columns* ranges, int count,
                 float* packed) {
  // Reading along a few rows at once suits the prefetcher, and makes the writes long enough.
  constexpr Index kRowsAtOnce = 8;
  WithType(matrix.data, matrix.dtype, [&](const auto* data) {
    for (Index k = 0; k < depth; k += kRowsAtOnce) {
      Index column = 0;
      for (const Columns* range = ranges; range < ranges + count; column += range++->count) {
        PackRange(data + k * width + range->first, width, Least(kRowsAtOnce, depth - k),
                  range->count, packed + k * kStrip, depth * kStrip, column);
      }
    }
  });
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
