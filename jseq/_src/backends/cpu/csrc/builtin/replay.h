// Recomputes a layer's states from the gates on its tape, which takes no matrix product.
//
// A cell's memory is the part of its state that its gates update: `c`, or the GRU's `h`.
#pragma once

#include "builtin/layer_lane.h"

namespace jseq {

class ReplayingLane : public LayerLane {
 protected:
  ReplayingLane(const Call& call, int index, const Layer& layer, const float* const (&gates)[2])
      : LayerLane(call, index, layer),
        gates_tape_(gates),
        replay_stride_(StaggeredStride(3 * hidden_)) {}

  const float* GatesAt(Index position) const { return GatesRow(gates_tape_, position); }

  const float* MemoryBefore(Slot slot, Index n, const float* carried) const {
    return kind_.has_c ? Before(slot, n, layer_.c, layer_.reset_c, carried)
                       : HBefore(slot, n, carried);
  }
  const float* HBefore(Slot slot, Index n, const float* carried) const {
    return Before(slot, n, layer_.h, layer_.reset_h, carried);
  }

  // A replayed step has three planes: the memory, and for the LSTM its tanh and `h`.
  float* HOf(float* replayed) const { return replayed + (kind_.has_c ? 2 * hidden_ : 0); }

  // Takes the step of slot `n`, in full or only for the memory. An unwinding lane's own chunks are
  // taken in full, from their last slot to their first.
  void Advance(const Chunk& chunk, Index n, Range units, const float* before, float* after,
               bool in_full) const {
    cell_.replay({units.size(), hidden_, GatesAt(chunk.slots[n].position) + units.begin,
                  GatesAt(chunk.PositionAfter(n, unwinds_ && in_full)) + units.begin,
                  before + units.begin, after + units.begin, in_full});
  }

  const float* const (&gates_tape_)[2];
  const Index replay_stride_;
};

// Gives a backward pass the states of one chunk at a time. A first walk through the tape keeps the
// memory with which each chunk starts.
class UnwindingLane : public ReplayingLane {
 protected:
  using ReplayingLane::ReplayingLane;

  void Carve(Workspace& workspace) override {
    LayerLane::Carve(workspace);
    const Index chunks = CeilDiv(layer_.steps, plan_.chunk_slots / plan_.pass_rows);
    first_steps_ = workspace.Take<Index>(chunks);
    checkpoints_ = workspace.Take<float>((chunks - 1) * plan_.pass_rows * hidden_);
    for (int side = 0; side < sides(); ++side) {
      replayed_[side] =
          workspace.Take<float>((plan_.chunk_slots + plan_.pass_rows) * replay_stride_);
      memory_rows_[side] = workspace.Take<const float*>(plan_.chunk_slots);
      h_rows_[side] = workspace.Take<const float*>(plan_.chunk_slots);
    }
  }

  void StartPass(Workers workers) override {
    Chunk& chunk = chunks_[0];
    Index next = -1;  // Chunks are numbered from the last in time.
    walk_.Start(layer_, direction_, /*unwind=*/true, rows_, row_count_);
    while (walk_.Next(chunk)) {
      first_steps_[++next] = rows_[0].length - chunk.steps_before - chunk.steps;
    }
    walk_.Start(layer_, direction_, /*unwind=*/false, rows_, row_count_);
    while (next > 0 && walk_.Next(chunk)) {
      workers.Run([&](int part) { KeepCheckpoints(chunk, Units(part), next); });
      while (next > 0 && first_steps_[next - 1] <= chunk.steps_before + chunk.steps) --next;
    }
  }

  void Open(Workers workers, const Chunk& chunk) override {
    for (Index step = 0; step < chunk.steps; ++step) {
      const Range slots = chunk.Step(step);
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = chunk.slots[slots.begin + n];
        float* before = Replayed(chunk, slots.end + n);
        memory_rows_[chunk.side][slots.begin + n] = MemoryBefore(slot, n, before);
        h_rows_[chunk.side][slots.begin + n] = HBefore(slot, n, HOf(before));
      }
    }
    workers.Run([&](int part) { ReplayChunk(chunk, Units(part)); });
  }

  // One entry for each slot of the chunk, and then one for each row's step before the chunk.
  float* Replayed(const Chunk& chunk, Index slot) const {
    return replayed_[chunk.side] + slot * replay_stride_;
  }

  const float **memory_rows_[2], **h_rows_[2];  // what each slot of a chunk starts from

 private:
  float* Checkpoint(Index chunk, Index n) const {
    return checkpoints_ + (chunk * plan_.pass_rows + n) * hidden_;
  }

  // Advances the memory through `walked`, leaving a checkpoint where each unwinding chunk starts.
  void KeepCheckpoints(const Chunk& walked, Range units, Index chunk) const {
    for (Index step = 0; step < walked.steps; ++step) {
      const Index number = walked.steps_before + step;
      if (number == first_steps_[chunk - 1] && --chunk == 0) return;
      const Range slots = walked.Step(step);
      const Index source = number > 0 && number == first_steps_[chunk] ? chunk : chunk - 1;
      for (Index n = 0; n < slots.size(); ++n) {
        const float* before = MemoryBefore(walked.slots[slots.begin + n], n, Checkpoint(source, n));
        Advance(walked, slots.begin + n, units, before, Checkpoint(chunk - 1, n), false);
      }
    }
  }

  void ReplayChunk(const Chunk& chunk, Range units) const {
    const Range earliest = chunk.Step(chunk.steps - 1);
    for (Index n = 0; n < earliest.size(); ++n) {
      const Index previous = chunk.slots[earliest.begin + n].previous;
      if (previous < 0) continue;
      float* before = Replayed(chunk, earliest.end + n) + units.begin;
      std::copy_n(Checkpoint(chunk.number, n) + units.begin, units.size(), before);
      const float* gates = GatesAt(previous) + units.begin;
      cell_.replay({units.size(), hidden_, gates, gates, nullptr, before, /*in_full=*/true});
    }
    for (Index n = chunk.size() - 1; n >= 0; --n) {
      Advance(chunk, n, units, memory_rows_[chunk.side][n], Replayed(chunk, n), /*in_full=*/true);
    }
  }

  Index* first_steps_;  // of each chunk
  float* checkpoints_;  // [chunk, row, H]
  float* replayed_[2];
};

}  // namespace jseq
