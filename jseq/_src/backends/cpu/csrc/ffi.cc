// The handlers that XLA calls. backend.py and compiler/call.py list their operands.
#include <algorithm>
#include <initializer_list>

#include "buffers.h"
#include "handlers.h"
#include "runtime/plan.h"

namespace jseq {
namespace {

using Shape = std::initializer_list<Index>;
constexpr Index kBatch = -1;                    // in a shape: all the batch axes of x
constexpr size_t kX = 0, kRecurrentKernel = 6;  // positions among the operands
enum Presence { kOptional, kRequired, kForbidden };

enum class Format { kPlain, kPacked, kInt8 };  // of the matrices

struct Attributes {
  std::string_view cell;
  int32_t rank, directions;
  bool reverse;
  Format format;
};

// The buffers of a standard cell. They may have any number of batch axes, which count as one.
class LayerBuffers : public Buffers {
 public:
  LayerBuffers(ffi::RemainingArgs operands, ffi::RemainingRets results, size_t rank, Format format)
      : Buffers(operands, results, rank), x_(At(kX).dimensions()) {
    // An int8 matrix is padded both ways, but the last operand is the scales of its rows.
    const bool is_int8 = format == Format::kInt8;
    const auto matrix = At(is_int8 ? operands.size() - 1 : kRecurrentKernel).dimensions();
    const size_t axes = is_int8 ? 1 : format == Format::kPacked ? 4 : 2;
    if (x_.size() < rank + 2 || matrix.size() < rank + axes) {
      throw std::invalid_argument("x or recurrent_kernel has too few axes");
    }
    hidden_ = matrix[matrix.size() - (is_int8 ? 1 : 2)];
  }

  Index steps() const { return x_[rank()]; }
  Index rows() const { return SizeOf(x_.begin() + rank() + 1, x_.end() - 1); }
  Index inputs() const { return x_.back(); }
  DataType x_type() const { return At(kX).element_type(); }
  Index hidden() const { return hidden_; }

  template <class T = float>
  T* Next(const char* name, Shape shape, Presence presence, DataType type = DataType::F32) {
    const ffi::AnyBuffer buffer = Take();
    if (buffer.element_count() == 0 && presence != kRequired) return nullptr;
    if (presence == kForbidden || buffer.element_type() != type || !HasMembers(buffer) ||
        !HasShape(buffer, shape)) {
      throw std::invalid_argument(std::string(name) + " has the wrong shape or dtype");
    }
    return static_cast<T*>(PartOfMember(buffer));
  }

  Weight NextWeight(const char* name, Shape shape, Presence presence) {
    const DataType type = Peek().element_type();
    const bool is_half = BytesOf(DtypeOf(type)) == 2;
    return {Next<char>(name, shape, presence, is_half ? type : DataType::F32),
            is_half ? DtypeOf(type) : Dtype::kFloat32};
  }

 private:
  bool HasShape(const ffi::AnyBuffer& buffer, Shape shape) const {
    const auto actual = buffer.dimensions();
    size_t axis = rank();
    bool same = true;
    const auto expect = [&](Index size) { same &= axis < actual.size() && actual[axis++] == size; };
    for (const Index size : shape) {
      if (size == kBatch) {
        std::for_each(x_.begin() + rank() + 1, x_.end() - 1, expect);
      } else {
        expect(size);
      }
    }
    return same && axis == actual.size();
  }

  ffi::AnyBuffer::Dimensions x_;
  Index hidden_;
};

// `matrix(name, rows)` and `next(name, shape, presence)` each read one leaf.
template <class T, class M, class F>
void ReadCells(const Layer& layer, CellOf<T>* cells, const M& matrix, const F& next) {
  const Index hidden = layer.hidden, columns = layer.kind().gates * hidden;
  for (CellOf<T>* cell = cells; cell < cells + layer.directions; ++cell) {
    cell->kernel = matrix("kernel", layer.inputs);
    cell->recurrent = matrix("recurrent_kernel", hidden);
    cell->bias = next("bias", Shape{columns}, kOptional);
    cell->candidate_bias =
        next("candidate_bias", Shape{hidden}, layer.kind().adds_products ? kForbidden : kOptional);
  }
}

Weight ReadMatrix(LayerBuffers& buffers, const Layer& layer, Format format, const char* name,
                  Index rows) {
  const Index gates = layer.kind().gates, strips = CeilDiv(layer.hidden, kStrip);
  if (format == Format::kPlain)
    return buffers.NextWeight(name, {rows, gates * layer.hidden}, kRequired);
  if (format == Format::kPacked)
    return buffers.NextWeight(name, {gates, strips, rows, kStrip}, kRequired);
  const Shape shape = {gates, strips, CeilDiv(rows, 4), kStrip, 4};
  return {buffers.Next<uint8_t>(name, shape, kRequired, DataType::U8), Dtype::kInt8};
}

void ReadScales(LayerBuffers& buffers, Layer& layer) {
  if (layer.dtype != Dtype::kFloat32 || std::max(layer.inputs, layer.hidden) > kMostInt8Rows) {
    throw std::invalid_argument("x is not float32, or is too wide for int8");
  }
  const auto read = [&](Scales& scales, Index rows) {
    const Index gates = layer.kind().gates, strips = CeilDiv(layer.hidden, kStrip);
    scales.columns = buffers.Next("an array of scales", {gates, strips, 2, kStrip}, kRequired);
    scales.offsets = buffers.Next("offsets", {kOffsets, rows}, kRequired);
    scales.products = buffers.Next("products", {kOffsets, gates, strips, kStrip}, kRequired);
    scales.rows = buffers.Next("an array of scales", {rows}, kRequired);
  };
  for (int direction = 0; direction < layer.directions; ++direction) {
    read(layer.scales[direction].kernel, layer.inputs);
    read(layer.scales[direction].recurrent, layer.hidden);
    layer.scales[direction].kernel.refines = true;
  }
}

template <class T>
void ReadState(LayerBuffers& buffers, const Layer& layer, Presence presence, T*& h, T*& c) {
  const Shape shape = {layer.directions, kBatch, layer.hidden};
  h = buffers.Next("h", shape, presence);
  c = buffers.Next("c", shape, layer.kind().has_c ? presence : kForbidden);
}

template <class T>
void ReadResetState(LayerBuffers& buffers, const Layer& layer, T*& h, T*& c) {
  const Shape shape = {layer.directions, layer.hidden};
  h = buffers.Next("reset_h", shape, kOptional);
  c = buffers.Next("reset_c", shape, layer.kind().has_c ? kOptional : kForbidden);
}

void* ReadOutput(LayerBuffers& buffers, const Layer& layer) {
  const Shape shape = {layer.steps, kBatch, layer.directions * layer.hidden};
  return buffers.Next<void>("y", shape, kOptional, buffers.x_type());
}

template <class T>
void ReadTape(LayerBuffers& buffers, const Layer& layer, Presence presence, T* (&tape)[2],
              int planes = kGatePlanes) {
  const Shape shape = {layer.steps, kBatch, planes * layer.hidden};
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

void SetDirections(int directions, bool reverse, Timeline& timeline) {
  if (directions != 1 && (directions != 2 || reverse)) {
    throw std::invalid_argument("directions must be 1, or 2 without reverse");
  }
  timeline.directions = directions;
  timeline.reverse = reverse;
}

Layer ReadLayer(LayerBuffers& buffers, const Attributes& attributes) {
  // No structured binding: before Clang 16, a lambda cannot capture one.
  const Format format = attributes.format;
  Layer layer;
  SetDirections(attributes.directions, attributes.reverse, layer);
  layer.cell = CellNamed(attributes.cell);
  layer.packed = format != Format::kPlain;
  layer.steps = buffers.steps();
  layer.rows = buffers.rows();
  layer.inputs = buffers.inputs();
  layer.hidden = buffers.hidden();
  if (std::min({layer.steps, layer.rows, layer.inputs, layer.hidden}) < 1) {
    throw std::invalid_argument("x and recurrent_kernel must not be empty");
  }
  const Weight x = buffers.NextWeight("x", {layer.steps, kBatch, layer.inputs}, kRequired);
  layer.x = x.data;
  layer.dtype = x.dtype;
  const Shape flags = {layer.steps, kBatch};
  layer.mask = buffers.Next<uint8_t>("mask", flags, kOptional, DataType::PRED);
  layer.resets = buffers.Next<uint8_t>("resets", flags, kOptional, DataType::PRED);
  ReadState(buffers, layer, kOptional, layer.h, layer.c);
  ReadCells(
      layer, layer.weights,
      [&](const char* name, Index rows) { return ReadMatrix(buffers, layer, format, name, rows); },
      [&](auto... leaf) { return buffers.NextWeight(leaf...); });
  ReadResetState(buffers, layer, layer.reset_h, layer.reset_c);
  if (format == Format::kInt8) ReadScales(buffers, layer);
  return layer;
}

void CallForward(LayerBuffers& buffers, const Layer& layer, const Threads& threads) {
  buffers.ExpectEndOfOperands();
  Outputs outputs;
  outputs.y = ReadOutput(buffers, layer);
  ReadState(buffers, layer, kRequired, outputs.h, outputs.c);
  ReadTape(buffers, layer, kOptional, outputs.gates);
  buffers.ExpectEndOfResults();
  Forward(layer, outputs, threads);
}

void CallBackward(LayerBuffers& buffers, const Layer& layer, const Threads& threads) {
  if (layer.packed) throw std::invalid_argument("the backward pass takes no packed weights");
  Cotangents cotangents;
  ReadTape(buffers, layer, kRequired, cotangents.gates);
  cotangents.y = ReadOutput(buffers, layer);
  ReadState(buffers, layer, kOptional, cotangents.h, cotangents.c);
  buffers.ExpectEndOfOperands();
  Gradients gradients;
  gradients.x = buffers.Next("x's gradient", {layer.directions, layer.steps, kBatch, layer.inputs},
                             kOptional);
  ReadState(buffers, layer, kOptional, gradients.h, gradients.c);
  const Index columns = layer.kind().gates * layer.hidden;
  ReadCells(
      layer, gradients.weights,
      [&](const char* name, Index rows) { return buffers.Next(name, {rows, columns}, kOptional); },
      [&](auto... leaf) { return buffers.Next(leaf...); });
  ReadResetState(buffers, layer, gradients.reset_h, gradients.reset_c);
  buffers.ExpectEndOfResults();
  Backward(layer, cotangents, gradients, threads);
}

void CallReplay(LayerBuffers& buffers, const Layer& layer, const Threads& threads) {
  const float* gates[2];
  ReadTape(buffers, layer, kRequired, gates);
  buffers.ExpectEndOfOperands();
  float* states[2];
  ReadTape(buffers, layer, kRequired, states, layer.kind().state_planes());
  buffers.ExpectEndOfResults();
  Replay(layer, gates, states, threads);
}

template <void (*kCall)(LayerBuffers&, const Layer&, const Threads&),
          Format kPacking = Format::kPacked>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  int32_t rank, int32_t directions, bool reverse, std::string_view cell,
                  bool packed) {
  return Guarded([&] {
    const Threads threads = ThreadsOf(pool);
    const Format format = packed ? kPacking : Format::kPlain;
    LayerBuffers buffers(operands, results, rank, format);
    for (Index member = 0; member < buffers.members(); ++member) {
      buffers.Rewind(member);
      kCall(buffers, ReadLayer(buffers, {cell, rank, directions, reverse, format}), threads);
    }
  });
}

using Words = ffi::Span<const int64_t>;

// A call of the interpreter, but for its arrays.
struct Parsed {
  static inline ffi::TypeId id{};
  int32_t rank;
  Interpreted call;
  Program programs[2];
};

ffi::ErrorOr<std::unique_ptr<Parsed>> Parse(ffi::RemainingArgs, ffi::RemainingRets, int32_t rank,
                                            int32_t directions, bool reverse, int64_t steps,
                                            int64_t rows, bool unwind, Words first, Words second) {
  std::unique_ptr<Parsed> parsed;
  const ffi::Error error = Guarded([&] {
    if (std::min(steps, rows) < 1 || std::max(steps, rows) > Index{1} << 30) {
      throw std::invalid_argument("steps or rows is out of range");
    }
    parsed.reset(new Parsed{rank, {{steps, rows}, unwind, {}, {}}, {}});
    SetDirections(directions, reverse, parsed->call);
    for (int direction = 0; direction < directions; ++direction) {
      const Words words = direction ? second : first;
      parsed->programs[direction] = ReadProgram(words.begin(), words.size(), parsed->call);
      parsed->call.programs[direction] = &parsed->programs[direction];
    }
  });
  if (error.failure()) return ffi::Unexpected(error);
  return parsed;
}

// The operands are the mask and the resets, and then arrays of any shape, as are the results.
ffi::Error RunProgram(ffi::ThreadPool pool, Parsed* parsed, ffi::RemainingArgs operands,
                      ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded([&] {
    Interpreted call = parsed->call;
    Buffers buffers(operands, results, parsed->rank);
    for (Index member = 0; member < buffers.members(); ++member) {
      buffers.Rewind(member);
      call.mask = buffers.NextFlags(call.steps * call.rows);
      call.resets = buffers.NextFlags(call.steps * call.rows);
      call.arrays = buffers.RemainingArrays();
      Interpret(call, ThreadsOf(pool));
    }
  });
}

template <class B>
auto WithLayer(B binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<int32_t>("rank")
      .template Attr<int32_t>("directions")
      .template Attr<bool>("reverse");
}

auto Binding() {
  return WithLayer(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>())
      .Attr<std::string_view>("cell")
      .Attr<bool>("packed");
}

}  // namespace
}  // namespace jseq

JSEQ_EXPORT XLA_FFI_Error* jseq_forward(XLA_FFI_CallFrame* frame) {
  static auto* handler = jseq::Binding().To(jseq::Handle<jseq::CallForward>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_forward_int8(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      jseq::Binding().To(jseq::Handle<jseq::CallForward, jseq::Format::kInt8>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_backward(XLA_FFI_CallFrame* frame) {
  static auto* handler = jseq::Binding().To(jseq::Handle<jseq::CallBackward>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_replay(XLA_FFI_CallFrame* frame) {
  static auto* handler = jseq::Binding().To(jseq::Handle<jseq::CallReplay>).release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_parse(XLA_FFI_CallFrame* frame) {
  if (auto* error = jseq::RegisterState<jseq::Parsed>(frame, "jseq_program")) return error;
  static auto* handler = jseq::WithLayer(xla::ffi::Ffi::BindInstantiate())
                             .Attr<int64_t>("steps")
                             .Attr<int64_t>("rows")
                             .Attr<bool>("unwind")
                             .Attr<jseq::Words>("first")
                             .Attr<jseq::Words>("second")
                             .To(jseq::Parse)
                             .release();
  return handler->Call(frame);
}

JSEQ_EXPORT XLA_FFI_Error* jseq_interpret(XLA_FFI_CallFrame* frame) {
  static auto* handler = xla::ffi::Ffi::Bind()
                             .Ctx<xla::ffi::ThreadPool>()
                             .Ctx<xla::ffi::State<jseq::Parsed>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(jseq::RunProgram)
                             .release();
  return handler->Call(frame);
}

JSEQ_EXPORT const char* jseq_operations() { return jseq::OperationNames(); }

JSEQ_EXPORT const char* jseq_isa() { return jseq::GetSettings().routines->isa; }

// Empty if the environment's settings are valid.
JSEQ_EXPORT const char* jseq_settings_error() { return jseq::GetSettings().error.c_str(); }
