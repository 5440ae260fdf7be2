// The columns of a weight matrix that feed one part's planes, and the products by them.
#pragma once

#include <algorithm>

#include "builtin/quantized_rows.h"
#include "runtime/plan.h"
#include "runtime/workspace.h"

namespace jseq {

// The width of a plane of sums. Prepacked weights pad it to whole strips.
inline Index PlaneWidth(const Layer& layer, Index units) {
  return layer.packed ? RoundUp(units, kStrip) : units;
}

class Panel {
 public:
  Panel() = default;
  // `gates` feed the planes in order. With `keep`, the first product leaves a packed copy, in
  // the matrix's own dtype with `as_it_is` or `dots`, and otherwise in floats.
  Panel(const Layer& layer, Weight matrix, Index depth, const int* gates, Range units, bool keep,
        bool as_it_is, bool dots)
      : source_{matrix, layer.kind().gates * layer.hidden, {}, 0},
        depth_(depth),
        padded_columns_(layer.kind().gates * PlaneWidth(layer, layer.hidden)),
        came_packed_(layer.packed),
        keep_(keep),
        dots_(dots),
        packed_as_(came_packed_ || dots || (keep && as_it_is) ? matrix.dtype : Dtype::kFloat32) {
    const Index width = PlaneWidth(layer, units.size());
    for (int plane = 0; plane < layer.kind().gates; ++plane, columns_ += width) {
      const Index first = gates[plane] * PlaneWidth(layer, layer.hidden) + units.begin;
      Columns* last = source_.ranges + std::max(source_.count - 1, 0);
      if (source_.count > 0 && last->first + last->count == first) {
        last->count += width;
      } else {
        source_.ranges[source_.count++] = {first, width};
      }
    }
  }

  // For a matrix in int8. A product may then have up to `most_rows` rows.
  void SetScales(Scales scales, Index most_rows, bool refines) {
    column_scales_ = scales.columns;
    offset_products_ = scales.products;
    quantized_ = {scales, depth_, most_rows, refines};
    depth_ = RoundUp(depth_, 4);
  }

  void Carve(Workspace& workspace) {
    if (column_scales_) quantized_.Carve(workspace);
    if (came_packed_) return;
    memory_ = keep_ ? workspace.Take(depth_ * RoundUp(columns_, kStrip), packed_as_).data
                    : workspace.Take<float>(kScratchSize);
  }

  // Completes `product` with this panel as its right operand, and runs it.
  void Multiply(const Routines& routines, Product& product) {
    product.depth = depth_;
    product.packed_as = packed_as_;
    product.dots = dots_;
    product.int8_dots = routines.has_int8_dots;
    if (column_scales_) {
      quantized_.ForTerms(routines, product,
                          [&](const Product& term) { MultiplyRanges(routines, term); });
      return AddOffsets(product);
    }
    if (came_packed_) return MultiplyRanges(routines, product);
    product.columns = columns_;
    product.b = memory_;
    if (!kept_) {
      product.source = &source_;
      product.keep = kept_ = keep_;
    }
    routines.multiply(product);
  }

 private:
  // Each range of a matrix that came packed is a run of whole strips.
  void MultiplyRanges(const Routines& routines, const Product& whole) const {
    for (int n = 0; n < source_.count; ++n) {
      const Columns* range = source_.ranges + (whole.backwards ? source_.count - 1 - n : n);
      Index column = 0;
      for (const Columns* before = source_.ranges; before < range; ++before)
        column += before->count;
      Product product = whole;
      product.columns = range->count;
      // With no source, a product only reads `b`.
      product.b = const_cast<void*>(source_.matrix.From(range->first * depth_).data);
      if (column_scales_) product.column_scales = column_scales_ + 2 * range->first;
      product.c = product.c.From(column);
      if (product.bias) product.bias += column;
      routines.multiply(product);
    }
  }

  void AddOffsets(const Product& product) const {
    for (Index row = 0; row < product.rows; ++row) {
      for (int n = 0; n < kOffsets; ++n) {
        const float share = quantized_.Share(row, n);
        if (share == 0) continue;
        float* sums = product.c[row];
        for (const Columns* range = source_.ranges; range < source_.ranges + source_.count;
             sums += range++->count) {
          const float* exact = offset_products_ + n * padded_columns_ + range->first;
          for (Index j = 0; j < range->count; ++j) sums[j] += share * exact[j];
        }
      }
    }
  }

  Selection source_{};
  Index depth_ = 0, columns_ = 0;
  Index padded_columns_ = 0;  // of the whole matrix
  bool came_packed_ = false, keep_ = false, kept_ = false, dots_ = false;
  Dtype packed_as_ = Dtype::kFloat32;
  void* memory_ = nullptr;  // the packed copy, or else scratch space
  const float *column_scales_ = nullptr, *offset_products_ = nullptr;
  QuantizedRows quantized_;
};

}  // namespace jseq
