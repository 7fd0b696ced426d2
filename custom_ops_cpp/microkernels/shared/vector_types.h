// The vector types that the shared kernel bodies are written in. Define MOESPEC_LANES first.
//
// Everything under shared/ has internal linkage and calls no inline function of the standard library, so code
// compiled for one instruction set can never stand in for another's.
#pragma once

#include <cstdint>

#include "microkernels/microkernels.h"

#define MOESPEC_INLINE inline __attribute__((always_inline))
#define MOESPEC_UNROLL _Pragma("GCC unroll 24")

namespace moespec {
namespace {

constexpr int kLanes = MOESPEC_LANES;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kLineBytes = 64;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(kVectorBytes)));
typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));  // 16 bits a lane

template <class T>
MOESPEC_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MOESPEC_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Hides where a pointer or an offset came from. The compiler then addresses from it, where it would otherwise
// keep the many addresses and values of an unrolled loop for reuse, in registers that it does not have.
template <class T>
MOESPEC_INLINE T afresh(T place) {
  asm volatile("" : "+r"(place));
  return place;
}

// Makes the compiler load again what it would otherwise keep, or spill.
MOESPEC_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

// For values that do not fit the registers, where the compiler would spill others in their place.
template <class T>
MOESPEC_INLINE void keep_in_memory(T& values) {
  asm volatile("" : "+m"(values));
}

// The same bits as another vector type.
template <class To, class From>
MOESPEC_INLINE To as(From value) {
  return reinterpret_cast<To>(value);
}

MOESPEC_INLINE Floats splat(float value) { return value - Floats{}; }
MOESPEC_INLINE Ints splat(int32_t value) { return value - Ints{}; }
MOESPEC_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

MOESPEC_INLINE Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }
MOESPEC_INLINE Floats magnitude_of(Floats values) { return as<Floats>(as<Ints>(values) & INT32_MAX); }
MOESPEC_INLINE Floats with_sign_of(Floats signs, Floats magnitudes) {
  return as<Floats>((as<Ints>(signs) & INT32_MIN) | as<Ints>(magnitudes));
}

MOESPEC_INLINE Ints lane_numbers() {
  Ints lanes;
  MOESPEC_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace
}  // namespace moespec
