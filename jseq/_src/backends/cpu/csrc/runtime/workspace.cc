#include "runtime/workspace.h"

#include <cstdlib>
#include <mutex>
#include <new>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif
// Its macros do nothing outside AddressSanitizer.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace jseq {
namespace {

constexpr size_t kApart = 128, kHugePage = size_t{2} << 20;
// The most that is kept between calls: enough for the packed weights of a bidirectional layer
// with 1024 inputs and units, and for a call from each of several threads.
constexpr size_t kKeptBytes = size_t{128} << 20;
constexpr int kKeptBlocks = 16;

std::mutex kept_mutex;
Allocation kept[kKeptBlocks];  // the most recently used last
int kept_count = 0;
size_t kept_bytes = 0;

Allocation RemoveKept(int index) {
  const Allocation block = kept[index];
  for (--kept_count; index < kept_count; ++index) kept[index] = kept[index + 1];
  kept_bytes -= block.size;
  return block;
}

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

void* Workspace::TakeBytes(size_t bytes) {
  char* piece = block_.data ? block_.data + used_ : nullptr;
  // The gap lets AddressSanitizer see an overrun, and staggers the pieces over the cache's sets.
  used_ += RoundUp(bytes, kApart) + kApart;
  if (piece) ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
  return piece;
}

Allocation Allocate(size_t bytes, size_t most_waste) {
  const size_t alignment = bytes * (1 + most_waste) >= kHugePage ? kHugePage : kApart;
  const size_t size = RoundUp(bytes, alignment);
  char* data = static_cast<char*>(std::aligned_alloc(alignment, size));
  if (!data) throw std::bad_alloc();
  AdviseHugePages(data, size);
  return {data, size};
}

void Workspace::Acquire() {
  {
    const std::lock_guard<std::mutex> lock(kept_mutex);
    for (int index = kept_count - 1; index >= 0 && !block_.data; --index) {
      if (kept[index].size >= used_) block_ = RemoveKept(index);
    }
  }
  if (!block_.data) block_ = Allocate(used_, /*most_waste=*/7);
  ASAN_POISON_MEMORY_REGION(block_.data, block_.size);
  used_ = 0;
}

Workspace::~Workspace() {
  if (block_.size > kKeptBytes) {
    std::free(block_.data);
    return;
  }
  const std::lock_guard<std::mutex> lock(kept_mutex);
  while (kept_count == kKeptBlocks || kept_bytes + block_.size > kKeptBytes) {
    std::free(RemoveKept(0).data);
  }
  kept[kept_count++] = block_;
  kept_bytes += block_.size;
}

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < kHugePage / 2) return;
  // Outwards, since XLA lays its buffers end to end: a page that two share would otherwise stay in
  // 512 small ones. It is only advice, and is taken even if part of the range is not mapped.
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = address / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), RoundUp(address + bytes, kHugePage) - begin,
          MADV_HUGEPAGE);
#endif
}

}  // namespace jseq
