// The backward pass. Only the cell and the product that carries dh run step by step. The gradients
// of the weights and the inputs are large products, once for each chunk of steps.
#include "builtin/replay.h"

namespace jseq {
namespace {

// One direction's gradients that are sums over the rows.
struct Totals : CellOf<float*> {
  float *reset_h, *reset_c;
};

constexpr float* Totals::*kLeaves[] = {&Totals::kernel,  &Totals::recurrent,
                                       &Totals::bias,    &Totals::candidate_bias,
                                       &Totals::reset_h, &Totals::reset_c};
constexpr int kLeafCount = std::size(kLeaves);

Totals TotalsOf(const Layer& layer, const Gradients& gradients, int direction) {
  const auto row = [&](float* both) { return both ? both + direction * layer.hidden : nullptr; };
  return {gradients.weights[direction], row(gradients.reset_h), row(gradients.reset_c)};
}

Index LeafSize(const Layer& layer, int leaf) {
  const Index columns = layer.kind().gates * layer.hidden;
  const Index sizes[] = {layer.inputs * columns, layer.hidden * columns, columns};
  return leaf < 3 ? sizes[leaf] : layer.hidden;
}

class BackwardLane : UnwindingLane {
 public:
  BackwardLane(const Call& call, int index, const Cotangents& cotangents,
               const Gradients& gradients)
      : UnwindingLane(call, index, cotangents.gates),
        given_(cotangents),
        wanted_(gradients),
        totals_(TotalsOf(layer_, gradients, direction_)),
        dx_(gradients.x ? gradients.x + direction_ * layer_.steps * layer_.rows * layer_.inputs
                        : nullptr),
        depth_(gates_ * hidden_),
        dots_(TakesDots(weights_.kernel, hidden_) && TakesDots(weights_.recurrent, hidden_)),
        kernel_dtype_(dots_ ? Dtype::kBfloat16 : Dtype::kFloat32),
        recurrent_dtype_(dots_ || plan_.keep_halves ? weights_.recurrent.dtype : Dtype::kFloat32),
        carry_stride_(StaggeredStride(hidden_)),
        sums_stride_(StaggeredStride(4 * hidden_)),
        factor_stride_(dots_ ? StaggeredStride(2 * hidden_) : sums_stride_),
        transposed_stride_(StaggeredStride(plan_.chunk_slots + dots_)) {}

  void Carve(Workspace& workspace) {
    CarveCommon(workspace);
    CarveReplay(workspace);
    const Index slots = plan_.chunk_slots + dots_, inputs = layer_.inputs;
    recurrent_t_ = workspace.Take(RoundUp(hidden_, kStrip) * depth_, recurrent_dtype_);
    kernel_t_ = workspace.Take(dx_ ? RoundUp(inputs, kStrip) * depth_ : 0, kernel_dtype_);
    dh_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    dc_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    d_sums_ = workspace.Take<float>(slots * sums_stride_);
    factors_ = dots_ ? workspace.Take<float>(slots * factor_stride_) : d_sums_;
    wide_dy_ = workspace.Take<float>(hidden_);
    x_t_ = workspace.Take<float>(inputs * transposed_stride_);
    h_t_ = workspace.Take<float>(hidden_ * transposed_stride_);
    scratch_ = workspace.Take<float>(plan_.parts * kScratchSize);
    x_rows_ = workspace.Take<const void*>(slots);
    dx_rows_ = workspace.Take<float*>(slots);
    // A direction's first lane sums straight into the result. The others are added to it at the
    // end.
    for (int leaf = 0; group_ > 0 && leaf < kLeafCount; ++leaf) {
      if (!(TotalsOf(layer_, wanted_, direction_).*kLeaves[leaf])) continue;
      totals_.*kLeaves[leaf] = workspace.Take<float>(LeafSize(layer_, leaf));
    }
  }

  void Run(const Sequences& sequences, Team& team) {
    if (totals_.bias) std::fill_n(totals_.bias, depth_, 0.f);
    for (float* total : {totals_.candidate_bias, totals_.reset_h, totals_.reset_c}) {
      if (total) std::fill_n(total, hidden_, 0.f);
    }
    team.Run([&](int part) { PackWeights(part); });
    ForPasses(sequences, [&](const Sequence* rows, Index count) { Pass(team, rows, count); });
    if (has_totals_) return;
    if (totals_.kernel) std::fill_n(totals_.kernel, layer_.inputs * depth_, 0.f);
    if (totals_.recurrent) std::fill_n(totals_.recurrent, hidden_ * depth_, 0.f);
  }

  const Totals& totals() const { return totals_; }

 private:
  void Pass(Team& team, const Sequence* rows, Index count) {
    if (dx_ && layer_.mask) {
      team.Run([&](int part) {
        const Range times = Share(layer_.steps, plan_.parts, part);
        ZeroMasked(layer_, rows, count, times, dx_, layer_.inputs * sizeof(float),
                   layer_.inputs * sizeof(float));
      });
    }
    for (Index n = 0; n < count; ++n) {
      std::copy_n(StateRowOrZeros(given_.h, rows[n].row), hidden_, dh_ + n * carry_stride_);
      std::copy_n(StateRowOrZeros(given_.c, rows[n].row), hidden_, dc_ + n * carry_stride_);
    }
    const bool wants_a_state = wanted_.h || wanted_.c || totals_.reset_h || totals_.reset_c;
    StartUnwinding(team, rows, count);
    while (Unwind(team, rows)) {
      ListRows();
      // A step's product needs every part's `d_sums_`, so it waits for the start of the next round.
      for (Index step = 0; step < walk_.steps(); ++step) {
        team.Run([&](int part) {
          if (step > 0) CarryBack(part, step - 1);
          Step(part, step);
          if (step == walk_.steps() - 1) TransposeFactors(part);
        });
      }
      team.Run([&](int part) {
        if (!walk_.finished() || wants_a_state) CarryBack(part, walk_.steps() - 1);
        AddWeightGradients(part);
        if (dx_) MultiplyInputGradient(part);
      });
      has_totals_ = true;
    }
    for (Index n = 0; n < count; ++n) {
      if (wanted_.h)
        std::copy_n(dh_ + n * carry_stride_, hidden_, StateRow(wanted_.h, rows[n].row));
      if (wanted_.c)
        std::copy_n(dc_ + n * carry_stride_, hidden_, StateRow(wanted_.c, rows[n].row));
    }
  }

  Range Inputs(int part) const { return Share(layer_.inputs, plan_.parts, part, kStrip); }

  void PackWeights(int part) const {
    PackTransposed(part, weights_.recurrent, plan_.Units(hidden_, part), kInOrder, recurrent_t_);
    if (dx_) PackTransposed(part, weights_.kernel, Inputs(part), cell_.input_gates, kernel_t_);
  }

  // Packs the transpose of `rows` of the matrix, with its gates in the order of the planes.
  void PackTransposed(int part, Weight matrix, Range rows, const int* gates,
                      Writable packed) const {
    constexpr Index kColumns = 256;  // at once, so that those to be narrowed stay in L1
    float* const scratch = scratch_ + part * kScratchSize;
    for (Index first = rows.begin; first < rows.end; first += kStrip) {
      const Index count = std::min(kStrip, rows.end - first);
      for (Index k = 0, columns; k < depth_; k += columns) {
        columns = std::min(kColumns, hidden_ - k % hidden_);
        const Index column = gates[k / hidden_] * hidden_ + k % hidden_;
        const void* source[kStrip];
        for (Index n = 0; n < count; ++n)
          source[n] = matrix.From((first + n) * depth_ + column).data;
        void* to = packed.From(first * depth_ + k * kStrip).data;
        const bool is_narrow = packed.dtype != Dtype::kFloat32;
        float* wide = is_narrow ? scratch : static_cast<float*>(to);
        routines_.transpose(source, matrix.dtype, count, columns, wide, kStrip);
        if (is_narrow) routines_.narrow(wide, columns * kStrip, packed.dtype, to);
      }
    }
  }

  void ListRows() {
    for (Index n = 0; n < walk_.size(); ++n) {
      const Index position = walk_.slots()[n].position;
      x_rows_[n] = InputRow(position).data;
      if (dx_) dx_rows_[n] = dx_ + position * layer_.inputs;
    }
    if (const Index last = walk_.size(); last < SummedSlots()) {
      x_rows_[last] = h_rows_[last] = zeros_;
      std::fill_n(factors_ + last * factor_stride_, factor_stride_, 0.f);
    }
  }

  // Dot products take slots in pairs, so an odd chunk is padded with a slot of zeros.
  Index SummedSlots() const { return RoundUp(walk_.size(), dots_ ? 2 : 1); }

  float* Factors(Index slot, Index column) const {
    return factors_ + slot * factor_stride_ + (dots_ ? column / 2 : column);
  }

  void Step(int part, Index step) const {
    const Range slots = walk_.Step(step), units = plan_.Units(hidden_, part);
    BackwardStep args{};
    args.units = units.size();
    args.hidden = hidden_;
    for (Index n = 0; n < slots.size(); ++n) {
      const Index position = walk_.slots()[slots.begin + n].position;
      const Index next = walk_.PositionAfter(slots.begin + n);
      args.tape = GatesAt(position) + units.begin;
      args.before = memory_rows_[slots.begin + n] + units.begin;
      args.after = Replayed(slots.begin + n) + units.begin;
      args.next_tape = GatesAt(next) + units.begin;
      args.next_dy = args.dy = zeros_;
      if (const Weight dy{given_.y, layer_.dtype}; dy.data) {
        const Weight row = dy.From(OutputRow(position) + units.begin);
        const bool is_narrow = dy.dtype != Dtype::kFloat32;
        if (is_narrow) routines_.widen(row, units.size(), wide_dy_ + units.begin);
        args.dy = is_narrow ? wide_dy_ + units.begin : static_cast<const float*>(row.data);
        args.next_dy = dy.From(OutputRow(next) + units.begin).data;
      }
      args.dh = dh_ + n * carry_stride_ + units.begin;
      args.dc = dc_ + n * carry_stride_ + units.begin;
      args.d_sums = d_sums_ + (slots.begin + n) * sums_stride_ + units.begin;
      cell_.backward(args);
      for (Index column = 0; dots_ && column < 4 * hidden_; column += hidden_) {
        routines_.narrow(args.d_sums + column, units.size(), Dtype::kBfloat16,
                         Factors(slots.begin + n, column + units.begin));
      }
    }
  }

  // Completes the gradient of the state before `step`.
  void CarryBack(int part, Index step) const {
    const Range slots = walk_.Step(step), units = plan_.Units(hidden_, part);
    Product product{slots.size(),
                    depth_,
                    units.size(),
                    {Factors(slots.begin, cell_.first_recurrent_plane * hidden_), factor_stride_},
                    recurrent_t_.From(units.begin * depth_).data,
                    {dh_ + units.begin, carry_stride_}};
    product.accumulate = true;
    product.packed_as = recurrent_dtype_;
    product.dots = dots_;
    product.backwards = (walk_.steps_before() + step) % 2;
    routines_.multiply(product);
    const auto hand_over = [&](float* carry, float* total) {
      if (total) routines_.add_rows({carry + units.begin}, 1, units.size(), total + units.begin);
      std::fill_n(carry + units.begin, units.size(), 0.f);
    };
    for (Index n = 0; layer_.resets && n < slots.size(); ++n) {
      if (walk_.slots()[slots.begin + n].previous != Slot::kCleared) continue;
      hand_over(dh_ + n * carry_stride_, totals_.reset_h);
      hand_over(dc_ + n * carry_stride_, totals_.reset_c);
    }
  }

  void TransposeFactors(int part) const {
    const Range slots = Share(SummedSlots(), plan_.parts, part, kStrip);
    const auto transpose = [&](const void* const* rows, Dtype dtype, Index width, float* to) {
      if (dots_) {
        return routines_.transpose_pairs(rows + slots.begin, dtype, slots.size(), width,
                                         to + slots.begin / 2, transposed_stride_);
      }
      routines_.transpose(rows + slots.begin, dtype, slots.size(), width, to + slots.begin,
                          transposed_stride_);
    };
    if (totals_.kernel) transpose(x_rows_, layer_.dtype, layer_.inputs, x_t_);
    if (totals_.recurrent) transpose(h_rows_, Dtype::kFloat32, hidden_, h_t_);
  }

  void AddWeightGradients(int part) const {
    const Range units = plan_.Units(hidden_, part);
    // The planes from `first` on belong to these gates. Consecutive gates share one product.
    const auto for_runs = [&](int first, const int* gates, const auto& add) {
      for (int n = 0, count; n < gates_; n += count) {
        count = 1;
        while (plan_.parts == 1 && n + count < gates_ && gates[n + count] == gates[n] + count)
          ++count;
        add((first + n) * hidden_ + units.begin, count * units.size(),
            gates[n] * hidden_ + units.begin);
      }
    };
    const auto add_products = [&](int first, const int* gates, const float* factor_t, Index rows,
                                  float* total) {
      if (!total) return;
      for_runs(first, gates, [&](Index from, Index columns, Index to) {
        Product product{rows,
                        SummedSlots(),
                        columns,
                        {factor_t, transposed_stride_},
                        scratch_ + part * kScratchSize,
                        {total + to, depth_}};
        const Selection source = {{Factors(0, from), kernel_dtype_},
                                  factor_stride_ * 4 / BytesOf(kernel_dtype_),
                                  {{0, columns}},
                                  1};
        product.source = &source;
        product.source_in_cache = true;
        product.packed_as = kernel_dtype_;
        product.dots = dots_;
        product.accumulate = has_totals_;
        routines_.multiply(product);
      });
    };
    const auto add_rows = [&](Index from, Index columns, float* total) {
      routines_.add_rows({d_sums_ + from, sums_stride_}, walk_.size(), columns, total);
    };
    if (totals_.bias) {
      for_runs(0, cell_.input_gates, [&](Index from, Index columns, Index to) {
        add_rows(from, columns, totals_.bias + to);
      });
    }
    if (totals_.candidate_bias) {
      add_rows(3 * hidden_ + units.begin, units.size(), totals_.candidate_bias + units.begin);
    }
    add_products(0, cell_.input_gates, x_t_, layer_.inputs, totals_.kernel);
    add_products(cell_.first_recurrent_plane, kInOrder, h_t_, hidden_, totals_.recurrent);
  }

  void MultiplyInputGradient(int part) const {
    const Range inputs = Inputs(part);
    if (inputs.size() == 0) return;
    Product product{walk_.size(),
                    depth_,
                    inputs.size(),
                    {factors_, factor_stride_},
                    kernel_t_.From(inputs.begin * depth_).data,
                    Rows<float>::Listed(dx_rows_, inputs.begin)};
    product.packed_as = kernel_dtype_;
    product.dots = dots_;
    routines_.multiply(product);
  }

  const Cotangents& given_;
  const Gradients& wanted_;
  Totals totals_;            // this lane's share
  bool has_totals_ = false;  // whether the matrices among them have been written yet
  float* const dx_;
  const Index depth_;
  const bool dots_;                             // whether all products take bfloat16 operands
  const Dtype kernel_dtype_, recurrent_dtype_;  // as they are packed
  const Index carry_stride_, sums_stride_, factor_stride_, transposed_stride_;
  Writable recurrent_t_, kernel_t_;  // transposed and packed
  float *dh_, *dc_;                  // for each row of a pass
  float* wide_dy_;                   // one row's, if it is in half precision
  float* d_sums_;                    // four planes for each slot of a chunk
  float* factors_;       // `d_sums_` as the products read it: in bfloat16 for dot products
  float *x_t_, *h_t_;    // a column for each slot of a chunk
  const void** x_rows_;  // the row of x for each slot
  float** dx_rows_;
  float* scratch_;  // for each part
};

// Adds every other lane's totals to those of its direction's first lane, always in one order.
void SumLanes(const Call& call, const std::vector<BackwardLane>& lanes, const Threads& threads) {
  const int groups = call.plan.row_groups;
  if (groups == 1) return;
  const Index work =
      static_cast<Index>(lanes.size()) * (LeafSize(call.layer, 0) + LeafSize(call.layer, 1));
  const int shares = SummingThreads(work, threads.count);
  RunLanes(threads, shares, 1, [&](int share, Team&) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      for (int leaf = 0; lane % groups > 0 && leaf < kLeafCount; ++leaf) {
        float* total = lanes[lane - lane % groups].totals().*kLeaves[leaf];
        if (!total) continue;
        const Range range = Share(LeafSize(call.layer, leaf), shares, share, kStrip);
        const float* addend = lanes[lane].totals().*kLeaves[leaf];
        call.routines.add_rows({addend + range.begin}, 1, range.size(), total + range.begin);
      }
    }
  });
}

}  // namespace

void RunBackward(const Routines& routines, const Plan& plan, const Layer& layer,
                 const Cotangents& cotangents, const Gradients& gradients, const Threads& threads) {
  for (int direction = 0; direction < layer.directions; ++direction) {
    for (int leaf = 0; leaf < 2; ++leaf) {
      if (float* total = TotalsOf(layer, gradients, direction).*kLeaves[leaf]) {
        AdviseHugePages(total, sizeof(float) * LeafSize(layer, leaf));
      }
    }
  }
  if (gradients.x) {
    AdviseHugePages(gradients.x,
                    sizeof(float) * layer.directions * layer.steps * layer.rows * layer.inputs);
  }
  const Call call{routines, plan, layer};
  const auto sum = [&](const auto& lanes) { SumLanes(call, lanes, threads); };
  RunCall<BackwardLane>(call, threads, sum, cotangents, gradients);
}

}  // namespace jseq
