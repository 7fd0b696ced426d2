#pragma once

#include "binding/call_context.h"
#include "schema/scope.h"

namespace moespec::ort {

// One node of a session. It checks each call against the schema, and hands the valid ones to the kernel.
//
// Even attributes are refused only when a call arrives: which constraint is the first broken one can depend
// on the inputs, and other ranks must be told.
class Node {
 public:
  Node(const Schema& schema, const OrtKernelInfo* info);

  void compute(OrtKernelContext* call) const;

 private:
  const Schema& schema_;
  const Attributes attributes_;
  const SessionResources session_;
};

}  // namespace moespec::ort
