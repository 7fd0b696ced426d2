// AVX-512 F, BW, DQ and VL, as on Skylake servers.
#include "microkernels/avx512_vectors.h"

namespace moespec {
namespace {

MOESPEC_INLINE Ints dot_short_pairs(Ints codes, Ints row) {
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(codes), as<__m512i>(row)));
}

MOESPEC_INLINE Shorts dot_byte_pairs(Ints codes, Ints row) {
  return as<Shorts>(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(row)));
}

MOESPEC_INLINE Ints sum_short_pairs(Shorts values) {
  return dot_short_pairs(as<Ints>(values), splat(0x10001));
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"
#include "microkernels/shared/plain_integers.h"

void moespec::install_avx512(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<ShortPairs, NibbleQuads>(table);
}
