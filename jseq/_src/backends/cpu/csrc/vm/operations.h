// The one table of the interpreter's operations. rowir/operations.py has the compiler's row of each.
#pragma once

// X(name, operands, result), for vectors `a`, `b` and `c` of type V. True is 1.f, and an integer
// is held in a float's bits. `f_g` is g(f(a, b), c), and `from` subtracts in reverse. `f_slope` is
// a * b * the derivative of f where its value is c.
// clang-format off
#define JSEQ_ELEMENTWISE_OPERATIONS(X)                                    \
  X(copy, 1, a)                                                           \
  X(abs, 1, Abs(a))                                                       \
  X(sqrt, 1, Sqrt(a))                                                     \
  X(exp, 1, Exp(a))                                                       \
  X(exp2, 1, Exp<true>(a))                                                \
  X(expm1, 1, Expm1(a))                                                   \
  X(log, 1, Log(a))                                                       \
  X(log2, 1, Log<true>(a))                                                \
  X(log1p, 1, Log1p(a))                                                   \
  X(tanh, 1, Tanh(a))                                                     \
  X(logistic, 1, Sigmoid(a))                                              \
  X(erf, 1, Erf(a))                                                       \
  X(erfc, 1, Erfc(a))                                                     \
  X(atan, 1, Atan(a))                                                     \
  X(sin, 1, Sine<0>(a))                                                   \
  X(cos, 1, Sine<1>(a))                                                   \
  X(round, 1, Round(a))                                                   \
  X(bfloat16, 1, RoundToBfloat16(a))                                      \
  X(float16, 1, RoundToFloat16(a))                                        \
  X(add, 2, a + b)                                                        \
  X(sub, 2, a - b)                                                        \
  X(mul, 2, a * b)                                                        \
  X(div, 2, a / b)                                                        \
  X(max, 2, Greater(a, b))                                                \
  X(min, 2, Lesser(a, b))                                                 \
  X(lt, 2, Truth<V>(a < b))                                               \
  X(le, 2, Truth<V>(a <= b))                                              \
  X(eq, 2, Truth<V>(a == b))                                              \
  X(ne, 2, Truth<V>(a != b))                                              \
  X(select, 3, a != 0.f ? c : b)                                          \
  X(to_int, 1, ToInt(a))                                                  \
  X(to_float, 1, ToFloat(a))                                              \
  X(int_add, 2, Bits(a) + Bits(b))                                        \
  X(int_sub, 2, Bits(a) - Bits(b))                                        \
  X(int_mul, 2, Bits(a) * Bits(b))                                        \
  X(int_max, 2, Signed(a) > Signed(b) ? Bits(a) : Bits(b))                \
  X(int_min, 2, Signed(a) < Signed(b) ? Bits(a) : Bits(b))                \
  X(int_lt, 2, Truth<V>(Signed(a) < Signed(b)))                           \
  X(int_le, 2, Truth<V>(Signed(a) <= Signed(b)))                          \
  X(int_eq, 2, Truth<V>(Bits(a) == Bits(b)))                              \
  X(int_ne, 2, Truth<V>(Bits(a) != Bits(b)))                              \
  X(int_and, 2, Bits(a) & Bits(b))                                        \
  X(int_or, 2, Bits(a) | Bits(b))                                         \
  X(int_xor, 2, Bits(a) ^ Bits(b))                                        \
  X(shift_left, 2, Bits(b) < 32 ? Bits(a) << (Bits(b) & 31) : Bits(V{}))  \
  X(shift_right, 2, Signed(a) >> (Bits(b) < 32 ? Signed(b) : Signed(V{}) + 31)) \
  X(add_add, 3, a + b + c)                                                \
  X(add_sub, 3, a + b - c)                                                \
  X(add_from, 3, c - (a + b))                                             \
  X(add_mul, 3, (a + b) * c)                                              \
  X(sub_add, 3, a - b + c)                                                \
  X(sub_sub, 3, a - b - c)                                                \
  X(sub_from, 3, c - (a - b))                                             \
  X(sub_mul, 3, (a - b) * c)                                              \
  X(mul_add, 3, a * b + c)                                                \
  X(mul_sub, 3, a * b - c)                                                \
  X(mul_from, 3, c - a * b)                                               \
  X(mul_mul, 3, a * b * c)                                                \
  X(add_tanh, 2, Tanh(a + b))                                             \
  X(add_logistic, 2, Sigmoid(a + b))                                      \
  X(tanh_mul, 2, Tanh(a) * b)                                             \
  X(mul_add_tanh, 3, Tanh(a * b + c))                                     \
  X(mul_add_logistic, 3, Sigmoid(a * b + c))                              \
  X(tanh_slope, 3, a * b * ((1.f - c) * (1.f + c)))                       \
  X(logistic_slope, 3, a * b * (c * (1.f - c)))

// The same for those that take one float at a time.
#define JSEQ_SCALAR_OPERATIONS(X)                                         \
  X(tan, 1, __builtin_tanf(a))                                            \
  X(asin, 1, __builtin_asinf(a))                                          \
  X(acos, 1, __builtin_acosf(a))                                          \
  X(sinh, 1, __builtin_sinhf(a))                                          \
  X(cosh, 1, __builtin_coshf(a))                                          \
  X(asinh, 1, __builtin_asinhf(a))                                        \
  X(acosh, 1, __builtin_acoshf(a))                                        \
  X(atanh, 1, __builtin_atanhf(a))                                        \
  X(cbrt, 1, __builtin_cbrtf(a))                                          \
  X(round_away, 1, __builtin_roundf(a))                                   \
  X(rem, 2, __builtin_fmodf(a, b))                                        \
  X(pow, 2, __builtin_powf(a, b))                                         \
  X(atan2, 2, __builtin_atan2f(a, b))                                     \
  X(int_div, 2, Quotient(Signed(a), Signed(b)))                           \
  X(int_rem, 2, Bits(a) - Bits(b) * Quotient(Signed(a), Signed(b)))

// X(name, operands, form, the function that runs it on a band)
#define JSEQ_OTHER_OPERATIONS(X)                                          \
  X(total, 1, kEach, Total<1>)                                            \
  X(mul_total, 2, kEach, Total<2>)                                        \
  X(splat, 1, kAlong, SplatFirst)                                         \
  X(sum, 1, kAlong, Sum<1>)                                               \
  X(mul_sum, 2, kAlong, Sum<2>)                                           \
  X(greatest, 1, kAlong, Extreme<true>)                                   \
  X(least, 1, kAlong, Extreme<false>)                                     \
  X(spread, 1, kStrided, Spread)                                          \
  X(contract, 2, kStrided, Contract)                                      \
  X(contract_add, 3, kStrided, Contract)                                  \
  X(fold_max, 1, kStrided, FoldMax)                                       \
  X(fold_argmax, 1, kStrided, FoldMax)                                    \
  X(take, 2, kIndexed, Take)                                              \
  X(put, 3, kIndexed, Put)                                                \
  X(put_add, 3, kIndexed, Put)                                            \
  X(put_total, 2, kIndexed, Put)
// clang-format on

namespace jseq {

enum class Form {
  kEach,     // element by element
  kAlong,    // from a row's elements to one uniform value
  kStrided,  // by a nest of loops
  kIndexed,  // by a vector of positions, which is the second operand
};

#define JSEQ_ENUMERATOR(name, ...) k_##name,
enum class Operation {
  JSEQ_ELEMENTWISE_OPERATIONS(JSEQ_ENUMERATOR) JSEQ_SCALAR_OPERATIONS(JSEQ_ENUMERATOR)
      JSEQ_OTHER_OPERATIONS(JSEQ_ENUMERATOR)
};
#undef JSEQ_ENUMERATOR

struct Signature {
  const char* name;
  int operands;
  Form form;
};

#define JSEQ_OF_ELEMENTS(name, operands, result) {#name, operands, Form::kEach},
#define JSEQ_OF_FORM(name, operands, form, function) {#name, operands, Form::form},
// In the order of the codes.
inline constexpr Signature kSignatures[] = {
    JSEQ_ELEMENTWISE_OPERATIONS(JSEQ_OF_ELEMENTS) JSEQ_SCALAR_OPERATIONS(JSEQ_OF_ELEMENTS)
        JSEQ_OTHER_OPERATIONS(JSEQ_OF_FORM)};
#undef JSEQ_OF_ELEMENTS
#undef JSEQ_OF_FORM

}  // namespace jseq
