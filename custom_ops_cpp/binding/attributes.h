// A node's attributes, in the order of the schema. onnxruntime has one way to read them for kernels and
// another for shape inference, and none to list them.
#pragma once

#include <vector>

#include "binding/ort_abi.h"
#include "schema/scope.h"

namespace moespec::ort {

std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtKernelInfo* info);
std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtShapeInferContext* context);

// An attribute that the node has and its operator lacks, or null. It is found only if it has a name that our
// other operators, or other libraries' MoE operators, use.
const char* find_stray_attribute(const Schema& schema, const OrtKernelInfo* info);

}  // namespace moespec::ort
