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

}  // namespace moespec::ort
