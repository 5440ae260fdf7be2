// The backward pass. Only the cell and the product that carries dh run step by step. The gradients
// of the weights and the inputs are large products, once for each chunk of steps.
#include "lane.h"

namespace jseq {
namespace {

// One direction's gradients that are sums over the rows.
struct Totals : CellOf<float*> {
  float *reset_h, *reset_c;
};

constexpr float* Totals::* kLeaves[] = {&Totals::kernel,  &Totals::recurrent,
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

class BackwardLane : Lane {
 public:
  BackwardLane(const Call& call, int index, const Cotangents& cotangents,
               const Gradients& gradients)
      : Lane(call, index),
        given_(cotangents),
        wanted_(gradients),
        totals_(TotalsOf(layer_, gradients, direction_)),
        dx_(gradients.x ? gradients.x + direction_ * layer_.steps * layer_.rows * layer_.inputs
                        : nullptr),
        depth_(gates_ * hidden_),
        carry_stride_(StaggeredStride(hidden_)),
        sums_stride_(StaggeredStride(4 * hidden_)),
        transposed_stride_(StaggeredStride(plan_.chunk_slots)) {}

  void Carve(Workspace& workspace) {
    CarveCommon(workspace);
    const Index slots = plan_.chunk_slots, inputs = layer_.inputs;
    recurrent_t_ = workspace.Take<float>(RoundUp(hidden_, kStrip) * depth_);
    kernel_t_ = workspace.Take<float>(dx_ ? RoundUp(inputs, kStrip) * depth_ : 0);
    dh_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    dc_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    d_sums_ = workspace.Take<float>(slots * sums_stride_);
    x_t_ = workspace.Take<float>(inputs * transposed_stride_);
    h_t_ = workspace.Take<float>(hidden_ * transposed_stride_);
    scratch_ = workspace.Take<float>(plan_.parts * kScratchSize);
    x_rows_ = workspace.Take<const void*>(slots);
    h_rows_ = workspace.Take<const void*>(slots);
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
        ZeroMasked(layer_, rows, count, times, dx_, layer_.inputs, layer_.inputs);
      });
    }
    for (Index n = 0; n < count; ++n) {
      std::copy_n(StateRowOrZeros(given_.h, rows[n].row), hidden_, dh_ + n * carry_stride_);
      std::copy_n(StateRowOrZeros(given_.c, rows[n].row), hidden_, dc_ + n * carry_stride_);
    }
    const bool wants_a_state = wanted_.h || wanted_.c || totals_.reset_h || totals_.reset_c;
    walk_.Start(layer_, direction_, /*unwind=*/true, rows, count);
    while (walk_.Next()) {
      ListRows();
      // A step's product needs every part's `d_sums_`, so it opens the round after.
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
    PackTransposed(weights_.recurrent, plan_.Units(hidden_, part), kInOrder, recurrent_t_);
    if (dx_) PackTransposed(weights_.kernel, Inputs(part), cell_.input_gates, kernel_t_);
  }

  // Makes `rows` of the matrix the columns of packed strips, with its gates in the planes' order.
  void PackTransposed(Weight matrix, Range rows, const int* gates, float* packed) const {
    for (Index first = rows.begin; first < rows.end; first += kStrip) {
      const Index count = std::min(kStrip, rows.end - first);
      for (int plane = 0; plane < gates_; ++plane) {
        const void* source[kStrip];
        for (Index n = 0; n < count; ++n) {
          source[n] = matrix.From((first + n) * depth_ + gates[plane] * hidden_).data;
        }
        float* to = packed + first * depth_ + plane * hidden_ * kStrip;
        routines_.transpose(source, matrix.dtype, count, hidden_, to, kStrip);
      }
    }
  }

  void ListRows() {
    for (Index n = 0; n < walk_.size(); ++n) {
      const Index position = walk_.slots()[n].position;
      x_rows_[n] = layer_.x + position * layer_.inputs;
      h_rows_[n] = TapeRow(given_.tape, position) + (kind_.tape_planes - 1) * hidden_;
      if (dx_) dx_rows_[n] = dx_ + position * layer_.inputs;
    }
  }

  void Step(int part, Index step) const {
    const Range slots = walk_.Step(step), units = plan_.Units(hidden_, part);
    BackwardStep args{};
    args.units = units.size();
    args.hidden = hidden_;
    for (Index n = 0; n < slots.size(); ++n) {
      const Index position = walk_.slots()[slots.begin + n].position;
      const Index next = walk_.PositionAfter(slots.begin + n);
      args.tape = TapeRow(given_.tape, position) + units.begin;
      args.next_tape = TapeRow(given_.tape, next) + units.begin;
      args.dy = given_.y ? OutputRow(given_.y, position) + units.begin : zeros_;
      args.next_dy = given_.y ? OutputRow(given_.y, next) + units.begin : zeros_;
      args.dh = dh_ + n * carry_stride_ + units.begin;
      args.dc = dc_ + n * carry_stride_ + units.begin;
      args.d_sums = d_sums_ + (slots.begin + n) * sums_stride_ + units.begin;
      cell_.backward(args);
    }
  }

  // Completes the gradient of the state before `step`.
  void CarryBack(int part, Index step) const {
    const Range slots = walk_.Step(step), units = plan_.Units(hidden_, part);
    const float* d_sums = d_sums_ + slots.begin * sums_stride_;
    Product product{slots.size(),
                    depth_,
                    units.size(),
                    {d_sums + cell_.first_recurrent_plane * hidden_, sums_stride_},
                    recurrent_t_ + units.begin * depth_,
                    {dh_ + units.begin, carry_stride_}};
    product.accumulate = true;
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
    const Range slots = Share(walk_.size(), plan_.parts, part, kStrip);
    const auto transpose = [&](const void* const* rows, Index width, float* to) {
      routines_.transpose(rows + slots.begin, Dtype::kFloat32, slots.size(), width,
                          to + slots.begin, transposed_stride_);
    };
    if (totals_.kernel) transpose(x_rows_, layer_.inputs, x_t_);
    if (totals_.recurrent) transpose(h_rows_, hidden_, h_t_);
  }

  void AddWeightGradients(int part) const {
    const Range units = plan_.Units(hidden_, part);
    const auto plane = [&](int index) { return d_sums_ + index * hidden_ + units.begin; };
    const auto add_product = [&](const float* factor_t, Index rows, const float* d_sums,
                                 float* to) {
      Product product{rows,
                      walk_.size(),
                      units.size(),
                      {factor_t, transposed_stride_},
                      scratch_ + part * kScratchSize,
                      {to + units.begin, depth_}};
      const Selection source = {{d_sums}, sums_stride_, {{0, units.size()}}, 1};
      product.source = &source;
      product.source_in_cache = true;
      product.accumulate = has_totals_;
      routines_.multiply(product);
    };
    const auto add_rows = [&](const float* d_sums, float* to) {
      routines_.add_rows({d_sums, sums_stride_}, walk_.size(), units.size(), to + units.begin);
    };
    for (int n = 0; n < gates_; ++n) {
      const Index fed = cell_.input_gates[n] * hidden_;
      if (totals_.bias) add_rows(plane(n), totals_.bias + fed);
      if (totals_.kernel) add_product(x_t_, layer_.inputs, plane(n), totals_.kernel + fed);
      if (totals_.recurrent) {
        add_product(h_t_, hidden_, plane(cell_.first_recurrent_plane + n),
                    totals_.recurrent + n * hidden_);
      }
    }
    if (totals_.candidate_bias) add_rows(plane(3), totals_.candidate_bias);
  }

  void MultiplyInputGradient(int part) const {
    const Range inputs = Inputs(part);
    if (inputs.size() == 0) return;
    routines_.multiply({walk_.size(),
                        depth_,
                        inputs.size(),
                        {d_sums_, sums_stride_},
                        kernel_t_ + inputs.begin * depth_,
                        Rows<float>::Listed(dx_rows_, inputs.begin)});
  }

  const Cotangents& given_;
  const Gradients& wanted_;
  Totals totals_;            // this lane's share
  bool has_totals_ = false;  // whether the matrices among them have been written yet
  float* const dx_;
  const Index depth_, carry_stride_, sums_stride_, transposed_stride_;
  float *recurrent_t_, *kernel_t_;  // transposed and packed
  float *dh_, *dc_;                 // for each row of a pass
  float* d_sums_;                   // four planes for each slot of a chunk
  float *x_t_, *h_t_;               // a column for each slot of a chunk
  const void **x_rows_, **h_rows_;  // where those columns come from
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
  const Call call{routines, plan, layer};
  const auto sum = [&](const auto& lanes) { SumLanes(call, lanes, threads); };
  RunCall<BackwardLane>(call, threads, sum, cotangents, gradients);
}

}  // namespace jseq
