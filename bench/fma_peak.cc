// Prints the float32 GFLOP/s that THREADS threads reach on multiply-adds alone, and the vector
// width in bits. Usage: fma_peak THREADS
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <vector>

namespace {

// Enough independent chains to hide the latency of every FMA unit, yet all in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif
constexpr int kSteps = 4096;  // between looks at the clock
constexpr int kWindows = 20;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Clock = std::chrono::steady_clock;

// Returns the number of operations done between the two times.
double Burn(Clock::time_point start, Clock::time_point stop) {
  volatile float opaque = 1e-3f;  // keeps the compiler from folding the arithmetic
  while (Clock::now() < start) {
  }
  double operations = 0;
  while (Clock::now() < stop) {
    const Vector factor = Vector{} - opaque;
    Vector chains[kChains];
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = Vector{} + opaque;
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
      for (int i = 0; i < kChains; ++i) chains[i] += chains[i] * factor;
    }
    Vector total{};
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) total += chains[i];
    [[maybe_unused]] volatile Vector sink = total;
    operations += 2.0 * kLanes * kChains * kSteps;
  }
  return operations;
}

}  // namespace

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::max(1, std::atoi(argv[1])) : 1;
  const auto window = std::chrono::milliseconds(10);
  double best = 0;
  for (int round = 0; round < kWindows; ++round) {
    const auto start = Clock::now() + window / 2;  // time for every thread to start
    std::vector<double> operations(count);
    std::vector<std::thread> threads;
    for (double& done : operations) {
      threads.emplace_back([&done, start, window] { done = Burn(start, start + window); });
    }
    for (std::thread& thread : threads) thread.join();
    best = std::max(best, std::accumulate(operations.begin(), operations.end(), 0.0));
  }
  const double seconds = std::chrono::duration<double>(window).count();
  std::printf("%f %d\n", best / seconds / 1e9, kLanes * 32);
}
