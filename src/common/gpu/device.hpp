// The GPU layer: all that the library asks of a vendor's runtime.
//
// Every method is thread-safe, works whichever device is current, leaves the current device as it was,
// and throws Error on failure.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/immovable.hpp"

namespace tutti::kernels {
struct Launch;
struct WordMove;
}  // namespace tutti::kernels

namespace tutti::gpu {

enum class Vendor : std::uint8_t { cpu, cuda, hip };

// A cudaStream_t, a hipStream_t or a tuttiStream_t. Null is the default stream; on the CPU back end that
// runs each operation before returning.
using StreamHandle = void*;

using Uuid = std::array<std::uint8_t, 16>;

struct DeviceInfo {
  Vendor vendor = Vendor::cpu;
  int ordinal = 0;
  std::string name;
  std::string pci_id;  // "0000:3b:00.0"; empty for the CPU
  Uuid uuid{};
  int multiprocessors = 1;
  std::size_t max_program_bytes = 0;      // of a launch
  bool fine_grain = true;                 // it can allocate MemoryKind::fine_grain
  bool fine_grain_frees_at_once = false;  // without waiting for kernels, as plain device memory does
  bool aliases_memory = false;            // it has AddressRange::alias
  bool multicasts = false;                // it can join a Multicast
  bool plain_is_coherent = true;          // with peers' kernels, so they may use the application's buffers
  bool freeing_blocks_calls = false;      // a free that waits for kernels keeps other threads from enqueuing
  bool stream_waits = true;               // its streams can wait on a value in mapped host memory
  bool fnuz_fp8 = false;                  // its native fp8 types use the FNUZ encoding
  bool nic_may_read = true;     // what its kernels publish is there for a NIC, with no flush by the host
  bool nic_may_reorder = true;  // a NIC's read flushes its earlier writes even if they have relaxed ordering
  bool orders_nic_writes =
      false;  // its kernels see what a NIC has written once the NIC says so, with no flush
};

enum class MemoryKind {
  device,      // what applications allocate
  fine_grain,  // coherent with peers and NICs while a kernel runs, and shareable with other processes
  pinned,      // page-locked host memory that every device of the vendor can address
};

// Lets another process on this host map memory. `descriptor` is empty for a vendor's legacy IPC.
struct MemoryHandle {
  std::uint64_t bytes = 0;
  std::array<std::byte, 64> opaque{};
  Descriptor descriptor;
};

// An allocation or a mapping. Its destructor may wait for the device, so the call path never runs one.
class Memory : Immovable {
 public:
  virtual ~Memory() = default;

  // The address that kernels use.
  [[nodiscard]] virtual std::byte* data() const = 0;
  [[nodiscard]] virtual std::size_t size() const = 0;

  // For MemoryKind::fine_grain.
  [[nodiscard]] virtual MemoryHandle share() const = 0;
  // For MemoryKind::fine_grain: a dma-buf that starts at data(), for a NIC. Empty where there is none.
  [[nodiscard]] virtual Descriptor dma_buf() const { return {}; }
  // Lets another device of this process and vendor address the memory at data().
  virtual void grant(int ordinal) = 0;
  // False once the application has freed or unmapped what Device::find_allocation found.
  [[nodiscard]] virtual bool is_live() const { return true; }

  // The bytes that it takes, which may be whole pages.
  [[nodiscard]] virtual std::size_t footprint() const { return size(); }
  // Whether it can give up its pages and keep its addresses. The next three are only for such memory.
  [[nodiscard]] virtual bool is_releasable() const { return false; }
  // The pages are free once every process that has imported them has released them too. Until the memory has
  // new ones, any access faults. A second release does nothing.
  virtual void release() {}
  // Gives an allocation new pages, which need not be zeroed, and with them all that was granted.
  virtual void restore() {}
  // Gives an import the exporter's new pages.
  virtual void reimport(const MemoryHandle& /*handle*/) {}
};

// Addresses at which the allocations of other ranks are mapped. Unlike the destructor of Memory, its
// destructor never waits for the device.
class AddressRange : Immovable {
 public:
  virtual ~AddressRange() = default;
  [[nodiscard]] virtual std::byte* data() const = 0;
  // Maps an allocation after those so far. It has a descriptor, and fits in the rest of the range.
  virtual void append(const MemoryHandle& handle) = 0;
  // Maps once more, at an offset in whole pages, an allocation in virtual memory that this process has at
  // `source`. The pages then outlive that first mapping.
  virtual void alias(std::size_t /*offset*/, const std::byte* /*source*/, std::size_t /*bytes*/) {
    fail(Status::invalid_usage, "this back end cannot map memory twice");
  }
  // Undoes each `alias` within the bytes.
  virtual void unalias(std::size_t /*offset*/, std::size_t /*bytes*/) noexcept {}
};

// A multicast object of an NVSwitch, as one device sees it. A kernel's store to one of its addresses reaches
// the memory that each device has bound there, and a load can add up all those.
class Multicast : Immovable {
 public:
  virtual ~Multicast() = default;
  [[nodiscard]] virtual std::size_t size() const = 0;
  // What is bound starts and ends at a multiple of this.
  [[nodiscard]] virtual std::size_t page_bytes() const = 0;
  [[nodiscard]] virtual MemoryHandle share() const = 0;
  // Adds the device for good. The other methods would block until all devices have joined.
  virtual void join() = 0;
  // Returns the first of its addresses.
  virtual std::byte* map() = 0;
  // Binds a whole allocation in virtual memory that can be shared.
  virtual void bind(std::size_t offset, const Memory& memory) = 0;
  virtual void unbind(std::size_t offset, std::size_t bytes) noexcept = 0;
};

enum class PointerKind {
  unreachable,  // the device's kernels would fault on it
  local,        // they can use it, but other devices may not
  shared,       // so can the devices that have peer access to this one
};

class Stream : Immovable {
 public:
  virtual ~Stream() = default;
  [[nodiscard]] virtual StreamHandle handle() const = 0;
};

class Event : Immovable {
 public:
  virtual ~Event() = default;
  virtual void record(StreamHandle stream) = 0;
  // Holds back later work on `stream` until the last record is reached.
  virtual void block(StreamHandle stream) = 0;
  // True too for an event that was never recorded.
  [[nodiscard]] virtual bool reached() const = 0;
  // Both events are timed and reached.
  [[nodiscard]] virtual double seconds_since(const Event& start) const = 0;
};

class Graph : Immovable {
 public:
  virtual ~Graph() = default;
  virtual void launch(StreamHandle stream) = 0;
};

// Keeps the launches of one communicator in order, whichever streams and graphs they are put in.
// One thread at a time brackets each launch with enter and leave.
class Order : Immovable {
 public:
  virtual ~Order() = default;
  // Returns whether the stream is being captured. The graph then holds `owner` for as long as it exists,
  // and drops it on a thread that must not call the vendor's runtime.
  virtual bool enter(StreamHandle stream, const std::shared_ptr<void>& owner) = 0;
  virtual void leave(StreamHandle stream) = 0;
  // Between the enter and the leave of a graph's first launch: has each replay set the word to 1 after the
  // graph's last launch, with no node that later work must wait for. Returns false if it cannot.
  virtual bool signal_end_of_replays(std::uint32_t* /*word*/) { return false; }
  // Whether all that was launched has finished. Any thread may ask.
  [[nodiscard]] virtual bool idle() const = 0;
  // Whether that counts the replays of all graphs so far. Any thread may ask.
  [[nodiscard]] virtual bool covers_replays() const { return true; }
  // Remembers the launch that has left last.
  virtual void mark() = 0;
  // Whether that launch has finished, if there is one. With graphs it may wait for later launches too. Any
  // thread may ask.
  [[nodiscard]] virtual bool reached_mark() const = 0;
};

class Device : Immovable {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  // Makes the device current on this thread.
  virtual void select() = 0;
  // Loads the kernel, which may wait for the device. Later calls return at once.
  virtual void prepare() = 0;
  // Turns on access to the memory of another device of this process, if the driver offers it.
  virtual bool enable_peer(int ordinal) = 0;
  // Whether its kernels can order their writes to that device, which another process uses.
  [[nodiscard]] virtual bool may_write_to(std::string_view /*pci_id*/) { return true; }

  // The memory is zeroed.
  virtual std::unique_ptr<Memory> allocate(std::size_t bytes, MemoryKind kind) = 0;
  // Whether this process sees that other GPU, and can put memory there that this device writes.
  [[nodiscard]] virtual bool can_allocate_on(std::string_view /*pci_id*/) { return false; }
  // Fine-grain memory on such a GPU. It needs nothing of the processes that use that one, and is not zeroed,
  // so that making it waits for no stream.
  virtual std::unique_ptr<Memory> allocate_on(std::string_view /*pci_id*/, std::size_t /*bytes*/) {
    fail(Status::invalid_usage, "this back end cannot allocate on another device");
  }
  // Grants an allocation to every device of this process that can reach this one.
  virtual void grant_to_peers(Memory& /*memory*/) {}
  // Gives a released allocation zeroed pages.
  virtual void restore(Memory& memory) { memory.restore(); }
  virtual std::unique_ptr<Memory> import(const MemoryHandle& handle) = 0;
  virtual std::unique_ptr<AddressRange> reserve_addresses(std::size_t bytes) = 0;
  // One of the devices makes the object, of at least so many bytes, and the others import it.
  virtual std::unique_ptr<Multicast> create_multicast(std::size_t /*bytes*/, int /*devices*/) {
    fail(Status::invalid_usage, "this back end has no multicast");
  }
  virtual std::unique_ptr<Multicast> import_multicast(const MemoryHandle& /*handle*/, int /*devices*/) {
    fail(Status::invalid_usage, "this back end has no multicast");
  }
  // Page-locks whole pages of host memory and maps them into every device of the vendor.
  virtual std::unique_ptr<Memory> map_host(void* address, std::size_t bytes) = 0;
  [[nodiscard]] virtual PointerKind classify(const void* address) = 0;
  // A view of the application's allocation that holds the address, if it is of a kind that can be shared.
  virtual std::unique_ptr<Memory> find_allocation(const void* /*address*/) { return nullptr; }
  // Whether the address is in virtual memory of the application's that can be shared as a descriptor. Unlike
  // plain memory, that may be freed while other processes have it mapped. The question is cheap.
  [[nodiscard]] virtual bool is_exportable(const void* /*address*/) { return false; }
  // Whether the address is in pinned memory, which the host's threads and the device's kernels both use by
  // it.
  [[nodiscard]] virtual bool is_on_host(const void* /*address*/) { return false; }
  // A dma-buf of whole allocations of the application's, for a NIC. Empty where there is none.
  [[nodiscard]] virtual Descriptor export_dma_buf(std::span<std::byte> /*bytes*/) { return {}; }
  // Copies in any direction and returns when done, waiting for none of the application's streams.
  virtual void copy_now(void* to, const void* from, std::size_t bytes) = 0;
  // The same for up to kMaxPeers words, with a kernel's own loads and stores, which take other paths than a
  // copy engine's. Only devices that can have peers implement it.
  virtual void move_words_now(std::span<const kernels::WordMove> /*moves*/) {}

  // Whether work on the stream goes into a graph.
  [[nodiscard]] virtual bool is_capturing(StreamHandle stream) = 0;
  // The stream does not synchronise with the default stream.
  virtual std::unique_ptr<Stream> create_stream() = 0;
  virtual std::unique_ptr<Event> create_event(bool timed) = 0;
  // With `across_graphs`, replays of graphs are ordered too, at the price of two more nodes per graph.
  virtual std::unique_ptr<Order> create_order(bool across_graphs) = 0;
  virtual void synchronize(StreamHandle stream) = 0;
  // Waits for every stream, and so for replays of graphs that no Order knows of.
  virtual void synchronize_all() {}

  virtual void copy(void* to, const void* from, std::size_t bytes, StreamHandle stream) = 0;
  virtual void fill(void* to, std::uint8_t value, std::size_t bytes, StreamHandle stream) = 0;
  virtual void write_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) = 0;
  // Holds the stream until the word equals `value`.
  virtual void wait_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) = 0;
  // Writes `value`, and holds the stream until the word is 0 again. Some runtimes do both in one operation.
  virtual void write_and_await_zero(std::uint32_t* word, std::uint32_t value, StreamHandle stream) {
    write_value(word, value, stream);
    wait_value(word, 0, stream);
  }
  // Records an event of the application's: a cudaEvent_t or a hipEvent_t.
  virtual void record_event(void* /*event*/, StreamHandle /*stream*/) {
    fail(Status::invalid_argument, "CPU ranks have no events");
  }
  // The function must not call the vendor's runtime. In a graph it runs on every replay.
  virtual void call_host(void (*function)(void*), void* argument, StreamHandle stream) = 0;
  virtual void launch(const kernels::Launch& launch, StreamHandle stream) = 0;
  // For CPU ranks: runs a launch on this thread, which calls `meanwhile` in its short waits. That returns
  // whether it did anything.
  virtual void launch_here(const kernels::Launch& work, const std::function<bool()>& /*meanwhile*/) {
    launch(work, nullptr);
  }
  // Calls `enqueue`, whose copies and waits stand for a launch. Like that, they then avoid the hardware queue
  // that another thread's stream takes at the same moment.
  virtual void enqueue_in_turn(StreamHandle /*stream*/, const std::function<void()>& enqueue) { enqueue(); }

  // Records, without running it, what `enqueue` puts on the stream.
  virtual std::unique_ptr<Graph> capture(StreamHandle stream, const std::function<void()>& enqueue) = 0;
};

// One vendor's runtime. It and its devices live until the process ends.
class Backend : Immovable {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual Vendor vendor() const = 0;
  // At least 1: a back end without a device does not load.
  [[nodiscard]] virtual int device_count() const = 0;
  [[nodiscard]] virtual Device& device(int ordinal) = 0;
  [[nodiscard]] virtual Device& current_device() = 0;
  // At exit: waits for other threads to leave the vendor's runtime, and from then on makes their calls throw.
  virtual void close() {}
};

}  // namespace tutti::gpu
