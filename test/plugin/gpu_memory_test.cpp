// A plug-in's links with slots on the GPU, driven as the proxy would. The CPU's device poses as a GPU.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <thread>

#include "bootstrap/join.hpp"
#include "bootstrap/plain.hpp"
#include "common/topology/machines.hpp"
#include "memory/pinned_pool.hpp"
#include "plugin/strict.hpp"
#include "support/forwarding_device.hpp"
#include "transport/net/net.hpp"

namespace tutti::test {
namespace {

class PosingGpu final : public ForwardingDevice {
 public:
  PosingGpu() {
    info_.vendor = gpu::Vendor::cuda;
    info_.pci_id = "7001:00:00.0";
  }

  std::unique_ptr<gpu::Memory> allocate(std::size_t bytes, gpu::MemoryKind kind) override {
    return std::make_unique<Exported>(cpu_.allocate(bytes, kind));
  }

 private:
  class Exported final : public gpu::Memory {
   public:
    explicit Exported(std::unique_ptr<gpu::Memory> inner) : inner_(std::move(inner)) {}
    [[nodiscard]] std::byte* data() const override { return inner_->data(); }
    [[nodiscard]] std::size_t size() const override { return inner_->size(); }
    [[nodiscard]] gpu::MemoryHandle share() const override { return inner_->share(); }
    [[nodiscard]] Descriptor dma_buf() const override {
      return Descriptor(::memfd_create("dma-buf", MFD_CLOEXEC));
    }
    void grant(int /*ordinal*/) override {}

   private:
    std::unique_ptr<gpu::Memory> inner_;
  };
};

// Rank 0 sends steps of every size on a link, whose counter wraps meanwhile, and rank 1 checks them.
class Transfer final : public transport::NetEvents {
 public:
  Transfer(bootstrap::Mesh& mesh, transport::Net& net, memory::PinnedPool& pool)
      : net_(net),
        link_{{1 - mesh.rank(), mesh.rank() == 0}, kSlots, kSlotBytes, kFirst},
        end_(net.open(link_, *this)) {
    const auto introduce = [&] { mesh.send(link_.id.peer, bootstrap::Topic::link, {end_->address()}); };
    if (link_.id.sending) introduce();
    end_->connect(mesh.receive(link_.id.peer, bootstrap::Topic::link).bytes);
    if (!link_.id.sending) introduce();
    pool.pin_all();
  }

  // Gives the route.
  std::string run() {
    for (std::uint32_t sent = kFirst; next_ != kFirst + kSteps; std::this_thread::yield()) {
      for (; link_.id.sending && sent - next_ < kSlots && sent != kFirst + kSteps; ++sent) {
        std::ranges::fill(data_of(sent), static_cast<std::byte>(sent));
        end_->send(sent, {.hash = ~sent, .bytes = static_cast<std::uint32_t>(data_of(sent).size())});
      }
      net_.poll();
    }
    return end_->route();
  }

 private:
  static constexpr std::uint32_t kSlots = 8;
  static constexpr std::uint32_t kSlotBytes = 16384;
  static constexpr std::uint32_t kFirst = UINT32_MAX - 50;
  static constexpr std::uint32_t kSteps = 200;

  [[nodiscard]] std::span<std::byte> data_of(std::uint32_t step) const {
    const std::size_t bytes = step % 7 == 0 ? kSlotBytes : step % 7 == 1 ? 0 : step * 977 % kSlotBytes;
    return {end_->slots() + std::size_t{step % kSlots} * kSlotBytes, bytes};
  }

  void arrived(std::uint32_t step, const kernels::SlotHeader& header) override {
    ASSERT_TRUE(step == next_++ && header.hash == ~step && header.bytes == data_of(step).size());
    ASSERT_EQ(std::ranges::count(data_of(step), static_cast<std::byte>(step)), header.bytes) << step;
    end_->give_credit(next_);
  }
  void departed(std::uint32_t /*next_step*/) override {}
  void credited(std::uint32_t next_step) override { next_ = next_step; }

  transport::Net& net_;
  transport::NetLink link_;
  std::unique_ptr<transport::NetEnd> end_;
  std::uint32_t next_ = kFirst;
};

// The GPU shares a switch with one NIC.
constexpr std::string_view kSwitch =
    R"(<system><cpu numaid="0"><pci busid="ffff:ff:01.0"><pci busid="7001:00:00.0" class="0x030200"/>
       <pci busid="7101:00:00.0" class="0x020000"/></pci></cpu></system>)";
const std::string kBesideTheGpu = "pci=/sys/devices/pci7101:00/7101:00:00.0/virtio3,";

Outcome expect_route(Environment variables, const char* route) {
  topology::Scratch scratch;
  variables.insert({{"NCCL_TOPO_FILE", scratch.write("/host.xml", kSwitch)}, {"NCCL_DEBUG", "INFO"}});
  variables.emplace("TUTTI_GDR_BYTES", "1M");
  Outcome outcome = run({2, Mode::threads, variables}, [&](Worker& worker) {
    static PosingGpu& device = *new PosingGpu;
    const Settings settings = Settings::read();
    const auto mesh = bootstrap::join_mesh(worker.broadcast(bootstrap::make_unique_id(settings)),
                                           worker.rank(), 2, settings, {});
    const transport::PeerTable peers(
        *mesh, bootstrap::all_gather(*mesh, transport::describe_device(device, settings)));
    const transport::Context context{*mesh, peers, device, settings};
    auto net = transport::agree_on_net(context);
    net->meet_peers();
    EXPECT_EQ(Transfer(*mesh, *net, memory::PinnedPool::of(device, settings)).run(), route);
    worker.barrier();
    net.reset();
    worker.barrier();
  });
  EXPECT_FALSE(outcome.logged("requests under way"));
  return outcome;
}

TEST(PluginGpuMemory, IsUsedAndFlushedThroughTheDeviceBesideTheGpu) {
  for (const int version : {6, 12})
    expect_route(over_strict(version, kBesideTheGpu + "gpu,devices=3,rendezvous"), "Strict/2/GDRDMA");
  expect_route(over_strict(10, kBesideTheGpu + "gpu,limit=300"), "Strict/0/GDRDMA");
}

TEST(PluginGpuMemory, IsRegisteredAsADmaBufUnlessThatIsTurnedOff) {
  EXPECT_TRUE(
      expect_route(over_strict(8, kBesideTheGpu + "dmabuf"), "Strict/0/GDRDMA").logged("took a dma-buf"));
  EXPECT_FALSE(expect_route(over_strict(8, kBesideTheGpu + "gpu,dmabuf", {{"NCCL_DMABUF_ENABLE", "0"}}),
                            "Strict/0/GDRDMA")
                   .logged("took a dma-buf"));
}

TEST(PluginGpuMemory, GivesWayToHostMemoryWhereItIsFarUnwantedOrUsedUp) {
  EXPECT_TRUE(expect_route(over_strict(9, "gpu"), "Strict/0").logged("more than PCI switches"));
  expect_route(over_strict(9, kBesideTheGpu), "Strict/0");
  expect_route(over_strict(9, kBesideTheGpu + "gpu", {{"NCCL_NET_GDR_LEVEL", "LOC"}}), "Strict/0");
  EXPECT_TRUE(expect_route(over_strict(9, kBesideTheGpu + "gpu", {{"TUTTI_GDR_BYTES", "64K"}}), "Strict/0")
                  .logged("has used up TUTTI_GDR_BYTES"));
}

TEST(PluginGpuMemory, ServesAPluginThatMovesNothingElse) {
  expect_route(over_strict(7, "gpu,dmabuf,nohost,rendezvous"), "Strict/0/GDRDMA");
}

}  // namespace
}  // namespace tutti::test
