// The constants here were chosen by timing on two x86 cores, with 512 KiB or 1 MiB of L2 each.
#include "runtime/plan.h"

#include <algorithm>
#include <cmath>

namespace jseq {
namespace {

// Costs are in multiply-adds, of which a core does 50 to 100 in a nanosecond.
constexpr double kThreadCost = 800000;  // of calling in a thread that is awake
constexpr Index kBarrierCost = 40000;   // of a team's barrier, once in each step
constexpr Index kComputeBoundRows = 4;  // with fewer rows, a product waits for its weights

// Sizes are in floats. These are half of a small L2 cache, and a modest share of L3.
constexpr Index kNearWeights = 64 << 10, kFarWeights = 256 << 10;
// A lane's own copy of the weights is repaid by using it for this many slots.
constexpr Index kSlotsWorthACopy = 192;
// Weights that fill more of L3 than this push their own packed copy out of it.
constexpr Index kCachedWeights = 2 << 20;
constexpr Index kMostPassRows = 96;

constexpr Index kElementCost = 4;  // of one of a program's operations on one number

// The cost of a pass for each slot (one step of one row), from which it is planned.
struct Load : Timeline {
  Index step_weights = 0;       // multiply-adds inside the recurrence
  Index chunk_weights = 0;      // multiply-adds outside it, a chunk at a time
  Index summed_weights = 0;     // weights whose gradients are summed
  Index row_elements = 0;       // elements that the cell's other operations compute
  Index slot_floats = 0;        // floats kept until the chunk's end
  Index strips = 1;             // strips of columns that a team can share out
  bool has_tall_bands = false;  // which read weights in place nearly as fast as packed ones
  bool is_int8 = false;
  Index at_once = 1;  // multiply-adds for the cost of one
};

Load LoadOf(const Layer& layer, bool backward) {
  const Index units = layer.kind().gates * layer.hidden;
  Load load{layer};
  load.step_weights = layer.hidden * units;
  load.chunk_weights = layer.inputs * units;
  load.summed_weights = backward ? load.step_weights + load.chunk_weights : 0;
  load.row_elements = 8 * units;
  load.slot_floats = 4 * layer.hidden;
  load.strips = CeilDiv(layer.hidden, kStrip);
  return load;
}

void SetFormat(const Routines& routines, Dtype weights, Load& load) {
  load.is_int8 = weights == Dtype::kInt8;
  load.at_once = !load.is_int8 ? 1 : routines.has_int8_dots ? 4 : 2;
  const bool dots = routines.has_dots && weights == Dtype::kBfloat16;
  load.has_tall_bands = routines.has_tall_bands && SuitsTallBand(BytesOf(weights), dots);
}

// The room that the recurrent weights take in a cache.
Index StepFloats(const Load& load) { return CeilDiv(load.step_weights, load.is_int8 ? 4 : 1); }

// The greater of the arithmetic and the time to read the weights.
Index StepCost(const Load& load, Index rows) {
  return std::max(rows * load.step_weights / load.at_once,
                  (kComputeBoundRows - 1) * StepFloats(load));
}

double CallCost(const Load& load) {
  const double slots = std::max(load.steps * load.rows, kComputeBoundRows - 1);
  const Index each = load.chunk_weights / load.at_once + kElementCost * load.row_elements;
  const double cost = slots * each + static_cast<double>(load.steps) * StepCost(load, load.rows);
  return cost * load.directions * (load.summed_weights ? 2 : 1);
}

// Directions and groups of rows need no barrier at each step, but every lane reads all the
// weights. So a team gets the fewest threads whose shares of the recurrent weights stay in cache,
// and more only if the rows run out.
Plan Split(const Load& load, Index threads) {
  const Index available = std::max<Index>(threads / load.directions, 1);
  const Index rows_each = load.rows / available;
  const bool compute_bound =
      rows_each >= kComputeBoundRows && rows_each * load.steps >= kSlotsWorthACopy;
  const Index fewest_parts =
      CeilDiv(std::max<Index>(StepFloats(load), 1), compute_bound ? kFarWeights : kNearWeights);
  const Index groups = std::clamp<Index>(available / fewest_parts, 1, load.rows);
  const Index most_parts =
      std::min(load.strips, StepCost(load, CeilDiv(load.rows, groups)) / kBarrierCost);
  Plan plan{};
  plan.row_groups = static_cast<int>(groups);
  plan.parts = static_cast<int>(std::max<Index>(std::min(available / groups, most_parts), 1));
  return plan;
}

// The size of near-equal pieces of `total` that are at most `most` long.
Index EvenPiece(Index total, Index most) { return CeilDiv(total, CeilDiv(total, most)); }

void CutChunks(const Load& load, Index most_slots, Plan& plan) {
  plan.pass_rows =
      EvenPiece(CeilDiv(load.rows, plan.row_groups), std::min(most_slots, kMostPassRows));
  plan.chunk_slots = EvenPiece(load.steps, most_slots / plan.pass_rows) * plan.pass_rows;
}

Index PartWeights(const Load& load, const Plan& plan) {
  return std::max(load.chunk_weights + load.step_weights, load.summed_weights) / plan.parts;
}

// A chunk's sums should stay in L2, but each chunk reads the weights again, so large ones want
// more slots. And a call that fits one chunk reads its input weights only once.
Index ForwardSlots(const Load& load, const Plan& plan, Index all_slots) {
  constexpr Index kFewest = 48, kMost = 192, kSums = 32 << 10, kWeightsPerSlot = 8 << 10;
  if (all_slots <= kMost) return all_slots;
  const Index near = kSums / CeilDiv(std::max(load.slot_floats, kStrip), plan.parts);
  return std::clamp(std::max(near, PartWeights(load, plan) / kWeightsPerSlot), kFewest, kMost);
}

// Whether a packed copy of a matrix is worth the time to write it, for this many products of `rows`
// rows.
bool IsWorthKeeping(const Load& load, const Plan& plan, Index products, Index rows) {
  Index break_even = rows == 1 ? 6 : 3;
  if (load.has_tall_bands && rows <= kMostRowsWithTallBand) break_even = rows <= 6 ? 6 : 9;
  if (PartWeights(load, plan) * plan.parts * load.directions > kCachedWeights) break_even *= 2;
  // Whole rows of a matrix are read in place nearly as fast, for a few rows of the state.
  if (plan.parts == 1 && rows <= kComputeBoundRows) break_even *= 2;
  return products > break_even;
}

// Each chunk reads and writes the weights' gradients whole, so chunks are long.
Index BackwardSlots(const Load& load, const Plan& plan) {
  constexpr Index kFewest = 192, kMost = 512, kWeightsPerSlot = 1 << 10;
  return std::clamp(PartWeights(load, plan) / kWeightsPerSlot, kFewest, kMost);
}

// `products` is how many steps multiply by the state.
Plan PlanChunks(const Load& load, int threads, bool long_chunks, Index products) {
  // Threads are called in one by one, so n more pay off once the work is n squared times that.
  const double work = CallCost(load) / kThreadCost;
  const auto useful = static_cast<Index>(std::min<double>(1 + std::sqrt(work), threads));
  Plan plan = Split(load, useful);
  plan.is_brief = work < 5;
  const Index rows = CeilDiv(load.rows, plan.row_groups), slots = load.steps * rows;
  CutChunks(load, long_chunks ? BackwardSlots(load, plan) : ForwardSlots(load, plan, slots), plan);
  // A step too small to share may leave threads idle.
  plan.works_ahead = plan.parts == 1 && useful >= 2 * load.directions * plan.row_groups &&
                     slots > plan.chunk_slots;
  plan.keep_input = IsWorthKeeping(load, plan, CeilDiv(slots, plan.chunk_slots), plan.chunk_slots);
  plan.keep_recurrent =
      IsWorthKeeping(load, plan, products * CeilDiv(rows, plan.pass_rows), plan.pass_rows);
  // Half-precision weights are widened in every product, which pays only if it is bandwidth-bound.
  plan.keep_halves =
      plan.pass_rows <= kComputeBoundRows &&
      load.step_weights / plan.parts > kNearWeights * (plan.pass_rows - 1) + kNearWeights / 4;
  return plan;
}

}  // namespace

Range Share(Index total, Index count, Index index, Index grain) {
  const Index grains = CeilDiv(total, grain);
  const auto cut = [&](Index n) { return std::min(CeilDiv(grains * n, count) * grain, total); };
  return {cut(index), cut(index + 1)};
}

Plan PlanForward(const Routines& routines, const Layer& layer, int threads) {
  Load load = LoadOf(layer, false);
  SetFormat(routines, layer.weights[0].recurrent.dtype, load);
  return PlanChunks(load, threads, false, layer.steps - (layer.h == nullptr));
}

Plan PlanBackward(const Layer& layer, int threads) {
  return PlanChunks(LoadOf(layer, true), threads, true, layer.steps);
}

Plan PlanInterpreted(const Routines& routines, const Interpreted& call, int threads) {
  Load load{call};
  const Program& program = *call.programs[0];
  for (int phase : {kBefore, kEachStep, kAfter}) {
    for (const Stage& stage : program.phases[phase]) {
      load.row_elements += stage.elements;
      for (const ProductInstruction& p : stage.products) {
        (phase == kEachStep ? load.step_weights : load.chunk_weights) += p.depth * p.columns;
        load.strips = std::max(load.strips, CeilDiv(p.columns, kStrip));
        SetFormat(routines, p.dtype, load);
      }
    }
  }
  for (const OuterInstruction& outer : program.outers)
    load.summed_weights += outer.rows * outer.columns;
  load.slot_floats = program.widths[kSlot];
  return PlanChunks(load, threads, load.summed_weights > 0, call.steps);
}

int SummingThreads(Index floats, int threads) {
  constexpr Index kWorthAThread = 1 << 17;
  return static_cast<int>(std::clamp<Index>(floats / kWorthAThread, 1, threads));
}

}  // namespace jseq
