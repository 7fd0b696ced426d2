// An arithmetic says how one step of a float product is done. A step takes 32 bits of weights for each lane,
// and the matching 32 bits of one row. Those bits hold one float or two bfloat16 values.
#pragma once

namespace moespec {
namespace {

struct SingleFloats {
  static MOESPEC_INLINE Floats step(Floats sum, Ints weights, Ints row) {
    return multiply_add(as<Floats>(weights), as<Floats>(row), sum);
  }
};

// Two steps that add up the four lanes of each quad, for four vectors at once: lane c of each quad of
// merge_pairs(merge_words(v0, v1), merge_words(v2, v3)) comes from vector c.
MOESPEC_INLINE Floats merge_words(Floats a, Floats b) {
  Ints low, high;
  interleave_words(as<Ints>(a), as<Ints>(b), low, high);
  return as<Floats>(low) + as<Floats>(high);
}

MOESPEC_INLINE Floats merge_pairs(Floats a, Floats b) {
  Ints low, high;
  interleave_pairs(as<Ints>(a), as<Ints>(b), low, high);
  return as<Floats>(low) + as<Floats>(high);
}

}  // namespace
}  // namespace moespec
