#pragma once

#include <cstddef>
#include <cstdint>

#include "core/error.h"
#include "core/float16.h"

namespace moespec {

// Numbered as in ONNX's TensorProto.DataType. An unchecked tensor may hold any number of that list.
enum class DType : int {
  kUndefined = 0,
  kFloat32 = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
  kFloat8E4M3 = 17,
};

// The name that NumPy gives the type.
const char* name_of(DType dtype);

// Bytes an element, or 0 for a type that no operator takes.
constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kBool:
    case DType::kFloat8E4M3:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
    default:
      return 0;
  }
}

// Calls `visit` with a value of the C++ type behind the specification's F:
//   visit_float(x.dtype, [&](auto tag) { using F = decltype(tag); ... });
template <class Visitor>
decltype(auto) visit_float(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    default:
      fail("expected float32, float16 or bfloat16, got ", name_of(dtype));
  }
}

}  // namespace moespec
