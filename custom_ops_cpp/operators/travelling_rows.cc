#include "operators/travelling_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators/engine/rows.h"

namespace moespec {
namespace {

constexpr float kLargestLevel = 448.0f;

int32_t bits_of(float value) { return bit_cast<int32_t>(value); }
float float_of(int32_t bits) { return bit_cast<float>(bits); }

// The scale that `coarsen` takes, so that a row arrives with the bits that it would give. NaN if a value is
// not finite.
float scale_of(const float* values, int64_t count, bool is_power_of_two) {
  constexpr int32_t kMagnitude = 0x7fffffff, kExponent = 0x7f800000, kMantissa = 0x7fffff;
  int32_t peak = 0;
  for (int64_t index = 0; index < count; ++index) peak = std::max(peak, bits_of(values[index]) & kMagnitude);
  if (peak >= kExponent) return NAN;
  const float ratio = std::max(float_of(peak) / kLargestLevel, 0x1p-126f);
  return is_power_of_two ? float_of((bits_of(ratio) + kMantissa) & kExponent) : ratio;
}

// Of a value that is one of E4M3's levels.
uint8_t code_of(float level) {
  constexpr float kSmallestNormal = 0x1p-6f;
  // A subnormal level plus the smallest normal one has the level's own mantissa, and the exponent 1.
  const bool is_subnormal = std::fabs(level) < kSmallestNormal;
  const int32_t bits = bits_of(std::fabs(level) + (is_subnormal ? kSmallestNormal : 0.0f));
  return static_cast<uint8_t>(((bits >> 20) - 8 * (127 - 7 + is_subnormal)) |
                              (bits_of(level) < 0 ? 0x80 : 0));
}

}  // namespace

bool TravellingRows::can_encode(std::string_view scheme) {
  return scheme == "fp8_token" || scheme == "fp8_block" || scheme == "fp8_block_pow2";
}

TravellingRows::TravellingRows(DType dtype, int64_t width, std::string_view scheme)
    : dtype_(dtype), width_(width), has_powers_of_two_(scheme == "fp8_block_pow2") {
  if (can_encode(scheme)) block_ = scheme == "fp8_token" ? width : 128;
}

int64_t TravellingRows::bytes() const {
  return are_codes() ? blocks() * int64_t{sizeof(float)} + width_
                     : width_ * static_cast<int64_t>(size_of(dtype_));
}

void TravellingRows::pack(const void* row, std::byte* packed, float* buffer) const {
  if (!are_codes()) return void(std::memcpy(packed, row, bytes()));
  float* scales = reinterpret_cast<float*>(packed);
  uint8_t* codes = reinterpret_cast<uint8_t*>(scales + blocks());
  const int64_t width = width_;
  widen_row(dtype_, row, buffer, width);
  for (int64_t first = 0; first < width; first += block_) {
    const int64_t end = std::min(first + block_, width);
    const float scale = *scales++ = scale_of(buffer + first, end - first, has_powers_of_two_);
    if (std::isnan(scale)) {
      std::fill(buffer + first, buffer + end, 0.0f);
    } else {
      for (int64_t index = first; index < end; ++index) buffer[index] /= scale;
    }
  }
  microkernels().rows.coarsen({kStoredE4m3, 0, ScaleRule::kOne}, 1.0f, buffer, width);
  std::transform(buffer, buffer + width, codes, [](float level) { return code_of(level); });
}

void TravellingRows::unpack(const std::byte* packed, void* row) const {
  if (!are_codes()) return void(std::memcpy(row, packed, bytes()));
  const float* scales = reinterpret_cast<const float*>(packed);
  const uint8_t* codes = reinterpret_cast<const uint8_t*>(scales + blocks());
  for (int64_t first = 0; first < width_; first += block_) {
    microkernels().rows.decode[kStoredE4m3](codes + first, *scales++, static_cast<float*>(row) + first,
                                            std::min(block_, width_ - first));
  }
}

}  // namespace moespec
