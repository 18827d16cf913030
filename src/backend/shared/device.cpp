// A GPU back end's devices, and its module's entry point.
#include "gpu/device.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "abi/program.hpp"
#include "backend/shared/memory.hpp"
#include "backend/shared/stream.hpp"
#include "backend/shared/turn.hpp"
#include "backend/shared/vendor.hpp"
#include "backend/shared/virtual_memory.hpp"
#include "gpu/module.hpp"

namespace tutti::vendor {
namespace {

using gpu::StreamHandle;

Stream native(StreamHandle stream) { return static_cast<Stream>(stream); }

class Device final : public gpu::Device {
 public:
  explicit Device(int ordinal) : info_(describe(ordinal)), ordinal_(ordinal) {
    info_.freeing_blocks_calls = true;
  }

  [[nodiscard]] const gpu::DeviceInfo& info() const override { return info_; }
  void select() override { vendor::select(ordinal_); }

  // Lets a program make new communicators after it has destroyed the old ones and reset the device.
  void recover_from_reset() {
    if (!was_reset(ordinal_)) return;
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    kernels_ = {};
    static_cast<void>(stream_.release());  // its handle is stale, and must not be destroyed
    map_host_again(ordinal_);
  }

  void prepare() override {
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    if (kernels_.functions[0] == nullptr) kernels_ = load_kernels(ordinal_);
  }

  bool enable_peer(int ordinal) override {
    if (ordinal == ordinal_) return true;
    const Unrestricted unrestricted(ordinal_);
    int offered = 0;
    auto result = GPU(DeviceCanAccessPeer)(&offered, ordinal_, ordinal);
    if (offered != 0) result = enable_peer_access(ordinal);
    if (result != kSuccess) clear_last_error();
    return offered != 0 && (result == kSuccess || result == kPeerAlreadyEnabled);
  }

  bool may_write_to(std::string_view pci_id) override { return vendor::may_write_to(ordinal_, pci_id); }

  std::unique_ptr<gpu::Memory> allocate(std::size_t bytes, gpu::MemoryKind kind) override {
    const Unrestricted unrestricted(ordinal_);
    if (kind == gpu::MemoryKind::pinned) {
      auto memory = allocate_pinned(ordinal_, bytes);
      std::fill_n(memory->data(), bytes, std::byte{0});
      return memory;
    }
    auto memory = kind == gpu::MemoryKind::device ? allocate_device(ordinal_, bytes)
                                                  : allocate_fine_grain(ordinal_, bytes);
    clear(*memory);
    return memory;
  }

  bool can_allocate_on(std::string_view pci_id) override {
    const Unrestricted unrestricted(ordinal_);
    const std::optional<int> owner = find_peer(pci_id);
    return owner && has_fine_grain_pages(*owner);
  }

  std::unique_ptr<gpu::Memory> allocate_on(std::string_view pci_id, std::size_t bytes) override {
    const Unrestricted unrestricted(ordinal_);
    const std::optional<int> owner = find_peer(pci_id);
    if (!owner) fail(Status::invalid_usage, "device {} has no peer access to GPU {}", ordinal_, pci_id);
    return allocate_virtual_on(*owner, ordinal_, bytes);
  }

  void grant_to_peers(gpu::Memory& memory) override {
    const Unrestricted unrestricted(ordinal_);
    for (int peer = 0, count = count_devices(); peer < count; ++peer) {
      int reaches = 0;
      if (peer != ordinal_) check(GPU(DeviceCanAccessPeer)(&reaches, peer, ordinal_), "ask for peer access");
      if (reaches != 0) memory.grant(peer);
    }
  }

  void restore(gpu::Memory& memory) override {
    const Unrestricted unrestricted(ordinal_);
    memory.restore();
    clear(memory);
  }

  std::unique_ptr<gpu::Memory> import(const gpu::MemoryHandle& handle) override {
    const Unrestricted unrestricted(ordinal_);
    return handle.descriptor ? import_virtual(ordinal_, handle) : import_legacy(ordinal_, handle);
  }

  std::unique_ptr<gpu::AddressRange> reserve_addresses(std::size_t bytes) override {
    const Unrestricted unrestricted(ordinal_);
    return reserve_range(ordinal_, bytes);
  }

  std::unique_ptr<gpu::Multicast> create_multicast(std::size_t bytes, int devices) override {
    const Unrestricted unrestricted(ordinal_);
    return open_multicast(ordinal_, bytes, devices, nullptr);
  }

  std::unique_ptr<gpu::Multicast> import_multicast(const gpu::MemoryHandle& handle, int devices) override {
    const Unrestricted unrestricted(ordinal_);
    return open_multicast(ordinal_, handle.bytes, devices, &handle);
  }

  std::unique_ptr<gpu::Memory> map_host(void* address, std::size_t bytes) override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::map_host(ordinal_, address, bytes);
  }

  gpu::PointerKind classify(const void* address) override {
    const Current current(ordinal_);
    return vendor::classify(ordinal_, address);
  }

  std::unique_ptr<gpu::Memory> find_allocation(const void* address) override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::find_allocation(ordinal_, address);
  }

  bool is_exportable(const void* address) override {
    const ExitGate gate;
    return vendor::is_exportable(ordinal_, address);
  }

  bool is_on_host(const void* address) override {
    const Current current(ordinal_);
    return vendor::is_on_host(address);
  }

  Descriptor export_dma_buf(std::span<std::byte> bytes) override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::export_dma_buf(ordinal_, bytes.data(), bytes.size());
  }

  void copy_now(void* to, const void* from, std::size_t bytes) override {
    const Unrestricted unrestricted(ordinal_);
    copy(to, from, bytes, own_stream());
    synchronize(own_stream());
  }

  void move_words_now(std::span<const kernels::WordMove> moves) override {
    prepare();
    const Unrestricted unrestricted(ordinal_);
    kernels::MoveProgram program = {.preamble = {.fast_path = kernels::FastPath::moves}};
    std::ranges::copy(moves, program.moves);
    launch({reinterpret_cast<const std::byte*>(&program), sizeof program, 1}, own_stream());
    synchronize(own_stream());
  }

  bool is_capturing(StreamHandle stream) override {
    const Current current(ordinal_);
    return capture_of(native(stream)).graph != nullptr;
  }

  std::unique_ptr<gpu::Stream> create_stream() override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::create_stream(ordinal_);
  }

  std::unique_ptr<gpu::Event> create_event(bool timed) override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::create_event(ordinal_, timed);
  }

  std::unique_ptr<gpu::Order> create_order(bool across_graphs) override {
    const Unrestricted unrestricted(ordinal_);
    return vendor::create_order(ordinal_, across_graphs);
  }

  void synchronize(StreamHandle stream) override {
    const Unrestricted unrestricted(ordinal_);
    check(GPU(StreamSynchronize)(native(stream)), "finish a stream's work");
  }

  void synchronize_all() override {
    const Unrestricted unrestricted(ordinal_);
    check(device_synchronize(), "finish the device's work");
  }

  void copy(void* to, const void* from, std::size_t bytes, StreamHandle stream) override {
    const Current current(ordinal_);
    if (bytes > 0) check(copy_async(to, from, bytes, native(stream)), "copy memory");
  }

  void fill(void* to, std::uint8_t value, std::size_t bytes, StreamHandle stream) override {
    const Current current(ordinal_);
    if (bytes > 0) check(fill_async(to, value, bytes, native(stream)), "fill memory");
  }

  void write_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) override {
    const Current current(ordinal_);
    vendor::write_value(native(stream), word, value);
  }

  void wait_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) override {
    const Current current(ordinal_);
    vendor::wait_value(native(stream), word, value);
  }

  void write_and_await_zero(std::uint32_t* word, std::uint32_t value, StreamHandle stream) override {
    const Current current(ordinal_);
    vendor::write_and_await_zero(native(stream), word, value);
  }

  void record_event(void* event, StreamHandle stream) override {
    const Current current(ordinal_);
    check(GPU(EventRecord)(static_cast<Event>(event), native(stream)), "record the application's event");
  }

  void call_host(void (*function)(void*), void* argument, StreamHandle stream) override {
    const Current current(ordinal_);
    vendor::call_host(native(stream), function, argument);
  }

  void launch(const kernels::Launch& launch, StreamHandle stream) override {
    const Current current(ordinal_);
    const Turn turn(is_launching_, stream);
    vendor::launch(kernels_, launch, native(stream));
  }

  void enqueue_in_turn(StreamHandle stream, const std::function<void()>& enqueue) override {
    const Turn turn(is_launching_, stream);
    enqueue();
  }

  std::unique_ptr<gpu::Graph> capture(StreamHandle stream, const std::function<void()>& enqueue) override {
    const Current current(ordinal_);
    return vendor::capture(ordinal_, stream, enqueue);
  }

 private:
  // Among the other devices that this one can reach.
  [[nodiscard]] std::optional<int> find_peer(std::string_view pci_id) const {
    for (int peer = 0, count = count_devices(); peer < count; ++peer) {
      if (peer == ordinal_ || pci_id_of(peer) != pci_id) continue;
      int reaches = 0;
      check(GPU(DeviceCanAccessPeer)(&reaches, ordinal_, peer), "ask for peer access");
      if (reaches != 0) return peer;
    }
    return std::nullopt;
  }

  void clear(const gpu::Memory& memory) {
    fill(memory.data(), 0, memory.size(), own_stream());
    synchronize(own_stream());
  }

  // One for the process, since each stream takes a turn of the few hardware queues.
  StreamHandle own_stream() {
    const std::lock_guard lock(mutex_);
    if (!stream_) stream_ = vendor::create_stream(ordinal_);
    return stream_->handle();
  }

  gpu::DeviceInfo info_;
  int ordinal_;
  std::mutex mutex_;
  Kernels kernels_;
  std::atomic<bool> is_launching_ = false;
  std::unique_ptr<gpu::Stream> stream_;
};

class Backend final : public gpu::Backend {
 public:
  Backend() : devices_(count_devices()) {}

  [[nodiscard]] gpu::Vendor vendor() const override { return kVendor; }
  [[nodiscard]] int device_count() const override { return static_cast<int>(devices_.size()); }

  gpu::Device& device(int ordinal) override {
    if (ordinal < 0 || ordinal >= device_count()) {
      fail(Status::invalid_argument, "there is no device {}: this process sees {}", ordinal, device_count());
    }
    const std::lock_guard lock(mutex_);
    if (!devices_[ordinal]) devices_[ordinal] = std::make_unique<Device>(ordinal);
    devices_[ordinal]->recover_from_reset();
    return *devices_[ordinal];
  }

  gpu::Device& current_device() override { return device(current_ordinal()); }
  void close() override { ExitGate::close(); }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Device>> devices_;
};

}  // namespace

std::string pci_id_of(int ordinal) {
  std::array<char, 64> text{};
  check(GPU(DeviceGetPCIBusId)(text.data(), text.size(), ordinal), "find a device's PCI address");
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text.data();
}

Unrestricted::Unrestricted(int ordinal) : current_(ordinal) {
  static_cast<void>(GPU(ThreadExchangeStreamCaptureMode)(&mode_));
}
Unrestricted::~Unrestricted() { static_cast<void>(GPU(ThreadExchangeStreamCaptureMode)(&mode_)); }

}  // namespace tutti::vendor

tutti::gpu::Backend* tutti_open_backend(const char* version) {
  if (std::string_view(version) != TUTTI_VERSION_TEXT) {
    tutti::fail(tutti::Status::system_error, "the module has version {}, but the library {}",
                TUTTI_VERSION_TEXT, version);
  }
  static auto* const backend = new tutti::vendor::Backend;
  return backend->device_count() > 0 ? backend : nullptr;
}
