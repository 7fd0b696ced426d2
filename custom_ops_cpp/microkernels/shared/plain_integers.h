// Integer arithmetic for processors with no instruction that sums four byte products.
#pragma once

#include "microkernels/shared/arithmetic.h"

namespace moespec {
namespace {

// For 8-bit codes, whose pairs of byte products would overflow 16 bits.
struct ShortPairs : IntegerArithmetic {
  static constexpr int kCodesPerStep = 2;
  static MOESPEC_INLINE Ints step(Ints sum, Ints codes, Ints row) {
    return sum + dot_short_pairs(codes, row);
  }
};

// For 4-bit codes, where 16 bits hold a whole tick.
struct NibbleQuads : IntegerArithmetic {
  static_assert(kTickSteps * 2 * 15 * 127 <= INT16_MAX);
  static constexpr bool kNarrow = true;
  using Partial = Shorts;
  static MOESPEC_INLINE Shorts step(Shorts sum, Ints codes, Ints row) {
    return sum + dot_byte_pairs(codes, row);
  }
  static MOESPEC_INLINE Ints to_sum(Shorts partial) { return sum_short_pairs(partial); }
};

}  // namespace
}  // namespace moespec
