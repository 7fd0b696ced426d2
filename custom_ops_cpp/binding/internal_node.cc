#include "binding/internal_node.h"

#include "binding/ort_api.h"

namespace moespec::ort {

InternalNode::InternalNode(const InternalOperator& op, const OrtKernelInfo* info) : op_(op), session_(info) {
  for (const char* name : op.attributes) {
    int64_t integer = 0;
    float number = 0;
    const bool is_number = succeeded(api.KernelInfoGetAttribute_float(info, name, &number));
    if (!is_number) succeeded(api.KernelInfoGetAttribute_int64(info, name, &integer));
    attributes_.push_back(is_number ? number : static_cast<double>(integer));
  }
}

void InternalNode::compute(OrtKernelContext* call) const {
  CallContext context(call, session_);
  std::vector<Tensor> inputs(op_.inputs);
  for (size_t index = 0; index < inputs.size(); ++index) inputs[index] = context.input(index);
  op_.compute({inputs, attributes_}, context);
}

}  // namespace moespec::ort
