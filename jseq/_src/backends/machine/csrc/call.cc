// XLA's handlers that run given machine code. call.py lists their attributes.
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <new>

#include "handlers.h"
#include "runtime/team.h"
#include "runtime/workspace.h"

#if defined(__APPLE__)
extern "C" double lgamma_r(double, int*);  // Its header hides this without _REENTRANT.
#endif

namespace jseq {
namespace {

double LogGamma(double x) {
  int sign;  // lgamma would write it to a global.
  return lgamma_r(x, &sign);
}

// In the order of ir.LIBRARY.
const struct Library {
  using Unary = double (*)(double);
  Unary sin = std::sin, cos = std::cos, tan = std::tan;
  double (*fmod)(double, double) = std::fmod;
  Unary lgamma = LogGamma, erf = std::erf, erfc = std::erfc;
  Unary log = std::log;
  double (*pow)(double, double) = std::pow;
  float (*powf)(float, float) = std::pow;
} kLibrary{};

// XLA destroys it with the program that holds the call.
struct Loaded {
  static inline ffi::TypeId id{};
  void* code = MAP_FAILED;
  size_t size = 0;
  Index tasks = 0, threads = 1, scratch_bytes = 0;

  ~Loaded() {
    if (code != MAP_FAILED) munmap(code, size);
  }
};

bool CanRun(std::string_view isa) {
#if defined(__aarch64__)
  return isa == "neon";
#else
  const auto all = SupportedRoutines();
  return std::any_of(all.begin(), all.end(), [&](const Routines* one) { return isa == one->isa; });
#endif
}

ffi::ErrorOr<std::unique_ptr<Loaded>> Load(ffi::RemainingArgs, ffi::RemainingRets,
                                           std::string_view code, std::string_view isa,
                                           int64_t tasks, int64_t threads, int64_t scratch_bytes) {
  const auto failure = [](ffi::ErrorCode kind, const std::string& text) {
    return ffi::Unexpected(ffi::Error(kind, "jseq: " + text));
  };
  if (!CanRun(isa)) {
    return failure(ffi::ErrorCode::kFailedPrecondition,
                   "this program was compiled for " + std::string(isa) +
                       ", which this CPU lacks. Trace and compile it again on this machine.");
  }
  // The bound keeps the sum over threads from overflowing.
  if (tasks < 0 || threads < 1 || scratch_bytes < 0 || scratch_bytes > Index{1} << 48) {
    return failure(ffi::ErrorCode::kInvalidArgument, "tasks, threads or scratch is out of range");
  }
  std::unique_ptr<Loaded> loaded(
      new Loaded{mmap(nullptr, code.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0),
                 code.size(), tasks, std::min(threads, tasks), scratch_bytes});
  // Never writable and executable at once, which macOS forbids.
  if (loaded->code != MAP_FAILED) std::memcpy(loaded->code, code.data(), code.size());
  if (loaded->code == MAP_FAILED || mprotect(loaded->code, code.size(), PROT_READ | PROT_EXEC)) {
    return failure(ffi::ErrorCode::kResourceExhausted,
                   std::string("no executable memory: ") + std::strerror(errno));
  }
  char* const begin = static_cast<char*>(loaded->code);
  __builtin___clear_cache(begin, begin + code.size());
  return loaded;
}

void Run(ffi::ThreadPool pool, Loaded* loaded, ffi::RemainingArgs operands,
         ffi::RemainingRets results) {
  Threads threads = loaded->threads > 1 ? ThreadsOf(pool) : Threads{};
  threads.count = std::clamp<Index>(loaded->threads, 1, threads.count);
  const Index stride = (loaded->scratch_bytes + 127) / 128 * 128;  // Threads share no cache line.
  void** buffers;
  char* scratch;
  std::atomic<Index>* next;  // task of each thread's share
  const Workspace workspace([&](Workspace& pieces) {
    buffers = pieces.Take<void*>(operands.size() + results.size());
    next = pieces.Take<std::atomic<Index>>(threads.count);
    scratch = pieces.Take<char>(stride * threads.count);
  });
  for (size_t n = 0; n < operands.size(); ++n) {
    buffers[n] = operands.get<ffi::AnyBuffer>(n)->untyped_data();
  }
  for (size_t n = 0; n < results.size(); ++n) {
    auto result = *results.get<ffi::AnyBuffer>(n);
    buffers[operands.size() + n] = result->untyped_data();
    AdviseHugePages(result->untyped_data(), result->size_bytes());
  }
  const auto entry = reinterpret_cast<void (*)(void**, Index, void*, const Library*)>(loaded->code);
  // Each thread starts on its own share, and so finds in its cache the tape that it wrote earlier.
  const Index each = (loaded->tasks + threads.count - 1) / threads.count;
  for (int n = 0; n < threads.count; ++n) new (next + n) std::atomic<Index>(n * each);
  const auto work = [&](int lane, Team&) {
    for (int n = 0; n < threads.count; ++n) {
      const int share = (lane + n) % threads.count;
      for (Index task; (task = next[share]++) < std::min((share + 1) * each, loaded->tasks);) {
        entry(buffers, task, scratch + lane * stride, &kLibrary);
      }
    }
  };
  RunLanes(threads, threads.count, 1, std::cref(work));  // A copy would be allocated.
}

ffi::Error RunGuarded(ffi::ThreadPool pool, Loaded* loaded, ffi::RemainingArgs operands,
                      ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded([&] { Run(pool, loaded, operands, results); });
}

}  // namespace

JSEQ_EXPORT XLA_FFI_Error* jseq_machine_load(XLA_FFI_CallFrame* frame) {
  if (auto* error = RegisterState<Loaded>(frame, "jseq_code")) return error;
  static auto* handler = ffi::Ffi::BindInstantiate()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attr<std::string_view>("code")
                             .Attr<std::string_view>("isa")
                             .Attr<int64_t>("tasks")
                             .Attr<int64_t>("threads")
                             .Attr<int64_t>("scratch_bytes")
                             .To(Load)
                             .release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_machine_run(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .Ctx<ffi::State<Loaded>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(RunGuarded)
                             .release();
  return handler->Call(frame);
}

}  // namespace jseq
