// Runs each thread of a team as a fiber, in a seeded random order. Blocks stall, and their messages
// arrive late and out of order. Shared memory starts as NaN and has its exact size.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "hardware.h"

uint2 threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned kThreads = 256;
constexpr size_t kStack = (1 << 16) + 320;  // so that the stacks' tops spread over the cache
constexpr int kMostIdleRounds = 2000;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

// Results alternate between two sets, so that one meeting is enough for each exchange.
struct Warp {
  Barrier all, halves[2];
  uint4 a[32];
  uint2 b[32];
  float product[2][8][16];  // transposed
  unsigned words[2][32];
};

struct Block {
  std::vector<char> shared;
  Barrier all;
  Warp warps[kThreads / 32];
};

struct Fiber {
  void* place[5];
  std::unique_ptr<char[]> stack{new char[kStack]};
  unsigned thread, block, products, maxima, seen;
  const Barrier* waits;
  bool done;
};

struct Store {
  unsigned *to, value;
};

const std::vector<float> kHalves = [] {
  std::vector<float> table(1 << 16);
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    table[bits] = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                 : std::ldexp(float(fraction), -24);
    table[bits | 1 << 15] = -table[bits];
  }
  return table;
}();

void* scheduler[5];
Fiber* fiber;
std::vector<Block> blocks;
std::vector<Store> in_flight;
Barrier cluster;
void (*body)(void**);
void** body_arguments;
bool trapped;
int idle_rounds;

// Unlike swapcontext, this makes no system call. Its callers must not look at what registers it
// uses.
__attribute__((noipa)) void Jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) void Switch(void** from, void** to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

void Serve() {
  for (;;) {
    Yield();
    body(body_arguments);
    fiber->done = true;
  }
}

// Leaves `fiber` waiting in `Serve` for a kernel to run.
__attribute__((noipa)) void Start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack.get(), 0, kStack};
  makecontext(&context, Serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void Meet(Barrier& barrier, unsigned threads) {
  if (++barrier.arrived == threads) {
    barrier = {0, barrier.generation + 1};
    idle_rounds = 0;
    return;
  }
  fiber->waits = &barrier, fiber->seen = barrier.generation;
  Yield();
}

Warp& ThisWarp() { return blocks[blockIdx.x].warps[threadIdx.x / 32]; }

template <class F>
void Deliver(const F& is_due) {
  const auto land = [&](Store store) { return is_due() && (*store.to = store.value, true); };
  in_flight.erase(std::remove_if(in_flight.begin(), in_flight.end(), land), in_flight.end());
}

bool RunTeam(std::vector<Fiber*> alive, std::minstd_rand& random) {
  std::shuffle(alive.begin(), alive.end(), random);
  unsigned stalled = 0;
  for (int round = 0; !alive.empty(); ++round) {
    if (trapped || ++idle_rounds > kMostIdleRounds) return false;
    if (round % 8 == 0) stalled = random() % (2 * blocks.size());
    if (random() % 2) std::reverse(alive.begin(), alive.end());
    for (Fiber* next : alive) {
      if (next->block == stalled && blocks.size() > 1) continue;
      if (next->waits && next->waits->generation == next->seen) continue;
      fiber = next, next->waits = nullptr, blockIdx.x = next->block, threadIdx.x = next->thread;
      Switch(scheduler, next->place);
    }
    Deliver([&] { return random() % 4 > 0; });
    const auto is_done = [](Fiber* one) { return one->done; };
    alive.erase(std::remove_if(alive.begin(), alive.end(), is_done), alive.end());
  }
  return true;
}

}  // namespace

bool Emulate(void (*run_thread)(void**), void** arguments, uint2 grid, size_t shared_bytes) {
  static std::vector<std::unique_ptr<Fiber>> pool;
  static std::minstd_rand random;
  while (pool.size() < grid.x * kThreads) {
    fiber = pool.emplace_back(new Fiber).get();
    Start();
  }
  body = run_thread, body_arguments = arguments, gridDim = grid, trapped = false;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    blocks.assign(grid.x, Block{std::vector<char>(shared_bytes, -1), {}, {}});
    cluster = {}, idle_rounds = 0;
    std::vector<Fiber*> team;
    for (unsigned n = 0; n < grid.x * kThreads; ++n) {
      Fiber& one = *team.emplace_back(pool[n].get());
      one.thread = n % kThreads, one.block = n / kThreads;
      one.products = one.maxima = 0, one.waits = nullptr, one.done = false;
    }
    const bool finished = RunTeam(team, random);
    in_flight.clear();
    if (!finished) return pool.clear(), false;
  }
  return true;
}

void Yield() { Switch(fiber->place, scheduler); }
char* SharedMemoryOf(int block) { return blocks.at(block).shared.data(); }
char* SharedMemory() { return SharedMemoryOf(blockIdx.x); }
void StoreLate(unsigned* p, unsigned v) { in_flight.push_back({p, v}); }
void __syncthreads() { Meet(blocks[blockIdx.x].all, kThreads); }
void __trap() { trapped = true, Yield(); }

void SyncCluster() {
  Deliver([] { return true; });
  Meet(cluster, kThreads * gridDim.x);
}

unsigned MaxOverHalfWarp(unsigned v) {
  const unsigned lane = threadIdx.x % 32;
  unsigned* words = ThisWarp().words[fiber->maxima++ % 2];
  words[lane] = v;
  Meet(ThisWarp().halves[lane / 16], 16);
  return *std::max_element(words + lane / 16 * 16, words + lane / 16 * 16 + 16);
}

// As in the PTX manual, lane 4g + q holds, of a: rows g and g + 8, columns 2q, 2q + 1 and 8 further
// on; of b: those rows of column g; of d: rows g and g + 8, columns 2q and 2q + 1.
void Mma(float (&d)[4], const uint4& a, const uint2& b) {
  const unsigned lane = threadIdx.x % 32;
  Warp& warp = ThisWarp();
  auto& product = warp.product[fiber->products++ % 2];
  warp.a[lane] = a, warp.b[lane] = b;
  if (warp.all.arrived == 31) {  // The last to arrive multiplies for all.
    float left[16][16], right[8][16];
    for (int n = 0; n < 64; ++n) {
      const int g = n / 8, k = n % 8, shift = n % 2 * 16;
      const uint4 from_a = warp.a[n / 2];
      const uint2 from_b = warp.b[n / 2];
      left[k][g] = FromHalf(from_a.x >> shift), left[k][g + 8] = FromHalf(from_a.y >> shift);
      left[k + 8][g] = FromHalf(from_a.z >> shift),
               left[k + 8][g + 8] = FromHalf(from_a.w >> shift);
      right[g][k] = FromHalf(from_b.x >> shift), right[g][k + 8] = FromHalf(from_b.y >> shift);
    }
    for (int column = 0; column < 8; ++column) {
      float sums[16] = {};
      for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 16
        for (int row = 0; row < 16; ++row) sums[row] += left[k][row] * right[column][k];
      }
      std::copy_n(sums, 16, product[column]);
    }
  }
  Meet(warp.all, 32);
  for (int n = 0; n < 4; ++n) d[n] += product[lane % 4 * 2 + n % 2][lane / 4 + n / 2 * 8];
}

float FromHalf(unsigned short v) { return kHalves[v]; }

unsigned short ToHalf(float v) {
  const unsigned sign = __float_as_uint(v) >> 16 & 0x8000, bits = __float_as_uint(std::fabs(v));
  if (v != v) return 0x7fff;
  if (std::fabs(v) >= 65520) return sign | 0x7c00;
  // A float at 0.5 has the spacing of the subnormal halves, so the sum rounds as they do.
  if (std::fabs(v) < 0x1p-14f) return sign | (__float_as_uint(std::fabs(v) + 0.5f) & 0x7ff);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
