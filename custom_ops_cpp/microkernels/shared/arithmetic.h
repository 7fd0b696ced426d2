// An arithmetic says how one step of a product is done. A step takes 32 bits of weights for each lane, which
// is a column, and the matching 32 bits of one row, repeated in every lane:
//
//   static Sum step(Sum sum, Ints weights, Ints row);
//
// Those 32 bits hold one float, two bfloat16 values, two 16-bit codes or four 8-bit codes.
#pragma once

namespace moespec {
namespace {

struct FloatArithmetic {
  static constexpr bool kInteger = false;
  static constexpr bool kCrossed = false;
  static constexpr bool kNarrow = false;
  static constexpr bool kAddsApart = false;
  using Sum = Floats;
};

struct IntegerArithmetic {
  static constexpr bool kInteger = true;
  static constexpr bool kCrossed = false;    // See CrossedShortPairs.
  static constexpr bool kNarrow = false;     // Whether a Sum has 16-bit lanes.
  static constexpr bool kAddsApart = false;  // Whether a step is add(sum, products(weights, row)).
  static constexpr bool kSignedCodes = false;
  static constexpr int kCodesPerStep = 4;
  static constexpr int kMostSteps = 1 << 10;  // that a Sum holds
  using Sum = Ints;
  static MOESPEC_INLINE Ints widen(Ints sum) { return sum; }
};

struct SingleFloats : FloatArithmetic {
  static MOESPEC_INLINE Floats step(Floats sum, Ints weights, Ints row) {
    return multiply_add(as<Floats>(weights), as<Floats>(row), sum);
  }
};

// One step of each of several sums, which begin here if `is_first`. The products go before the additions, so
// that no instruction waits for its neighbour. The pins stop the compiler from regrouping integer sums until
// they no longer fit the registers.
template <class Arithmetic, int kCount>
MOESPEC_INLINE void step_each(typename Arithmetic::Sum* sums, const Ints* weights, const Ints* rows,
                              bool is_first = false) {
  using Sum = typename Arithmetic::Sum;
  if constexpr (Arithmetic::kAddsApart) {
    Sum products[kCount];
    MOESPEC_UNROLL
    for (int i = 0; i < kCount; ++i) pin(products[i] = Arithmetic::products(weights[i], rows[i]));
    MOESPEC_UNROLL
    for (int i = 0; i < kCount; ++i)
      pin(sums[i] = is_first ? products[i] : Arithmetic::add(sums[i], products[i]));
  } else {
    MOESPEC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums[i] = Arithmetic::step(is_first ? Sum{} : sums[i], weights[i], rows[i]);
      if constexpr (Arithmetic::kInteger) pin(sums[i]);
    }
  }
}

// Two steps that add up the four lanes of each quad, for four vectors at once: lane c of each quad of
// merge_pairs(merge_words(v0, v1), merge_words(v2, v3)) comes from vector c.
template <class Sum>
MOESPEC_INLINE Sum merge_words(Sum a, Sum b) {
  Ints low, high;
  interleave_words(as<Ints>(a), as<Ints>(b), low, high);
  return as<Sum>(low) + as<Sum>(high);
}

template <class Sum>
MOESPEC_INLINE Sum merge_pairs(Sum a, Sum b) {
  Ints low, high;
  interleave_pairs(as<Ints>(a), as<Ints>(b), low, high);
  return as<Sum>(low) + as<Sum>(high);
}

// Adds up each pair of lanes instead: a quad holds the first pairs of a and of b, and then their second.
template <class Sum>
MOESPEC_INLINE Sum merge_neighbours(Sum a, Sum b) {
  Ints low, high;
  interleave_words(as<Ints>(a), as<Ints>(b), low, high);
  return merge_pairs(as<Sum>(low), as<Sum>(high));
}

}  // namespace
}  // namespace moespec
