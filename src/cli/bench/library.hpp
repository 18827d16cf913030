// A library with NCCL's ABI, opened at run time, and a communicator of it.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/immovable.hpp"
#include "cli/bench/cell.hpp"
#include "gpu/device.hpp"
#include "nccl.h"
#include "tutti.h"

// Without the "nccl" prefix. Every library since NCCL 2.7 has these.
#define TUTTI_BENCH_FUNCTIONS(X) \
  X(GetVersion)                  \
  X(GetErrorString)              \
  X(GetUniqueId)                 \
  X(CommInitRank)                \
  X(CommDestroy)                 \
  X(CommGetAsyncError)           \
  X(GroupStart)                  \
  X(GroupEnd)                    \
  X(AllReduce)                   \
  X(AllGather)                   \
  X(ReduceScatter)               \
  X(Broadcast)                   \
  X(Reduce)                      \
  X(Send)                        \
  X(Recv)

// These are null in a library that lacks them.
#define TUTTI_BENCH_NEWER_FUNCTIONS(X) \
  X(GetLastError)                      \
  X(Gather)                            \
  X(Scatter)                           \
  X(MemAlloc)                          \
  X(MemFree)                           \
  X(CommRegister)                      \
  X(CommWindowRegister)                \
  X(PutSignal)                         \
  X(WaitSignal)

namespace tutti::cli {

// It stays loaded until the process ends, since its threads may outlive its communicators.
struct Library {
  explicit Library(const std::string& path);
  // The same library for the ranks of a pretended host. It changes the environment, so no other thread may
  // run.
  Library(const std::string& path, const std::string& host);

  // Throws unless the result is success.
  void check(ncclResult_t result, const char* what) const;
  [[nodiscard]] int version() const;
  [[nodiscard]] ncclUniqueId unique_id() const;
  // Memory of the current device that suits registration.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const;

#define TUTTI_POINTER(name) decltype(&nccl##name) name = nullptr;
  TUTTI_BENCH_FUNCTIONS(TUTTI_POINTER)
  TUTTI_BENCH_NEWER_FUNCTIONS(TUTTI_POINTER)
#undef TUTTI_POINTER
  decltype(&tuttiCommInitRank) init_with_settings = nullptr;  // null in other libraries than Tutti
  std::string settings;
};

struct Operands {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
};

// One rank's communicator on the current device, with the stream that its calls go to.
class Caller : Immovable {
 public:
  Caller(const Library& library, const ncclUniqueId& id, int rank, int ranks, gpu::StreamHandle stream);
  ~Caller();

  // It stays registered as long as the communicator lives.
  void register_memory(std::span<std::byte> memory) const;
  // The same as a symmetric window. All ranks call it together.
  void register_window(std::span<std::byte> memory);
  // Enqueues the cell's call once for each pair of buffers, as one group if there are several.
  void enqueue(const Cell& cell, const std::vector<Operands>& calls) const;
  // Throws if a call has failed since it was enqueued.
  void check_health() const;

 private:
  struct Window {
    std::span<std::byte> memory;
    ncclWindow_t handle;
  };

  [[nodiscard]] ncclResult_t call(const Cell& cell, Operands buffers) const;
  [[nodiscard]] ncclResult_t transfer(const Cell& cell, Operands buffers) const;
  void put_and_wait(const Cell& cell, Operands buffers) const;

  const Library& library_;
  int rank_;
  tuttiStream_t stream_;
  ncclComm_t comm_ = nullptr;
  std::vector<Window> windows_;
};

}  // namespace tutti::cli
