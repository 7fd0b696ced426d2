// How codes are multiplied. A step takes 32 bits of weights for each lane, which is a column, and the
// matching 32 bits of one row, repeated in every lane. Those bits hold two 16-bit codes or four 8-bit codes.
#pragma once

#include "microkernels/microkernels.h"

namespace moespec {
namespace {

// An arithmetic adds `static Sum step(Sum sum, Ints weights, Ints row)`.
struct IntegerArithmetic {
  static constexpr bool kCrossed = false;    // See CrossedShortPairs.
  static constexpr bool kNarrow = false;     // Whether a Sum has 16-bit lanes.
  static constexpr bool kAddsApart = false;  // Whether a step is add(sum, products(weights, row)).
  static constexpr bool kSignedCodes = false;
  static constexpr int kCodesPerStep = 4;
  static constexpr int kMostSteps = 1 << 10;  // that a Sum holds
  using Sum = Ints;
  static MOESPEC_INLINE Ints widen(Ints sum) { return sum; }
};

// One step of two sums. The products go before the additions, so that no instruction waits for its neighbour.
// The pins stop the compiler from regrouping the sums until they no longer fit the registers.
template <class Arithmetic>
MOESPEC_INLINE void step_two(typename Arithmetic::Sum* sums, const Ints* weights, const Ints* rows) {
  if constexpr (Arithmetic::kAddsApart) {
    typename Arithmetic::Sum products[2];
    MOESPEC_UNROLL
    for (int i = 0; i < 2; ++i) pin(products[i] = Arithmetic::products(weights[i], rows[i]));
    MOESPEC_UNROLL
    for (int i = 0; i < 2; ++i) pin(sums[i] = Arithmetic::add(sums[i], products[i]));
  } else {
    MOESPEC_UNROLL
    for (int i = 0; i < 2; ++i) pin(sums[i] = Arithmetic::step(sums[i], weights[i], rows[i]));
  }
}

// Everything advances by ticks of so many weights of a column, which is the smallest block.
constexpr int kTickWeights = 16;

template <class Arithmetic>
constexpr int kStepsInTick = kTickWeights / Arithmetic::kCodesPerStep;

// A type of code. `step_of` takes one step from a 32-bit word of codes: if the word has two, its even codes
// make the first and its odd codes the second.
template <class Integers, int kCodeBits, bool kE2m1 = false>
struct Codes {
  using Arithmetic = Integers;
  static constexpr int kBits = kCodeBits, kWeightsPerWord = 32 / kBits;
  static constexpr int kSteps = kWeightsPerWord / Integers::kCodesPerStep;
  static constexpr int kWordsInTick = kTickWeights / kWeightsPerWord;
  static constexpr bool kHasFactors = kE2m1;
  static constexpr bool kSigned = kBits == 8 && Integers::kSignedCodes;
  static constexpr int kMiddle = 1 << (kBits - 1);
  // Codes are multiplied with their offset on. A sum starts from the row's sum times the offset, negated.
  static constexpr int kOffset = kE2m1 ? kE2m1Bytes[0] : kSigned ? 0 : kMiddle;
  static constexpr int kZeroByte = 0;  // Any byte may pad the weights, as a row is padded with zeros.

  static MOESPEC_INLINE Ints step_of(Ints word, [[maybe_unused]] int step) {
    if constexpr (kSteps == 1) return word;
    if constexpr (kBits == 8) return step ? as<Ints>(as<UnsignedShorts>(word) >> 8) : word & 0x00ff00ff;
    const Ints nibbles = word >> 4 * step & 0x0f0f0f0f;
    return kE2m1 ? e2m1_bytes(nibbles) : nibbles;
  }
};

}  // namespace
}  // namespace moespec
