// How a call's work is divided between threads and cut to fit the caches.
#pragma once

#include "routines.h"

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

  // Whether a second thread makes each chunk's input product while the first runs the chunk before.
  // For the forward pass, with a single part.
  bool inputs_ahead;

  int TeamSize() const { return parts + inputs_ahead; }
  Range Units(Index hidden, int part) const { return Share(hidden, parts, part, kStrip); }
};

Plan PlanForward(const Layer& layer, int threads);
Plan PlanBackward(const Layer& layer, int threads);

// `Forward` and `Backward` with every choice made.
void RunForward(const Routines& routines, const Plan& plan, const Layer& layer,
                const Outputs& outputs, const Threads& threads);
void RunBackward(const Routines& routines, const Plan& plan, const Layer& layer,
                 const Cotangents& cotangents, const Gradients& gradients, const Threads& threads);

}  // namespace jseq
