// Vector routines on one row of float32, float16 or bfloat16 values. Any thread may call them.
#pragma once

#include <cstdint>
#include <numeric>

#include "core/dtype.h"
#include "microkernels/isa.h"

namespace moespec {

inline FloatFormat format_of(DType dtype) {
  return dtype == DType::kFloat32   ? kFloat32Format
         : dtype == DType::kFloat16 ? kFloat16Format
                                    : kBFloat16Format;
}

inline const void* element_at(const void* data, DType dtype, int64_t index) {
  return static_cast<const char*>(data) + index * static_cast<int64_t>(size_of(dtype));
}

inline void* element_at(void* data, DType dtype, int64_t index) {
  return static_cast<char*>(data) + index * static_cast<int64_t>(size_of(dtype));
}

inline void widen_row(DType dtype, const void* from, float* to, int64_t count) {
  microkernels().rows.widen[format_of(dtype)](from, to, count);
}

// Rounds to nearest even.
inline void narrow_row(DType dtype, const float* from, void* to, int64_t count) {
  microkernels().rows.narrow[format_of(dtype)](from, to, count);
}

// sums += weight * row
inline void accumulate_row(DType dtype, const void* row, float weight, float* sums, int64_t count) {
  microkernels().rows.accumulate[format_of(dtype)](row, weight, sums, count);
}

// The sum of term(value) in float64, in several chains, which do not wait for each other.
template <class Term>
double sum_of(const float* row, int64_t count, const Term& term) {
  constexpr int64_t kChains = 8;
  double chains[kChains] = {}, rest = 0;
  int64_t index = 0;
  for (; index + kChains <= count; index += kChains) {
    for (int64_t chain = 0; chain < kChains; ++chain) chains[chain] += term(row[index + chain]);
  }
  for (; index < count; ++index) rest += term(row[index]);
  return std::accumulate(chains, chains + kChains, rest);
}

// In place. `alpha` is for silu, which is g sigmoid(alpha g).
inline void activate_row(Nonlinearity function, float* row, int64_t count, float alpha = 1.0f) {
  microkernels().rows.activate({function, alpha, 0.0f, 0.0f, false}, row, nullptr, row, count);
}

// Writes round(row / scale) with ties away from zero, and returns scale = max |row| / 127.
// A row with a non-finite value gets a non-finite scale.
inline float quantize_row(DType dtype, const void* row, int8_t* codes, int64_t count) {
  return microkernels().rows.quantize[format_of(dtype)](row, codes, count);
}

}  // namespace moespec
