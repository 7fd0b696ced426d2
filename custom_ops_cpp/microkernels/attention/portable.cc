// Attention in the compiler's own 128-bit vectors.
#define MOESPEC_LANES 4
#include "microkernels/shared/vector_types.h"

namespace moespec {
namespace {

using Quad = Floats;

MOESPEC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
MOESPEC_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum += a * b; }

MOESPEC_INLINE Ints load_codes(const int16_t* from) {
  typedef int16_t Codes __attribute__((vector_size(kVectorBytes / 2)));
  return __builtin_convertvector(load<Codes>(from), Ints);
}

MOESPEC_INLINE Floats add_pairs(Floats a, Floats b) {
  return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
}

MOESPEC_INLINE Quad add_lanes(Floats a, Floats b, Floats c, Floats d) {
  return add_pairs(add_pairs(a, b), add_pairs(c, d));
}

}  // namespace
}  // namespace moespec

#include "microkernels/attention/install.h"

void moespec::install_attention_portable(AttentionKernels& table) { install_attention(table); }
