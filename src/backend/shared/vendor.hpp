// What really differs between CUDA and HIP. Each of the two folders implements it, and has a runtime.hpp
// whose GPU(Name) spells all that differs only in its prefix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "base/error.hpp"
#include "base/immovable.hpp"
#include "gpu/device.hpp"
#include "runtime.hpp"

namespace tutti::vendor {

using Stream = GPU(Stream_t);
using Event = GPU(Event_t);
using Graph = GPU(Graph_t);

// `what` completes "cannot ...".
inline void check(GPU(Error_t) result, const char* what) {
  if (result == GPU(Success)) return;
  static_cast<void>(GPU(GetLastError)());
  fail(Status::device_error, "cannot {}: {}", what, GPU(GetErrorString)(result));
}

gpu::DeviceInfo describe(int ordinal);

// Makes a device current on this thread while it lives.
class Current : Immovable {
 public:
  explicit Current(int ordinal);
  ~Current();

 private:
  int previous_ = -1;  // negative if there is nothing to restore
};

// The same, and allows the calls that a graph capture in progress would otherwise forbid.
class Unrestricted : Immovable {
 public:
  explicit Unrestricted(int ordinal);
  ~Unrestricted();

 private:
  Current current_;
  GPU(StreamCaptureMode) mode_ = GPU(StreamCaptureModeRelaxed);
};

// The rest expect their device to be current.

// Not yet zeroed.
std::unique_ptr<gpu::Memory> allocate_fine_grain(int ordinal, std::size_t bytes);
std::unique_ptr<gpu::Memory> import_descriptor(int ordinal, const gpu::MemoryHandle& handle);
gpu::PointerKind classify(int ordinal, const void* address);
std::unique_ptr<gpu::Memory> find_allocation(int ordinal, const void* address);
bool may_write_to(int ordinal, std::string_view pci_id);

// Unlike its handle, a stream's number is never used again. It is 0 where the runtime gives none.
unsigned long long number_of(Stream stream);
void write_value(Stream stream, std::uint32_t* word, std::uint32_t value);
void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value);
void call_host(Stream stream, void (*function)(void*), void* argument);

// Returns what `launch` takes.
void* load_kernel(int ordinal);
void launch(void* kernel, const kernels::Launch& launch, Stream stream);

struct Capture {
  unsigned long long id = 0;
  Graph graph = nullptr;  // null if the stream is not being captured
  const GPU(GraphNode_t) * last_nodes = nullptr;
  std::size_t last_node_count = 0;
};

Capture capture_of(Stream stream);
// Keeps `owner` for as long as the graph, or anything made from it, exists.
void hold(Graph graph, std::shared_ptr<void> owner);
// Makes each replay of the stream's graph wait for the event. Returns false if the runtime cannot.
bool wait_on_replay(Stream stream, Event event);
// Makes each replay record the event after the capture's last nodes, and no longer after earlier ones.
void record_on_replay(const Capture& capture, Event event, GPU(GraphNode_t) & node);
void upload(GPU(GraphExec_t) graph, Stream stream);

}  // namespace tutti::vendor
