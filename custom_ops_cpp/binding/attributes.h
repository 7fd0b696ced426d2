// A node's attributes, in the order of the schema. onnxruntime has one way to read them for kernels and
// another for shape inference, and none to list them, so a name that the schema lacks goes unnoticed.
#pragma once

#include <vector>

#include "binding/ort_abi.h"
#include "schema/scope.h"

namespace moespec::ort {

std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtKernelInfo* info);
std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtShapeInferContext* context);

}  // namespace moespec::ort
