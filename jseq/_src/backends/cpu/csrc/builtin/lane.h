// What the forward and the backward pass have in common: a lane, and running all of them.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/sequences.h"
#include "runtime/team.h"

namespace jseq {

// Gate n of the recurrent weights feeds the n-th of the planes that they fill.
constexpr int kInOrder[] = {0, 1, 2, 3};

struct Call {
  const Routines& routines;
  const Plan& plan;
  const Layer& layer;
};

// One direction of one group of rows.
class alignas(128) Lane {
 public:
  Lane(const Call& call, int index)
      : routines_(call.routines),
        kind_(call.layer.kind()),
        cell_(call.routines.For(call.layer.cell)),
        plan_(call.plan),
        layer_(call.layer),
        direction_(index / call.plan.row_groups),
        group_(index % call.plan.row_groups),
        weights_(call.layer.weights[direction_]),
        hidden_(call.layer.hidden),
        gates_(kind_.gates) {}

 protected:
  void CarveCommon(Workspace& workspace) {
    walk_.Carve(workspace, plan_);
    zeros_ = workspace.Take<float>(std::max(hidden_, layer_.inputs));
  }

  // Whether products by this matrix, with rows that are `depth` long, can be bfloat16 dot products.
  // That does not depend on the steps or the rows, so neither does the rounding of their operands.
  bool TakesDots(Weight matrix, Index depth) const {
    return routines_.has_dots && layer_.dtype == Dtype::kBfloat16 && matrix.dtype == layer_.dtype &&
           depth % 2 == 0;
  }

  // Calls `pass(rows, count)` for each batch of rows that go through time together.
  template <class F>
  void ForPasses(const Sequences& sequences, const F& pass) {
    std::fill_n(zeros_, std::max(hidden_, layer_.inputs), 0.f);
    Index count;
    const Sequence* rows = sequences.Group(group_, count);
    for (Index first = 0; first < count; first += plan_.pass_rows) {
      pass(rows + first, std::min(plan_.pass_rows, count - first));
    }
  }

  Weight InputRow(Index position) const {
    return Weight{layer_.x, layer_.dtype}.From(position * layer_.inputs);
  }
  // This direction's part of an array [D, B, H], of y, or of the tape's gates.
  template <class T>
  T* StateRow(T* state, Index row) const {
    return state + (direction_ * layer_.rows + row) * hidden_;
  }
  // The offset into y, in elements.
  Index OutputRow(Index position) const {
    return (position * layer_.directions + direction_) * hidden_;
  }
  template <class T>
  T* GatesRow(T* const (&gates)[2], Index position) const {
    return gates[direction_] + position * kGatePlanes * hidden_;
  }
  const float* StateRowOrZeros(const float* state, Index row) const {
    return state ? StateRow(state, row) : zeros_;
  }
  // The same for an array [D, H].
  const float* ResetRowOrZeros(const float* state) const {
    return state ? state + direction_ * hidden_ : zeros_;
  }
  // The state that `slot` starts from: the initial one, the reset one, or else `carried`.
  // The first two are taken from unit `first` on.
  const float* Before(Slot slot, Index row, const float* initial, const float* reset,
                      const float* carried, Index first = 0) const {
    if (slot.previous == Slot::kInitial) return StateRowOrZeros(initial, row) + first;
    return slot.previous == Slot::kCleared ? ResetRowOrZeros(reset) + first : carried;
  }

  const Routines& routines_;
  const Kind kind_;
  const CellRoutines& cell_;
  const Plan& plan_;
  const Layer& layer_;
  const int direction_, group_;
  const CellOf<Weight>& weights_;
  const Index hidden_;
  const int gates_;
  Walk walk_;
  float* zeros_;  // [max(H, I)]
};

// Makes a call's lanes of type L, runs them, and calls `finish(lanes)` before freeing them.
template <class L, class F, class... Arguments>
void RunCall(const Call& call, const Threads& threads, const F& finish,
             const Arguments&... arguments) {
  const int count = call.layer.directions * call.plan.row_groups;
  std::vector<L> lanes;
  lanes.reserve(count);
  for (int index = 0; index < count; ++index) lanes.emplace_back(call, index, arguments...);
  Sequences sequences;
  const Workspace memory([&](Workspace& workspace) {
    sequences.Carve(workspace, call.layer);
    for (L& lane : lanes) lane.Carve(workspace);
  });
  sequences.Deal(call.layer, call.plan.row_groups);
  RunLanes(threads, count, call.plan.TeamSize(),
           [&](int index, Team& team) { lanes[index].Run(sequences, team); });
  finish(lanes);
}

}  // namespace jseq
