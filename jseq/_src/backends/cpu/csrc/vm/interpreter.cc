// Runs a program as the driver's cell, forwards or unwinding. A team shares out a product by
// columns and the other operations by rows.
#include <tuple>

#include "driver/lane.h"
#include "driver/outer_factor.h"
#include "driver/panel.h"

namespace jseq {
namespace {

constexpr Index kMostBandRows = 16;
constexpr Index kBandFloats = 6 << 10;  // what a band may touch, and stay in L1
// With fewer elements to compute, a stage is over before another thread would hear of it.
constexpr Index kElementsWorthSharing = 6 << 10;

// What one member of a team works in.
struct alignas(128) Member {
  float *band_rows[kMostBandRows], *total_rows[kMostBandRows];
  float* const** tables;  // for each space
  Upcoming* upcoming;
};

// An outer product's share of a lane. It leaves a factor to the first one that has the same.
struct Outer {
  OuterFactor left;
  bool dots;
  size_t same_left = 0, same_right = 0;
  float *narrow_right = nullptr, *total = nullptr;
};

class InterpretingLane final : public Lane {
 public:
  InterpretingLane(const Call& call, int index, const Interpreted& interpreted)
      : Lane(call, index),
        call_(interpreted),
        program_(*call_.programs[direction_]),
        fixed_(call_.Floats(program_.fixed)),
        band_stride_(StaggeredStride(program_.widths[kBand])),
        step_stride_(StaggeredStride(program_.widths[kStep])),
        slot_stride_(StaggeredStride(program_.widths[kSlot])),
        band_rows_(std::clamp<Index>(kBandFloats / band_stride_, 1, kMostBandRows)),
        members_(plan_.TeamSize()) {
    unwinds_ = call_.unwind;
    for (int phase = 0; phase < kPhases; ++phase) {
      for (const Stage& stage : program_.phases[phase]) {
        for (const ProductInstruction& product : stage.products) AddPanels(phase, product);
      }
    }
    for (const OuterInstruction& outer : program_.outers) AddOuter(outer);
    for (const Stream& s : program_.streams) {
      if (!s.rows.written || !s.by_position) continue;
      Writes(call_.Floats(s.rows), sizeof(float) * s.stride, sizeof(float) * s.width, s.zeroed);
    }
  }

 private:
  void AddPanels(int phase, const ProductInstruction& p) {
    Matrix matrix{{call_.Start(p.matrix).data, p.dtype}, p.layout, p.depth, p.stride};
    if (p.dtype == Dtype::kInt8) {
      matrix.scales = {call_.Floats(p.scales[0]), call_.Floats(p.scales[1]),
                       call_.Floats(p.scales[2]), call_.Floats(p.scales[3]), p.refines};
    }
    const bool at_steps = phase == kEachStep;
    const Panel::Use use{at_steps ? plan_.pass_rows : plan_.chunk_slots, Dtype::kFloat32, p.rounds,
                         at_steps ? plan_.keep_recurrent : plan_.keep_input,
                         plan_.keep_halves && (at_steps || plan_.chunk_slots == plan_.pass_rows)};
    if (p.constant) matrix = p.constant->Of(routines_, matrix, p.columns, use);
    for (int part = 0; part < plan_.parts; ++part) {
      const Range columns = Share(p.columns, plan_.parts, part, kStrip);
      panels_[phase].emplace_back(routines_, matrix, use).Take(columns.begin, columns.size());
    }
  }

  void AddOuter(const OuterInstruction& own) {
    const auto first_with = [&](Place OuterInstruction::* factor, Index OuterInstruction::* width) {
      const auto key = [&](const OuterInstruction& o) {
        return std::tuple((o.*factor).space, (o.*factor).offset, o.*width, o.rounds);
      };
      size_t first = 0;
      while (key(program_.outers[first]) != key(own)) ++first;
      return first;
    };
    const bool dots = own.rounds && routines_.has_dots;
    outers_.push_back({{routines_, plan_, own.rows, dots},
                       dots,
                       first_with(&OuterInstruction::left, &OuterInstruction::rows),
                       first_with(&OuterInstruction::right, &OuterInstruction::columns)});
  }

  void Carve(Workspace& workspace) override {
    const Index slots = plan_.chunk_slots, totals = program_.widths[kTotals];
    float* steps = workspace.Take<float>(plan_.pass_rows * step_stride_);
    for (int side = 0; side < sides(); ++side) {
      slots_[side] = workspace.Take<float>(slots * slot_stride_);
      tables_[side] = workspace.Take<float*>(program_.spaces() * slots);
      for (Index n = 0; steps && n < slots; ++n) {
        // Only the steps use that space, and they have no more rows than this.
        Table(side, kStep)[n] = steps + std::min(n, plan_.pass_rows - 1) * step_stride_;
        Table(side, kSlot)[n] = slots_[side] + n * slot_stride_;
        Table(side, kFixed)[n] = fixed_;
      }
    }
    for (int number = 0; number < plan_.TeamSize(); ++number) {
      Member& member = members_[number];
      float* band = workspace.Take<float>(band_rows_ * band_stride_);
      float* result = totals ? call_.Floats(program_.totals) : nullptr;
      std::fill_n(member.total_rows, kMostBandRows,
                  TakeTotal(workspace, result, totals, false, number));
      member.tables = workspace.Take<float* const*>(program_.spaces());
      member.upcoming = workspace.Take<Upcoming>(program_.spaces() * kMostBandRows);
      if (!band) continue;
      for (Index n = 0; n < band_rows_; ++n) member.band_rows[n] = band + n * band_stride_;
      member.tables[kBand] = member.band_rows;
      member.tables[kFixed] = Table(0, kFixed);
      member.tables[kTotals] = member.total_rows;
    }
    for (auto& panels : panels_) {
      for (Panel& panel : panels) panel.Carve(workspace);
    }
    for (size_t n = 0; n < outers_.size(); ++n) {
      Outer& outer = outers_[n];
      const auto& [rows, columns, left, right, rounds, total] = program_.outers[n];
      if (outer.same_left == n) outer.left.Carve(workspace);
      if (outer.same_right == n && outer.dots)
        outer.narrow_right = workspace.Take<float>((slots + 1) * NarrowStride(columns));
      outer.total = TakeTotal(workspace, call_.Floats(total), rows * columns, true);
    }
  }

  void StartPass(Workers workers) override { RunForSequences(workers, kStart); }
  void FinishPass(Workers workers) override { RunForSequences(workers, kFinish); }

  void Open(Workers workers, const Chunk& chunk) override {
    for (Index space = kFirstStream; space < program_.spaces(); ++space) {
      const Stream stream = StreamOf(space);
      float **table = Table(chunk.side, space), *first = call_.Floats(stream.rows);
      for (Index n = 0; stream.by_position && n < chunk.size(); ++n) {
        table[n] = first + chunk.slots[n].position * stream.stride;
      }
      for (Index step = 0; !stream.by_position && stream.at_steps && step < chunk.steps; ++step) {
        const Range slots = chunk.Step(step);
        for (Index n = 0; n < slots.size(); ++n)
          table[slots.begin + n] = first + rows_[n].row * stream.stride;
      }
    }
    RunPhase(workers, kBefore, {chunk.side, chunk.size()}, {0, chunk.size()});
  }

  void RunSteps(Workers workers, const Chunk& chunk) override {
    for (Index step = 0; step < chunk.steps; ++step) {
      const Range slots = chunk.Step(step);
      if (call_.resets && !unwinds_) Reset(chunk, slots);
      RunPhase(workers, kEachStep, {chunk.side, chunk.size()}, slots, /*backwards=*/step % 2);
      if (call_.resets && unwinds_) Reset(chunk, slots);
    }
  }

  void Close(Workers workers, const Chunk& chunk) override {
    RunPhase(workers, kAfter, {chunk.side, chunk.size()}, {0, chunk.size()});
    if (outers_.empty()) return;
    workers.Run([&](int part) {
      for (size_t n = 0; n < outers_.size(); ++n) {
        const Place left = program_.outers[n].left;
        const auto row = [&](Index slot) {
          return Table(chunk.side, left.space)[slot] + left.offset;
        };
        if (outers_[n].same_left == n)
          outers_[n].left.Gather(part, chunk.size(), Dtype::kFloat32, row);
      }
    });
    workers.Run([&](int part) { AddOuterProducts(chunk, part, Scratch(workers.first + part)); });
  }

  // A side's tables, and how many of their entries are set.
  struct Listed {
    int side;
    Index size;
  };

  static Index NarrowStride(Index columns) { return StaggeredStride(CeilDiv(columns, 2)); }
  const Stream& StreamOf(Index space) const { return program_.streams[space - kFirstStream]; }
  // A space's row for each slot of a chunk.
  float** Table(int side, Index space) const { return tables_[side] + space * plan_.chunk_slots; }

  void RunForSequences(Workers workers, Phase phase) {
    for (Index space = kFirstStream; space < program_.spaces(); ++space) {
      const Stream& stream = StreamOf(space);
      float **table = Table(0, space), *first = call_.Floats(stream.rows);
      for (Index n = 0; n < row_count_; ++n) table[n] = first + rows_[n].row * stream.stride;
    }
    RunPhase(workers, phase, {0, row_count_}, {0, row_count_});
  }

  void Reset(const Chunk& chunk, Range slots) {
    for (Index n = slots.begin; n < slots.end; ++n) {
      if (chunk.slots[n].previous != Slot::kCleared) continue;
      for (const Stage& stage : program_.phases[kReset])
        RunRows(stage, {chunk.side, chunk.size()}, members_[0], {n, n + 1}, slots.begin);
    }
  }

  void RunPhase(Workers workers, Phase phase, Listed listed, Range slots, bool backwards = false) {
    Panel* panels = panels_[phase].data();
    for (const Stage& stage : program_.phases[phase]) {
      if (!stage.products.empty()) {
        workers.Run([&](int part) {
          for (size_t n = 0; n < stage.products.size(); ++n) {
            Product product = ProductOf(stage.products[n], listed.side, part, slots);
            product.backwards = backwards;
            panels[n * plan_.parts + part].Multiply(product, Scratch(workers.first + part));
          }
        });
        panels += stage.products.size() * plan_.parts;
      } else if (plan_.parts == 1 || slots.size() == 1 ||
                 slots.size() * stage.elements < kElementsWorthSharing) {
        RunRows(stage, listed, members_[workers.first], slots, slots.begin);
      } else {
        workers.Run([&](int part) {
          const Range own = Share(slots.size(), plan_.parts, part);
          const Range rows{slots.begin + own.begin, slots.begin + own.end};
          RunRows(stage, listed, members_[part], rows, slots.begin);
        });
      }
    }
  }

  // `origin` is the slot of the pass's first row.
  void RunRows(const Stage& stage, Listed listed, Member& member, Range slots, Index origin) const {
    const std::vector<RowInstruction>& instructions = stage.rows;
    RowBand band{instructions.data(), instructions.data() + instructions.size(), member.tables};
    const Index spaces = program_.spaces();
    for (Index first = slots.begin; first < slots.end; first += band.rows) {
      band.rows = std::min(band_rows_, slots.end - first);
      member.tables[kStep] = Table(listed.side, kStep) + (first - origin);
      member.tables[kSlot] = Table(listed.side, kSlot) + first;
      for (Index space = kFirstStream; space < spaces; ++space) {
        member.tables[space] = Table(listed.side, space) + first;
      }
      Upcoming* upcoming = member.upcoming;
      Index floats = 0;
      for (const Index space : stage.fetched) {
        const Index next = first + band.rows, end = std::min(next + band.rows, listed.size);
        for (Index n = next; n < end; ++n, floats += StreamOf(space).width) {
          *upcoming++ = {Table(listed.side, space)[n], StreamOf(space).width};
        }
      }
      band.upcoming = member.upcoming;
      band.upcoming_end = upcoming;
      band.lines_at_once = floats ? CeilDiv(floats, kStrip * instructions.size()) : 0;
      routines_.run_rows(band);
    }
  }

  Product ProductOf(const ProductInstruction& p, int side, int part, Range slots) const {
    const auto rows_of = [&](const Place& place) {
      return Table(side, place.space) + (place.space == kStep ? 0 : slots.begin);
    };
    const Index first = part ? Share(p.columns, plan_.parts, part, kStrip).begin : 0;
    Product product{};
    product.rows = slots.size();
    product.a = Rows<const float>::Listed(rows_of(p.in), p.in.offset);
    product.c = Rows<float>::Listed(rows_of(p.out), p.out.offset + first);
    product.accumulate = p.addend == p.kItself;
    product.bias = p.addend == p.kBias ? fixed_ + p.bias + first : nullptr;
    return product;
  }

  void AddOuterProducts(const Chunk& chunk, int part, float* scratch) const {
    for (size_t n = 0; n < outers_.size(); ++n) {
      const Outer& outer = outers_[n];
      const Index width = program_.outers[n].columns;
      const Range columns = Share(width, plan_.parts, part, kStrip);
      if (columns.size() == 0) continue;
      float* right = slots_[chunk.side] + program_.outers[n].right.offset + columns.begin;
      Index stride = slot_stride_;
      if (outer.dots) {
        float* narrow = outers_[outer.same_right].narrow_right + columns.begin / 2;
        stride = NarrowStride(width);
        for (Index slot = 0; outer.same_right == n && slot < chunk.size(); ++slot) {
          routines_.narrow(right + slot * slot_stride_, columns.size(), Dtype::kBfloat16,
                           narrow + slot * stride);
        }
        right = narrow;
      }
      outers_[outer.same_left].left.Multiply(right, stride, chunk.size(), columns.size(),
                                             {outer.total + columns.begin, width}, has_closed_,
                                             scratch);
    }
  }

  const Interpreted& call_;
  const Program& program_;
  float* const fixed_;  // which nothing writes
  const Index band_stride_, step_stride_, slot_stride_, band_rows_;
  std::vector<Member> members_;
  std::vector<Panel> panels_[kPhases];  // for each product, for each part
  std::vector<Outer> outers_;
  float *slots_[2], **tables_[2];
};

}  // namespace

void RunInterpreted(const Routines& routines, const Plan& plan, const Interpreted& call,
                    const Threads& threads) {
  call.CheckArrays();
  Lane::RunAll<InterpretingLane>({routines, plan, call}, threads, call);
}

}  // namespace jseq
