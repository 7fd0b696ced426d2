# One file an instruction set. Only that file gets the set's flags, and isa.cc picks among them at run time.
add_library(moespec_microkernels OBJECT isa.cc portable.cc attention/portable.cc)

# A product is fused with a sum where the source says so and nowhere else, so no compiler changes the bits.
target_compile_options(moespec_microkernels PRIVATE -ffp-contract=off)
# Lets a square root be one vector instruction.
target_compile_options(moespec_microkernels PRIVATE -fno-math-errno)
# The loops that matter are unrolled in the source. -O3 would unroll the rest, for twice the build time.
target_compile_options(moespec_microkernels PRIVATE -O2 -ftree-vectorize)

function(add_instruction_set source)
  target_sources(moespec_microkernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MOESPEC_TARGETS_X86)
check_cxx_symbol_exists(__aarch64__ "" MOESPEC_TARGETS_ARM)

if(MOESPEC_TARGETS_X86)
  target_compile_definitions(moespec_microkernels PRIVATE MOESPEC_X86)
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(vnni -mavx512vnni)
  set(bf16 -mavx512bf16)
  # For checks only: a folder with emulated_avx512.h, which spells the intrinsics in AVX2. See .ci/check-paths.
  if(MOESPEC_AVX512_EMULATION)
    target_compile_definitions(moespec_microkernels PRIVATE MOESPEC_EMULATE_AVX512)
    target_include_directories(moespec_microkernels SYSTEM PRIVATE ${MOESPEC_AVX512_EMULATION})
    set(avx512 ${avx2} -Wno-psabi -O1 -fno-tree-vectorize)
    unset(vnni)
    unset(bf16)
  endif()
  add_instruction_set(avx2.cc ${avx2})
  add_instruction_set(avx512.cc ${avx512})
  add_instruction_set(avx512_vnni.cc ${avx512} ${vnni})
  add_instruction_set(avx512_bf16.cc ${avx512} ${bf16})
  add_instruction_set(attention/avx2.cc ${avx2})
  add_instruction_set(attention/avx512.cc ${avx512})
elseif(MOESPEC_TARGETS_ARM)
  target_compile_definitions(moespec_microkernels PRIVATE MOESPEC_ARM)
  add_instruction_set(neon_dot.cc -march=armv8.2-a+dotprod)
  add_instruction_set(attention/neon.cc)
endif()
