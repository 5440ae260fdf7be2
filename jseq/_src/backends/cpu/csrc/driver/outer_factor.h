// A matrix's gradient is a sum of outer products, which is one large product for each chunk.
#pragma once

#include <algorithm>

#include "runtime/plan.h"
#include "runtime/workspace.h"

namespace jseq {

// The left factor, with a column for each slot. Dot products take slots in pairs, so then an odd
// chunk gets a slot of zeros.
class OuterFactor {
 public:
  OuterFactor(const Routines& routines, const Plan& plan, Index width, bool dots)
      : routines_(routines),
        width_(width),
        stride_(StaggeredStride(RoundUp(plan.chunk_slots, 2) >> dots)),
        parts_(plan.parts),
        dots_(dots) {}

  void Carve(Workspace& workspace) {
    columns_ = workspace.Take<float>(width_ * stride_);
    if ((zeros_ = workspace.Take<float>(width_))) std::fill_n(zeros_, width_, 0.f);
  }

  // Takes in one part's share of the slots. `row(slot)` is the address of its vector.
  template <class F>
  void Gather(int part, Index slots, Dtype dtype, const F& row) const {
    const Range share = Share(RoundUp(slots, 1 + dots_), parts_, part, kStrip);
    for (Index first = share.begin; first < share.end; first += kStrip) {
      const Index count = std::min(kStrip, share.end - first);
      const void* rows[kStrip];
      for (Index n = 0; n < count; ++n) rows[n] = first + n < slots ? row(first + n) : zeros_;
      (dots_ ? routines_.transpose_pairs : routines_.transpose)(
          rows, dtype, count, width_, columns_ + (first >> dots_), stride_);
    }
  }

  // `right` has a row for each slot, `stride` floats apart. For dot products it is in bfloat16, and
  // has room for one more.
  void Multiply(void* right, Index stride, Index slots, Index columns, Rows<float> total,
                bool accumulate, float* scratch) const {
    if (dots_ && slots % 2)
      std::fill_n(static_cast<char*>(right) + 4 * stride * slots++, 2 * columns, 0);
    Product product{width_, slots, columns, {columns_, stride_}, scratch, total, accumulate};
    product.dots = dots_;
    product.packed_as = dots_ ? Dtype::kBfloat16 : Dtype::kFloat32;
    const Selection source = {{right, product.packed_as}, stride << dots_, {{0, columns}}, 1};
    product.source = &source;
    product.source_in_cache = true;
    routines_.multiply(product);
  }

 private:
  const Routines& routines_;
  const Index width_, stride_;
  const int parts_;
  const bool dots_;
  float *columns_, *zeros_;
};

}  // namespace jseq
