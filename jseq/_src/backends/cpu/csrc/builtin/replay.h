// Recomputes a layer's states from the gates on its tape, which takes no matrix product.
//
// A cell's memory is the part of its state that its gates update: `c`, or the GRU's `h`.
#pragma once

#include "builtin/lane.h"

namespace jseq {

class ReplayingLane : protected Lane {
 protected:
  ReplayingLane(const Call& call, int index, const float* const (&gates)[2])
      : Lane(call, index), gates_tape_(gates), replay_stride_(StaggeredStride(3 * hidden_)) {}

  const float* GatesAt(Index position) const { return GatesRow(gates_tape_, position); }

  const float* MemoryBefore(Slot slot, Index row, const float* carried) const {
    return kind_.has_c ? Before(slot, row, layer_.c, layer_.reset_c, carried)
                       : HBefore(slot, row, carried);
  }
  const float* HBefore(Slot slot, Index row, const float* carried) const {
    return Before(slot, row, layer_.h, layer_.reset_h, carried);
  }

  // A replayed step has three planes: the memory, and for the LSTM its tanh and `h`.
  float* HOf(float* replayed) const { return replayed + (kind_.has_c ? 2 * hidden_ : 0); }

  // Takes the step of the walk's slot `n`, in full or only for the memory.
  void Advance(Index n, Range units, const float* before, float* after, bool in_full) const {
    cell_.replay({units.size(), hidden_, GatesAt(walk_.slots()[n].position) + units.begin,
                  GatesAt(walk_.PositionAfter(n, walk_.unwinds())) + units.begin,
                  before + units.begin, after + units.begin, in_full});
  }

  const float* const (&gates_tape_)[2];
  const Index replay_stride_;
};

// Gives a backward pass the states of one chunk at a time. A first walk through the tape keeps the
// memory with which each chunk starts.
class UnwindingLane : protected ReplayingLane {
 protected:
  using ReplayingLane::ReplayingLane;

  void CarveReplay(Workspace& workspace) {
    const Index chunks = CeilDiv(layer_.steps, plan_.chunk_slots / plan_.pass_rows);
    first_steps_ = workspace.Take<Index>(chunks);
    checkpoints_ = workspace.Take<float>((chunks - 1) * plan_.pass_rows * hidden_);
    replayed_ = workspace.Take<float>((plan_.chunk_slots + plan_.pass_rows) * replay_stride_);
    memory_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    h_rows_ = workspace.Take<const void*>(plan_.chunk_slots + 1);
  }

  void StartUnwinding(Team& team, const Sequence* rows, Index count) {
    Index chunks = 0;
    walk_.Start(layer_, direction_, /*unwind=*/true, rows, count);
    while (walk_.Next()) {
      first_steps_[chunks++] = rows[0].length - walk_.steps_before() - walk_.steps();
    }
    walk_.Start(layer_, direction_, /*unwind=*/false, rows, count);
    for (Index chunk = chunks - 1; chunk > 0 && walk_.Next();) {
      team.Run([&](int part) { KeepCheckpoints(plan_.Units(hidden_, part), rows, chunk); });
      while (chunk > 0 && first_steps_[chunk - 1] <= walk_.steps_before() + walk_.steps()) --chunk;
    }
    walk_.Start(layer_, direction_, /*unwind=*/true, rows, count);
    chunk_ = -1;
  }

  // Moves on to the chunk before, if there is one, and replays it.
  bool Unwind(Team& team, const Sequence* rows) {
    if (!walk_.Next()) return false;
    ++chunk_;
    for (Index step = 0; step < walk_.steps(); ++step) {
      const Range slots = walk_.Step(step);
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = walk_.slots()[slots.begin + n];
        float* before = Replayed(slots.end + n);
        memory_rows_[slots.begin + n] = MemoryBefore(slot, rows[n].row, before);
        h_rows_[slots.begin + n] = HBefore(slot, rows[n].row, HOf(before));
      }
    }
    team.Run([&](int part) { ReplayChunk(plan_.Units(hidden_, part)); });
    return true;
  }

  // One entry for each slot of the chunk, and then one for each row's step before the chunk.
  float* Replayed(Index slot) const { return replayed_ + slot * replay_stride_; }

  const float** memory_rows_;  // what each slot of the chunk starts from
  const void** h_rows_;        // likewise, with room for one more

 private:
  float* Checkpoint(Index chunk, Index n) const {
    return checkpoints_ + (chunk * plan_.pass_rows + n) * hidden_;
  }

  // Advances the memory through the walk's steps, leaving a checkpoint where each chunk starts.
  void KeepCheckpoints(Range units, const Sequence* rows, Index chunk) const {
    for (Index step = 0; step < walk_.steps(); ++step) {
      const Index number = walk_.steps_before() + step;
      if (number == first_steps_[chunk - 1] && --chunk == 0) return;
      const Range slots = walk_.Step(step);
      const Index source = number > 0 && number == first_steps_[chunk] ? chunk : chunk - 1;
      for (Index n = 0; n < slots.size(); ++n) {
        const float* before =
            MemoryBefore(walk_.slots()[slots.begin + n], rows[n].row, Checkpoint(source, n));
        Advance(slots.begin + n, units, before, Checkpoint(chunk - 1, n), /*in_full=*/false);
      }
    }
  }

  void ReplayChunk(Range units) const {
    const Range earliest = walk_.Step(walk_.steps() - 1);
    for (Index n = 0; n < earliest.size(); ++n) {
      const Index previous = walk_.slots()[earliest.begin + n].previous;
      if (previous < 0) continue;
      float* before = Replayed(earliest.end + n) + units.begin;
      std::copy_n(Checkpoint(chunk_, n) + units.begin, units.size(), before);
      const float* gates = GatesAt(previous) + units.begin;
      cell_.replay({units.size(), hidden_, gates, gates, nullptr, before, /*in_full=*/true});
    }
    for (Index n = walk_.size() - 1; n >= 0; --n) {
      Advance(n, units, memory_rows_[n], Replayed(n), /*in_full=*/true);
    }
  }

  Index chunk_;         // from the last in time, which is 0
  Index* first_steps_;  // of each chunk
  float* checkpoints_;  // [chunk, row, H]
  float* replayed_;
};

}  // namespace jseq
