// The left operand of an int8 product. Each row is rounded on its own, so its result depends
// neither on the other rows nor on how they are batched.
#pragma once

#include "runtime/plan.h"
#include "runtime/workspace.h"

namespace jseq {

class QuantizedRows {
 public:
  QuantizedRows() = default;
  // With `refines`, a row that loses most of its values beside a few large ones gets a second term:
  // what rounding left over, in 8 more bits.
  QuantizedRows(Scales scales, Index depth, Index most_rows, bool refines)
      : scales_(scales),
        depth_(depth),
        most_rows_(most_rows),
        stride_(StaggeredStride(QuantizedFloats(depth))),
        refines_(refines) {}

  void Carve(Workspace& workspace) {
    remainder_ = workspace.Take<float>(RoundUp(depth_, kStrip));
    terms_ = workspace.Take<float>((1 + refines_) * most_rows_ * stride_);
    shares_ = workspace.Take<float>(most_rows_ * kOffsets);
    refined_c_ = workspace.Take<float*>(refines_ ? most_rows_ : 0);
  }

  // Calls `multiply` with `product` on its rounded rows, and again if any has a second term.
  template <class F>
  void ForTerms(const Routines& routines, Product product, const F& multiply) {
    float* const second_terms = terms_ + most_rows_ * stride_;
    Index refined = 0;
    for (Index n = 0; n < product.rows; ++n) {
      float* first_term = terms_ + n * stride_;
      if (!routines.quantize({product.a[n], scales_.rows, depth_, remainder_, first_term, refines_,
                              scales_.offsets, shares_ + n * kOffsets}))
        continue;
      routines.quantize({nullptr, nullptr, depth_, remainder_, second_terms + refined * stride_});
      refined_c_[refined++] = product.c[n];
    }
    product.a = {terms_, stride_};
    multiply(product);
    if (refined == 0) return;
    product.rows = refined;
    product.a = {second_terms, stride_};
    product.c = Rows<float>::Listed(refined_c_);
    product.accumulate = true;
    multiply(product);
  }

  // How much of an offset the last `ForTerms` left out of a row's terms.
  float Share(Index row, int offset) const { return shares_[row * kOffsets + offset]; }

 private:
  Scales scales_;
  Index depth_ = 0, most_rows_ = 0, stride_ = 0;
  bool refines_ = false;
  float *remainder_ = nullptr, *terms_ = nullptr, *shares_ = nullptr;
  float** refined_c_ = nullptr;
};

}  // namespace jseq
