// Integer arithmetic for processors with no instruction that sums four byte products.
#pragma once

#include "microkernels/shared/integers/arithmetic.h"

namespace moespec {
namespace {

// For 8-bit codes, whose pairs of byte products would overflow 16 bits.
struct ShortPairs : IntegerArithmetic {
  static constexpr bool kAddsApart = true;
  static constexpr int kCodesPerStep = 2;
  static MOESPEC_INLINE Ints products(Ints codes, Ints row) { return dot_short_pairs(codes, row); }
  static MOESPEC_INLINE Ints add(Ints sum, Ints products) { return add_ints(sum, products); }
  static MOESPEC_INLINE Ints step(Ints sum, Ints codes, Ints row) { return add(sum, products(codes, row)); }
};

// Winograd's inner product: (x + w')(x' + w) = x w + x' w' + x x' + w w'. Two steps take one multiplication
// and one more addition, which more of a processor's units can do. The last two terms belong to the row and
// to the column alone, so the many-row kernel takes them off once. In integers this is exact.
struct CrossedShortPairs : ShortPairs {
  static constexpr bool kCrossed = true;
  static MOESPEC_INLINE Ints cross(Ints codes, Ints row) {
    return as<Ints>(as<Shorts>(codes) + as<Shorts>(row));
  }
};

// For 4-bit codes. A sum may wrap on its way, as it starts from a value that cancels the codes' offset.
struct NibbleQuads : IntegerArithmetic {
  static constexpr bool kAddsApart = true;
  static constexpr bool kNarrow = true;
  static constexpr int kMostSteps = 16;
  static_assert(kMostSteps * 2 * 8 * 127 <= INT16_MAX);
  using Sum = UnsignedShorts;
  static MOESPEC_INLINE Sum products(Ints codes, Ints row) { return dot_byte_pairs(codes, row); }
  static MOESPEC_INLINE Sum add(Sum sum, Sum products) { return add_shorts(sum, products); }
  static MOESPEC_INLINE Sum step(Sum sum, Ints codes, Ints row) { return add(sum, products(codes, row)); }
  static MOESPEC_INLINE Ints widen(Sum sum) { return dot_short_pairs(as<Ints>(sum), splat(0x10001)); }
};

}  // namespace
}  // namespace moespec
