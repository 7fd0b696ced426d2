// The part of onnxruntime's C ABI that this library uses, as of version 1.24.
//
// onnxruntime's wheel ships no headers, and its ABI only ever grows at the end, so the entries are declared
// here by position. ort_abi_check.cc holds every line of this file against the official header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtApi;
struct OrtApiBase;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtKeyValuePairs;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace moespec::ort {

constexpr uint32_t kApiVersion = 24;

// The ABI's enumerations are all passed as int.
enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum AttributeType : int { kIntAttribute = 1, kFloatAttribute = 3, kStringAttribute = 5 };
enum Characteristic : int { kRequired = 0, kOptional = 1 };
enum MemoryType : int { kDefaultMemory = 0 };

// X(position in OrtApi, result, name, parameters...)
#define MOESPEC_ORT_API(X)                                                                                  \
  X(0, OrtStatus*, CreateStatus, int, const char*)                                                          \
  X(2, const char*, GetErrorMessage, const OrtStatus*)                                                      \
  X(26, OrtStatus*, CreateCustomOpDomain, const char*, OrtCustomOpDomain**)                                 \
  X(27, OrtStatus*, CustomOpDomain_Add, OrtCustomOpDomain*, const OrtCustomOp*)                             \
  X(28, OrtStatus*, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*)                              \
  X(51, OrtStatus*, GetTensorMutableData, OrtValue*, void**)                                                \
  X(57, OrtStatus*, CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo**)                              \
  X(58, OrtStatus*, SetTensorElementType, OrtTensorTypeAndShapeInfo*, int)                                  \
  X(59, OrtStatus*, SetDimensions, OrtTensorTypeAndShapeInfo*, const int64_t*, size_t)                      \
  X(60, OrtStatus*, GetTensorElementType, const OrtTensorTypeAndShapeInfo*, int*)                           \
  X(61, OrtStatus*, GetDimensionsCount, const OrtTensorTypeAndShapeInfo*, size_t*)                          \
  X(62, OrtStatus*, GetDimensions, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                      \
  X(63, OrtStatus*, GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo*, const char**, size_t)          \
  X(75, OrtStatus*, AllocatorAlloc, OrtAllocator*, size_t, void**)                                          \
  X(76, OrtStatus*, AllocatorFree, OrtAllocator*, void*)                                                    \
  X(85, OrtStatus*, KernelInfoGetAttribute_float, const OrtKernelInfo*, const char*, float*)                \
  X(86, OrtStatus*, KernelInfoGetAttribute_int64, const OrtKernelInfo*, const char*, int64_t*)              \
  X(87, OrtStatus*, KernelInfoGetAttribute_string, const OrtKernelInfo*, const char*, char*, size_t*)       \
  X(88, OrtStatus*, KernelContext_GetInputCount, const OrtKernelContext*, size_t*)                          \
  X(89, OrtStatus*, KernelContext_GetOutputCount, const OrtKernelContext*, size_t*)                         \
  X(90, OrtStatus*, KernelContext_GetInput, const OrtKernelContext*, size_t, const OrtValue**)              \
  X(91, OrtStatus*, KernelContext_GetOutput, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**) \
  X(93, void, ReleaseStatus, OrtStatus*)                                                                    \
  X(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo*)                                    \
  X(132, void, ReleaseAllocator, OrtAllocator*)                                                             \
  X(249, OrtStatus*, KernelInfoGetConstantInput_tensor, const OrtKernelInfo*, size_t, int*,                 \
    const OrtValue**)                                                                                       \
  X(267, OrtStatus*, ShapeInferContext_GetInputCount, const OrtShapeInferContext*, size_t*)                 \
  X(268, OrtStatus*, ShapeInferContext_GetInputTypeShape, const OrtShapeInferContext*, size_t,              \
    OrtTensorTypeAndShapeInfo**)                                                                            \
  X(269, OrtStatus*, ShapeInferContext_GetAttribute, const OrtShapeInferContext*, const char*,              \
    const OrtOpAttr**)                                                                                      \
  X(270, OrtStatus*, ShapeInferContext_SetOutputTypeShape, const OrtShapeInferContext*, size_t,             \
    const OrtTensorTypeAndShapeInfo*)                                                                       \
  X(271, OrtStatus*, SetSymbolicDimensions, OrtTensorTypeAndShapeInfo*, const char**, size_t)               \
  X(272, OrtStatus*, ReadOpAttr, const OrtOpAttr*, int, void*, size_t, size_t*)                             \
  X(274, OrtStatus*, KernelContext_ParallelFor, const OrtKernelContext*, void (*)(void*, size_t), size_t,   \
    size_t, void*)                                                                                          \
  X(278, OrtStatus*, KernelInfoGetAllocator, const OrtKernelInfo*, int, OrtAllocator**)                     \
  X(297, const char*, GetKeyValue, const OrtKeyValuePairs*, const char*)                                    \
  X(300, void, ReleaseKeyValuePairs, OrtKeyValuePairs*)                                                     \
  X(378, OrtStatus*, GetTensorData, const OrtValue*, const void**)                                          \
  X(391, OrtStatus*, KernelInfo_GetConfigEntries, const OrtKernelInfo*, OrtKeyValuePairs**)                 \
  X(414, OrtStatus*, GetTensorElementTypeAndShapeDataReference, const OrtValue*, int*, const int64_t**,     \
    size_t*)

// X(result, name, parameters...), in the order of OrtApiBase.
#define MOESPEC_ORT_API_BASE(X)      \
  X(const OrtApi*, GetApi, uint32_t) \
  X(const char*, GetVersionString, void)

// X(result, name, parameters...), in the order of OrtCustomOp, after its version.
#define MOESPEC_ORT_CUSTOM_OP(X)                                                                 \
  X(void*, CreateKernel, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*)                \
  X(const char*, GetName, const OrtCustomOp*)                                                    \
  X(const char*, GetExecutionProviderType, const OrtCustomOp*)                                   \
  X(int, GetInputType, const OrtCustomOp*, size_t)                                               \
  X(size_t, GetInputTypeCount, const OrtCustomOp*)                                               \
  X(int, GetOutputType, const OrtCustomOp*, size_t)                                              \
  X(size_t, GetOutputTypeCount, const OrtCustomOp*)                                              \
  X(void, KernelCompute, void*, OrtKernelContext*)                                               \
  X(void, KernelDestroy, void*)                                                                  \
  X(int, GetInputCharacteristic, const OrtCustomOp*, size_t)                                     \
  X(int, GetOutputCharacteristic, const OrtCustomOp*, size_t)                                    \
  X(int, GetInputMemoryType, const OrtCustomOp*, size_t)                                         \
  X(int, GetVariadicInputMinArity, const OrtCustomOp*)                                           \
  X(int, GetVariadicInputHomogeneity, const OrtCustomOp*)                                        \
  X(int, GetVariadicOutputMinArity, const OrtCustomOp*)                                          \
  X(int, GetVariadicOutputHomogeneity, const OrtCustomOp*)                                       \
  X(OrtStatus*, CreateKernelV2, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**) \
  X(OrtStatus*, KernelComputeV2, void*, OrtKernelContext*)                                       \
  X(OrtStatus*, InferOutputShapeFn, const OrtCustomOp*, OrtShapeInferContext*)                   \
  X(int, GetStartVersion, const OrtCustomOp*)                                                    \
  X(int, GetEndVersion, const OrtCustomOp*)                                                      \
  X(size_t, GetMayInplace, int**, int**)                                                         \
  X(void, ReleaseMayInplace, int*, int*)                                                         \
  X(size_t, GetAliasMap, int**, int**)                                                           \
  X(void, ReleaseAliasMap, int*, int*)

#define MOESPEC_MEMBER(Result, name, ...) Result (*name)(__VA_ARGS__);
#define MOESPEC_API_MEMBER(position, ...) MOESPEC_MEMBER(__VA_ARGS__)

// Our entries, copied out of onnxruntime's much longer table.
struct Api {
  MOESPEC_ORT_API(MOESPEC_API_MEMBER)
};

struct ApiBase {
  MOESPEC_ORT_API_BASE(MOESPEC_MEMBER)
};

struct CustomOp {
  uint32_t version;
  MOESPEC_ORT_CUSTOM_OP(MOESPEC_MEMBER)
};

#undef MOESPEC_API_MEMBER
#undef MOESPEC_MEMBER

}  // namespace moespec::ort
