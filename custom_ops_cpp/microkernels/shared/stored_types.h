// The small types that scales and codes are stored in, and the schemes that round activations to them.
#pragma once

#include "microkernels/shared/activations.h"

namespace moespec {
namespace {

// E4M3's bits in a float16 stand for this fraction of the code's level, subnormals included.
constexpr float kE4m3InFloat16 = 1.0f / 256;

// From signed bytes shifted left by 7, which leaves a second sign in the exponent's top bit. The carry out of
// a NaN code, and of no other, sets that bit.
MOESPEC_INLINE Shorts e4m3_as_float16(UnsignedShorts shifted) {
  return as<Shorts>(shifted ^ ((shifted + 0x80) & 0x4000));
}

MOESPEC_INLINE Shorts load_e4m3(const uint8_t* from) {
  return e4m3_as_float16(as<UnsignedShorts>(load_signed_bytes(from)) << 7);
}

// Each of these types reads two vectors at a time.
template <class Values>
struct TwoVectorsOf {
  static constexpr int kBytes = Values::kBytes;
  static MOESPEC_INLINE void read(const uint8_t* from, Floats& first, Floats& second) {
    first = Values::read(from);
    second = Values::read(from + kLanes * kBytes);
  }
};

template <bool kSigned>
struct E4m3Values {
  static constexpr int kBytes = 1;
  static MOESPEC_INLINE void read(const uint8_t* from, Floats& first, Floats& second) {
    const Shorts halves = load_e4m3(from);
    widen_float16(kSigned ? halves : halves | halves >> 15, first, second);  // All ones is a NaN.
    first *= 1 / kE4m3InFloat16;
    second *= 1 / kE4m3InFloat16;
  }
};

struct E8m0Values {
  static constexpr int kBytes = 1;
  static MOESPEC_INLINE Floats read(const uint8_t* from) {
    // The top bit of the mantissa makes the first exponent 2^-127, and the last one NaN.
    const Ints exponents = load_bytes(from);
    return as<Floats>(exponents << 23 | (((exponents == 0) | (exponents == 255)) & 1 << 22));
  }
};

template <int kOffset>
struct ByteValues {
  static constexpr int kBytes = 1;
  static MOESPEC_INLINE Floats read(const uint8_t* from) { return to_floats(load_bytes(from) - kOffset); }
};

template <class Type>
void decode_stored(const void* stored, float factor, float* to, int64_t count) {
  const auto decode = [&](const uint8_t* from, float* into) __attribute__((always_inline)) {
    Floats first, second;
    Type::read(from, first, second);
    store(into, first * factor);
    store(into + kLanes, second * factor);
  };
  const uint8_t* from = static_cast<const uint8_t*>(stored);
  for (; count >= 2 * kLanes; count -= 2 * kLanes, from += 2 * kLanes * Type::kBytes, to += 2 * kLanes)
    decode(from, to);
  if (count == 0) return;
  uint8_t padded[2 * kLanes * Type::kBytes] = {};
  float values[2 * kLanes];
  __builtin_memcpy(padded, from, static_cast<size_t>(count) * Type::kBytes);
  decode(padded, values);
  __builtin_memcpy(to, values, static_cast<size_t>(count) * sizeof(float));
}

// Only rows are decoded so, once each. Weights have a decoder.
inline void decode_stored_e2m1(const void* stored, float factor, float* to, int64_t count) {
  float levels[16];
  for (int code = 0; code < 16; ++code)
    levels[code] = static_cast<float>(kE2m1Bytes[code] - kE2m1Bytes[0]) / 2 * factor;
  const uint8_t* from = static_cast<const uint8_t*>(stored);
  for (int64_t byte = 0; byte < count / 2; byte = afresh(byte + 1)) {
    to[2 * byte] = levels[from[byte] & 15];
    to[2 * byte + 1] = levels[from[byte] >> 4];
  }
}

struct Levels {
  float largest, smallest_normal;
  float shift;  // Times a power of two, it gives a float32 whose neighbours are as far apart as the levels
                // there.
};

constexpr Levels kE4m3Levels{448.0f, 0x1p-6f, 0x1p20f}, kE2m1Levels{6.0f, 1.0f, 0x1p22f};
constexpr int32_t kExponentBits = 0x7f800000;

// Saturates, and sends a tie to the even code.
MOESPEC_INLINE Floats nearest_level(Floats values, const Levels& levels) {
  const Floats magnitudes = at_most(magnitude_of(values), levels.largest);
  const Floats shift =
      at_least(as<Floats>(as<Ints>(magnitudes) & kExponentBits), levels.smallest_normal) * levels.shift;
  return with_sign_of(values, magnitudes + shift - shift);
}

// `ratio` is the block's peak over the largest level. A floor on it is legal, and keeps the scale normal.
MOESPEC_INLINE float block_scale(ScaleRule rule, float ratio) {
  if (rule == ScaleRule::kOne) return 1.0f;
  if (rule == ScaleRule::kE4m3) return nearest_level(splat(ratio), kE4m3Levels)[0];
  ratio = ratio > 0x1p-126f ? ratio : 0x1p-126f;
  const int32_t rounded_up = (load<int32_t>(&ratio) + 0x7fffff) & kExponentBits;
  return rule == ScaleRule::kUp ? load<float>(&rounded_up) : ratio;
}

inline void coarsen(const Quantizer& quantizer, float calibrated_scale, float* row, int64_t count) {
  const Levels levels = quantizer.codes == kStoredE2m1 ? kE2m1Levels : kE4m3Levels;
  const int64_t block = quantizer.block ? quantizer.block : count;
  for (; count > 0; count -= block, row += block) {
    const int64_t length = smaller(block, count);
    const float peak = largest_magnitude<Float32Values>(row, length);
    const float scale =
        peak <= kLargestFloat
            ? block_scale(quantizer.rule, peak / (levels.largest * calibrated_scale)) * calibrated_scale
            : __builtin_nanf("");
    const float divisor = scale == 0.0f ? 1.0f : scale;
    for_each_vector(
        length, MOESPEC_VECTOR_BODY {
          write(row, i, lanes, nearest_level(read(row, i, lanes) / divisor, levels) * scale);
        });
  }
}

}  // namespace
}  // namespace moespec
