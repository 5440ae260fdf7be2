// Tests the interpreter on random programs, against a scalar evaluation in double. Then it damages
// their words: what `ReadProgram` still accepts must run within its arrays, as the sanitizers see.
#include <cstring>
#include <map>
#include <stdexcept>

#include "check.h"
#include "stored.h"

namespace jseq {
namespace {

using Words = std::vector<Index>;
using Doubles = std::vector<double>;

double Logistic(double a) { return 1 / (1 + std::exp(-a)); }

double RoundedTo(int bits, int least_exponent, double a) {
  const int unit = std::max(a ? std::ilogb(a) : 0, least_exponent) + 1 - bits;
  return std::ldexp(std::nearbyint(std::ldexp(a, -unit)), unit);
}

// For each operand, "." takes any value. Where a rounding error could grow large, "e" takes only
// an input, which is exact, and "p" a positive one. "i" takes an integer input, and "u" one that is
// between -1 and 1. "b" is exact in bfloat16, for the products that may round to that.
struct Meaning {
  const char* operands;
  double (*function)(double a, double b, double c);  // Along a row, `c` is the result so far.
};
#define JSEQ_IS(operands, result)                                                           \
  {operands, [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
     return result;                                                                         \
   }}
#define JSEQ_THEN(name, first)                                                            \
  {name "_add", JSEQ_IS("...", (first) + c)}, {name "_sub", JSEQ_IS("...", (first) - c)}, \
      {name "_from", JSEQ_IS("...", c - (first))}, {                                      \
    name "_mul", JSEQ_IS("...", (first) * c)                                              \
  }
// clang-format off
const std::map<std::string, Meaning> kMeanings = {
    {"copy", JSEQ_IS(".", a)},                  {"abs", JSEQ_IS(".", std::fabs(a))},
    {"round", JSEQ_IS("e", std::nearbyint(a))}, {"sqrt", JSEQ_IS("p", std::sqrt(a))},
    {"exp", JSEQ_IS("e", std::exp(a))},         {"expm1", JSEQ_IS("e", std::expm1(a))},
    {"log", JSEQ_IS("p", std::log(a))},         {"log1p", JSEQ_IS("p", std::log1p(a))},
    {"exp2", JSEQ_IS("e", std::exp2(a))},       {"log2", JSEQ_IS("p", std::log2(a))},
    {"tanh", JSEQ_IS(".", std::tanh(a))},       {"logistic", JSEQ_IS(".", Logistic(a))},
    {"erf", JSEQ_IS(".", std::erf(a))},         {"erfc", JSEQ_IS(".", std::erfc(a))},
    {"sin", JSEQ_IS(".", std::sin(a))},         {"cos", JSEQ_IS(".", std::cos(a))},
    {"bfloat16", JSEQ_IS("e", RoundedTo(8, -126, a))},
    {"float16", JSEQ_IS("e", RoundedTo(11, -14, a))},
    {"add", JSEQ_IS("..", a + b)},              {"sub", JSEQ_IS("..", a - b)},
    {"mul", JSEQ_IS("..", a * b)},              {"div", JSEQ_IS(".p", a / b)},
    {"pow", JSEQ_IS("pe", std::pow(a, b))},     {"select", JSEQ_IS("e..", a ? c : b)},
    {"max", JSEQ_IS("..", std::max(a, b))},     {"min", JSEQ_IS("..", std::min(a, b))},
    {"lt", JSEQ_IS("ee", a < b)},               {"le", JSEQ_IS("ee", a <= b)},
    {"eq", JSEQ_IS("ee", a == b)},              {"ne", JSEQ_IS("ee", a != b)},
    JSEQ_THEN("add", a + b), JSEQ_THEN("sub", a - b), JSEQ_THEN("mul", a * b),
    {"add_tanh", JSEQ_IS("..", std::tanh(a + b))},
    {"add_logistic", JSEQ_IS("..", Logistic(a + b))},
    {"tanh_mul", JSEQ_IS("..", std::tanh(a) * b)},
    {"mul_add_tanh", JSEQ_IS("...", std::tanh(a * b + c))},
    {"mul_add_logistic", JSEQ_IS("...", Logistic(a * b + c))},
    {"tanh_slope", JSEQ_IS("...", a * b * (1 - c * c))},
    {"logistic_slope", JSEQ_IS("...", a * b * c * (1 - c))},
    {"total", JSEQ_IS(".", c + a)},             {"mul_total", JSEQ_IS("..", c + a * b)},
    {"sum", JSEQ_IS(".", c + a)},               {"mul_sum", JSEQ_IS("..", c + a * b)},
    {"greatest", JSEQ_IS(".", std::max(a, c))}, {"least", JSEQ_IS(".", std::min(a, c))},
    {"splat", JSEQ_IS(".", a)},                 {"atan", JSEQ_IS(".", std::atan(a))},
    {"tan", JSEQ_IS("u", std::tan(a))},         {"cbrt", JSEQ_IS("e", std::cbrt(a))},
    {"asin", JSEQ_IS("u", std::asin(a))},       {"acos", JSEQ_IS("u", std::acos(a))},
    {"sinh", JSEQ_IS("e", std::sinh(a))},       {"cosh", JSEQ_IS("e", std::cosh(a))},
    {"asinh", JSEQ_IS(".", std::asinh(a))},     {"atanh", JSEQ_IS("u", std::atanh(a))},
    {"acosh", JSEQ_IS("p", std::acosh(a))},     {"atan2", JSEQ_IS("ep", std::atan2(a, b))},
    {"rem", JSEQ_IS("ep", std::fmod(a, b))},    {"round_away", JSEQ_IS("e", std::round(a))},
    {"to_int", JSEQ_IS("e", std::trunc(a))},    {"to_float", JSEQ_IS("i", a)},
    {"int_add", JSEQ_IS("ii", a + b)},          {"int_sub", JSEQ_IS("ii", a - b)},
    {"int_mul", JSEQ_IS("ii", a * b)},          {"int_div", JSEQ_IS("ii", b ? std::trunc(a / b) : -1)},
    {"int_rem", JSEQ_IS("ii", b ? std::fmod(a, b) : a)},
    {"int_max", JSEQ_IS("ii", std::max(a, b))}, {"int_min", JSEQ_IS("ii", std::min(a, b))},
    {"int_lt", JSEQ_IS("ii", a < b)},           {"int_le", JSEQ_IS("ii", a <= b)},
    {"int_eq", JSEQ_IS("ii", a == b)},          {"int_ne", JSEQ_IS("ii", a != b)},
    {"int_and", JSEQ_IS("ii", int(a) & int(b))}, {"int_or", JSEQ_IS("ii", int(a) | int(b))},
    {"int_xor", JSEQ_IS("ii", int(a) ^ int(b))},
    {"shift_left", JSEQ_IS("ii", b < 0 ? 0 : std::ldexp(a, b))},
    {"shift_right", JSEQ_IS("ii", std::floor(std::ldexp(a, b < 0 ? -31 : -b)))}};
// clang-format on

// The arrays of a call, and what they should hold after it.
struct Memory {
  std::vector<Floats> actual;
  std::vector<Doubles> expected;
  std::vector<bool> writable;
  std::map<Index, Dtype> halves;  // the arrays in which each float holds two elements

  Index Add(const Floats& values, bool is_result) {
    expected.emplace_back(values.begin(), values.end());
    actual.push_back(is_result ? Floats(values.size(), NAN) : values);
    writable.push_back(is_result);
    return actual.size() - 1;
  }

  Index Add(const Floats& values, Dtype dtype) {
    if (dtype == Dtype::kFloat32) return Add(values, false);
    Floats pairs((values.size() + 1) / 2);
    std::memcpy(pairs.data(), Stored(values, dtype).data(), 2 * values.size());
    halves[actual.size()] = dtype;
    return Add(pairs, false);
  }

  std::vector<Array> Of(std::vector<Floats>& floats) const {
    std::vector<Array> arrays;
    for (size_t n = 0; n < floats.size(); ++n) {
      const Dtype dtype = halves.count(n) ? halves.at(n) : Dtype::kFloat32;
      const Index size = floats[n].size() * 4 / BytesOf(dtype);
      arrays.push_back({{floats[n].data(), dtype}, size, writable[n]});
    }
    return arrays;
  }
};

// Many are equal, or zero, or halfway between integers. The rest use all of a float's bits.
Floats Inputs(Index size, char kind) {
  Floats values(size);
  for (float& value : values) {
    value = Chance(40) ? Between(-3, 3) / 2.f : Between(-99999, 99999) / 70001.f;
    if (kind == 'p') value = 1 + std::fabs(value);
    if (kind == 'u') value /= 2;
    if (kind == 'b') value = Rounded(value, Dtype::kBfloat16);
  }
  return values;
}

bool MakesInteger(const std::string& name) {
  const bool compares = name == "int_lt" || name == "int_le" || name == "int_eq" || name == "int_ne";
  return name == "to_int" || name == "fold_argmax" || (name[0] == 's' && name[1] == 'h') ||
         (name.rfind("int_", 0) == 0 && !compares);
}

void Append(Words& words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
}

// One direction's program: its words, and beside each instruction the same in scalar arithmetic.
class RandomProgram {
 public:
  RandomProgram(const Timeline& timeline, Index width, Memory& memory)
      : timeline_(timeline), width_(width), memory_(memory) {
    for (const char kind : {'e', 'p', 'u', 'b'}) {
      Floats vector = Inputs(width, kind);
      values_.push_back(Fixed(vector, false, kind));
      values_.push_back(Fixed(Floats(kStrip, vector[0]), true, kind));
      for (const bool by_position : {false, true})
        values_.push_back(NewStream(width, by_position, kind));
    }
    for (phase_ = 0; phase_ < kPhases; ++phase_) WritePhase();
    phase_ = kAfter;
    WriteOuterProducts();
    widths_[kFixed] = fixed_.size();
    words = Words(widths_, widths_ + kFirstStream);
    Append(words, {fixed_array_ = memory.Add(fixed_, false), 0});
    if (widths_[kTotals])
      Append(words, {totals_array_ = memory.Add(Floats(widths_[kTotals]), true), 0});
    streams_.AppendTo(words);
    for (const List& stages : stages_) stages.AppendTo(words);
    outers_.AppendTo(words);
  }

  // Makes the expected results, a row and a step at a time.
  void Evaluate(bool reversed, bool unwind) {
    const auto run = [&](Phase phase) {
      for (const auto& action : actions_[phase]) action();
    };
    for (row_ = 0; row_ < timeline_.rows; ++row_) {
      for (const int space : {kBand, kStep, kSlot}) scratch_[space].assign(widths_[space], NAN);
      std::vector<std::pair<Index, bool>> steps;  // a position, and whether it starts afresh
      for (Index n = 0; n < timeline_.steps; ++n) {
        const Index position = (reversed ? timeline_.steps - 1 - n : n) * timeline_.rows + row_;
        if (timeline_.mask && !timeline_.mask[position]) continue;
        const Index flagged = !reversed ? position : steps.empty() ? -1 : steps.back().first;
        steps.emplace_back(position, timeline_.resets && flagged >= 0 && timeline_.resets[flagged]);
      }
      if (unwind) std::reverse(steps.begin(), steps.end());
      run(kStart);
      for (const auto& [position, afresh] : steps) {
        position_ = position;
        run(kBefore);
        if (afresh && !unwind) run(kReset);
        run(kEachStep);
        if (afresh && unwind) run(kReset);
        run(kAfter);
      }
      run(kFinish);
    }
  }

  Words words;

 private:
  struct Value {
    Index space, offset, width;
    bool uniform = false;
    char kind = '.';

    Words Spelled() const { return {space, offset, uniform}; }
  };
  struct Source {
    Index array, offset, stride;
    bool by_position;
  };
  struct List {
    Index count = 0;
    Words words;

    void Add(std::initializer_list<Words> parts) {
      ++count;
      for (const Words& part : parts) Append(words, part);
    }
    void AppendTo(Words& all) const { all.push_back(count), Append(all, words); }
  };

  bool HasSlots() const { return phase_ == kBefore || phase_ == kEachStep || phase_ == kAfter; }
  bool HasState() const { return phase_ != kBefore && phase_ != kAfter; }

  double& At(const Value& value, Index j) {
    const Index index = value.offset + (value.uniform ? 0 : j);
    if (value.space < kFixed) return scratch_[value.space][index];
    if (value.space < kFirstStream) {
      return memory_.expected[value.space == kFixed ? fixed_array_ : totals_array_][index];
    }
    const Source& s = sources_[value.space - kFirstStream];
    return memory_
        .expected[s.array][s.offset + (s.by_position ? position_ : row_) * s.stride + index];
  }

  Value Fixed(const Floats& values, bool uniform, char kind) {
    fixed_.insert(fixed_.end(), values.begin(), values.end());
    const Index width = values.size();
    return {kFixed, static_cast<Index>(fixed_.size()) - width, width, uniform, kind};
  }

  // An input of that kind, or for "." a result. Masked steps and the gaps between rows hold NaN.
  Value NewStream(Index width, bool by_position, char kind) {
    const bool is_result = kind == '.', zeroed = is_result && by_position && Chance(50);
    const Index offset = Between(0, 3), stride = width + Between(0, 3);
    const Index rows = timeline_.rows * (by_position ? timeline_.steps : 1);
    Floats floats(offset + (rows - 1) * stride + width, NAN);
    for (Index n = 0; n < rows; ++n) {
      const bool masked = by_position && timeline_.mask && !timeline_.mask[n];
      if (masked ? !zeroed : is_result) continue;
      const Floats row = masked ? Floats(width) : Inputs(width, kind);
      std::copy(row.begin(), row.end(), &floats[offset + n * stride]);
    }
    sources_.push_back({memory_.Add(floats, is_result), offset, stride, by_position});
    streams_.Add({{width, stride, by_position, is_result, zeroed, sources_.back().array, offset}});
    return {kFirstStream + streams_.count - 1, 0, width, false, kind};
  }

  Value NewPlace(Index space, Index width) {
    widths_[space] += Between(0, 2) + width;
    return {space, widths_[space] - width, width};
  }

  Value NewResult(Index width, bool of_product) {
    const Index way = Between(of_product, 3);
    if (way == 0 || !HasSlots()) return NewPlace(kBand, width);
    if (way == 1) return NewStream(width, true, '.');
    return NewPlace(way == 2 && HasState() ? kStep : kSlot, width);
  }

  // A range of any value that there is in this phase, and most often of a recent one.
  Value Operand(Index width, char kind = '.', bool may_be_uniform = true) {
    for (;;) {
      const Index last = values_.size() - 1;
      Value value = values_[Between(Chance(60) ? last - 3 : 0, last)];
      bool exists = value.space == kStep ? HasState() : value.space != kSlot || HasSlots();
      if (value.space >= kFirstStream) {
        exists = sources_[value.space - kFirstStream].by_position ? HasSlots() : phase_ != kReset;
      }
      if (!exists || (kind != '.' && kind != value.kind)) continue;
      if (value.uniform ? !may_be_uniform : value.width < width) continue;
      if (!value.uniform) value.offset += Between(0, value.width - width);
      value.width = width;
      return value;
    }
  }

  // Adds an instruction's words. `sizes` are its loops, or its operands' widths.
  Form Spell(const std::string& name, Index width, Value out, const std::vector<Value>& in,
             const Words& sizes = {}) {
    const Signature* signature = std::begin(kSignatures);
    while (signature->name != name) ++signature;
    Words operands;
    for (const Value& value : in) Append(operands, value.Spelled());
    stage_.Add({{signature - kSignatures, width}, out.Spelled(), sizes, operands});
    return signature->form;
  }

  void Emit(const std::string& name, Index width, Value out, std::vector<Value> in) {
    const Form form = Spell(name, width, out, in);
    const auto function = kMeanings.at(name).function;
    const double first = name == "greatest" ? -INFINITY : name == "least" ? INFINITY : 0;
    actions_[phase_].push_back([=] {
      double along = first;
      for (Index j = 0; j < width; ++j) {
        double x[] = {0, 0, form == Form::kAlong ? along : At(out, j)};
        for (size_t n = 0; n < in.size(); ++n) x[n] = At(in[n], j);
        (form == Form::kAlong ? along : At(out, j)) = function(x[0], x[1], x[2]);
      }
      if (form == Form::kAlong) std::fill_n(&At(out, 0), kStrip, along);
    });
  }

  // Integers from about -most to most. They stay in the band, since only floats are compared.
  Value Integers(Index width, float most) {
    const Value out = NewPlace(kBand, width);
    const float power_of_two = std::exp2(std::ceil(std::log2(most)));
    Emit("mul", width, out, {Operand(width, 'e'), Fixed(Floats(kStrip, power_of_two), true, '.')});
    Emit("to_int", width, out, {out});
    return out;
  }

  // As many elements as a nest of loops needs, which may be more than any value has.
  Value Wide(Index width, char kind) {
    const Value out = NewPlace(kBand, width);
    for (Index done = 0, part; done < width; done += part) {
      part = std::min(width_, width - done);
      Emit("copy", part, {kBand, out.offset + done, part}, {Operand(part, kind)});
    }
    return out;
  }

  Value WriteStrided(const std::string& name, int count) {
    constexpr Index kLines[] = {1, 3, 4, 8, 13, 16, 32, 64, 150};
    const Index line = kLines[Between(0, std::size(kLines) - 1)];
    const Index sizes[] = {Between(1, 2), Between(1, 2), line,
                           name == "spread" || Chance(30) ? 1 : Between(2, line > 32 ? 3 : 21)};
    Words loops;
    Index widths[] = {1, 1, sizes[0] * sizes[1] * line};
    for (int loop = 0; loop < 4; ++loop) {
      loops.push_back(sizes[loop]);
      for (int n = 0; n < 2; ++n) {
        const Index least = loop == 3 && n == 0;
        loops.push_back(n >= count ? 0 : Between(least, Chance(70) ? 1 : 3));
        widths[n] += (sizes[loop] - 1) * loops.back();
      }
    }
    std::vector<Value> in;
    for (int n = 0; n < count; ++n) in.push_back(Wide(widths[n], 'e'));
    const Value out = NewPlace(kBand, widths[2]);
    Spell(name, out.width, out, in, loops);
    actions_[phase_].push_back([=] {
      for (Index j = 0; j < out.width; ++j) {
        double sum = count == 3 ? At(in[2], j) : 0, best = -INFINITY, place = 0;
        for (Index k = 0; k < sizes[3]; ++k) {
          const Index counters[] = {j / line / sizes[1], j / line % sizes[1], j % line, k};
          Index at[2] = {};
          for (int n = 0; n < 8; ++n) at[n % 2] += counters[n / 2] * loops[n / 2 * 3 + 1 + n % 2];
          const double term = At(in[0], at[0]);
          if (count > 1) sum += term * At(in[1], at[1]);
          if (term > best) best = term, place = k;
        }
        At(out, j) = count > 1 ? sum : name == "fold_argmax" ? place : best;
      }
    });
    return out;
  }

  // Some of the positions are out of range, on either side.
  Value WriteIndexed(const std::string& name) {
    const Index size = Between(1, width_), count = Between(1, width_);
    const Value array = Operand(size, '.', false), updates = Operand(count, '.', false);
    const Value positions = Integers(count, size);
    const bool takes = name == "take", is_total = name == "put_total", adds = name != "put";
    const Value out = NewPlace(is_total ? kTotals : kBand, takes ? count : size);
    std::vector<Value> in = {is_total ? updates : array, positions};
    if (!takes && !is_total) in.push_back(updates);
    Spell(name, out.width, out, in, {in[0].width, count});
    actions_[phase_].push_back([=] {
      for (Index j = 0; in.size() == 3 && j < size; ++j) At(out, j) = At(array, j);
      for (Index j = 0; j < count; ++j) {
        const Index at = At(positions, j);
        const bool inside = 0 <= at && at < size;
        if (takes) At(out, j) = At(array, inside ? at : size - 1);
        if (!takes && inside) At(out, at) = At(updates, j) + (adds ? At(out, at) : 0);
      }
    });
    return out;
  }

  // Puts a value among the results, where it will be compared.
  void Show(const Value& value) {
    if (HasSlots() || phase_ == kFinish) {
      Emit("copy", value.width, NewStream(value.width, HasSlots(), '.'), {value});
    } else {
      Emit("total", value.width, NewPlace(kTotals, value.width), {value});
    }
  }

  void WriteInstruction() {
    const Signature& signature = kSignatures[Between(0, std::size(kSignatures) - 1)];
    const std::string name = signature.name;
    const int count = signature.operands;
    const Form form = signature.form;
    if (form == Form::kStrided || form == Form::kIndexed) {
      const Value out = form == Form::kStrided ? WriteStrided(name, count) : WriteIndexed(name);
      if (MakesInteger(name)) Emit("to_float", out.width, out, {out});
      if (out.space != kTotals) Show(out);
      return;
    }
    Require(kMeanings.count(name), "a meaning for " + name);
    const Index width = name == "splat" ? 1 : Between(1, width_);
    std::vector<Value> in;
    for (int n = 0; n < count; ++n) {
      const char kind = kMeanings.at(name).operands[n];
      in.push_back(kind == 'i' ? Integers(width, 8) : Operand(width, kind));
    }
    if (name == "total" || name == "mul_total")
      return Emit(name, width, NewPlace(kTotals, width), in);
    Value out = NewResult(form == Form::kAlong ? kStrip : width, false);
    Emit(name, width, out, in);
    if (MakesInteger(name)) Emit("to_float", width, out, {out});
    if (MakesInteger(name) || name == "to_float") return Show(out);  // It may be large.
    if (Chance(70)) Show(out);
    // Values stay small, so that errors do not grow from step to step.
    const float scale = form == Form::kAlong ? 1.f / width : count > 1 ? 0.4f : 1;
    if (scale < 1) Emit("mul", out.width, out, {out, Fixed(Floats(kStrip, scale), true, '.')});
    out.uniform = form == Form::kAlong;
    values_.push_back(out);
  }

  void EndStage(bool of_products) {
    stages_[phase_].Add({{of_products, stage_.count}, stage_.words});
    stage_ = {};
    Forget(kBand, 0);
    widths_[kBand] += Between(0, 1);
  }

  void Forget(Index space, Index from) {
    const auto gone = [&](const Value& v) { return v.space == space && v.offset >= from; };
    values_.erase(std::remove_if(values_.begin(), values_.end(), gone), values_.end());
  }

  // Ends a stage of operations, and adds one of products.
  void WriteProducts() {
    std::vector<Value> outs(Between(1, 3));
    std::vector<bool> started;
    for (Value& out : outs) {
      out = NewResult(Between(1, width_), true);
      started.push_back(Chance(30));
      if (started.back()) Emit("copy", out.width, out, {Operand(out.width)});
    }
    EndStage(false);
    for (size_t n = 0; n < outs.size(); ++n) {
      WriteProduct(outs[n], started[n]   ? ProductInstruction::kItself
                            : Chance(50) ? ProductInstruction::kBias
                                         : ProductInstruction::kNone);
      if (Chance(30)) WriteProduct(outs[n], ProductInstruction::kItself);
    }
    EndStage(true);
    for (const Value& out : outs) values_.push_back(out), Show(out);
  }

  void WriteProduct(Value out, ProductInstruction::Addend addend) {
    const bool rounds = Chance(40), biased = addend == ProductInstruction::kBias;
    const Value in = Operand(Between(1, width_), rounds ? 'b' : '.', false);
    const Value bias = Fixed(Random(out.width, 0.5), false, '.');
    const Dtype dtype = rounds && Chance(80) ? Dtype::kBfloat16 : SomeDtype();
    const auto layout = static_cast<Layout>(Between(0, 2));
    const bool by_rows = layout == Layout::kRows, in_strips = layout == Layout::kStrips;
    const Index columns = RoundUp(out.width, in_strips ? kStrip : 1), offset = Between(0, 3);
    const Index stride = (by_rows || in_strips ? columns : in.width) + Between(0, 3);
    const auto place = [=](Index k, Index j) {
      return offset + (in_strips ? (j / kStrip * in.width + k) * kStrip + j % kStrip
                       : by_rows ? k * stride + j
                                 : j * stride + k);
    };
    Floats matrix = Random(place(in.width - 1, columns - 1) + 1, 0.5 / std::sqrt(in.width));
    for (float& value : matrix) value = Rounded(value, dtype);
    const bool is_constant = !in_strips && Chance(30);
    stage_.Add({{in.width, out.width},
                out.Spelled(),
                in.Spelled(),
                {addend},
                Words(biased, bias.offset),
                {rounds, Index(layout), Index(dtype), is_constant, stride},
                {memory_.Add(matrix, dtype), offset}});
    actions_[phase_].push_back([=] {
      const double* factor = &At(in, 0);
      for (Index j = 0; j < out.width; ++j) {
        double sum = biased ? At(bias, j) : addend == ProductInstruction::kItself ? At(out, j) : 0;
        for (Index k = 0; k < in.width; ++k) sum += factor[k] * matrix[place(k, j)];
        At(out, j) = sum;
      }
    });
  }

  void WritePhase() {
    for (Index stage = Between(0, 2); stage > 0; --stage) {
      for (Index n = Between(0, 4); n > 0; --n) WriteInstruction();
      HasSlots() && Chance(70) ? WriteProducts() : EndStage(false);
    }
    if (phase_ == kStart) state_ = NewPlace(kStep, width_);
    if (phase_ == kEachStep || phase_ == kReset || phase_ == kFinish) Show(state_);
    if (HasState() && phase_ != kFinish) {  // In pieces, so that narrow values reach it too.
      const Value next = NewPlace(kBand, width_);
      for (Index done = 0, width; done < width_; done += width) {
        width = Between(1, width_ - done);
        Emit("tanh", width, {kBand, next.offset + done, width}, {Operand(width)});
      }
      Emit("copy", width_, state_, {next});
    }
    if (phase_ == kAfter) {
      right_ = NewPlace(kSlot, width_);
      Emit("copy", width_, right_, {Operand(width_, outers_round_ ? 'b' : '.')});
    }
    EndStage(false);
    Forget(kStep, 0);
    values_.push_back(state_);
  }

  void WriteOuterProducts() {
    Value left = right_;
    for (Index n = Between(0, 3); n > 0; --n) {
      if (Chance(70)) left = Operand(Between(1, width_), outers_round_ ? 'b' : '.', false);
      const Index columns = Chance(40) ? width_ : Between(1, width_);
      const Value right = {kSlot, right_.offset + Between(0, width_ - columns), columns};
      const Index array = memory_.Add(Floats(left.width * columns), true);
      outers_.Add({{left.width, columns}, left.Spelled(), right.Spelled(), {outers_round_, array, 0}});
      actions_[kAfter].push_back([=] {
        double *total = memory_.expected[array].data(), *a = &At(left, 0), *b = &At(right, 0);
        for (Index k = 0; k < left.width; ++k) {
          for (Index j = 0; j < columns; ++j) *total++ += a[k] * b[j];
        }
      });
    }
  }

  const Timeline& timeline_;
  const Index width_;  // the most that a value has, unless it is uniform
  Memory& memory_;
  Index widths_[kFirstStream] = {}, fixed_array_ = 0, totals_array_ = 0;
  Floats fixed_;
  std::vector<Source> sources_;
  std::vector<Value> values_;
  Value state_{}, right_{};
  const bool outers_round_ = Chance(40);
  List streams_, stage_, stages_[kPhases], outers_;
  int phase_ = 0;
  std::vector<std::function<void()>> actions_[kPhases];
  Doubles scratch_[kFixed];
  Index row_ = 0, position_ = 0;
};

void RequireExpected(const std::vector<Floats>& actual, const Memory& memory) {
  for (size_t array = 0; array < actual.size(); ++array) {
    const Doubles& expected = memory.expected[array];
    double scale = 1;
    for (const double value : expected) scale = std::fmax(scale, std::fabs(value));
    for (size_t n = 0; n < expected.size(); ++n) {
      const float got = actual[array][n];
      if (std::isnan(expected[n]) ? std::isnan(got) : std::fabs(got - expected[n]) < 5e-5 * scale)
        continue;
      Require(false, "a program's array " + std::to_string(array) + " at " + std::to_string(n));
    }
  }
}

bool HaveSameBits(const Floats& a, const Floats& b) {
  return !std::memcmp(a.data(), b.data(), a.size() * sizeof(float));
}

Words Damaged(Words words) {
  // No width that is large but valid, since that would only take long.
  constexpr Index kWild[] = {-1, (Index{1} << 28) + 1, Index{1} << 60, INT64_MAX, INT64_MIN};
  const auto any = [&] { return words.begin() + Between(0, words.size() - 1); };
  for (Index n = Chance(70) ? 1 : 3; n > 0; --n) {
    const Index way = Between(0, 19), other = *any();
    const auto word = any();
    if (way < 10) *word = *word % 9999 + Between(-2, 3) * (way < 2 ? kStrip : 1);
    if (way >= 10 && way < 14) *word = Between(0, kFirstStream + 3);
    if (way == 14 || way == 15) *word = other;
    if (way == 16 || way == 17) *word = kWild[Between(0, std::size(kWild) - 1)];
    if (way == 18) words.insert(word, other);
    if (way == 19 && word > words.begin()) words.erase(word, Chance(50) ? word + 1 : words.end());
  }
  return {words.begin(), words.end()};  // with no spare capacity to hide an overrun
}

void CheckDamaged(const Routines& routines, Plan plan, Interpreted call, const Words& words,
                  const Memory& memory) {
  std::vector<Floats> floats = memory.actual;
  call.arrays = memory.Of(floats);
  call.directions = 1;
  Program program;
  call.programs[0] = &program;
  for (int n = 0; n < 12; ++n) {
    const Words damaged = Damaged(words);
    try {
      program = ReadProgram(damaged.data(), damaged.size(), call);
      call.CheckArrays();
    } catch (const std::invalid_argument&) {
      continue;
    }
    // On one thread: a valid program may still write one place from two rows.
    RunInterpreted(routines, Chance(50) ? plan : PlanInterpreted(routines, call, 3), call, Threads{});
  }
  for (size_t n = 0; n < floats.size(); ++n) {
    Require(memory.writable[n] || HaveSameBits(floats[n], memory.actual[n]), "an operand changed");
  }
}

}  // namespace

void CheckRandomProgram(const Routines& routines) {
  Interpreted call;
  call.steps = Between(1, 7);
  call.rows = Between(1, 5);
  Index width = Between(1, 50);
  const bool large = Chance(12);
  if (large && Chance(50)) {  // several blocks of weights, and rows worth sharing out
    call.steps = Between(2, 3), call.rows = Between(8, 20), width = Between(130, 260);
  } else if (large) {  // several bands, and more slots than one block of a product takes
    call.steps = Between(10, 20), call.rows = Between(17, 24), width = Between(1, 20);
  }
  call.directions = Between(1, 2);
  call.reverse = call.directions == 1 && Chance(40);
  call.unwind = Chance(50);
  std::vector<uint8_t> mask(call.steps * call.rows), resets(mask.size());
  const int real = Chance(5) ? 0 : Between(10, 100);
  for (uint8_t& flag : mask) flag = Chance(real);
  for (uint8_t& flag : resets) flag = Chance(25);
  if (Chance(60)) call.mask = mask.data();
  if (Chance(60)) call.resets = resets.data();

  Memory memory;
  Words words[2];
  for (int d = 0; d < call.directions; ++d) {
    RandomProgram program(call, width, memory);
    program.Evaluate(call.reversed(d), call.unwind);
    words[d] = program.words;
  }
  const int threads = Between(1, 12);
  std::vector<Floats> results[] = {memory.actual, memory.actual};
  Plan plan{};
  for (std::vector<Floats>& floats : results) {
    Program programs[2];
    for (int d = 0; d < call.directions; ++d) {
      call.programs[d] = &(programs[d] = ReadProgram(words[d].data(), words[d].size(), call));
    }
    call.arrays = memory.Of(floats);
    if (!plan.parts) {
      plan = SomePlan(PlanInterpreted(routines, call, threads), call.rows, width + kStrip);
      plan.works_ahead |= plan.parts == 1 && Chance(40);
    }
    for (int n = Between(1, 2); n > 0; --n) {  // The second finds the constants packed.
      RunInterpreted(routines, plan, call, UnreliablePool(threads).threads);
    }
  }
  RequireExpected(results[0], memory);
  Require(std::equal(results[0].begin(), results[0].end(), results[1].begin(), HaveSameBits),
          "a repeated program's results differ");
  if (!large) CheckDamaged(routines, plan, call, words[0], memory);
}

}  // namespace jseq
