// The forward pass. For each chunk of steps: one product of all its inputs, and then for each step
// the recurrent product and the cell. Each part of a team does all that for its own hidden units.
#include "lane.h"

namespace jseq {
namespace {

// A block of weights takes a quarter of a small L2, and is read in runs that a prefetcher follows.
constexpr Index kBlockDepth = 64, kBlockColumns = 512;

// The columns of a weight matrix that feed a part's planes.
struct Panel {
  Weight matrix;
  Index depth;
  Columns ranges[4];
  int count;
  Packing packing;
  float* packed;
};

struct Part {
  Range units;
  Panel input, recurrent;
  float* bias;  // four planes
  float* sums;  // four planes for each slot of a chunk
  Index sums_stride;
};

class ForwardLane : Lane {
 public:
  ForwardLane(const Call& call, int index, const Outputs& outputs)
      : Lane(call, index),
        out_(outputs),
        parts_(plan_.parts),
        recent_stride_(StaggeredStride(hidden_)) {
    for (int n = 0; n < plan_.parts; ++n) {
      Part& part = parts_[n];
      part.units = plan_.Units(hidden_, n);
      part.input = MakePanel(weights_.kernel, layer_.inputs, cell_.input_gates, part.units,
                             plan_.input_packing);
      part.recurrent =
          MakePanel(weights_.recurrent, hidden_, kInOrder, part.units, plan_.recurrent_packing);
      part.sums_stride = StaggeredStride(4 * part.units.size());
    }
  }

  void Carve(Workspace& workspace) {
    CarveCommon(workspace);
    x_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    h_rows_ = workspace.Take<const float*>(plan_.chunk_slots);
    recent_h_ = workspace.Take<float>(out_.y ? 0 : 2 * plan_.pass_rows * recent_stride_);
    for (Part& part : parts_) {
      const Index columns = RoundUp(gates_ * part.units.size(), kStrip);
      for (Panel* panel : {&part.input, &part.recurrent}) {
        const Index size = panel->packing == Packing::kWhole    ? panel->depth * columns
                           : panel->packing == Packing::kBlocks ? kBlockDepth * kBlockColumns
                                                                : 0;
        panel->packed = workspace.Take<float>(size);
      }
      part.bias = workspace.Take<float>(4 * part.units.size());
      part.sums = workspace.Take<float>(plan_.chunk_slots * part.sums_stride);
    }
  }

  void Run(const Sequences& sequences, Team& team) {
    bool packed = false;
    ForPasses(sequences, [&](const Sequence* rows, Index count) {
      if (layer_.mask && out_.y) {
        team.Run([&](int n) {
          ZeroMasked(layer_, rows, count, Share(layer_.steps, team.size(), n), OutputRow(out_.y, 0),
                     layer_.directions * hidden_, hidden_);
        });
      }
      walk_.Start(layer_, direction_, /*unwind=*/false, rows, count);
      while (walk_.Next()) {
        ListRows(rows);
        for (Index step = 0; step < walk_.steps(); ++step) {
          team.Run([&](int n) {
            if (!packed) PackWeights(parts_[n]);
            if (step == 0) MultiplyInputs(parts_[n]);
            Step(parts_[n], rows, step);
          });
          packed = true;
        }
      }
      WriteFinalState(rows, count);
    });
  }

 private:
  Panel MakePanel(Weight matrix, Index depth, const int* gates, Range units,
                  Packing packing) const {
    if (packing == Packing::kNone && matrix.dtype != Dtype::kFloat32) packing = Packing::kBlocks;
    Panel panel{matrix, depth, {}, 0, packing, nullptr};
    for (int plane = 0; plane < gates_; ++plane) {
      const Index first = gates[plane] * hidden_ + units.begin;
      Columns* last = panel.ranges + std::max(panel.count - 1, 0);
      if (panel.count > 0 && last->first + last->count == first) {
        last->count += units.size();
      } else {
        panel.ranges[panel.count++] = {first, units.size()};
      }
    }
    return panel;
  }

  void PackWeights(const Part& part) const {
    const Index width = gates_ * hidden_, units = part.units.size();
    for (const Panel* panel : {&part.input, &part.recurrent}) {
      if (panel->packing != Packing::kWhole) continue;
      routines_.pack(panel->matrix, panel->depth, width, panel->ranges, panel->count,
                     panel->packed);
    }
    // Packed strips of a single row are that row.
    std::fill_n(part.bias, 4 * units, 0.f);
    if (weights_.bias.data) {
      routines_.pack(weights_.bias, 1, width, part.input.ranges, part.input.count, part.bias);
    }
    if (weights_.candidate_bias.data) {
      const Columns own = {part.units.begin, units};
      routines_.pack(weights_.candidate_bias, 1, hidden_, &own, 1, part.bias + 3 * units);
    }
  }

  // Where `h` goes at step `number` of a pass's row `n`. The next step reads it from there.
  float* NewH(Index position, Index number, Index n) const {
    if (out_.y) return OutputRow(out_.y, position);
    return recent_h_ + (number % 2 * plan_.pass_rows + n) * recent_stride_;
  }

  void ListRows(const Sequence* rows) {
    for (Index step = 0; step < walk_.steps(); ++step) {
      const Range slots = walk_.Step(step);
      for (Index n = slots.begin; n < slots.end; ++n) {
        const auto [position, previous] = walk_.slots()[n];
        x_rows_[n] = layer_.x + position * layer_.inputs;
        h_rows_[n] = previous == Slot::kCleared ? zeros_
                     : previous == Slot::kInitial
                         ? StateRowOrZeros(layer_.h, rows[n - slots.begin].row)
                         : NewH(previous, walk_.steps_before() + step - 1, n - slots.begin);
      }
    }
  }

  // Completes `product` with a panel as its right operand.
  void Multiply(Product product, const Panel& panel, const Part& part) const {
    product.depth = panel.depth;
    if (panel.packing == Packing::kWhole) {
      product.columns = gates_ * part.units.size();
      product.b = Strips::Packed(panel.packed, panel.depth);
      return routines_.multiply(product);
    }
    const Index width = panel.packing == Packing::kBlocks ? kBlockColumns : gates_ * hidden_;
    for (const Columns* range = panel.ranges; range < panel.ranges + panel.count; ++range) {
      for (Index done = 0; done < range->count; done += width) {
        product.columns = std::min(width, range->count - done);
        MultiplyUnpacked(product, panel, {range->first + done, product.columns});
        product.c.first += product.columns;
        if (product.bias) product.bias += product.columns;
      }
    }
  }

  void MultiplyUnpacked(Product product, const Panel& panel, Columns columns) const {
    const Index width = gates_ * hidden_;
    if (panel.packing == Packing::kNone) {
      const void* first = panel.matrix.From(columns.first).data;
      product.b = Strips::Plain(static_cast<const float*>(first), width);
      product.streamed = true;
      return routines_.multiply(product);
    }
    for (Index k = 0; k < panel.depth; k += kBlockDepth, product.accumulate = true) {
      product.depth = std::min(kBlockDepth, panel.depth - k);
      routines_.pack(panel.matrix.From(k * width), product.depth, width, &columns, 1, panel.packed);
      product.a.column = k;
      product.b = Strips::Packed(panel.packed, product.depth);
      routines_.multiply(product);
    }
  }

  void MultiplyInputs(const Part& part) const {
    Product product{};
    product.rows = walk_.size();
    product.a = Rows<const float>::Listed(x_rows_);
    product.c = {part.sums, part.sums_stride};
    product.bias = part.bias;
    Multiply(product, part.input, part);
  }

  void Step(const Part& part, const Sequence* rows, Index step) const {
    const Range slots = walk_.Step(step);
    const Index first = part.units.begin, units = part.units.size();
    const Index number = walk_.steps_before() + step;
    float* sums = part.sums + slots.begin * part.sums_stride;
    // The planes that the inputs do not feed start as their bias.
    for (Index n = 0; gates_ < 4 && n < slots.size(); ++n) {
      std::copy_n(part.bias + 3 * units, units, sums + n * part.sums_stride + 3 * units);
    }
    if (number > 0 || layer_.h) {
      Product product{};
      product.rows = slots.size();
      product.a = Rows<const float>::Listed(h_rows_ + slots.begin);
      product.c = {sums + cell_.first_recurrent_plane * units, part.sums_stride};
      product.accumulate = true;
      product.backwards = number % 2;
      Multiply(product, part.recurrent, part);
    }

    ForwardStep args{};
    args.units = units;
    args.hidden = hidden_;
    for (Index n = 0; n < slots.size(); ++n) {
      const auto [position, previous] = walk_.slots()[slots.begin + n];
      args.sums = sums + n * part.sums_stride;
      args.h_before = h_rows_[slots.begin + n] + first;
      args.h = NewH(position, number, n) + first;
      if (out_.c) {  // `c` is carried in the array that returns it.
        args.c_before = args.c = StateRow(out_.c, rows[n].row) + first;
        if (previous == Slot::kCleared) args.c_before = zeros_;
        if (previous == Slot::kInitial)
          args.c_before = StateRowOrZeros(layer_.c, rows[n].row) + first;
      }
      if (out_.tape) {
        args.tape = TapeRow(out_.tape, position) + first;
        args.next_tape = TapeRow(out_.tape, walk_.PositionAfter(slots.begin + n)) + first;
      }
      cell_.forward(args);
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
  std::vector<Part> parts_;
  const Index recent_stride_;
  float* recent_h_;                  // the last two steps' `h`, when there is no `y` to hold them
  const float **x_rows_, **h_rows_;  // for each slot of a chunk
};

}  // namespace

void RunForward(const Routines& routines, const Plan& plan, const Layer& layer,
                const Outputs& outputs, const Threads& threads) {
  const size_t y_bytes = sizeof(float) * layer.steps * layer.rows * layer.directions * layer.hidden;
  if (outputs.y) AdviseHugePages(outputs.y, y_bytes);
  if (outputs.tape) AdviseHugePages(outputs.tape, y_bytes * TapePlanes(layer.cell));
  RunCall<ForwardLane>({routines, plan, layer}, threads, [](auto&) {}, outputs);
}

}  // namespace jseq
