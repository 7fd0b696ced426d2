// Attention on 64-bit Arm.
#include <arm_neon.h>

#define MOESPEC_LANES 4
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

using Quad = Floats;

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
MOESPEC_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = vfmaq_f32(sum, a, b); }
MOESPEC_INLINE Ints load_codes(const int16_t* from) { return vmovl_s16(vld1_s16(from)); }

MOESPEC_INLINE Quad add_lanes(Floats a, Floats b, Floats c, Floats d) {
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

}  // namespace
}  // namespace moespec

#include "microkernels/attention/install.h"

void moespec::install_attention_neon(AttentionKernels& table) { install_attention(table); }
