// Products on tensor cores. A value is one float16, or with TERMS == 2 the sum of two, which lie
// `plane` apart. fragments.py puts the weights in the order in which they are loaded here.

using Half = unsigned short;

// The distance between staged rows of k values at which a warp's loads meet no bank twice.
constexpr int StagedStride(int k) { return k + (80 - k % 64) % 64; }

DEVICE void Stage(Half* at, int plane, float v) {
  at[0] = ToHalf(v);
  if (TERMS == 2) at[plane] = ToHalf(v - FromHalf(at[0]));
}

DEVICE void StageFour(Half* at, int plane, const float (&values)[4]) {
  Half terms[TERMS * 4];
#pragma unroll
  for (int k = 0; k < 4; ++k) Stage(terms + k, 4, values[k]);
#pragma unroll
  for (int term = 0; term < TERMS; ++term) {
    const Half* t = terms + 4 * term;
    *reinterpret_cast<uint2*>(at + term * plane) =
        uint2{t[0] | unsigned(t[1]) << 16, t[2] | unsigned(t[3]) << 16};
  }
}

DEVICE void Multiply(float (&sum)[4], const uint4 (&weights)[TERMS], const Half* at, int plane) {
  const uint2 high = *reinterpret_cast<const uint2*>(at);
  if (TERMS == 2) {
    Mma(sum, weights[TERMS - 1], high);
    Mma(sum, weights[0], *reinterpret_cast<const uint2*>(at + plane));
  }
  Mma(sum, weights[0], high);
}

template <int N>
DEVICE void LoadWeights(uint4 (&weights)[N][TERMS], const uint4* packed, int cell) {
  packed += ((size_t(cell) * TEAM + blockIdx.x) * WARPS + threadIdx.x / 32) * N * TERMS * 32 +
            threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N * TERMS; ++n) weights[n / TERMS][n % TERMS] = packed[n * 32];
}

DEVICE float InversePowerOfTwo(float v) {
  return __uint_as_float((254u << 23) - __float_as_uint(v));
}
