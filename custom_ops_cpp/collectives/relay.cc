// The functions of the table that moespec.distributed registers. They are private to that package.
//
// Python may raise, for Ctrl-C, as it enters a callback and before any `try`. ctypes then returns an
// arbitrary value, which could pass for success. So these functions leave their arguments on a desk, resume a
// generator that waits inside its `try`, and count a collective as failed unless that says otherwise.
#include <algorithm>

#include "include/moespec.h"

namespace {

// `_Desk` of groups.py.
struct Desk {
  void (*resume)();
  int64_t size;
  int64_t* order;  // Whether it is an all-gather, the two addresses, and the bytes to and from each rank.
  const char* failure;
};

const char* relay(Desk& desk, bool is_gather, const void* send, void* receive) {
  desk.order[0] = is_gather;
  desk.order[1] = reinterpret_cast<intptr_t>(send);
  desk.order[2] = reinterpret_cast<intptr_t>(receive);
  desk.failure = "Python was interrupted";
  desk.resume();
  return desk.failure;
}

}  // namespace

extern "C" MOESPEC_EXPORT const char* MoespecRelayAllGather(void* state, const void* send, void* receive,
                                                            int64_t bytes) {
  Desk& desk = *static_cast<Desk*>(state);
  std::fill_n(desk.order + 3, 2 * desk.size, bytes);
  return relay(desk, true, send, receive);
}

extern "C" MOESPEC_EXPORT const char* MoespecRelayAllToAll(void* state, const void* send,
                                                           const int64_t* send_bytes, void* receive,
                                                           const int64_t* receive_bytes) {
  Desk& desk = *static_cast<Desk*>(state);
  std::copy_n(receive_bytes, desk.size, std::copy_n(send_bytes, desk.size, desk.order + 3));
  return relay(desk, false, send, receive);
}
