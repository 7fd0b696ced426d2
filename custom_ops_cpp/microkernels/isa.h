// Picks the microkernels, once a process: the best that the processor runs, or those that MOESPEC_ISA names.
// These functions throw Error if MOESPEC_ISA is unknown or the processor lacks its instructions.
#pragma once

#include "microkernels/microkernels.h"

namespace moespec {

const Microkernels& microkernels();

struct AttentionKernels;
const AttentionKernels& attention_kernels();

// "portable", "neon_dot", "avx2", "avx512", "avx512_vnni" or "avx512_bf16".
const char* active_isa_name();

}  // namespace moespec
