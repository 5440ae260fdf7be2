// Runs a program over a layer, forwards or unwinding. Masks, resets, threads and chunks work as
// for the standard cells. A team shares out a product by columns and the other operations by rows.
#include <algorithm>
#include <tuple>
#include <vector>

#include "runtime/plan.h"
#include "vm/bytecode.h"
#include "runtime/sequences.h"
#include "runtime/team.h"

namespace jseq {
namespace {

constexpr Index kMostBandRows = 16;
constexpr Index kBandFloats = 6 << 10;  // what a band may touch, and stay in L1
// With fewer elements to compute, a stage is over before another thread would hear of it.
constexpr Index kElementsWorthSharing = 6 << 10;

Index Elements(const Stage& stage) {
  Index elements = 0;
  for (const RowInstruction& instruction : stage.rows) elements += instruction.elements();
  return elements;
}

// One part's columns of a product's matrix.
struct MatrixShare {
  Range columns;
  float* packed;  // if it is kept
  bool keep, is_packed;
};

// A stage, and what is worked out once about it.
struct Task {
  const Stage* stage;
  Index elements;
  std::vector<Index> fetched;       // the streams that it goes through, step by step
  std::vector<MatrixShare> shares;  // for each product, for each part
};

// What one member of a team works in.
struct alignas(128) Part {
  float *band, *totals, *scratch;
  float *band_rows[kMostBandRows], *total_rows[kMostBandRows];
  float* const** tables;  // for each space
  Upcoming* upcoming;
};

// Some steps of a pass. Slot n of a step belongs to the pass's row n.
struct alignas(128) Chunk {
  std::vector<float**> tables;  // for each space, its row for each slot
  float* slots;
  Index* starts;  // of each step, and of what would be the next
  bool* cleared;  // for each slot, whether it opens an episode
  Index steps = 0;

  Range All() const { return {0, steps ? starts[steps] : 0}; }
};

// Who runs a phase: the whole team, or one member while the other is at something else.
struct Workers {
  Team* team;
  int first;

  int size() const { return team ? team->size() : 1; }
  template <class F>
  void Run(const F& work) const {
    team ? team->Run(work) : work(0);
  }
};

// One direction of one group of rows.
class alignas(128) InterpretingLane {
 public:
  InterpretingLane(const Routines& routines, const Plan& plan, const Interpreted& call, int index)
      : routines_(routines),
        plan_(plan),
        call_(call),
        direction_(index / plan.row_groups),
        group_(index % plan.row_groups),
        program_(call.programs[direction_]),
        band_stride_(StaggeredStride(program_.widths[kBand])),
        step_stride_(StaggeredStride(program_.widths[kStep])),
        slot_stride_(StaggeredStride(program_.widths[kSlot])),
        factor_stride_(StaggeredStride(plan.chunk_slots)),
        band_rows_(std::clamp<Index>(kBandFloats / band_stride_, 1, kMostBandRows)),
        parts_(plan.TeamSize()),
        chunks_(1 + plan.inputs_ahead),
        factors_(program_.outers.size()),
        outer_totals_(program_.outers.size()) {
    for (int phase = 0; phase < kPhases; ++phase) {
      for (const Stage& stage : program_.phases[phase]) {
        tasks_[phase].push_back(TaskOf(phase, stage));
      }
    }
  }

  void Carve(Workspace& workspace) {
    walk_.Carve(workspace, plan_);
    steps_ = workspace.Take<float>(plan_.pass_rows * step_stride_);
    for (Chunk& chunk : chunks_) {
      chunk.slots = workspace.Take<float>(plan_.chunk_slots * slot_stride_);
      chunk.starts = workspace.Take<Index>(plan_.chunk_slots + 1);
      chunk.cleared = workspace.Take<bool>(plan_.chunk_slots);
      chunk.tables.resize(program_.spaces());
      for (float**& table : chunk.tables) table = workspace.Take<float*>(plan_.chunk_slots);
    }
    for (Part& part : parts_) {
      part.band = workspace.Take<float>(band_rows_ * band_stride_);
      part.totals = workspace.Take<float>(program_.widths[kTotals]);
      part.scratch = workspace.Take<float>(kScratchSize);
      part.tables = workspace.Take<float* const*>(program_.spaces());
      part.upcoming = workspace.Take<Upcoming>(program_.spaces() * kMostBandRows);
    }
    for (auto& tasks : tasks_) {
      for (Task& task : tasks) {
        for (size_t n = 0; n < task.shares.size(); ++n) {
          MatrixShare& share = task.shares[n];
          const Index depth = task.stage->products[n / plan_.parts].depth;
          if (share.keep)
            share.packed = workspace.Take<float>(depth * RoundUp(share.columns.size(), kStrip));
        }
      }
    }
    for (size_t n = 0; n < factors_.size(); ++n) {
      const OuterInstruction& outer = program_.outers[n];
      const size_t same = FirstWithSameFactor(n);
      factors_[n] = same < n ? factors_[same] : workspace.Take<float>(outer.rows * factor_stride_);
      // A direction's first lane sums straight into the result.
      outer_totals_[n] = group_ ? workspace.Take<float>(outer.rows * outer.columns) : outer.total;
    }
  }

  void Run(const Sequences& sequences, Team& team) {
    SetUpSpaces();
    Index count;
    const Sequence* rows = sequences.Group(group_, count);
    for (Index first = 0; first < count; first += plan_.pass_rows) {
      Pass(team, rows + first, std::min(plan_.pass_rows, count - first));
    }
    for (size_t n = 0; !has_outer_totals_ && n < outer_totals_.size(); ++n) {
      std::fill_n(outer_totals_[n], program_.outers[n].rows * program_.outers[n].columns, 0.f);
    }
  }

  // Adds share `share` of `shares` of this lane's totals to the results.
  void AddTotals(int share, int shares) const {
    const auto add = [&](const float* addend, Index size, float* total, bool is_first) {
      const Range range = Share(size, shares, share, kStrip);
      if (is_first) std::fill_n(total + range.begin, range.size(), 0.f);
      routines_.add_rows({addend + range.begin}, 1, range.size(), total + range.begin);
    };
    for (const Part& part : parts_) {
      add(part.totals, program_.widths[kTotals], program_.totals, !group_ && &part == &parts_[0]);
    }
    for (size_t n = 0; group_ && n < outer_totals_.size(); ++n) {
      const OuterInstruction& outer = program_.outers[n];
      add(outer_totals_[n], outer.rows * outer.columns, outer.total, false);
    }
  }

 private:
  Task TaskOf(int phase, const Stage& stage) const {
    Task task{&stage, Elements(stage), {}, {}};
    for (const ProductInstruction& product : stage.products) {
      const bool keep =
          product.transposed || (phase == kEachStep ? plan_.keep_recurrent : plan_.keep_input);
      for (int part = 0; part < plan_.parts; ++part) {
        task.shares.push_back(
            {Share(product.columns, plan_.parts, part, kStrip), nullptr, keep, false});
      }
    }
    const auto note = [&](const Place& place) {
      if (place.space < kFirstStream || !StreamOf(place.space).by_position) return;
      if (std::count(task.fetched.begin(), task.fetched.end(), place.space)) return;
      task.fetched.push_back(place.space);
    };
    for (const RowInstruction& instruction : stage.rows) {
      note(instruction.out);
      for (const Place& place : instruction.in) note(place);
    }
    return task;
  }

  size_t FirstWithSameFactor(size_t n) const {
    const auto factor = [&](size_t index) {
      const OuterInstruction& outer = program_.outers[index];
      return std::tuple(outer.rows, outer.left.space, outer.left.offset);
    };
    size_t first = 0;
    while (factor(first) != factor(n)) ++first;
    return first;
  }

  const Stream& StreamOf(Index space) const { return program_.streams[space - kFirstStream]; }

  void SetUpSpaces() {
    for (Chunk& chunk : chunks_) {
      for (Index n = 0; n < plan_.chunk_slots; ++n) {
        // Only the steps use that space, and they have no more rows than this.
        chunk.tables[kStep][n] = steps_ + std::min(n, plan_.pass_rows - 1) * step_stride_;
        chunk.tables[kSlot][n] = chunk.slots + n * slot_stride_;
        chunk.tables[kFixed][n] = const_cast<float*>(program_.fixed);  // which nothing writes
      }
    }
    for (Part& part : parts_) {
      for (Index n = 0; n < band_rows_; ++n) part.band_rows[n] = part.band + n * band_stride_;
      std::fill_n(part.total_rows, kMostBandRows, part.totals);
      std::fill_n(part.totals, program_.widths[kTotals], 0.f);
      part.tables[kBand] = part.band_rows;
      part.tables[kFixed] = chunks_[0].tables[kFixed];
      part.tables[kTotals] = part.total_rows;
    }
  }

  void Pass(Team& team, const Sequence* rows, Index count) {
    if (call_.mask) {
      team.Run([&](int member) {
        ZeroMaskedSteps(rows, count, Share(call_.steps, team.size(), member));
      });
    }
    const Workers workers{plan_.inputs_ahead ? nullptr : &team, 0};
    RunForSequences(workers, kStart, rows, count);
    walk_.Start(call_, direction_, call_.unwind, rows, count);
    Chunk *now = &chunks_.front(), *other = &chunks_.back();
    other->steps = 0;
    for (Open(workers, *now, rows); now->steps; std::swap(now, other)) {
      const auto move_on = [&](Workers workers) {
        Close(workers, *other);
        Open(workers, *other, rows);
      };
      if (plan_.inputs_ahead) {
        team.Run([&](int member) { member ? move_on({nullptr, 1}) : RunSteps(workers, *now); });
      } else {
        RunSteps(workers, *now);
        move_on(workers);
      }
    }
    Close(workers, *other);
    RunForSequences(workers, kFinish, rows, count);
  }

  void ZeroMaskedSteps(const Sequence* rows, Index count, Range times) const {
    for (const Stream& s : program_.streams) {
      if (s.zeroed)
        ZeroMasked(call_, rows, count, times, s.first, s.stride * sizeof(float),
                   s.width * sizeof(float));
    }
  }

  void RunForSequences(Workers workers, Phase phase, const Sequence* rows, Index count) {
    for (Index space = kFirstStream; space < program_.spaces(); ++space) {
      const Stream& stream = StreamOf(space);
      float** table = chunks_[0].tables[space];
      for (Index n = 0; n < count; ++n) table[n] = stream.first + rows[n].row * stream.stride;
    }
    RunPhase(workers, phase, chunks_[0], {0, count});
  }

  // Makes `chunk` the walk's next, which has no steps at the walk's end.
  void Open(Workers workers, Chunk& chunk, const Sequence* rows) {
    chunk.steps = walk_.Next() ? walk_.steps() : 0;
    if (!chunk.steps) return;
    const Slot* slots = walk_.slots();
    const Index size = chunk.starts[chunk.steps] = walk_.size();
    for (Index step = 0; step < chunk.steps; ++step) chunk.starts[step] = walk_.Step(step).begin;
    for (Index n = 0; call_.resets && n < size; ++n) {
      chunk.cleared[n] = slots[n].previous == Slot::kCleared;
    }
    for (Index space = kFirstStream; space < program_.spaces(); ++space) {
      const Stream stream = StreamOf(space);
      float** table = chunk.tables[space];
      if (stream.by_position) {
        for (Index n = 0; n < size; ++n)
          table[n] = stream.first + slots[n].position * stream.stride;
        continue;
      }
      for (Index step = 0; stream.at_steps && step < chunk.steps; ++step) {
        for (Index n = chunk.starts[step]; n < chunk.starts[step + 1]; ++n) {
          table[n] = stream.first + rows[n - chunk.starts[step]].row * stream.stride;
        }
      }
    }
    RunPhase(workers, kBefore, chunk, chunk.All());
  }

  void RunSteps(Workers workers, const Chunk& chunk) {
    for (Index step = 0; step < chunk.steps; ++step) {
      const Range slots{chunk.starts[step], chunk.starts[step + 1]};
      if (call_.resets && !call_.unwind) Reset(chunk, slots);
      RunPhase(workers, kEachStep, chunk, slots, /*backwards=*/step % 2);
      if (call_.resets && call_.unwind) Reset(chunk, slots);
    }
  }

  void Close(Workers workers, const Chunk& chunk) {
    if (!chunk.steps) return;
    RunPhase(workers, kAfter, chunk, chunk.All());
    if (program_.outers.empty()) return;
    workers.Run([&](int part) { TransposeFactors(chunk, part); });
    workers.Run([&](int part) { AddOuterProducts(chunk, part, parts_[workers.first + part]); });
    has_outer_totals_ = true;
  }

  void Reset(const Chunk& chunk, Range slots) {
    for (Index n = slots.begin; n < slots.end; ++n) {
      if (!chunk.cleared[n]) continue;
      for (const Task& task : tasks_[kReset])
        RunRows(task, chunk, parts_[0], {n, n + 1}, slots.begin);
    }
  }

  void RunPhase(Workers workers, Phase phase, const Chunk& chunk, Range slots,
                bool backwards = false) {
    for (Task& task : tasks_[phase]) {
      if (!task.shares.empty()) {
        workers.Run([&](int part) {
          Multiply(task, chunk, part, parts_[workers.first + part], slots, backwards);
        });
      } else if (workers.size() == 1 || slots.size() == 1 ||
                 slots.size() * task.elements < kElementsWorthSharing) {
        RunRows(task, chunk, parts_[workers.first], slots, slots.begin);
      } else {
        workers.Run([&](int part) {
          const Range own = Share(slots.size(), plan_.parts, part);
          const Range rows{slots.begin + own.begin, slots.begin + own.end};
          RunRows(task, chunk, parts_[part], rows, slots.begin);
        });
      }
    }
  }

  // `origin` is the slot of the pass's first row.
  void RunRows(const Task& task, const Chunk& chunk, Part& part, Range slots, Index origin) const {
    const std::vector<RowInstruction>& instructions = task.stage->rows;
    RowBand band{instructions.data(), instructions.data() + instructions.size(), part.tables};
    const Index spaces = program_.spaces(), size = chunk.All().end;
    for (Index first = slots.begin; first < slots.end; first += band.rows) {
      band.rows = std::min(band_rows_, slots.end - first);
      part.tables[kStep] = chunk.tables[kStep] + (first - origin);
      part.tables[kSlot] = chunk.tables[kSlot] + first;
      for (Index space = kFirstStream; space < spaces; ++space) {
        part.tables[space] = chunk.tables[space] + first;
      }
      Upcoming* upcoming = part.upcoming;
      Index floats = 0;
      for (const Index space : task.fetched) {
        const Index next = first + band.rows, end = std::min(next + band.rows, size);
        for (Index n = next; n < end; ++n, floats += StreamOf(space).width) {
          *upcoming++ = {chunk.tables[space][n], StreamOf(space).width};
        }
      }
      band.upcoming = part.upcoming;
      band.upcoming_end = upcoming;
      band.lines_at_once = floats ? CeilDiv(floats, kStrip * instructions.size()) : 0;
      routines_.run_rows(band);
    }
  }

  void Multiply(Task& task, const Chunk& chunk, int part, const Part& own, Range slots,
                bool backwards) const {
    const auto rows_of = [&](const Place& place) {
      return chunk.tables[place.space] + (place.space == kStep ? 0 : slots.begin);
    };
    for (size_t n = 0; n < task.stage->products.size(); ++n) {
      const ProductInstruction& p = task.stage->products[n];
      MatrixShare& share = task.shares[n * plan_.parts + part];
      const Range columns = share.columns;
      if (columns.size() == 0) continue;
      Product product{slots.size(),
                      p.depth,
                      columns.size(),
                      Rows<const float>::Listed(rows_of(p.in), p.in.offset),
                      share.keep ? share.packed : own.scratch,
                      Rows<float>::Listed(rows_of(p.out), p.out.offset + columns.begin)};
      product.accumulate = p.addend == ProductInstruction::kItself;
      product.bias = p.bias ? p.bias + columns.begin : nullptr;
      product.backwards = backwards;
      if (share.is_packed) {
        routines_.multiply(product);
        continue;
      }
      const Selection source = {{p.matrix}, p.stride, {{columns.begin, columns.size()}}, 1};
      if (p.transposed) {
        PackTransposed(p, share);
      } else {
        product.source = &source;
      }
      share.is_packed = product.keep = share.keep;
      routines_.multiply(product);
    }
  }

  void PackTransposed(const ProductInstruction& p, const MatrixShare& share) const {
    for (Index done = 0; done < share.columns.size(); done += kStrip) {
      const Index count = std::min(kStrip, share.columns.size() - done);
      const float* first = p.matrix + (share.columns.begin + done) * p.stride;
      const void* rows[kStrip];
      for (Index n = 0; n < count; ++n) rows[n] = first + n * p.stride;
      routines_.transpose(rows, Dtype::kFloat32, count, p.depth, share.packed + done * p.depth,
                          kStrip);
    }
  }

  void TransposeFactors(const Chunk& chunk, int part) const {
    const Range slots = Share(chunk.All().end, plan_.parts, part, kStrip);
    for (size_t n = 0; n < factors_.size(); ++n) {
      const OuterInstruction& outer = program_.outers[n];
      if (FirstWithSameFactor(n) < n) continue;
      float* const* table = chunk.tables[outer.left.space];
      for (Index first = slots.begin; first < slots.end; first += kStrip) {
        const Index count = std::min(kStrip, slots.end - first);
        const void* rows[kStrip];
        for (Index k = 0; k < count; ++k) rows[k] = table[first + k] + outer.left.offset;
        routines_.transpose(rows, Dtype::kFloat32, count, outer.rows, factors_[n] + first,
                            factor_stride_);
      }
    }
  }

  void AddOuterProducts(const Chunk& chunk, int part, const Part& own) const {
    for (size_t n = 0; n < factors_.size(); ++n) {
      const OuterInstruction& outer = program_.outers[n];
      const Range columns = Share(outer.columns, plan_.parts, part, kStrip);
      if (columns.size() == 0) continue;
      Product product{outer.rows,     chunk.All().end,
                      columns.size(), {factors_[n], factor_stride_},
                      own.scratch,    {outer_totals_[n] + columns.begin, outer.columns}};
      const Selection source = {
          {chunk.slots + outer.right.offset}, slot_stride_, {{columns.begin, columns.size()}}, 1};
      product.source = &source;
      product.source_in_cache = true;
      product.accumulate = has_outer_totals_;
      routines_.multiply(product);
    }
  }

  const Routines& routines_;
  const Plan& plan_;
  const Interpreted& call_;
  const int direction_, group_;
  const Program& program_;
  const Index band_stride_, step_stride_, slot_stride_, factor_stride_, band_rows_;
  std::vector<Task> tasks_[kPhases];
  std::vector<Part> parts_;
  // With `inputs_ahead` there are two. While one's steps run, the other is closed and opened.
  std::vector<Chunk> chunks_;
  // For each outer product, its left factor with a column for each slot, and this lane's sum.
  std::vector<float*> factors_, outer_totals_;
  float* steps_;
  alignas(128) Walk walk_;
  bool has_outer_totals_ = false;
};

}  // namespace

Load LoadOf(const Interpreted& call) {
  Load load{call};
  const Program& program = call.programs[0];
  for (int phase : {kBefore, kEachStep, kAfter}) {
    for (const Stage& stage : program.phases[phase]) {
      load.row_elements += Elements(stage);
      for (const ProductInstruction& product : stage.products) {
        (phase == kEachStep ? load.step_weights : load.chunk_weights) +=
            product.depth * product.columns;
        load.strips = std::max(load.strips, CeilDiv(product.columns, kStrip));
      }
    }
  }
  for (const OuterInstruction& outer : program.outers)
    load.summed_weights += outer.rows * outer.columns;
  load.slot_floats = program.widths[kSlot];
  return load;
}

void RunInterpreted(const Routines& routines, const Plan& plan, const Interpreted& call,
                    const Threads& threads) {
  const int count = call.directions * plan.row_groups;
  std::vector<InterpretingLane> lanes;
  lanes.reserve(count);
  for (int index = 0; index < count; ++index) lanes.emplace_back(routines, plan, call, index);
  Sequences sequences;
  const Workspace memory([&](Workspace& workspace) {
    sequences.Carve(workspace, call);
    for (InterpretingLane& lane : lanes) lane.Carve(workspace);
  });
  Index summed = 0;
  for (const Program& program : call.programs) {
    for (const Stream& s : program.streams) {
      if (!s.writable || !s.by_position) continue;
      AdviseHugePages(s.first, sizeof(float) * (call.steps * call.rows - 1) * s.stride);
    }
    for (const OuterInstruction& outer : program.outers) {
      AdviseHugePages(outer.total, sizeof(float) * outer.rows * outer.columns);
      summed += outer.rows * outer.columns * (plan.row_groups - 1);
    }
  }
  sequences.Deal(call, plan.row_groups);
  RunLanes(threads, count, plan.TeamSize(),
           [&](int index, Team& team) { lanes[index].Run(sequences, team); });
  const int shares = SummingThreads(2 * summed, threads.count);
  RunLanes(threads, shares, 1, [&](int share, Team&) {
    for (const InterpretingLane& lane : lanes) lane.AddTotals(share, shares);
  });
}

}  // namespace jseq
