// Compiles only if ort_abi.h agrees with onnxruntime's own header. Not part of the library: .ci/check-cpp
// builds it.
#include <onnxruntime_c_api.h>

#include <cstddef>
#include <type_traits>

#include "binding/ort_abi.h"
#include "core/dtype.h"

// The official entries carry attributes such as nonnull, which are no part of their type.
#pragma GCC diagnostic ignored "-Wignored-attributes"

namespace moespec::ort {
namespace {

// The type as ort_abi.h spells it: enumerations as int, and without noexcept.
template <class T, bool = std::is_enum_v<T>>
struct Plain {
  using Type = T;
};
template <class T>
struct Plain<T, true> {
  static_assert(sizeof(T) == sizeof(int));
  using Type = int;
};
template <class T>
struct Plain<T*, false> {
  using Type = typename Plain<T>::Type*;
};
template <class Result, class... Parameters, bool kNoexcept>
struct Plain<Result(Parameters...) noexcept(kNoexcept), false> {
  using Type = typename Plain<Result>::Type(typename Plain<Parameters>::Type...);
};

#define SAME_TYPE(Theirs, Ours, name) \
  static_assert(std::is_same_v<Plain<decltype(Theirs::name)>::Type, decltype(Ours::name)>, #name);
#define SAME_MEMBER(Theirs, Ours, name) \
  SAME_TYPE(Theirs, Ours, name) static_assert(offsetof(Theirs, name) == offsetof(Ours, name), #name);

#define CHECK_API(position, Result, name, ...) \
  SAME_TYPE(OrtApi, Api, name) static_assert(offsetof(OrtApi, name) == position * sizeof(void*), #name);
#define CHECK_API_BASE(Result, name, ...) SAME_MEMBER(OrtApiBase, ApiBase, name)
#define CHECK_CUSTOM_OP(Result, name, ...) SAME_MEMBER(OrtCustomOp, CustomOp, name)

MOESPEC_ORT_API(CHECK_API)
MOESPEC_ORT_API_BASE(CHECK_API_BASE)
MOESPEC_ORT_CUSTOM_OP(CHECK_CUSTOM_OP)
SAME_MEMBER(OrtCustomOp, CustomOp, version)

static_assert(kApiVersion == ORT_API_VERSION, "check against the oldest version that is supported");
static_assert(sizeof(CustomOp) == sizeof(OrtCustomOp));

#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))
SAME_VALUE(kFail, ORT_FAIL);
SAME_VALUE(kInvalidArgument, ORT_INVALID_ARGUMENT);
SAME_VALUE(kIntAttribute, ORT_OP_ATTR_INT);
SAME_VALUE(kFloatAttribute, ORT_OP_ATTR_FLOAT);
SAME_VALUE(kStringAttribute, ORT_OP_ATTR_STRING);
SAME_VALUE(kRequired, INPUT_OUTPUT_REQUIRED);
SAME_VALUE(kOptional, INPUT_OUTPUT_OPTIONAL);
SAME_VALUE(kDefaultMemory, OrtMemTypeDefault);
SAME_VALUE(DType::kUndefined, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
SAME_VALUE(DType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
SAME_VALUE(DType::kUInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
SAME_VALUE(DType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
SAME_VALUE(DType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
SAME_VALUE(DType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
SAME_VALUE(DType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
SAME_VALUE(DType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
SAME_VALUE(DType::kFloat64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
SAME_VALUE(DType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
SAME_VALUE(DType::kFloat8E4M3, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN);

}  // namespace
}  // namespace moespec::ort
