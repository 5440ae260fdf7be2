#include "dispatch.h"

#include <algorithm>
#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "runtime/plan.h"
#include "runtime/quota.h"

namespace jseq {

namespace baseline {
extern const Routines kRoutines, kWithInt8Dots;
}
#if defined(__x86_64__)
namespace avx2 {
extern const Routines kRoutines;
}
namespace avx512 {
extern const Routines kRoutines, kWithInt8Dots, kWithDots;
}

// GCC 9's __builtin_cpu_supports does not know this feature.
static bool HasAvx512Bf16() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & (1u << 5));
}
#endif

std::vector<const Routines*> SupportedRoutines() {
  std::vector<const Routines*> supported;
#if defined(__x86_64__)
  // These also ask whether the system saves the registers. Every CPU with AVX2 has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    // The bfloat16 dot products have been timed, and found faster, only on AMD's CPUs.
    const bool has_dots = has_vnni && HasAvx512Bf16();
    if (has_dots && __builtin_cpu_is("amd")) supported.push_back(&avx512::kWithDots);
    if (has_vnni) supported.push_back(&avx512::kWithInt8Dots);
    supported.push_back(&avx512::kRoutines);
    if (has_dots && !__builtin_cpu_is("amd")) supported.push_back(&avx512::kWithDots);
  }
  if (avx2) supported.push_back(&avx2::kRoutines);
#elif defined(__ARM_FEATURE_DOTPROD)
  supported.push_back(&baseline::kWithInt8Dots);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&baseline::kWithInt8Dots);
#endif
  supported.push_back(&baseline::kRoutines);
  return supported;
}

namespace {

Settings ReadSettings() {
  constexpr long kMostThreads = 1024;
  const auto supported = SupportedRoutines();
  Settings settings{supported.front(), 0, QuotaCores(), ""};
  if (const char* isa = std::getenv("JSEQ_ISA"); isa && *isa) {
    std::string names;
    for (const Routines* routines : supported) {
      if (isa == std::string(routines->isa)) settings.routines = routines;
      names += (names.empty() ? "" : ", ") + std::string(routines->isa);
    }
    if (isa != std::string(settings.routines->isa)) {
      settings.error = "JSEQ_ISA must be one that this CPU has (" + names + "), got '" + isa + "'.";
    }
  }
  if (const char* text = std::getenv("JSEQ_NUM_THREADS"); text && *text) {
    char* end;
    const long count = std::strtol(text, &end, 10);
    if (*end || count < 1 || count > kMostThreads) {
      settings.error = "JSEQ_NUM_THREADS must be a number from 1 to " +
                       std::to_string(kMostThreads) + ", got '" + text + "'.";
    } else {
      settings.threads = static_cast<int>(count);
    }
  }
  return settings;
}

}  // namespace

int Settings::ThreadsFor(Index pool_size) const {
  if (threads) return threads;
  // Threads spin while they wait, so any beyond the quota would use it up and stall the rest.
  return static_cast<int>(
      std::max<Index>(quota ? std::min<Index>(pool_size, quota) : pool_size, 1));
}

const Settings& GetSettings() {
  // Never destroyed, since a call may still be running while the process exits.
  static const Settings* const settings = new Settings(ReadSettings());
  return *settings;
}

void Forward(const Layer& layer, const Outputs& outputs, const Threads& threads) {
  const Routines& routines = *GetSettings().routines;
  RunForward(routines, PlanForward(routines, layer, threads.count), layer, outputs, threads);
}

void Backward(const Layer& layer, const Cotangents& cotangents, const Gradients& gradients,
              const Threads& threads) {
  RunBackward(*GetSettings().routines, PlanBackward(layer, threads.count), layer, cotangents,
              gradients, threads);
}

void Replay(const Layer& layer, const float* const (&gates)[2], float* const (&states)[2],
            const Threads& threads) {
  RunReplay(*GetSettings().routines, PlanBackward(layer, threads.count), layer, gates, states,
            threads);
}

void Interpret(const Interpreted& call, const Threads& threads) {
  const Routines& routines = *GetSettings().routines;
  RunInterpreted(routines, PlanInterpreted(routines, call, threads.count), call, threads);
}

}  // namespace jseq
