// What a build with MOESPEC_SANITIZE does differently, because onnxruntime itself is not instrumented.
#pragma once

#ifdef MOESPEC_SANITIZE_THREADS
#include <sanitizer/tsan_interface.h>
#endif

namespace moespec::ort {

// onnxruntime pads its buffers and cuts them from an arena, which would hide an overrun. So every output,
// piece of scratch memory and packed copy is a heap block of its exact size.
#ifdef MOESPEC_SANITIZE
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// Tells ThreadSanitizer of an order that onnxruntime's pool keeps: `send` happens before a later `receive`.
struct Handover {
#ifdef MOESPEC_SANITIZE_THREADS
  void send() { __tsan_release(this); }
  void receive() { __tsan_acquire(this); }
#else
  void send() {}
  void receive() {}
#endif
};

}  // namespace moespec::ort
