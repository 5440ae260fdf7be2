// What XLA's handlers for a CPU have in common.
#pragma once

#include <stdexcept>
#include <string>

#include "dispatch.h"
#include "xla/ffi/api/ffi.h"

#define JSEQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace jseq {

namespace ffi = xla::ffi;

inline Threads ThreadsOf(ffi::ThreadPool& pool) {
  return {GetSettings().ThreadsFor(pool.num_threads()),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

// Calls `run()`, and turns what it throws into an error.
template <class F>
ffi::Error Guarded(const F& run) try {
  run();
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "jseq: out of memory for the kernel's workspace"};
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jseq: ") + error.what());
}

// For the handler that makes a call's state, which XLA destroys with the program. XLA first calls
// it as it is registered, and must know the type by then. JAX would register the type too late, if
// it held both back until the platform started.
template <class State>
XLA_FFI_Error* RegisterState(XLA_FFI_CallFrame* frame, const char* name) {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<State>();
  return State::id.type_id ? nullptr
                           : ffi::Ffi::RegisterTypeId(frame->api, name, &State::id, &kInfo);
}

}  // namespace jseq
