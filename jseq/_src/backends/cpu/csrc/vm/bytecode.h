// A pass over any cell, as a program: products by fixed matrices, and operations on rows between
// them. assemble.py writes programs, in the order in which bytecode.cc reads them.
#pragma once

#include <vector>

#include "kernel_api.h"

namespace jseq {

// X(name, operands, form). `a_b` is b(a(first, second), third), and `from` subtracts in reverse.
// `f_slope` is first * second * the derivative of f where its value is third.
// clang-format off
#define JSEQ_ROW_OPERATIONS(X)                                                                    \
  X(copy, 1, kEach) X(abs, 1, kEach) X(round, 1, kEach) X(sqrt, 1, kEach) X(exp, 1, kEach)        \
  X(expm1, 1, kEach) X(log, 1, kEach) X(log1p, 1, kEach) X(tanh, 1, kEach) X(logistic, 1, kEach)  \
  X(erf, 1, kEach) X(erfc, 1, kEach) X(sin, 1, kEach) X(cos, 1, kEach) X(bfloat16, 1, kEach)      \
  X(float16, 1, kEach) X(add, 2, kEach) X(sub, 2, kEach) X(mul, 2, kEach) X(div, 2, kEach)        \
  X(pow, 2, kEach) X(max, 2, kEach) X(min, 2, kEach) X(lt, 2, kEach) X(le, 2, kEach)              \
  X(eq, 2, kEach) X(ne, 2, kEach) X(select, 3, kEach)                                             \
  X(add_add, 3, kEach) X(add_sub, 3, kEach) X(add_from, 3, kEach) X(add_mul, 3, kEach)            \
  X(sub_add, 3, kEach) X(sub_sub, 3, kEach) X(sub_from, 3, kEach) X(sub_mul, 3, kEach)            \
  X(mul_add, 3, kEach) X(mul_sub, 3, kEach) X(mul_from, 3, kEach) X(mul_mul, 3, kEach)            \
  X(add_tanh, 2, kEach) X(add_logistic, 2, kEach) X(tanh_mul, 2, kEach)                           \
  X(mul_add_tanh, 3, kEach) X(mul_add_logistic, 3, kEach)                                         \
  X(tanh_slope, 3, kEach) X(logistic_slope, 3, kEach)                                             \
  X(total, 1, kEach) X(mul_total, 2, kEach)                                                       \
  X(sum, 1, kAlong) X(mul_sum, 2, kAlong) X(greatest, 1, kAlong) X(least, 1, kAlong)              \
  X(gather, 1, kPicking)
// clang-format on

enum class Form {
  kEach,     // element by element
  kAlong,    // from a row's elements to one uniform value
  kPicking,  // by a list of indices
};

#define JSEQ_ENUMERATOR(name, operands, form) k_##name,
enum class Operation { JSEQ_ROW_OPERATIONS(JSEQ_ENUMERATOR) };
#undef JSEQ_ENUMERATOR

// The operations' names in the order of their codes, each followed by a space.
const char* OperationNames();

// Every value is a range of floats within a row of some space.
enum Space {
  kBand,    // lasts while a few rows go through one stage
  kStep,    // a row for each sequence of a pass, which holds the state too
  kSlot,    // a row for each slot of a chunk
  kFixed,   // one row for all, which is only read
  kTotals,  // one row for all, which starts as zeros and is a result
  kFirstStream
};

struct Place {
  Index space, offset;
  bool uniform;  // It is kStrip copies of one number, and stands for any width.
};

struct RowInstruction {
  Operation operation;
  Index width;
  Place out, in[3];
  const Index* indices;  // of a gather
};

// The rows of one of the call's arrays, as a space.
struct Stream {
  float* first;
  Index stride, width;
  bool by_position;  // or else each sequence has one row for all its steps
  bool writable;
  bool zeroed;    // at masked steps
  bool at_steps;  // whether any phase but the start and the finish uses it
};

struct ProductInstruction {
  enum Addend { kNone, kItself, kBias };

  Index depth, columns;
  Place out, in;
  Addend addend;
  const float* bias;
  const float* matrix;
  Index stride;
  bool transposed;  // The matrix is stored as [columns, depth].
};

// `total` [rows, columns] is the sum, over all real steps, of the outer product of two values.
struct OuterInstruction {
  Index rows, columns;
  Place left, right;
  float* total;
};

// Threads meet between stages. Only one of the lists has instructions.
struct Stage {
  std::vector<RowInstruction> rows;
  std::vector<ProductInstruction> products;
};

enum Phase {
  kStart,   // for each sequence
  kBefore,  // for all the slots of a chunk at once
  kEachStep,
  kReset,  // for a sequence, before a step that opens an episode, or after it when unwinding
  kAfter,
  kFinish,
  kPhases
};

struct Program {
  Index widths[kFirstStream];
  const float* fixed;
  float* totals;
  std::vector<Stream> streams;
  std::vector<Stage> phases[kPhases];
  std::vector<OuterInstruction> outers;

  Index spaces() const { return kFirstStream + static_cast<Index>(streams.size()); }
};

struct Array {
  float* data;
  Index size;
  bool writable;
};

// Throws std::invalid_argument unless the program stays within its spaces and the arrays, and
// writes only those that are writable. It points into `words`.
Program ReadProgram(const Index* words, Index count, const std::vector<Array>& arrays,
                    const Timeline& timeline);

struct Interpreted : Timeline {
  bool unwind = false;  // from the run's last step to its first
  Program programs[2];  // for each direction
};

// Throws std::bad_alloc if there is no memory for its workspace.
void Interpret(const Interpreted& call, const Threads& threads);

}  // namespace jseq
