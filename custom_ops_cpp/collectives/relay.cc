// The functions of the table that moespec.distributed registers. They are private to that package.
//
// Python may raise, for Ctrl-C, as it enters a callback and before any `try`. ctypes then returns an
// arbitrary value, which could pass for success. So these functions leave their arguments on a desk, resume a
// generator that waits inside its `try`, and count a collective as failed unless that says otherwise.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>

#include "include/moespec.h"

namespace {

// `Shortcut` of engine.py: two functions of the MPI that mpi4py has loaded. An expert's weights push the
// interpreter out of the caches, after which a collective through it takes several times as long.
struct Shortcut {
  void (*start)();  // MPI_Ialltoallw
  void (*test)();   // MPI_Test
  int64_t handle_bytes;
  int64_t most_bytes;
  const void* communicator;  // Where mpi4py keeps the handle, which it makes null if that is freed.
  const void* types;         // MPI_BYTE for each rank
  int* places;               // Room for the counts and offsets, to and from each rank.
  uint64_t request;
  int64_t error;
};

enum Kind : int64_t { kAllToAll, kAllGather, kFinishShortcut };

// `_Desk` of groups.py.
struct Desk {
  void (*resume)();
  int64_t rank, size;
  int64_t* order;  // The kind, the two addresses, and the bytes to and from each rank.
  Shortcut* shortcut;
  int64_t bytes_sent;
  const char* failure;
};

const char* ask_python(Desk& desk, Kind kind, const void* send, void* receive) {
  desk.order[0] = kind;
  desk.order[1] = reinterpret_cast<intptr_t>(send);
  desk.order[2] = reinterpret_cast<intptr_t>(receive);
  desk.failure = "Python was interrupted";
  desk.resume();
  return desk.failure;
}

// False if it fails or takes long. Python then goes on, since it hears Ctrl-C and knows the time-out.
template <class Handle>
bool take_shortcut(Shortcut& mpi, int64_t size, const void* send, void* receive) {
  using Start = int(const void*, const int*, const int*, const void*, void*, const int*, const int*,
                    const void*, Handle, Handle*);
  using Test = int(Handle*, int*, void*);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(5);
  const int *to = mpi.places, *from = mpi.places + 2 * size;
  Handle communicator, request{};
  std::memcpy(&communicator, mpi.communicator, sizeof communicator);
  int is_done = 0;
  int64_t status[8];  // Larger than any MPI_Status.
  mpi.error = reinterpret_cast<Start*>(mpi.start)(send, to, to + size, mpi.types, receive, from, from + size,
                                                  mpi.types, communicator, &request);
  while (mpi.error == 0) {
    mpi.error = reinterpret_cast<Test*>(mpi.test)(&request, &is_done, status);
    if (is_done || std::chrono::steady_clock::now() > deadline) break;
    std::this_thread::yield();
  }
  mpi.request = request;
  return is_done && mpi.error == 0;
}

void write_places(const int64_t* bytes, int64_t size, int* places) {
  std::copy_n(bytes, size, places);
  std::exclusive_scan(places, places + size, places + size, 0);
}

}  // namespace

extern "C" MOESPEC_EXPORT const char* MoespecRelayAllGather(void* state, const void* send, void* receive,
                                                            int64_t bytes) {
  Desk& desk = *static_cast<Desk*>(state);
  desk.bytes_sent += bytes * (desk.size - 1);
  std::fill_n(desk.order + 3, 2 * desk.size, bytes);
  return ask_python(desk, kAllGather, send, receive);
}

extern "C" MOESPEC_EXPORT const char* MoespecRelayAllToAll(void* state, const void* send,
                                                           const int64_t* send_bytes, void* receive,
                                                           const int64_t* receive_bytes) {
  Desk& desk = *static_cast<Desk*>(state);
  const int64_t size = desk.size, sent = std::accumulate(send_bytes, send_bytes + size, int64_t{0}),
                received = std::accumulate(receive_bytes, receive_bytes + size, int64_t{0});
  desk.bytes_sent += sent - send_bytes[desk.rank];
  Shortcut* mpi = desk.shortcut;
  if (mpi == nullptr || std::max(sent, received) > mpi->most_bytes) {
    std::copy_n(receive_bytes, size, std::copy_n(send_bytes, size, desk.order + 3));
    return ask_python(desk, kAllToAll, send, receive);
  }
  write_places(send_bytes, size, mpi->places);
  write_places(receive_bytes, size, mpi->places + 2 * size);
  // A handle is an int in MPICH, and a pointer in Open MPI.
  const auto take = mpi->handle_bytes == sizeof(uint32_t) ? take_shortcut<uint32_t> : take_shortcut<uint64_t>;
  return take(*mpi, size, send, receive) ? nullptr : ask_python(desk, kFinishShortcut, send, receive);
}
