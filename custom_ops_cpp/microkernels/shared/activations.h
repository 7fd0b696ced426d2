// The activation functions, each within a few float32 roundings of the true value.
#pragma once

#include "microkernels/shared/rows.h"

namespace moespec {
namespace {

// These two keep a NaN in `values`.
MOESPEC_INLINE Floats at_most(Floats values, float bound) { return bound < values ? splat(bound) : values; }
MOESPEC_INLINE Floats at_least(Floats values, float bound) { return bound > values ? splat(bound) : values; }

// The highest power's coefficient comes first.
template <int kTerms>
MOESPEC_INLINE Floats polynomial(Floats x, const float (&coefficients)[kTerms]) {
  Floats sum = splat(coefficients[0]);
  MOESPEC_UNROLL
  for (int term = 1; term < kTerms; ++term) sum = multiply_add(sum, x, splat(coefficients[term]));
  return sum;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. The clamps give n = -127 and 128, whose powers read as 0 and
// infinity.
MOESPEC_INLINE Floats exponential(Floats x) {
  x = at_least(at_most(x, 89.0f), -88.0f);
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRoundingShift));
  const Floats n = shifted - kRoundingShift;
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  // Least squares at Chebyshev nodes; the fit's relative error is 1.1e-8.
  constexpr float kSeries[] = {
      1.39336762e-3f, 8.36319738e-3f, 4.16664647e-2f, 0.166665769f, 0.5f, 1.0f, 1.0f};
  return polynomial(r, kSeries) * as<Floats>((as<Words>(shifted) + 127) << 23);
}

MOESPEC_INLINE Floats times_sigmoid(Floats values, Floats argument) {
  return values / (1.0f + exponential(-argument));
}

// The normal distribution's tail beyond a is t exp(-a^2 / 2) p(t), with t = 1 / (1 + 0.3 a).
MOESPEC_INLINE Floats gelu(Floats g) {
  const Floats a = as<Floats>(as<Ints>(g) & INT32_MAX);
  const Floats t = 1.0f / multiply_add(a, splat(0.3f), splat(1.0f));
  // Least squares at Chebyshev nodes for a up to 13.5; the fit's relative error is 4.1e-9.
  constexpr float kTail[] = {-0.02088185f,  0.113826064f,  -0.231446374f, 0.196035781f, -0.0828988571f,
                             0.0979832543f, 0.0777743368f, 0.110363227f,  0.119556997f, 0.119687419f};
  const Floats tail = t * polynomial(t, kTail) * exponential(-0.5f * a * a);
  return g * (g < 0.0f ? tail : 1.0f - tail);
}

template <Nonlinearity kFunction>
MOESPEC_INLINE Floats nonlinearity(Floats g, [[maybe_unused]] float alpha) {
  if constexpr (kFunction == Nonlinearity::kSilu) return times_sigmoid(g, alpha * g);
  if constexpr (kFunction == Nonlinearity::kGelu) return gelu(g);
  if constexpr (kFunction == Nonlinearity::kGeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (g + 0.044715 g^3).
    return times_sigmoid(g, g * multiply_add(g * g, splat(0.0713548163f), splat(1.59576912f)));
  }
  const Floats positive = at_least(g, 0.0f);
  return kFunction == Nonlinearity::kRelu ? positive : positive * positive;
}

template <Nonlinearity kFunction>
void activate_with(const Activation activation, const float* gate, const float* up, float* out,
                   int64_t count) {
  const bool is_limited = activation.limit > 0.0f;
  const float limit = activation.limit;
  const auto clamp = [&](const float* from) {
    for_each_vector(
        count, MOESPEC_VECTOR_BODY { write(out, i, lanes, at_most(read(from, i, lanes), limit)); });
    return out;
  };
  // In separate loops, so that the processor overlaps more rounds of the long one.
  if (is_limited && !activation.limit_after_activation) gate = clamp(gate);
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        write(out, i, lanes, nonlinearity<kFunction>(read(gate, i, lanes), activation.alpha));
      });
  if (is_limited && activation.limit_after_activation) clamp(out);
  if (!up) return;
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        const Floats values = read(up, i, lanes);
        const Floats factor =
            (is_limited ? at_least(at_most(values, limit), -limit) : values) + activation.up_offset;
        write(out, i, lanes, read(out, i, lanes) * factor);
      });
}

inline void activate(const Activation& activation, const float* gate, const float* up, float* out,
                     int64_t count) {
  switch (activation.function) {
    case Nonlinearity::kSilu:
      return activate_with<Nonlinearity::kSilu>(activation, gate, up, out, count);
    case Nonlinearity::kGelu:
      return activate_with<Nonlinearity::kGelu>(activation, gate, up, out, count);
    case Nonlinearity::kGeluTanh:
      return activate_with<Nonlinearity::kGeluTanh>(activation, gate, up, out, count);
    case Nonlinearity::kRelu:
      return activate_with<Nonlinearity::kRelu>(activation, gate, up, out, count);
    case Nonlinearity::kRelu2:
      return activate_with<Nonlinearity::kRelu2>(activation, gate, up, out, count);
  }
}

}  // namespace
}  // namespace moespec
