// Completes a tape with its states, for a back end that cannot replay them.
#include "builtin/replay.h"

namespace jseq {
namespace {

class StatesLane final : public ReplayingLane {
 public:
  StatesLane(const Call& call, int index, const Layer& layer, const float* const (&gates)[2],
             float* const (&states)[2])
      : ReplayingLane(call, index, layer, gates), states_(states[direction_]) {
    const Index bytes = sizeof(float) * kind_.state_planes() * hidden_;
    Writes(states_, bytes, bytes, false);
  }

 private:
  void Carve(Workspace& workspace) override {
    LayerLane::Carve(workspace);
    latest_ = workspace.Take<float>(plan_.pass_rows * replay_stride_);
  }

  void RunSteps(Workers workers, const Chunk& chunk) override {
    workers.Run([&](int part) { Record(chunk, Units(part)); });
  }

  void Record(const Chunk& chunk, Range units) const {
    for (Index step = 0; step < chunk.steps; ++step) {
      const Range slots = chunk.Step(step);
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = chunk.slots[slots.begin + n];
        float* latest = latest_ + n * replay_stride_;
        const float* memory = MemoryBefore(slot, n, latest);
        float* to = states_ + slot.position * kind_.state_planes() * hidden_ + units.begin;
        std::copy_n(HBefore(slot, n, HOf(latest)) + units.begin, units.size(), to);
        if (kind_.has_c) std::copy_n(memory + units.begin, units.size(), to + hidden_);
        Advance(chunk, slots.begin + n, units, memory, latest, /*in_full=*/true);
      }
    }
  }

  float* const states_;
  float* latest_;  // a replayed step for each row of a pass
};

}  // namespace

void RunReplay(const Routines& routines, const Plan& plan, const Layer& layer,
               const float* const (&gates)[2], float* const (&states)[2], const Threads& threads) {
  Lane::RunAll<StatesLane>({routines, plan, layer}, threads, layer, gates, states);
}

}  // namespace jseq
