#include "vm/bytecode.h"

#include <iterator>
#include <stdexcept>
#include <string>

namespace jseq {
namespace {

// No product of two such numbers overflows.
constexpr Index kMostWidth = Index{1} << 28, kMostOffset = Index{1} << 60;

void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the program is not valid: ") + what);
}

class Reader {
 public:
  Reader(const Index* words, Index count, const std::vector<Array>& arrays,
         const Timeline& timeline)
      : next_(words), end_(words + count), arrays_(arrays), timeline_(timeline) {}

  Program Read() {
    for (Index& width : program_.widths) width = Number(0, kMostWidth);
    program_.fixed = Block(1, program_.widths[kFixed], 0, false);
    if (program_.widths[kTotals]) program_.totals = Block(1, program_.widths[kTotals], 0, true);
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

  // The first of `rows` rows within an array.
  float* Block(Index rows, Index width, Index stride, bool written) {
    const Array& array = arrays_[Number(0, static_cast<Index>(arrays_.size()) - 1)];
    const Index offset = Number(0, kMostOffset), room = array.size - offset - width;
    Require(room >= 0 && (stride == 0 || rows - 1 <= room / stride), "it overruns an array");
    Require(array.writable || !written, "it writes to an operand");
    return array.data + offset;
  }

  Stream ReadStream() {
    Stream stream{};
    stream.width = Width();
    stream.stride = Number(stream.width, kMostWidth);
    stream.by_position = Flag();
    stream.writable = Flag();
    stream.zeroed = Number(0, stream.by_position && stream.writable);
    const Index rows = timeline_.rows * (stream.by_position ? timeline_.steps : 1);
    stream.first = Block(rows, stream.width, stream.stride, stream.writable);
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
      Require(!written || (stream.writable && (stream.by_position || phase_ == kFinish)),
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
    ProductInstruction product{};
    product.depth = Width();
    product.columns = Width();
    product.out = ReadPlace(product.columns, kWritten | kByProduct);
    product.in = ReadPlace(product.depth, kByProduct);
    product.addend = static_cast<ProductInstruction::Addend>(Number(0, ProductInstruction::kBias));
    if (product.addend == ProductInstruction::kBias) {
      product.bias = program_.fixed + Number(0, program_.widths[kFixed] - product.columns);
    }
    product.transposed = Flag();
    const Index rows = product.transposed ? product.columns : product.depth;
    const Index width = product.transposed ? product.depth : product.columns;
    product.stride = Number(width, kMostWidth);
    product.matrix = Block(rows, width, product.stride, false);
    return product;
  }

  OuterInstruction ReadOuter() {
    OuterInstruction outer{};
    outer.rows = Width();
    outer.columns = Width();
    outer.left = ReadPlace(outer.rows, kByProduct);
    outer.right = ReadPlace(outer.columns, kByProduct);
    Require(outer.right.space == kSlot, "an outer product's right factor is not among the slots");
    outer.total = Block(outer.rows, outer.columns, outer.columns, true);
    return outer;
  }

  const Index *next_, *const end_;
  const std::vector<Array>& arrays_;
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

Program ReadProgram(const Index* words, Index count, const std::vector<Array>& arrays,
                    const Timeline& timeline) {
  return Reader(words, count, arrays, timeline).Read();
}

}  // namespace jseq
