// Products by a matrix of weights, in any of its layouts and dtypes.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>

#include "runtime/plan.h"
#include "runtime/workspace.h"

namespace jseq {

// A right operand `[depth, columns]`, as the caller stores it.
struct Matrix {
  Weight weights;
  Layout layout;
  Index depth;
  Index stride;  // between the stored rows or columns. In strips, all the padded columns.
  Scales scales{};
  Index first_row = 0;  // of one stored by columns. The depth starts there, and wraps round.
};

// Some of a matrix's columns, by which one part of a team multiplies.
class Panel {
 public:
  struct Use {
    Index most_rows;  // of a product
    Dtype factor;     // of its left operand
    bool may_round;   // that operand to bfloat16, if the matrix is so
    // Whether the first product leaves a packed copy, and whether half precision stays so in it.
    bool keep, keep_halves;
  };

  Panel() = default;
  Panel(const Routines& routines, const Matrix& matrix, Use use);

  // Whether products can be bfloat16 dot products. That does not depend on the steps or the rows,
  // so neither does the rounding of their operands.
  static bool TakesDots(const Routines& routines, Dtype matrix, Index depth) {
    return routines.has_dots && matrix == Dtype::kBfloat16 && depth % 2 == 0;
  }

  // Appends some columns. In strips they start at a strip, and by columns there is only one run.
  void Take(Index first, Index count);
  void Carve(Workspace& workspace);
  // Completes `product` with this panel as its right operand, and runs it.
  void Multiply(Product product, float* scratch);

 private:
  friend class PackedOnce;

  void PackInto(void* strips) const;
  void MultiplyStrips(const Product& whole) const;
  void MultiplyInt8(Product product) const;

  const Routines* routines_;
  Matrix matrix_;
  Use use_;
  Selection source_;
  Index columns_ = 0;
  bool dots_, is_kept_ = false;
  Dtype packed_as_;
  void* kept_;
  float* converted_;  // the left operand, if products take it in another dtype
  Index converted_stride_;
  float *remainder_, *shares_, **refined_;  // for int8
};

// A matrix that never changes, packed by the first call that needs it.
class PackedOnce {
 public:
  Matrix Of(const Routines& routines, const Matrix& matrix, Index columns, Panel::Use use);

 private:
  std::mutex mutex_;
  std::unique_ptr<void, void (*)(void*)> strips_{nullptr, std::free};
  Dtype dtype_;
};

}  // namespace jseq
