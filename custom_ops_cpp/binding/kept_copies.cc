#include "binding/kept_copies.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <string>
#include <utility>

#include "binding/ort_api.h"
#include "binding/sanitizers.h"
#include "binding/system_memory.h"

namespace moespec::ort {
namespace {

// The constant inputs of all the process's nodes that have no copy. A session makes all its nodes before it
// runs one, so the first call knows whether the whole model fits.
std::atomic<size_t> uncopied_bytes{0};

// What copies must leave for caches, activations and other processes.
double reserve_beside(double copies) {
  constexpr double kLeastBytes = 0x1p31, kMostShare = 0.2;
  return std::min(std::max(copies, kLeastBytes), kMostShare * memory_limit());
}

// Null if the system refuses. Large pages make a copy faster to read.
std::shared_ptr<uint8_t> map_memory(size_t bytes) {
  if (kSanitized) {
    constexpr std::align_val_t kLine{64};
    return {static_cast<uint8_t*>(operator new(bytes, kLine)),
            [=](uint8_t* block) { operator delete(block, kLine); }};
  }
  constexpr size_t kLargePage = 2 << 20;
  const size_t length = bytes + (bytes < kLargePage ? 0 : kLargePage);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  void* start = mapping;
  if (size_t room = length; bytes >= kLargePage) std::align(kLargePage, bytes, start, room);
#if defined(MADV_HUGEPAGE)
  madvise(start, bytes / kLargePage * kLargePage, MADV_HUGEPAGE);
#endif
  return {static_cast<uint8_t*>(start), [=](uint8_t*) { munmap(mapping, length); }};
}

}  // namespace

KeptCopies::KeptCopies(const OrtKernelInfo* info, size_t input_count) {
  const char* name = "moespec.pack_weights";
  std::string setting = configuration_entry(info, name);
  if (setting.empty()) {
    const char* variable = std::getenv(name = "MOESPEC_PACK_WEIGHTS");
    setting = variable ? variable : "";
  }
  if (setting == "never") return;
  always_ = setting == "always";
  if (!always_ && !setting.empty() && setting != "auto")
    fail(name, " is ", in_quotes(setting), ", but must be auto, always or never");
  size_t total = 0;
  for (size_t index = 0; index < input_count; ++index) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    // This may fail for an input that the node leaves out.
    if (!succeeded(api.KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value)) || !is_constant)
      continue;
    const Tensor tensor = view_of(value);
    if (tensor.bytes() == 0 || constant_at(tensor.memory)) continue;
    constants_.push_back({tensor.memory, tensor.bytes(), false});
    total += tensor.bytes();
  }
  uncopied_bytes += total;
}

KeptCopies::~KeptCopies() {
  for (const Constant& constant : constants_) uncopied_bytes -= constant.is_copied ? 0 : constant.bytes;
}

KeptCopies::Constant* KeptCopies::constant_at(const void* memory) {
  const auto found = std::find_if(constants_.begin(), constants_.end(),
                                  [&](const Constant& constant) { return constant.memory == memory; });
  return found == constants_.end() ? nullptr : &*found;
}

bool KeptCopies::is_worth_making(const CopyRequest& request) {
  if (always_) return true;
  if (!is_mapped_from_file(request.inputs[0])) return false;
  // Asked anew for each copy, as other ranks on this machine may be making theirs.
  const auto needed = static_cast<double>(std::max(uncopied_bytes.load(), request.bytes));
  return needed + reserve_beside(needed) <= free_memory();
}

const uint8_t* KeptCopies::find_or_make(const CopyRequest& request,
                                        const std::function<void(uint8_t*)>& fill) {
  for (const void* input : request.inputs) {
    if (input && !constant_at(input)) return nullptr;
  }
  if (request.bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  for (const Copy& copy : copies_) {
    if (copy.request.inputs == request.inputs && copy.request.form == request.form) return copy.memory.get();
  }
  const std::shared_ptr<uint8_t> memory = is_worth_making(request) ? map_memory(request.bytes) : nullptr;
  if (memory) {
    fill(memory.get());
    for (const void* input : request.inputs) {
      Constant* constant = constant_at(input);
      if (constant == nullptr) continue;
      release_file_pages(constant->memory, constant->bytes);
      if (!std::exchange(constant->is_copied, true)) uncopied_bytes -= constant->bytes;
    }
  }
  copies_.push_back({request, memory});
  return memory.get();
}

}  // namespace moespec::ort
