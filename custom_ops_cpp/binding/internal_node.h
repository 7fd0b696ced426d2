#pragma once

#include "binding/call_context.h"
#include "internal/operators.h"

namespace moespec::ort {

// A node of an operator outside the standard.
class InternalNode {
 public:
  InternalNode(const InternalOperator& op, const OrtKernelInfo* info);

  void compute(OrtKernelContext* call) const;

 private:
  const InternalOperator& op_;
  std::vector<double> attributes_;
  const SessionResources session_;
};

}  // namespace moespec::ort
