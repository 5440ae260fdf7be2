// The arithmetic that is compiled once for each instruction set. All the rest is compiled once.
#pragma once

#include <iterator>

#include "kernel_api.h"

namespace jseq {

// The rows of a matrix, evenly spaced or listed in a table.
template <class T>
struct Rows {
  T* first = nullptr;
  Index stride = 0;
  T* const* table = nullptr;
  Index column = 0;  // added to each entry of `table`

  static Rows Listed(T* const* table, Index column = 0) { return {nullptr, 0, table, column}; }
  Rows From(Index j) const { return table ? Listed(table, column + j) : Rows{first + j, stride}; }
  __attribute__((always_inline)) T* operator[](Index row) const {
    return table ? table[row] + column : first + row * stride;
  }
};

// `count` columns of a matrix, from `first` on.
struct Columns {
  Index first, count;
};

// Some ranges of the columns of a row-major matrix, taken side by side.
struct Selection {
  Weight matrix;
  Index row_stride;
  Columns ranges[4];
  int count;
};

// The floats of scratch space that a product needs if it is not to keep its right operand.
constexpr Index kScratchSize = 34 << 10;

// A tall band hides the latency of unpacked weights. With more rows than this, reading them in long
// runs matters more.
constexpr Index kMostRowsWithTallBand = 32;
// It has no registers to spare for widening its weights.
constexpr bool SuitsTallBand(Index element_bytes, bool dots) { return dots || element_bytes == 4; }

// c = addend + a b, for a [rows, depth] and b [depth, columns].
struct Product {
  Index rows, depth, columns;
  Rows<const float> a;
  // b is packed: element (k, j) is at [(j / kStrip * depth + k) * kStrip + j % kStrip].
  void* b;
  Rows<float> c;
  bool accumulate = false;      // the addend is c itself
  const float* bias = nullptr;  // or else this row, if there is one
  // Take b's strips last to first. A caller that alternates finds the end of b still in cache.
  bool backwards = false;
  // If there is a source, that is the right operand, and it is packed as it is used: into `b` for
  // later products with `keep`, and otherwise a block at a time, with `b` as scratch space.
  const Selection* source = nullptr;
  bool keep = false;
  bool source_in_cache = false;  // so that its order of reading does not matter
  // Float32, or the source's own dtype with `keep` or `dots`.
  Dtype packed_as = Dtype::kFloat32;
  // Whether both operands are bfloat16, for routines that have dot products. The depth is then
  // even, and each float of `a` stands for two elements.
  bool dots = false;
  // If b is int8, `Scales::columns` from its first strip on. Then b is packed, the depth is a
  // multiple of four, and the rows of `a` are what `Routines::quantize` writes. There must be an
  // addend.
  const float* column_scales = nullptr;
  bool int8_dots = false;  // as in the routines that quantised `a`
};

// Follows the integers of a quantised row. Each stands for (integer + zero) * step.
struct RowScale {
  float step, zero;   // The step is NaN if the row is not finite.
  int32_t first_sum;  // what a dot product starts from, to cancel `kWeightZero`
};

// The room that a quantised row takes.
constexpr Index QuantizedFloats(Index depth) {
  return depth / 4 + kStrip / 4 + sizeof(RowScale) / 4;
}

// A row to be multiplied by `scales` and rounded to 8 bits.
struct Quantizing {
  const float *row, *scales;  // null to round the `remainder` that the last call left
  Index depth;
  float* remainder;  // scratch space, of `depth` rounded up to whole strips
  float* out;
  bool may_refine = false;
  // Those of `Scales`, if any. `shares` gets how much of each was taken out of `row` beforehand.
  const float* offsets = nullptr;
  float* shares = nullptr;
};

// One row's step, over some of the hidden units. Every pointer is to the first of those units.
struct ForwardStep {
  Index units, hidden, plane;
  float* sums;  // four planes of pre-activations, `plane` apart, which are overwritten
  const float *h_before, *c_before;
  float *h, *c;
  float* tape;             // the gates, in planes of `hidden`; may be null
  const float* next_tape;  // of a step that is coming, to fetch meanwhile
};

// A step's state, recomputed from its recorded gates. See builtin/replay.h.
struct ReplayedStep {
  Index units, hidden;
  const float *tape, *next_tape;
  const float* before;  // null if `after` has the memory already
  float* after;
  bool in_full;  // whether to write all of its planes
};

struct BackwardStep {
  Index units, hidden;
  const float *tape, *dy;
  const float *before, *after;  // as in the replayed step
  const float* next_tape;
  const void* next_dy;
  float *dh, *dc;  // in: the next state's cotangent; out: the previous one's, but for h U's term
  float* d_sums;   // four planes of `hidden`
};

// Both cells have four planes of pre-activations. The GRU's are x W_n, r, z and h U_n, so that
// the input's product fills the first three and the recurrent product the last three.
struct CellRoutines {
  int input_gates[4];  // the gate of the input weights that feeds each plane
  int first_recurrent_plane;
  void (*forward)(const ForwardStep&);
  void (*replay)(const ReplayedStep&);
  void (*backward)(const BackwardStep&);
};

struct RowInstruction;
// For each of a program's spaces, its row for each row of a band.
using Tables = float* const* const*;

struct Upcoming {
  const float* first;
  Index floats;
};

// Some of a program's instructions, for a few rows.
struct RowBand {
  const RowInstruction *first, *end;
  Tables tables;
  Index rows = 0;
  // The memory that the next band will need, to fetch meanwhile.
  const Upcoming *upcoming = nullptr, *upcoming_end = nullptr;
  Index lines_at_once = 0;
};

struct Routines {
  const char* isa;
  bool has_dots, has_tall_bands;  // see simd/bfloat16_dot.h and gemm/microkernel.h
  bool has_int8_dots;             // see simd/int8_dot.h
  void (*multiply)(const Product&);
  // Into strips of floats, or of the source's own dtype.
  void (*pack)(const Selection& source, Index depth, Index columns, Writable strips);
  // With `may_refine`, returns whether most values that are not zero kept under four bits, and if
  // so leaves the rounding error in `remainder`.
  bool (*quantize)(const Quantizing&);
  void (*widen)(Weight vector, Index count, float* out);
  void (*narrow)(const float* vector, Index count, Dtype dtype, void* out);
  // out[j * out_stride + i] = source[i][j], in floats, for i < rows and j < columns.
  void (*transpose)(const void* const* source, Dtype dtype, Index rows, Index columns, float* out,
                    Index out_stride);
  // The same in bfloat16, for an even number of rows. Each float of `out` stands for two of them.
  void (*transpose_pairs)(const void* const* source, Dtype dtype, Index rows, Index columns,
                          float* out, Index out_stride);
  // total[j] += the sum over i of addends[i][j]
  void (*add_rows)(Rows<const float> addends, Index rows, Index columns, float* total);
  void (*run_rows)(const RowBand&);
  CellRoutines cells[std::size(kCells)];

  const CellRoutines& For(Cell cell) const { return cells[static_cast<int>(cell)]; }
};

}  // namespace jseq
