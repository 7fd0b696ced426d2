#include "schema/value.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "core/error.h"

namespace moespec {
namespace {

using Integer = Value::Integer;

// Two of these still add without overflow.
constexpr Integer kSaturated = Integer{1} << 125;

Integer saturating_product(Integer a, Integer b) {
  Integer product;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  return (a < 0) == (b < 0) ? kSaturated : -kSaturated;
}

Integer floor_quotient(Integer a, Integer b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

}  // namespace

template <class OnIntegers, class OnReals>
Value Value::calculate(const Value& a, const Value& b, OnIntegers on_integers, OnReals on_reals) {
  if (!a.known() || !b.known()) return Value();
  if (a.kind_ == Kind::kReal || b.kind_ == Kind::kReal) return of_real(on_reals(a.real(), b.real()));
  return of_integer(std::clamp(on_integers(a.integer_, b.integer_), -kSaturated, kSaturated));
}

Value operator+(const Value& a, const Value& b) {
  return Value::calculate(a, b, std::plus<>(), std::plus<>());
}

Value operator-(const Value& a, const Value& b) {
  return Value::calculate(a, b, std::minus<>(), std::minus<>());
}

Value operator*(const Value& a, const Value& b) {
  return Value::calculate(a, b, saturating_product, std::multiplies<>());
}

Value operator/(const Value& a, const Value& b) {
  if (b.is_false()) return Value();
  return Value::calculate(a, b, floor_quotient, [](double x, double y) { return std::floor(x / y); });
}

Value operator%(const Value& a, const Value& b) { return a - a / b * b; }

std::ostream& operator<<(std::ostream& out, const Value& value) {
  switch (value.kind_) {
    case Value::Kind::kUnknown:
      return out << '?';
    case Value::Kind::kText:
      return out << in_quotes(value.text_);
    case Value::Kind::kInteger:
      if (value.integer_ == value.integer()) return out << value.integer();
      break;
    case Value::Kind::kReal:
      break;
  }
  out.precision(9);  // Enough to tell any two float32 values apart.
  return out << value.real();
}

}  // namespace moespec
