// Runs a program's operations on a band of rows. Part of kernel.cc.
//
// An instruction is decoded once for the whole band, whose values stay in the nearest cache.
#pragma once

#include "simd/math.h"
#include "vm/bytecode.h"

namespace jseq::JSEQ_ISA {

// Where a value is in each row of a band.
struct Operand {
  float* const* rows;
  Index offset;
  Index moves;  // a mask for an element's index: all ones, or zero if the value is uniform

  JSEQ_INLINE Operand(const Place& place, Tables tables)
      : rows(tables[place.space]), offset(place.offset), moves(Index{place.uniform} - 1) {}

  struct Row {
    float* first;
    Index moves;

    template <class V>
    JSEQ_INLINE V At(V, Index j) const {
      return Load<V>(first + (j & moves));
    }
  };
  JSEQ_INLINE Row operator[](Index row) const { return {rows[row] + offset, moves}; }
};

// Calls `use` with the instruction's first operands.
template <int kOperands, class F>
JSEQ_INLINE void WithOperands(const RowInstruction& i, Tables tables, F use) {
  const Operand a(i.in[0], tables), b(i.in[1], tables), c(i.in[2], tables);
  if constexpr (kOperands == 1) use(a);
  if constexpr (kOperands == 2) use(a, b);
  if constexpr (kOperands == 3) use(a, b, c);
}

// The elements that fill no whole vector. Each narrower vector has a loop over the rows of its own,
// since one loop for all would run out of registers.
template <int kWidth, class F, class... In>
JSEQ_INLINE void MapRest(F function, Index width, Index rows, Operand out, In... in) {
  if (width & kWidth) {
    const Index j = width & -2 * kWidth;
    for (Index row = 0; row < rows; ++row) {
      Store(out[row].first + j, function(in[row].At(Floats<kWidth>{}, j)...));
    }
  }
  if constexpr (kWidth > 1) {
    if (width % kWidth) MapRest<kWidth / 2>(function, width, rows, out, in...);
  }
}

template <class F, class... Row>
JSEQ_INLINE void MapVectors(F function, Index end, float* out, Row... in) {
  Index j = 0;
  do Store(out + j, function(in.At(Floats<kLanes>{}, j)...));
  while ((j += kLanes) < end);
}

template <class F, class... In>
JSEQ_INLINE void MapRows(F function, Index width, Index rows, Operand out, In... in) {
  if (const Index end = width & -kLanes) {
    Index row = 0;
    do MapVectors(function, end, out[row].first, in[row]...);
    while (++row < rows);
  }
  if (width & (kLanes - 1)) MapRest<kLanes / 2>(function, width, rows, out, in...);
}

template <int kOperands, class F>
__attribute__((noinline)) void Map(const RowInstruction& i, Tables tables, Index rows, F function) {
  WithOperands<kOperands>(i, tables, [&](auto... in) JSEQ_LAMBDA {
    MapRows(function, i.width, rows, Operand(i.out, tables), in...);
  });
}

// Adds the product of the operands, in every row, to the one row of totals.
template <int kOperands>
__attribute__((noinline)) void Total(const RowInstruction& i, Tables tables, Index rows) {
  float* const out = Operand(i.out, tables)[0].first;
  const Index width = i.width;
  WithOperands<kOperands>(i, tables, [&](auto... in) JSEQ_LAMBDA {
    ForVectors(0, width, [&](auto v, Index j) JSEQ_LAMBDA {
      for (Index row = 0; row < rows; ++row) v += (in[row].At(v, j) * ...);
      Store(out + j, Load<decltype(v)>(out + j) + v);
    });
  });
}

template <class V, class F>
JSEQ_INLINE float AcrossLanes(V x, F join) {
  if constexpr (kWidthOf<V> == 1) {
    return x;
  } else {
    struct Halves {
      Floats<kWidthOf<V> / 2> low, high;
    };
    const auto [low, high] = BitCast<Halves>(x);
    return AcrossLanes(join(low, high), join);
  }
}

template <class F, class... Row>
JSEQ_INLINE float ReduceRow(F join, float identity, Index width, Row... in) {
  using V = Floats<kLanes>;
  const auto term = [&](auto v, Index j) JSEQ_LAMBDA { return (in.At(v, j) * ...); };
  float result = identity;
  Index j = 0;
  if (width >= kLanes) {
    V a = Splat<V>(identity), b = a, c = a, d = a;  // Independent chains hide the latency.
    for (; j + 4 * kLanes <= width; j += 4 * kLanes) {
      a = join(a, term(a, j));
      b = join(b, term(a, j + kLanes));
      c = join(c, term(a, j + 2 * kLanes));
      d = join(d, term(a, j + 3 * kLanes));
    }
    for (; j + kLanes <= width; j += kLanes) d = join(d, term(a, j));
    result = AcrossLanes(join(join(a, b), join(c, d)), join);
  }
  ForVectors<kLanes / 2>(j, width, [&](auto v, Index j) JSEQ_LAMBDA {
    result = join(result, AcrossLanes(term(v, j), join));
  });
  return result;
}

// Joins the products of the operands along each row.
template <int kOperands, class F>
__attribute__((noinline)) void Reduce(const RowInstruction& i, Tables tables, Index rows,
                                      float identity, F join) {
  const Operand out(i.out, tables);
  const Index width = i.width;
  WithOperands<kOperands>(i, tables, [&](auto... in) JSEQ_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      const auto result = Splat<Floats<kLanes>>(ReduceRow(join, identity, width, in[row]...));
      for (Index j = 0; j < kStrip; j += kLanes) Store(out[row].first + j, result);
    }
  });
}

inline void Gather(const RowInstruction& i, Tables tables, Index rows) {
  const Operand out(i.out, tables), in(i.in[0], tables);
  for (Index row = 0; row < rows; ++row) {
    float *const to = out[row].first, *const from = in[row].first;
    for (Index j = 0; j < i.width; ++j) to[j] = from[i.indices[j]];
  }
}

JSEQ_INLINE void RunInstruction(const RowInstruction& i, Tables tables, Index rows) {
#define JSEQ_MAP(name, operands, parameters, result)                  \
  case Operation::k_##name:                                           \
    return Map<operands>(i, tables, rows, [] parameters JSEQ_LAMBDA { \
      using V = decltype(a);                                          \
      return V(result);                                               \
    })
#define JSEQ_OF_1(name, result) JSEQ_MAP(name, 1, (auto a), result)
#define JSEQ_OF_2(name, result) JSEQ_MAP(name, 2, (auto a, auto b), result)
#define JSEQ_OF_3(name, result) JSEQ_MAP(name, 3, (auto a, auto b, auto c), result)
#define JSEQ_THEN(name, first)         \
  JSEQ_OF_3(name##_add, (first) + c);  \
  JSEQ_OF_3(name##_sub, (first) - c);  \
  JSEQ_OF_3(name##_from, c - (first)); \
  JSEQ_OF_3(name##_mul, (first) * c)
  const auto add = [](auto a, auto b) JSEQ_LAMBDA { return a + b; };
  switch (i.operation) {
    JSEQ_OF_1(copy, a);
    JSEQ_OF_1(abs, Abs(a));
    JSEQ_OF_1(round, Round(a));
    JSEQ_OF_1(sqrt, Sqrt(a));
    JSEQ_OF_1(exp, Exp(a));
    JSEQ_OF_1(expm1, Expm1(a));
    JSEQ_OF_1(log, Log(a));
    JSEQ_OF_1(log1p, Log1p(a));
    JSEQ_OF_1(tanh, Tanh(a));
    JSEQ_OF_1(logistic, Sigmoid(a));
    JSEQ_OF_1(erf, Erf(a));
    JSEQ_OF_1(erfc, Erfc(a));
    JSEQ_OF_1(sin, LaneByLane(a, a, [](float x, float) { return __builtin_sinf(x); }));
    JSEQ_OF_1(cos, LaneByLane(a, a, [](float x, float) { return __builtin_cosf(x); }));
    JSEQ_OF_1(bfloat16, RoundToBfloat16(a));
    JSEQ_OF_1(float16, RoundToFloat16(a));
    JSEQ_OF_2(add, a + b);
    JSEQ_OF_2(sub, a - b);
    JSEQ_OF_2(mul, a * b);
    JSEQ_OF_2(div, a / b);
    JSEQ_OF_2(pow, LaneByLane(a, b, [](float x, float y) { return __builtin_powf(x, y); }));
    JSEQ_OF_2(max, Greater(a, b));
    JSEQ_OF_2(min, Lesser(a, b));
    JSEQ_OF_2(lt, a < b ? Splat<V>(1) : V{});
    JSEQ_OF_2(le, a <= b ? Splat<V>(1) : V{});
    JSEQ_OF_2(eq, a == b ? Splat<V>(1) : V{});
    JSEQ_OF_2(ne, a != b ? Splat<V>(1) : V{});
    JSEQ_OF_3(select, a != 0.f ? c : b);
    JSEQ_THEN(add, a + b);
    JSEQ_THEN(sub, a - b);
    JSEQ_THEN(mul, a * b);
    JSEQ_OF_2(add_tanh, Tanh(a + b));
    JSEQ_OF_2(add_logistic, Sigmoid(a + b));
    JSEQ_OF_2(tanh_mul, Tanh(a) * b);
    JSEQ_OF_3(mul_add_tanh, Tanh(a * b + c));
    JSEQ_OF_3(mul_add_logistic, Sigmoid(a * b + c));
    JSEQ_OF_3(tanh_slope, a * b * ((1.f - c) * (1.f + c)));
    JSEQ_OF_3(logistic_slope, a * b * (c * (1.f - c)));
    case Operation::k_total:
      return Total<1>(i, tables, rows);
    case Operation::k_mul_total:
      return Total<2>(i, tables, rows);
    case Operation::k_sum:
      return Reduce<1>(i, tables, rows, -0.f, add);
    case Operation::k_mul_sum:
      return Reduce<2>(i, tables, rows, -0.f, add);
    case Operation::k_greatest:
      return Reduce<1>(i, tables, rows, -kInfinity,
                       [](auto a, auto b) JSEQ_LAMBDA { return Greater(a, b); });
    case Operation::k_least:
      return Reduce<1>(i, tables, rows, kInfinity,
                       [](auto a, auto b) JSEQ_LAMBDA { return Lesser(a, b); });
    case Operation::k_gather:
      return Gather(i, tables, rows);
  }
}

inline void RunRows(const RowBand& band) {
  const Upcoming* upcoming = band.upcoming;
  Index fetched = 0;
  for (const RowInstruction* i = band.first; i < band.end; ++i) {
    // A little before each instruction, so that the wait for memory overlaps the arithmetic.
    for (Index quota = band.lines_at_once; quota > 0 && upcoming < band.upcoming_end;) {
      for (; quota > 0 && fetched < upcoming->floats; --quota, fetched += kStrip) {
        Prefetch(upcoming->first + fetched);
      }
      if (fetched >= upcoming->floats) ++upcoming, fetched = 0;
    }
    RunInstruction(*i, band.tables, band.rows);
  }
}

}  // namespace jseq::JSEQ_ISA
