#include "driver/lane.h"

#include <chrono>
#include <cstring>

namespace jseq {

using Clock = std::chrono::steady_clock;
// The latest streak of calls, with pauses so short that the pool's threads spin through them.
static std::atomic<Clock::time_point> streak_began{Clock::time_point{}}, streak_ended{Clock::now()};
constexpr std::chrono::microseconds kLongestPause{100}, kStreakWorthWaking{200};

void Lane::RunAll(const Call& call, const Threads& threads, const std::vector<Lane*>& lanes) {
  Sequences sequences;
  const Workspace memory([&](Workspace& workspace) {
    sequences.Carve(workspace, call.timeline);
    for (Lane* lane : lanes) {
      lane->walk_.Carve(workspace, call.plan);
      for (int side = 0; side < lane->sides(); ++side) {
        lane->chunks_[side].side = side;
        lane->chunks_[side].slots = workspace.Take<Slot>(call.plan.chunk_slots);
        lane->chunks_[side].starts = workspace.Take<Index>(call.plan.chunk_slots + 1);
      }
      lane->scratch_ = workspace.Take<float>(call.plan.TeamSize() * kScratchSize);
      lane->summed_.clear();
      lane->Carve(workspace);
    }
  });
  const Index positions = call.timeline.steps * call.timeline.rows;
  Index summed = 0;
  for (const Lane* lane : lanes) {
    for (const Output& out : lane->outputs_) {
      if (lane->group_ == 0) AdviseHugePages(out.first, (positions - 1) * out.stride + out.width);
    }
    for (const Total& total : lane->summed_) {
      if (total.own == total.result) AdviseHugePages(total.result, sizeof(float) * total.size);
      if (total.own != total.result) summed += total.size;
    }
  }
  sequences.Deal(call.timeline, call.plan.row_groups);
  const auto run = [&](int index, Team& team) { lanes[index]->Run(sequences, team); };
  const auto now = Clock::now();
  if (now - streak_ended.load() > kLongestPause) streak_began = now;
  // The plan stays the same, and so do the results' bits.
  const bool is_alone = call.plan.is_brief && now - streak_began.load() < kStreakWorthWaking;
  RunLanes(is_alone ? Threads{} : threads, lanes.size(), call.plan.TeamSize(), std::cref(run));
  streak_ended = Clock::now();
  if (summed == 0) return;
  const int shares = SummingThreads(summed, threads.count);
  RunLanes(threads, shares, 1, [&](int share, Team&) {
    for (const Lane* lane : lanes) {  // always in one order
      for (const auto [own, result, size, _] : lane->summed_) {
        const Range part = Share(own == result ? 0 : size, shares, share, kStrip);
        call.routines.add_rows({own + part.begin}, 1, part.size(), result + part.begin);
      }
    }
  });
}

float* Lane::TakeTotal(Workspace& workspace, float* result, Index size, bool by_chunks,
                       int member) {
  if (!result) return nullptr;
  // A direction's first lane sums straight into the result.
  float* own = group_ || member ? workspace.Take<float>(size) : result;
  summed_.push_back({own, result, size, by_chunks});
  return own;
}

void Lane::Run(const Sequences& sequences, Team& team) {
  const auto clear_totals = [&](bool by_chunks) {
    for (const Total& total : summed_) {
      if (total.by_chunks == by_chunks) std::fill_n(total.own, total.size, 0.f);
    }
  };
  clear_totals(false);
  Index left;
  for (rows_ = sequences.Group(group_, left); left > 0; rows_ += row_count_, left -= row_count_) {
    row_count_ = std::min(plan_.pass_rows, left);
    RunPass(team);
  }
  if (!has_closed_) clear_totals(true);
}

void Lane::RunPass(Team& team) {
  if (timeline_.mask) {
    team.Run([&](int member) { ZeroMasked(Share(timeline_.steps, team.size(), member)); });
  }
  const Workers workers{plan_.works_ahead ? nullptr : &team, 0};
  StartPass(workers);
  walk_.Start(timeline_, direction_, unwinds_, rows_, row_count_);
  const auto move_on = [&](Workers workers, Chunk& chunk) {
    if (chunk.steps) Close(workers, chunk), has_closed_ = true;
    if (walk_.Next(chunk)) Open(workers, chunk);
  };
  Chunk *now = chunks_, *other = chunks_ + plan_.works_ahead;
  now->steps = other->steps = 0;
  for (move_on(workers, *now); now->steps; std::swap(now, other)) {
    if (plan_.works_ahead) {
      team.Run([&](int n) { n ? move_on({nullptr, 1}, *other) : RunSteps(workers, *now); });
    } else {
      RunSteps(workers, *now);
      move_on(workers, *now);
    }
  }
  move_on(workers, *other);
  FinishPass(workers);
}

void Lane::ZeroMasked(Range times) const {
  for (const auto [first, stride, width, zeroed] : outputs_) {
    for (Index t = times.begin; zeroed && t < times.end; ++t) {
      for (Index n = row_count_ - 1; n >= 0 && rows_[n].length < timeline_.steps; --n) {
        const Index at = t * timeline_.rows + rows_[n].row;
        if (!timeline_.mask[at]) std::memset(static_cast<char*>(first) + at * stride, 0, width);
      }
    }
  }
}

}  // namespace jseq
