// The GEMM driver: cuts a product into bands and blocks that fit the cache. Part of kernel.cc.
//
// A band is the few rows of a that one call of the microkernel takes. A strip is `kStrip` columns
// of b, packed contiguously. The source is b as the caller stores it, before any packing.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/pack.h"

namespace jseq::JSEQ_ISA {

// Calls `use` with a pointer to the type as which a product reads elements of this dtype.
template <class F>
JSEQ_INLINE void WithOperand(const Product& p, Dtype dtype, F use) {
  if constexpr (kHasDots) {
    if (p.dots) return use(static_cast<const Paired*>(nullptr));
  }
  WithType(nullptr, dtype, use);
}

JSEQ_INLINE BandFunction PackedBand(const Product& p, Index rows, bool from_memory = false) {
  BandFunction function = nullptr;
  const auto choose = [&](const auto* type) JSEQ_LAMBDA {
    using T = std::decay_t<decltype(*type)>;
    constexpr Reading kFar = kLaneBytes<T> == 4 ? Reading::kFromMemory : Reading::kPacked;
    function = from_memory ? BandOf<kFar, T>(rows) : BandOf<Reading::kPacked, T>(rows);
  };
  if (p.packed_as != Dtype::kInt8) {
    WithOperand(p, p.packed_as, choose);
  } else if (p.int8_dots) {
    choose(static_cast<const Quad<kHasInt8Dots>*>(nullptr));
  } else {
    choose(static_cast<const Quad<false>*>(nullptr));
  }
  return function;
}

// Rows of a product, in bands of nearly equal height: 4 + 4 rows are faster than 6 + 2. The first
// may be a tall band: see microkernel.h.
class Bands {
 public:
  static constexpr Index kMostRows = 192;

  JSEQ_INLINE Bands(const Product& p, Index first, Index rows, bool may_be_tall) : rows_(rows) {
    for (Index n = 0; n < rows; ++n) {
      a_[n] = p.a[first + n];
      c_[n] = p.c[first + n];
    }
    const bool leads = may_be_tall && rows > kTileRows;
    const Index lead = !leads ? 0 : rows <= kTallRows ? rows : Least(kTallRows, rows - 4);
    const Index rest = rows - lead, count = (rest + kTileRows - 1) / kTileRows;
    height_ = count <= 1 ? rest : rest / count;
    higher_end_ = lead + (rest - height_ * count) * (height_ + 1);
    first_height_ = leads ? lead : height_ + (higher_end_ > 0);
    higher_ = PackedBand(p, height_ + 1);
    lower_ = PackedBand(p, height_);
  }

  bool single() const { return rows_ == first_height_; }
  bool is_tall() const { return kHasTallBands && first_height_ > kTileRows; }
  Index first_height() const { return first_height_; }
  Index widest_tile() const { return TileStrips(height_) * kStrip; }
  const float* const* a() const { return a_; }

  // The first band brings a block into the cache for the others.
  JSEQ_INLINE void MultiplyFirst(const Block& block, BandFunction function,
                                 const float* const* a) const {
    function(block, a, c_, 0);
  }
  JSEQ_INLINE void MultiplyFirstPacked(const Product& p, const Block& block) const {
    const Index upper = is_tall() ? first_height_ / 2 : 0;
    if (upper) PackedBand(p, upper)(block, a_, c_, 0);
    PackedBand(p, first_height_ - upper)(block, a_ + upper, c_ + upper, 0);
  }
  JSEQ_INLINE void MultiplyOthers(const Block& block) const {
    Index row = first_height_;
    for (; row < higher_end_; row += height_ + 1) higher_(block, a_ + row, c_ + row, 0);
    for (; row < rows_; row += height_) lower_(block, a_ + row, c_ + row, 0);
  }

 private:
  Index rows_, first_height_, height_, higher_end_;
  BandFunction higher_, lower_;
  const float* a_[kMostRows];
  float* c_[kMostRows];
};

inline void MultiplyPacked(const Product& p, const Bands& bands) {
  // In bytes. Several bands share a block in L2. A single one takes small blocks, so that going
  // backwards finds some in L1.
  constexpr Index kSmallBlock = 16 << 10, kLargeBlock = 128 << 10, kUncached = 2 << 20;
  const Index column_bytes = p.depth * BytesOf(p.packed_as);
  Index columns = bands.widest_tile();
  while (2 * columns * column_bytes <= (bands.single() ? kSmallBlock : kLargeBlock)) columns *= 2;
  const Index blocks = (p.columns + columns - 1) >> __builtin_ctzll(columns);
  // A single row is limited by bandwidth, which prefetching does not add to.
  const BandFunction first =
      PackedBand(p, bands.first_height(), column_bytes * p.columns > kUncached && p.rows > 1);
  Block block{};
  block.depth = p.depth;
  block.accumulate = p.accumulate;
  block.bias = p.bias;
  block.column_scales = p.column_scales;
  block.strip_stride = p.depth * kStrip;
  for (Index n = 0; n < blocks; ++n) {
    block.column = (p.backwards ? blocks - 1 - n : n) * columns;
    block.columns = Least(columns, p.columns - block.column);
    block.packed = static_cast<char*>(p.b) + block.column * column_bytes;
    bands.MultiplyFirst(block, first, bands.a());
    bands.MultiplyOthers(block);
  }
}

// The blocking of a product whose right operand is not packed yet.
struct Sweep {
  bool in_place;         // nothing else needs a block, so it is not packed
  Index columns, depth;  // of a block, at most
  Index rows_at_once;    // of the source, that the first band streams through together
};

// From memory, the hardware's prefetcher wants few rows at once and long runs along them. But
// deeper passes spend less on reading and writing c.
JSEQ_INLINE Sweep PlanSweep(const Product& p, const Bands& bands) {
  constexpr Index kDepth = kTallDepth;  // doubled for dot products, which take rows in pairs
  static_assert(128 * (4 * kDepth + 1) <= kScratchSize && 512 * (kDepth + 1) <= kScratchSize);
  const Index depth = p.dots ? 2 * kDepth : kDepth;
  const bool in_place = bands.single() && !p.keep;
  if (p.source_in_cache) return {false, 128, 4 * depth, 4 * depth};
  if (bands.is_tall()) return {in_place, in_place ? 2048 : 256, depth, depth};
  if (!in_place) return {false, 512, depth, 16};
  // Every vector of 512 bits that is not aligned lies in two cache lines.
  if (FetchesInPlace(p.rows) || (kHasTallBands && p.source->row_stride % kStrip))
    return {true, 2048, depth, 32};
  const bool long_runs = p.source->count == 1;
  return {true, 2048, depth,
          long_runs && p.rows <= 4        ? 8
          : p.rows == 1 && !kHasTallBands ? 32
                                          : 16};
}

// Multiplies the first band by a few rows of an unpacked block, and packs them unless `in_place`.
template <class T>
JSEQ_INLINE void SweepRows(const Product& p, const Bands& bands, bool in_place, Block block) {
  constexpr Index kAhead = 256 / sizeof(T);  // columns that are being fetched
  const Selection& source = *p.source;
  const Index height = bands.first_height(), tile = TileStrips(height) * kStrip;
  const Index ahead = tile > kAhead || bands.is_tall() ? tile : kAhead;
  const bool fetches = !in_place || FetchesInPlace(height);
  constexpr int kRows = SuitsTallBand(sizeof(T), kRowsAtOnce<T> == 2) ? kTallRows : kTileRows;
  const BandFunction function = in_place ? BandOf<Reading::kInPlace, T, kRows>(height)
                                         : BandOf<Reading::kPacking, T, kRows>(height);
  alignas(64) float copied[kTallRows * kTallDepth];
  const float* const tall_a = copied;
  for (Index i = 0; bands.is_tall() && i < height; ++i) {
    const float* from = bands.a()[i] + block.k / kRowsAtOnce<T>;
    ForVectors(0, block.depth / kRowsAtOnce<T>, [&](auto v, Index k) JSEQ_LAMBDA {
      __builtin_memcpy(copied + i * kTallDepth + k, from + k, sizeof(v));
    });
  }
  const Index begin = block.column, end = begin + block.columns;
  char* const packed = block.packed;
  const Index strip_bytes = block.strip_stride * BytesOf(p.packed_as);
  for (; block.column < end; block.column += block.columns) {
    if (!in_place) block.packed = packed + (block.column - begin) / kStrip * strip_bytes;
    const Columns here = Locate(source, block.column);
    block.columns = Least(here.count, end - block.column) & (in_place ? -kLanes : -tile);
    if (block.columns == 0) {  // This tile is cut short, or lies in two ranges.
      block.columns = Least(in_place ? here.count : tile, end - block.column);
      Pack(source, block.k, block.depth, {block.column, block.columns}, p.packed_as, block.packed,
           block.strip_stride);
      bands.MultiplyFirstPacked(p, block);
      continue;
    }
    // A range's last columns get a call of their own, which prefetches the start of the next range.
    const bool goes_on = fetches && block.columns >= 2 * ahead;
    if (goes_on) block.columns = (block.columns - ahead) & -tile;
    const Index next = goes_on ? here.first + ahead
                       : block.column + block.columns < end
                           ? Locate(source, block.column + block.columns).first
                           : Locate(source, begin).first + block.depth * source.row_stride;
    block.source = source.matrix.From(block.k * source.row_stride + here.first).data;
    block.next_source = (next - here.first) * Index{sizeof(T)};
    bands.MultiplyFirst(block, function, bands.is_tall() ? &tall_a : bands.a());
  }
}

// The first band packs each block as it multiplies by it, so the wait for memory overlaps that
// arithmetic.
inline void MultiplyUnpacked(const Product& p, const Bands& bands) {
  const Sweep sweep = PlanSweep(p, bands);
  Block block{};
  block.bias = p.bias;
  // The extra line staggers the strips of the scratch space over the cache's sets.
  const Index bytes = BytesOf(p.packed_as);
  block.strip_stride = (p.keep ? p.depth : Least(p.depth, sweep.depth) | 4 / bytes) * kStrip;
  block.source_stride = p.source->row_stride;
  const Index last = (p.depth - 1) / sweep.depth * sweep.depth;
  for (block.column = 0; block.column < p.columns; block.column += sweep.columns) {
    block.columns = Least(sweep.columns, p.columns - block.column);
    for (Index n = 0; n <= last; n += sweep.depth) {
      block.k = p.backwards ? last - n : n;
      block.depth = Least(sweep.depth, p.depth - block.k);
      block.accumulate = p.accumulate || n > 0;
      block.packed = static_cast<char*>(p.b) +
                     (p.keep ? block.column * p.depth + block.k * kStrip : 0) * bytes;
      for (Index done = 0; done < block.depth; done += sweep.rows_at_once) {
        Block rows = block;
        rows.k += done;
        rows.depth = Least(sweep.rows_at_once, block.depth - done);
        rows.accumulate |= done > 0;
        rows.packed += done * kStrip * bytes;
        WithOperand(p, p.source->matrix.dtype, [&](const auto* type) JSEQ_LAMBDA {
          SweepRows<std::decay_t<decltype(*type)>>(p, bands, sweep.in_place, rows);
        });
      }
      bands.MultiplyOthers(block);
    }
  }
}

inline void PackWhole(const Selection& source, Index depth, Index columns, Writable strips) {
  constexpr Index kRows = 16;  // at once, so that both the reads and the writes are in runs
  for (Index k = 0; k < depth; k += kRows) {
    Pack(source, k, Least(kRows, depth - k), {0, columns}, strips.dtype,
         static_cast<char*>(strips.data) + k * kStrip * BytesOf(strips.dtype), depth * kStrip);
  }
}

inline void Multiply(const Product& p) {
  // The microkernel packs only what it has widened, so a half-precision copy is made beforehand.
  const bool packs_first = p.source && p.packed_as != Dtype::kFloat32 && !p.dots;
  if (packs_first) PackWhole(*p.source, p.depth, p.columns, {p.b, p.packed_as});
  for (Index row = 0, rows; row < p.rows; row += rows) {
    const Index left = p.rows - row;
    rows = left <= Bands::kMostRows ? left : Least(Bands::kMostRows, (left + 1) / 2);
    const bool packed = !p.source || packs_first || (p.keep && row > 0);
    const bool may_be_tall = kHasTallBands && rows <= kMostRowsWithTallBand && !packed &&
                             !p.source_in_cache &&
                             SuitsTallBand(BytesOf(p.source->matrix.dtype), p.dots);
    const Bands bands(p, row, rows, may_be_tall);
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
