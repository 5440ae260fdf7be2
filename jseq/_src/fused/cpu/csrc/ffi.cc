// The binding to XLA, and the only file that knows it. backend.py lists the operands.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "dispatch.h"

#define JSEQ_EXPORT extern "C" __attribute__((visibility("default")))

namespace jseq {
namespace {

namespace ffi = xla::ffi;
using ffi::DataType;
using Shape = std::initializer_list<Index>;
constexpr Index kBatch = -1;                    // in a shape: all the batch axes of x
constexpr size_t kX = 0, kRecurrentKernel = 6;  // positions among the operands
enum Presence { kOptional, kRequired, kForbidden };

struct Attributes {
  std::string_view cell;
  int32_t rank, directions;
  bool reverse, packed;
};

// Reads a call's operands and then its results in order, and checks each. All have `rank` leading
// axes, which hold an ensemble and have size 1 in an operand that its members share. They may have
// any number of batch axes, which count as one. An empty array stands for one that is absent.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, size_t rank, bool packed)
      : operands_(operands), results_(results), x_(At(kX).dimensions()), time_axis_(rank) {
    const auto matrix = At(kRecurrentKernel).dimensions();
    if (rank > x_.size() || x_.size() < rank + 2 || matrix.size() < rank + (packed ? 4 : 2)) {
      throw std::invalid_argument("x or recurrent_kernel has too few axes");
    }
    hidden_ = matrix[matrix.size() - 2];
    members_.assign(rank, 1);
    for (size_t index = 0; index < operands.size() + results.size(); ++index) {
      const auto sizes = At(index).dimensions();
      for (size_t axis = 0; axis < std::min(rank, sizes.size()); ++axis) {
        members_[axis] = std::max(members_[axis], sizes[axis]);
      }
    }
  }

  Index members() const { return SizeOf(members_.begin(), members_.end()); }
  Index steps() const { return x_[time_axis_]; }
  Index rows() const { return SizeOf(x_.begin() + time_axis_ + 1, x_.end() - 1); }
  Index inputs() const { return x_.back(); }
  Index hidden() const { return hidden_; }

  void Rewind(Index member) {
    member_ = member;
    next_ = 0;
  }

  void ExpectEnd(size_t position) const {
    if (next_ != position) throw std::invalid_argument("wrong number of operands or results");
  }
  void ExpectEndOfOperands() const { ExpectEnd(operands_.size()); }
  void ExpectEndOfResults() const { ExpectEnd(operands_.size() + results_.size()); }

  template <class T = float>
  T* Next(const char* name, Shape shape, Presence presence, DataType type = DataType::F32) {
    const bool is_result = next_ >= operands_.size();
    const ffi::AnyBuffer buffer = At(next_++);
    if (buffer.element_count() == 0 && presence != kRequired) return nullptr;
    if (presence == kForbidden || buffer.element_type() != type ||
        !HasShape(buffer, shape, is_result)) {
      throw std::invalid_argument(std::string(name) + " has the wrong shape or dtype");
    }
    Index place = 0, count = 1, rest = member_;
    for (size_t axis = time_axis_; axis-- > 0; rest /= members_[axis]) {
      place += rest % buffer.dimensions()[axis] * count;
      count *= buffer.dimensions()[axis];
    }
    char* data = static_cast<char*>(buffer.untyped_data());
    return reinterpret_cast<T*>(data + buffer.size_bytes() / count * place);
  }

  Weight NextWeight(const char* name, Shape shape, Presence presence) {
    const DataType type = At(next_).element_type();
    if (type == DataType::BF16) return {Next<char>(name, shape, presence, type), Dtype::kBfloat16};
    if (type == DataType::F16) return {Next<char>(name, shape, presence, type), Dtype::kFloat16};
    return {Next(name, shape, presence), Dtype::kFloat32};
  }

 private:
  template <class Iterator>
  static Index SizeOf(Iterator begin, Iterator end) {
    return std::accumulate(begin, end, Index{1}, std::multiplies<>());
  }

  bool HasShape(const ffi::AnyBuffer& buffer, Shape shape, bool is_result) const {
    const auto actual = buffer.dimensions();
    size_t axis = 0;
    bool same = true;
    const auto expect = [&](Index size) { same &= axis < actual.size() && actual[axis++] == size; };
    for (const Index size : members_) {
      expect(!is_result && axis < actual.size() && actual[axis] == 1 ? 1 : size);
    }
    for (const Index size : shape) {
      if (size == kBatch) {
        std::for_each(x_.begin() + time_axis_ + 1, x_.end() - 1, expect);
      } else {
        expect(size);
      }
    }
    return same && axis == actual.size();
  }

  ffi::AnyBuffer At(size_t index) const {
    if (index < operands_.size()) {
      if (auto operand = operands_.get<ffi::AnyBuffer>(index); operand.has_value()) return *operand;
    } else if (auto result = results_.get<ffi::AnyBuffer>(index - operands_.size());
               result.has_value()) {
      return **result;
    }
    throw std::invalid_argument("wrong number of operands or results");
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::AnyBuffer::Dimensions x_;
  size_t time_axis_, next_ = 0;
  std::vector<Index> members_;
  Index hidden_, member_ = 0;
};

// `next(name, shape, presence)` reads one leaf.
template <class T, class F>
void ReadCells(const Layer& layer, Presence matrices, CellOf<T>* cells, const F& next) {
  const Index hidden = layer.hidden, columns = layer.kind().gates * hidden;
  const auto matrix = [&](const char* name, Index rows) {
    const Index strips = (hidden + kStrip - 1) / kStrip;
    if (layer.packed) return next(name, Shape{layer.kind().gates, strips, rows, kStrip}, matrices);
    return next(name, Shape{rows, columns}, matrices);
  };
  for (CellOf<T>* cell = cells; cell < cells + layer.directions; ++cell) {
    cell->kernel = matrix("kernel", layer.inputs);
    cell->recurrent = matrix("recurrent_kernel", hidden);
    cell->bias = next("bias", Shape{columns}, kOptional);
    cell->candidate_bias =
        next("candidate_bias", Shape{hidden}, layer.kind().adds_products ? kForbidden : kOptional);
  }
}

template <class T>
void ReadState(Buffers& buffers, const Layer& layer, Presence presence, T*& h, T*& c) {
  const Shape shape = {layer.directions, kBatch, layer.hidden};
  h = buffers.Next("h", shape, presence);
  c = buffers.Next("c", shape, layer.kind().has_c ? presence : kForbidden);
}

template <class T>
void ReadResetState(Buffers& buffers, const Layer& layer, T*& h, T*& c) {
  const Shape shape = {layer.directions, layer.hidden};
  h = buffers.Next("reset_h", shape, kOptional);
  c = buffers.Next("reset_c", shape, layer.kind().has_c ? kOptional : kForbidden);
}

float* ReadOutput(Buffers& buffers, const Layer& layer) {
  return buffers.Next("y", {layer.steps, kBatch, layer.directions * layer.hidden}, kOptional);
}

template <class T>
void ReadTape(Buffers& buffers, const Layer& layer, Presence presence, T* (&tape)[2]) {
  const Shape shape = {layer.steps, kBatch, layer.kind().tape_planes * layer.hidden};
  tape[0] = buffers.Next("the tape", shape, presence, DataType::U32);
  const bool second = tape[0] && layer.directions == 2;
  tape[1] = buffers.Next("the tape", shape, second ? kRequired : kForbidden, DataType::U32);
}

Cell CellNamed(std::string_view name) {
  for (const Cell cell : kCells) {
    if (name == KindOf(cell).name) return cell;
  }
  throw std::invalid_argument("no cell is named " + std::string(name));
}

Layer ReadLayer(Buffers& buffers, const Attributes& attributes) {
  const auto [cell, rank, directions, reverse, packed] = attributes;
  if (directions != 1 && (directions != 2 || reverse)) {
    throw std::invalid_argument("directions must be 1, or 2 without reverse");
  }
  Layer layer;
  layer.cell = CellNamed(cell);
  layer.directions = directions;
  layer.reverse = reverse;
  layer.packed = packed;
  layer.steps = buffers.steps();
  layer.rows = buffers.rows();
  layer.inputs = buffers.inputs();
  layer.hidden = buffers.hidden();
  if (std::min({layer.steps, layer.rows, layer.inputs, layer.hidden}) < 1) {
    throw std::invalid_argument("x and recurrent_kernel must not be empty");
  }
  layer.x = buffers.Next("x", {layer.steps, kBatch, layer.inputs}, kRequired);
  const Shape flags = {layer.steps, kBatch};
  layer.mask = buffers.Next<uint8_t>("mask", flags, kOptional, DataType::PRED);
  layer.resets = buffers.Next<uint8_t>("resets", flags, kOptional, DataType::PRED);
  ReadState(buffers, layer, kOptional, layer.h, layer.c);
  ReadCells(layer, kRequired, layer.weights,
            [&](auto... leaf) { return buffers.NextWeight(leaf...); });
  ReadResetState(buffers, layer, layer.reset_h, layer.reset_c);
  for (const CellOf<Weight>& weights : layer.weights) {
    if (packed &&
        (weights.kernel.dtype != Dtype::kFloat32 || weights.recurrent.dtype != Dtype::kFloat32)) {
      throw std::invalid_argument("packed weights must be float32");
    }
  }
  return layer;
}

void CallForward(Buffers& buffers, const Layer& layer, const Threads& threads) {
  buffers.ExpectEndOfOperands();
  Outputs outputs;
  outputs.y = ReadOutput(buffers, layer);
  ReadState(buffers, layer, kRequired, outputs.h, outputs.c);
  ReadTape(buffers, layer, kOptional, outputs.tape);
  buffers.ExpectEndOfResults();
  Forward(layer, outputs, threads);
}

void CallBackward(Buffers& buffers, const Layer& layer, const Threads& threads) {
  if (layer.packed) throw std::invalid_argument("the backward pass takes no packed weights");
  Cotangents cotangents;
  ReadTape(buffers, layer, kRequired, cotangents.tape);
  cotangents.y = ReadOutput(buffers, layer);
  ReadState(buffers, layer, kOptional, cotangents.h, cotangents.c);
  buffers.ExpectEndOfOperands();
  Gradients gradients;
  gradients.x = buffers.Next("x's gradient", {layer.directions, layer.steps, kBatch, layer.inputs},
                             kOptional);
  ReadState(buffers, layer, kOptional, gradients.h, gradients.c);
  ReadCells(layer, kOptional, gradients.weights,
            [&](auto... leaf) { return buffers.Next(leaf...); });
  ReadResetState(buffers, layer, gradients.reset_h, gradients.reset_c);
  buffers.ExpectEndOfResults();
  Backward(layer, cotangents, gradients, threads);
}

template <void (*kCall)(Buffers&, const Layer&, const Threads&)>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view cell, int32_t rank, int32_t directions, bool reverse,
                  bool packed) {
  try {
    Threads threads;
    const int chosen = GetSettings().threads;
    threads.count = chosen ? chosen : static_cast<int>(std::max<int64_t>(pool.num_threads(), 1));
    threads.spawn = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    Buffers buffers(operands, results, rank, packed);
    for (Index member = 0; member < buffers.members(); ++member) {
      buffers.Rewind(member);
      kCall(buffers, ReadLayer(buffers, {cell, rank, directions, reverse, packed}), threads);
    }
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jseq: out of memory for the kernel's workspace"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jseq: ") + error.what());
  }
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("cell")
      .Attr<int32_t>("rank")
      .Attr<int32_t>("directions")
      .Attr<bool>("reverse")
      .Attr<bool>("packed");
}

}  // namespace
}  // namespace jseq

JSEQ_EXPORT XLA_FFI_Error* jseq_forward(XLA_FFI_CallFrame* frame) {
  static auto* handler = jseq::Binding().To(jseq::Handle<jseq::CallForward>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_backward(XLA_FFI_CallFrame* frame) {
  static auto* handler = jseq::Binding().To(jseq::Handle<jseq::CallBackward>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT const char* jseq_isa() { return jseq::GetSettings().routines->isa; }

// Empty if the environment's settings are valid.
JSEQ_EXPORT const char* jseq_settings_error() { return jseq::GetSettings().error.c_str(); }
