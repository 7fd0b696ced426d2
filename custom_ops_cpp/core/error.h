#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace moespec {

// What a kernel throws. The binding turns it into the status that the caller of Run receives.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The call breaks a numbered constraint. The message starts with its id.
class ConstraintError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

// A model's string, fit for a message: short, and ASCII, because Python drops a message that is not UTF-8.
inline std::string in_quotes(std::string_view text) {
  constexpr size_t kShown = 64;
  std::string shown = "'";
  for (char character : text.substr(0, kShown))
    shown += ' ' <= character && character <= '~' ? character : '?';
  return shown + (text.size() > kShown ? "...'" : "'");
}

}  // namespace moespec
