// How a call's work is divided between threads and cut to fit the caches.
#pragma once

#include "routines.h"
#include "vm/bytecode.h"

namespace jseq {

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Part `index` of `count` near-equal parts of 0..total, cut at multiples of `grain`.
Range Share(Index total, Index count, Index index, Index grain = 1);

constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index RoundUp(Index a, Index unit) { return CeilDiv(a, unit) * unit; }
// A row stride of an odd number of cache lines, which spreads a column over all the cache's sets.
constexpr Index StaggeredStride(Index floats) { return (CeilDiv(floats, kStrip) | 1) * kStrip; }

// Any plan gives the right result, as long as parts <= CeilDiv(H, kStrip) and
// chunk_slots >= pass_rows.
struct Plan {
  int row_groups;     // each direction's rows are dealt to this many lanes
  int parts;          // the ranges of hidden units that a lane's team shares out
  Index pass_rows;    // the most rows that a lane takes through time together
  Index chunk_slots;  // the most steps of single rows in a product outside the recurrence
  // Whether the forward pass keeps a packed copy of each matrix of weights.
  bool keep_input, keep_recurrent;
  // Whether half-precision recurrent weights stay so when they are packed.
  bool keep_halves;

  // With a single part, whether a second thread does the work between chunks while the first runs
  // the steps.
  bool works_ahead;
  bool is_brief;  // whether one thread would be done before a sleeping one could help

  int TeamSize() const { return parts + works_ahead; }
  Range Units(Index hidden, int part) const { return Share(hidden, parts, part, kStrip); }
};

Plan PlanForward(const Routines& routines, const Layer& layer, int threads);
Plan PlanBackward(const Layer& layer, int threads);
Plan PlanInterpreted(const Routines& routines, const Interpreted& call, int threads);
// How many threads it pays to add up this many floats on.
int SummingThreads(Index floats, int threads);

// `Forward`, `Backward`, `Replay` and `Interpret` with every choice made.
void RunForward(const Routines& routines, const Plan& plan, const Layer& layer,
                const Outputs& outputs, const Threads& threads);
void RunBackward(const Routines& routines, const Plan& plan, const Layer& layer,
                 const Cotangents& cotangents, const Gradients& gradients, const Threads& threads);
void RunReplay(const Routines& routines, const Plan& plan, const Layer& layer,
               const float* const (&gates)[2], float* const (&states)[2], const Threads& threads);
void RunInterpreted(const Routines& routines, const Plan& plan, const Interpreted& call,
                    const Threads& threads);

}  // namespace jseq
