// The microkernels for matrices within a row: broadcasts, outer products, matrix-vector products
// and reductions, each a nest of four loops. Part of kernel.cc.
#pragma once

#include "vm/operand.h"

namespace jseq::JSEQ_ISA {

// Calls `line(a, b, addend, out)` at the start of each run of the third loop, in each row.
// `addend` is null unless the instruction has one.
template <class F>
JSEQ_INLINE void ForLines(const RowInstruction& i, Tables tables, Index rows, F line) {
  const Operand out(i.out, tables), a(i.in[0], tables), b(i.in[1], tables), c(i.in[2], tables);
  const Loop first = i.loops[0], second = i.loops[1];
  const Index length = i.loops[2].size;
  const bool adds = i.operation == Operation::k_contract_add;
  for (Index row = 0; row < rows; ++row) {
    float* to = out[row].first;
    const float* addend = adds ? c[row].first : nullptr;
    for (Index m = 0; m < first.size; ++m) {
      const float *left = a[row].first + m * first.a, *right = b[row].first + m * first.b;
      for (Index n = 0; n < second.size; ++n, to += length, addend += adds ? length : 0) {
        line(left + n * second.a, right + n * second.b, addend, to);
      }
    }
  }
}

// Consecutive elements, or one element in every lane.
template <class V, bool kMoves>
JSEQ_INLINE V Along(const float* first, Index j) {
  return kMoves ? Load<V>(first + j) : Splat<V>(*first);
}

__attribute__((noinline)) inline void Spread(const RowInstruction& i, Tables tables, Index rows) {
  const Loop line = i.loops[2];
  ForLines(i, tables, rows, [&](const float* a, auto, auto, float* out) JSEQ_LAMBDA {
    if (line.a > 1) {
      for (Index j = 0; j < line.size; ++j) out[j] = a[j * line.a];
      return;
    }
    ForVectors(0, line.size, [&](auto v, Index j) JSEQ_LAMBDA {
      using V = decltype(v);
      Store(out + j, line.a ? Load<V>(a + j) : SplatBits<V>(*a));
    });
  });
}

// kVectors vectors of results, whose operands each run along the results or stay where they are.
template <class V, int kVectors, bool kAMoves, bool kBMoves>
JSEQ_INLINE void AxpyTile(const float* a, const float* b, const float* addend, float* out, Index j,
                          const Loop& terms) {
  constexpr int kWidth = kWidthOf<V>;
  V sums[kVectors];
  JSEQ_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    sums[v] = addend ? Load<V>(addend + j + v * kWidth) : Splat<V>(-0.f);
  }
  Index k = 0;
  do {
    JSEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] += Along<V, kAMoves>(a + k * terms.a, j + v * kWidth) *
                 Along<V, kBMoves>(b + k * terms.b, j + v * kWidth);
    }
  } while (++k < terms.size);
  JSEQ_UNROLL
  for (int v = 0; v < kVectors; ++v) Store(out + j + v * kWidth, sums[v]);
}

// Lines that are one tile each need no loop, which would cost as much as their arithmetic.
template <int kVectors, bool kAMoves, bool kBMoves>
__attribute__((noinline)) void ShortAxpy(const RowInstruction& i, Tables tables, Index rows) {
  const Loop terms = i.loops[3];
  if (terms.size == 1) {
    ForLines(i, tables, rows, [](auto a, auto b, auto addend, float* out) JSEQ_LAMBDA {
      AxpyTile<Floats<kLanes>, kVectors, kAMoves, kBMoves>(a, b, addend, out, 0, {1, 0, 0});
    });
    return;
  }
  ForLines(i, tables, rows, [&](auto a, auto b, auto addend, float* out) JSEQ_LAMBDA {
    AxpyTile<Floats<kLanes>, kVectors, kAMoves, kBMoves>(a, b, addend, out, 0, terms);
  });
}

template <bool kAMoves, bool kBMoves>
__attribute__((noinline)) void Axpy(const RowInstruction& i, Tables tables, Index rows) {
  const Index length = i.loops[2].size;
  if (length == kLanes) return ShortAxpy<1, kAMoves, kBMoves>(i, tables, rows);
  if (length == 2 * kLanes) return ShortAxpy<2, kAMoves, kBMoves>(i, tables, rows);
  if (length == 4 * kLanes) return ShortAxpy<4, kAMoves, kBMoves>(i, tables, rows);
  const Loop terms = i.loops[3];
  ForLines(i, tables, rows, [&](auto a, auto b, auto addend, float* out) JSEQ_LAMBDA {
    Index j = 0;
    for (; j + 8 * kLanes <= length; j += 8 * kLanes) {
      AxpyTile<Floats<kLanes>, 8, kAMoves, kBMoves>(a, b, addend, out, j, terms);
    }
    for (; j + 2 * kLanes <= length; j += 2 * kLanes) {
      AxpyTile<Floats<kLanes>, 2, kAMoves, kBMoves>(a, b, addend, out, j, terms);
    }
    ForVectors(j, length, [&](auto v, Index j) JSEQ_LAMBDA {
      AxpyTile<decltype(v), 1, kAMoves, kBMoves>(a, b, addend, out, j, terms);
    });
  });
}

// Lane n of the result is the sum of the lanes of `sums[n]`: a transpose that adds as it goes.
template <class V, int kBlock = kWidthOf<V> / 2>
JSEQ_INLINE V SumEach(V* sums) {
  if constexpr (kBlock == 0) {
    return sums[0];
  } else {
    JSEQ_UNROLL
    for (int n = 0; n < kBlock; ++n) {
      SwapBlocks<kBlock>(sums[n], sums[n + kBlock], std::make_integer_sequence<int, kWidthOf<V>>{});
      sums[n] += sums[n + kBlock];
    }
    return SumEach<V, kBlock / 2>(sums);
  }
}

// Each result is a dot product of consecutive elements, or with `!kBMoves` their scaled sum.
template <bool kBMoves, int kWidth = kLanes>
JSEQ_INLINE void DotLine(const float* a, const float* b, const float* addend, float* out, Index j,
                         const Loop& line, Index terms) {
  using V = Floats<kWidth>;
  for (; terms >= kWidth && j + kWidth <= line.size; j += kWidth) {
    const float *left = a + j * line.a, *right = b + j * line.b;
    V sums[kWidth] = {};
    Index k = 0;
    for (; k + kWidth <= terms; k += kWidth) {
      JSEQ_UNROLL
      for (int n = 0; n < kWidth; ++n) {
        sums[n] += Load<V>(left + n * line.a + k) * Along<V, kBMoves>(right + n * line.b, k);
      }
    }
    Store(out + j, addend ? Load<V>(addend + j) + SumEach(sums) : SumEach(sums));
    for (; k < terms; ++k) {
      for (int n = 0; n < kWidth; ++n) {
        out[j + n] += left[n * line.a + k] * right[n * line.b + (kBMoves ? k : 0)];
      }
    }
  }
  if constexpr (kWidth > 1) DotLine<kBMoves, kWidth / 2>(a, b, addend, out, j, line, terms);
}

template <bool kBMoves>
__attribute__((noinline)) void Dots(const RowInstruction& i, Tables tables, Index rows) {
  const Loop line = i.loops[2];
  const Index terms = i.loops[3].size;
  ForLines(i, tables, rows, [&](auto a, auto b, auto addend, float* out) JSEQ_LAMBDA {
    DotLine<kBMoves>(a, b, addend, out, 0, line, terms);
  });
}

inline void Contract(const RowInstruction& i, Tables tables, Index rows) {
  const Loop line = i.loops[2], terms = i.loops[3];
  if (line.a == 1 && line.b == 1) return Axpy<true, true>(i, tables, rows);
  if (line.a == 1 && line.b == 0) return Axpy<true, false>(i, tables, rows);
  if (line.a == 0 && line.b == 1) return Axpy<false, true>(i, tables, rows);
  if (terms.a == 1 && terms.b == 1) return Dots<true>(i, tables, rows);
  if (terms.a == 1 && terms.b == 0) return Dots<false>(i, tables, rows);
  ForLines(i, tables, rows, [&](auto a, auto b, auto addend, float* out) JSEQ_LAMBDA {
    for (Index j = 0; j < line.size; ++j) {
      AxpyTile<float, 1, false, false>(a + j * line.a, b + j * line.b, addend, out, j, terms);
    }
  });
}

template <class V, int... kLane>
JSEQ_INLINE V Strided(const float* first, Index stride, std::integer_sequence<int, kLane...>) {
  return V{first[kLane * stride]...};
}

template <class V>
JSEQ_INLINE V Strided(const float* first, Index stride) {
  if (stride == 1) return Load<V>(first);
  return Strided<V>(first, stride, std::make_integer_sequence<int, kWidthOf<V>>{});
}

template <class V, class Holds>
JSEQ_INLINE Words<kWidthOf<V>> MaskOf(Holds holds) {
  return holds ? ~Words<kWidthOf<V>>{} : Words<kWidthOf<V>>{};
}

// The greatest term or, as an integer, its first place. A NaN is greater than any number.
__attribute__((noinline)) inline void FoldMax(const RowInstruction& i, Tables tables, Index rows) {
  const Loop line = i.loops[2], terms = i.loops[3];
  const bool wants_place = i.operation == Operation::k_fold_argmax;
  ForLines(i, tables, rows, [&](const float* a, auto, auto, float* out) JSEQ_LAMBDA {
    ForVectors(0, line.size, [&](auto v, Index j) JSEQ_LAMBDA {
      using V = decltype(v);
      V best = Strided<V>(a + j * line.a, line.a);
      Words<kWidthOf<V>> place{};
      for (uint32_t k = 1; k < terms.size; ++k) {
        const V term = Strided<V>(a + j * line.a + k * terms.a, line.a);
        // A mask, since a branch would be mispredicted.
        const auto better = MaskOf<V>((term > best) | ((term != term) & (best == best)));
        place ^= (place ^ k) & better;
        best = BitCast<V>(Bits(best) ^ ((Bits(best) ^ Bits(term)) & better));
      }
      Store(out + j, wants_place ? BitCast<V>(place) : best);
    });
  });
}

}  // namespace jseq::JSEQ_ISA
