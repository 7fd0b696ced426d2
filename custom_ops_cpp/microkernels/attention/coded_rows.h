// Keys and values as 16-bit integers with a scale. The including file defines load_codes.
#pragma once

#include "microkernels/attention/softmax.h"

namespace moespec {
namespace {

static_assert(kWidthStep % kLanes == 0);

MOESPEC_INLINE float scale_of(const int16_t* row, int64_t width) {
  const uint32_t bits = uint32_t{static_cast<uint16_t>(row[width])} << 16;
  return load<float>(&bits);
}

inline void encode(const float* vector, int64_t width, int16_t* row) {
  // As integers, magnitudes keep their order, and an infinity or a NaN comes last.
  Ints peaks = {};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Ints bits = as<Ints>(magnitude_of(load<Floats>(vector + at)));
    peaks = bits > peaks ? bits : peaks;
  }
  int32_t peak = (127 - 110) << 23;  // The least for which the scale and its inverse are normal numbers.
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  const float least_scale = load<float>(&peak) / INT16_MAX;
  const bool is_finite = peak < 0x7f800000;
  row[width] = static_cast<int16_t>(is_finite ? (load<uint32_t>(&least_scale) + 0xffff) >> 16 : 0x7fc0);

  typedef int16_t Codes __attribute__((vector_size(kVectorBytes / 2)));
  const float inverse = 1.0f / scale_of(row, width);
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats shifted = multiply_add(load<Floats>(vector + at), splat(inverse), splat(kIntegerShift));
    store(row + at, is_finite ? __builtin_convertvector(as<Ints>(shifted), Codes) : Codes{});
  }
}

inline void decode(const int16_t* rows, int64_t count, int64_t width, float* vectors) {
  for (; count > 0; --count, rows += width + 1, vectors += width) {
    const float scale = scale_of(rows, width);
    for (int64_t at = 0; at < width; at += kLanes)
      store(vectors + at, to_floats(load_codes(rows + at)) * scale);
  }
}

inline void install_coded_rows(AttentionKernels& table) {
  table.encode = encode;
  table.decode = decode;
}

}  // namespace
}  // namespace moespec
