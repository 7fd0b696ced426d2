#include "binding/ort_api.h"

#include <cstring>
#include <memory>

namespace moespec::ort {

Api api;

void load_api(const OrtApi* table) {
  const auto* entries = reinterpret_cast<const char*>(table);
#define MOESPEC_LOAD(position, Result, name, ...) \
  std::memcpy(&api.name, entries + position * sizeof(void*), sizeof(void*));
  MOESPEC_ORT_API(MOESPEC_LOAD)
#undef MOESPEC_LOAD
}

bool succeeded(OrtStatus* status) {
  if (status == nullptr) return true;
  api.ReleaseStatus(status);
  return false;
}

void require(OrtStatus* status) {
  if (status == nullptr) return;
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status, api.ReleaseStatus);
  throw Error(api.GetErrorMessage(status));
}

Tensor view_of(const OrtValue* value) {
  int dtype = 0;
  const int64_t* extents = nullptr;
  size_t rank = 0;
  require(api.GetTensorElementTypeAndShapeDataReference(value, &dtype, &extents, &rank));
  Tensor tensor;
  tensor.dtype = static_cast<DType>(dtype);
  tensor.shape.assign(extents, extents + rank);
  require(api.GetTensorData(value, &tensor.memory));
  return tensor;
}

std::string configuration_entry(const OrtKernelInfo* info, const char* key) {
  OrtKeyValuePairs* entries = nullptr;
  require(api.KernelInfo_GetConfigEntries(info, &entries));
  const std::unique_ptr<OrtKeyValuePairs, void (*)(OrtKeyValuePairs*)> owner(entries,
                                                                             api.ReleaseKeyValuePairs);
  const char* entry = api.GetKeyValue(entries, key);
  return entry ? entry : "";
}

}  // namespace moespec::ort
