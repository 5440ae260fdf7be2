// What the passes over a standard cell have in common.
#pragma once

#include "driver/lane.h"

namespace jseq {

// Gate n of the recurrent weights feeds the n-th of the planes that they fill.
constexpr int kInOrder[] = {0, 1, 2, 3};

class LayerLane : public Lane {
 protected:
  LayerLane(const Call& call, int index, const Layer& layer)
      : Lane(call, index),
        layer_(layer),
        kind_(layer.kind()),
        cell_(call.routines.For(layer.cell)),
        weights_(layer.weights[direction_]),
        hidden_(layer.hidden),
        gates_(kind_.gates) {}

  void Carve(Workspace& workspace) override {
    if ((zeros_ = workspace.Take<float>(hidden_))) std::fill_n(zeros_, hidden_, 0.f);
  }

  Range Units(int part) const { return plan_.Units(hidden_, part); }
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
  // The state that `slot` of the pass's row `n` starts from: the initial one, the reset one, or
  // else `carried`. The first two are taken from unit `first` on.
  const float* Before(Slot slot, Index n, const float* initial, const float* reset,
                      const float* carried, Index first = 0) const {
    if (slot.previous == Slot::kInitial) return StateRowOrZeros(initial, rows_[n].row) + first;
    return slot.previous == Slot::kCleared ? ResetRowOrZeros(reset) + first : carried;
  }

  const Layer& layer_;
  const Kind kind_;
  const CellRoutines& cell_;
  const CellOf<Weight>& weights_;
  const Index hidden_;
  const int gates_;
  float* zeros_;  // [H]
};

}  // namespace jseq
