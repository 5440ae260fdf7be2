// Runs a block of machine code on one thread, as jseq's handler would. For emulated.py.
//
// Usage: driver TASKS SCRATCH_BYTES CODE BUFFER... Each buffer is a file, and is changed in place.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void* const kLibrary[] = {LIBRARY};

static void Check(int holds, const char* what) {
  if (holds) return;
  perror(what);
  exit(1);
}

// Ends at a page that cannot be touched, so that an overrun is a fault.
static char* Guarded(size_t size) {
  const size_t page = getpagesize(), whole = size ? (size + page - 1) / page * page : page;
  char* start = mmap(NULL, whole + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Check(start != MAP_FAILED && !mprotect(start + page, whole, PROT_READ | PROT_WRITE), "mmap");
  return start + page + whole - size;
}

static size_t SizeOf(const char* path) {
  struct stat status;
  Check(!stat(path, &status), path);
  return status.st_size;
}

static void* Read(const char* path, size_t unit) {
  const size_t size = SizeOf(path);
  char* data = Guarded((size + unit - 1) / unit * unit);
  FILE* file = fopen(path, "rb");
  Check(file && fread(data, 1, size, file) == size && !fclose(file), path);
  return data;
}

int main(int count, char** arguments) {
  const size_t scratch_bytes = (atoll(arguments[2]) + 63) / 64 * 64, size = SizeOf(arguments[3]);
  char *scratch = Guarded(scratch_bytes), *code = Read(arguments[3], getpagesize());
  Check(!mprotect(code, size, PROT_READ | PROT_EXEC), "mprotect");
  __builtin___clear_cache(code, code + size);
  void* buffers[count];
  for (int n = 4; n < count; ++n) buffers[n - 4] = Read(arguments[n], 1);

  __asm__ volatile("msr fpcr, %0" : : "r"(UINT64_C(1) << 24));  // Flush subnormals.
  for (int64_t task = 0; task < atoll(arguments[1]); ++task) {
    memset(scratch, 0xFF, scratch_bytes);
    ((void (*)(void**, int64_t, void*, const void*))code)(buffers, task, scratch, kLibrary);
  }
  for (int n = 4; n < count; ++n) {
    const size_t bytes = SizeOf(arguments[n]);
    FILE* file = fopen(arguments[n], "wb");
    Check(file && fwrite(buffers[n - 4], 1, bytes, file) == bytes && !fclose(file), arguments[n]);
  }
}
