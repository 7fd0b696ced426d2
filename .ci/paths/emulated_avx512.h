// The AVX-512 intrinsics on a processor that has only AVX2. SIMDe supplies all but four conversions.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // Inlined into unrolled kernels, it takes minutes to compile.
#include <simde/x86/avx512.h>

// SIMDe 0.7.4 gives this alias the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

namespace emulated {
namespace {

inline __m512i joined(__m256i low, __m256i high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

inline __m512i widen_bytes(__m128i bytes) {
  return joined(_mm256_cvtepu8_epi32(bytes), _mm256_cvtepu8_epi32(_mm_srli_si128(bytes, 8)));
}

inline __m512i widen_shorts(__m256i shorts) {
  return joined(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(shorts)),
                _mm256_cvtepu16_epi32(_mm256_extracti128_si256(shorts, 1)));
}

inline __m512 widen_halves(__m256i halves) {
  return _mm512_castsi512_ps(
      joined(_mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))),
             _mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)))));
}

template <int kRounding>
__m256i narrow_to_halves(__m512 values) {
  const __m256 high = _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(values), 1));
  return _mm256_set_m128i(_mm256_cvtps_ph(high, kRounding),
                          _mm256_cvtps_ph(_mm512_castps512_ps256(values), kRounding));
}

}  // namespace
}  // namespace emulated

#define _mm512_cvtepu8_epi32 emulated::widen_bytes
#define _mm512_cvtepu16_epi32 emulated::widen_shorts
#define _mm512_cvtph_ps emulated::widen_halves
#define _mm512_cvtps_ph(values, rounding) emulated::narrow_to_halves<rounding>(values)
