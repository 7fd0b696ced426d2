// The library's entry point: one onnxruntime custom operator for each schema.
#include <climits>
#include <map>
#include <string>

#include "binding/inference.h"
#include "binding/node.h"
#include "binding/ort_api.h"
#include "include/moespec.h"
#include "microkernels/isa.h"

namespace moespec::ort {
namespace {

struct Operator {
  CustomOp abi;  // First, so that onnxruntime's pointer to it is one to the whole.
  const Schema* schema;
};

const Schema& schema_of(const OrtCustomOp* op) { return *reinterpret_cast<const Operator*>(op)->schema; }

// Every input is declared optional and of any type. onnxruntime would otherwise refuse a missing input or a
// wrong dtype in its own words, without the constraint's id.
CustomOp callbacks() {
  const auto any_type = [](const OrtCustomOp*, size_t) { return static_cast<int>(DType::kUndefined); };

  CustomOp abi{};
  abi.version = kApiVersion;
  abi.GetName = [](const OrtCustomOp* op) { return schema_of(op).name; };
  abi.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  abi.GetStartVersion = [](const OrtCustomOp* op) { return schema_of(op).first_version; };
  abi.GetEndVersion = [](const OrtCustomOp*) { return INT_MAX; };
  abi.GetInputTypeCount = [](const OrtCustomOp* op) { return schema_of(op).inputs.size(); };
  abi.GetOutputTypeCount = [](const OrtCustomOp* op) { return schema_of(op).outputs.size(); };
  abi.GetInputType = abi.GetOutputType = any_type;
  abi.GetInputCharacteristic = [](const OrtCustomOp*, size_t) -> int { return kOptional; };
  abi.GetOutputCharacteristic = [](const OrtCustomOp* op, size_t index) -> int {
    return schema_of(op).outputs[index].optional ? kOptional : kRequired;
  };
  abi.GetInputMemoryType = [](const OrtCustomOp*, size_t) -> int { return kDefaultMemory; };
  abi.InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* context) -> OrtStatus* {
    // onnxruntime neither reads nor frees a status here.
    succeeded(as_status([&] { infer_outputs(schema_of(op), context); }));
    return nullptr;
  };
  abi.CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    return as_status([&] { *node = new Node(schema_of(op), info); });
  };
  abi.KernelComputeV2 = [](void* node, OrtKernelContext* call) {
    return as_status([&] { static_cast<Node*>(node)->compute(call); });
  };
  abi.KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  return abi;
}

// Sessions point into this for as long as they live, so it is never destroyed.
struct Catalogue {
  std::vector<Operator> operators;
  std::map<std::string, OrtCustomOpDomain*> domains;

  Catalogue() {
    for (const Schema& schema : schemas()) operators.push_back({callbacks(), &schema});
    for (const Operator& op : operators) {
      OrtCustomOpDomain*& domain = domains[op.schema->domain];
      if (domain == nullptr) require(api.CreateCustomOpDomain(op.schema->domain, &domain));
      require(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&op)));
    }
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
