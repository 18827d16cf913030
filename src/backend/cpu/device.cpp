// The CPU back end: one device, which any number of ranks share.
#include "gpu/device.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#include "backend/cpu/memory.hpp"
#include "backend/cpu/runner.hpp"
#include "backend/cpu/stream.hpp"
#include "base/backoff.hpp"
#include "base/error.hpp"
#include "gpu/module.hpp"

namespace tutti::cpu {
namespace {

using gpu::StreamHandle;

class Device final : public gpu::Device {
 public:
  [[nodiscard]] const gpu::DeviceInfo& info() const override { return info_; }
  void select() override {}
  void prepare() override {}
  bool enable_peer(int ordinal) override { return ordinal == 0; }

  std::unique_ptr<gpu::Memory> allocate(std::size_t bytes, gpu::MemoryKind kind) override {
    return kind == gpu::MemoryKind::fine_grain ? allocate_shared(bytes) : allocate_private(bytes);
  }
  std::unique_ptr<gpu::Memory> import(const gpu::MemoryHandle& handle) override {
    return import_shared(handle);
  }
  std::unique_ptr<gpu::AddressRange> reserve_addresses(std::size_t bytes) override {
    return reserve_range(bytes);
  }
  std::unique_ptr<gpu::Memory> map_host(void* address, std::size_t bytes) override {
    return borrow(address, bytes);
  }
  gpu::PointerKind classify(const void* address) override {
    return is_readable(address) ? gpu::PointerKind::shared : gpu::PointerKind::unreachable;
  }
  bool is_on_host(const void* /*address*/) override { return true; }
  // A running kernel may read a small table while it is written, so each word arrives whole, as on a GPU.
  void copy_now(void* to, const void* from, std::size_t bytes) override {
    if (bytes == 0) return;
    std::array<std::uint64_t, 64> words;
    if (bytes > sizeof words || (reinterpret_cast<std::uintptr_t>(to) | bytes) % sizeof words[0] != 0) {
      std::memmove(to, from, bytes);
      return;
    }
    std::memcpy(words.data(), from, bytes);
    for (std::size_t index = 0; index < bytes / sizeof words[0]; ++index)
      std::atomic_ref(static_cast<std::uint64_t*>(to)[index]).store(words[index], std::memory_order_release);
  }

  bool is_capturing(StreamHandle stream) override { return cpu::is_capturing(stream); }
  std::unique_ptr<gpu::Stream> create_stream() override { return cpu::create_stream(); }
  std::unique_ptr<gpu::Event> create_event(bool /*timed*/) override { return cpu::create_event(); }
  std::unique_ptr<gpu::Order> create_order(bool /*across_graphs*/) override { return cpu::create_order(); }
  void synchronize(StreamHandle stream) override { cpu::synchronize(stream); }

  void copy(void* to, const void* from, std::size_t bytes, StreamHandle stream) override {
    enqueue(stream, [=, this] { copy_now(to, from, bytes); });
  }
  void fill(void* to, std::uint8_t value, std::size_t bytes, StreamHandle stream) override {
    if (bytes > 0) enqueue(stream, [=] { std::memset(to, value, bytes); });
  }
  void write_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) override {
    // Sequentially consistent, since the loads of the next task must not pass it.
    enqueue(stream, [=] { __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); });
  }
  void wait_value(std::uint32_t* word, std::uint32_t value, StreamHandle stream) override {
    enqueue(stream, [=] {
      for (Backoff backoff; __atomic_load_n(word, __ATOMIC_ACQUIRE) != value;) backoff.wait();
    });
  }
  void call_host(void (*function)(void*), void* argument, StreamHandle stream) override {
    enqueue(stream, [=] { function(argument); });
  }
  void launch(const kernels::Launch& launch, StreamHandle stream) override {
    if (stream == nullptr) return run(launch);
    enqueue(stream, [launch, program = std::vector(launch.program, launch.program + launch.bytes)] {
      run({program.data(), launch.bytes, launch.blocks, launch.host_threads});
    });
  }
  void launch_here(const kernels::Launch& work, const std::function<bool()>& meanwhile) override {
    run(work, meanwhile);
  }
  std::unique_ptr<gpu::Graph> capture(StreamHandle stream,
                                      const std::function<void()>& enqueue_all) override {
    return cpu::capture(stream, enqueue_all);
  }

 private:
  gpu::DeviceInfo info_ = {.vendor = gpu::Vendor::cpu, .name = "CPU", .max_program_bytes = 1 << 20};
};

class Backend final : public gpu::Backend {
 public:
  [[nodiscard]] gpu::Vendor vendor() const override { return gpu::Vendor::cpu; }
  [[nodiscard]] int device_count() const override { return 1; }
  gpu::Device& device(int ordinal) override {
    if (ordinal != 0)
      fail(Status::invalid_argument, "there is no device {}: CPU ranks share device 0", ordinal);
    return device_;
  }
  gpu::Device& current_device() override { return device_; }

 private:
  Device device_;
};

}  // namespace
}  // namespace tutti::cpu

tutti::gpu::Backend& tutti::gpu::cpu_backend() {
  static auto& backend = *new cpu::Backend;
  return backend;
}
