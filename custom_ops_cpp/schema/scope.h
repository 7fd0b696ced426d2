// What is known of one call, and the sizes that follow: the C++ side of spec/call.py.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"
#include "schema/schema.h"

namespace moespec {

// An attribute as a node gives it.
struct Missing {};
struct OtherType {};
using GivenAttribute = std::variant<Missing, OtherType, int64_t, float, std::string>;

// A node's attributes with defaults filled in. One that breaks its constraint reads as unknown.
class Attributes {
 public:
  Attributes(const Schema& schema, std::vector<GivenAttribute> given, const char* stray = nullptr);
  Attributes(const Attributes&) = delete;
  Attributes& operator=(const Attributes&) = delete;

  const GivenAttribute& given(size_t index) const { return given_[index]; }
  const Value& value(size_t index) const { return values_[index]; }
  // The name of one that the node has and the operator lacks, or null.
  const char* stray() const { return stray_; }

 private:
  std::vector<GivenAttribute> given_;
  std::vector<Value> values_;  // Strings point into given_.
  const char* stray_;
};

// Before a call runs, a negative extent is unknown, and an empty shape may be an unknown rank.
enum class Stage { kInference, kRun };

class Scope {
 public:
  Scope(const Schema& schema, const Attributes& attributes, std::vector<Tensor> inputs, Stage stage);

  const Schema& schema() const { return schema_; }
  const Attributes& attributes() const { return attributes_; }
  const Tensor& input(size_t index) const { return inputs_[index]; }
  const std::vector<Tensor>& inputs() const { return inputs_; }
  Stage stage() const { return stage_; }

  // Null if the call does not tell which one applies.
  const Layout* layout(const TensorSchema& tensor) const;
  // With -1 for an unknown extent.
  Shape shape(const Layout& layout) const;
  // Undefined if no input of its type has an allowed dtype, or if its expression is unknown.
  DType type(const TensorSchema& tensor) const;
  bool has_allowed_dtype(size_t input) const;
  bool exists(const TensorSchema& output) const { return !output.when || output.when(*this).is_true(); }

  // The vocabulary of expressions.
  const Value& attribute(size_t index) const { return attributes_.value(index); }
  Value size(size_t index) const;
  Value present(size_t input) const { return Value::of_integer(inputs_[input].present()); }
  Value dtype(size_t input) const;
  Value rank(size_t input) const;
  Value sum(size_t input) const;

  Value element(size_t input, int64_t index) const {
    const Tensor& tensor = inputs_[input];
    if (tensor.dtype == DType::kInt32) return Value::of_integer(tensor.data<int32_t>()[index]);
    if (tensor.dtype == DType::kFloat32) return Value::of_real(tensor.data<float>()[index]);
    return rare_element(tensor, index);
  }

  // Whether `condition(index)` holds at every position of these inputs.
  template <class Condition>
  Value all(std::initializer_list<size_t> inputs, const Condition& condition) const {
    if (!are_comparable(inputs)) return Value();
    for (int64_t index = 0, count = inputs_[*inputs.begin()].size(); index < count; ++index) {
      if (condition(index).is_false()) {
        offending_position_ = index;
        return Value::of_integer(0);
      }
    }
    return Value::of_integer(1);
  }

  // Where `all` last found its condition false.
  std::optional<int64_t> offending_position() const { return offending_position_; }

 private:
  static Value rare_element(const Tensor& tensor, int64_t index);
  bool are_comparable(std::initializer_list<size_t> inputs) const;

  const Schema& schema_;
  const Attributes& attributes_;
  std::vector<Tensor> inputs_;
  Stage stage_;
  std::vector<Value> bound_sizes_;
  mutable std::optional<int64_t> offending_position_;
};

}  // namespace moespec
