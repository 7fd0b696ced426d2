// An operator's JSON schema as C++ data. generator/ writes one of these for each, with its expressions
// compiled.
#pragma once

#include <string_view>
#include <vector>

#include "core/context.h"
#include "schema/value.h"

namespace moespec {

class RankGroup;
class Scope;

using Expression = Value (*)(const Scope&);

// A view of a constant array.
template <class Row>
class Table {
 public:
  constexpr Table() = default;
  template <size_t kSize>
  constexpr Table(const Row (&rows)[kSize]) : rows_(rows), size_(kSize) {}

  const Row* begin() const { return rows_; }
  const Row* end() const { return rows_ + size_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Row& operator[](size_t index) const { return rows_[index]; }

 private:
  const Row* rows_ = nullptr;
  size_t size_ = 0;
};

struct AttributeSchema {
  enum class Type { kInteger, kNumber, kString };

  const char* name;
  Type type;
  Value default_value;  // Unknown for a required attribute.
  Value (*is_valid)(const Value&);
};

struct SizeSchema {
  const char* name;
  Expression value;  // Null for a size that an input's shape gives.
};

struct Layout {
  struct Axis {
    Expression extent;
    int size;  // Its position in Schema::sizes if the extent is just a name, else -1.
  };

  Expression when;  // Null: always.
  Table<Axis> axes;
};

struct TensorSchema {
  const char* name;
  std::string_view type;  // A type variable, or a dtype.
  Table<DType> dtypes;
  Expression dtype;  // Names one of them, for an output whose type no input has. Otherwise null.
  bool optional;
  Expression when;  // Whether an output exists. Null: always.
  Table<Layout> layouts;
};

struct Constraint {
  enum class Check { kNames, kAttribute, kDtype, kShape, kStatic, kData, kRanks };

  // What a message shows: a scalar, or else the first offending element of an input.
  struct Witness {
    const char* name;
    Expression value;
    size_t input;
  };

  const char* id;
  const char* text;
  Check check;
  size_t subject;  // The attribute, the input, or the first input of the type.
  Expression holds;
  Table<Witness> witnesses;
  Table<std::string_view> may_differ;
};

// The attributes that give a group's name and its number of ranks.
struct GroupSchema {
  size_t name;
  size_t size;
};

// A valid call, before it has an operator's type.
struct Arguments {
  const Scope& scope;
  std::vector<OutputTensor> outputs;
  std::vector<RankGroup*> groups;
};

struct Schema {
  const char* name;
  const char* domain;
  int first_version;  // The newest version's kernel serves them all.
  Table<AttributeSchema> attributes;
  Table<SizeSchema> sizes;
  Table<TensorSchema> inputs;
  Table<TensorSchema> outputs;
  Table<Constraint> constraints;
  Table<GroupSchema> groups;
  void (*compute)(const Arguments& call, Context& context);
};

// Every operator that has a kernel.
Table<Schema> schemas();

}  // namespace moespec
