// The forward pass. For each chunk of steps: one product of all its inputs, and then for each step
// the recurrent product and the cell. Each part of a team does all that for its own hidden units.
#include "builtin/lane.h"
#include "builtin/panel.h"

namespace jseq {
namespace {

struct Part {
  Range units;
  Index plane;  // the width of a plane of sums
  Panel input, recurrent;
  float* bias;  // four planes
  float* sums;  // four planes for each slot of a chunk
  Index sums_stride;
  float* c;  // a plane for each row of a pass
  // For dot products: room for all of `h` for each row of a pass, and where each one is.
  float* narrow_h;
  const float** narrow_rows;
};

class ForwardLane : Lane {
 public:
  ForwardLane(const Call& call, int index, const Outputs& outputs)
      : Lane(call, index),
        out_(outputs),
        is_narrow_(layer_.dtype != Dtype::kFloat32),
        input_dots_(TakesDots(weights_.kernel, layer_.inputs)),
        recurrent_dots_(TakesDots(weights_.recurrent, hidden_)),
        widens_x_(is_narrow_ && !input_dots_),
        wide_y_(is_narrow_ ? nullptr : static_cast<float*>(outputs.y)),
        parts_(plan_.parts),
        x_stride_(StaggeredStride(layer_.inputs)),
        recent_stride_(StaggeredStride(hidden_)) {
    for (int n = 0; n < plan_.parts; ++n) {
      Part& part = parts_[n];
      part.units = plan_.Units(hidden_, n);
      part.plane = PlaneWidth(layer_, part.units.size());
      part.input = {layer_,     weights_.kernel,  layer_.inputs, cell_.input_gates,
                    part.units, plan_.keep_input, false,         input_dots_};
      part.recurrent = {layer_,     weights_.recurrent,   hidden_,           kInOrder,
                        part.units, plan_.keep_recurrent, plan_.keep_halves, recurrent_dots_};
      if (weights_.kernel.dtype == Dtype::kInt8) {
        // The features of x may be in any units, whereas those of h are alike.
        const CellOf<Scales>& scales = layer_.scales[direction_];
        part.input.SetScales(scales.kernel, plan_.chunk_slots, /*refines=*/true);
        part.recurrent.SetScales(scales.recurrent, plan_.pass_rows, /*refines=*/false);
      }
      part.sums_stride = StaggeredStride(4 * part.plane);
    }
  }

  void Carve(Workspace& workspace) {
    CarveCommon(workspace);
    if (plan_.inputs_ahead) {
      ahead_.Carve(workspace, plan_);
      next_sums_ = workspace.Take<float>(plan_.chunk_slots * parts_[0].sums_stride);
    }
    x_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    h_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    recent_h_ = workspace.Take<float>(wide_y_ ? 0 : 2 * plan_.pass_rows * recent_stride_);
    wide_x_ = workspace.Take<float>(widens_x_ ? plan_.chunk_slots * x_stride_ : 0);
    for (Part& part : parts_) {
      part.input.Carve(workspace);
      part.recurrent.Carve(workspace);
      part.bias = workspace.Take<float>(4 * part.plane);
      part.sums = workspace.Take<float>(plan_.chunk_slots * part.sums_stride);
      part.c = workspace.Take<float>(out_.c ? plan_.pass_rows * part.plane : 0);
      part.narrow_h = workspace.Take<float>(recurrent_dots_ ? plan_.pass_rows * recent_stride_ : 0);
      part.narrow_rows = workspace.Take<const float*>(plan_.pass_rows);
    }
  }

  void Run(const Sequences& sequences, Team& team) {
    for (const Part& part : parts_) CopyBias(part);
    ForPasses(sequences, [&](const Sequence* rows, Index count) {
      if (layer_.mask && out_.y) {
        const Index bytes = hidden_ * BytesOf(layer_.dtype);
        team.Run([&](int n) {
          ZeroMasked(layer_, rows, count, Share(layer_.steps, team.size(), n), InY(OutputRow(0)),
                     layer_.directions * bytes, bytes);
        });
      }
      walk_.Start(layer_, direction_, /*unwind=*/false, rows, count);
      plan_.inputs_ahead ? RunWithInputsAhead(team, rows, count) : RunInParts(team, rows);
      WriteFinalState(rows, count);
    });
  }

 private:
  void RunInParts(Team& team, const Sequence* rows) {
    while (walk_.Next()) {
      ListInputs(walk_);
      ListStates(rows);
      for (Index step = 0; step < walk_.steps(); ++step) {
        team.Run([&](int n) {
          if (step == 0) MultiplyInputs(parts_[n], walk_.size(), parts_[n].sums);
          Step(parts_[n], rows, step);
        });
      }
    }
  }

  // One thread makes the next chunk's input product meanwhile, so the two meet once per chunk.
  void RunWithInputsAhead(Team& team, const Sequence* rows, Index count) {
    Part& part = parts_[0];
    const auto multiply_next_inputs = [&] {
      if (!ahead_.Next()) return;
      ListInputs(ahead_);
      MultiplyInputs(part, ahead_.size(), next_sums_);
    };
    ahead_.Start(layer_, direction_, /*unwind=*/false, rows, count);
    multiply_next_inputs();
    while (walk_.Next()) {
      std::swap(part.sums, next_sums_);
      team.Run([&](int thread) {
        if (thread == 1) return multiply_next_inputs();
        ListStates(rows);
        for (Index step = 0; step < walk_.steps(); ++step) Step(part, rows, step);
      });
    }
  }

  void CopyBias(const Part& part) const {
    const auto copy = [&](Weight bias, Index gate, Index plane) {
      routines_.widen(bias.From(gate * hidden_ + part.units.begin), part.units.size(),
                      part.bias + plane * part.plane);
    };
    std::fill_n(part.bias, 4 * part.plane, 0.f);
    for (int plane = 0; weights_.bias.data && plane < gates_; ++plane) {
      copy(weights_.bias, cell_.input_gates[plane], plane);
    }
    if (weights_.candidate_bias.data) copy(weights_.candidate_bias, 0, 3);
  }

  void* InY(Index element) const { return Writable{out_.y, layer_.dtype}.From(element).data; }

  // Where `h` goes at step `number` of a pass's row `n`. The next step reads it from there.
  float* NewH(Index position, Index number, Index n) const {
    if (wide_y_) return wide_y_ + OutputRow(position);
    return recent_h_ + (number % 2 * plan_.pass_rows + n) * recent_stride_;
  }

  void ListInputs(const Walk& walk) {
    for (Index n = 0; n < walk.size(); ++n) {
      const Weight row = InputRow(walk.slots()[n].position);
      if (widens_x_) routines_.widen(row, layer_.inputs, wide_x_ + n * x_stride_);
      x_rows_[n] = widens_x_ ? wide_x_ + n * x_stride_ : static_cast<const float*>(row.data);
    }
  }

  void ListStates(const Sequence* rows) {
    for (Index step = 0; step < walk_.steps(); ++step) {
      const Range slots = walk_.Step(step);
      const Index number = walk_.steps_before() + step;
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = walk_.slots()[slots.begin + n];
        const float* carried = slot.previous < 0 ? nullptr : NewH(slot.previous, number - 1, n);
        h_rows_[slots.begin + n] = Before(slot, rows[n].row, layer_.h, layer_.reset_h, carried);
      }
    }
  }

  void MultiplyInputs(Part& part, Index slots, float* sums) const {
    Product product{};
    product.rows = slots;
    product.a = Rows<const float>::Listed(x_rows_);
    product.c = {sums, part.sums_stride};
    product.bias = part.bias;
    part.input.Multiply(routines_, product);
  }

  // The rows of `h` before a step, in bfloat16.
  Rows<const float> NarrowStates(const Part& part, Range slots) const {
    for (Index n = 0; n < slots.size(); ++n) {
      const Index previous = walk_.slots()[slots.begin + n].previous;
      const bool in_y = out_.y && previous >= 0;
      void* row = in_y ? InY(OutputRow(previous)) : part.narrow_h + n * recent_stride_;
      if (!in_y) routines_.narrow(h_rows_[slots.begin + n], hidden_, layer_.dtype, row);
      part.narrow_rows[n] = static_cast<const float*>(row);
    }
    return Rows<const float>::Listed(part.narrow_rows);
  }

  void Step(Part& part, const Sequence* rows, Index step) const {
    const Range slots = walk_.Step(step);
    const Index first = part.units.begin, plane = part.plane;
    const Index number = walk_.steps_before() + step;
    float* sums = part.sums + slots.begin * part.sums_stride;
    // The planes that the inputs do not feed start as their bias.
    for (Index n = 0; !kind_.adds_products && n < slots.size(); ++n) {
      std::copy_n(part.bias + 3 * plane, plane, sums + n * part.sums_stride + 3 * plane);
    }
    if (number > 0 || layer_.h || layer_.reset_h) {
      Product product{};
      product.rows = slots.size();
      product.a = Rows<const float>::Listed(h_rows_ + slots.begin);
      if (recurrent_dots_) product.a = NarrowStates(part, slots);
      product.c = {sums + cell_.first_recurrent_plane * plane, part.sums_stride};
      product.accumulate = true;
      product.backwards = number % 2;
      part.recurrent.Multiply(routines_, product);
    }

    ForwardStep args{};
    args.units = part.units.size();
    args.plane = plane;
    args.hidden = hidden_;
    for (Index n = 0; n < slots.size(); ++n) {
      const Slot slot = walk_.slots()[slots.begin + n];
      const Index position = slot.position;
      args.sums = sums + n * part.sums_stride;
      args.h_before = h_rows_[slots.begin + n] + first;
      args.h = NewH(position, number, n) + first;
      if (out_.c) {
        args.c = part.c + n * plane;
        args.c_before = Before(slot, rows[n].row, layer_.c, layer_.reset_c, args.c, first);
        if (number + 1 == rows[n].length) args.c = StateRow(out_.c, rows[n].row) + first;
      }
      if (out_.gates[0]) {
        args.tape = GatesRow(out_.gates, position) + first;
        args.next_tape = GatesRow(out_.gates, walk_.PositionAfter(slots.begin + n)) + first;
      }
      cell_.forward(args);
      if (is_narrow_ && out_.y)
        routines_.narrow(args.h, args.units, layer_.dtype, InY(OutputRow(position) + first));
    }
  }

  void WriteFinalState(const Sequence* rows, Index count) const {
    for (Index n = 0; n < count; ++n) {
      const Index row = rows[n].row, last = walk_.LastPosition(n);
      const float* h =
          last < 0 ? StateRowOrZeros(layer_.h, row) : NewH(last, rows[n].length - 1, n);
      std::copy_n(h, hidden_, StateRow(out_.h, row));
      if (last < 0 && out_.c) {
        std::copy_n(StateRowOrZeros(layer_.c, row), hidden_, StateRow(out_.c, row));
      }
    }
  }

  const Outputs& out_;
  const bool is_narrow_;  // whether x and y are in half precision
  const bool input_dots_, recurrent_dots_, widens_x_;
  float* const wide_y_;  // y, if it can hold `h` for the next step
  std::vector<Part> parts_;
  const Index x_stride_, recent_stride_;
  float* wide_x_;                    // a chunk's
  float* recent_h_;                  // the last two steps' `h`, when `y` does not hold them
  const float **x_rows_, **h_rows_;  // for each slot of a chunk
  // With `inputs_ahead`, the next chunk and its sums. Another thread writes them.
  alignas(128) Walk ahead_;
  float* next_sums_;
};

}  // namespace

void RunForward(const Routines& routines, const Plan& plan, const Layer& layer,
                const Outputs& outputs, const Threads& threads) {
  const size_t plane_bytes = sizeof(float) * layer.steps * layer.rows * layer.hidden;
  if (outputs.y)
    AdviseHugePages(outputs.y, plane_bytes * layer.directions * BytesOf(layer.dtype) / 4);
  for (float* gates : outputs.gates) {
    if (gates) AdviseHugePages(gates, plane_bytes * kGatePlanes);
  }
  RunCall<ForwardLane>(
      {routines, plan, layer}, threads, [](auto&) {}, outputs);
}

}  // namespace jseq
