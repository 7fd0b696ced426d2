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

bool is_alike(const Tensor& a, const Tensor& b) { return a.dtype == b.dtype && a.shape == b.shape; }

}  // namespace

Arguments Node::check_and_allocate(const Scope& scope, Context& context) const {
  const std::vector<Tensor>& inputs = scope.inputs();
  std::unique_lock lock(mutex_);
  const bool is_known =
      std::equal(inputs.begin(), inputs.end(), accepted_.begin(), accepted_.end(), is_alike);
  lock.unlock();
  if (const auto violation = first_violation(scope, is_known ? Checks::kOfData : Checks::kAll))
    throw ConstraintError(*violation);
  if (!is_known) {
    std::vector<Tensor> copy = inputs;
    lock.lock();
    accepted_.swap(copy);
    lock.unlock();
  }
  Arguments arguments{scope, {}, {}};
  for (size_t index = 0; index < scope.schema().outputs.size(); ++index) {
    arguments.outputs.push_back(allocate_if_known(scope, index, context));
  }
  return arguments;
}

void Node::compute_with_other_ranks(const Scope& scope, Context& context) const {
  const Schema& schema = scope.schema();
  std::vector<Meeting::Request> requests;
  for (const GroupSchema& group : schema.groups) {
    requests.push_back({scope.attribute(group.name).text(), scope.attribute(group.size).extent()});
  }
  Meeting meeting(context, requests, rule_for_ranks(schema));
  Arguments arguments = [&] {
    try {
      return check_and_allocate(scope, context);
    } catch (const std::exception& error) {
      meeting.withdraw(error);
      throw;
    }
  }();
  meeting.agree(shared_facts(scope));
  arguments.groups = meeting.groups();
  try {
    schema.compute(arguments, context);
  } catch (const std::exception& error) {
    meeting.break_up(error);
    throw;
  }
}

Node::Node(const Schema& schema, const OrtKernelInfo* info)
    : schema_(schema),
      attributes_(schema, read_attributes(schema, info), find_stray_attribute(schema, info)),
      session_(info),
      copies_(info, schema.inputs.size()) {}

void Node::compute(OrtKernelContext* call) const {
  CallContext context(call, session_, &copies_);
  std::vector<Tensor> inputs(schema_.inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) inputs[index] = context.input(index);
  const Scope scope(schema_, attributes_, std::move(inputs), Stage::kRun);
  if (schema_.groups.empty()) {
    schema_.compute(check_and_allocate(scope, context), context);
  } else {
    compute_with_other_ranks(scope, context);
  }
}

}  // namespace moespec::ort
