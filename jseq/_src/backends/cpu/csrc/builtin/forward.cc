// The forward pass. For each chunk of steps: one product of all its inputs, and then for each step
// the recurrent product and the cell. Each part of a team does all that for its own hidden units.
#include "builtin/layer_lane.h"
#include "driver/panel.h"

namespace jseq {
namespace {

struct Part {
  Range units;
  Index plane;  // the width of a plane of sums
  Panel input, recurrent;
  float* bias;     // four planes
  float* sums[2];  // four planes for each slot of a chunk
  Index sums_stride;
  float* c;  // a plane for each row of a pass
};

class ForwardLane final : public LayerLane {
 public:
  ForwardLane(const Call& call, int index, const Layer& layer, const Outputs& outputs)
      : LayerLane(call, index, layer),
        out_(outputs),
        wide_y_(layer.dtype == Dtype::kFloat32 ? static_cast<float*>(outputs.y) : nullptr),
        parts_(plan_.parts),
        recent_stride_(StaggeredStride(hidden_)) {
    const CellOf<Scales>& scales = layer.scales[direction_];
    const Layout layout = layer.packed ? Layout::kStrips : Layout::kRows;
    const Index grain = layer.packed ? kStrip : 1, gate = RoundUp(hidden_, grain);
    const bool rounds = layer.dtype == Dtype::kBfloat16;
    for (int n = 0; n < plan_.parts; ++n) {
      Part& part = parts_[n];
      part.units = Units(n);
      part.plane = RoundUp(part.units.size(), grain);
      part.sums_stride = StaggeredStride(4 * part.plane);
      part.input = {routines_,
                    {weights_.kernel, layout, layer.inputs, gates_ * gate, scales.kernel},
                    {plan_.chunk_slots, layer.dtype, rounds, plan_.keep_input, false}};
      part.recurrent = {
          routines_,
          {weights_.recurrent, layout, hidden_, gates_ * gate, scales.recurrent},
          {plan_.pass_rows, Dtype::kFloat32, rounds, plan_.keep_recurrent, plan_.keep_halves}};
      for (int plane = 0; plane < gates_; ++plane) {
        part.input.Take(cell_.input_gates[plane] * gate + part.units.begin, part.plane);
        part.recurrent.Take(plane * gate + part.units.begin, part.plane);
      }
    }
    const Index bytes = hidden_ * BytesOf(layer.dtype),
                tape = sizeof(float) * kGatePlanes * hidden_;
    if (out_.y) Writes(InY(OutputRow(0)), layer.directions * bytes, bytes, true);
    Writes(out_.gates[direction_], tape, tape, false);
  }

 private:
  void Carve(Workspace& workspace) override {
    LayerLane::Carve(workspace);
    x_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    h_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    recent_h_ = workspace.Take<float>(wide_y_ ? 0 : 2 * plan_.pass_rows * recent_stride_);
    for (Part& part : parts_) {
      part.input.Carve(workspace);
      part.recurrent.Carve(workspace);
      if ((part.bias = workspace.Take<float>(4 * part.plane))) CopyBias(part);
      for (int side = 0; side < sides(); ++side)
        part.sums[side] = workspace.Take<float>(plan_.chunk_slots * part.sums_stride);
      part.c = workspace.Take<float>(out_.c ? plan_.pass_rows * part.plane : 0);
    }
  }

  void Open(Workers workers, const Chunk& chunk) override {
    for (Index n = 0; n < chunk.size(); ++n) {
      x_rows_[n] = static_cast<const float*>(InputRow(chunk.slots[n].position).data);
    }
    workers.Run([&](int n) {
      Product product{};
      product.rows = chunk.size();
      product.a = Rows<const float>::Listed(x_rows_);
      product.c = {parts_[n].sums[chunk.side], parts_[n].sums_stride};
      product.bias = parts_[n].bias;
      parts_[n].input.Multiply(product, Scratch(workers.first + n));
    });
  }

  void RunSteps(Workers workers, const Chunk& chunk) override {
    for (Index step = 0; step < chunk.steps; ++step) {
      const Range slots = chunk.Step(step);
      const Index number = chunk.steps_before + step;
      for (Index n = 0; n < slots.size(); ++n) {
        const Slot slot = chunk.slots[slots.begin + n];
        const float* carried = slot.previous < 0 ? nullptr : NewH(slot.previous, number - 1, n);
        h_rows_[slots.begin + n] = Before(slot, n, layer_.h, layer_.reset_h, carried);
      }
    }
    for (Index step = 0; step < chunk.steps; ++step) {
      workers.Run([&](int n) { Step(parts_[n], chunk, step, Scratch(n)); });
    }
  }

  void FinishPass(Workers) override {
    for (Index n = 0; n < row_count_; ++n) {
      const Index row = rows_[n].row, last = walk_.LastPosition(n);
      const float* h =
          last < 0 ? StateRowOrZeros(layer_.h, row) : NewH(last, rows_[n].length - 1, n);
      std::copy_n(h, hidden_, StateRow(out_.h, row));
      if (last < 0 && out_.c) {
        std::copy_n(StateRowOrZeros(layer_.c, row), hidden_, StateRow(out_.c, row));
      }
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

  void Step(Part& part, const Chunk& chunk, Index step, float* scratch) const {
    const Range slots = chunk.Step(step);
    const Index first = part.units.begin, plane = part.plane, number = chunk.steps_before + step;
    float* sums = part.sums[chunk.side] + slots.begin * part.sums_stride;
    // The planes that the inputs do not feed start as their bias.
    for (Index n = 0; !kind_.adds_products && n < slots.size(); ++n) {
      std::copy_n(part.bias + 3 * plane, plane, sums + n * part.sums_stride + 3 * plane);
    }
    if (number > 0 || layer_.h || layer_.reset_h) {
      Product product{};
      product.rows = slots.size();
      product.a = Rows<const float>::Listed(h_rows_ + slots.begin);
      product.c = {sums + cell_.first_recurrent_plane * plane, part.sums_stride};
      product.accumulate = true;
      product.backwards = number % 2;
      part.recurrent.Multiply(product, scratch);
    }

    ForwardStep args{};
    args.units = part.units.size();
    args.plane = plane;
    args.hidden = hidden_;
    for (Index n = 0; n < slots.size(); ++n) {
      const Slot slot = chunk.slots[slots.begin + n];
      const Index position = slot.position;
      args.sums = sums + n * part.sums_stride;
      args.h_before = h_rows_[slots.begin + n] + first;
      args.h = NewH(position, number, n) + first;
      if (out_.c) {
        args.c = part.c + n * plane;
        args.c_before = Before(slot, n, layer_.c, layer_.reset_c, args.c, first);
        if (number + 1 == rows_[n].length) args.c = StateRow(out_.c, rows_[n].row) + first;
      }
      if (out_.gates[0]) {
        args.tape = GatesRow(out_.gates, position) + first;
        args.next_tape = GatesRow(out_.gates, chunk.PositionAfter(slots.begin + n)) + first;
      }
      cell_.forward(args);
      if (out_.y && !wide_y_)
        routines_.narrow(args.h, args.units, layer_.dtype, InY(OutputRow(position) + first));
    }
  }

  const Outputs& out_;
  float* const wide_y_;  // y, if it can hold `h` for the next step
  std::vector<Part> parts_;
  const Index recent_stride_;
  float* recent_h_;                  // the last two steps' `h`, when `y` does not hold them
  const float **x_rows_, **h_rows_;  // for each slot of a chunk
};

}  // namespace

void RunForward(const Routines& routines, const Plan& plan, const Layer& layer,
                const Outputs& outputs, const Threads& threads) {
  Lane::RunAll<ForwardLane>({routines, plan, layer}, threads, layer, outputs);
}

}  // namespace jseq
