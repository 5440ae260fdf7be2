// Lets XLA's CPU runtime call jseq's GPU handlers as its GPU runtime would: first to prepare, then
// to execute, with a device and a stream.
#include <cstring>
#include <deque>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler *prepare, *launch;
int ordinal;

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* arguments) {
  arguments->stream = reinterpret_cast<void*>(static_cast<size_t>(ordinal + 1));
  return nullptr;
}

XLA_FFI_Error* GetOrdinal(XLA_FFI_DeviceOrdinal_Get_Args* arguments) {
  arguments->device_ordinal = ordinal;
  return nullptr;
}

// A buffer in memory of its own and of its exact size, so that a sanitizer sees an overrun. A
// result starts as NaN.
struct Copy {
  XLA_FFI_Buffer buffer;
  void* original;
  std::vector<char> bytes;

  Copy(void* given, bool is_operand) : buffer(*static_cast<XLA_FFI_Buffer*>(given)) {
    const bool half = buffer.dtype == XLA_FFI_DataType_F16 || buffer.dtype == XLA_FFI_DataType_BF16;
    size_t size = buffer.dtype == XLA_FFI_DataType_U8 ? 1 : half ? 2 : 4;
    for (int64_t axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
    bytes.assign(size, -1);
    if (is_operand && size) std::memcpy(bytes.data(), buffer.data, size);
    original = buffer.data, buffer.data = bytes.data();
  }
};

}  // namespace

extern "C" {

void stand_in_handlers(XLA_FFI_Handler* first, XLA_FFI_Handler* second) {
  prepare = first, launch = second;
}

void stand_in_ordinal(int device) { ordinal = device; }

XLA_FFI_Error* stand_in_call(XLA_FFI_CallFrame* given) {
  const auto* extension = given->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return launch(given);
  XLA_FFI_CallFrame frame = *given;
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = GetStream, api.XLA_FFI_DeviceOrdinal_Get = GetOrdinal;
  std::deque<Copy> copies;
  std::vector<void*> buffers;
  for (int64_t n = 0; n < frame.args.size + frame.rets.size; ++n) {
    const bool is_operand = n < frame.args.size;
    void* buffer = is_operand ? frame.args.args[n] : frame.rets.rets[n - frame.args.size];
    buffers.push_back(&copies.emplace_back(buffer, is_operand).buffer);
  }
  frame.api = &api;
  frame.args.args = buffers.data(), frame.rets.rets = buffers.data() + frame.args.size;
  frame.stage = XLA_FFI_ExecutionStage_PREPARE;
  if (XLA_FFI_Error* error = prepare(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (XLA_FFI_Error* error = launch(&frame)) return error;
  for (size_t n = frame.args.size; n < copies.size(); ++n) {
    const std::vector<char>& bytes = copies[n].bytes;
    if (!bytes.empty()) std::memcpy(copies[n].original, bytes.data(), bytes.size());
  }
  return nullptr;
}

}  // extern "C"
