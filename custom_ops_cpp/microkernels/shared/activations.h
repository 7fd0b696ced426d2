// The activation functions, each within a few float32 roundings of the true value.
#pragma once

#include "microkernels/shared/rows.h"

namespace moespec {
namespace {

// These two keep a NaN in `values`.
MOESPEC_INLINE Floats at_most(Floats values, float bound) { return bound < values ? splat(bound) : values; }
MOESPEC_INLINE Floats at_least(Floats values, float bound) { return bound > values ? splat(bound) : values; }

// An infinity becomes NaN, so that no clamp, cap or relu makes a plausible number of it.
MOESPEC_INLINE Floats finite_or_nan(Floats values) { return values - (values - values); }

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
  const Floats a = magnitude_of(g);
  const Floats t = 1.0f / multiply_add(a, splat(0.3f), splat(1.0f));
  // Least squares at Chebyshev nodes for a up to 13.5; the fit's relative error is 4.1e-9.
  constexpr float kTail[] = {-0.02088185f,  0.113826064f,  -0.231446374f, 0.196035781f, -0.0828988571f,
                             0.0979832543f, 0.0777743368f, 0.110363227f,  0.119556997f, 0.119687419f};
  const Floats tail = t * polynomial(t, kTail) * exponential(-0.5f * a * a);
  return g * (g < 0.0f ? tail : 1.0f - tail);
}

// cap tanh(values / cap). Near zero, where 1 - 2 / (exp(2u) + 1) would cancel, tanh is its Taylor series.
MOESPEC_INLINE Floats soft_cap(Floats values, float cap) {
  const Floats u = magnitude_of(finite_or_nan(values)) / cap;
  constexpr float kSeries[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  const Floats far = with_sign_of(values, cap * (1.0f - 2.0f / (exponential(u + u) + 1.0f)));
  return u < 0.25f ? values * polynomial(u * u, kSeries) : far;
}

template <Nonlinearity kFunction>
MOESPEC_INLINE Floats nonlinearity(Floats g, [[maybe_unused]] float alpha) {
  if constexpr (kFunction == Nonlinearity::kSilu) return times_sigmoid(g, alpha * g);
  if constexpr (kFunction == Nonlinearity::kGelu) return gelu(g);
  if constexpr (kFunction == Nonlinearity::kGeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (g + 0.044715 g^3).
    return times_sigmoid(g, g * multiply_add(g * g, splat(0.0713548163f), splat(1.59576912f)));
  }
  const Floats positive = at_least(finite_or_nan(g), 0.0f);
  return kFunction == Nonlinearity::kRelu ? positive : positive * positive;
}

template <Nonlinearity kFunction>
void apply(const float* gate, float alpha, float* out, int64_t count) {
  for_each_vector(
      count,
      MOESPEC_VECTOR_BODY { write(out, i, lanes, nonlinearity<kFunction>(read(gate, i, lanes), alpha)); });
}

// The steps are separate loops, so that the processor overlaps more rounds of the long one.
inline void activate(const Activation& given, const float* gate, const float* up, float* out, int64_t count) {
  const Activation activation = given;  // A copy, which no store to `out` can change.
  const float limit = activation.limit;
  const bool is_limited = limit > 0.0f;
  const auto clamp = [&](const float* from) {
    for_each_vector(
        count,
        MOESPEC_VECTOR_BODY { write(out, i, lanes, at_most(finite_or_nan(read(from, i, lanes)), limit)); });
    return out;
  };
  if (is_limited && !activation.limit_after_activation) gate = clamp(gate);
  if (activation.gate_softcap > 0.0f) {
    for_each_vector(
        count, MOESPEC_VECTOR_BODY {
          const Floats g = read(gate, i, lanes);
          write(out, i, lanes, times_sigmoid(soft_cap(g, activation.gate_softcap), activation.alpha * g));
        });
  } else {
    using N = Nonlinearity;
    static constexpr decltype(&apply<N::kSilu>) kFunctions[] = {
        apply<N::kSilu>, apply<N::kGelu>, apply<N::kGeluTanh>, apply<N::kRelu>, apply<N::kRelu2>};
    kFunctions[static_cast<int>(activation.function)](gate, activation.alpha, out, count);
  }
  if (is_limited && activation.limit_after_activation) clamp(out);
  if (!up) return;
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        Floats values = read(up, i, lanes);
        if (is_limited) values = at_least(at_most(finite_or_nan(values), limit), -limit);
        if (activation.up_softcap > 0.0f) values = soft_cap(values, activation.up_softcap);
        write(out, i, lanes, read(out, i, lanes) * (values + activation.up_offset));
      });
}

}  // namespace
}  // namespace moespec
