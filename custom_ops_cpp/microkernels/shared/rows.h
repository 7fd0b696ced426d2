// Conversions, sums and quantisation of one row.
#pragma once

#include "microkernels/microkernels.h"

namespace moespec {
namespace {

struct Float32Values {
  static constexpr int kBytes = 4;
  static MOESPEC_INLINE Floats read(const uint8_t* from) { return load<Floats>(from); }
  static MOESPEC_INLINE void write(uint8_t* to, Floats values) { store(to, values); }
};

struct Float16Values {
  static constexpr int kBytes = 2;
  static MOESPEC_INLINE Floats read(const uint8_t* from) { return load_float16(from); }
  static MOESPEC_INLINE void write(uint8_t* to, Floats values) { store_float16(to, values); }
};

struct BFloat16Values {
  static constexpr int kBytes = 2;
  static MOESPEC_INLINE Floats read(const uint8_t* from) {
    return as<Floats>(as<Words>(load_shorts(from)) << 16);
  }
  static MOESPEC_INLINE void write(uint8_t* to, Floats values) {
    const Words bits = as<Words>(values);
    const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    store(to, __builtin_convertvector(rounded >> 16, Halves));
  }
};

// Reads `lanes` values, and zeros after them.
template <class Values = Float32Values>
MOESPEC_INLINE Floats read(const void* row, int64_t index, int64_t lanes) {
  const uint8_t* from = static_cast<const uint8_t*>(row) + index * Values::kBytes;
  if (lanes == kLanes) return Values::read(from);
  uint8_t padded[kVectorBytes] = {};
  __builtin_memcpy(padded, from, static_cast<size_t>(lanes) * Values::kBytes);
  return Values::read(padded);
}

template <class Values = Float32Values>
MOESPEC_INLINE void write(void* row, int64_t index, int64_t lanes, Floats values) {
  uint8_t* to = static_cast<uint8_t*>(row) + index * Values::kBytes;
  if (lanes == kLanes) return Values::write(to, values);
  uint8_t padded[kVectorBytes];
  Values::write(padded, values);
  __builtin_memcpy(to, padded, static_cast<size_t>(lanes) * Values::kBytes);
}

// Calls body(index, lanes). A row's tail goes through the same vector code, so it rounds as the rest does.
template <class Body>
MOESPEC_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, kLanes);
  if (index < count) body(index, (count - index) % kLanes);
}

#define MOESPEC_VECTOR_BODY [&](int64_t i, int64_t lanes) __attribute__((always_inline))

template <class Values>
void widen(const void* from, float* to, int64_t count) {
  for_each_vector(count, MOESPEC_VECTOR_BODY { write(to, i, lanes, read<Values>(from, i, lanes)); });
}

template <class Values>
void narrow(const float* from, void* to, int64_t count) {
  for_each_vector(count, MOESPEC_VECTOR_BODY { write<Values>(to, i, lanes, read(from, i, lanes)); });
}

template <class Values>
void accumulate(const void* row, float weight, float* sums, int64_t count) {
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        write(sums, i, lanes, multiply_add(read<Values>(row, i, lanes), splat(weight), read(sums, i, lanes)));
      });
}

inline void scale_and_shift(float* row, float scale, const float* bias, int64_t count) {
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        write(row, i, lanes,
              multiply_add(read(row, i, lanes), splat(scale), bias ? read(bias, i, lanes) : Floats{}));
      });
}

// Magnitudes are compared as integers, which puts NaN above everything instead of losing it.
template <class Values>
MOESPEC_INLINE float largest_magnitude(const void* row, int64_t count) {
  Ints peaks{};
  for_each_vector(
      count, MOESPEC_VECTOR_BODY {
        const Ints magnitudes = as<Ints>(read<Values>(row, i, lanes)) & INT32_MAX;
        peaks = magnitudes > peaks ? magnitudes : peaks;
      });
  typedef int32_t Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4], best{};
  store(quads, peaks);
  MOESPEC_UNROLL
  for (const Quad& quad : quads) best = quad > best ? quad : best;
  const auto peak = static_cast<int32_t>(larger(larger(best[0], best[1]), larger(best[2], best[3])));
  return load<float>(&peak);
}

// A power of two that keeps 127 / peak finite and peak / 127 normal.
MOESPEC_INLINE float boost_for(float peak) { return peak < 0x1p-64f ? 0x1p64f : 1.0f; }

constexpr float kRoundingShift = 0x1.8p23f;  // Adding it leaves the nearest integer in a float's low bits.
constexpr float kLargestFloat = 0x1.fffffep127f;

template <class Values>
float quantize(const void* row, int8_t* codes, int64_t count) {
  const float peak = largest_magnitude<Values>(row, count);
  if (!(peak > 0.0f && peak <= kLargestFloat)) {
    __builtin_memset(codes, 0, static_cast<size_t>(count));
    return peak;
  }
  const float boost = boost_for(peak), step = peak * boost / 127.0f;
  constexpr int64_t kPiece = 256;
  int32_t wide[kPiece];
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t piece = smaller(kPiece, count - first);
    for_each_vector(
        piece, MOESPEC_VECTOR_BODY {
          const Floats quotient = read<Values>(row, first + i, lanes) * boost / step;
          // The float just below a half, so that only a true tie is carried to the next integer.
          const Floats half = with_sign_of(quotient, splat(0x1.fffffep-2f));
          store(wide + i, truncated(quotient + half));
        });
    for (int64_t i = 0; i < piece; ++i) codes[first + i] = static_cast<int8_t>(wide[i]);
  }
  return peak / 127.0f;
}

}  // namespace
}  // namespace moespec
