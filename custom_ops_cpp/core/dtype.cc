#include "core/dtype.h"

#include <iterator>

namespace moespec {

const char* name_of(DType dtype) {
  static constexpr const char* kNames[] = {"absent",     "float32",  "uint8",        "int8",   "uint16",
                                           "int16",      "int32",    "int64",        "string", "bool",
                                           "float16",    "float64",  "uint32",       "uint64", "complex64",
                                           "complex128", "bfloat16", "float8_e4m3fn"};
  const auto number = static_cast<size_t>(dtype);
  return number < std::size(kNames) ? kNames[number] : "another type";
}

}  // namespace moespec
