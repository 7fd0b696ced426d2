// What both shapes of strip need for a softmax. The including file defines multiply_add.
#pragma once

#include "microkernels/attention/kernels.h"

namespace moespec {
namespace {

constexpr float kHidden = -__builtin_inff();
// Adding this rounds a small float to an integer, which then stands in the sum's lowest bits.
constexpr float kIntegerShift = 0x1.8p23f;

// 2^x for x <= 0, and NaN for NaN. A weight that no sum would notice is 0, which keeps subnormals away.
MOESPEC_INLINE Floats power_of_two(Floats x) {
  const Floats shifted = x + kIntegerShift, r = x - (shifted - kIntegerShift);
  // Least squares at Chebyshev nodes for |r| <= 1/2; the fit's relative error is 1.1e-7.
  constexpr float kSeries[] = {0.00967169832f, 0.0555089302f, 0.24022238f, 0.693146884f, 1.0f};
  Floats sum = splat(0.00132186722f);
  MOESPEC_UNROLL
  for (float coefficient : kSeries) sum = multiply_add(sum, r, splat(coefficient));
  return x < -80.0f ? Floats{} : sum * as<Floats>((as<Words>(shifted) + 127) << 23);
}

MOESPEC_INLINE Floats biased(Floats scores, Floats bias) { return bias == kHidden ? bias : scores + bias; }

// A score that is NaN leaves the peak alone, and reaches the result through its weight.
MOESPEC_INLINE Floats raised(Floats peaks, Floats scores) { return scores > peaks ? scores : peaks; }

}  // namespace
}  // namespace moespec
