// AVX-512 F, BW, DQ and VL, as on Skylake servers.
#include "microkernels/avx512_vectors.h"

namespace moespec {
namespace {

MOESPEC_INLINE Ints dot_short_pairs(Ints codes, Ints row) {
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(codes), as<__m512i>(row)));
}

MOESPEC_INLINE Ints add_ints(Ints sum, Ints values) { return sum + values; }

MOESPEC_INLINE UnsignedShorts add_shorts(UnsignedShorts sum, UnsignedShorts values) { return sum + values; }

MOESPEC_INLINE UnsignedShorts dot_byte_pairs(Ints codes, Ints row) {
  return as<UnsignedShorts>(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(row)));
}

}  // namespace
}  // namespace moespec

#include "microkernels/shared/install.h"
#include "microkernels/shared/integers/plain.h"

void moespec::install_avx512(Microkernels& table) {
  install_float_kernels(table);
  install_integer_kernels<ShortPairs, NibbleQuads>(table);
}
