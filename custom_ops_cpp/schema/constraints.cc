#include "schema/constraints.h"

#include <algorithm>

namespace moespec {
namespace {

// Each function below returns the offending values in words, or nothing.

void append(std::string& list, const std::string& item) { list += list.empty() ? item : ", " + item; }

std::string format(const Shape& shape) {
  std::string list;
  for (int64_t extent : shape) append(list, extent < 0 ? "?" : std::to_string(extent));
  return "[" + list + "]";
}

std::string wrong_names(const Scope& scope) {
  std::string list;
  const Table<TensorSchema> inputs = scope.schema().inputs;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].optional && !scope.input(index).present()) {
      append(list, concat(inputs[index].name, " is missing"));
    }
  }
  if (const char* stray = scope.attributes().stray()) append(list, in_quotes(stray) + " is not an attribute");
  return list;
}

std::string wrong_attribute(const Scope& scope, size_t index) {
  if (scope.attribute(index).known()) return {};
  struct Wording {
    const char* name;
    bool wants_float;
    std::string operator()(Missing) const { return concat(name, " is missing"); }
    std::string operator()(OtherType) const { return concat(name, " is not a single number or string"); }
    std::string operator()(int64_t value) const { return concat("got ", name, " = ", value); }
    std::string operator()(float value) const {
      return concat("got ", name, " = ", Value::of_real(value), wants_float ? "" : ", a float");
    }
    std::string operator()(const std::string& value) const {
      return concat("got ", name, " = ", in_quotes(value));
    }
  };
  const AttributeSchema& attribute = scope.schema().attributes[index];
  return std::visit(Wording{attribute.name, attribute.type == AttributeSchema::Type::kNumber},
                    scope.attributes().given(index));
}

std::string wrong_dtype(const Scope& scope, size_t first) {
  const Table<TensorSchema> inputs = scope.schema().inputs;
  const auto is_concerned = [&](size_t index) {
    return inputs[index].type == inputs[first].type && scope.input(index).present();
  };
  const DType expected = scope.type(inputs[first]);
  bool agree = true;
  for (size_t index = first; index < inputs.size(); ++index) {
    if (is_concerned(index) && scope.input(index).dtype != expected) agree = false;
  }
  if (agree) return {};
  std::string list;
  for (size_t index = first; index < inputs.size(); ++index) {
    if (is_concerned(index)) append(list, concat(inputs[index].name, ' ', name_of(scope.input(index).dtype)));
  }
  return "got " + list;
}

std::string wrong_shape(const Scope& scope, size_t index) {
  const Layout* layout = scope.layout(scope.schema().inputs[index]);
  if (layout == nullptr || !scope.rank(index).known()) return {};
  const Shape& found = scope.input(index).shape;
  const auto fits = [&](int64_t extent, const Layout::Axis& axis) {
    return extent < 0 || !(axis.extent(scope) == Value::of_integer(extent)).is_false();
  };
  if (std::equal(found.begin(), found.end(), layout->axes.begin(), layout->axes.end(), fits)) return {};
  return concat("expected ", format(scope.shape(*layout)), ", got ", format(found));
}

Shape coordinates(int64_t position, const Shape& shape) {
  Shape result(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) result[axis] = position % shape[axis];
  return result;
}

std::string false_condition(const Scope& scope, const Constraint& constraint) {
  if (!constraint.holds(scope).is_false()) return {};
  std::string list;
  for (const Constraint::Witness& witness : constraint.witnesses) {
    if (witness.value) {
      if (const Value value = witness.value(scope); value.known())
        append(list, concat(witness.name, " = ", value));
    } else if (const auto at = scope.offending_position(); at && *at < scope.input(witness.input).size()) {
      const Shape where = coordinates(*at, scope.input(witness.input).shape);
      append(list, concat(witness.name, format(where), " = ", scope.element(witness.input, *at)));
    }
  }
  return "got " + list;
}

std::string offence(const Scope& scope, const Constraint& constraint) {
  switch (constraint.check) {
    case Constraint::Check::kNames:
      return wrong_names(scope);
    case Constraint::Check::kAttribute:
      return wrong_attribute(scope, constraint.subject);
    case Constraint::Check::kDtype:
      return wrong_dtype(scope, constraint.subject);
    case Constraint::Check::kShape:
      return wrong_shape(scope, constraint.subject);
    case Constraint::Check::kStatic:
    case Constraint::Check::kData:
      return false_condition(scope, constraint);
    case Constraint::Check::kRanks:
      break;  // One rank cannot tell.
  }
  return {};
}

std::string rule(const Constraint& constraint) {
  return std::string(constraint.id) + ": " + constraint.text + "; ";
}

const Constraint& ranks_constraint(const Schema& schema) {
  for (const Constraint& constraint : schema.constraints) {
    if (constraint.check == Constraint::Check::kRanks) return constraint;
  }
  fail(schema.name, " has groups but no constraint on its ranks");
}

}  // namespace

std::optional<std::string> first_violation(const Scope& scope, Checks checks) {
  for (const Constraint& constraint : scope.schema().constraints) {
    if (checks == Checks::kOfData && constraint.check != Constraint::Check::kData) continue;
    const std::string values = offence(scope, constraint);
    if (!values.empty()) return rule(constraint) + values;
  }
  return std::nullopt;
}

std::string rule_for_ranks(const Schema& schema) { return rule(ranks_constraint(schema)); }

std::string shared_facts(const Scope& scope) {
  const Schema& schema = scope.schema();
  const Table<std::string_view> may_differ = ranks_constraint(schema).may_differ;
  std::ostringstream facts;
  const auto state = [&](std::string_view name, const auto& value) {
    if (std::find(may_differ.begin(), may_differ.end(), name) != may_differ.end()) return;
    facts << name << " is " << value << '\n';
  };
  state("the operator", schema.name);
  for (size_t index = 0; index < schema.attributes.size(); ++index) {
    // A name only finds the group within this process. Ranks that have met evidently mean the same one.
    const bool names_group = std::any_of(schema.groups.begin(), schema.groups.end(),
                                         [&](const GroupSchema& group) { return group.name == index; });
    if (!names_group) state(schema.attributes[index].name, scope.attribute(index));
  }
  for (size_t index = 0; index < schema.sizes.size(); ++index)
    state(schema.sizes[index].name, scope.size(index));
  for (size_t index = 0; index < schema.inputs.size(); ++index) {
    state(schema.inputs[index].name, name_of(scope.input(index).dtype));
  }
  return facts.str();
}

}  // namespace moespec
