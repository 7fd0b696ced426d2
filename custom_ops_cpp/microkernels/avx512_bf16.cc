// AVX-512 with two bfloat16 products a lane, accumulated in float32.
#include "microkernels/avx512_vectors.h"
#include "microkernels/shared/install.h"

namespace moespec {
namespace {

struct BFloat16Pairs {
  static MOESPEC_INLINE Floats step(Floats sum, Ints weights, Ints row) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(weights), as<__m512bh>(row));
  }
};

struct BFloat16AsPairs : Decoder<BFloat16Pairs, 16, 1> {
  static MOESPEC_INLINE void decode(Ints word, const Block&, Ints (&steps)[kSteps]) { steps[0] = word; }
  static void write_row(const float* row, int64_t count, uint8_t* to) {
    narrow<BFloat16Values>(row, to, count);
  }
};

}  // namespace

void install_avx512_bf16(Microkernels& table) {
  table.products[kBFloat16Weights] = product_kernels<BFloat16AsPairs>();
}

}  // namespace moespec
