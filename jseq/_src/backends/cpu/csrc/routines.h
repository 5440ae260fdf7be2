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

// With more rows, the wait for a source matters less than reading it in long runs.
constexpr Index kMostRowsWithTallBand = 32;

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
  bool source_in_cache = false;  // and so is as fast to read down as along
  // Float32, or the source's own dtype with `keep` or `dots`.
  Dtype packed_as = Dtype::kFloat32;
  // Whether both operands are bfloat16, for routines that have dot products. The depth is then
  // even, and each float of `a` stands for two elements.
  bool dots = false;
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

// A step taken again from its gates, as replay.h has it.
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
  float *dh, *dc;  // in: of the state after the step; out: before it, less the recurrent product's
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
  bool has_dots, has_tall_bands;  // as in pairs.h and tile.h
  void (*multiply)(const Product&);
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
