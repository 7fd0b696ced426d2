#include "schema/scope.h"

#include <algorithm>
#include <cmath>

namespace moespec {
namespace {

Value typed_value(const AttributeSchema& schema, const GivenAttribute& given) {
  using Type = AttributeSchema::Type;
  if (std::holds_alternative<Missing>(given)) return schema.default_value;
  if (const auto* integer = std::get_if<int64_t>(&given)) {
    if (schema.type == Type::kInteger) return Value::of_integer(*integer);
    if (schema.type == Type::kNumber) return Value::of_real(static_cast<float>(*integer));
  }
  if (const auto* real = std::get_if<float>(&given)) {
    if (schema.type == Type::kNumber && std::isfinite(*real)) return Value::of_real(*real);
  }
  if (const auto* text = std::get_if<std::string>(&given)) {
    if (schema.type == Type::kString) return Value::of_text(*text);
  }
  return Value();
}

}  // namespace

Attributes::Attributes(const Schema& schema, std::vector<GivenAttribute> given, const char* stray)
    : given_(std::move(given)), stray_(stray) {
  for (size_t index = 0; index < given_.size(); ++index) {
    const Value value = typed_value(schema.attributes[index], given_[index]);
    values_.push_back(schema.attributes[index].is_valid(value).is_true() ? value : Value());
  }
}

Scope::Scope(const Schema& schema, const Attributes& attributes, std::vector<Tensor> inputs, Stage stage)
    : schema_(schema),
      attributes_(attributes),
      inputs_(std::move(inputs)),
      stage_(stage),
      bound_sizes_(schema.sizes.size()) {
  // The first input to have a size decides it.
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const Layout* expected = layout(schema.inputs[index]);
    const Shape& found = inputs_[index].shape;
    if (expected == nullptr || expected->axes.size() != found.size()) continue;
    for (size_t axis = 0; axis < found.size(); ++axis) {
      const int size = expected->axes[axis].size;
      if (size >= 0 && found[axis] >= 0 && !bound_sizes_[size].known()) {
        bound_sizes_[size] = Value::of_integer(found[axis]);
      }
    }
  }
}

const Layout* Scope::layout(const TensorSchema& tensor) const {
  for (const Layout& each : tensor.layouts) {
    if (!each.when || each.when(*this).is_true()) return &each;
  }
  return nullptr;
}

Shape Scope::shape(const Layout& layout) const {
  Shape extents;
  extents.reserve(layout.axes.size());
  for (const Layout::Axis& axis : layout.axes) extents.push_back(axis.extent(*this).extent());
  return extents;
}

DType Scope::type(const TensorSchema& tensor) const {
  if (tensor.dtypes.size() == 1) return tensor.dtypes[0];
  if (tensor.dtype) {
    const Value name = tensor.dtype(*this);
    for (DType each : tensor.dtypes) {
      if (name.text() == name_of(each)) return each;
    }
    return DType::kUndefined;
  }
  for (size_t index = 0; index < inputs_.size(); ++index) {
    if (schema_.inputs[index].type == tensor.type && has_allowed_dtype(index)) return inputs_[index].dtype;
  }
  return DType::kUndefined;
}

bool Scope::has_allowed_dtype(size_t input) const {
  const Table<DType> allowed = schema_.inputs[input].dtypes;
  return std::find(allowed.begin(), allowed.end(), inputs_[input].dtype) != allowed.end();
}

Value Scope::size(size_t index) const {
  const Expression formula = schema_.sizes[index].value;
  const Value derived = formula ? formula(*this) : Value();
  return derived.known() ? derived : bound_sizes_[index];
}

Value Scope::dtype(size_t input) const {
  return has_allowed_dtype(input) ? Value::of_text(name_of(inputs_[input].dtype)) : Value();
}

Value Scope::rank(size_t input) const {
  const Tensor& tensor = inputs_[input];
  if (!tensor.present() || (stage_ == Stage::kInference && tensor.shape.empty())) return Value();
  return Value::of_integer(tensor.shape.size());
}

Value Scope::sum(size_t input) const {
  if (!are_comparable({input})) return Value();
  Value total = Value::of_integer(0);
  for (int64_t index = 0, count = inputs_[input].size(); index < count; ++index) {
    total = total + element(input, index);
  }
  return total;
}

Value Scope::rare_element(const Tensor& tensor, int64_t index) {
  switch (tensor.dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return Value::of_integer(tensor.data<uint8_t>()[index]);
    case DType::kInt8:
      return Value::of_integer(tensor.data<int8_t>()[index]);
    case DType::kInt64:
      return Value::of_integer(tensor.data<int64_t>()[index]);
    case DType::kFloat64:
      return Value::of_real(tensor.data<double>()[index]);
    default:
      return visit_float(tensor.dtype, [&](auto tag) {
        return Value::of_real(static_cast<float>(tensor.data<decltype(tag)>()[index]));
      });
  }
}

bool Scope::are_comparable(std::initializer_list<size_t> inputs) const {
  return stage_ == Stage::kRun && std::all_of(inputs.begin(), inputs.end(), [&](size_t input) {
           return has_allowed_dtype(input) && inputs_[input].shape == inputs_[*inputs.begin()].shape;
         });
}

}  // namespace moespec
