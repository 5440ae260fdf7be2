// Runs a program's operations on a band of rows. Part of kernel.cc.
//
// An instruction is decoded once for the whole band, whose values stay in the nearest cache.
#pragma once

#include "vm/strided.h"

namespace jseq::JSEQ_ISA {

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

__attribute__((noinline)) inline void MapScalars(const RowInstruction& i, Tables tables, Index rows,
                                                 float (*function)(float, float)) {
  const Operand out(i.out, tables), a(i.in[0], tables), b(i.in[1], tables);
  // A uniform result is many copies of one number.
  const Index distinct = i.in[0].uniform && i.in[1].uniform ? 1 : i.width;
  for (Index row = 0; row < rows; ++row) {
    float* const to = out[row].first;
    for (Index j = 0; j < distinct; ++j) to[j] = function(a[row].At(0.f, j), b[row].At(0.f, j));
    for (Index j = distinct; j < i.width; ++j) to[j] = to[0];
  }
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

template <int kOperands>
void Sum(const RowInstruction& i, Tables tables, Index rows) {
  Reduce<kOperands>(i, tables, rows, 0.f, [](auto a, auto b) JSEQ_LAMBDA { return a + b; });
}

template <bool kGreatest>
void Extreme(const RowInstruction& i, Tables tables, Index rows) {
  Reduce<1>(i, tables, rows, kGreatest ? -kInfinity : kInfinity,
            [](auto a, auto b) JSEQ_LAMBDA { return kGreatest ? Greater(a, b) : Lesser(a, b); });
}

inline void SplatFirst(const RowInstruction& i, Tables tables, Index rows) {
  const Operand out(i.out, tables), in(i.in[0], tables);
  for (Index row = 0; row < rows; ++row) {
    const auto copies = SplatBits<Floats<kLanes>>(*in[row].first);
    for (Index j = 0; j < kStrip; j += kLanes) Store(out[row].first + j, copies);
  }
}

// A position that is out of range reads the last element.
__attribute__((noinline)) inline void Take(const RowInstruction& i, Tables tables, Index rows) {
  const Operand out(i.out, tables), in(i.in[0], tables), positions(i.in[1], tables);
  const Index width = i.width, last = i.first_width - 1;
  for (Index row = 0; row < rows; ++row) {
    float *const to = out[row].first, *const from = in[row].first, *const at = positions[row].first;
    for (Index j = 0; j < width; ++j) to[j] = from[Least(Bits(at[j]), last)];
  }
}

// A position that is out of range is dropped. `put_total` adds to what its result holds already.
__attribute__((noinline)) inline void Put(const RowInstruction& i, Tables tables, Index rows) {
  const bool is_total = i.operation == Operation::k_put_total;
  const bool adds = i.operation != Operation::k_put;
  const Operand out(i.out, tables), base(i.in[0], tables), positions(i.in[1], tables);
  const Operand updates(i.in[is_total ? 0 : 2], tables);
  for (Index row = 0; row < rows; ++row) {
    float *const to = out[row].first, *const from = updates[row].first;
    if (!is_total) __builtin_memmove(to, base[row].first, i.width * sizeof(float));
    for (Index j = 0; j < i.positions; ++j) {
      const Index at = Bits(positions[row].first[j]);
      if (at < i.width) to[at] = adds ? to[at] + from[j] : from[j];
    }
  }
}

JSEQ_INLINE void RunInstruction(const RowInstruction& i, Tables tables, Index rows) {
#define JSEQ_PARAMETERS_1 (auto a)
#define JSEQ_PARAMETERS_2 (auto a, auto b)
#define JSEQ_PARAMETERS_3 (auto a, auto b, auto c)
#define JSEQ_ELEMENTWISE(name, operands, result)                                      \
  case Operation::k_##name:                                                           \
    return Map<operands>(i, tables, rows, [] JSEQ_PARAMETERS_##operands JSEQ_LAMBDA { \
      using V = decltype(a);                                                          \
      return BitCast<V>(result);                                                      \
    });
#define JSEQ_SCALAR(name, operands, result) \
  case Operation::k_##name:                 \
    return MapScalars(i, tables, rows,      \
                      [](float a, [[maybe_unused]] float b) { return BitCast<float>(result); });
#define JSEQ_OTHER(name, operands, form, function) \
  case Operation::k_##name:                        \
    return function(i, tables, rows);
  switch (i.operation) {
    JSEQ_ELEMENTWISE_OPERATIONS(JSEQ_ELEMENTWISE)
    JSEQ_SCALAR_OPERATIONS(JSEQ_SCALAR)
    JSEQ_OTHER_OPERATIONS(JSEQ_OTHER)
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
