// Attention with AVX-512, for many queries. A few wait for memory, and keep the AVX2 kernels.
#include "microkernels/avx512_vectors.h"

namespace moespec {
namespace {

MOESPEC_INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = multiply_add(a, b, sum); }

}  // namespace
}  // namespace moespec

#include "microkernels/attention/many_queries.h"
#include "microkernels/recurrence/strips.h"

void moespec::install_attention_avx512(AttentionKernels& table) {
  install_many_queries(table);
  table.recur = recurrence::recur;
}
