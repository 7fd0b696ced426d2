// The values of the constraint language, with the meaning that spec/evaluation.py gives them.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string_view>

namespace moespec {

// An integer, a real, a string, or unknown. Unknown spreads as in Kleene's logic. Integers have 128 bits and
// saturate, so a product of hostile sizes compares as large instead of wrapping round.
class Value {
 public:
  __extension__ using Integer = __int128;

  constexpr Value() = default;
  static constexpr Value of_integer(Integer number) { return Value(Kind::kInteger, number, 0, {}); }
  static constexpr Value of_real(double number) { return Value(Kind::kReal, 0, number, {}); }
  static constexpr Value of_text(std::string_view text) { return Value(Kind::kText, 0, 0, text); }

  bool known() const { return kind_ != Kind::kUnknown; }
  bool is_false() const {
    return kind_ == Kind::kInteger ? integer_ == 0 : kind_ == Kind::kReal && real_ == 0;
  }
  bool is_true() const { return known() && !is_false(); }

  // -1 unless it is an integer that can be a size.
  int64_t extent() const {
    return kind_ == Kind::kInteger && 0 <= integer_ && integer_ <= INT64_MAX ? integer() : -1;
  }
  int64_t integer() const { return static_cast<int64_t>(integer_); }
  double real() const { return kind_ == Kind::kReal ? real_ : static_cast<double>(integer_); }
  std::string_view text() const { return text_; }

  friend Value operator+(const Value& a, const Value& b);
  friend Value operator-(const Value& a, const Value& b);
  friend Value operator*(const Value& a, const Value& b);
  // Both round towards minus infinity, and are unknown for a zero divisor.
  friend Value operator/(const Value& a, const Value& b);
  friend Value operator%(const Value& a, const Value& b);

  friend Value operator==(const Value& a, const Value& b) { return compare(a, b, std::equal_to<>()); }
  friend Value operator!=(const Value& a, const Value& b) { return compare(a, b, std::not_equal_to<>()); }
  friend Value operator<(const Value& a, const Value& b) { return compare(a, b, std::less<>()); }
  friend Value operator<=(const Value& a, const Value& b) { return compare(a, b, std::less_equal<>()); }
  friend Value operator>(const Value& a, const Value& b) { return b < a; }
  friend Value operator>=(const Value& a, const Value& b) { return b <= a; }

  friend Value operator!(const Value& a) { return a.known() ? of_integer(a.is_false()) : Value(); }
  friend Value operator&&(const Value& a, const Value& b) {
    if (a.is_false() || b.is_false()) return of_integer(0);
    return a.known() && b.known() ? of_integer(1) : Value();
  }
  friend Value operator||(const Value& a, const Value& b) { return !(!a && !b); }

  friend std::ostream& operator<<(std::ostream& out, const Value& value);

 private:
  enum class Kind { kUnknown, kInteger, kReal, kText };

  constexpr Value(Kind kind, Integer whole, double fractional, std::string_view characters)
      : integer_(whole), real_(fractional), text_(characters), kind_(kind) {}

  template <class Comparison>
  static Value compare(const Value& a, const Value& b, Comparison holds) {
    if (a.kind_ == Kind::kInteger && b.kind_ == Kind::kInteger)
      return of_integer(holds(a.integer_, b.integer_));
    if (!a.known() || !b.known()) return Value();
    return of_integer(a.kind_ == Kind::kText ? holds(a.text_, b.text_) : holds(a.real(), b.real()));
  }

  template <class OnIntegers, class OnReals>
  static Value calculate(const Value& a, const Value& b, OnIntegers on_integers, OnReals on_reals);

  Integer integer_ = 0;
  double real_ = 0;
  std::string_view text_;
  Kind kind_ = Kind::kUnknown;
};

inline Value choose(const Value& condition, const Value& if_true, const Value& if_false) {
  return !condition.known() ? Value() : condition.is_true() ? if_true : if_false;
}
inline Value min(const Value& a, const Value& b) { return choose(b < a, b, a); }
inline Value max(const Value& a, const Value& b) { return choose(b > a, b, a); }
inline Value len(const Value& a) { return a.known() ? Value::of_integer(a.text().size()) : Value(); }

}  // namespace moespec
