#include "vm/bytecode.h"

#include <iterator>
#include <stdexcept>
#include <string>

#include "driver/panel.h"

namespace jseq {
namespace {

// No product of two such numbers overflows.
constexpr Index kMostWidth = Index{1} << 28, kMostOffset = Index{1} << 60;

void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the program is not valid: ") + what);
}

class Reader {
 public:
  Reader(const Index* words, Index count, const Timeline& timeline)
      : next_(words), end_(words + count), timeline_(timeline) {}

  Program Read() {
    for (Index& width : program_.widths) width = Number(0, kMostWidth);
    program_.fixed = ReadRegion(1, program_.widths[kFixed], 0, false);
    if (program_.widths[kTotals])
      program_.totals = ReadRegion(1, program_.widths[kTotals], 0, true);
    ReadList(program_.streams, &Reader::ReadStream);
    for (phase_ = 0; phase_ < kPhases; ++phase_) {
      ReadList(program_.phases[phase_], &Reader::ReadStage);
    }
    phase_ = kAfter;
    ReadList(program_.outers, &Reader::ReadOuter);
    Require(next_ == end_, "it goes on after its end");
    return std::move(program_);
  }

 private:
  enum Use { kRead = 0, kWritten = 1, kByProduct = 2 };

  Index Number(Index least, Index most) {
    Require(next_ < end_, "it is cut short");
    Require(least <= *next_ && *next_ <= most, "a number is out of range");
    return *next_++;
  }
  bool Flag() { return Number(0, 1); }
  Index Width() { return Number(1, kMostWidth); }

  template <class T>
  void ReadList(std::vector<T>& list, T (Reader::*read)()) {
    const Index count = Number(0, end_ - next_);
    list.reserve(count);
    for (Index n = 0; n < count; ++n) list.push_back((this->*read)());
  }

  Region ReadRegion(Index rows, Index width, Index stride, bool written,
                    Dtype dtype = Dtype::kFloat32) {
    Require(stride == 0 || rows <= kMostOffset / stride, "it overruns an array");
    const Index array = Number(0, kMostWidth), offset = Number(0, kMostOffset);
    return program_.regions.emplace_back(
        Region{array, offset, (rows - 1) * stride + width, dtype, written});
  }

  Stream ReadStream() {
    Stream stream{};
    stream.width = Width();
    stream.stride = Number(stream.width, kMostWidth);
    stream.by_position = Flag();
    const bool written = Flag();
    stream.zeroed = Number(0, stream.by_position && written);
    const Index rows = timeline_.rows * (stream.by_position ? timeline_.steps : 1);
    stream.rows = ReadRegion(rows, stream.width, stream.stride, written);
    return stream;
  }

  bool HasSlots() const { return phase_ == kBefore || phase_ == kEachStep || phase_ == kAfter; }

  Place ReadPlace(Index width, int use) {
    Place place{};
    place.space = Number(0, program_.spaces() - 1);
    place.offset = Number(0, kMostWidth);
    place.uniform = Number(0, use == kRead);
    const bool written = use & kWritten;
    Index room;
    if (place.space >= kFirstStream) {
      Stream& stream = program_.streams[place.space - kFirstStream];
      stream.at_steps |= HasSlots();
      room = stream.width;
      Require(!written || (stream.rows.written && (stream.by_position || phase_ == kFinish)),
              "it writes to a stream that it may only read");
      Require(stream.by_position ? HasSlots() : phase_ != kReset, "a stream is out of its phases");
    } else {
      room = program_.widths[place.space];
      const bool exists[] = {!(use & kByProduct), phase_ != kBefore && phase_ != kAfter, HasSlots(),
                             !written, !(use & kByProduct)};
      Require(exists[place.space], "a space is used where it may not be");
    }
    Require(place.offset + (place.uniform ? kStrip : width) <= room, "it overruns a row");
    return place;
  }

  Stage ReadStage() {
    Stage stage;
    if (Number(0, HasSlots())) {
      ReadList(stage.products, &Reader::ReadProduct);
    } else {
      ReadList(stage.rows, &Reader::ReadRowInstruction);
    }
    for (const RowInstruction& i : stage.rows) {
      stage.elements += i.elements();
      for (const Index space : {i.out.space, i.in[0].space, i.in[1].space, i.in[2].space}) {
        if (space >= kFirstStream && program_.streams[space - kFirstStream].by_position &&
            !std::count(stage.fetched.begin(), stage.fetched.end(), space))
          stage.fetched.push_back(space);
      }
    }
    return stage;
  }

  RowInstruction ReadRowInstruction() {
    const Index code = Number(0, std::size(kSignatures) - 1);
    const auto [name, operands, form] = kSignatures[code];
    RowInstruction i{};
    i.operation = static_cast<Operation>(code);
    i.width = Width();
    i.out = ReadPlace(form == Form::kAlong ? kStrip : i.width, kWritten);
    Index widths[] = {i.width, i.width, i.width};
    if (form == Form::kStrided) ReadLoops(i, widths[0], widths[1]);
    if (form == Form::kIndexed) ReadIndexedWidths(i, widths);
    const bool takes_uniform = form == Form::kEach || form == Form::kAlong;
    for (int n = 0; n < operands; ++n) {
      i.in[n] = ReadPlace(widths[n], kRead);
      Require(takes_uniform || !i.in[n].uniform, "an operand may not be uniform");
    }
    if (operands == 1) i.in[1] = i.in[0];
    Require(operands > 1 || form != Form::kStrided || widths[1] == 1, "a loop has a spare stride");
    return i;
  }

  // Sets how far the loops reach into the first two operands.
  void ReadLoops(RowInstruction& i, Index& a, Index& b) {
    Index results = a = b = 1;
    for (Loop& loop : i.loops) {
      loop.size = Width();
      a += (loop.size - 1) * (loop.a = Number(0, kMostWidth));
      b += (loop.size - 1) * (loop.b = Number(0, kMostWidth));
      if (&loop != &i.loops[3]) results = std::min(results * loop.size, kMostWidth + 1);
    }
    Require(results == i.width, "an instruction's loops do not make its width");
    Require(i.loops[3].size <= a + b, "a reduction repeats its terms");
  }

  // Positions are known only when the program runs, and are checked then.
  void ReadIndexedWidths(RowInstruction& i, Index* widths) {
    widths[0] = i.first_width = Width();
    widths[1] = widths[2] = i.positions = Width();
    const bool fits = i.operation == Operation::k_take        ? i.positions == i.width
                      : i.operation == Operation::k_put_total ? i.positions == i.first_width
                                                              : i.first_width == i.width;
    Require(fits, "an indexed operation's widths disagree");
  }

  ProductInstruction ReadProduct() {
    ProductInstruction p{};
    p.depth = Width();
    p.columns = Width();
    p.out = ReadPlace(p.columns, kWritten | kByProduct);
    p.in = ReadPlace(p.depth, kByProduct);
    p.addend = static_cast<ProductInstruction::Addend>(Number(0, p.kBias));
    if (p.addend == p.kBias) p.bias = Number(0, program_.widths[kFixed] - p.columns);
    p.rounds = Flag();
    p.layout = static_cast<Layout>(Number(0, Index(Layout::kStrips)));
    const bool in_strips = p.layout == Layout::kStrips, by_rows = p.layout == Layout::kRows;
    p.dtype = static_cast<Dtype>(Number(0, Index(in_strips ? Dtype::kInt8 : Dtype::kFloat16)));
    if (Number(0, !in_strips)) p.constant = std::make_shared<PackedOnce>();
    const bool is_int8 = p.dtype == Dtype::kInt8;
    const Index padded = RoundUp(p.columns, kStrip);
    const Index width = in_strips ? padded : by_rows ? p.columns : p.depth;
    const Index rows = in_strips || by_rows ? RoundUp(p.depth, is_int8 ? 4 : 1) : p.columns;
    p.stride = Number(width, kMostWidth);
    p.matrix = ReadRegion(rows, width, in_strips ? width : p.stride, false, p.dtype);
    if (!is_int8) return p;
    Require(p.depth <= kMostInt8Rows, "a matrix has too many rows for int8");
    p.refines = Flag();
    p.scales[0] = ReadRegion(1, p.depth, 0, false);
    p.scales[1] = ReadRegion(2, padded, padded, false);
    p.scales[2] = ReadRegion(kOffsets, p.depth, p.depth, false);
    p.scales[3] = ReadRegion(kOffsets, padded, p.stride, false);
    return p;
  }

  OuterInstruction ReadOuter() {
    OuterInstruction outer{};
    outer.rows = Width();
    outer.columns = Width();
    outer.left = ReadPlace(outer.rows, kByProduct);
    outer.right = ReadPlace(outer.columns, kByProduct);
    Require(outer.right.space == kSlot, "an outer product's right factor is not among the slots");
    outer.rounds = Flag();
    outer.total = ReadRegion(outer.rows, outer.columns, outer.columns, true);
    return outer;
  }

  const Index *next_, *const end_;
  const Timeline& timeline_;
  Program program_{};
  int phase_ = 0;
};

}  // namespace

const char* OperationNames() {
  static const std::string names = [] {
    std::string all;
    for (const Signature& signature : kSignatures) (all += signature.name) += ' ';
    return all;
  }();
  return names.c_str();
}

Program ReadProgram(const Index* words, Index count, const Timeline& timeline) {
  return Reader(words, count, timeline).Read();
}

void Interpreted::CheckArrays() const {
  for (int direction = 0; direction < directions; ++direction) {
    for (const Region& region : programs[direction]->regions) {
      Require(region.array < Index(arrays.size()), "it names an array that the call lacks");
      const Array& array = arrays[region.array];
      Require(array.elements.dtype == region.dtype, "an array has another dtype");
      Require(region.offset + region.size <= array.size, "it overruns an array");
      Require(array.writable || !region.written, "it writes to an operand");
    }
  }
}

}  // namespace jseq
