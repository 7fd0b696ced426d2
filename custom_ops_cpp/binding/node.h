#pragma once

#include <mutex>
#include <vector>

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
  Arguments check_and_allocate(const Scope& scope, Context& context) const;
  void compute_with_other_ranks(const Scope& scope, Context& context) const;

  const Schema& schema_;
  const Attributes attributes_;
  const SessionResources session_;
  mutable KeptCopies copies_;
  // The types and shapes of the last valid call. Another like it need only have its data checked.
  mutable std::vector<Tensor> accepted_;
  mutable std::mutex mutex_;
};

}  // namespace moespec::ort
