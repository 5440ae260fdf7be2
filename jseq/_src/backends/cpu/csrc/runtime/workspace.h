// Scratch memory for one call.
#pragma once

#include <cstddef>

#include "kernel_api.h"

namespace jseq {

struct Allocation {
  char* data;
  size_t size;
};

// In whole huge pages, if those take at most 1 + `most_waste` times the room. `std::free` frees it.
Allocation Allocate(size_t bytes, size_t most_waste);

// Hands out the pieces of one block. Blocks are kept between calls, since page faults on fresh
// memory can cost as much as the arithmetic.
class Workspace {
 public:
  // `carve(*this)` takes the pieces. It runs twice: to measure them, when they are null, and then
  // to place them.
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

  Allocation block_{};
  size_t used_ = 0;
};

// Asks for huge pages behind a large array that is about to be written, where the system has them.
void AdviseHugePages(void* data, size_t bytes);

}  // namespace jseq
