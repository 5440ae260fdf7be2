#include "vm/bytecode.h"

#include <iterator>
#include <stdexcept>
#include <string>

namespace jseq {
namespace {

struct Signature {
  int operands;
  Form form;
};
#define JSEQ_SIGNATURE(name, operands, form) {operands, Form::form},
constexpr Signature kSignatures[] = {JSEQ_ROW_OPERATIONS(JSEQ_SIGNATURE)};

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
    const auto [operands, form] = kSignatures[code];
    RowInstruction instruction{};
    instruction.operation = static_cast<Operation>(code);
    instruction.width = Width();
    instruction.out = ReadPlace(form == Form::kAlong ? kStrip : instruction.width, kWritten);
    const Index read = form == Form::kPicking ? Width() : instruction.width;
    for (int n = 0; n < operands; ++n) instruction.in[n] = ReadPlace(read, kRead);
    if (form == Form::kPicking) {
      Require(!instruction.in[0].uniform, "it gathers from a uniform value");
      instruction.indices = next_;
      for (Index n = 0; n < instruction.width; ++n) Number(0, read - 1);
    }
    return instruction;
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
#define JSEQ_SPELLED(name, operands, form) #name " "
  return JSEQ_ROW_OPERATIONS(JSEQ_SPELLED);
}

Program ReadProgram(const Index* words, Index count, const std::vector<Array>& arrays,
                    const Timeline& timeline) {
  return Reader(words, count, arrays, timeline).Read();
}

}  // namespace jseq
