// A random matrix in the kernel's int8 format, beside the values that it stands for.
#pragma once

#include "check.h"

namespace jseq {

struct Int8Matrix {
  std::vector<uint8_t> bytes;
  Floats rows, columns, values;  // the scales, and [depth, gates * hidden]
  Floats offsets, products;

  // With `extreme`, every integer is the largest of its sign, which saturates whatever can.
  Int8Matrix(Index depth, Index gates, Index hidden, bool extreme = false)
      : bytes(RoundUp(depth, 4) * gates * RoundUp(hidden, kStrip), kWeightZero),
        rows(depth),
        columns(2 * gates * RoundUp(hidden, kStrip)),
        values(depth * gates * hidden),
        offsets(kOffsets * depth),
        products(kOffsets * gates * RoundUp(hidden, kStrip)) {
    // The first feature is one offset, and all the others together are the second.
    for (Index k = 0; k < depth; ++k) offsets[k ? depth + k : 0] = k ? 1 / std::sqrt(depth - 1) : 1;
    for (float& scale : rows) scale = extreme ? 1 : Between(4, 12) / 8.f;
    for (Index j = 0; j < gates * hidden; ++j) {
      const Index column = j / hidden * RoundUp(hidden, kStrip) + j % hidden;
      const Index strip = column / kStrip, lane = column % kStrip;
      float* scale = &columns[2 * kStrip * strip + lane];
      *scale = Between(4, 8) / (1500 * std::sqrt(depth));
      for (Index k = 0; k < depth; ++k) {
        const Index integer = !extreme ? Between(-127, 127) : j % 2 || Chance(20) ? 127 : -127;
        bytes[(strip * RoundUp(depth, 4) + k / 4 * 4) * kStrip + 4 * lane + k % 4] += integer;
        scale[kStrip] += integer;
        values[k * gates * hidden + j] = integer * *scale * rows[k];
        for (Index n = 0; n < kOffsets; ++n)
          products[n * products.size() / kOffsets + column] +=
              offsets[n * depth + k] * integer * *scale;
      }
    }
  }

  Weight weight() const { return {bytes.data(), Dtype::kInt8}; }
  Scales scales() const { return {rows.data(), columns.data(), offsets.data(), products.data()}; }
};

}  // namespace jseq
