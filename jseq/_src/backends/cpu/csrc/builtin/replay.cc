// Completes a tape with its states, for a back end that cannot replay them.
#include "builtin/replay.h"

namespace jseq {
namespace {

class StatesLane : ReplayingLane {
 public:
  StatesLane(const Call& call, int index, const float* const (&gates)[2], float* const (&states)[2])
      : ReplayingLane(call, index, gates), states_(states[direction_]) {}

  void Carve(Workspace& workspace) {
    CarveCommon(workspace);
    latest_ = workspace.Take<float>(plan_.pass_rows * replay_stride_);
  }

  void Run(const Sequences& sequences, Team& team) {
    ForPasses(sequences, [&](const Sequence* rows, Index count) {
      walk_.Start(layer_, direction_, /*unwind=*/false, rows, count);
      while (walk_.Next()) team.Run([&](int part) { Record(plan_.Units(hidden_, part), rows); });
    });
  }

 private:
  void Record(Range units, const Sequence* rows) const {
    for (Index step = 0; step < walk_.steps(); ++step) {
      const Range slots = walk_.Step(step);
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = walk_.slots()[slots.begin + n];
        float* latest = latest_ + n * replay_stride_;
        const float* memory = MemoryBefore(slot, rows[n].row, latest);
        float* to = states_ + slot.position * kind_.state_planes() * hidden_ + units.begin;
        std::copy_n(HBefore(slot, rows[n].row, HOf(latest)) + units.begin, units.size(), to);
        if (kind_.has_c) std::copy_n(memory + units.begin, units.size(), to + hidden_);
        Advance(slots.begin + n, units, memory, latest, /*in_full=*/true);
      }
    }
  }

  float* const states_;
  float* latest_;  // a replayed step for each row of a pass
};

}  // namespace

void RunReplay(const Routines& routines, const Plan& plan, const Layer& layer,
               const float* const (&gates)[2], float* const (&states)[2], const Threads& threads) {
  const size_t floats = layer.steps * layer.rows * layer.kind().state_planes() * layer.hidden;
  for (int d = 0; d < layer.directions; ++d) AdviseHugePages(states[d], floats * sizeof(float));
  RunCall<StatesLane>({routines, plan, layer}, threads, [](auto&) {}, gates, states);
}

}  // namespace jseq
