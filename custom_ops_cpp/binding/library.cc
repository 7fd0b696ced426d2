// The library's entry point: one onnxruntime custom operator for each schema, and each internal operator.
#include <climits>
#include <map>
#include <string>

#include "binding/inference.h"
#include "binding/internal_node.h"
#include "binding/node.h"
#include "binding/ort_api.h"
#include "include/moespec.h"
#include "microkernels/isa.h"

namespace moespec::ort {
namespace {

template <class Description>
struct Operator {
  CustomOp abi;  // First, so that onnxruntime's pointer to it is one to the whole.
  const Description* description;

  static const Description& of(const OrtCustomOp* op) {
    return *reinterpret_cast<const Operator*>(op)->description;
  }
};

// Every input is declared optional and of any type. onnxruntime would otherwise refuse a missing input or a
// wrong dtype in its own words, without the constraint's id.
template <class Description, class Kernel>
CustomOp common_callbacks() {
  using Op = Operator<Description>;
  const auto any_type = [](const OrtCustomOp*, size_t) { return static_cast<int>(DType::kUndefined); };

  CustomOp abi{};
  abi.version = kApiVersion;
  abi.GetName = [](const OrtCustomOp* op) { return Op::of(op).name; };
  abi.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  abi.GetEndVersion = [](const OrtCustomOp*) { return INT_MAX; };
  abi.GetOutputTypeCount = [](const OrtCustomOp* op) { return Op::of(op).outputs.size(); };
  abi.GetInputType = abi.GetOutputType = any_type;
  abi.GetInputCharacteristic = [](const OrtCustomOp*, size_t) -> int { return kOptional; };
  abi.GetInputMemoryType = [](const OrtCustomOp*, size_t) -> int { return kDefaultMemory; };
  abi.InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* context) -> OrtStatus* {
    // onnxruntime neither reads nor frees a status here.
    succeeded(as_status([&] { infer_outputs(Op::of(op), context); }));
    return nullptr;
  };
  abi.CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    return as_status([&] { *node = new Kernel(Op::of(op), info); });
  };
  abi.KernelComputeV2 = [](void* node, OrtKernelContext* call) {
    return as_status([&] { static_cast<Kernel*>(node)->compute(call); });
  };
  abi.KernelDestroy = [](void* node) { delete static_cast<Kernel*>(node); };
  return abi;
}

CustomOp standard_callbacks() {
  using Op = Operator<Schema>;
  CustomOp abi = common_callbacks<Schema, Node>();
  abi.GetStartVersion = [](const OrtCustomOp* op) { return Op::of(op).first_version; };
  abi.GetInputTypeCount = [](const OrtCustomOp* op) { return Op::of(op).inputs.size(); };
  abi.GetOutputCharacteristic = [](const OrtCustomOp* op, size_t index) -> int {
    return Op::of(op).outputs[index].optional ? kOptional : kRequired;
  };
  return abi;
}

CustomOp internal_callbacks() {
  CustomOp abi = common_callbacks<InternalOperator, InternalNode>();
  abi.GetStartVersion = [](const OrtCustomOp*) { return 1; };
  abi.GetInputTypeCount = [](const OrtCustomOp* op) { return Operator<InternalOperator>::of(op).inputs; };
  abi.GetOutputCharacteristic = [](const OrtCustomOp*, size_t) -> int { return kRequired; };
  return abi;
}

// Sessions point into this for as long as they live, so it is never destroyed.
struct Catalogue {
  std::vector<Operator<Schema>> standard;
  std::vector<Operator<InternalOperator>> internal;
  std::map<std::string, OrtCustomOpDomain*> domains;

  Catalogue() {
    for (const Schema& schema : schemas()) standard.push_back({standard_callbacks(), &schema});
    for (const InternalOperator& op : internal_operators()) internal.push_back({internal_callbacks(), &op});
    for (const auto& op : standard) add(op.description->domain, op.abi);
    for (const auto& op : internal) add(kInternalDomain, op.abi);
  }

  void add(const char* name, const CustomOp& op) {
    OrtCustomOpDomain*& domain = domains[name];
    if (domain == nullptr) require(api.CreateCustomOpDomain(name, &domain));
    require(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&op)));
  }
};

// By a table that may not be the loaded one. CreateStatus has been its first entry in every version.
OrtStatus* refuse(const OrtApi* table, const char* message) {
  return (*reinterpret_cast<const decltype(Api::CreateStatus)*>(table))(kFail, message);
}

OrtStatus* register_operators(OrtSessionOptions* options, const ApiBase& base) {
  const OrtApi* table = base.GetApi(kApiVersion);
  if (table == nullptr) return refuse(base.GetApi(1), "moespec needs onnxruntime 1.24 or later");
  static const OrtApi* const loaded = (load_api(table), table);
  if (table != loaded)
    return refuse(table, "moespec already serves another copy of onnxruntime in this process");
  return as_status([&] {
    microkernels();  // Reports a bad MOESPEC_ISA now, not at the first call.
    static const Catalogue& catalogue = *new Catalogue;
    for (const auto& [name, domain] : catalogue.domains) require(api.AddCustomOpDomain(options, domain));
  });
}

}  // namespace
}  // namespace moespec::ort

extern "C" MOESPEC_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  return moespec::ort::register_operators(options, *reinterpret_cast<const moespec::ort::ApiBase*>(base));
}

const char* MoespecInstructionSet() {
  try {
    return moespec::active_isa_name();
  } catch (const std::exception&) {
    return nullptr;
  }
}

const char* MoespecOperator(size_t index) {
  return index < moespec::schemas().size() ? moespec::schemas()[index].name : nullptr;
}
