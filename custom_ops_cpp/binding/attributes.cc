#include "binding/attributes.h"

#include <algorithm>
#include <cstring>

#include "binding/ort_api.h"

namespace moespec::ort {
namespace {

constexpr const char* kForeignNames[] = {
    // com.microsoft's MoE, QMoE, MoEPacked, MoEGroupRouter and MatMulNBits, as of onnxruntime 1.32
    "K",
    "N",
    "accuracy_level",
    "activation_alpha",
    "activation_beta",
    "activation_type",
    "down_type",
    "expert_weight_bits",
    "fc1_expert_weight_bits",
    "fc2_expert_weight_bits",
    "fc3_expert_weight_bits",
    "gate_type",
    "group_topk",
    "n_group",
    "normalize_routing_weights",
    "quant_type",
    "routed_scaling_factor",
    "router_sentinel",
    "routing_epsilon",
    "swiglu_fusion",
    "swiglu_limit",
    "swiglu_limit_after_activation",
    "top_k",
    "topk_group",
    "up_type",
    "use_sparse_mixer",
    "weight_prepacked",
    "weights_prepacked",
    // ONNX's Gemm, Gelu and TopK
    "approximate",
    "axis",
    "beta",
    "largest",
    "sorted",
    "transA",
    // The configurations of transformers' models, and vLLM's arguments
    "apply_router_weight_on_input",
    "group_size",
    "hidden_act",
    "norm_topk_prob",
    "num_expert_group",
    "num_experts_per_tok",
    "num_local_experts",
    "renormalize",
    "scoring_func",
    "swiglu_alpha",
    "topk",
};

GivenAttribute read(const OrtKernelInfo* info, const char* name) {
  if (int64_t integer; succeeded(api.KernelInfoGetAttribute_int64(info, name, &integer))) return integer;
  if (float real; succeeded(api.KernelInfoGetAttribute_float(info, name, &real))) return real;
  size_t size = 0;
  OrtStatus* status = api.KernelInfoGetAttribute_string(info, name, nullptr, &size);
  if (status != nullptr) {
    // Only the wording tells a list or a tensor from no attribute at all.
    const bool has_other_type = std::strstr(api.GetErrorMessage(status), "type don't match") != nullptr;
    api.ReleaseStatus(status);
    return has_other_type ? GivenAttribute(OtherType{}) : Missing{};
  }
  std::string text(size, '\0');
  require(api.KernelInfoGetAttribute_string(info, name, text.data(), &size));
  text.pop_back();  // The size counts a terminator.
  return text;
}

GivenAttribute read(const OrtShapeInferContext* context, const char* name) {
  const OrtOpAttr* attribute = nullptr;
  if (!succeeded(api.ShapeInferContext_GetAttribute(context, name, &attribute)) || !attribute)
    return Missing{};
  size_t size = 0;
  if (int64_t integer; succeeded(api.ReadOpAttr(attribute, kIntAttribute, &integer, sizeof integer, &size))) {
    return integer;
  }
  if (float real; succeeded(api.ReadOpAttr(attribute, kFloatAttribute, &real, sizeof real, &size)))
    return real;
  // A first try without room fails, and gives the size.
  size = 0;
  succeeded(api.ReadOpAttr(attribute, kStringAttribute, nullptr, 0, &size));
  std::string text(size, '\0');
  if (!succeeded(api.ReadOpAttr(attribute, kStringAttribute, text.data(), size, &size))) return OtherType{};
  return text;
}

template <class Source>
std::vector<GivenAttribute> read_all(const Schema& schema, const Source* source) {
  std::vector<GivenAttribute> given;
  for (const AttributeSchema& attribute : schema.attributes) given.push_back(read(source, attribute.name));
  return given;
}

}  // namespace

std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtKernelInfo* info) {
  return read_all(schema, info);
}

std::vector<GivenAttribute> read_attributes(const Schema& schema, const OrtShapeInferContext* context) {
  return read_all(schema, context);
}

const char* find_stray_attribute(const Schema& schema, const OrtKernelInfo* info) {
  const auto is_stray = [&](const char* name) {
    const bool is_own =
        std::any_of(schema.attributes.begin(), schema.attributes.end(),
                    [&](const AttributeSchema& own) { return std::strcmp(own.name, name) == 0; });
    return !is_own && !std::holds_alternative<Missing>(read(info, name));
  };
  for (const char* name : kForeignNames) {
    if (is_stray(name)) return name;
  }
  for (const Schema& other : schemas()) {
    for (const AttributeSchema& attribute : other.attributes) {
      if (is_stray(attribute.name)) return attribute.name;
    }
  }
  return nullptr;
}

}  // namespace moespec::ort
