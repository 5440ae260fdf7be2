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

struct Block {
  char* data;
  size_t size;
};

std::mutex kept_mutex;
Block kept[kKeptBlocks];  // the most recently used last
int kept_count = 0;
size_t kept_bytes = 0;

Block RemoveKept(int index) {
  const Block block = kept[index];
  for (--kept_count; index < kept_count; ++index) kept[index] = kept[index + 1];
  kept_bytes -= block.size;
  return block;
}

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

void* Workspace::TakeBytes(size_t bytes) {
  char* piece = block_ ? block_ + used_ : nullptr;
  // The gap lets AddressSanitizer see an overrun, and staggers the pieces over the cache's sets.
  used_ += RoundUp(bytes, kApart) + kApart;
  if (piece) ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
  return piece;
}

void Workspace::Acquire() {
  {
    const std::lock_guard<std::mutex> lock(kept_mutex);
    for (int index = kept_count - 1; index >= 0 && !block_; --index) {
      if (kept[index].size < used_) continue;
      const Block block = RemoveKept(index);
      block_ = block.data;
      capacity_ = block.size;
    }
  }
  if (!block_) {
    const size_t alignment = used_ >= kHugePage / 8 ? kHugePage : kApart;
    capacity_ = RoundUp(used_, alignment);
    block_ = static_cast<char*>(std::aligned_alloc(alignment, capacity_));
    if (!block_) throw std::bad_alloc();
    AdviseHugePages(block_, capacity_);
  }
  ASAN_POISON_MEMORY_REGION(block_, capacity_);
  used_ = 0;
}

Workspace::~Workspace() {
  if (capacity_ > kKeptBytes) {
    std::free(block_);
    return;
  }
  const std::lock_guard<std::mutex> lock(kept_mutex);
  while (kept_count == kKeptBlocks || kept_bytes + capacity_ > kKeptBytes) {
    std::free(RemoveKept(0).data);
  }
  kept[kept_count++] = {block_, capacity_};
  kept_bytes += capacity_;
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
