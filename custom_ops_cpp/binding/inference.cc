#include "binding/inference.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <random>

#include "binding/attributes.h"
#include "binding/ort_api.h"
#include "schema/constraints.h"

namespace moespec::ort {
namespace {

// For each axis the name of an unknown size, such as "batch", or "".
using AxisNames = std::vector<const char*>;

void read_input(const OrtShapeInferContext* context, size_t index, Tensor& tensor, AxisNames& names) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  if (!succeeded(api.ShapeInferContext_GetInputTypeShape(context, index, &info)) || !info) return;
  int dtype = 0;
  size_t rank = 0;
  require(api.GetTensorElementType(info, &dtype));
  require(api.GetDimensionsCount(info, &rank));
  tensor.dtype = static_cast<DType>(dtype);
  tensor.shape.resize(rank);
  names.assign(rank, "");
  require(api.GetDimensions(info, tensor.shape.data(), rank));
  require(api.GetSymbolicDimensions(info, names.data(), rank));
}

AxisNames names_of_sizes(const Scope& scope, const std::vector<AxisNames>& input_names) {
  AxisNames names(scope.schema().sizes.size(), "");
  for (size_t index = 0; index < input_names.size(); ++index) {
    const Layout* layout = scope.layout(scope.schema().inputs[index]);
    if (layout == nullptr || layout->axes.size() != input_names[index].size()) continue;
    for (size_t axis = 0; axis < layout->axes.size(); ++axis) {
      const int size = layout->axes[axis].size;
      if (size >= 0 && *names[size] == '\0') names[size] = input_names[index][axis];
    }
  }
  return names;
}

// onnxruntime would take -1 for a size, equal to every other -1, and reuse buffers accordingly. So each
// unknown size gets a name that no other has, not even one in a model saved by an earlier process.
std::string fresh_name() {
  static std::atomic<uint64_t> next{uint64_t{std::random_device()()} << 16};
  return concat("unknown_", std::hex, next++);
}

void write_output(const OrtShapeInferContext* context, size_t index, DType dtype, const Shape& shape,
                  AxisNames& names) {
  std::vector<std::string> invented(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0 && *names[axis] == '\0') names[axis] = (invented[axis] = fresh_name()).c_str();
  }
  OrtTensorTypeAndShapeInfo* info = nullptr;
  require(api.CreateTensorTypeAndShapeInfo(&info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  require(api.SetTensorElementType(info, static_cast<int>(dtype)));
  require(api.SetDimensions(info, shape.data(), shape.size()));
  require(api.SetSymbolicDimensions(info, names.data(), names.size()));
  require(api.ShapeInferContext_SetOutputTypeShape(context, index, info));
}

// What to call the output of a node whose inputs have no allowed type: its input's type, as a graph would.
DType type_despite_errors(const Scope& scope, const TensorSchema& output) {
  if (const DType dtype = scope.type(output); dtype != DType::kUndefined) return dtype;
  for (size_t index = 0; index < scope.schema().inputs.size(); ++index) {
    if (scope.schema().inputs[index].type == output.type && scope.input(index).present()) {
      return scope.input(index).dtype;
    }
  }
  return output.dtypes[0];
}

}  // namespace

void infer_outputs(const Schema& schema, OrtShapeInferContext* context) {
  size_t given = 0;
  require(api.ShapeInferContext_GetInputCount(context, &given));
  std::vector<Tensor> inputs(schema.inputs.size());
  std::vector<AxisNames> input_names(inputs.size());
  for (size_t index = 0; index < std::min(given, inputs.size()); ++index) {
    read_input(context, index, inputs[index], input_names[index]);
  }
  const Attributes attributes(schema, read_attributes(schema, context));
  const Scope scope(schema, attributes, std::move(inputs), Stage::kInference);
  const bool is_valid = !first_violation(scope);
  const AxisNames size_names = names_of_sizes(scope, input_names);

  for (size_t index = 0; index < schema.outputs.size(); ++index) {
    const TensorSchema& output = schema.outputs[index];
    // No function tells how many outputs the node has, and onnxruntime 1.27 writes past the last one.
    if (!scope.exists(output)) continue;
    const Layout* layout = scope.layout(output);
    const Table<Layout::Axis> axes = (layout ? *layout : output.layouts[0]).axes;
    Shape shape(axes.size(), -1);
    AxisNames names(axes.size(), "");
    if (is_valid && layout) {
      shape = scope.shape(*layout);
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        if (shape[axis] < 0 && axes[axis].size >= 0) names[axis] = size_names[axes[axis].size];
      }
    }
    write_output(context, index, type_despite_errors(scope, output), shape, names);
  }
}

void infer_outputs(const InternalOperator& op, OrtShapeInferContext* context) {
  for (size_t index = 0; index < op.outputs.size(); ++index) {
    Tensor input;
    AxisNames names;
    read_input(context, op.outputs[index].typed_like_input, input, names);
    names.assign(op.outputs[index].rank, "");
    write_output(context, index, input.dtype, Shape(names.size(), -1), names);
  }
}

}  // namespace moespec::ort
