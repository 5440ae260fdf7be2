// The binding to XLA, and the only file that knows it. calls.py lists the operands.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <stdexcept>
#include <string>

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

// Reads a call's operands and then its results in order, and checks each. They may all have the
// same leading axes, which hold an ensemble, and any number of batch axes, which count as one.
// An empty array stands for one that is absent.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, bool packed)
      : operands_(operands), results_(results), x_(At(kX).dimensions()) {
    const auto matrix = At(kRecurrentKernel).dimensions();
    const size_t rank = packed ? 4 : 2;
    if (matrix.size() < rank || x_.size() < matrix.size() - rank + 2) {
      throw std::invalid_argument("x or recurrent_kernel has too few axes");
    }
    time_axis_ = matrix.size() - rank;
    hidden_ = matrix[matrix.size() - 2];
  }

  Index members() const { return SizeOfAxes(0, time_axis_); }
  Index steps() const { return x_[time_axis_]; }
  Index rows() const { return SizeOfAxes(time_axis_ + 1, x_.size() - 1); }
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
    const ffi::AnyBuffer buffer = At(next_++);
    if (buffer.element_count() == 0 && presence != kRequired) return nullptr;
    if (presence == kForbidden || buffer.element_type() != type || !HasShape(buffer, shape)) {
      throw std::invalid_argument(std::string(name) + " has the wrong shape or dtype");
    }
    char* data = static_cast<char*>(buffer.untyped_data());
    return reinterpret_cast<T*>(data + buffer.size_bytes() / members() * member_);
  }

  Weight NextWeight(const char* name, Shape shape, Presence presence) {
    const DataType type = At(next_).element_type();
    if (type == DataType::BF16) return {Next<char>(name, shape, presence, type), Dtype::kBfloat16};
    if (type == DataType::F16) return {Next<char>(name, shape, presence, type), Dtype::kFloat16};
    return {Next(name, shape, presence), Dtype::kFloat32};
  }

 private:
  Index SizeOfAxes(size_t begin, size_t end) const {
    return std::accumulate(x_.begin() + begin, x_.begin() + end, Index{1}, std::multiplies<>());
  }

  bool HasShape(const ffi::AnyBuffer& buffer, Shape shape) const {
    const auto actual = buffer.dimensions();
    size_t axis = 0;
    bool same = true;
    const auto expect = [&](Index size) { same &= axis < actual.size() && actual[axis++] == size; };
    std::for_each(x_.begin(), x_.begin() + time_axis_, expect);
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
  Index hidden_, member_ = 0;
};

Presence LstmOnly(const Layer& layer, Presence presence) {
  return layer.cell == Cell::kLstm ? presence : kForbidden;
}

// `next(name, shape, presence)` reads one leaf.
template <class T, class F>
void ReadCells(const Layer& layer, Presence matrices, CellOf<T>* cells, const F& next) {
  const Index hidden = layer.hidden, columns = Gates(layer.cell) * hidden;
  const auto matrix = [&](const char* name, Index rows) {
    const Index strips = (hidden + kStrip - 1) / kStrip;
    if (layer.packed) return next(name, Shape{Gates(layer.cell), strips, rows, kStrip}, matrices);
    return next(name, Shape{rows, columns}, matrices);
  };
  for (CellOf<T>* cell = cells; cell < cells + layer.directions; ++cell) {
    cell->kernel = matrix("kernel", layer.inputs);
    cell->recurrent = matrix("recurrent_kernel", hidden);
    cell->bias = next("bias", Shape{columns}, kOptional);
    cell->candidate_bias =
        next("candidate_bias", Shape{hidden}, layer.cell == Cell::kGru ? kOptional : kForbidden);
  }
}

template <class T>
void ReadState(Buffers& buffers, const Layer& layer, Presence presence, T*& h, T*& c) {
  const Shape shape = {layer.directions, kBatch, layer.hidden};
  h = buffers.Next("h", shape, presence);
  c = buffers.Next("c", shape, LstmOnly(layer, presence));
}

float* ReadOutput(Buffers& buffers, const Layer& layer) {
  return buffers.Next("y", {layer.steps, kBatch, layer.directions * layer.hidden}, kOptional);
}

float* ReadTape(Buffers& buffers, const Layer& layer, Presence presence) {
  const Index words = TapePlanes(layer.cell) * layer.hidden;
  return buffers.Next("the tape", {layer.steps, kBatch, layer.directions, words}, presence,
                      DataType::U32);
}

Layer ReadLayer(Buffers& buffers, int gates, int directions, bool reverse, bool packed) {
  if ((gates != 3 && gates != 4) || (directions != 1 && (directions != 2 || reverse))) {
    throw std::invalid_argument("gates must be 3 or 4, and directions 1, or 2 without reverse");
  }
  Layer layer;
  layer.cell = gates == 4 ? Cell::kLstm : Cell::kGru;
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
  for (const CellOf<Weight>& cell : layer.weights) {
    if (packed &&
        (cell.kernel.dtype != Dtype::kFloat32 || cell.recurrent.dtype != Dtype::kFloat32)) {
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
  outputs.tape = ReadTape(buffers, layer, kOptional);
  buffers.ExpectEndOfResults();
  Forward(layer, outputs, threads);
}

void CallBackward(Buffers& buffers, const Layer& layer, const Threads& threads) {
  if (layer.packed) throw std::invalid_argument("the backward pass takes no packed weights");
  Cotangents cotangents;
  cotangents.tape = ReadTape(buffers, layer, kRequired);
  cotangents.y = ReadOutput(buffers, layer);
  ReadState(buffers, layer, kOptional, cotangents.h, cotangents.c);
  buffers.ExpectEndOfOperands();
  Gradients gradients;
  gradients.x = buffers.Next("x's gradient", {layer.directions, layer.steps, kBatch, layer.inputs},
                             kOptional);
  ReadState(buffers, layer, kOptional, gradients.h, gradients.c);
  ReadCells(layer, kOptional, gradients.weights,
            [&](auto... leaf) { return buffers.Next(leaf...); });
  buffers.ExpectEndOfResults();
  Backward(layer, cotangents, gradients, threads);
}

template <void (*kCall)(Buffers&, const Layer&, const Threads&)>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  int32_t gates, int32_t directions, bool reverse, bool packed) {
  try {
    Threads threads;
    const int chosen = GetSettings().threads;
    threads.count = chosen ? chosen : static_cast<int>(std::max<int64_t>(pool.num_threads(), 1));
    threads.spawn = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    Buffers buffers(operands, results, packed);
    for (Index member = 0; member < buffers.members(); ++member) {
      buffers.Rewind(member);
      kCall(buffers, ReadLayer(buffers, gates, directions, reverse, packed), threads);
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
      .Attr<int32_t>("gates")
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
