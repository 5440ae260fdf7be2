// Sharing work between threads that may arrive late or never.
//
// A call's work is divided into lanes, which need nothing from each other. Whichever thread claims
// a lane leads it, and hands out its work in rounds of `Team::size()` parts. Any thread of the team
// may claim any part, and nobody waits for work that is not already claimed.
#pragma once

#include <atomic>
#include <memory>

#include "kernel_api.h"

namespace jseq {

class Team {
 public:
  explicit Team(int size);

  int size() const { return size_; }

  // For the leader: calls `work(part)` for every part, and returns when all are done.
  template <class F>
  void Run(const F& work) {
    if (size_ == 1) return work(0);
    Lead([](const void* work, int part) { (*static_cast<const F*>(work))(part); }, &work);
  }

  // For the other threads: helps until `Dismiss`. Each prefers its own part, whose data it has
  // in cache.
  void Follow(int own_part);
  void Dismiss();

 private:
  using Work = void (*)(const void*, int);
  // Two cache lines, which Intel's CPUs fetch together and which Apple's have as one.
  static constexpr int kApart = 128;
  struct Part {
    alignas(kApart) std::atomic<Index> claimed{0};  // the last round in which it was claimed
    alignas(kApart) std::atomic<Index> done{0};
  };

  void Lead(Work work, const void* context);
  void ClaimParts(Index round, int own_part);

  const int size_;
  const std::unique_ptr<Part[]> parts_;
  alignas(kApart) std::atomic<Index> round_{0};
  // Read only after a successful claim, while the leader cannot move on.
  Work work_ = nullptr;
  const void* context_ = nullptr;
};

// Calls `lead(lane, team)` once for each lane, with subnormal numbers flushed to zero, and returns
// when all are done. `lead` must not throw.
void RunLanes(const Threads& threads, int lanes, int team_size,
              const std::function<void(int, Team&)>& lead);

}  // namespace jseq
