// The innermost loops of the matrix product, on tiles that stay in registers. Part of kernel.cc.
//
// Two threads that share a core also share its decoder, so every instruction counts here, even one
// that would be free on a core to itself.
#pragma once

#include <cstddef>
#include <type_traits>

#include "simd/int8_dot.h"

namespace jseq::JSEQ_ISA {

constexpr int kStripVectors = kStrip / kLanes;
// A quarter of the registers are left for the operands. SSE, with no FMA, needs half.
constexpr int kAccumulators = kLanes == 4 && kRegisters == 16 ? 8 : kRegisters * 3 / 4;
// More than six rows would run out of general registers on x86.
constexpr int kTileRows = kAccumulators / kStripVectors < 6 ? kAccumulators / kStripVectors : 6;

// With AVX-512, six rows consume weights faster than L3 delivers them. So the band that reads
// unpacked weights may be tall: up to twelve rows. Its part of a is copied to rows of `kTallDepth`
// floats, so that one register addresses them all.
constexpr bool kHasTallBands = kLanes == 16;
constexpr int kTallRows = kHasTallBands ? 12 : kTileRows, kTallDepth = 64;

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

// Whether to prefetch weights that are read in place. Elsewhere the hardware does better.
constexpr bool FetchesInPlace(Index rows) { return kHasTallBands && rows > 2; }

// The unroll factor of a tile's loop over the depth.
constexpr int Unrolling(Reading reading, int rows, int vectors) {
  if (IsPacked(reading)) return vectors <= 2 ? 8 : 4;
  return rows == 1 || rows > kTileRows ? 2 : 4;
}

// Some columns of a product, over part of its depth.
struct Block {
  Index k, depth, column, columns;
  bool accumulate;
  const float* bias;
  const float* column_scales;  // of an int8 product
  // Both `packed` and `source` point to the block's first element. Strides are in elements.
  char* packed;
  Index strip_stride;
  const void* source;
  Index source_stride;
  Index next_source;  // in bytes from `source`: what to prefetch
};

// to = sum + addend, for the first `count` lanes. A null addend is zeros.
JSEQ_INLINE void StoreSum(float* to, Floats<kLanes> sum, const float* addend, Index count) {
#if defined(__AVX512F__)
  const uint16_t lanes = (1 << count) - 1;
  _mm512_mask_storeu_ps(to, lanes, addend ? sum + _mm512_maskz_loadu_ps(lanes, addend) : sum);
#else
  float sums[kLanes];
  Store(sums, sum);
  ForVectors<kLanes / 2>(0, count, [&](auto v, Index j) JSEQ_LAMBDA {
    v = Load<decltype(v)>(sums + j);
    Store(to + j, addend ? v + Load<decltype(v)>(addend + j) : v);
  });
#endif
}

// The tile that starts `offset` columns into a block. `a` points past the end of each row.
template <Reading kReading, class T, int kVectors, int kRows>
JSEQ_INLINE void Tile(const Block& block, const float* const (&a)[kRows], float* const* c,
                      Index offset) {
  using V = Floats<kLanes>;
  constexpr int kStrips = (kVectors + kStripVectors - 1) / kStripVectors;
  constexpr int kUnroll = Unrolling(kReading, kRows, kVectors);
  const Index strip_stride = block.strip_stride, source_stride = block.source_stride;
  const Index next_source = block.next_source;
  constexpr int kAtOnce = kRowsAtOnce<T>;
  constexpr bool kIsInt8 = kAtOnce == 4;
  // Packing on the fly stores float32, except for dot products.
  using Stored = std::conditional_t<IsPacked(kReading) || kAtOnce == 2, T, float>;
  Stored* strips[kStrips];
  JSEQ_UNROLL
  for (int n = 0; n < kStrips; ++n) {
    const Index lane = kVectors < kStripVectors ? offset & (kStrip - 1) : 0;
    strips[n] = reinterpret_cast<Stored*>(block.packed) +
                (size_t(offset) / kStrip + n) * strip_stride + lane;
  }
  const T* source = IsPacked(kReading) ? nullptr : static_cast<const T*>(block.source) + offset;
  V sums[kRows][kVectors];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JSEQ_UNROLL
    for (int j = 0; j < kVectors; ++j)
      sums[i][j] = kIsInt8 ? SplatWord<V>(a[i] + offsetof(RowScale, first_sum) / 4) : V{};
  }

  const auto load_b = [&](int k, int j) JSEQ_LAMBDA {
    Stored* place = strips[j / kStripVectors] + k * kAtOnce * kStrip +
                    j % kStripVectors * kLanes * (kIsInt8 ? 4 : 1);
    if constexpr (IsPacked(kReading)) {
      // Half-precision weights are kept packed only where bandwidth is the limit, so prefetch.
      constexpr bool kFetches =
          kReading == Reading::kFromMemory || (kLaneBytes<T> == 2 && kRows > 1);
      if (kFetches && j % kStripVectors == 0 && k * kAtOnce * sizeof(T) % 4 == 0)
        Prefetch(place, kPrefetchBytes);
      if constexpr (kIsInt8) {
        return LoadQuads<V>(place);
      } else if constexpr (kAtOnce == 2) {
        return LoadPairs<V>(place, kStrip);
      } else {
        return Load<V>(place);
      }
    } else {
      constexpr bool kPacks = kReading == Reading::kPacking;
      const T* from = source + j * kLanes;
      for (int row = 0;
           row < kAtOnce && (kPacks || FetchesInPlace(kRows)) && j * kLanes * sizeof(T) % 64 == 0;
           ++row)
        Prefetch(from + row * source_stride, next_source);
      if constexpr (kAtOnce == 2) {
        return LoadPairs<V>(from, source_stride, kPacks ? place : nullptr);
      } else {
        const V weights = Load<V>(from);
        if (kPacks) Store(place, weights);
        return weights;
      }
    }
  };
  // Counts up to zero, and so indexes every row of `a`.
  Index left = -Index(size_t(block.depth) / kAtOnce);
  const auto load_a = [&](int i, int k) JSEQ_LAMBDA {
    return kAtOnce > 1 ? SplatWord<V>(a[i] + (left + k)) : Splat<V>(a[i][left + k]);
  };
  const auto add = [](V& sum, V factor, V weights) JSEQ_LAMBDA {
    if constexpr (kIsInt8) {
      sum = AddQuadDot<std::is_same_v<T, Quad<true>>>(sum, factor, weights);
    } else if constexpr (kAtOnce == 2) {
      sum = AddDot(sum, factor, weights);
    } else if constexpr (kRows == 1 && kVectors > 1) {
      sum += factor * weights;  // The load can be part of this instruction.
    } else {
      sum = MultiplyAdd(sum, factor, weights);
    }
  };
  // Whichever operand has fewer vectors is the one held in registers.
  const auto add_outer_product = [&](int k) JSEQ_LAMBDA {
    V held[kRows < kVectors ? kRows : kVectors];
    if constexpr (kRows < kVectors) {
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) held[i] = load_a(i, k);
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const V weights = load_b(k, j);
        JSEQ_UNROLL
        for (int i = 0; i < kRows; ++i) add(sums[i][j], held[i], weights);
      }
    } else {
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) held[j] = load_b(k, j);
      JSEQ_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const V factor = load_a(i, k);
        JSEQ_UNROLL
        for (int j = 0; j < kVectors; ++j) add(sums[i][j], factor, held[j]);
      }
    }
    if constexpr (!IsPacked(kReading)) {
      source = Opaque(source + kAtOnce * source_stride);
    }
  };
  const auto advance = [&](auto steps) JSEQ_LAMBDA {
    constexpr int kSteps = decltype(steps)::value;
    JSEQ_UNROLL
    for (int k = 0; k < kSteps; ++k) add_outer_product(k);
    if constexpr (kReading != Reading::kInPlace) {
      JSEQ_UNROLL
      for (int n = 0; n < kStrips; ++n) strips[n] = Opaque(strips[n] + kSteps * kAtOnce * kStrip);
    }
    left = Opaque(left + kSteps);
  };
  while (left % kUnroll) advance(std::integral_constant<int, 1>{});
  while (left) advance(std::integral_constant<int, kUnroll>{});

  const Index column = block.column + offset, width = block.columns - offset;
  if constexpr (kIsInt8) {
    const float* const column_scales = block.column_scales + 2 * column;
    const bool own = block.accumulate;
    const float* const bias = own ? nullptr : block.bias + column;
    JSEQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const V step = Splat<V>(a[i][offsetof(RowScale, step) / 4]);
      const V zero = Splat<V>(a[i][offsetof(RowScale, zero) / 4]);
      float* row = c[i] + column;
      const float* addend = own ? row : bias;
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Index at = j * kLanes;
        const float* scales = column_scales + at + at / kStrip * kStrip;
        const V dot = __builtin_convertvector(BitCast<Integers<kLanes>>(sums[i][j]), V);
        const V total = dot + zero * Load<V>(scales + kStrip);
        const bool is_cut = j >= kVectors - kStripVectors && at + kLanes > width;
        if (is_cut && at >= width) break;
        float padded[kLanes] = {};
        if (is_cut) StoreSum(padded, V{}, addend + at, width - at);
        V sum = Load<V>(is_cut ? padded : addend + at);
        // GCC would fuse this only in some tiles, and a row's result would then depend on B.
#if defined(__aarch64__) && !defined(JSEQ_WIDEST)
        asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(total * step), "w"(Load<V>(scales)));
#else
        sum = MultiplyAdd(sum, total * step, Load<V>(scales));
#endif
        is_cut ? StoreSum(row + at, sum, nullptr, width - at) : Store(row + at, sum);
      }
    }
    return;
  }
  // Strips are padded to their full width, but the rows of c may end within the last vector.
  const Index last = width - (kVectors - 1) * kLanes;
  const bool is_cut = IsPacked(kReading) && last < kLanes;
  const auto finish = [&](auto addend) JSEQ_LAMBDA {
    JSEQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* row = c[i] + column;
      const float* from = addend(row);
      JSEQ_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Index at = j * kLanes;
        if (j == kVectors - 1 && is_cut) {
          StoreSum(row + at, sums[i][j], from ? from + at : from, last);
        } else {
          Store(row + at, from ? sums[i][j] + Load<V>(from + at) : sums[i][j]);
        }
      }
    }
  };
  if (block.accumulate || block.bias) {
    const bool own = block.accumulate;
    const float* bias = own ? nullptr : block.bias + column;
    finish([&](const float* row) JSEQ_LAMBDA {
      const float* from = own ? row : bias;
      if (!from) __builtin_unreachable();
      return from;
    });
  } else {
    finish([](const float*) JSEQ_LAMBDA -> const float* { return nullptr; });
  }
}

// Without int8 dot products a tile needs a spare register, and its sums have no latency to hide.
template <class T>
constexpr int StripsFor(int rows) {
  return TileStrips(rows + std::is_same_v<T, Quad<false>>);
}

// Multiplies `kRows` rows of a by a block, from `offset` columns into it. A block that is being
// packed is whole tiles wide, and one that is read in place whole vectors. With no strips, the
// tiles are single vectors.
template <Reading kReading, class T, int kRows, int kStrips = StripsFor<T>(kRows)>
__attribute__((noinline)) void Band(const Block& block, const float* const* a, float* const* c,
                                    Index offset) {
  constexpr int kVectors = kStrips ? kStrips * kStripVectors : 1;
  const float* ends[kRows];
  JSEQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    ends[i] = kRows > kTileRows ? a[0] + size_t(block.depth) / kRowsAtOnce<T> + i * kTallDepth
                                : Opaque(a[i] + size_t(block.k + block.depth) / kRowsAtOnce<T>);
  }
  constexpr int kLeastVectors = kRowsAtOnce<T> == 4 ? kStripVectors : 1;  // int8 is whole strips
  for (; offset + (kVectors - kLeastVectors) * kLanes < block.columns;
       offset += kVectors * kLanes) {
    Tile<kReading, T, kVectors>(block, ends, c, offset);
  }
  if constexpr (kReading != Reading::kPacking && kVectors > kLeastVectors) {
    constexpr Reading kRest = IsPacked(kReading) ? Reading::kPacked : kReading;
    if (offset < block.columns) Band<kRest, T, kRows, kStrips / 2>(block, a, c, offset);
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
