// What really differs between CUDA and HIP. Each of the two folders implements it, and has a runtime.hpp
// that spells the plain calls. GPU(Name) is a function that differs only in its prefix.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>

#include "abi/entry.hpp"
#include "base/error.hpp"
#include "base/immovable.hpp"
#include "base/lifetime/exit_gate.hpp"
#include "gpu/device.hpp"
#include "runtime.hpp"

// From device_code.s.
extern "C" __attribute__((visibility("hidden"))) const unsigned char tutti_device_code[];

namespace tutti::vendor {

// `what` completes "cannot ...".
inline void check(Result result, const char* what) {
  if (result == kSuccess) return;
  clear_last_error();
  fail(Status::device_error, "cannot {}: {}", what, error_text(result));
}

gpu::DeviceInfo describe(int ordinal);
// In lower case, as Linux writes it.
std::string pci_id_of(int ordinal);

// 0 if the driver works and has no device to show. Throws if it does not work.
int count_devices();
// The device that the application's runtime has made current on this thread.
int current_ordinal();
void select(int ordinal);
// True once after each time that the application has reset the device, which destroys all that is on it.
bool was_reset(int ordinal);

// Makes a device current on this thread while it lives. It throws if the process is exiting.
class Current : Immovable {
 public:
  explicit Current(int ordinal);
  ~Current();

 private:
  ExitGate gate_;
  int previous_ = -1;  // negative if there is nothing to restore
};

// The same, and allows the calls that a graph capture in progress would otherwise forbid.
class Unrestricted : Immovable {
 public:
  explicit Unrestricted(int ordinal);
  ~Unrestricted();

 private:
  Current current_;
  CaptureMode mode_ = kRelaxedCapture;
};

// For destructors: runs `release` with the device current, unless the process is exiting.
template <class Release>
void release_on(int ordinal, Release release) noexcept {
  try {
    const Unrestricted unrestricted(ordinal);
    if (release() != kSuccess) clear_last_error();
  } catch (const std::exception&) {
    // The end of the process frees it.
  }
}

// Whether the device's fine-grain memory is virtual memory.
bool has_fine_grain_pages(int ordinal);

// The rest expect their device to be current.

// Not yet zeroed.
std::unique_ptr<gpu::Memory> allocate_fine_grain(int ordinal, std::size_t bytes);
// Of fine-grain virtual memory.
PagesProperties properties_on(int ordinal);
// Returns the pages of the virtual memory that is mapped at the address. The caller must release them.
Pages retain_pages(const void* address);
// Empty where the driver has none.
Descriptor export_dma_buf(int ordinal, void* address, std::size_t bytes);
gpu::PointerKind classify(int ordinal, const void* address);
std::unique_ptr<gpu::Memory> find_allocation(int ordinal, const void* address);
bool is_exportable(int ordinal, const void* address);
bool is_on_host(const void* address);
// With a handle it imports the object, and else it makes one.
std::unique_ptr<gpu::Multicast> open_multicast(int ordinal, std::size_t bytes, int devices,
                                               const gpu::MemoryHandle* handle);
Result enable_peer_access(int peer);
bool may_write_to(int ordinal, std::string_view pci_id);

// Unlike its handle, a stream's number is never used again. It is 0 where the runtime gives none.
unsigned long long number_of(Stream stream);
void write_value(Stream stream, std::uint32_t* word, std::uint32_t value);
void wait_value(Stream stream, std::uint32_t* word, std::uint32_t value);
void write_and_await_zero(Stream stream, std::uint32_t* word, std::uint32_t value);
void call_host(Stream stream, void (*function)(void*), void* argument);

struct Kernels {
  std::array<void*, std::size(kernels::kKernelNames)> functions{};
  bool may_launch_early = false;
  bool has_domains = false;  // of memory synchronisation

  [[nodiscard]] void* function_for(const kernels::Launch& launch) const {
    return functions.at(static_cast<std::size_t>(launch.preamble().kernel()));
  }
};

Kernels load_kernels(int ordinal);
void launch(const Kernels& loaded, const kernels::Launch& launch, Stream stream);

struct Capture {
  unsigned long long id = 0;
  Graph graph = nullptr;  // null if the stream is not being captured
};

Capture capture_of(Stream stream);
// Keeps `owner` for as long as the graph, or anything made from it, exists.
void hold(Graph graph, std::shared_ptr<void> owner);
// Makes each replay of the stream's graph wait for the event. Returns false if the runtime cannot.
bool wait_on_replay(Stream stream, Event event);
// Makes each replay record the event after the capture's last nodes, and no longer after earlier ones. Before
// that it sets `word` to 1, unless that is null.
void record_on_replay(Stream stream, Event event, std::uint32_t* word, GraphNode& node);
void upload(GraphExec graph, Stream stream);

}  // namespace tutti::vendor
