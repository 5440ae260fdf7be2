// The plainest possible LSTM and GRU, in double precision. Each number carries a slope along with
// its value, so the same code gives exact derivatives.
#pragma once

#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "kernel_api.h"

namespace reference {

using jseq::Index;

struct Dual {
  double value = 0, slope = 0;
};
inline Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
inline Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
inline Dual Tanh(Dual a) {
  const double t = std::tanh(a.value);
  return {t, a.slope * (1 - t * t)};
}
inline Dual Sigmoid(Dual a) {
  const double s = 1 / (1 + std::exp(-a.value));
  return {s, a.slope * s * (1 - s)};
}

using Vector = std::vector<Dual>;
// Inputs are "x", "h", "c", "reset_h", "reset_c", and "kernel0", "bias1" and so on. Outputs are
// "y", "h" and "c".
using Arrays = std::map<std::string, Vector>;

inline Vector Affine(const Dual* a, Index depth, const Vector& matrix) {
  const Index columns = matrix.size() / depth;
  Vector sums(columns);
  for (Index k = 0; k < depth; ++k) {
    for (Index j = 0; j < columns; ++j) sums[j] = sums[j] + a[k] * matrix[k * columns + j];
  }
  return sums;
}

// Reads only the sizes and flags of `layer`. An absent input is zeros. `states` gets h, and then
// any c, before each real step: [D, T, B, planes * H].
inline Arrays Run(const jseq::Layer& layer, Arrays in, Vector* states = nullptr) {
  const Index T = layer.steps, B = layer.rows, I = layer.inputs, H = layer.hidden;
  const Index D = layer.directions;
  Arrays out = {{"y", Vector(T * B * D * H)}, {"h", in["h"]}, {"c", in["c"]}};
  const Index planes = layer.cell == jseq::Cell::kLstm ? 2 : 1;
  if (states) states->resize(D * T * B * planes * H);
  out["h"].resize(D * B * H);
  out["c"].resize(D * B * H);
  in["reset_h"].resize(D * H);
  in["reset_c"].resize(D * H);
  for (Index d = 0; d < D; ++d) {
    const auto leaf = [&](const char* name) -> Vector& { return in[name + std::to_string(d)]; };
    Vector &bias = leaf("bias"), &candidate_bias = leaf("candidate_bias");
    bias.resize(4 * H);
    candidate_bias.resize(H);
    const bool reverse = layer.reverse || d == 1;
    for (Index row = 0; row < B; ++row) {
      Dual *h = &out["h"][(d * B + row) * H], *c = &out["c"][(d * B + row) * H];
      bool episode_over = false;
      for (Index n = 0; n < T; ++n) {
        const Index at = (reverse ? T - 1 - n : n) * B + row;
        if (layer.mask && !layer.mask[at]) continue;
        const bool opens = layer.resets && layer.resets[at];
        if (reverse ? episode_over : opens) {
          std::copy_n(&in["reset_h"][d * H], H, h);
          std::copy_n(&in["reset_c"][d * H], H, c);
        }
        episode_over = opens;
        for (Index plane = 0; states && plane < planes; ++plane) {
          std::copy_n(plane ? c : h, H, &(*states)[((d * T * B + at) * planes + plane) * H]);
        }
        const Vector a = Affine(&in["x"][at * I], I, leaf("kernel"));
        const Vector b = Affine(h, H, leaf("recurrent"));
        for (Index u = 0; u < H; ++u) {
          const auto gate = [&](int g) { return a[g * H + u] + b[g * H + u] + bias[g * H + u]; };
          if (layer.cell == jseq::Cell::kLstm) {
            c[u] = Sigmoid(gate(1)) * c[u] + Sigmoid(gate(0)) * Tanh(gate(2));
            h[u] = Sigmoid(gate(3)) * Tanh(c[u]);
          } else {
            const Dual z = Sigmoid(gate(1)), fed_back = b[2 * H + u] + candidate_bias[u];
            const Dual sum = a[2 * H + u] + bias[2 * H + u] + Sigmoid(gate(0)) * fed_back;
            h[u] = (Dual{1} - z) * Tanh(sum) + z * h[u];
          }
        }
        std::copy_n(h, H, &out["y"][(at * D + d) * H]);
      }
    }
  }
  if (layer.cell != jseq::Cell::kLstm) out.erase("c");
  return out;
}

}  // namespace reference
