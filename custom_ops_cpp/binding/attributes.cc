#include "binding/attributes.h"

#include <cstring>

#include "binding/ort_api.h"

namespace moespec::ort {
namespace {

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

}  // namespace moespec::ort
