// The matrix product: cuts it into bands of rows and blocks that fit the cache. Part of kernel.cc.
#pragma once

#include "pack.h"
#include "tile.h"

namespace jseq::JSEQ_ISA {

// Rows of a product, in bands of nearly equal height: 4 + 4 rows are faster than 6 + 2.
class Bands {
 public:
  static constexpr Index kMostRows = 192;

  JSEQ_INLINE Bands(const Product& p, Index first, Index rows) : rows_(rows) {
    for (Index n = 0; n < rows; ++n) {
      a_[n] = p.a[first + n];
      c_[n] = p.c[first + n];
    }
    const Index count = (rows + kTileRows - 1) / kTileRows;
    height_ = count == 1 ? rows : rows / count;
    tall_rows_ = (rows - height_ * count) * (height_ + 1);
    tall_ = BandOf<Reading::kPacked>(height_ + 1);
    short_ = BandOf<Reading::kPacked>(height_);
  }

  bool single() const { return rows_ == height_; }
  Index first_height() const { return height_ + (tall_rows_ > 0); }
  Index widest_tile() const { return TileStrips(height_) * kStrip; }

  // The first band brings a block into the cache for the others.
  JSEQ_INLINE void MultiplyFirst(const Block& block, BandFunction function) const {
    function(block, a_, c_, 0);
  }
  JSEQ_INLINE void MultiplyOthers(const Block& block) const {
    Index row = first_height();
    for (; row < tall_rows_; row += height_ + 1) tall_(block, a_ + row, c_ + row, 0);
    for (; row < rows_; row += height_) short_(block, a_ + row, c_ + row, 0);
  }

 private:
  Index rows_, height_, tall_rows_;
  BandFunction tall_, short_;
  const float* a_[kMostRows];
  float* c_[kMostRows];
};

inline void MultiplyPacked(const Product& p, const Bands& bands) {
  // In floats. Several bands share a block in L2. A single one takes small blocks, so that going
  // backwards finds some in L1.
  constexpr Index kSmallBlock = 4 << 10, kLargeBlock = 32 << 10, kUncached = 512 << 10;
  Index columns = bands.widest_tile();
  while (2 * columns * p.depth <= (bands.single() ? kSmallBlock : kLargeBlock)) columns *= 2;
  const Index blocks = (p.columns + columns - 1) >> __builtin_ctzll(columns);
  // A single row is limited by bandwidth, which prefetching does not add to.
  const BandFunction first = p.depth * p.columns > kUncached && p.rows > 1
                                 ? BandOf<Reading::kFromMemory>(bands.first_height())
                                 : BandOf<Reading::kPacked>(bands.first_height());
  Block block{};
  block.depth = p.depth;
  block.accumulate = p.accumulate;
  block.bias = p.bias;
  block.strip_stride = p.depth * kStrip;
  for (Index n = 0; n < blocks; ++n) {
    block.column = (p.backwards ? blocks - 1 - n : n) * columns;
    block.columns = Least(columns, p.columns - block.column);
    block.packed = p.b + block.column * p.depth;
    bands.MultiplyFirst(block, first);
    bands.MultiplyOthers(block);
  }
}

// How a product goes over a source.
struct Sweep {
  bool in_place;         // nothing else needs a block, so it is not packed
  Index columns, depth;  // of a block, at most
  Index rows_at_once;    // that the first band reads along
};

// From memory, the hardware's prefetcher wants few rows at once and long runs along them. But
// deeper passes spend less on reading and writing c.
JSEQ_INLINE Sweep PlanSweep(const Product& p, const Bands& bands) {
  const bool in_place = bands.single() && !p.keep && p.source->matrix.dtype == Dtype::kFloat32;
  constexpr Sweep kInCache = {false, 128, 256, 256}, kPacking = {false, 512, 64, 16};
  static_assert(kInCache.columns * (kInCache.depth + 1) <= kScratchSize);
  static_assert(kPacking.columns * (kPacking.depth + 1) <= kScratchSize);
  if (p.source_in_cache) return kInCache;
  if (!in_place) return kPacking;
  const bool long_runs = p.source->count == 1;
  return {true, 2048, 64, long_runs && p.rows <= 4 ? 8 : p.rows == 1 ? 32 : 16};
}

// Takes the first band along a few rows of a block that is still in the source.
template <class T>
JSEQ_INLINE void SweepRows(const Selection& source, const Bands& bands, bool in_place,
                           Block block) {
  constexpr Index kAhead = 64;  // columns that are being fetched
  const Index height = bands.first_height(), tile = TileStrips(height) * kStrip;
  const Index ahead = tile > kAhead ? tile : kAhead;
  const BandFunction function =
      in_place ? BandOf<Reading::kInPlace>(height) : BandOf<Reading::kPacking, T>(height);
  const Index begin = block.column, end = begin + block.columns;
  float* const packed = block.packed;
  for (; block.column < end; block.column += block.columns) {
    if (!in_place) block.packed = packed + (block.column - begin) / kStrip * block.strip_stride;
    const Columns here = Locate(source, block.column);
    block.columns = Least(here.count, end - block.column) & -tile;
    if (block.columns == 0) {  // This tile is cut short, or lies in two ranges.
      block.columns = Least(tile, end - block.column);
      Pack(source, block.k, block.depth, {block.column, block.columns}, block.packed,
           block.strip_stride);
      bands.MultiplyFirst(block, BandOf<Reading::kPacked>(height));
      continue;
    }
    // The last few columns of a range go apart, to fetch the start of whatever comes next.
    if (!in_place && block.columns > ahead) block.columns -= ahead;
    const Index next = block.columns > ahead ? here.first + ahead
                       : block.column + block.columns < end
                           ? Locate(source, block.column + block.columns).first
                           : Locate(source, begin).first + block.depth * source.row_stride;
    block.source = source.matrix.From(block.k * source.row_stride + here.first).data;
    block.next_source = (next - here.first) * Index{sizeof(T)};
    bands.MultiplyFirst(block, function);
  }
}

// The first band packs each block as it multiplies by it, so the wait for memory overlaps that
// arithmetic.
inline void MultiplyUnpacked(const Product& p, const Bands& bands) {
  const Sweep sweep = PlanSweep(p, bands);
  Block block{};
  block.bias = p.bias;
  // The extra line staggers the strips of the scratch space over the cache's sets.
  block.strip_stride = (p.keep ? p.depth : Least(p.depth, sweep.depth) | 1) * kStrip;
  block.source_stride = p.source->row_stride;
  for (block.column = 0; block.column < p.columns; block.column += sweep.columns) {
    block.columns = Least(sweep.columns, p.columns - block.column);
    for (block.k = 0; block.k < p.depth; block.k += sweep.depth) {
      block.depth = Least(sweep.depth, p.depth - block.k);
      block.accumulate = p.accumulate || block.k > 0;
      block.packed = p.keep ? p.b + block.column * p.depth + block.k * kStrip : p.b;
      for (Index done = 0; done < block.depth; done += sweep.rows_at_once) {
        Block rows = block;
        rows.k += done;
        rows.depth = Least(sweep.rows_at_once, block.depth - done);
        rows.accumulate |= done > 0;
        rows.packed += done * kStrip;
        WithType(nullptr, p.source->matrix.dtype, [&](const auto* type) JSEQ_LAMBDA {
          SweepRows<std::decay_t<decltype(*type)>>(*p.source, bands, sweep.in_place, rows);
        });
      }
      bands.MultiplyOthers(block);
    }
  }
}

inline void Multiply(const Product& p) {
  for (Index row = 0, rows; row < p.rows; row += rows) {
    const Index left = p.rows - row;
    rows = left <= Bands::kMostRows ? left : Least(Bands::kMostRows, (left + 1) / 2);
    const Bands bands(p, row, rows);
    const bool packed = !p.source || (p.keep && row > 0);
    packed ? MultiplyPacked(p, bands) : MultiplyUnpacked(p, bands);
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
