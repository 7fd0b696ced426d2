// In place of the AVX-512 files. A processor that would choose them keeps the AVX2 kernels.
#include "microkernels/attention/kernels.h"
#include "microkernels/microkernels.h"

namespace moespec {

void install_avx512(Microkernels&) {}
void install_avx512_vnni(Microkernels&) {}
void install_avx512_bf16(Microkernels&) {}
void install_attention_avx512(AttentionKernels&) {}

}  // namespace moespec
