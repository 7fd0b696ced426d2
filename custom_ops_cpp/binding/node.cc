#include "binding/node.h"

#include <algorithm>

#include "binding/attributes.h"
#include "binding/ort_api.h"
#include "collectives/meeting.h"
#include "schema/constraints.h"

namespace moespec::ort {
namespace {

OutputTensor allocate_if_known(const Scope& scope, size_t index, Context& context) {
  const TensorSchema& output = scope.schema().outputs[index];
  const Layout* layout = scope.layout(output);
  if (layout == nullptr) fail("the schema gives no shape for ", output.name);
  Shape shape = scope.shape(*layout);
  if (!scope.exists(output)) {
    // Should the node name it all the same, onnxruntime needs a value.
    context.allocate_output(index, scope.type(output), Shape(shape.size(), 0));
    return {};
  }
  const bool depends_on_data =
      std::any_of(shape.begin(), shape.end(), [](int64_t extent) { return extent < 0; });
  return depends_on_data ? OutputTensor{} : context.allocate_output(index, scope.type(output), shape);
}

}  // namespace

Node::Node(const Schema& schema, const OrtKernelInfo* info)
    : schema_(schema),
      attributes_(schema, read_attributes(schema, info)),
      session_(info),
      is_constant_(schema.inputs.size()) {
  size_t given = 0;
  require(api.KernelInfo_GetInputCount(info, &given));
  for (size_t index = 0; index < std::min(given, is_constant_.size()); ++index) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    is_constant_[index] =
        succeeded(api.KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value)) && is_constant;
  }
}

void Node::compute(OrtKernelContext* call) {
  CallContext context(call, session_);
  std::vector<Tensor> inputs;
  inputs.reserve(is_constant_.size());
  for (size_t index = 0; index < is_constant_.size(); ++index) {
    inputs.push_back(context.input(index));
    inputs.back().is_constant = is_constant_[index];
  }
  const Scope scope(schema_, attributes_, std::move(inputs), Stage::kRun);
  if (!schema_.groups.empty()) return compute_with_other_ranks(scope, context);
  const Arguments arguments = prepare(scope, context);
  kernel_(arguments, context);
}

Arguments Node::prepare(const Scope& scope, Context& context) {
  if (const auto violation = first_violation(scope)) throw ConstraintError(*violation);
  Arguments arguments{scope, {}, std::vector<Group*>(schema_.groups.size())};
  for (size_t index = 0; index < schema_.outputs.size(); ++index) {
    arguments.outputs.push_back(allocate_if_known(scope, index, context));
  }
  if (!built_) {
    const std::lock_guard lock(building_);
    if (!built_) kernel_ = schema_.make_kernel(arguments, context);
    built_ = true;
  }
  return arguments;
}

void Node::compute_with_other_ranks(const Scope& scope, Context& context) {
  std::vector<Meeting::Request> requests;
  for (const GroupSchema& group : schema_.groups) {
    requests.push_back({scope.attribute(group.name).text(), scope.attribute(group.size).extent()});
  }
  Meeting meeting(context, requests, rule_for_ranks(schema_));
  Arguments arguments = [&] {
    try {
      return prepare(scope, context);
    } catch (const std::exception& error) {
      meeting.withdraw(error);
      throw;
    }
  }();
  meeting.agree(shared_facts(scope));
  arguments.groups = meeting.groups();
  try {
    kernel_(arguments, context);
  } catch (const std::exception& error) {
    meeting.break_up(error);
    throw;
  }
}

}  // namespace moespec::ort
