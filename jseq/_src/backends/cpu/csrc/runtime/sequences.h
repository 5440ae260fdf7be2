// Which steps of which rows exist, and in what order they run. Masks and resets end here.
//
// Masked steps are squeezed out: step s of a row is its s-th real step in the direction of the run.
// Rows are sorted longest first, so those that have a step s are always the first few.
#pragma once

#include <algorithm>

#include "runtime/plan.h"
#include "runtime/workspace.h"

namespace jseq {

// One real step of one row.
struct Slot {
  static constexpr Index kInitial = -1, kCleared = -2;

  Index position;  // t * B + row
  Index previous;  // the position whose state it starts from, or one of the above
};

struct Sequence {
  Index row, length;
};

// The rows of a call, dealt out to lanes so that each gets an equal share of the real steps.
class Sequences {
 public:
  void Carve(Workspace& workspace, const Timeline& timeline);
  void Deal(const Timeline& timeline, int groups);

  // Sorted longest first.
  const Sequence* Group(int group, Index& count) const;

 private:
  Sequence *sorted_, *dealt_;
  Index rows_;
  int groups_;
};

// Some steps of a few rows. Slot n of a step belongs to the walk's row n.
struct alignas(128) Chunk {
  Slot* slots;
  Index* starts;  // of each step, and of what would be the next
  Index steps = 0;
  Index number, steps_before;  // of the walk's earlier chunks
  bool is_last;
  int side;  // which of a lane's two it is

  Index size() const { return starts[steps]; }
  Range Step(Index step) const { return {starts[step], starts[step + 1]}; }
  // The position of a slot that comes a little after slot `n`, whose memory is worth fetching.
  Index PositionAfter(Index n, bool backwards = false) const {
    constexpr Index kAhead = 4;  // even a narrow cell takes a memory latency over this many
    return slots[std::clamp<Index>(backwards ? n - kAhead : n + kAhead, 0, size() - 1)].position;
  }
};

// Takes a few rows through time, a chunk of steps at a time, in memory that does not grow with T.
class Walk {
 public:
  void Carve(Workspace& workspace, const Plan& plan);
  // With `unwind`, from the run's last step to its first.
  void Start(const Timeline& timeline, int direction, bool unwind, const Sequence* rows,
             Index count);
  // Writes the next chunk, which has no steps at the walk's end. Returns whether it has any.
  bool Next(Chunk& chunk);

  // After a whole walk forwards, the position of row n's last real step. Negative if it has none.
  Index LastPosition(Index n) const { return Inside(cursors_[n]) ? cursors_[n] : -1; }

 private:
  bool Inside(Index position) const { return 0 <= position && position < positions_; }
  Index NextReal(Index position) const;

  const uint8_t *mask_, *resets_;
  const Sequence* rows_;
  Index* cursors_;
  Index capacity_, positions_, stride_, count_, active_, walked_, chunks_;
  bool reversed_, unwind_;
};

}  // namespace jseq
