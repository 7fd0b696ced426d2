#pragma once

#include <atomic>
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

  void compute(OrtKernelContext* call);

 private:
  // Checks the call, allocates its outputs and, the first time, builds the kernel.
  Arguments prepare(const Scope& scope, Context& context);
  void compute_with_other_ranks(const Scope& scope, Context& context);

  const Schema& schema_;
  const Attributes attributes_;
  const SessionResources session_;
  std::vector<bool> is_constant_;

  std::mutex building_;
  std::atomic<bool> built_{false};
  AnyKernel kernel_;
};

}  // namespace moespec::ort
