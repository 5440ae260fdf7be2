// The constants here were chosen by timing on two x86 cores with 512 KiB of L2 each.
#include "plan.h"

#include <algorithm>
#include <cmath>

namespace jseq {
namespace {

// Costs are in multiply-adds, of which a core does 50 to 100 in a nanosecond.
constexpr double kWakeCost = 500000;    // of waking a thread
constexpr Index kMeetingCost = 40000;   // of a team's meeting, once in each step
constexpr Index kComputeBoundRows = 4;  // with fewer rows, a product waits for its weights

// Sizes are in floats. These are half of a small L2 cache, and a modest share of L3.
constexpr Index kNearWeights = 64 << 10, kFarWeights = 256 << 10;
// A lane's own copy of the weights is repaid by using it for this many slots.
constexpr Index kSlotsWorthACopy = 192;
// Weights that fill more of L3 than this push their own packed copy out of it.
constexpr Index kCachedWeights = 2 << 20;
constexpr Index kMostPassRows = 96;

Index GateUnits(const Layer& layer) { return layer.kind().gates * layer.hidden; }

Index StepCost(const Layer& layer, Index rows) {
  return std::max(rows, kComputeBoundRows - 1) * layer.hidden * GateUnits(layer);
}

// Threads are woken one by one, so n of them pay off once the work is n squared wake-ups.
Index UsefulThreads(const Layer& layer, int threads, int products) {
  const double slots = std::max(layer.steps * layer.rows, kComputeBoundRows - 1);
  const double cost = slots * layer.inputs * GateUnits(layer) +
                      static_cast<double>(layer.steps) * StepCost(layer, layer.rows);
  const double useful = std::sqrt(cost * layer.directions * products / kWakeCost);
  return static_cast<Index>(std::clamp<double>(useful, 1, threads));
}

// Directions and groups of rows need no meeting at each step, but every lane reads all the
// weights. So a team gets the fewest members that keep their recurrent weights near enough, and
// more only if the rows run out.
Plan Split(const Layer& layer, Index threads) {
  const Index available = std::max<Index>(threads / layer.directions, 1);
  const Index rows_each = layer.rows / available;
  const bool compute_bound =
      rows_each >= kComputeBoundRows && rows_each * layer.steps >= kSlotsWorthACopy;
  const Index fewest_parts =
      CeilDiv(layer.hidden * GateUnits(layer), compute_bound ? kFarWeights : kNearWeights);
  const Index groups = std::clamp<Index>(available / fewest_parts, 1, layer.rows);
  const Index most_parts = std::min(CeilDiv(layer.hidden, kStrip),
                                    StepCost(layer, CeilDiv(layer.rows, groups)) / kMeetingCost);
  Plan plan{};
  plan.row_groups = static_cast<int>(groups);
  plan.parts = static_cast<int>(std::max<Index>(std::min(available / groups, most_parts), 1));
  return plan;
}

// The least size that cuts `total` into as few pieces as `most` does.
Index EvenPiece(Index total, Index most) { return CeilDiv(total, CeilDiv(total, most)); }

void CutChunks(const Layer& layer, Index most_slots, Plan& plan) {
  plan.pass_rows =
      EvenPiece(CeilDiv(layer.rows, plan.row_groups), std::min(most_slots, kMostPassRows));
  plan.chunk_slots = EvenPiece(layer.steps, most_slots / plan.pass_rows) * plan.pass_rows;
}

Index PartWeights(const Layer& layer, const Plan& plan) {
  return (layer.inputs + layer.hidden) * GateUnits(layer) / plan.parts;
}

// A chunk's sums should stay in L2, but each chunk reads the weights again, so large ones want
// more slots. And a call that fits one chunk reads its input weights only once.
Index ForwardSlots(const Layer& layer, const Plan& plan, Index all_slots) {
  constexpr Index kFewest = 48, kMost = 192, kSums = 32 << 10, kWeightsPerSlot = 8 << 10;
  if (all_slots <= kMost) return all_slots;
  const Index near = kSums / CeilDiv(4 * layer.hidden, plan.parts);
  return std::clamp(std::max(near, PartWeights(layer, plan) / kWeightsPerSlot), kFewest, kMost);
}

// Whether a packed copy of a matrix repays its writing, over this many products of `rows` rows.
bool IsWorthKeeping(const Layer& layer, const Plan& plan, Index products, Index rows) {
  Index break_even = rows == 1 ? 6 : 3;
  if (PartWeights(layer, plan) * plan.parts * layer.directions > kCachedWeights) break_even *= 2;
  // Whole rows of a matrix are read in place nearly as fast, for a few rows of the state.
  if (plan.parts == 1 && rows <= kComputeBoundRows) break_even *= 2;
  return products > break_even;
}

// Each chunk reads and writes the weights' gradients whole, so chunks are long.
Index BackwardSlots(const Layer& layer, const Plan& plan) {
  constexpr Index kFewest = 192, kMost = 512, kWeightsPerSlot = 1 << 10;
  return std::clamp(PartWeights(layer, plan) / kWeightsPerSlot, kFewest, kMost);
}

}  // namespace

Range Share(Index total, Index count, Index index, Index grain) {
  const Index grains = CeilDiv(total, grain);
  const auto cut = [&](Index n) { return std::min(CeilDiv(grains * n, count) * grain, total); };
  return {cut(index), cut(index + 1)};
}

Plan PlanForward(const Layer& layer, int threads) {
  const Index useful = UsefulThreads(layer, threads, /*products=*/1);
  Plan plan = Split(layer, useful);
  const Index rows = CeilDiv(layer.rows, plan.row_groups), slots = layer.steps * rows;
  CutChunks(layer, ForwardSlots(layer, plan, slots), plan);
  // A step too small to share may leave threads idle.
  plan.inputs_ahead = plan.parts == 1 && useful >= 2 * layer.directions * plan.row_groups &&
                      slots > plan.chunk_slots;
  plan.keep_input = IsWorthKeeping(layer, plan, CeilDiv(slots, plan.chunk_slots), plan.chunk_slots);
  const Index recurrent_steps = layer.steps - (layer.h == nullptr);
  plan.keep_recurrent =
      IsWorthKeeping(layer, plan, recurrent_steps * CeilDiv(rows, plan.pass_rows), plan.pass_rows);
  return plan;
}

Plan PlanBackward(const Layer& layer, int threads) {
  Plan plan = Split(layer, UsefulThreads(layer, threads, /*products=*/2));
  CutChunks(layer, BackwardSlots(layer, plan), plan);
  return plan;
}

}  // namespace jseq
