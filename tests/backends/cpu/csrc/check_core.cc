// Tests the core against reference.h on every instruction set that this CPU has.
//
//   check_core RANDOM_CASES GRID_STRIDE [ISA]
//
// With ISA, only the instruction sets whose names start with that run.
//
// A random case has random sizes, flags, plans and threads: for a standard cell, forward and
// backward, and then for a product and for a program. The grids are MegEngine's, of LSTM cells and
// stacks: every GRID_STRIDE-th case of them runs, or none for 0.
//
// Every array has exactly its size and starts as NaN, so the sanitizers see any overrun and the
// comparisons see anything left unwritten.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <list>
#include <thread>

#include "check.h"
#include "dispatch.h"
#include "int8_matrix.h"
#include "reference.h"
#include "runtime/plan.h"
#include "runtime/team.h"
#include "stored.h"

namespace jseq::widest {
extern const Routines kRoutines, kWithInt8Dots, kWithDots;
}

namespace {

using namespace jseq;
using Arrays = std::map<std::string, Floats>;

float* Find(Arrays& arrays, const std::string& name) {
  return arrays.count(name) ? arrays[name].data() : nullptr;
}

reference::Arrays Widen(const Arrays& arrays) {
  reference::Arrays wide;
  for (const auto& [name, values] : arrays) {
    for (float value : values) wide[name].push_back({value});
  }
  return wide;
}

// A layer with random weights. It owns what `layer` points to.
struct Problem {
  Layer layer;
  Arrays inputs;
  std::vector<uint8_t> mask, resets;
  std::map<std::string, Stored> stored;
  std::list<Int8Matrix> int8_matrices;

  Problem(const Layer& sizes, Floats x, bool bias, bool state, Dtype dtype) : layer(sizes) {
    const Index H = layer.hidden, columns = layer.kind().gates * H;
    inputs["x"] = std::move(x);
    StoreX(Dtype::kFloat32);
    if (state) layer.h = (inputs["h"] = Random(StateSize())).data();
    if (state && IsLstm()) layer.c = (inputs["c"] = Random(StateSize())).data();
    for (int d = 0; d < layer.directions; ++d) {
      const auto weight = [&](const char* leaf, Index depth, Index width) -> Weight {
        const std::string name = leaf + std::to_string(d);
        inputs[name] = Random(depth * width, 0.7 / std::sqrt(depth));
        return (stored[name] = {inputs[name], dtype}).weight();
      };
      layer.weights[d].kernel = weight("kernel", layer.inputs, columns);
      layer.weights[d].recurrent = weight("recurrent", H, columns);
      if (bias) layer.weights[d].bias = weight("bias", 1, columns);
      if (bias && !IsLstm()) layer.weights[d].candidate_bias = weight("candidate_bias", 1, H);
    }
  }

  void StoreX(Dtype dtype) {
    layer.x = (stored["x"] = {inputs["x"], dtype}).data();
    layer.dtype = dtype;
  }

  bool IsLstm() const { return layer.cell == Cell::kLstm; }
  Index StateSize() const { return layer.directions * layer.rows * layer.hidden; }

  float* Tape(Arrays& outputs, int direction, const char* name = "tape") const {
    float* both = Find(outputs, name);
    if (!both || direction >= layer.directions) return nullptr;
    return both + outputs[name].size() / layer.directions * direction;
  }

  void AddRandomFlags() {
    const Index positions = layer.steps * layer.rows;
    const auto draw = [&](std::vector<uint8_t>& flags, Index percent) {
      flags.resize(positions);
      for (uint8_t& flag : flags) flag = Chance(percent);
      return flags.data();
    };
    if (Chance(50)) layer.resets = draw(resets, Between(0, 60));
    const Index reset_size = layer.directions * layer.hidden;
    if (Chance(50)) layer.reset_h = (inputs["reset_h"] = Random(reset_size)).data();
    if (IsLstm() && Chance(50)) layer.reset_c = (inputs["reset_c"] = Random(reset_size)).data();
    if (Chance(40)) return;
    layer.mask = draw(mask, Chance(5) ? 0 : Between(10, 100));
    for (Index at = 0; at < positions; ++at) {
      if (!mask[at]) std::fill_n(&inputs["x"][at * layer.inputs], layer.inputs, NAN);
    }
  }

  // From here on, `Forward` gets the matrices in strips that are filled up with NaN.
  void Pack() {
    const Index H = layer.hidden, padded = RoundUp(H, kStrip), gates = layer.kind().gates;
    const auto pack = [&](Weight& matrix, const std::string& name, Index depth) {
      Floats strips(gates * padded * depth, NAN);
      for (Index at = 0; at < depth * gates * H; ++at) {
        const Index k = at / (gates * H), column = at / H % gates * padded + at % H;
        strips[(column / kStrip * depth + k) * kStrip + column % kStrip] = inputs[name][at];
      }
      matrix = (stored[name] = {strips, matrix.dtype}).weight();
    };
    for (int d = 0; d < layer.directions; ++d) {
      pack(layer.weights[d].kernel, "kernel" + std::to_string(d), layer.inputs);
      pack(layer.weights[d].recurrent, "recurrent" + std::to_string(d), H);
    }
    layer.packed = true;
  }

  // From here on, the matrices are new ones in int8.
  void Quantize() {
    const auto replace = [&](Weight& matrix, Scales& scales, const std::string& name, Index depth) {
      const Int8Matrix& made = int8_matrices.emplace_back(depth, layer.kind().gates, layer.hidden);
      matrix = made.weight(), scales = made.scales(), inputs[name] = made.values;
      scales.refines = name[0] == 'k';
    };
    for (int d = 0; d < layer.directions; ++d) {
      const std::string n = std::to_string(d);
      replace(layer.weights[d].kernel, layer.scales[d].kernel, "kernel" + n, layer.inputs);
      replace(layer.weights[d].recurrent, layer.scales[d].recurrent, "recurrent" + n, layer.hidden);
    }
    layer.packed = true;
  }

  Arrays Forward(const Routines& routines, const Plan& plan, int threads, bool record,
                 bool want_y = true) const {
    const Index size = layer.steps * StateSize();
    Arrays out = {{"h", Floats(StateSize(), NAN)}};
    Stored y(Floats(size, NAN), layer.dtype);
    if (IsLstm()) out["c"] = out["h"];
    if (record) out["tape"] = Floats(size * kGatePlanes, NAN);
    RunForward(
        routines, plan, layer,
        {want_y ? y.data() : nullptr, Find(out, "h"), Find(out, "c"), {Tape(out, 0), Tape(out, 1)}},
        UnreliablePool(threads).threads);
    if (want_y) out["y"] = y.Values();
    return out;
  }

  // How many times float32's error a result may have. Dot products round their operands.
  double Slack(const Routines& routines) const {
    const bool dots = routines.has_dots && layer.dtype == Dtype::kBfloat16 && layer.hidden % 2 == 0;
    return dots && layer.weights[0].recurrent.dtype == layer.dtype ? 1000 : 1;
  }
};

void RequireClose(const Arrays& actual, const reference::Arrays& expected, double slack = 1,
                  Dtype of_y = Dtype::kFloat32) {
  for (const auto& [name, values] : expected) {
    const Floats& got = actual.at(name);
    const Dtype dtype = name == "y" ? of_y : Dtype::kFloat32;
    for (size_t n = 0; n < values.size(); ++n) {
      const double exact = values[n].value, margin = slack * 1e-5;
      const bool is_close =
          Rounded(exact - margin, dtype) <= got[n] && got[n] <= Rounded(exact + margin, dtype);
      if (!is_close) Require(false, "output " + name);
    }
  }
}

// The states that `Replay` adds to a tape are those that the reference's steps start from.
void CheckReplay(const Routines& routines, const Problem& problem, Arrays outputs, int threads,
                 const reference::Vector& expected) {
  const Layer& layer = problem.layer;
  Floats& states = outputs["states"] = Floats(expected.size(), 0);
  const float* const gates[] = {problem.Tape(outputs, 0), problem.Tape(outputs, 1)};
  float* const to[] = {problem.Tape(outputs, 0, "states"), problem.Tape(outputs, 1, "states")};
  const Plan plan = SomePlan(PlanBackward(layer, threads), layer.rows, layer.hidden);
  RunReplay(routines, plan, layer, gates, to, UnreliablePool(threads).threads);
  RequireClose({{"states", states}}, {{"states", expected}}, problem.Slack(routines));
}

// Checks each wanted gradient along a random direction, against the reference's slope.
void CheckBackward(const Routines& routines, const Problem& problem, Arrays outputs, int threads) {
  const Layer& layer = problem.layer;
  Arrays given, grads;
  for (const auto& [name, values] : outputs) {
    if (name != "tape" && Chance(80)) given[name] = Random(values.size());
  }
  for (const auto& [name, values] : problem.inputs) {
    const Index copies = name == "x" ? layer.directions : 1;
    if (Chance(75)) grads[name] = Floats(copies * values.size(), NAN);
  }
  const Plan plan = SomePlan(PlanBackward(layer, threads), layer.rows, layer.hidden);
  const auto run = [&](Arrays grads) {
    Gradients wanted{Find(grads, "x"), Find(grads, "h"), Find(grads, "c"), {}};
    wanted.reset_h = Find(grads, "reset_h");
    wanted.reset_c = Find(grads, "reset_c");
    for (int d = 0; d < layer.directions; ++d) {
      const auto leaf = [&](const char* name) { return Find(grads, name + std::to_string(d)); };
      wanted.weights[d] = {leaf("kernel"), leaf("recurrent"), leaf("bias"), leaf("candidate_bias")};
    }
    Stored dy(given.count("y") ? given["y"] : Floats(), layer.dtype);
    const Cotangents cotangents{given.count("y") ? dy.data() : nullptr,
                                Find(given, "h"),
                                Find(given, "c"),
                                {problem.Tape(outputs, 0), problem.Tape(outputs, 1)}};
    RunBackward(routines, plan, layer, cotangents, wanted, UnreliablePool(threads).threads);
    return grads;
  };
  const Arrays results = run(grads);
  Require(results == run(grads), "repeated gradients differ, or hold NaN");

  for (const auto& [name, gradient] : results) {
    reference::Arrays inputs = Widen(problem.inputs);
    const Floats direction = Random(inputs[name].size());
    for (size_t n = 0; n < direction.size(); ++n) inputs[name][n].slope = direction[n];
    reference::Arrays pushed = reference::Run(layer, inputs);
    double difference = 0, squares = 0;
    for (const auto& [output, cotangent] : given) {
      for (size_t n = 0; n < cotangent.size(); ++n) {
        difference += cotangent[n] * pushed[output][n].slope;
      }
    }
    for (size_t n = 0; n < gradient.size(); ++n) {
      difference -= double{gradient[n]} * direction[n % direction.size()];
      squares += double{gradient[n]} * gradient[n];
    }
    Require(std::fabs(difference) < 2e-5 * problem.Slack(routines) * (1 + std::sqrt(squares)),
            "gradient of " + name);
  }
}

// One flipped rounding would change a result by far more than float32's error, so the plan must not
// change a bit.
void CheckInt8Layer(const Routines& routines, Problem& problem, const Plan& plan, int threads) {
  const Layer& layer = problem.layer;
  problem.Quantize();
  for (Index at = 0; at < layer.steps * layer.rows; ++at) {  // Such rows take a second term.
    for (Index k = 1; at % 3 == 0 && k < layer.inputs; ++k)
      problem.inputs["x"][at * layer.inputs + k] /= 64;
  }
  problem.StoreX(Dtype::kFloat32);
  const Arrays outputs = problem.Forward(routines, plan, threads, false);
  RequireClose(outputs, reference::Run(layer, Widen(problem.inputs)), 2000);
  const Plan other = SomePlan(PlanForward(routines, layer, 1), layer.rows, layer.hidden);
  Require(outputs == problem.Forward(routines, other, threads, false), "int8 under another plan");
}

void CheckRandomCase(const Routines& routines) {
  Layer sizes;
  sizes.cell = Chance(50) ? Cell::kLstm : Cell::kGru;
  sizes.steps = Between(1, 9);
  sizes.rows = Between(1, 7);
  sizes.inputs = Between(1, 20);
  sizes.hidden = Between(1, 40);
  Index* const large[] = {&sizes.steps, &sizes.rows, &sizes.inputs, &sizes.hidden};
  *large[Between(0, 3)] *= Between(1, 4);
  if (Chance(4)) {  // more than one block of weights each way
    sizes.steps = Between(1, 2), sizes.rows = Between(1, 8);
    sizes.inputs = Between(65, 200), sizes.hidden = Between(129, 175);
  } else if (Chance(4)) {  // more slots than one block of a product takes, as rows or as depth
    sizes.steps = Between(30, 40), sizes.rows = Between(9, 12);
    sizes.inputs = Between(1, 8), sizes.hidden = Between(1, 18);
  }
  sizes.directions = Between(1, 2);
  sizes.reverse = sizes.directions == 1 && Chance(40);
  const Dtype dtype = routines.has_dots ? Dtype::kBfloat16 : SomeDtype();
  const bool bias = Chance(75), state = Chance(70);
  Problem problem(sizes, Random(sizes.steps * sizes.rows * sizes.inputs), bias, state, dtype);
  problem.AddRandomFlags();
  problem.StoreX(Chance(75) ? dtype : SomeDtype());

  const int threads = Between(1, 12);
  Plan plan = SomePlan(PlanForward(routines, problem.layer, threads), sizes.rows, sizes.hidden);
  plan.works_ahead |= plan.parts == 1 && Chance(30);
  Arrays inference = problem.Forward(routines, plan, threads, false);
  reference::Vector states;
  const reference::Arrays expected = reference::Run(problem.layer, Widen(problem.inputs), &states);
  RequireClose(inference, expected, problem.Slack(routines), problem.layer.dtype);
  Arrays training = problem.Forward(routines, plan, threads, true, Chance(70));
  for (const auto& [name, values] : training) {
    Require(name == "tape" || values == inference[name], "repeated " + name);
  }
  CheckBackward(routines, problem, training, threads);
  CheckReplay(routines, problem, training, threads, states);
  problem.Pack();
  RequireClose(problem.Forward(routines, plan, threads, false), expected, problem.Slack(routines),
               problem.layer.dtype);
  CheckInt8Layer(routines, problem, plan, threads);
}

// Kernel and reference each feed their own output to the next layer.
void CheckStack(const Routines& routines, Layer sizes, int layers, bool bias) {
  Floats x = Random(sizes.steps * sizes.rows * sizes.inputs);
  reference::Vector exact_x = Widen({{"x", x}})["x"];
  for (int n = 0; n < layers; ++n) {
    const Problem problem(sizes, x, bias, true, Dtype::kFloat32);
    reference::Arrays inputs = Widen(problem.inputs);
    inputs["x"] = exact_x;
    reference::Arrays expected = reference::Run(problem.layer, inputs);
    Arrays outputs = problem.Forward(routines, PlanForward(routines, problem.layer, 2), 2, false);
    RequireClose(outputs, expected);
    x = outputs["y"];
    exact_x = expected["y"];
    sizes.inputs = sizes.directions * sizes.hidden;
  }
}

int CheckGrids(const Routines& routines, int stride) {
  int index = 0, cases = 0;
  Layer sizes;
  const auto check = [&](Index steps, Index inputs, Index hidden, int layers, int directions,
                         bool bias) {
    for (Index rows : {1, 2, 4}) {
      if (index++ % stride) continue;
      current_case = std::string(routines.isa) + ", grid case " + std::to_string(index);
      ++cases;
      sizes.steps = steps, sizes.rows = rows, sizes.inputs = inputs, sizes.hidden = hidden;
      sizes.directions = directions;
      CheckStack(routines, sizes, layers, bias);
    }
  };
  for (Index inputs : {3, 4, 5, 10, 23, 100})
    for (Index hidden : {3, 6, 10, 25, 100}) check(1, inputs, hidden, 1, 1, true);
  for (Index inputs : {2, 8, 13})
    for (Index hidden : {1, 4, 17})
      for (Index steps : {1, 3, 5})
        for (int layers : {1, 2, 4, 5, 8})
          for (int directions : {1, 2})
            for (bool bias : {false, true}) check(steps, inputs, hidden, layers, directions, bias);
  return cases;
}

std::atomic<int> yields{0};

// As on a shared core, one worker cannot go on until the other, which waits for it, gives way.
void CheckWaitingYields() {
  current_case = "waiting for a worker";
  std::atomic<bool> claimed{false};
  std::thread worker;
  const auto spawn = [&](std::function<void()> task) {
    worker = std::thread(task);
    while (!claimed) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  const int before = yields;
  RunLanes({2, spawn}, 2, 1, [&](int lane, Team&) {
    claimed = true;
    for (int naps = 0; lane == 0 && yields == before; ++naps) {
      Require(naps < 10000, "giving up the core");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  worker.join();
}

}  // namespace

// Takes the place of the C library's.
extern "C" int sched_yield() noexcept { return ++yields, syscall(SYS_sched_yield); }

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    std::fprintf(stderr, "usage: check_core RANDOM_CASES GRID_STRIDE [ISA]\n");
    return 2;
  }
  const int random_cases = std::atoi(argv[1]), grid_stride = std::atoi(argv[2]);
  std::vector<const Routines*> sets = SupportedRoutines();
#ifdef JSEQ_TEST_WIDEST
  sets.insert(sets.end(), {&widest::kRoutines, &widest::kWithInt8Dots, &widest::kWithDots});
#endif
  CheckWaitingYields();
  CheckQuota();
  unsigned seed = 0;
  bool ran = false;
  for (const Routines* routines : sets) {
    if (argc == 4 && std::string(routines->isa).find(argv[3]) != 0) continue;
    // An extension changes only some products.
    const bool is_plain = !routines->has_dots && !routines->has_int8_dots;
    for (int n = 0; n < random_cases; ++n) {
      current_case = std::string(routines->isa) + ", seed " + std::to_string(seed);
      generator.seed(seed++);
      CheckRandomCase(*routines);
      CheckRandomProduct(*routines);
      CheckRandomInt8(*routines);
      if (is_plain) CheckRandomProgram(*routines);
    }
    CheckNarrowing(*routines);
    const int grid_cases = grid_stride && is_plain ? CheckGrids(*routines, grid_stride) : 0;
    std::printf("%s: %d random and %d grid cases passed\n", routines->isa, random_cases,
                grid_cases);
    ran = true;
  }
  current_case = "this CPU";
  Require(ran, "no such instruction set");
}
