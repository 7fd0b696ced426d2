# The library's sources with driver.cc in place of the onnxruntime binding.
cmake_minimum_required(VERSION 3.18)
project(moespec_driver LANGUAGES CXX)

set(library ${PROJECT_SOURCE_DIR}/../../custom_ops_cpp)
add_subdirectory(${library} library EXCLUDE_FROM_ALL)
get_target_property(sources moespec SOURCES)
list(FILTER sources EXCLUDE REGEX "/binding/|/generated/")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
file(GLOB_RECURSE generator_inputs ${library}/generator/*.py ${library}/../schemas/*.json)
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/signatures.h ${generated}/schemas.cc
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=../src ${Python_EXECUTABLE} -B -S -m generator ${generated}
  DEPENDS ${generator_inputs}
  WORKING_DIRECTORY ${library})

add_executable(driver driver.cc ${sources} ${generated}/signatures.h ${generated}/schemas.cc)
target_compile_features(driver PRIVATE cxx_std_17)
# Only the microkernels are under test, and they choose their own level.
target_compile_options(driver PRIVATE -O0)
target_include_directories(driver PRIVATE ${library} ${PROJECT_BINARY_DIR})
target_precompile_headers(driver PRIVATE <algorithm> <cmath> <functional> <memory> <mutex> <sstream> <vector>)
target_link_libraries(driver PRIVATE moespec_microkernels -static -pthread)
