// An arithmetic says how one step of a product is done. A step takes 32 bits of weights for each lane, which
// is a column, and the matching 32 bits of one row, repeated in every lane:
//
//   static Partial step(Partial sum, Ints weights, Ints row);
//
// Those 32 bits hold one float, two bfloat16 values, two 16-bit codes or four 8-bit codes.
#pragma once

namespace moespec {
namespace {

struct FloatArithmetic {
  static constexpr bool kInteger = false;
  static constexpr bool kNarrow = false;
  using Sum = Floats;
  using Partial = Floats;
  static MOESPEC_INLINE Floats to_sum(Floats partial) { return partial; }
};

struct IntegerArithmetic {
  static constexpr bool kInteger = true;
  static constexpr bool kNarrow = false;  // Whether a Partial holds only kTickSteps steps.
  static constexpr bool kSignedCodes = false;
  static constexpr int kCodesPerStep = 4;
  using Sum = Ints;
  using Partial = Ints;
  static MOESPEC_INLINE Ints to_sum(Ints partial) { return partial; }
};

struct SingleFloats : FloatArithmetic {
  static MOESPEC_INLINE Floats step(Floats sum, Ints weights, Ints row) {
    return multiply_add(as<Floats>(weights), as<Floats>(row), sum);
  }
};

// The many-row kernel advances by this many steps at a time. The smallest block of codes has no fewer.
constexpr int kTickSteps = 8;

}  // namespace
}  // namespace moespec
