#pragma once

#include "binding/ort_abi.h"
#include "internal/operators.h"
#include "schema/schema.h"

namespace moespec::ort {

// Gives onnxruntime the types and shapes of a node's outputs. It ignores errors at this stage, so an invalid
// node gets unknown sizes here and its message when it runs.
void infer_outputs(const Schema& schema, OrtShapeInferContext* context);

// Types and ranks only.
void infer_outputs(const InternalOperator& op, OrtShapeInferContext* context);

}  // namespace moespec::ort
