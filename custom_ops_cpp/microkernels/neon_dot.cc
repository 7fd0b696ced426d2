// 64-bit Arm with the dot product extension.
#include <arm_neon.h>

#define MOESPEC_LANES 4
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

constexpr int kTileVectors = 4;

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

template <class Vector>
MOESPEC_INLINE void pin(Vector& value) {
  asm volatile("" : "+w"(value));
}

MOESPEC_INLINE Ints load_bytes(const uint8_t* from) {
  return as<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

MOESPEC_INLINE Ints load_shorts(const uint8_t* from) {
  return as<Ints>(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))));
}

MOESPEC_INLINE Floats load_float16(const uint8_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

MOESPEC_INLINE void store_float16(uint8_t* to, Floats values) {
  vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

MOESPEC_INLINE void split_float16(Ints pairs, Floats& low, Floats& high) {
  low = vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(as<uint32x4_t>(pairs))));
  high = vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(as<uint32x4_t>(pairs), 16)));
}

MOESPEC_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return vmovl_s8(vreinterpret_s8_u8(vld1_u8(from)));
}

MOESPEC_INLINE Shorts bytes_times_128(Ints bytes, int parity) {
  return as<Shorts>(as<UnsignedShorts>(bytes) << (parity ? 0 : 8)) >> 1;
}

MOESPEC_INLINE void widen_float16(Shorts values, Floats& first, Floats& second) {
  first = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_s16(values)));
  second = vcvt_high_f32_f16(vreinterpretq_f16_s16(values));
}

MOESPEC_INLINE Ints e2m1_bytes(Ints nibbles) {
  return as<Ints>(vqtbl1q_u8(vld1q_u8(kE2m1Bytes), as<uint8x16_t>(nibbles)));
}

MOESPEC_INLINE void interleave_words(Ints a, Ints b, Ints& low, Ints& high) {
  low = vzip1q_s32(a, b);
  high = vzip2q_s32(a, b);
}

MOESPEC_INLINE void interleave_pairs(Ints a, Ints b, Ints& low, Ints& high) {
  low = as<Ints>(vzip1q_s64(as<int64x2_t>(a), as<int64x2_t>(b)));
  high = as<Ints>(vzip2q_s64(as<int64x2_t>(a), as<int64x2_t>(b)));
}

MOESPEC_INLINE void sum_quads(Floats values, float (&sums)[4]) { store(sums, values); }

MOESPEC_INLINE void load_transposed(const uint8_t* from, int64_t stride, Ints (&columns)[kLanes]) {
  const Ints a = load<Ints>(from), b = load<Ints>(from + stride);
  const Ints c = load<Ints>(from + 2 * stride), d = load<Ints>(from + 3 * stride);
  const int64x2_t ab_even = as<int64x2_t>(vtrn1q_s32(a, b)), ab_odd = as<int64x2_t>(vtrn2q_s32(a, b));
  const int64x2_t cd_even = as<int64x2_t>(vtrn1q_s32(c, d)), cd_odd = as<int64x2_t>(vtrn2q_s32(c, d));
  columns[0] = as<Ints>(vtrn1q_s64(ab_even, cd_even));
  columns[1] = as<Ints>(vtrn1q_s64(ab_odd, cd_odd));
  columns[2] = as<Ints>(vtrn2q_s64(ab_even, cd_even));
  columns[3] = as<Ints>(vtrn2q_s64(ab_odd, cd_odd));
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"

namespace moespec {
namespace {

struct SignedByteQuads : IntegerArithmetic {
  static constexpr bool kSignedCodes = true;
  static MOESPEC_INLINE Ints step(Ints sum, Ints codes, Ints row) {
    return vdotq_s32(sum, as<int8x16_t>(codes), as<int8x16_t>(row));
  }
};

}  // namespace

void install_neon_dot(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<SignedByteQuads, SignedByteQuads>(table);
}

}  // namespace moespec
