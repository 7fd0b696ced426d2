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

MOESPEC_INLINE void load_transposed(const uint8_t* from, int64_t stride, Ints (&columns)[kLanes]) {
  const Ints a = load<Ints>(from), b = load<Ints>(from + stride);
  const Ints c = load<Ints>(from + 2 * stride), d = load<Ints>(from + 3 * stride);
  const Ints ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Ints cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  columns[0] = Ints{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  columns[1] = Ints{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  columns[2] = Ints{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  columns[3] = Ints{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

MOESPEC_INLINE void sum_lanes_of_four(const Floats (&vectors)[4], float (&sums)[4]) {
  Ints lanes[kLanes];
  load_transposed(reinterpret_cast<const uint8_t*>(vectors), kVectorBytes, lanes);
  store(sums, (as<Floats>(lanes[0]) + as<Floats>(lanes[1])) + (as<Floats>(lanes[2]) + as<Floats>(lanes[3])));
}

MOESPEC_INLINE Ints sum_short_pairs(Shorts values) {
  return (as<Ints>(as<Words>(values) << 16) >> 16) + (as<Ints>(values) >> 16);
}

// An 8-bit code times an activation fits 16 bits.
MOESPEC_INLINE Ints dot_short_pairs(Ints codes, Ints row) {
  return sum_short_pairs(as<Shorts>(codes) * as<Shorts>(row));
}

MOESPEC_INLINE Shorts dot_byte_pairs(Ints codes, Ints row) {
  const Shorts even = as<Shorts>(as<UnsignedShorts>(row) << 8) >> 8;
  return (as<Shorts>(codes) & 0xff) * even + (as<Shorts>(codes) >> 8) * (as<Shorts>(row) >> 8);
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"
#include "microkernels/shared/plain_integers.h"

void moespec::install_portable(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<ShortPairs, NibbleQuads>(table);
}
