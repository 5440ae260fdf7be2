// The backward pass. Only the cell and the product that carries dh run step by step. The gradients
// of the weights and the inputs are large products, once for each chunk of steps.
#include "builtin/replay.h"
#include "driver/outer_factor.h"
#include "driver/panel.h"

namespace jseq {
namespace {

class BackwardLane final : public UnwindingLane {
 public:
  BackwardLane(const Call& call, int index, const Layer& layer, const Cotangents& cotangents,
               const Gradients& gradients)
      : UnwindingLane(call, index, layer, cotangents.gates),
        given_(cotangents),
        wanted_(gradients),
        dx_(gradients.x ? gradients.x + direction_ * layer.steps * layer.rows * layer.inputs
                        : nullptr),
        depth_(gates_ * hidden_),
        dots_(layer.dtype == weights_.kernel.dtype && layer.dtype == weights_.recurrent.dtype &&
              Panel::TakesDots(routines_, layer.dtype, hidden_)),
        carry_stride_(StaggeredStride(hidden_)),
        sums_stride_(StaggeredStride(4 * hidden_)),
        factor_stride_(dots_ ? StaggeredStride(2 * hidden_) : sums_stride_),
        parts_(plan_.parts),
        x_(routines_, plan_, layer.inputs, dots_),
        h_(routines_, plan_, hidden_, dots_) {
    unwinds_ = true;
    const Dtype factor = dots_ ? Dtype::kBfloat16 : Dtype::kFloat32;
    const Index first_row = cell_.input_gates[0] * hidden_;  // The planes are a rotation of them.
    for (int n = 0; n < plan_.parts; ++n) {
      Part& part = parts_[n];
      part.inputs = Share(dx_ ? layer.inputs : 0, plan_.parts, n, kStrip);
      part.input = {routines_,
                    {weights_.kernel, Layout::kColumns, depth_, depth_, {}, first_row},
                    {plan_.chunk_slots, factor, dots_, true, false}};
      part.input.Take(part.inputs.begin, part.inputs.size());
      part.recurrent = {routines_,
                        {weights_.recurrent, Layout::kColumns, depth_, depth_},
                        {plan_.pass_rows, factor, dots_, true, plan_.keep_halves}};
      part.recurrent.Take(Units(n).begin, Units(n).size());
    }
    Writes(dx_, sizeof(float) * layer.inputs, sizeof(float) * layer.inputs, true);
  }

 private:
  struct Part {
    Range inputs;
    Panel input, recurrent;  // transposed
  };

  void Carve(Workspace& workspace) override {
    UnwindingLane::Carve(workspace);
    for (Part& part : parts_) part.input.Carve(workspace), part.recurrent.Carve(workspace);
    dh_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    dc_ = workspace.Take<float>(plan_.pass_rows * carry_stride_);
    for (int side = 0; side < sides(); ++side) {
      factors_[side] = d_sums_[side] = workspace.Take<float>(plan_.chunk_slots * sums_stride_);
      if (dots_) factors_[side] = workspace.Take<float>((plan_.chunk_slots + 1) * factor_stride_);
    }
    wide_dy_ = workspace.Take<float>(hidden_);
    dx_rows_ = workspace.Take<float*>(plan_.chunk_slots);
    x_.Carve(workspace);
    h_.Carve(workspace);
    const CellOf<float*>& cell = wanted_.weights[direction_];
    totals_ = {TakeTotal(workspace, cell.kernel, layer_.inputs * depth_, true),
               TakeTotal(workspace, cell.recurrent, hidden_ * depth_, true),
               TakeTotal(workspace, cell.bias, depth_, false),
               TakeTotal(workspace, cell.candidate_bias, hidden_, false)};
    const auto reset_total = [&](float* both) {
      return both ? TakeTotal(workspace, both + direction_ * hidden_, hidden_, false) : nullptr;
    };
    reset_h_ = reset_total(wanted_.reset_h);
    reset_c_ = reset_total(wanted_.reset_c);
  }

  void StartPass(Workers workers) override {
    for (Index n = 0; n < row_count_; ++n) {
      std::copy_n(StateRowOrZeros(given_.h, rows_[n].row), hidden_, dh_ + n * carry_stride_);
      std::copy_n(StateRowOrZeros(given_.c, rows_[n].row), hidden_, dc_ + n * carry_stride_);
    }
    UnwindingLane::StartPass(workers);
  }

  // A step's product needs every part's `d_sums_`, so it waits for the start of the next round.
  void RunSteps(Workers workers, const Chunk& chunk) override {
    const bool goes_on = !chunk.is_last || wanted_.h || wanted_.c || reset_h_ || reset_c_;
    for (Index step = 0; step < chunk.steps + goes_on; ++step) {
      workers.Run([&](int part) {
        if (step > 0) CarryBack(chunk, part, step - 1);
        if (step < chunk.steps) Step(chunk, part, step);
      });
    }
  }

  void Close(Workers workers, const Chunk& chunk) override {
    const auto x_row = [&](Index n) { return InputRow(chunk.slots[n].position).data; };
    const auto h_row = [&](Index n) { return h_rows_[chunk.side][n]; };
    for (Index n = 0; dx_ && n < chunk.size(); ++n) {
      dx_rows_[n] = dx_ + chunk.slots[n].position * layer_.inputs;
    }
    workers.Run([&](int part) {
      if (totals_.kernel) x_.Gather(part, chunk.size(), layer_.dtype, x_row);
      if (totals_.recurrent) h_.Gather(part, chunk.size(), Dtype::kFloat32, h_row);
    });
    workers.Run([&](int part) {
      AddWeightGradients(chunk, Units(part), Scratch(workers.first + part));
      Product product{};
      product.rows = chunk.size();
      product.a = {factors_[chunk.side], factor_stride_};
      product.c = Rows<float>::Listed(dx_rows_, parts_[part].inputs.begin);
      parts_[part].input.Multiply(product, nullptr);
    });
  }

  void FinishPass(Workers) override {
    for (Index n = 0; n < row_count_; ++n) {
      const Index row = rows_[n].row;
      if (wanted_.h) std::copy_n(dh_ + n * carry_stride_, hidden_, StateRow(wanted_.h, row));
      if (wanted_.c) std::copy_n(dc_ + n * carry_stride_, hidden_, StateRow(wanted_.c, row));
    }
  }

  float* Factors(const Chunk& chunk, Index slot, Index column) const {
    return factors_[chunk.side] + slot * factor_stride_ + (column >> dots_);
  }

  void Step(const Chunk& chunk, int part, Index step) const {
    const Range slots = chunk.Step(step), units = Units(part);
    BackwardStep args{};
    args.units = units.size();
    args.hidden = hidden_;
    for (Index n = 0, slot = slots.begin; slot < slots.end; ++n, ++slot) {
      const Index position = chunk.slots[slot].position, next = chunk.PositionAfter(slot);
      args.tape = GatesAt(position) + units.begin;
      args.before = memory_rows_[chunk.side][slot] + units.begin;
      args.after = Replayed(chunk, slot) + units.begin;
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
      args.d_sums = d_sums_[chunk.side] + slot * sums_stride_ + units.begin;
      cell_.backward(args);
      for (Index column = 0; dots_ && column < 4 * hidden_; column += hidden_) {
        routines_.narrow(args.d_sums + column, units.size(), Dtype::kBfloat16,
                         Factors(chunk, slot, column + units.begin));
      }
    }
  }

  // Completes the gradient of the state before `step`.
  void CarryBack(const Chunk& chunk, int part, Index step) {
    const Range slots = chunk.Step(step), units = Units(part);
    Product product{};
    product.rows = slots.size();
    product.a = {Factors(chunk, slots.begin, cell_.first_recurrent_plane * hidden_),
                 factor_stride_};
    product.c = {dh_ + units.begin, carry_stride_};
    product.accumulate = true;
    product.backwards = (chunk.steps_before + step) % 2;
    parts_[part].recurrent.Multiply(product, nullptr);
    const auto hand_over = [&](float* carry, float* total) {
      if (total) routines_.add_rows({carry + units.begin}, 1, units.size(), total + units.begin);
      std::fill_n(carry + units.begin, units.size(), 0.f);
    };
    for (Index n = 0; layer_.resets && n < slots.size(); ++n) {
      if (chunk.slots[slots.begin + n].previous != Slot::kCleared) continue;
      hand_over(dh_ + n * carry_stride_, reset_h_);
      hand_over(dc_ + n * carry_stride_, reset_c_);
    }
  }

  void AddWeightGradients(const Chunk& chunk, Range units, float* scratch) const {
    // The planes from `first` on belong to these gates. Consecutive gates share one product.
    // With no factor, the total is a bias's.
    const auto add = [&](int first, const int* gates, int planes, const OuterFactor* factor,
                         float* total) {
      for (int n = 0, count; total && n < planes; n += count) {
        count = 1;
        while (plan_.parts == 1 && n + count < planes && gates[n + count] == gates[n] + count)
          ++count;
        const Index from = (first + n) * hidden_ + units.begin, columns = count * units.size();
        float* to = total + gates[n] * hidden_ + units.begin;
        if (factor) {
          factor->Multiply(Factors(chunk, 0, from), factor_stride_, chunk.size(), columns,
                           {to, depth_}, has_closed_, scratch);
        } else {
          routines_.add_rows({d_sums_[chunk.side] + from, sums_stride_}, chunk.size(), columns, to);
        }
      }
    };
    add(0, cell_.input_gates, gates_, nullptr, totals_.bias);
    add(3, kInOrder, 1, nullptr, totals_.candidate_bias);
    add(0, cell_.input_gates, gates_, &x_, totals_.kernel);
    add(cell_.first_recurrent_plane, kInOrder, gates_, &h_, totals_.recurrent);
  }

  const Cotangents& given_;
  const Gradients& wanted_;
  float* const dx_;
  const Index depth_;
  const bool dots_;  // whether all products take bfloat16 operands
  const Index carry_stride_, sums_stride_, factor_stride_;
  std::vector<Part> parts_;
  OuterFactor x_, h_;
  CellOf<float*> totals_;  // this lane's share
  float *reset_h_, *reset_c_;
  float *dh_, *dc_;    // for each row of a pass
  float* wide_dy_;     // one row's, if it is in half precision
  float* d_sums_[2];   // four planes for each slot of a chunk
  float* factors_[2];  // `d_sums_` as the products read it: in bfloat16 for dot products
  float** dx_rows_;
};

}  // namespace

void RunBackward(const Routines& routines, const Plan& plan, const Layer& layer,
                 const Cotangents& cotangents, const Gradients& gradients, const Threads& threads) {
  Lane::RunAll<BackwardLane>({routines, plan, layer}, threads, layer, cotangents, gradients);
}

}  // namespace jseq
