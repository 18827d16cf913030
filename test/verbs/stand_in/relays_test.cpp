// Sends through a neighbour's GPU, on a machine of scripts/simulate.
//
// Ranks 0 and 1 are one host, and 2 and 3 another. The even ranks' GPUs lie beside mlx5_0, and the odd ranks'
// beside mlx5_1, so rank 1 is the relay from rank 0 to rank 3.
#include "common/topology/machines.hpp"
#include "faults/caller.hpp"
#include "support/backends.hpp"
#include "verbs/stand_in/machines.hpp"

namespace tutti::test {
namespace {

constexpr std::size_t kRelayedCount = 2000;

class Relayed : public testing::TestWithParam<gpu::Vendor> {
 protected:
  enum class Rails { connected, apart };

  void SetUp() override {
    if (!is_simulated(GetParam())) GTEST_SKIP() << "it needs that machine of scripts/simulate";
  }

  static gpu::Device& gpu(int ordinal) { return gpu::load_backend(GetParam()).device(ordinal); }

  static std::string describe_machine() {
    const topology::Host host =
        GetParam() == gpu::Vendor::cuda
            ? topology::Host({.shape = "(GGN)(GGN)(WW)"})
            : topology::Host({.shape = "(AAN)(AAN)", .matrix = "XGMIBandwidth", .bandwidth = [](int, int) {
                                return 64'000;
                              }});
    // The simulated GPUs have addresses of their own, which no other device of the description has.
    std::string xml = host.xml;
    for (int nth = 3; nth >= 0; --nth) {
      const std::string& id = gpu(nth / 2 + nth % 2 * 2).info().pci_id;
      if (const std::size_t taken = xml.find(id); taken != std::string::npos) xml.replace(taken, 4, "0001");
      xml.replace(xml.find(host.gpus[nth]), id.size(), id);
    }
    return xml;
  }

  static Outcome run_on(Rails rails, Environment environment,
                        const std::function<void(Team&, Caller&)>& body) {
    environment.insert(
        {{"NCCL_NET", "IB"}, {"NCCL_DEBUG", "INFO"}, {"NCCL_MAX_NCHANNELS", "2"}, {"TUTTI_GDR_BYTES", "8M"}});
    Job job{4, Mode::threads, environment};
    for (const char* host : {"a", "a", "b", "b"}) job.rank_environments.push_back({{"NCCL_HOSTID", host}});
    return run(on_backend(GetParam(), job), [&](Worker& worker) {
      topology::Scratch scratch;
      if (worker.rank() == 0) {
        set_variables({{"TUTTI_TOPO_FILE", scratch.write("/host.xml", describe_machine())}});
        stand_in::set_devices(
            {transport::verbs::infiniband_port("mlx5_0", 1),
             transport::verbs::infiniband_port("mlx5_1", 2, rails == Rails::apart ? 1 : 0)});
      }
      worker.barrier();
      Team team(worker, GetParam());
      Caller caller(team);
      body(team, caller);
    });
  }

  // Collective. From rank 0 to rank 3, with other bytes each time.
  static void send_across(Team& team, Caller& caller, int value, std::size_t count = kRelayedCount) {
    std::ranges::fill(caller.input.image, static_cast<std::byte>(value));
    caller.self.arena.upload();
    team.settle();
    if (caller.rank == 0) caller.send(count, 3);
    if (caller.rank == 3) caller.receive(count, 0);
    team.settle();
    if (caller.rank == 3) caller.expect_output(count, value);
  }

  static bool lies_on(int ordinal, const void* address) {
    if (GetParam() == gpu::Vendor::cuda) return gpu(ordinal).find_allocation(address) != nullptr;
    return gpu(ordinal).classify(address) != gpu::PointerKind::unreachable &&
           gpu(7).classify(address) == gpu::PointerKind::unreachable;
  }

  static void expect_sent(const char* nic, int from_gpu, std::size_t sends) {
    const stand_in::Device device = stand_in::look_at(nic);
    EXPECT_EQ(device.bytes_sent, sends * 4 * kRelayedCount) << nic;
    EXPECT_TRUE(lies_on(from_gpu, device.last_source)) << nic;
  }
};

TEST_P(Relayed, SendsLeaveFromTheGpuOnTheReceiversRailAndOutliveASuspensionAndItsPort) {
  const Outcome outcome = run_on(Rails::apart, {{"NCCL_CROSS_NIC", "0"}}, [](Team& team, Caller& caller) {
    send_across(team, caller, 1);
    expect_sent("mlx5_1", 1, 1);
    const void* slot = stand_in::look_at("mlx5_1").last_source;

    TUTTI_MUST(ncclCommSuspend(caller.comm, NCCL_SUSPEND_MEM));
    EXPECT_FALSE(lies_on(1, slot));
    TUTTI_MUST(ncclCommResume(caller.comm));
    send_across(team, caller, 2);
    expect_sent("mlx5_1", 1, 2);

    team.settle();
    if (caller.rank == 0) stand_in::change("mlx5_1", [](stand_in::Device& device) { device.is_up = false; });
    send_across(team, caller, 3);
    expect_sent("mlx5_0", 1, 1);
  });
  EXPECT_TRUE(outcome.logged("0 -> 3 via NET/IB/mlx5_1:1(1)/GDRDMA"));
  EXPECT_TRUE(outcome.logged("0 -> 3 via NET/IB/mlx5_1:1/GDRDMA")) << "the receiver's slots are on its GPU";
}

TEST_P(Relayed, AnAllToAllKeepsToRailsThatAreApartAndNeedsNoRelayToStay) {
  const Outcome outcome = run_on(Rails::apart, {}, [](Team& team, Caller& caller) {
    constexpr std::size_t kBytes = 4 * kRelayedCount;
    for (int peer = 0; peer < 4; ++peer) {
      std::ranges::fill(caller.input.image.subspan(peer * kBytes, kBytes),
                        static_cast<std::byte>(16 * caller.rank + peer));
      std::ranges::fill(caller.output.image.subspan(peer * kBytes, kBytes), std::byte{0xEE});
    }
    caller.self.arena.upload();
    for (int peer = 0; peer < 4; ++peer)
      std::ranges::fill(caller.output.image.subspan(peer * kBytes, kBytes),
                        static_cast<std::byte>(16 * peer + caller.rank));
    team.settle();
    caller.all_to_all(kRelayedCount);
    team.settle();
    EXPECT_EQ(caller.self.arena.differences(), "");
    for (const char* nic : {"mlx5_0", "mlx5_1"})
      EXPECT_EQ(stand_in::look_at(nic).bytes_sent, 4 * kBytes) << nic;

    if (caller.rank == 1) TUTTI_MUST(ncclCommDestroy(std::exchange(caller.self.comms.front(), nullptr)));
    send_across(team, caller, 4);
    expect_sent("mlx5_1", 1, 5);
  });
  EXPECT_FALSE(outcome.logged("takes other ports"));
}

// The send takes four links of 2 MiB.
TEST_P(Relayed, SlotsGrowUpToTheBudgetAndFurtherLinksCrossRails) {
  const Environment environment = {{"NCCL_MIN_NCHANNELS", "8"},
                                   {"NCCL_MAX_NCHANNELS", "8"},
                                   {"NCCL_BUFFSIZE", "2M"},
                                   {"TUTTI_GDR_BYTES", "7M"}};
  const Outcome outcome = run_on(Rails::connected, environment, [](Team& team, Caller& caller) {
    send_across(team, caller, 1, kBufferBytes / 4);
    const stand_in::Device relayed = stand_in::look_at("mlx5_1");
    const stand_in::Device crossed = stand_in::look_at("mlx5_0");
    EXPECT_EQ(std::tuple(relayed.bytes_sent, crossed.bytes_sent),
              std::tuple(kBufferBytes / 4 * 3, kBufferBytes / 4));
    EXPECT_TRUE(lies_on(1, relayed.last_source) && lies_on(0, crossed.last_source));
  });
  EXPECT_TRUE(outcome.logged("has used up its part of TUTTI_GDR_BYTES on the GPU of rank 1"));
}

TEST_P(Relayed, SendsCrossRailsWhereWritesToPeersAreLost) {
  run_on(Rails::connected, {{"SIMULATED_FAULTS", "lost-peer-writes"}}, [](Team& team, Caller& caller) {
    send_across(team, caller, 1);
    expect_sent("mlx5_0", 0, 1);
  });
}

TEST_P(Relayed, SendsDoWithoutANicThatRefusesTheRelaysMemory) {
  for (const bool may_cross : {true, false}) {
    const Outcome outcome = run_on(
        Rails::connected, {{"NCCL_CROSS_NIC", may_cross ? "2" : "0"}}, [&](Team& team, Caller& caller) {
          if (caller.rank == 0) {
            stand_in::change("mlx5_1", [](stand_in::Device& device) {
              device.refuses_memory = [](const void* address) { return lies_on(1, address); };
            });
          }
          send_across(team, caller, 1);
          if (may_cross) return expect_sent("mlx5_0", 0, 1);
          const stand_in::Device nic = stand_in::look_at("mlx5_1");
          EXPECT_EQ(nic.bytes_sent, 4 * kRelayedCount);
          EXPECT_FALSE(lies_on(0, nic.last_source) || lies_on(1, nic.last_source));
        });
    EXPECT_TRUE(outcome.logged("relays no further sends"));
    EXPECT_TRUE(
        outcome.logged(may_cross ? "via NET/IB/mlx5_0:1/GDRDMA after all" : "via NET/IB/mlx5_1:1 after all"));
  }
}

INSTANTIATE_TEST_SUITE_P(, Relayed, testing::Values(gpu::Vendor::cuda, gpu::Vendor::hip),
                         [](const auto& test) { return std::string(gpu::name_of(test.param)); });

}  // namespace
}  // namespace tutti::test
