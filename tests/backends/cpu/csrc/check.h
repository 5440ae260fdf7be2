// What the tests of the standard cells and of the interpreter share.
#pragma once

#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "runtime/plan.h"

namespace jseq {

using Floats = std::vector<float>;

inline std::mt19937 generator;
inline std::string current_case;

inline Index Between(Index low, Index high) { return low + generator() % (high - low + 1); }
inline bool Chance(int percent) { return Between(0, 99) < percent; }

inline void Require(bool condition, const std::string& what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s in %s\n", what.c_str(), current_case.c_str());
  tcdrain(STDERR_FILENO);  // Under Bochs the machine stops with this process.
  std::exit(1);
}

// Eight significant bits, which every dtype holds exactly.
inline Floats Random(Index size, double scale = 1) {
  const int exponent = std::ilogb(scale) - 7;
  Floats values(size);
  for (float& value : values) value = std::ldexp(static_cast<float>(Between(-255, 255)), exponent);
  return values;
}

inline void RequireSubnormals() {
  volatile float smallest_normal = 0x1p-126f;
  volatile float subnormal = smallest_normal / 4;
  Require(subnormal * 4 == smallest_normal, "the thread's floating-point mode");
}

// Starts tasks on time, late, on the caller's thread, or only after the call is over.
class UnreliablePool {
 public:
  explicit UnreliablePool(int count) {
    threads.count = count;
    threads.spawn = [this](std::function<void()> task) {
      if (Chance(5)) return task();
      if (Chance(10)) return postponed_.push_back(task);
      const std::chrono::microseconds delay(Chance(30) ? Between(0, 500) : 0);
      running_.emplace_back([=] {
        std::fesetenv(FE_DFL_ENV);  // A new thread inherits the mode of the one that made it.
        std::this_thread::sleep_for(delay);
        task();
        RequireSubnormals();
      });
    };
  }
  ~UnreliablePool() {
    for (auto& task : postponed_) task();
    for (auto& thread : running_) thread.join();
    RequireSubnormals();
  }

  Threads threads;

 private:
  std::vector<std::function<void()>> postponed_;
  std::vector<std::thread> running_;
};

// Either what the planner chooses, or any other plan.
inline Plan SomePlan(Plan chosen, Index rows, Index width) {
  if (Chance(30)) return chosen;
  Plan plan{};
  plan.row_groups = Between(1, std::min<Index>(rows, 4));
  plan.parts = Between(1, CeilDiv(width, kStrip));
  plan.pass_rows = Between(1, rows);
  plan.chunk_slots = plan.pass_rows + Between(0, Chance(70) ? 40 : 400);
  plan.keep_input = Chance(50);
  plan.keep_recurrent = Chance(50);
  plan.keep_halves = Chance(50);
  return plan;
}

// In check_products.cc.
void CheckRandomProduct(const Routines& routines);
void CheckNarrowing(const Routines& routines);
// In check_int8.cc.
void CheckRandomInt8(const Routines& routines);
// In check_quota.cc.
void CheckQuota();
// In check_programs.cc.
void CheckRandomProgram(const Routines& routines);

}  // namespace jseq
