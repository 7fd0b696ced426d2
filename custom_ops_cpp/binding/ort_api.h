// Calling onnxruntime: its table of functions, and errors in both directions.
#pragma once

#include <exception>
#include <new>
#include <string>

#include "binding/ort_abi.h"
#include "core/error.h"
#include "core/tensor.h"

namespace moespec::ort {

// Filled by load_api, before onnxruntime can call anything else of ours.
extern Api api;

void load_api(const OrtApi* table);

// Takes ownership of the status.
bool succeeded(OrtStatus* status);

// Takes ownership of the status, and throws its message.
void require(OrtStatus* status);

Tensor view_of(const OrtValue* value);

// An entry of the session's configuration, which is empty if it was not set.
std::string configuration_entry(const OrtKernelInfo* info, const char* key);

// The body of every function that onnxruntime calls: no exception may cross the ABI.
template <class Body>
OrtStatus* as_status(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const ConstraintError& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return api.CreateStatus(kFail, "out of memory");
  } catch (const std::exception& error) {
    return api.CreateStatus(kFail, error.what());
  } catch (...) {
    return api.CreateStatus(kFail, "unknown exception");
  }
}

}  // namespace moespec::ort
