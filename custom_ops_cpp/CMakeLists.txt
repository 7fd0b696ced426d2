cmake_minimum_required(VERSION 3.18)
project(moespec LANGUAGES CXX)

option(MOESPEC_WERROR "Treat compiler warnings as errors" OFF)
set(MOESPEC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
add_compile_options(-Wall -Wextra -Wshadow)
if(MOESPEC_WERROR)
  add_compile_options(-Werror)
endif()
if(MOESPEC_SANITIZE)
  add_compile_options(-fsanitize=${MOESPEC_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${MOESPEC_SANITIZE})
  add_compile_definitions(MOESPEC_SANITIZE)
  if(MOESPEC_SANITIZE MATCHES thread)
    add_compile_definitions(MOESPEC_SANITIZE_THREADS)
  endif()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

file(GLOB_RECURSE generator_inputs CONFIGURE_DEPENDS generator/*.py operators/*.cc ../schemas/*.json)
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/signatures.h ${generated}/schemas.cc
  # -S, so that it reads this checkout's schemas and not those of an installed moespec.
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=../src ${Python_EXECUTABLE} -B -S -m generator ${generated}
  DEPENDS ${generator_inputs} ../spec/schema_reader.py ../spec/expressions.py
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Generating signatures and checks from schemas/operators")

add_subdirectory(microkernels)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS binding/*.cc collectives/*.cc core/*.cc internal/*.cc operators/*.cc
     schema/*.cc)
list(FILTER sources EXCLUDE REGEX "ort_abi_check.cc$")
add_library(moespec SHARED ${sources} ${generated}/signatures.h ${generated}/schemas.cc)
target_link_libraries(moespec PRIVATE moespec_microkernels Threads::Threads)
# Most files are small, and would spend their time reading these.
target_precompile_headers(moespec PRIVATE <algorithm> <cmath> <functional> <memory> <mutex> <sstream> <vector>)

if(NOT APPLE)
  # nodelete: onnxruntime closes the library with each session, and registered groups must outlive that.
  set(exports ${PROJECT_SOURCE_DIR}/binding/exports.map)
  target_link_options(moespec PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(moespec PROPERTIES LINK_DEPENDS ${exports})
  if(NOT MOESPEC_SANITIZE)
    target_link_options(moespec PRIVATE LINKER:--no-undefined)
  endif()
endif()

install(TARGETS moespec LIBRARY DESTINATION moespec/lib)
install(FILES include/moespec.h DESTINATION moespec/include)
