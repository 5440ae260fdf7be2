// The kernel's interface: one recurrent layer, in one or both directions. It knows no framework.
//
// T steps, B rows, I inputs, H hidden units, D directions, G gates. Arrays are dense and row-major.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include "kinds.h"

namespace jseq {

using Index = int64_t;

enum class Dtype { kFloat32, kBfloat16, kFloat16, kInt8 };

// Products work on strips of this many columns: one cache line of floats.
constexpr Index kStrip = 16;

constexpr Index BytesOf(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kInt8 ? 1 : 2;
}

// A pointer to elements whose dtype is known only at run time.
template <class Void>
struct Typed {
  Void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  Typed From(Index element) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return {static_cast<Byte*>(data) + element * BytesOf(dtype), dtype};
  }
};

using Weight = Typed<const void>;
using Writable = Typed<void>;

// How a matrix lies in memory. Strips are [strips, rows, kStrip], and the last is padded.
enum class Layout { kRows, kColumns, kStrips };

// An int8 matrix is stored in unsigned bytes, with this added, and in strips whose rows are
// interleaved in fours: [G, strips, rows / 4, kStrip, 4]. It is padded with zeros.
constexpr int kWeightZero = 128;
// With more rows, a sum could overflow 32 bits.
constexpr Index kMostInt8Rows = 1 << 16;
constexpr int kOffsets = 2;  // see `Scales`

// Element (k, j) of an int8 matrix stands for its integer times the scales of row k and column j.
struct Scales {
  const float* rows = nullptr;
  // [G, strips, 2, kStrip]: each strip's scales, and then the sums of its columns' integers
  const float* columns = nullptr;
  // [kOffsets, rows]: orthonormal vectors, or zeros, along which the scaled input may lie far from
  // zero. Such a part of it is not rounded, and meets the exact weights:
  const float* offsets = nullptr;
  const float* products = nullptr;  // [kOffsets, G, strips, kStrip]
  // Whether a row that loses most of its values beside a few large ones gets a second term: what
  // rounding left over, in 8 more bits. The features of x may be in any units, unlike those of h.
  bool refines = false;
};

template <class T>
struct CellOf {
  T kernel{};          // [I, G*H]
  T recurrent{};       // [H, G*H]
  T bias{};            // [G*H]; optional
  T candidate_bias{};  // [H]; optional, and the GRU's only
};

// Which steps there are, and which way they are run.
struct Timeline {
  Index steps = 0, rows = 0;  // each at least 1
  int directions = 1;
  bool reverse = false;             // of a single direction; the second of two always is
  const uint8_t* mask = nullptr;    // [T, B]; null: every step is real
  const uint8_t* resets = nullptr;  // [T, B]; null: none

  bool reversed(int direction) const { return reverse || direction == 1; }
};

struct Layer : Timeline {
  Cell cell = Cell::kLstm;
  Index inputs = 0, hidden = 0;   // each at least 1
  Dtype dtype = Dtype::kFloat32;  // of x, of y and of its cotangent
  const void* x = nullptr;        // [T, B, I]
  const float* h = nullptr;       // [D, B, H]; null: zeros
  const float* c = nullptr;       // likewise
  CellOf<Weight> weights[2];
  // [D, H]: what a reset puts in place of the state; null: zeros
  const float *reset_h = nullptr, *reset_c = nullptr;
  // For `Forward` only: each matrix is cut into strips as [G, strips, rows, kStrip].
  // A gate's last strip is padded with anything.
  bool packed = false;
  // Of matrices in int8, which are always packed, and take x in float32.
  CellOf<Scales> scales[2];

  Kind kind() const { return KindOf(cell); }
};

struct Outputs {
  void* y = nullptr;     // [T, B, D*H]; null if only the final state is wanted
  float* h = nullptr;    // [D, B, H]
  float* c = nullptr;    // [D, B, H]; the LSTM's only
  float* gates[2] = {};  // the tape's, [T, B, 4*H] for each direction; null for inference
};

// Shaped like `Outputs`. A null cotangent is zero.
struct Cotangents {
  const void* y = nullptr;
  const float *h = nullptr, *c = nullptr;
  const float* gates[2] = {};
};

// A null gradient is not computed.
struct Gradients {
  float* x = nullptr;  // [D, T, B, I]; the caller sums the directions
  float *h = nullptr, *c = nullptr;
  CellOf<float*> weights[2];
  float *reset_h = nullptr, *reset_c = nullptr;
};

// The threads that a call may use, the caller's included. `spawn` may run its task at once, late,
// or after the call has returned.
struct Threads {
  int count = 1;
  std::function<void(std::function<void()>)> spawn;
};

// These throw std::bad_alloc if there is no memory for their workspace.
void Forward(const Layer& layer, const Outputs& outputs, const Threads& threads);
void Backward(const Layer& layer, const Cotangents& cotangents, const Gradients& gradients,
              const Threads& threads);
// Writes the tape's other array, [T, B, state_planes*H] for each direction. `Backward` needs none.
void Replay(const Layer& layer, const float* const (&gates)[2], float* const (&states)[2],
            const Threads& threads);

}  // namespace jseq
