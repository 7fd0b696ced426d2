#include "binding/system_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace moespec::ort {
namespace {

uintptr_t page_size() { return static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)); }

// The number after a word in one of the kernel's tables, or 0.
double field(const std::string& path, const std::string& name) {
  std::ifstream table(path);
  for (std::string word; table >> word;) {
    if (double value; word == name && table >> value) return value;
  }
  return 0;
}

struct Limit {
  double bytes;
  double held;  // What cannot be dropped: anonymous memory, and files that lie in memory, as in /dev/shm.
};

// Those of the process's control groups and of all above them, in either version of the interface.
std::vector<Limit> group_limits() {
  static constexpr struct {
    const char *marker, *root, *limit, *anonymous, *shared;
  } kVersions[] = {
      {"::", "/sys/fs/cgroup", "/memory.max", "anon", "shmem"},
      {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "total_rss", "total_shmem"}};
  std::vector<Limit> limits;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const auto& version : kVersions) {
      const std::string marker = version.marker;
      const size_t at = line.find(marker + "/");
      if (at == std::string::npos) continue;
      for (std::string path = line.substr(at + marker.size());; path.resize(path.rfind('/'))) {
        const std::string folder = version.root + path, usage = folder + "/memory.stat";
        if (double bytes; std::ifstream(folder + version.limit) >> bytes)
          limits.push_back({bytes, field(usage, version.anonymous) + field(usage, version.shared)});
        if (path.empty()) break;
      }
    }
  }
  return limits;
}

// Bits of an entry of /proc/self/pagemap. A page that the process has written to is no longer a file's.
constexpr uint64_t kOfFile = uint64_t{1} << 61, kPresentOrSwapped = uint64_t{3} << 62;

// Empty if the system does not tell.
std::vector<uint64_t> page_entries(uintptr_t first_page, size_t count) {
  std::vector<uint64_t> entries(count);
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  const auto bytes = static_cast<ssize_t>(count * sizeof(uint64_t));
  if (pread(file, entries.data(), bytes, static_cast<off_t>(first_page * sizeof(uint64_t))) != bytes)
    entries.clear();
  close(file);
  return entries;
}

}  // namespace

double memory_limit() {
  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(page_size());
  for (const Limit& limit : group_limits()) bytes = std::min(bytes, limit.bytes);
  return bytes;
}

double free_memory() {
  double bytes = 1024 * field("/proc/meminfo", "MemAvailable:");
  for (const Limit& limit : group_limits()) bytes = std::min(bytes, limit.bytes - limit.held);
  for (const auto& [resource, used] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      bytes = std::min(bytes, static_cast<double>(limit.rlim_cur) - 1024 * field("/proc/self/status", used));
  }
  return bytes;
}

bool is_mapped_from_file(const void* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));  // Only a page that is present tells.
  const std::vector<uint64_t> entries = page_entries(reinterpret_cast<uintptr_t>(address) / page_size(), 1);
  return !entries.empty() && (entries[0] & kOfFile);
}

void release_file_pages(const void* start, size_t bytes) {
  constexpr uintptr_t kPagesAtOnce = 8192;
  const uintptr_t size = page_size(), address = reinterpret_cast<uintptr_t>(start),
                  end = (address + bytes) / size;
  for (uintptr_t page = (address + size - 1) / size; page < end; page += kPagesAtOnce) {
    const std::vector<uint64_t> entries = page_entries(page, std::min(kPagesAtOnce, end - page));
    // Dropping any other page would lose what it holds.
    const auto is_safe = [](uint64_t entry) { return (entry & kOfFile) || !(entry & kPresentOrSwapped); };
    if (std::all_of(entries.begin(), entries.end(), is_safe))
      madvise(reinterpret_cast<void*>(page * size), entries.size() * size, MADV_DONTNEED);
  }
}

}  // namespace moespec::ort
