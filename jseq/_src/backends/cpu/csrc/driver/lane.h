// The one driver. It takes a lane's rows through time a chunk at a time, works ahead on a spare
// thread, zeroes masked steps and sums the lanes' totals. A cell is what it calls for each chunk.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/sequences.h"
#include "runtime/team.h"

namespace jseq {

struct Call {
  const Routines& routines;
  const Plan& plan;
  const Timeline& timeline;
};

// Who does a piece of work: the whole team, or one member while the other is at something else.
struct Workers {
  Team* team;
  int first;  // the member that runs part 0

  template <class F>
  void Run(const F& work) const {
    team ? team->Run(work) : work(0);
  }
};

// One direction of one group of rows.
class alignas(128) Lane {
 public:
  // Makes a call's lanes of type L, and runs them.
  template <class L, class... Arguments>
  static void RunAll(const Call& call, const Threads& threads, const Arguments&... arguments) {
    const int count = call.timeline.directions * call.plan.row_groups;
    std::vector<L> lanes;
    std::vector<Lane*> all;
    lanes.reserve(count);
    for (int n = 0; n < count; ++n) all.push_back(&lanes.emplace_back(call, n, arguments...));
    RunAll(call, threads, all);
  }

 protected:
  Lane(const Call& call, int index)
      : routines_(call.routines),
        plan_(call.plan),
        timeline_(call.timeline),
        direction_(index / call.plan.row_groups),
        group_(index % call.plan.row_groups) {}

  virtual void Carve(Workspace& workspace) = 0;
  virtual void StartPass(Workers) {}
  // With `Plan::works_ahead`, one member runs a chunk's steps while the other closes the chunk
  // before and opens the next. So what they hand on is kept once for each `Chunk::side`.
  virtual void Open(Workers, const Chunk&) {}
  virtual void RunSteps(Workers, const Chunk&) = 0;
  virtual void Close(Workers, const Chunk&) {}
  virtual void FinishPass(Workers) {}

  // Declares an array with a row for each position. The sizes are in bytes.
  void Writes(void* first, Index stride, Index width, bool zeroed_if_masked) {
    if (first) outputs_.push_back({first, stride, width, zeroed_if_masked});
  }
  // Where this lane, or one of its members, adds up its share of `result`. That starts as zeros,
  // unless `by_chunks`: then the first chunk to be closed overwrites it.
  float* TakeTotal(Workspace& workspace, float* result, Index size, bool by_chunks, int member = 0);
  float* Scratch(int member) const { return scratch_ + member * kScratchSize; }
  int sides() const { return 1 + plan_.works_ahead; }

  const Routines& routines_;
  const Plan& plan_;
  const Timeline& timeline_;
  const int direction_, group_;
  bool unwinds_ = false;  // from the run's last step to its first
  const Sequence* rows_;  // of this pass
  Index row_count_;
  alignas(128) Walk walk_;
  bool has_closed_ = false;  // any chunk
  Chunk chunks_[2];

 private:
  struct Output {
    void* first;
    Index stride, width;
    bool zeroed_if_masked;
  };
  struct Total {
    float *own, *result;
    Index size;
    bool by_chunks;
  };

  static void RunAll(const Call& call, const Threads& threads, const std::vector<Lane*>& lanes);
  void Run(const Sequences& sequences, Team& team);
  void RunPass(Team& team);
  void ZeroMasked(Range times) const;

  std::vector<Output> outputs_;
  std::vector<Total> summed_;
  float* scratch_;
};

}  // namespace jseq
