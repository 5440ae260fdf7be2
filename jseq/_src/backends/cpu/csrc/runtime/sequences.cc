#include "runtime/sequences.h"

#include <algorithm>

namespace jseq {

void Sequences::Carve(Workspace& workspace, const Timeline& timeline) {
  sorted_ = workspace.Take<Sequence>(timeline.rows);
  dealt_ = workspace.Take<Sequence>(timeline.rows);
}

void Sequences::Deal(const Timeline& timeline, int groups) {
  rows_ = timeline.rows;
  groups_ = groups;
  if (!timeline.mask) {
    // Neighbouring rows stay together, so that lanes seldom share a cache line.
    for (Index row = 0; row < rows_; ++row) dealt_[row] = {row, timeline.steps};
    return;
  }
  for (Index row = 0; row < rows_; ++row) sorted_[row] = {row, 0};
  for (Index t = 0; t < timeline.steps; ++t) {
    const uint8_t* real = timeline.mask + t * rows_;
    for (Index row = 0; row < rows_; ++row) sorted_[row].length += real[row] != 0;
  }
  std::sort(sorted_, sorted_ + rows_, [](const Sequence& a, const Sequence& b) {
    return a.length != b.length ? a.length > b.length : a.row < b.row;
  });
  // To and fro across the groups, so that none always gets the longest row of a round.
  for (Index round = 0, next = 0; next < rows_; ++round) {
    for (int n = 0; n < groups; ++n) {
      const Range share = Share(rows_, groups, round % 2 ? groups - 1 - n : n);
      if (round < share.size()) dealt_[share.begin + round] = sorted_[next++];
    }
  }
}

const Sequence* Sequences::Group(int group, Index& count) const {
  const Range share = Share(rows_, groups_, group);
  count = share.size();
  return dealt_ + share.begin;
}

void Walk::Carve(Workspace& workspace, const Plan& plan) {
  capacity_ = plan.chunk_slots;
  cursors_ = workspace.Take<Index>(plan.pass_rows);
}

void Walk::Start(const Timeline& timeline, int direction, bool unwind, const Sequence* rows,
                 Index count) {
  mask_ = timeline.mask;
  resets_ = timeline.resets;
  rows_ = rows;
  count_ = count;
  positions_ = timeline.steps * timeline.rows;
  reversed_ = timeline.reversed(direction);
  unwind_ = unwind;
  stride_ = reversed_ == unwind ? timeline.rows : -timeline.rows;
  active_ = unwind ? 0 : count;
  walked_ = chunks_ = 0;
  for (Index n = 0; n < count; ++n) {
    const Index outside = rows[n].row + (stride_ > 0 ? -timeline.rows : positions_);
    // An unwinding cursor stays one real step ahead, since it must know where each step came from.
    cursors_[n] = unwind ? NextReal(outside) : outside;
  }
}

Index Walk::NextReal(Index position) const {
  do position += stride_;
  while (mask_ && Inside(position) && !mask_[position]);
  return position;
}

bool Walk::Next(Chunk& chunk) {
  Index size = chunk.starts[0] = 0;
  chunk.number = chunks_++;
  chunk.steps_before = walked_;
  for (chunk.steps = 0; !(chunk.is_last = walked_ == rows_[0].length); ++walked_) {
    const Index step = unwind_ ? rows_[0].length - 1 - walked_ : walked_;
    while (active_ < count_ && rows_[active_].length > step) ++active_;
    while (rows_[active_ - 1].length <= step) --active_;
    if (size + active_ > capacity_) break;
    for (Index n = 0; n < active_; ++n) {
      const Index here = cursors_[n], next = cursors_[n] = NextReal(here);
      Slot slot = unwind_ ? Slot{here, next} : Slot{next, here};
      // A caller who overwrites the mask during the call may get nonsense, but never a crash.
      if (!Inside(slot.position)) slot.position = rows_[n].row;
      if (step == 0 || !Inside(slot.previous)) slot.previous = Slot::kInitial;
      // A flag cuts a step off from the one before it in time, whichever way the run goes.
      const Index later = reversed_ ? slot.previous : slot.position;
      if (resets_ && later >= 0 && resets_[later]) slot.previous = Slot::kCleared;
      chunk.slots[size++] = slot;
    }
    chunk.starts[++chunk.steps] = size;
  }
  return chunk.steps > 0;
}

}  // namespace jseq
