// A stand-in for libcuda.so.1, written against NVIDIA's own header. It refuses what the real driver
// would, logs its calls, and fails on request. An image is the path of a kernel built on
// hardware.h.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "hardware.h"

struct CUctx_st {
  int retained;
};
struct CUfunc_st {
  void (*run_thread)(void**);
  CUcontext context;
  int shared_bytes = 48 << 10;
  bool large_clusters = false;
};
struct CUmod_st {
  CUfunc_st kernel;
};

namespace {

constexpr int kDevices = 64;
std::recursive_mutex mutex;
std::map<std::string, int> settings;  // A function's name holds the error that it is to return.
std::string device_name, calls;
CUctx_st contexts[kDevices];
thread_local std::vector<CUcontext> current;

#define ENTER(details)                                                      \
  const std::lock_guard<std::recursive_mutex> lock(mutex);                  \
  if (settings["logging"]) calls += __func__ + std::string(details) + "\n"; \
  if (settings[__func__]) return static_cast<CUresult>(settings[__func__])

std::string Words(std::initializer_list<size_t> numbers) {
  std::string text;
  for (const size_t number : numbers) text += " " + std::to_string(number);
  return text;
}

const CUlaunchAttributeValue* Find(const CUlaunchConfig& config, CUlaunchAttributeID id) {
  for (unsigned n = 0; n < config.numAttrs; ++n) {
    if (config.attrs[n].id == id) return &config.attrs[n].value;
  }
  return nullptr;
}

unsigned ClusterSize(const CUlaunchConfig& config) {
  const auto* value = Find(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  return value ? value->clusterDim.x * value->clusterDim.y * value->clusterDim.z : 0;
}

CUresult Validate(const CUlaunchConfig& config, CUfunction kernel) {
  const unsigned cluster = ClusterSize(config);
  if (config.blockDimX != 256 || config.blockDimY * config.blockDimZ * config.gridDimZ != 1 ||
      config.gridDimY > 65535 || int(config.sharedMemBytes) > kernel->shared_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const bool fits = cluster == config.gridDimX && int(cluster) <= settings["largest_cluster"] &&
                    (cluster <= 8 || kernel->large_clusters);
  return !cluster || fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CLUSTER_SIZE;
}

}  // namespace

extern "C" {

void stand_in_set(const char* name, int value) { settings[name] = value; }
void stand_in_name(const char* name) { device_name = name; }
const char* stand_in_take_log() {
  static std::string taken;
  taken = std::move(calls), calls.clear();
  return taken.c_str();
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY   ? "out of memory"
          : error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
                                              : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned) {
  ENTER("");
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  ENTER("");
  return *version = settings["version"], CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(Words({size_t(ordinal)}));
  return *device = ordinal,
         ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  ENTER("");
  const bool differs = device > 0 && settings["mixed"];
  return std::strncpy(name, differs ? "Other GPU" : device_name.c_str(), size), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER("");
  const std::map<CUdevice_attribute, const char*> names = {
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, "multiprocessors"},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, "major"},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "minor"},
      {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, "cooperative"},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, "shared_bytes"},
      {CU_DEVICE_ATTRIBUTE_MPS_ENABLED, "mps"}};
  const bool too_new = attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED && settings["version"] < 12030;
  if (!names.count(attribute) || too_new) return CUDA_ERROR_INVALID_VALUE;
  return *value = settings[names.at(attribute)], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER("");
  return ++(*context = &contexts[device])->retained, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER("");
  return contexts[device].retained-- > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER("");
  return current.push_back(context), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER("");
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return *context = current.back(), current.pop_back(), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER("");
  if (current.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  if (!library) return CUDA_ERROR_INVALID_IMAGE;
  const auto run_thread = reinterpret_cast<void (*)(void**)>(dlsym(library, "run_thread"));
  return *module = new CUmod_st{{run_thread, current.back()}}, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER("");
  return delete module, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  ENTER("");
  return *kernel = &module->kernel,
         std::strcmp(name, "recurrence") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute attribute, int value) {
  ENTER("");
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    return kernel->large_clusters = value, CUDA_SUCCESS;
  }
  const bool valid = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                     value <= settings["shared_bytes"];
  return valid ? (kernel->shared_bytes = value, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction kernel, const CUlaunchConfig* config) {
  ENTER("");
  if (!ClusterSize(*config)) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  *count = settings["multiprocessors"] / ClusterSize(*config);
  return Validate(*config, kernel);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  ENTER(Words({value, count, reinterpret_cast<size_t>(stream)}));
  return std::fill_n(reinterpret_cast<unsigned*>(to), count, value), CUDA_SUCCESS;
}

// xla.cc gives device n the stream n + 1.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments,
                          void**) {
  const auto* cooperative = Find(*config, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
  const bool together = cooperative && cooperative->cooperative;
  const uint2 grid = {config->gridDimX, config->gridDimY};
  const size_t stream = reinterpret_cast<size_t>(config->hStream);
  ENTER(Words({grid.x, grid.y, together, ClusterSize(*config), stream}));
  if (kernel->context != &contexts[stream - 1]) return CUDA_ERROR_INVALID_HANDLE;
  if (const CUresult error = Validate(*config, kernel)) return error;
  if (together && int(grid.x * grid.y) > settings["multiprocessors"]) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  // Otherwise nothing would promise that the blocks of a team run at the same time.
  const bool sure = grid.x == 1 || together || ClusterSize(*config);
  return sure && Emulate(kernel->run_thread, arguments, grid, config->sharedMemBytes)
             ? CUDA_SUCCESS
             : CUDA_ERROR_LAUNCH_FAILED;
}

}  // extern "C"
