// The pointwise part of each cell, forward and backward. Part of kernel.cc.
#pragma once

#include "simd/vector.h"

namespace jseq::JSEQ_ISA {

// exp(kScale * x) = power * (even + odd) / (even - odd), with a power of two and the two halves
// of a [3/3] Pade approximant, good to 6e-9. An activation then takes a single division.
template <int kScale, class V>
struct Exponential {
  V power, even, odd;

  JSEQ_INLINE explicit Exponential(V x) {
    constexpr float kLn2 = 0.69314718056f / kScale;
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    const V shifted = x * (1 / kLn2) + kRounder;
    power = BitCast<V>(BitCast<Words<kWidthOf<V>>>(shifted) << 23);
    const V r = x - (shifted - kRounder) * kLn2, r2 = r * r;
    // Only their ratio counts. The sigmoid's are near 1, so that its divisor overflows no sooner
    // than the exponential does.
    constexpr float kShare = kScale < 0 ? 1 / 8.f : 1;
    even = r2 * kShare + kShare * 10 / (kScale * kScale);
    odd = r * (r2 * (kShare * kScale / 12) + kShare * 5 / kScale);
  }
};

template <class V>
JSEQ_INLINE V Sigmoid(V x) {
  // At -88.5 the divisor overflows, so a shut gate is exactly 0.
  const Exponential<-1, V> e(Clamp(x, -88.5f, 20.f));
  const V less = e.even - e.odd;
  return less / (e.power * (e.even + e.odd) + less);
}

template <class V>
JSEQ_INLINE V Tanh(V x) {
  // Near 0 the power is 1 and this is odd / even, in which nothing cancels.
  const Exponential<2, V> e(Clamp(x, -10.f, 10.f));
  const V less = 1.f - e.power, more = 1.f + e.power;  // Subtracted, +0 keeps the sign of a zero.
  return (more * e.odd - less * e.even) / (more * e.even - less * e.odd);
}

// Vectors `stride` floats apart.
template <class V, class T>
struct Planes {
  T* first;
  Index stride;

  JSEQ_INLINE V operator[](int plane) const { return Load<V>(first + plane * stride); }
  template <class... Values>
  JSEQ_INLINE void Set(Values... values) const {
    int plane = 0;
    (Store(first + plane++ * stride, values), ...);
  }
};

template <class V, class T>
JSEQ_INLINE Planes<V, T> PlanesAt(V, T* first, Index stride) {
  return {first, stride};
}

JSEQ_INLINE void PrefetchGates(const float* first, Index stride, int planes = kGatePlanes) {
  JSEQ_UNROLL
  for (int plane = 0; plane < planes; ++plane) Prefetch(first + plane * stride);
}

template <class V>
JSEQ_INLINE void Record(const ForwardStep& step, Index unit, V a, V b, V c, V d) {
  if (!step.tape) return;
  PrefetchGates(step.next_tape + unit, step.hidden);
  PlanesAt(a, step.tape + unit, step.hidden).Set(a, b, c, d);
}

template <class V>
JSEQ_INLINE auto Recorded(V v, const BackwardStep& step, Index unit) {
  PrefetchGates(step.next_tape + unit, step.hidden);
  Prefetch(step.next_dy, unit * sizeof(float));
  return PlanesAt(v, step.tape + unit, step.hidden);
}

// Each routine copies its argument: otherwise every store might change it, and force a reload.

inline void LstmForward(const ForwardStep& step) {
  const ForwardStep s = step;
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    const auto sums = PlanesAt(v, s.sums + u, s.plane);
    const V i = Sigmoid(sums[0]), f = Sigmoid(sums[1]), g = Tanh(sums[2]), o = Sigmoid(sums[3]);
    const V c = Load<V>(s.c_before + u);
    Record(s, u, i, f, g, o);
    Store(s.c + u, f * c + i * g);
    Store(s.sums + u, o);
  });
  // A loop of its own halves the chain of dependent operations, so that more units overlap.
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    Store(s.h + u, Load<V>(s.sums + u) * Tanh(Load<V>(s.c + u)));
  });
}

inline void LstmReplay(const ReplayedStep& step) {
  const ReplayedStep s = step;
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    const auto tape = PlanesAt(v, s.tape + u, s.hidden);
    const V c =
        s.before ? tape[1] * Load<V>(s.before + u) + tape[0] * tape[2] : Load<V>(s.after + u);
    PrefetchGates(s.next_tape + u, s.hidden, 3);
    if (!s.in_full) return Store(s.after + u, c);
    Prefetch(s.next_tape + 3 * s.hidden + u);
    const V squashed = Tanh(c);
    PlanesAt(v, s.after + u, s.hidden).Set(c, squashed, tape[3] * squashed);
  });
}

inline void LstmBackward(const BackwardStep& step) {
  const BackwardStep s = step;
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    const auto tape = Recorded(v, s, u);
    const V i = tape[0], f = tape[1], g = tape[2], o = tape[3];
    const V c_before = Load<V>(s.before + u), squashed = Load<V>(s.after + s.hidden + u);
    const V dh = Load<V>(s.dh + u) + Load<V>(s.dy + u);
    const V dc = Load<V>(s.dc + u) + dh * o * (1.f - squashed * squashed);
    PlanesAt(v, s.d_sums + u, s.hidden)
        .Set(dc * g * (i * (1.f - i)), dc * c_before * (f * (1.f - f)), dc * i * (1.f - g * g),
             dh * squashed * (o * (1.f - o)));
    Store(s.dc + u, dc * f);
    Store(s.dh + u, V{});
  });
}

inline void GruForward(const ForwardStep& step) {
  const ForwardStep s = step;
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    const auto gates = PlanesAt(v, s.sums + s.plane + u, s.plane);
    gates.Set(Sigmoid(gates[0]), Sigmoid(gates[1]));
  });
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    const auto sums = PlanesAt(v, s.sums + u, s.plane);
    const V r = sums[1], z = sums[2], n = Tanh(sums[0] + r * sums[3]), h = Load<V>(s.h_before + u);
    Record(s, u, n, r, z, sums[3]);
    Store(s.h + u, (1.f - z) * n + z * h);
  });
}

inline void GruReplay(const ReplayedStep& step) {
  const ReplayedStep s = step;
  ForVectors(0, s.before ? s.units : 0, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    PrefetchGates(s.next_tape + u, 2 * s.hidden, 2);
    const V n = Load<V>(s.tape + u), z = Load<V>(s.tape + 2 * s.hidden + u);
    Store(s.after + u, (1.f - z) * n + z * Load<V>(s.before + u));
  });
}

inline void GruBackward(const BackwardStep& step) {
  const BackwardStep s = step;
  ForVectors(0, s.units, [&](auto v, Index u) JSEQ_LAMBDA {
    using V = decltype(v);
    const auto tape = Recorded(v, s, u);
    const V n = tape[0], r = tape[1], z = tape[2], recurrent = tape[3], h = Load<V>(s.before + u);
    const V dh = Load<V>(s.dh + u) + Load<V>(s.dy + u);
    const V dn = dh * (1.f - z) * (1.f - n * n);
    PlanesAt(v, s.d_sums + u, s.hidden)
        .Set(dn, dn * recurrent * (r * (1.f - r)), dh * (h - n) * (z * (1.f - z)), dn * r);
    Store(s.dh + u, dh * z);
  });
}

constexpr CellRoutines kLstm = {{0, 1, 2, 3}, 0, LstmForward, LstmReplay, LstmBackward};
constexpr CellRoutines kGru = {{2, 0, 1}, 1, GruForward, GruReplay, GruBackward};

}  // namespace jseq::JSEQ_ISA
