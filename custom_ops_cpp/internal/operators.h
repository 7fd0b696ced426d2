// Operators outside the standard. moespec puts them into a graph as it loads one, and no file holds them, so
// they may change with any release. They have no schema: each checks its own call and allocates its outputs.
#pragma once

#include <vector>

#include "core/context.h"

namespace moespec {

constexpr char kInternalDomain[] = "ai.moespec.internal";

struct InternalCall {
  const std::vector<Tensor>& inputs;
  const std::vector<double>& attributes;  // In the order of the operator's row, and 0 where left out.
};

struct InternalOperator {
  struct Output {
    size_t typed_like_input;
    size_t rank;
  };

  const char* name;
  size_t inputs;
  std::vector<const char*> attributes;
  std::vector<Output> outputs;
  void (*compute)(const InternalCall&, Context&);
};

const std::vector<InternalOperator>& internal_operators();

}  // namespace moespec
