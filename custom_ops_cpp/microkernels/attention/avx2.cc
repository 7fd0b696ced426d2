// Attention with AVX2 and FMA.
#include <immintrin.h>

#define MOESPEC_LANES 8
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

typedef float Quad __attribute__((vector_size(16)));

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// A tile takes every register. Left to itself, GCC moves the sums between them and spills some.
MOESPEC_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats result = sum;
  asm("vfmadd231ps %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
  sum = result;
}

MOESPEC_INLINE Ints load_codes(const int16_t* from) {
  return as<Ints>(_mm256_cvtepi16_epi32(load<__m128i>(from)));
}

MOESPEC_INLINE Floats add_pairs(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

MOESPEC_INLINE Quad add_lanes(Floats a, Floats b, Floats c, Floats d) {
  const Floats halves = add_pairs(add_pairs(a, b), add_pairs(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

}  // namespace
}  // namespace moespec

#include "microkernels/attention/install.h"

void moespec::install_attention_avx2(AttentionKernels& table) { install_attention(table); }
