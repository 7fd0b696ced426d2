// The two 16-bit storage types. Conversions are scalar and portable, and round to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

namespace moespec {

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffffu) > 0x7f800000u;
    const uint32_t rounded = word + 0x7fffu + ((word >> 16) & 1u);
    bits = static_cast<uint16_t>((is_nan ? word | 0x400000u : rounded) >> 16);
  }
  explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffffu;
    uint32_t half;
    if (magnitude >= 0x47800000u) {  // 65536 and above, infinity, NaN
      half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    } else if (magnitude < 0x38800000u) {
      // Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
      half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
    } else {
      half = (magnitude - kRebias + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
    }
    bits = static_cast<uint16_t>(half | ((word >> 16) & 0x8000u));
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fffu;
    uint32_t word = (magnitude << 13) + kRebias;
    if (magnitude >= 0x7c00u) word += kRebias;  // infinity, NaN
    if (magnitude < 0x400u) word = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return bit_cast<float>(word | (uint32_t{bits} & 0x8000u) << 16);
  }

 private:
  static constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;
};

}  // namespace moespec
