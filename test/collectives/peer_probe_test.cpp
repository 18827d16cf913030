// Peer access that a driver offers and the board lacks.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "comm/communicator.hpp"
#include "support/backends.hpp"

namespace tutti::test {
namespace {

// The CPU's device, but that what it writes to another process's memory is lost.
class LossyDevice final : public gpu::Device {
 public:
  std::unique_ptr<gpu::Memory> import(const gpu::MemoryHandle& handle) override {
    return cpu_.allocate(handle.bytes, gpu::MemoryKind::device);
  }

  [[nodiscard]] const gpu::DeviceInfo& info() const override { return cpu_.info(); }
  void select() override { cpu_.select(); }
  void prepare() override { cpu_.prepare(); }
  bool enable_peer(int ordinal) override { return cpu_.enable_peer(ordinal); }
  std::unique_ptr<gpu::Memory> allocate(std::size_t bytes, gpu::MemoryKind kind) override {
    return cpu_.allocate(bytes, kind);
  }
  std::unique_ptr<gpu::Memory> map_host(void* address, std::size_t bytes) override {
    return cpu_.map_host(address, bytes);
  }
  gpu::PointerKind classify(const void* address) override { return cpu_.classify(address); }
  void copy_now(void* to, const void* from, std::size_t bytes) override { cpu_.copy_now(to, from, bytes); }
  std::unique_ptr<gpu::Stream> create_stream() override { return cpu_.create_stream(); }
  std::unique_ptr<gpu::Event> create_event(bool timed) override { return cpu_.create_event(timed); }
  std::unique_ptr<gpu::Order> create_order(bool across_graphs) override {
    return cpu_.create_order(across_graphs);
  }
  void synchronize(gpu::StreamHandle stream) override { cpu_.synchronize(stream); }
  void copy(void* to, const void* from, std::size_t bytes, gpu::StreamHandle stream) override {
    cpu_.copy(to, from, bytes, stream);
  }
  void fill(void* to, std::uint8_t value, std::size_t bytes, gpu::StreamHandle stream) override {
    cpu_.fill(to, value, bytes, stream);
  }
  void write_value(std::uint32_t* word, std::uint32_t value, gpu::StreamHandle stream) override {
    cpu_.write_value(word, value, stream);
  }
  void wait_value(std::uint32_t* word, std::uint32_t value, gpu::StreamHandle stream) override {
    cpu_.wait_value(word, value, stream);
  }
  void call_host(void (*function)(void*), void* argument, gpu::StreamHandle stream) override {
    cpu_.call_host(function, argument, stream);
  }
  void launch(const kernels::Launch& launch, gpu::StreamHandle stream) override {
    cpu_.launch(launch, stream);
  }
  std::unique_ptr<gpu::Graph> capture(gpu::StreamHandle stream,
                                      const std::function<void()>& enqueue) override {
    return cpu_.capture(stream, enqueue);
  }

 private:
  gpu::Device& cpu_ = gpu::load_backend(gpu::Vendor::cpu).device(0);
};

TEST(PeerProbes, ARankWhoseWritesAreLostFallsBackWithOneWarningOnEachPeer) {
  const Job job{3, Mode::processes, {{"NCCL_DEBUG", "INFO"}, {"NCCL_DEBUG_FILE", "/dev/stderr"}}};
  const Outcome outcome = run(on_backend(gpu::Vendor::cpu, job), [](Worker& worker) {
    // Memory is freed in the background, so the device must last.
    static auto& lossy = *new LossyDevice;
    gpu::Device& device = worker.rank() == 1 ? lossy : gpu::load_backend(gpu::Vendor::cpu).device(0);
    const Settings settings = Settings::read();
    const bootstrap::UniqueId id = worker.broadcast(bootstrap::make_unique_id(settings));
    const auto communicator = std::make_shared<comm::Communicator>(
        bootstrap::Mesh::join(id, worker.rank(), 3, settings, {}), device, settings, "");
    for (const std::size_t count : {1, 1'000'001}) {
      std::vector<int> values(count, 1 << worker.rank());
      const comm::Request request{
          communicator.get(),
          {.input = values.data(), .output = values.data(), .count = count, .type = DataType::int32}};
      comm::launch({&request, 1});
      EXPECT_EQ(std::ranges::count(values, 7), std::ssize(values));
    }
    worker.barrier();
  });
  for (const char* link : {"0 -> 1 via SHM", "1 -> 2 via SHM", "2 -> 0 via P2P"})
    EXPECT_TRUE(outcome.logged(link)) << link;
  for (std::size_t rank = 0; rank < outcome.logs.size(); ++rank) {
    const std::string& log = outcome.logs[rank];
    const std::string warning =
        fmt::format("offers rank 1 access to rank {}'s GPU, but a test write did not arrive", rank);
    EXPECT_EQ(log.find(warning) == std::string::npos, rank == 1) << log;
    EXPECT_EQ(log.find("a test write"), log.rfind("a test write")) << log;
  }
}

}  // namespace
}  // namespace tutti::test
