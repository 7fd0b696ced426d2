// AVX2 with FMA and F16C.
#include <immintrin.h>

#define MOESPEC_LANES 8
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

constexpr int kTileVectors = 2;

// Left to itself, GCC moves sums between registers and spills some. Clang does not, and would spill an
// operand that may be in memory.
#if defined(__clang__)
MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
#else
MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "xm"(b));
  return sum;
}
#endif

MOESPEC_INLINE UnsignedShorts add_shorts(UnsignedShorts sum, UnsignedShorts values) {
  asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(values));
  return sum;
}

MOESPEC_INLINE Ints add_ints(Ints sum, Ints values) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(values));
  return sum;
}

template <class Vector>
MOESPEC_INLINE void pin(Vector& value) {
  asm volatile("" : "+x"(value));
}

MOESPEC_INLINE Ints load_bytes(const uint8_t* from) {
  return as<Ints>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

MOESPEC_INLINE __m128i load_half(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

MOESPEC_INLINE Ints load_shorts(const uint8_t* from) {
  return as<Ints>(_mm256_cvtepu16_epi32(load_half(from)));
}

MOESPEC_INLINE Floats load_float16(const uint8_t* from) { return _mm256_cvtph_ps(load_half(from)); }

MOESPEC_INLINE void store_float16(uint8_t* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

MOESPEC_INLINE Shorts load_signed_bytes(const uint8_t* from) {
  return as<Shorts>(_mm256_cvtepi8_epi16(load_half(from)));
}

// Not by shifts, which on a Zen 2 wait for the same unit as float16's conversions.
MOESPEC_INLINE Shorts bytes_times_128(Ints bytes, int parity) {
  return as<Shorts>(_mm256_maddubs_epi16(_mm256_set1_epi16(parity ? INT16_MIN : 128), as<__m256i>(bytes)));
}

MOESPEC_INLINE void widen_float16(Shorts values, Floats& first, Floats& second) {
  first = _mm256_cvtph_ps(_mm256_castsi256_si128(as<__m256i>(values)));
  second = _mm256_cvtph_ps(_mm256_extracti128_si256(as<__m256i>(values), 1));
}

MOESPEC_INLINE void split_float16(Ints pairs, Floats& low, Floats& high) {
  const __m256i lows_first = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                              0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(as<__m256i>(pairs), lows_first), 0xd8);
  widen_float16(as<Shorts>(sorted), low, high);
}

MOESPEC_INLINE Ints e2m1_bytes(Ints nibbles) {
  return as<Ints>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(kE2m1Bytes)), as<__m256i>(nibbles)));
}

// The loads put rows r and r + 4 side by side, which leaves only shuffles within 128 bits.
MOESPEC_INLINE void load_transposed(const uint8_t* from, int64_t stride, Ints (&columns)[kLanes]) {
  MOESPEC_UNROLL
  for (int first = 0; first < kLanes; first += 4) {
    __m256i rows[4];
    MOESPEC_UNROLL
    for (int r = 0; r < 4; ++r) {
      const uint8_t* at = from + r * stride + 4 * first;
      rows[r] = _mm256_inserti128_si256(_mm256_castsi128_si256(load_half(at)), load_half(at + 4 * stride), 1);
    }
    const __m256i ab_low = _mm256_unpacklo_epi32(rows[0], rows[1]);
    const __m256i ab_high = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i cd_low = _mm256_unpacklo_epi32(rows[2], rows[3]);
    const __m256i cd_high = _mm256_unpackhi_epi32(rows[2], rows[3]);
    columns[first] = as<Ints>(_mm256_unpacklo_epi64(ab_low, cd_low));
    columns[first + 1] = as<Ints>(_mm256_unpackhi_epi64(ab_low, cd_low));
    columns[first + 2] = as<Ints>(_mm256_unpacklo_epi64(ab_high, cd_high));
    columns[first + 3] = as<Ints>(_mm256_unpackhi_epi64(ab_high, cd_high));
  }
}

MOESPEC_INLINE void interleave_words(Ints a, Ints b, Ints& low, Ints& high) {
  low = as<Ints>(_mm256_unpacklo_epi32(as<__m256i>(a), as<__m256i>(b)));
  high = as<Ints>(_mm256_unpackhi_epi32(as<__m256i>(a), as<__m256i>(b)));
}

MOESPEC_INLINE void interleave_pairs(Ints a, Ints b, Ints& low, Ints& high) {
  low = as<Ints>(_mm256_unpacklo_epi64(as<__m256i>(a), as<__m256i>(b)));
  high = as<Ints>(_mm256_unpackhi_epi64(as<__m256i>(a), as<__m256i>(b)));
}

MOESPEC_INLINE void sum_quads(Floats values, float (&sums)[4]) {
  _mm_storeu_ps(sums, _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1));
}

MOESPEC_INLINE UnsignedShorts dot_byte_pairs(Ints codes, Ints row) {
  return as<UnsignedShorts>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(row)));
}

MOESPEC_INLINE Ints dot_short_pairs(Ints codes, Ints row) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(codes), as<__m256i>(row)));
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"
#include "microkernels/shared/integers/plain.h"

void moespec::install_avx2(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<CrossedShortPairs, NibbleQuads>(table);
}
