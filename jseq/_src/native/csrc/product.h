// The matrix product, in tiles that stay in registers. Part of kernel.cc.
#pragma once

#include "simd.h"

namespace jseq::JSEQ_ISA {

constexpr int kStripVectors = kStrip / kLanes;
// A quarter of the registers are left for the operands. SSE, with no FMA, needs half.
constexpr int kAccumulators = kLanes == 4 && kRegisters == 16 ? 8 : kRegisters * 3 / 4;
// More than six rows would run out of general registers on x86.
constexpr int kTileRows = kAccumulators / kStripVectors < 6 ? kAccumulators / kStripVectors : 6;

// Few rows take several strips at once: eight independent sums hide the latency of an FMA.
constexpr int TileStrips(int rows) {
  int strips = 1;
  while (2 * strips * kStripVectors <= 8 && 2 * strips * kStripVectors * rows <= kAccumulators) {
    strips *= 2;
  }
  return strips;
}

// How a tile reads its right operand.
enum class Reading {
  kStrided,
  kPacked,
  // Packed, and too large for any cache. Prefetching repays its instructions only then.
  kFromMemory,
};

// Some rows of a product, over part of its depth.
template <int kRows>
struct Band {
  const float* a[kRows];
  float* c[kRows];
  Strips b;
  Index depth;
  bool accumulate;
  const float* bias;
};

template <Reading kReading, class V, int kVectors, int kRows>
JSEQ_INLINE void Tile(const Band<kRows>& band, Index column) {
  constexpr int kWidth = kWidthOf<V>, kPerStrip = kStrip / kWidth;
  constexpr int kUnroll = kWidth == kLanes ? 4 : 1;
  constexpr Index kPrefetchBytes = 4096;  // about one memory latency ahead
  const Index row_stride = kReading == Reading::kStrided ? band.b.row_stride : kStrip;
  const Index strip_stride = band.b.strip_stride;
  const float* b = band.b.data + column / kStrip * strip_stride + column % kStrip;
  const float* a[kRows];
  V sums[kRows][kVectors];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    a[i] = band.a[i];
    JSEQ_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = V{};
  }

  const auto load_b = [&](int j) JSEQ_LAMBDA {
    const float* from = b + j / kPerStrip * strip_stride + j % kPerStrip * kWidth;
    if (kReading == Reading::kFromMemory && j % kPerStrip == 0) Prefetch(from, kPrefetchBytes);
    return Load<V>(from);
  };
  // Whichever operand has fewer vectors is the one held in registers.
  const auto add_outer_product = [&](Index k) JSEQ_LAMBDA {
    V held[kRows < kVectors ? kRows : kVectors];
    if constexpr (kRows < kVectors) {
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) held[i] = Splat<V>(a[i][k]);
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const V weights = load_b(j);
        JSEQ_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i][j] += held[i] * weights;
      }
    } else {
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) held[j] = load_b(j);
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const V factor = Splat<V>(a[i][k]);
        JSEQ_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * held[j];
      }
    }
    b += row_stride;
  };
  Index left = band.depth;
  for (; kUnroll > 1 && left >= kUnroll; left -= kUnroll) {
    JSEQ_UNROLL
    for (int k = 0; k < kUnroll; ++k) add_outer_product(k);
    JSEQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      a[i] += kUnroll;
      // Keeps the compiler from sharing one index: indexed loads cost more to decode.
      asm("" : "+r"(a[i]));
    }
  }
#pragma GCC unroll 1
  for (Index k = 0; k < left; ++k) add_outer_product(k);

  const auto finish = [&](auto addend) JSEQ_LAMBDA {
    JSEQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* c = band.c[i] + column;
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) Store(c + j * kWidth, addend(sums[i][j], c, j * kWidth));
    }
  };
  if (band.accumulate) {
    finish([](V sum, float* c, int j) JSEQ_LAMBDA { return sum + Load<V>(c + j); });
  } else if (const float* bias = band.bias) {
    finish([&](V sum, float*, int j) JSEQ_LAMBDA { return sum + Load<V>(bias + column + j); });
  } else {
    finish([](V sum, float*, int) JSEQ_LAMBDA { return sum; });
  }
}

template <int kRows>
__attribute__((noinline)) void NarrowTiles(const Band<kRows>& band, Index begin, Index end) {
  ForVectors(begin, end, [&](auto v, Index j) JSEQ_LAMBDA {
    Tile<Reading::kStrided, decltype(v), 1>(band, j);
  });
}

template <Reading kReading, int kStrips, int kRows>
__attribute__((noinline)) void Tiles(const Band<kRows>& band, Index begin, Index end) {
  for (; begin + kStrips * kStrip <= end; begin += kStrips * kStrip) {
    Tile<kReading, Floats<kLanes>, kStrips * kStripVectors>(band, begin);
  }
  if (begin == end) return;
  if constexpr (kStrips > 1) {
    Tiles<Reading::kStrided, kStrips / 2>(band, begin, end);
  } else {
    NarrowTiles(band, begin, end);
  }
}

// A block of a product: rows from `row`, depth k..k_end and columns begin..end.
struct Block {
  Reading reading;
  Index row, k, k_end, begin, end;
};

template <int kRows>
JSEQ_INLINE void MultiplyBand(const Product& p, const Block& block) {
  Band<kRows> band;
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    band.a[i] = p.a[block.row + i] + block.k;
    band.c[i] = p.c[block.row + i];
  }
  band.b = {p.b.data + block.k * p.b.row_stride, p.b.row_stride, p.b.strip_stride};
  band.depth = block.k_end - block.k;
  band.accumulate = p.accumulate || block.k > 0;
  band.bias = p.bias;
  constexpr int kStrips = TileStrips(kRows);
  const auto tiles = block.reading == Reading::kPacked ? Tiles<Reading::kPacked, kStrips, kRows>
                     : block.reading == Reading::kStrided
                         ? Tiles<Reading::kStrided, kStrips, kRows>
                         : Tiles<Reading::kFromMemory, kStrips, kRows>;
  tiles(band, block.begin, block.end);
}

template <int kRows = kTileRows>
JSEQ_INLINE void MultiplyRows(Index rows, const Product& p, const Block& block) {
  if (rows == kRows) return MultiplyBand<kRows>(p, block);
  if constexpr (kRows > 1) MultiplyRows<kRows - 1>(rows, p, block);
}

JSEQ_INLINE Index Least(Index a, Index b) { return a < b ? a : b; }

inline void Multiply(const Product& p) {
  constexpr Index kStreamedDepth = 16;  // as many rows as the prefetcher follows at once
  // In floats. A packed group takes half of L1. A strided one takes part of L2, so that the rows
  // of c, which is then a large gradient, are written in long runs.
  constexpr Index kPackedGroup = 4 << 10, kStridedGroup = 32 << 10, kUncached = 512 << 10;

  // Bands of nearly equal height: 4 + 4 rows are faster than 6 + 2.
  const Index bands = (p.rows + kTileRows - 1) / kTileRows;
  const Index height = bands == 1 ? p.rows : p.rows / bands, taller = p.rows - height * bands;
  const Index slab = p.streamed ? kStreamedDepth : p.depth;
  // Every band passes over a group of strips while the group is in cache.
  const bool packed = p.b.row_stride == kStrip;
  Index group = TileStrips(height) * kStrip;
  while (2 * group * slab <= (packed ? kPackedGroup : kStridedGroup)) group *= 2;
  const Index groups = (p.columns + group - 1) >> __builtin_ctzll(group);
  // A single row is limited by bandwidth, which prefetching does not add to.
  const bool prefetch = p.depth * p.columns > kUncached && p.rows > 1;
  const Reading first_reading = !packed    ? Reading::kStrided
                                : prefetch ? Reading::kFromMemory
                                           : Reading::kPacked;

  for (Index k = 0; k < p.depth; k += slab) {
    for (Index n = 0; n < groups; ++n) {
      const Index begin = (p.backwards ? groups - 1 - n : n) * group;
      Block block = {
          first_reading, 0, k, Least(k + slab, p.depth), begin, Least(begin + group, p.columns)};
      for (Index band = 0; band < bands; ++band) {
        const Index rows = height + (band < taller);
        MultiplyRows(rows, p, block);
        block.row += rows;
        if (packed) block.reading = Reading::kPacked;  // The first band has fetched the group.
      }
    }
  }
}

inline void AddRows(Rows<const float> addends, Index rows, Index columns, float* total) {
  constexpr int kAtOnce = 4;  // independent sums
  Index j = 0;
  for (; j + kAtOnce * kLanes <= columns; j += kAtOnce * kLanes) {
    using V = Floats<kLanes>;
    V sums[kAtOnce] = {};
    for (Index i = 0; i < rows; ++i) {
      JSEQ_UNROLL
      for (int n = 0; n < kAtOnce; ++n) sums[n] += Load<V>(addends[i] + j + n * kLanes);
    }
    JSEQ_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      Store(total + j + n * kLanes, Load<V>(total + j + n * kLanes) + sums[n]);
    }
  }
  ForVectors(j, columns, [&](auto sum, Index j) JSEQ_LAMBDA {
    for (Index i = 0; i < rows; ++i) sum += Load<decltype(sum)>(addends[i] + j);
    Store(total + j, Load<decltype(sum)>(total + j) + sum);
  });
}

}  // namespace jseq::JSEQ_ISA
