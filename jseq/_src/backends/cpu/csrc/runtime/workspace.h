// Scratch memory for one call.
#pragma once

#include <cstddef>

#include "kernel_api.h"

namespace jseq {

// Hands out the pieces of one block. Blocks are kept between calls, since page faults on fresh
// memory can cost as much as the arithmetic.
class Workspace {
 public:
  // `carve(*this)` takes the pieces. It runs twice: to measure them, and then to place them.
  template <class F>
  explicit Workspace(const F& carve) {
    carve(*this);
    Acquire();
    carve(*this);
  }
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // Uninitialised, and on cache lines of its own.
  template <class T>
  T* Take(Index count) {
    return static_cast<T*>(TakeBytes(count * sizeof(T)));
  }
  Writable Take(Index count, Dtype dtype) { return {TakeBytes(count * BytesOf(dtype)), dtype}; }

 private:
  void* TakeBytes(size_t bytes);
  void Acquire();

  char* block_ = nullptr;
  size_t capacity_ = 0, used_ = 0;
};

// Asks for huge pages behind a large array that is about to be written, where the system has them.
void AdviseHugePages(void* data, size_t bytes);

}  // namespace jseq
