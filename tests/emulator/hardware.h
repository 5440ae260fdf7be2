// hardware.cuh on a CPU. What needs other threads is left to fibers.cc, so that a kernel compiles
// quickly. Nothing here models a GPU's timing.
#pragma once

#include <stddef.h>

#define DEVICE inline
#define KERNEL void

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern uint2 threadIdx, blockIdx, gridDim;

char* SharedMemory();
void __syncthreads();
void SyncCluster();
void __trap();
void Mma(float (&d)[4], const uint4& a, const uint2& b);
unsigned MaxOverHalfWarp(unsigned v);
unsigned short ToHalf(float v);
float FromHalf(unsigned short v);
void Yield();
// Stores the word some time later, perhaps after others that follow it.
void StoreLate(unsigned* p, unsigned v);
char* SharedMemoryOf(int block);

inline unsigned max(unsigned a, unsigned b) { return a < b ? b : a; }
inline float __uint_as_float(unsigned v) { return __builtin_bit_cast(float, v); }
inline unsigned __float_as_uint(float v) { return __builtin_bit_cast(unsigned, v); }
inline float Exp2(float v) { return __builtin_exp2f(v); }
inline float Reciprocal(float v) { return 1 / v; }

inline unsigned short ToBfloat(float v) {
  const unsigned bits = __float_as_uint(v);
  return v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A real access, so that a sanitizer sees the address.
inline void Touch(const void* p) { (void)*static_cast<const volatile char*>(p); }
inline void Prefetch(const void* p) { Touch(p); }

inline uint4 Peek(const unsigned* p) {
  Yield();
  return *reinterpret_cast<const uint4*>(p);
}
inline void Poke(unsigned* p, unsigned v) { Touch(p), StoreLate(p, v); }
inline uint4 PeekShared(const unsigned* p) { return Peek(p); }
inline void PokeShared(int block, unsigned* p, unsigned v) {
  char* remote = SharedMemoryOf(block) + (reinterpret_cast<char*>(p) - SharedMemory());
  Poke(reinterpret_cast<unsigned*>(remote), v);
}

// Calls a kernel as the driver does: `arguments` points to each one's value.
template <class... Arguments>
void Apply(void (*kernel)(Arguments...), void** arguments) {
  struct InOrder {  // Braces evaluate from left to right.
    InOrder(void (*kernel)(Arguments...), Arguments... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Arguments*>(*arguments++)...};
}

#define EXPORT_KERNEL \
  extern "C" void run_thread(void** arguments) { Apply(recurrence, arguments); }

// Runs a grid, team after team. Returns false if a thread trapped or the team hung.
bool Emulate(void (*run_thread)(void**), void** arguments, uint2 grid, size_t shared_bytes);
