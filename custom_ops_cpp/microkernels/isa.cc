#include "microkernels/isa.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "core/error.h"
#include "microkernels/attention/kernels.h"

#if defined(MOESPEC_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace moespec {
namespace {

struct Path {
  const char* name;
  bool supported;
  void (*install)(Microkernels&);
  void (*install_attention)(AttentionKernels&) = nullptr;
};

// From the plainest to the best. Each path needs all those before it, and replaces some or all of their
// kernels.
std::vector<Path> known_paths() {
  std::vector<Path> paths = {{"portable", true, install_portable, install_attention_portable}};
#if defined(MOESPEC_X86)
#if defined(MOESPEC_EMULATE_AVX512)
#define MOESPEC_HAS_AVX512(feature) true
#else
#define MOESPEC_HAS_AVX512(feature) __builtin_cpu_supports("avx512" feature)
#endif
  // These also ask whether the operating system saves the registers. No processor has AVX2 and FMA without
  // F16C.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && MOESPEC_HAS_AVX512("f") && MOESPEC_HAS_AVX512("bw") &&
                      MOESPEC_HAS_AVX512("dq") && MOESPEC_HAS_AVX512("vl");
  const bool vnni = avx512 && MOESPEC_HAS_AVX512("vnni");
  paths.push_back({"avx2", avx2, install_avx2, install_attention_avx2});
  paths.push_back({"avx512", avx512, install_avx512, install_attention_avx512});
  paths.push_back({"avx512_vnni", vnni, install_avx512_vnni});
  paths.push_back({"avx512_bf16", vnni && MOESPEC_HAS_AVX512("bf16"), install_avx512_bf16});
#elif defined(MOESPEC_ARM) && defined(__linux__)
  paths.push_back(
      {"neon_dot", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, install_neon_dot, install_attention_neon});
#elif defined(MOESPEC_ARM) && defined(__APPLE__)
  paths.push_back({"neon_dot", true, install_neon_dot, install_attention_neon});
#endif
  return paths;
}

struct Choice {
  const char* name;
  Microkernels table;
  AttentionKernels attention;
};

Choice choose() {
  const char* variable = std::getenv("MOESPEC_ISA");
  const std::string wanted = variable ? variable : "";
  Choice choice{};
  std::string available;
  for (const Path& path : known_paths()) {
    if (path.supported) {
      path.install(choice.table);
      if (path.install_attention) path.install_attention(choice.attention);
      choice.name = path.name;
      available += (available.empty() ? "" : ", ") + std::string(path.name);
    }
    if (wanted != path.name) continue;
    if (path.supported) return choice;
    fail("MOESPEC_ISA=", wanted, " needs instructions that this processor lacks; it can run: ", available);
  }
  if (!wanted.empty())
    fail("MOESPEC_ISA=", wanted, " is not a known instruction set; this processor can run: ", available);
  return choice;
}

const Choice& chosen() {
  static const Choice choice = choose();
  return choice;
}

}  // namespace

const Microkernels& microkernels() { return chosen().table; }

const AttentionKernels& attention_kernels() { return chosen().attention; }

const char* active_isa_name() { return chosen().name; }

}  // namespace moespec
