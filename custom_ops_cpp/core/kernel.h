// What an operator implements. For each schema the build generates, in "generated/signatures.h":
//
//   struct Experts {
//     struct Attrs { std::string activation; float alpha; int64_t expert_start; ... } attrs;
//     struct Sizes { int64_t T, H, k, ...; } sizes;    // the symbols of the schema's shapes
//     Tensor x, ids, weights, w1, w2, b1, b2;          // inputs
//     OutputTensor out;                                // outputs, allocated and uninitialised
//   };
//
// One such struct is one call. A kernel only ever sees calls that meet every constraint of the schema,
// those on data included. Its source file ends with
//
//   template <>
//   KernelPtr<Experts> make_kernel(const Experts& first_call, Context& context) { ... }
#pragma once

#include <memory>

#include "core/context.h"

namespace moespec {

template <class Call>
class Kernel {
 public:
  virtual ~Kernel() = default;

  // May be entered by several threads at once.
  virtual void run(const Call& call, Context& context) const = 0;
};

template <class Call>
using KernelPtr = std::unique_ptr<const Kernel<Call>>;

// Builds a node's kernel, once, just before its first valid call runs. Attributes, dtypes and inputs marked
// `is_constant` are the same in every later call, so this is the place to pack weights. Keep no pointer
// into the call.
template <class Call>
KernelPtr<Call> make_kernel(const Call& first_call, Context& context);

// The kernel of an operator that keeps nothing between calls.
template <class Call>
KernelPtr<Call> stateless_kernel(void (*function)(const Call&, Context&)) {
  struct Stateless final : Kernel<Call> {
    void (*function)(const Call&, Context&);
    void run(const Call& call, Context& context) const override { function(call, context); }
  };
  auto kernel = std::make_unique<Stateless>();
  kernel->function = function;
  return kernel;
}

}  // namespace moespec
