// What the three AVX-512 paths share.
#pragma once

#if defined(MOESPEC_EMULATE_AVX512)
#include "emulated_avx512.h"
#else
// GCC 12 warns about the deliberately undefined values in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define MOESPEC_LANES 16
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

constexpr int kTileVectors = 4;

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

template <class Vector>
MOESPEC_INLINE void pin([[maybe_unused]] Vector& value) {
#if !defined(MOESPEC_EMULATE_AVX512)
  asm volatile("" : "+v"(value));
#endif
}

MOESPEC_INLINE __m256i load_half(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

MOESPEC_INLINE Ints load_bytes(const uint8_t* from) {
  return as<Ints>(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

MOESPEC_INLINE Ints load_shorts(const uint8_t* from) {
  return as<Ints>(_mm512_cvtepu16_epi32(load_half(from)));
}

MOESPEC_INLINE Floats load_float16(const uint8_t* from) { return _mm512_cvtph_ps(load_half(from)); }

MOESPEC_INLINE void store_float16(uint8_t* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOESPEC_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return as<Shorts>(_mm512_cvtepi8_epi16(load_half(from)));
}

MOESPEC_INLINE Shorts bytes_times_128(Ints bytes, int parity) {
  return as<Shorts>(as<UnsignedShorts>(bytes) << (parity ? 0 : 8)) >> 1;
}

MOESPEC_INLINE void widen_float16(Shorts values, Floats& first, Floats& second) {
  first = _mm512_cvtph_ps(_mm512_castsi512_si256(as<__m512i>(values)));
  second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(as<__m512i>(values), 1));
}

MOESPEC_INLINE void split_float16(Ints pairs, Floats& low, Floats& high) {
  const Shorts lows_first = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                             1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  widen_float16(as<Shorts>(_mm512_permutexvar_epi16(as<__m512i>(lows_first), as<__m512i>(pairs))), low, high);
}

MOESPEC_INLINE Ints e2m1_bytes(Ints nibbles) {
  return as<Ints>(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(kE2m1Bytes)), as<__m512i>(nibbles)));
}

MOESPEC_INLINE void interleave_words(Ints a, Ints b, Ints& low, Ints& high) {
  low = as<Ints>(_mm512_unpacklo_epi32(as<__m512i>(a), as<__m512i>(b)));
  high = as<Ints>(_mm512_unpackhi_epi32(as<__m512i>(a), as<__m512i>(b)));
}

MOESPEC_INLINE void interleave_pairs(Ints a, Ints b, Ints& low, Ints& high) {
  low = as<Ints>(_mm512_unpacklo_epi64(as<__m512i>(a), as<__m512i>(b)));
  high = as<Ints>(_mm512_unpackhi_epi64(as<__m512i>(a), as<__m512i>(b)));
}

MOESPEC_INLINE void sum_quads(Floats values, float (&sums)[4]) {
  const __m256 halves =
      _mm512_castps512_ps256(values) + as<__m256>(_mm512_extracti64x4_epi64(as<__m512i>(values), 1));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

// Each row is read by one load. Rows are often 4 KiB apart, and 16 such lines do not stay in the first cache.
MOESPEC_INLINE void load_transposed(const uint8_t* from, int64_t stride, Ints (&columns)[kLanes]) {
  // quarters[q][c] holds, in its 128-bit lane l, word 4l + c of rows 4q to 4q + 3.
  __m512i quarters[4][4];
  MOESPEC_UNROLL
  for (int q = 0; q < 4; ++q, from += 4 * stride) {
    const __m512i a = _mm512_loadu_si512(from), b = _mm512_loadu_si512(from + stride);
    const __m512i c = _mm512_loadu_si512(from + 2 * stride), d = _mm512_loadu_si512(from + 3 * stride);
    const __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    const __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    quarters[q][0] = _mm512_unpacklo_epi64(ab_low, cd_low);
    quarters[q][1] = _mm512_unpackhi_epi64(ab_low, cd_low);
    quarters[q][2] = _mm512_unpacklo_epi64(ab_high, cd_high);
    quarters[q][3] = _mm512_unpackhi_epi64(ab_high, cd_high);
  }
  constexpr int kEvenLanes = 0x88, kOddLanes = 0xdd;
  MOESPEC_UNROLL
  for (int c = 0; c < 4; ++c) {
    const __m512i upper_even = _mm512_shuffle_i32x4(quarters[0][c], quarters[1][c], kEvenLanes);
    const __m512i upper_odd = _mm512_shuffle_i32x4(quarters[0][c], quarters[1][c], kOddLanes);
    const __m512i lower_even = _mm512_shuffle_i32x4(quarters[2][c], quarters[3][c], kEvenLanes);
    const __m512i lower_odd = _mm512_shuffle_i32x4(quarters[2][c], quarters[3][c], kOddLanes);
    columns[c] = as<Ints>(_mm512_shuffle_i32x4(upper_even, lower_even, kEvenLanes));
    columns[c + 4] = as<Ints>(_mm512_shuffle_i32x4(upper_odd, lower_odd, kEvenLanes));
    columns[c + 8] = as<Ints>(_mm512_shuffle_i32x4(upper_even, lower_even, kOddLanes));
    columns[c + 12] = as<Ints>(_mm512_shuffle_i32x4(upper_odd, lower_odd, kOddLanes));
  }
}

}  // namespace
}  // namespace moespec
