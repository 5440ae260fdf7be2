#include "plan.h"

#include <algorithm>
#include <cmath>

namespace jseq {
namespace {

// Costs are in multiply-adds, of which a core does 50 to 100 in a nanosecond.

// Loading a weight from beyond L1 takes as long as using it for this many rows.
constexpr Index kMemoryBoundRows = 3;

Index StepCost(const Layer& layer, Index rows) {
  return std::max(rows, kMemoryBoundRows) * layer.hidden * Gates(layer.cell) * layer.hidden;
}

// The threads are woken one by one, so n of them pay off once the work is n squared wake-ups.
int UsefulThreads(const Layer& layer, int threads, int products) {
  const double kWakeCost = TUNE(wake, 500000);
  const double input_cost = static_cast<double>(layer.inputs) * Gates(layer.cell) * layer.hidden *
                            std::max(layer.steps * layer.rows, kMemoryBoundRows);
  const double cost = (input_cost + static_cast<double>(layer.steps) * StepCost(layer, layer.rows)) *
                      layer.directions * products;
  return static_cast<int>(std::clamp<double>(std::sqrt(cost / kWakeCost), 1, threads));
}

// Directions and groups of rows need no meeting at each step, but every lane reads all the
// weights. So a lane gets the fewest members that keep its recurrent weights in their L2 caches,
// and more only if the rows run out.
Plan Split(const Layer& layer, int threads) {
  const Index kWeightsPerCore = TUNE(l2, 64 << 10);  // floats: half of a small L2
  const Index kMeetingCost = TUNE(meet, 60000);      // the least that is worth a part of a step
  const Index kLeastGroupRows = TUNE(grouprows, 2);

  const Index available = std::max(threads / layer.directions, 1);
  const Index weights = layer.hidden * Gates(layer.cell) * layer.hidden;
  const Index wanted_parts = std::min(CeilDiv(weights, kWeightsPerCore), available);
  const Index groups =
      std::max<Index>(std::min(available / wanted_parts, layer.rows / kLeastGroupRows), 1);
  const Index most_parts = std::min(CeilDiv(layer.hidden, kStrip),
                                    StepCost(layer, CeilDiv(layer.rows, groups)) / kMeetingCost);
  Plan plan{};
  plan.row_groups = static_cast<int>(groups);
  plan.parts = static_cast<int>(std::max<Index>(std::min(available / groups, most_parts), 1));
  return plan;
}

// The least size that cuts `total` into as few pieces as `most` does.
Index EvenPiece(Index total, Index most) { return CeilDiv(total, CeilDiv(total, most)); }

void CutPasses(const Layer& layer, Index most_rows, Index most_slots, Plan& plan) {
  plan.pass_rows = EvenPiece(CeilDiv(layer.rows, plan.row_groups), most_rows);
  const Index steps = EvenPiece(layer.steps, std::max<Index>(most_slots / plan.pass_rows, 1));
  plan.chunk_slots = steps * plan.pass_rows;
}

}  // namespace

Range Share(Index total, Index count, Index index, Index grain) {
  const Index grains = CeilDiv(total, grain);
  const auto cut = [&](Index n) { return std::min(CeilDiv(grains * n, count) * grain, total); };
  return {cut(index), cut(index + 1)};
}

Plan PlanForward(const Layer& layer, int threads) {
  Plan plan = Split(layer, UsefulThreads(layer, threads, 1));
  const Index columns = 4 * CeilDiv(layer.hidden, plan.parts);
  const Index slots = std::clamp<Index>(TUNE(zf, 16384) / columns, TUNE(minslots, 96), 192);
  CutPasses(layer, TUNE(passrows, 96), slots, plan);
  const Index rows = CeilDiv(layer.rows, plan.row_groups);
  const Index recurrent_steps = layer.steps - (layer.h == nullptr);
  plan.pack_input = layer.steps * rows > TUNE(packin, 12);
  plan.pack_recurrent = recurrent_steps * std::max<Index>(rows, 2) > TUNE(packrec, 16);
  return plan;
}

Plan PlanBackward(const Layer& layer, int threads) {
  Plan plan = Split(layer, UsefulThreads(layer, threads, 2));
  CutPasses(layer, TUNE(bpassrows, 96), TUNE(bslots, 192), plan);
  return plan;
}

}  // namespace jseq
