// A pass over any cell, as a program: products by fixed matrices, and operations on rows between
// them. assemble.py writes programs, in the order in which bytecode.cc reads them.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "kernel_api.h"
#include "vm/operations.h"

namespace jseq {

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

// Of a strided operation, with the strides of its first two operands.
struct Loop {
  Index size, a, b;
};

struct RowInstruction {
  Operation operation;
  Index width;
  Place out, in[3];
  Loop loops[4];  // Three run over a strided operation's results, and the last is reduced.
  Index first_width, positions;  // of an indexed operation's first two operands

  // How many elements it goes through in each row.
  Index elements() const {
    return positions ? positions : loops[3].size ? width * loops[3].size : width;
  }
};

// Part of one of the call's arrays.
struct Region {
  Index array, offset, size;
  Dtype dtype;  // Any 32 bits count as float32.
  bool written;
};

// The rows of an array, as a space.
struct Stream {
  Region rows;
  Index stride, width;
  bool by_position;  // or else each sequence has one row for all its steps
  bool zeroed;       // at masked steps
  bool at_steps;     // whether any phase but the start and the finish uses it
};

class PackedOnce;

struct ProductInstruction {
  enum Addend { kNone, kItself, kBias };

  Index depth, columns;
  Place out, in;
  Addend addend;
  Index bias;   // its offset in the fixed space
  bool rounds;  // Both operands stand for bfloat16, so `in` may be rounded to that.
  Dtype dtype;
  Layout layout;
  Index stride;
  Region matrix;
  Region scales[4];  // in int8, as in `Scales`
  bool refines;
  std::shared_ptr<PackedOnce> constant;  // if the matrix is the same in every call
};

// `total` [rows, columns] is the sum, over all real steps, of the outer product of two values.
struct OuterInstruction {
  Index rows, columns;
  Place left, right;
  bool rounds;
  Region total;
};

// Threads meet between stages. Only one of the lists has instructions.
struct Stage {
  std::vector<RowInstruction> rows;
  std::vector<ProductInstruction> products;
  Index elements = 0;          // that `rows` go through in each row
  std::vector<Index> fetched;  // the streams that they go through, step by step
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
  Region fixed, totals;
  std::vector<Stream> streams;
  std::vector<Stage> phases[kPhases];
  std::vector<OuterInstruction> outers;
  std::vector<Region> regions;  // all of the above

  Index spaces() const { return kFirstStream + static_cast<Index>(streams.size()); }
};

// Throws std::invalid_argument unless the program stays within its spaces.
Program ReadProgram(const Index* words, Index count, const Timeline& timeline);

struct Array {
  Writable elements;
  Index size;
  bool writable;
};

struct Interpreted : Timeline {
  bool unwind = false;              // from the run's last step to its first
  const Program* programs[2] = {};  // for each direction
  std::vector<Array> arrays;

  // Throws std::invalid_argument unless the arrays have the programs' regions.
  void CheckArrays() const;
  Writable Start(const Region& region) const {
    return arrays[region.array].elements.From(region.offset);
  }
  float* Floats(const Region& region) const { return static_cast<float*>(Start(region).data); }
};

// Throws as `CheckArrays` does, or std::bad_alloc if there is no memory for its workspace.
void Interpret(const Interpreted& call, const Threads& threads);

}  // namespace jseq
