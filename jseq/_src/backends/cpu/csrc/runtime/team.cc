#include "runtime/team.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jseq {
namespace {

constexpr Index kDismissed = -1;

// Vanishing gradients are subnormal, and arithmetic on those can be a hundred times slower.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }  // FTZ and DAZ
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    Set(saved_ | uint64_t{1} << 24);  // FZ
  }
  ~FlushSubnormals() { Set(saved_); }

 private:
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  uint64_t saved_;
#else
  FlushSubnormals() {}
#endif
};

void Pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` is a no-op on cores without SMT, such as Graviton's.
#endif
}

// Most waits are far shorter than a system call, so spin. After a while the thread that we wait
// for may need this very core, so offer it.
template <class F>
void WaitUntil(const F& ready) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kSpinTime = std::chrono::microseconds(50);
  for (Clock::time_point start{};;) {
    for (int spin = 0; spin < 64; ++spin) {
      if (ready()) return;
      Pause();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > kSpinTime) std::this_thread::yield();
  }
}

// What a call's threads share. A thread that starts after the call has returned keeps this alive,
// finds nothing to claim, and so never touches `lead`.
struct Crew {
  const std::function<void(int, Team&)>* lead;
  std::deque<Team> teams;
  std::atomic<int> next_lane{0}, next_follower{0}, finished{0};

  void Work() {
    const FlushSubnormals mode;
    const int lanes = static_cast<int>(teams.size());
    for (int lane; (lane = next_lane++) < lanes; ++finished) {
      (*lead)(lane, teams[lane]);
      teams[lane].Dismiss();
    }
    if (const int places = teams[0].size() - 1) {
      const int ticket = next_follower++;
      teams[ticket % lanes].Follow(1 + ticket / lanes % places);
    }
  }
};

}  // namespace

Team::Team(int size) : size_(size), parts_(size > 1 ? new Part[size] : nullptr) {}

void Team::Lead(Work work, const void* context) {
  work_ = work;
  context_ = context;
  const Index round = round_.load(std::memory_order_relaxed) + 1;
  round_.store(round, std::memory_order_release);
  work(context, 0);
  ClaimParts(round, 1);
  for (int part = 1; part < size_; ++part) {
    WaitUntil([&] { return parts_[part].done.load(std::memory_order_acquire) == round; });
  }
}

// Part 0 is the leader's alone.
void Team::ClaimParts(Index round, int own_part) {
  for (int n = 1, index = own_part; n < size_; ++n, index = index + 1 < size_ ? index + 1 : 1) {
    Part& part = parts_[index];
    Index last = round - 1;
    if (part.claimed.load(std::memory_order_relaxed) == last &&
        part.claimed.compare_exchange_strong(last, round, std::memory_order_relaxed)) {
      work_(context_, index);
      part.done.store(round, std::memory_order_release);
    }
  }
}

void Team::Follow(int own_part) {
  for (Index seen = 0, round;; seen = round) {
    WaitUntil([&] { return (round = round_.load(std::memory_order_acquire)) != seen; });
    if (round == kDismissed) return;
    ClaimParts(round, own_part);
  }
}

void Team::Dismiss() { round_.store(kDismissed, std::memory_order_release); }

void RunLanes(const Threads& threads, int lanes, int team_size,
              const std::function<void(int, Team&)>& lead) {
  const int workers = std::min(threads.count, lanes * team_size);
  if (workers <= 1) {
    const FlushSubnormals mode;
    Team team(team_size);
    for (int lane = 0; lane < lanes; ++lane) lead(lane, team);
    return;
  }

  const auto crew = std::make_shared<Crew>();
  crew->lead = &lead;
  for (int lane = 0; lane < lanes; ++lane) crew->teams.emplace_back(team_size);
  try {
    for (int worker = 1; worker < workers; ++worker) threads.spawn([crew] { crew->Work(); });
  } catch (...) {
    // Others may be at work already, so go on with fewer.
  }
  crew->Work();
  WaitUntil([&] { return crew->finished == lanes; });
}

}  // namespace jseq
