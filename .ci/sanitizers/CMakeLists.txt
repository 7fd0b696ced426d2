# The library with sanitizers, built in a fraction of the time that an optimised one takes.
cmake_minimum_required(VERSION 3.18)
project(moespec_sanitized LANGUAGES CXX)

add_subdirectory(${PROJECT_SOURCE_DIR}/../../custom_ops_cpp library)
target_compile_options(moespec PRIVATE -O0)
target_compile_options(moespec_microkernels PRIVATE -O0)

# The AVX-512 files take as long to compile as all the rest. .ci/check-paths runs them between guard pages.
get_target_property(sources moespec_microkernels SOURCES)
list(FILTER sources EXCLUDE REGEX avx512)
set_target_properties(moespec_microkernels PROPERTIES SOURCES "${sources};${PROJECT_SOURCE_DIR}/no_avx512.cc")
