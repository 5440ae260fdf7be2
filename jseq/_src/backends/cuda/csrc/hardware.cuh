// Everything that the kernels ask of the GPU. tests/emulator defines the same names for a CPU.
// No header is included, so NVRTC needs no toolkit. Needs compute capability 8.0.

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(256, 1) void

DEVICE char* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
}

// d[16 x 8] += a[16 x 16] b[16 x 8], over a warp, on float16 operands.
DEVICE void Mma(float (&d)[4], const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

DEVICE unsigned short ToHalf(float v) { unsigned short r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }
DEVICE float FromHalf(unsigned short v) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(v)); return r; }
DEVICE unsigned short ToBfloat(float v) { unsigned short r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(v)); return r; }

// Loads and stores that other blocks see. Each 32-bit word is atomic, and nothing more is needed.
DEVICE uint4 Peek(const unsigned* p) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p) : "memory");
  return v;
}
DEVICE void Poke(unsigned* p, unsigned v) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory"); }

// The same between the shared memories of a cluster's blocks. Needs compute capability 9.0.
DEVICE unsigned SharedAddress(const void* p) { return unsigned(__cvta_generic_to_shared(p)); }
DEVICE uint4 PeekShared(const unsigned* p) {
  uint4 v;
  asm volatile("ld.relaxed.cluster.shared::cta.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(SharedAddress(p)) : "memory");
  return v;
}
DEVICE void PokeShared(int block, unsigned* p, unsigned v) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(SharedAddress(p)), "r"(block));
  asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(remote), "r"(v) : "memory");
}
DEVICE void SyncCluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

DEVICE unsigned MaxOverHalfWarp(unsigned v) { return __reduce_max_sync(0xffffu << (threadIdx.x & 16), v); }
DEVICE void Prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

DEVICE float Exp2(float v) { float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v)); return r; }
DEVICE float Reciprocal(float v) { float r; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(v)); return r; }
