// The innermost loops of the matrix product, on tiles that stay in registers. Part of kernel.cc.
//
// Two threads that share a core also share its decoder, so every instruction counts here, even one
// that would be free on a core to itself.
#pragma once

#include <type_traits>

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
  kPacked,
  // Packed, and too large for any cache. Prefetching repays its instructions only then.
  kFromMemory,
  kInPlace,  // from the source
  kPacking,  // from the source, leaving it packed for the next tiles
};

constexpr Index kPrefetchBytes = 4096;  // about one memory latency ahead

constexpr bool IsPacked(Reading reading) { return reading < Reading::kInPlace; }

// How many steps of the depth share one turn of a tile's loop.
constexpr int Unrolling(Reading reading, int rows, int vectors) {
  if (IsPacked(reading)) return vectors <= 2 ? 8 : 4;
  return rows == 1 ? 2 : 4;
}

// Some columns of a product, over part of its depth.
struct Block {
  Index k, depth, column, columns;
  bool accumulate;
  const float* bias;
  // Both `packed` and `source` point to the block's first element.
  float* packed;
  Index strip_stride;
  const void* source;
  Index source_stride;
  Index next_source;  // in bytes from `source`: what to fetch meanwhile
};

// The tile that starts `offset` columns into a block. `a` are the ends of its rows of the block.
template <Reading kReading, class T, class V, int kVectors, int kRows>
JSEQ_INLINE void Tile(const Block& block, const float* const (&a)[kRows], float* const* c,
                      Index offset) {
  constexpr int kWidth = kWidthOf<V>, kPerStrip = kStrip / kWidth;
  constexpr int kStrips = (kVectors + kPerStrip - 1) / kPerStrip;
  constexpr int kUnroll = kWidth < kLanes ? 1 : Unrolling(kReading, kRows, kVectors);
  const Index strip_stride = block.strip_stride, source_stride = block.source_stride;
  const Index next_source = block.next_source;
  float* strips[kStrips];
  JSEQ_UNROLL
  for (int n = 0; n < kStrips; ++n) {
    const Index lane = kVectors < kPerStrip ? offset & (kStrip - 1) : 0;
    strips[n] = block.packed + (size_t(offset) / kStrip + n) * strip_stride + lane;
  }
  const T* source = IsPacked(kReading) ? nullptr : static_cast<const T*>(block.source) + offset;
  V sums[kRows][kVectors];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JSEQ_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = V{};
  }

  const auto load_b = [&](int k, int j) JSEQ_LAMBDA {
    float* place = strips[j / kPerStrip] + k * kStrip + j % kPerStrip * kWidth;
    if constexpr (IsPacked(kReading)) {
      if (kReading == Reading::kFromMemory && j % kPerStrip == 0) Prefetch(place, kPrefetchBytes);
      return Load<V>(place);
    } else {
      if (kReading == Reading::kPacking && j * kWidth * sizeof(T) % 64 == 0)
        Prefetch(source + j * kWidth, next_source);
      const V weights = Load<V>(source + j * kWidth);
      if (kReading == Reading::kPacking) Store(place, weights);
      return weights;
    }
  };
  Index left = -block.depth;  // counts up to zero, and so indexes every row of `a`
  // Whichever operand has fewer vectors is the one held in registers.
  const auto add_outer_product = [&](int k) JSEQ_LAMBDA {
    V held[kRows < kVectors ? kRows : kVectors];
    if constexpr (kRows < kVectors) {
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) held[i] = Splat<V>(a[i][left + k]);
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const V weights = load_b(k, j);
        if constexpr (kRows == 1) {
          sums[0][j] += held[0] * weights;  // The load can be part of this instruction.
        } else {
          JSEQ_UNROLL
          for (int i = 0; i < kRows; ++i) sums[i][j] = MultiplyAdd(sums[i][j], held[i], weights);
        }
      }
    } else {
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) held[j] = load_b(k, j);
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const V factor = Splat<V>(a[i][left + k]);
        JSEQ_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = MultiplyAdd(sums[i][j], factor, held[j]);
      }
    }
    if constexpr (!IsPacked(kReading)) {
      source = Opaque(source + source_stride);
    }
  };
  const auto advance = [&](auto steps) JSEQ_LAMBDA {
    constexpr int kSteps = decltype(steps)::value;
    JSEQ_UNROLL
    for (int k = 0; k < kSteps; ++k) add_outer_product(k);
    if constexpr (kReading != Reading::kInPlace) {
      JSEQ_UNROLL
      for (int n = 0; n < kStrips; ++n) strips[n] = Opaque(strips[n] + kSteps * kStrip);
    }
    left = Opaque(left + kSteps);
  };
  if constexpr (kUnroll > 1) {
    while (left % kUnroll) advance(std::integral_constant<int, 1>{});
  }
  while (left) advance(std::integral_constant<int, kUnroll>{});

  const Index column = block.column + offset;
  const auto finish = [&](auto addend) JSEQ_LAMBDA {
    JSEQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* row = c[i];
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        Store(row + column + j * kWidth, addend(sums[i][j], row, column + j * kWidth));
      }
    }
  };
  if (block.accumulate) {
    finish([](V sum, float* row, Index j) JSEQ_LAMBDA { return sum + Load<V>(row + j); });
  } else if (const float* bias = block.bias) {
    finish([&](V sum, float*, Index j) JSEQ_LAMBDA { return sum + Load<V>(bias + j); });
  } else {
    finish([](V sum, float*, Index) JSEQ_LAMBDA { return sum; });
  }
}

// Multiplies `kRows` rows of a by a block, from `offset` columns into it. A block that is not yet
// packed must be a whole number of tiles wide. With no strips, the tiles are single vectors.
template <Reading kReading, class T, int kRows, int kStrips = TileStrips(kRows)>
__attribute__((noinline)) void Band(const Block& block, const float* const* a, float* const* c,
                                    Index offset) {
  const float* ends[kRows];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) ends[i] = Opaque(a[i] + (block.k + block.depth));
  if constexpr (kStrips == 0) {
    ForVectors(offset, block.columns, [&](auto v, Index j) JSEQ_LAMBDA {
      Tile<kReading, T, decltype(v), 1>(block, ends, c, j);
    });
  } else {
    for (; offset + kStrips * kStrip <= block.columns; offset += kStrips * kStrip) {
      Tile<kReading, T, Floats<kLanes>, kStrips * kStripVectors>(block, ends, c, offset);
    }
    if constexpr (IsPacked(kReading)) {
      if (offset < block.columns)
        Band<Reading::kPacked, T, kRows, kStrips / 2>(block, a, c, offset);
    }
  }
}

using BandFunction = void (*)(const Block&, const float* const*, float* const*, Index);

template <Reading kReading, class T = float, int kRows = kTileRows>
JSEQ_INLINE BandFunction BandOf(Index rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return BandOf<kReading, T, kRows - 1>(rows);
  }
  return Band<kReading, T, kRows>;
}

}  // namespace jseq::JSEQ_ISA
