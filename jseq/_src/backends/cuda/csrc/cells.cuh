// The cells, for one unit of one row. `x` holds x W + b, and `r` holds h U.

DEVICE float Sigmoid(float x) { return Reciprocal(1 + Exp2(-1.44269504f * x)); }

DEVICE float Tanh(float x) {
  const float s = x * x;  // The series keeps relative accuracy near 0.
  const float series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return s < 0.09f ? series : 1 - 2 * Reciprocal(1 + Exp2(2.88539008f * x));
}

// `Step` records the gates and the state before it. `StepBack` reads the gates and the last part of
// that state, and leaves in `dh` and `dc` what reaches the previous state other than through h U.
template <jseq::Cell>
struct Equations;

template <>
struct Equations<jseq::Cell::kLstm> {
  static constexpr bool BOUNDS_H = true;  // whether |h| <= 1 after a step from any state

  DEVICE static void Step(const float* x, const float* r, float, float& h, float& c, float* tape) {
    const float i = Sigmoid(x[0] + r[0]), f = Sigmoid(x[1] + r[1]);
    const float g = Tanh(x[2] + r[2]), o = Sigmoid(x[3] + r[3]);
    tape[0] = i, tape[1] = f, tape[2] = g, tape[3] = o, tape[4] = h, tape[5] = c;
    c = f * c + i * g;
    h = o * Tanh(c);
  }

  DEVICE static void StepBack(const float* tape, float& dh, float& dc, float* dx, float* dr) {
    const float i = tape[0], f = tape[1], g = tape[2], o = tape[3], c = tape[4];
    const float squashed = Tanh(f * c + i * g);
    dc += dh * o * (1 - squashed * squashed);
    dr[0] = dx[0] = dc * g * i * (1 - i);
    dr[1] = dx[1] = dc * (c * f * (1 - f));
    dr[2] = dx[2] = dc * i * (1 - g * g);
    dr[3] = dx[3] = dh * squashed * o * (1 - o);
    dc *= f, dh = 0;
  }
};

template <>
struct Equations<jseq::Cell::kGru> {
  static constexpr bool BOUNDS_H = false;

  DEVICE static void Step(const float* x, const float* r, float candidate_bias, float& h, float&,
                          float* tape) {
    const float reset = Sigmoid(x[0] + r[0]), z = Sigmoid(x[1] + r[1]);
    const float fed = r[2] + candidate_bias, n = Tanh(x[2] + reset * fed);
    tape[0] = n, tape[1] = reset, tape[2] = z, tape[3] = fed, tape[4] = h;
    h = (1 - z) * n + z * h;
  }

  DEVICE static void StepBack(const float* tape, float& dh, float&, float* dx, float* dr) {
    const float n = tape[0], reset = tape[1], z = tape[2], fed = tape[3], h = tape[4];
    dx[2] = dh * (1 - z) * (1 - n * n);
    dr[2] = dx[2] * reset;
    dr[0] = dx[0] = dx[2] * (fed * reset * (1 - reset));
    dr[1] = dx[1] = dh * ((h - n) * z * (1 - z));
    dh *= z;
  }
};

using Cell = Equations<CELL>;
