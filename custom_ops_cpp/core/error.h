#pragma once

#include <sstream>
#include <stdexcept>

namespace moespec {

// What a kernel throws. The binding turns it into the status that the caller of Run receives.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace moespec
