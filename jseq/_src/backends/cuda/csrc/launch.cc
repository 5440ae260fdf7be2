// XLA's handlers that launch a given cubin. They need no CUDA toolkit to build, and only the driver
// to run. The kernel's arguments are the operands, the results, and then `scalars`.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

#define JSEQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace jseq {
namespace {

namespace ffi = xla::ffi;

// The driver's CUlaunchAttribute and CUlaunchConfig, and its constants.
struct Attribute {
  int id;
  alignas(8) int value[16];
};
struct Config {
  unsigned grid[3], block[3], shared;
  void* stream;
  Attribute* attributes;
  unsigned count;
};
constexpr int kCooperative = 2, kClusterSize = 4, kMaxDynamicShared = 8, kLargeClusters = 14;
constexpr int kThreads = 256, kPortableCluster = 8;

void* Symbol(const char* name) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? dlsym(driver, name) : nullptr;
}

template <class... Arguments>
int Call(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

ffi::Error Failure(const char* name, int code) {
  const char* text = nullptr;
  if (void* describe = Symbol("cuGetErrorString")) Call(describe, code, &text);
  const std::string cause = text ? text : "error " + std::to_string(code);
  return ffi::Error::Internal(std::string("jseq: ") + name + " failed: " + cause);
}

#define DRIVER(name, ...)                                                                 \
  do {                                                                                    \
    static void* function = Symbol(#name);                                                \
    if (!function) return ffi::Error::Internal("jseq: found no CUDA driver with " #name); \
    if (int code = Call(function, __VA_ARGS__)) return Failure(#name, code);              \
  } while (0)

struct Program {
  std::string_view image;
  int64_t key;  // a hash of the image
  int32_t shared, cluster;
};

ffi::Error LoadInContext(const Program& program, void** kernel) {
  const std::string aligned(program.image);
  void* module;
  DRIVER(cuModuleLoadData, &module, aligned.data());
  DRIVER(cuModuleGetFunction, kernel, module, "recurrence");
  DRIVER(cuFuncSetAttribute, *kernel, kMaxDynamicShared, program.shared);
  if (program.cluster > kPortableCluster) DRIVER(cuFuncSetAttribute, *kernel, kLargeClusters, 1);
  return ffi::Error::Success();
}

// Modules go into the device's primary context, which is XLA's, for the life of the process.
ffi::Error Load(int32_t ordinal, const Program& program, void** kernel) {
  // Never destroyed, since a call may still be running while the process exits.
  static auto* mutex = new std::mutex;
  static auto* kernels = new std::map<std::pair<int32_t, int64_t>, void*>;
  const std::lock_guard<std::mutex> lock(*mutex);
  void*& known = (*kernels)[{ordinal, program.key}];
  if (!known) {
    int device;
    void* context;
    DRIVER(cuDeviceGet, &device, ordinal);
    DRIVER(cuDevicePrimaryCtxRetain, &context, device);
    DRIVER(cuCtxPushCurrent_v2, context);
    const ffi::Error error = LoadInContext(program, kernel);
    DRIVER(cuCtxPopCurrent_v2, &context);
    if (error.failure()) return error;
    known = *kernel;
  }
  *kernel = known;
  return ffi::Error::Success();
}

// Loading while another GPU waits in a collective can deadlock, so it precedes the program.
ffi::Error Prepare(int32_t ordinal, ffi::RemainingArgs, ffi::RemainingRets, std::string_view image,
                   int64_t key, int32_t shared, int32_t cluster, ffi::Span<const int32_t>, bool,
                   ffi::Span<const int32_t>) {
  void* kernel;
  return Load(ordinal, {image, key, shared, cluster}, &kernel);
}

ffi::Error Launch(void* stream, int32_t ordinal, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, std::string_view image, int64_t key, int32_t shared,
                  int32_t cluster, ffi::Span<const int32_t> grid, bool cooperative,
                  ffi::Span<const int32_t> scalars) {
  if (grid.size() != 2 || results.empty() || (cooperative && cluster)) {
    return ffi::Error::InvalidArgument("jseq: the launch is malformed");
  }
  void* kernel;
  if (ffi::Error error = Load(ordinal, {image, key, shared, cluster}, &kernel); error.failure()) {
    return error;
  }
  std::vector<void*> buffers, arguments;
  for (size_t n = 0; n < operands.size(); ++n) {
    buffers.push_back(operands.get<ffi::AnyBuffer>(n)->untyped_data());
  }
  for (size_t n = 0; n < results.size(); ++n) {
    buffers.push_back((*results.get<ffi::AnyBuffer>(n))->untyped_data());
  }
  for (void*& buffer : buffers) arguments.push_back(&buffer);
  for (const int32_t& scalar : scalars) arguments.push_back(const_cast<int32_t*>(&scalar));
  if (cooperative) {  // The last result holds the blocks' messages, which start as zeros.
    const size_t words = (*results.get<ffi::AnyBuffer>(results.size() - 1))->size_bytes() / 4;
    DRIVER(cuMemsetD32Async, buffers.back(), 0u, words, stream);
  }
  // A cooperative launch fails, rather than hangs, if the blocks cannot all run at once.
  Attribute together =
      cooperative ? Attribute{kCooperative, {1}} : Attribute{kClusterSize, {cluster, 1, 1}};
  const Config config{{unsigned(grid[0]), unsigned(grid[1]), 1},
                      {kThreads, 1, 1},
                      unsigned(shared),
                      stream,
                      &together,
                      cooperative || cluster};
  DRIVER(cuLaunchKernelEx, &config, kernel, arguments.data(), static_cast<void**>(nullptr));
  return ffi::Error::Success();
}

template <class Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("image")
      .template Attr<int64_t>("key")
      .template Attr<int32_t>("shared")
      .template Attr<int32_t>("cluster")
      .template Attr<ffi::Span<const int32_t>>("grid")
      .template Attr<bool>("cooperative")
      .template Attr<ffi::Span<const int32_t>>("scalars");
}

}  // namespace

JSEQ_EXPORT XLA_FFI_Error* jseq_cuda_prepare(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      WithCall(ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>()).To(Prepare).release();
  return handler->Call(frame);
}

// It only puts work on the stream, so XLA may capture it in a CUDA graph.
JSEQ_EXPORT XLA_FFI_Error* jseq_cuda_launch(XLA_FFI_CallFrame* frame) {
  static auto* handler = WithCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>())
                             .To(Launch, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

}  // namespace jseq
