// The compiler's own 128-bit vectors, for any little-endian processor.
#define MOESPEC_LANES 4
#include "core/float16.h"
#include "microkernels/shared/vector_types.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "the kernels take weights apart in little-endian words");

namespace moespec {
namespace {

constexpr int kTileVectors = 2;

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

template <class Vector>
MOESPEC_INLINE void pin(Vector&) {}

MOESPEC_INLINE Ints load_bytes(const uint8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

MOESPEC_INLINE Ints load_shorts(const uint8_t* from) {
  return __builtin_convertvector(load<Halves>(from), Ints);
}

MOESPEC_INLINE Floats from_float16(Ints bits) {
  const Ints magnitude = bits & 0x7fff;
  constexpr int32_t kRebias = (127 - 15) << 23;
  const Ints normal = (magnitude << 13) + kRebias + ((magnitude >= 0x7c00) & kRebias);
  const Ints subnormal = as<Ints>(to_floats(magnitude) * 0x1p-24f);
  return as<Floats>(as<Words>(magnitude < 0x400 ? subnormal : normal) | (as<Words>(bits) & 0x8000) << 16);
}

MOESPEC_INLINE Floats load_float16(const uint8_t* from) { return from_float16(load_shorts(from)); }

MOESPEC_INLINE void store_float16(uint8_t* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) store(to + 2 * lane, Float16(values[lane]).bits);
}

MOESPEC_INLINE void split_float16(Ints pairs, Floats& low, Floats& high) {
  low = from_float16(pairs);
  high = from_float16(pairs >> 16);
}

MOESPEC_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  typedef int8_t HalfOfBytes __attribute__((vector_size(kVectorBytes / 2)));
  return __builtin_convertvector(load<HalfOfBytes>(from), Shorts);
}

MOESPEC_INLINE Shorts bytes_times_128(Ints bytes, int parity) {
  return as<Shorts>(as<UnsignedShorts>(bytes) << (parity ? 0 : 8)) >> 1;
}

MOESPEC_INLINE void widen_float16(Shorts values, Floats& first, Floats& second) {
  first = load_float16(reinterpret_cast<const uint8_t*>(&values));
  second = load_float16(reinterpret_cast<const uint8_t*>(&values) + kVectorBytes / 2);
}

// Without a byte shuffle: the doubled magnitudes are 0 to 4, and then 6, 8 and 12.
MOESPEC_INLINE Ints e2m1_bytes(Ints nibbles) {
  typedef int8_t Signed __attribute__((vector_size(kVectorBytes)));
  const Signed codes = as<Signed>(nibbles), index = codes & 7, is_negative = codes > 7;
  const Signed magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return as<Ints>((magnitude ^ is_negative) - is_negative + 12);
}

MOESPEC_INLINE void interleave_words(Ints a, Ints b, Ints& low, Ints& high) {
  low = Ints{a[0], b[0], a[1], b[1]};
  high = Ints{a[2], b[2], a[3], b[3]};
}

MOESPEC_INLINE void interleave_pairs(Ints a, Ints b, Ints& low, Ints& high) {
  low = Ints{a[0], a[1], b[0], b[1]};
  high = Ints{a[2], a[3], b[2], b[3]};
}

MOESPEC_INLINE void sum_quads(Floats values, float (&sums)[4]) { store(sums, values); }

MOESPEC_INLINE void load_transposed(const uint8_t* from, int64_t stride, Ints (&columns)[kLanes]) {
  Ints ab_low, ab_high, cd_low, cd_high;
  interleave_words(load<Ints>(from), load<Ints>(from + stride), ab_low, ab_high);
  interleave_words(load<Ints>(from + 2 * stride), load<Ints>(from + 3 * stride), cd_low, cd_high);
  interleave_pairs(ab_low, cd_low, columns[0], columns[1]);
  interleave_pairs(ab_high, cd_high, columns[2], columns[3]);
}

MOESPEC_INLINE Ints dot_short_pairs(Ints codes, Ints row) {
  const Ints products = as<Ints>(as<Shorts>(codes) * as<Shorts>(row));  // A code times an activation fits.
  return (as<Ints>(as<Words>(products) << 16) >> 16) + (products >> 16);
}

MOESPEC_INLINE Ints add_ints(Ints sum, Ints values) { return sum + values; }

MOESPEC_INLINE UnsignedShorts add_shorts(UnsignedShorts sum, UnsignedShorts values) { return sum + values; }

MOESPEC_INLINE UnsignedShorts dot_byte_pairs(Ints codes, Ints row) {
  const Shorts even = as<Shorts>(as<UnsignedShorts>(row) << 8) >> 8;
  return as<UnsignedShorts>((as<Shorts>(codes) & 0xff) * even +
                            (as<Shorts>(codes) >> 8) * (as<Shorts>(row) >> 8));
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"
#include "microkernels/shared/integers/plain.h"

void moespec::install_portable(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<ShortPairs, NibbleQuads>(table);
}
