// AVX-512 with four byte products a lane.
#include "microkernels/avx512_vectors.h"
#include "microkernels/shared/install.h"

namespace moespec {
namespace {

struct ByteQuads : IntegerArithmetic {
  static MOESPEC_INLINE Ints step(Ints sum, Ints codes, Ints row) {
    return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(codes), as<__m512i>(row)));
  }
};

}  // namespace

void install_avx512_vnni(Microkernels& table) { install_integer_kernels<ByteQuads, ByteQuads>(table); }

}  // namespace moespec
