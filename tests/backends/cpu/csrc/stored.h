// Arrays in the kernel's dtypes, by plain arithmetic that shares nothing with the kernel's.
#pragma once

#include <cstring>

#include "check.h"

namespace jseq {

inline Dtype SomeDtype() {
  return Chance(50) ? Dtype::kFloat32 : Chance(50) ? Dtype::kBfloat16 : Dtype::kFloat16;
}

// To the nearest of the dtype's values, and to the even one of two.
inline float Rounded(float value, Dtype dtype) {
  if (dtype == Dtype::kFloat32 || value == 0 || !std::isfinite(value)) return value;
  const bool is_short = dtype == Dtype::kFloat16;
  const int last_bit = is_short ? std::max(std::ilogb(value), -14) - 10 : std::ilogb(value) - 7;
  const float rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
  return is_short && std::fabs(rounded) > 65504 ? rounded * INFINITY : rounded;
}

class Stored {
 public:
  Stored() = default;
  // The values are NaN, or finite and exact in the dtype.
  Stored(const Floats& values, Dtype dtype) : dtype_(dtype) {
    if (dtype == Dtype::kFloat32) floats_ = values;
    halves_.resize(values.size() - floats_.size());
    for (size_t n = 0; n < halves_.size(); ++n) halves_[n] = BitsOf(values[n]);
  }

  void* data() { return halves_.empty() ? static_cast<void*>(floats_.data()) : halves_.data(); }
  Weight weight() { return {data(), dtype_}; }

  Floats Values() const {
    Floats values = floats_;
    for (uint16_t bits : halves_) values.push_back(ValueOf(bits));
    return values;
  }

 private:
  uint16_t BitsOf(float value) const {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    if (dtype_ == Dtype::kBfloat16) return bits >> 16;
    if (std::isnan(value)) return 0x7E00;
    const uint32_t sign = bits >> 16 & 0x8000;
    if (std::fabs(value) < 0x1p-14f)
      return sign | static_cast<uint32_t>(std::fabs(value) * 0x1p24f);
    return sign | (((bits & 0x7FFFFFFF) >> 13) - (112 << 10));
  }

  float ValueOf(uint16_t bits) const {
    const int digits = dtype_ == Dtype::kBfloat16 ? 7 : 10, top = (1 << (15 - digits)) - 1;
    const int exponent = bits >> digits & top, fraction = bits & ((1 << digits) - 1);
    const float size = exponent == top
                           ? (fraction ? NAN : INFINITY)
                           : std::ldexp(static_cast<float>(fraction + (exponent ? 1 << digits : 0)),
                                        std::max(exponent, 1) - top / 2 - digits);
    return bits >> 15 ? -size : size;
  }

  Dtype dtype_ = Dtype::kFloat32;
  Floats floats_;
  std::vector<uint16_t> halves_;
};

}  // namespace jseq
