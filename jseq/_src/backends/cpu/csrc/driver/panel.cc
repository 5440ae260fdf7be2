#include "driver/panel.h"

#include <algorithm>

namespace jseq {

Panel::Panel(const Routines& routines, const Matrix& matrix, Use use)
    : routines_(&routines),
      matrix_(matrix),
      use_(use),
      source_{matrix.weights, matrix.stride, {}, 0},
      dots_(use.may_round && TakesDots(routines, matrix.weights.dtype, matrix.depth)) {
  const bool in_strips = matrix.layout == Layout::kStrips;
  use_.keep = !in_strips && (use.keep || matrix.layout == Layout::kColumns);
  const bool as_it_is = in_strips || dots_ || (use_.keep && use.keep_halves);
  packed_as_ = as_it_is ? matrix.weights.dtype : Dtype::kFloat32;
  const bool converts = use.factor != (dots_ ? Dtype::kBfloat16 : Dtype::kFloat32);
  converted_stride_ = packed_as_ == Dtype::kInt8 ? StaggeredStride(QuantizedFloats(matrix.depth))
                      : converts                 ? StaggeredStride(matrix.depth >> dots_)
                                                 : 0;
}

void Panel::Take(Index first, Index count) {
  Columns* last = source_.ranges + std::max(source_.count - 1, 0);
  if (source_.count > 0 && last->first + last->count == first) {
    last->count += count;
  } else if (count > 0) {
    source_.ranges[source_.count++] = {first, count};
  }
  columns_ += count;
}

void Panel::Carve(Workspace& workspace) {
  const Index rows = use_.most_rows, terms = 1 + matrix_.scales.refines;
  if (converted_stride_) converted_ = workspace.Take<float>(terms * rows * converted_stride_);
  if (use_.keep) kept_ = workspace.Take(matrix_.depth * RoundUp(columns_, kStrip), packed_as_).data;
  if (packed_as_ != Dtype::kInt8) return;
  remainder_ = workspace.Take<float>(RoundUp(matrix_.depth, kStrip));
  shares_ = workspace.Take<float>(rows * kOffsets);
  refined_ = workspace.Take<float*>(rows);
}

void Panel::Multiply(Product product, float* scratch) {
  if (columns_ == 0) return;
  const Index depth = product.depth = matrix_.depth;
  product.packed_as = packed_as_;
  product.dots = dots_;
  if (packed_as_ == Dtype::kInt8) return MultiplyInt8(product);
  for (Index n = 0; converted_stride_ && n < product.rows; ++n) {
    float* row = converted_ + n * converted_stride_;
    dots_ ? routines_->narrow(product.a[n], depth, Dtype::kBfloat16, row)
          : routines_->widen({product.a[n], use_.factor}, depth, row);
  }
  if (converted_stride_) product.a = {converted_, converted_stride_};
  if (matrix_.layout == Layout::kStrips) return MultiplyStrips(product);
  product.columns = columns_;
  product.b = use_.keep ? kept_ : scratch;
  if (!is_kept_ && matrix_.layout == Layout::kColumns) PackInto(kept_);
  if (!is_kept_ && matrix_.layout == Layout::kRows) product.source = &source_;
  product.keep = is_kept_ = use_.keep;
  routines_->multiply(product);
}

void Panel::PackInto(void* strips) const {
  const Index depth = matrix_.depth;
  if (matrix_.layout == Layout::kRows) {
    return routines_->pack(source_, depth, columns_, {strips, packed_as_});
  }
  constexpr Index kRows = 256;  // at once, so that those to be narrowed stay in L1
  alignas(64) float wide[kRows * kStrip] = {};
  const bool is_narrow = packed_as_ != Dtype::kFloat32;
  for (Index done = 0; done < columns_; done += kStrip) {
    const Index count = std::min(kStrip, columns_ - done), first = source_.ranges[0].first + done;
    for (Index k = 0, rows; k < depth; k += rows) {
      const Index row = (matrix_.first_row + k) % depth;
      rows = std::min({kRows, depth - k, depth - row});
      const void* from[kStrip];
      for (Index n = 0; n < count; ++n) {
        from[n] = matrix_.weights.From((first + n) * matrix_.stride + row).data;
      }
      void* to = Writable{strips, packed_as_}.From(done * depth + k * kStrip).data;
      routines_->transpose(from, matrix_.weights.dtype, count, rows,
                           is_narrow ? wide : static_cast<float*>(to), kStrip);
      if (is_narrow) routines_->narrow(wide, rows * kStrip, packed_as_, to);
    }
  }
}

void Panel::MultiplyStrips(const Product& whole) const {
  for (int n = 0; n < source_.count; ++n) {
    const Columns* range = source_.ranges + (whole.backwards ? source_.count - 1 - n : n);
    Index column = 0;
    for (const Columns* before = source_.ranges; before < range; ++before) column += before->count;
    Product product = whole;
    product.columns = range->count;
    product.c = product.c.From(column);
    if (product.bias) product.bias += column;
    // With no source, a product only reads `b`.
    product.b = const_cast<void*>(matrix_.weights.From(range->first * product.depth).data);
    if (matrix_.scales.columns) product.column_scales = matrix_.scales.columns + 2 * range->first;
    routines_->multiply(product);
  }
}

// Each row is rounded on its own, so its result depends neither on the others nor on their number.
void Panel::MultiplyInt8(Product product) const {
  const Scales& scales = matrix_.scales;
  const Index depth = matrix_.depth, stride = converted_stride_;
  float* const second_terms = converted_ + use_.most_rows * stride;
  Product second = product;
  second.rows = 0;
  for (Index n = 0; n < product.rows; ++n) {
    if (!product.accumulate && !product.bias) std::fill_n(product.c[n], columns_, 0.f);
    if (!routines_->quantize({product.a[n], scales.rows, depth, remainder_, converted_ + n * stride,
                              scales.refines, scales.offsets, shares_ + n * kOffsets}))
      continue;
    routines_->quantize({nullptr, nullptr, depth, remainder_, second_terms + second.rows * stride});
    refined_[second.rows++] = product.c[n];
  }
  product.a = {converted_, stride};
  product.accumulate |= !product.bias;
  second.a = {second_terms, stride};
  second.c = Rows<float>::Listed(refined_);
  second.accumulate = true;
  for (Product* term : {&product, &second}) {
    term->depth = RoundUp(depth, 4);
    term->int8_dots = routines_->has_int8_dots;
    if (term->rows) MultiplyStrips(*term);
  }
  for (Index n = 0; n < product.rows * kOffsets; ++n) {  // These meet the exact weights.
    if (shares_[n] == 0) continue;
    float* sums = product.c[n / kOffsets];
    for (const Columns* range = source_.ranges; range < source_.ranges + source_.count;
         sums += range++->count) {
      const float* exact = scales.products + n % kOffsets * matrix_.stride + range->first;
      for (Index j = 0; j < range->count; ++j) sums[j] += shares_[n] * exact[j];
    }
  }
}

Matrix PackedOnce::Of(const Routines& routines, const Matrix& matrix, Index columns,
                      Panel::Use use) {
  const Index padded = RoundUp(columns, kStrip);
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!strips_) {
    use.keep = true;
    Panel whole(routines, matrix, use);
    whole.Take(0, columns);
    dtype_ = whole.packed_as_;
    strips_.reset(Allocate(matrix.depth * padded * BytesOf(dtype_), /*most_waste=*/1).data);
    whole.PackInto(strips_.get());
  }
  return {{strips_.get(), dtype_}, Layout::kStrips, matrix.depth, padded};
}

}  // namespace jseq
