// What TCP does with several interfaces, and when they fail.
#include <gmock/gmock.h>

#include <optional>
#include <thread>

#include "bootstrap/net/rails.hpp"
#include "failover/cabling.hpp"
#include "failover/load.hpp"

namespace tutti::test {
namespace {

using testing::HasSubstr;

class TcpRails : public testing::Test {
 protected:
  static Outcome play(const Cabling::Shape& shape, Environment environment, const Body& body, int ranks = 2) {
    std::optional<Cabling> cabling;
    try {
      cabling.emplace(shape);
    } catch (const Error& error) {
      [&] { GTEST_SKIP() << error.what(); }();
      return {};
    }
    environment["NCCL_NET"] = "Socket";
    return run(cabling->place(cpu_job(Path::direct, {.ranks = ranks, .environment = std::move(environment)})),
               body);
  }

  // Until both hosts send that part of some rounds' bytes by rail 0 of two.
  static void await_share(Load& load, double least, double most) {
    for (bool objects = true; objects;) {
      const std::array before = {Cabling::bytes_sent(0), Cabling::bytes_sent(1)};
      for (int round = 0; round < 4; ++round) load.make_round(false);
      const auto first = static_cast<double>(Cabling::bytes_sent(0) - before[0]);
      const double share = first / (first + static_cast<double>(Cabling::bytes_sent(1) - before[1]));
      objects = load.make_round(share < least || share > most);
    }
  }

  static void set_on_host_0(Worker& worker, int rail, Cut cut, bool is_whole) {
    worker.barrier();
    if (worker.rank() == 0) Cabling::set(0, rail, cut, is_whole);
    worker.barrier();
  }
};

TEST_F(TcpRails, ALostInterfaceIsNamedOnceAndTakenBack) {
  play({.megabits = 400}, {{"NCCL_SOCKET_IFNAME", "eth0,eth1"}}, [](Worker& worker) {
    Load load(worker, 1);
    await_share(load, 0.3, 0.7);
    set_on_host_0(worker, 0, Cut::cable, false);
    await_share(load, 0, 0.01);
    set_on_host_0(worker, 0, Cut::cable, true);
    await_share(load, 0.3, 0.7);
    EXPECT_EQ(load.failovers(), 1);
    EXPECT_THAT(Worker::log(), HasSubstr(worker.rank() == 0 ? "eth0 of rank 0 is down"
                                                            : "does not answer rank 1 over eth0"));
    const std::string log = Worker::log();
    EXPECT_EQ(log.find("WARN NET/"), log.rfind("WARN NET/")) << log;
  });
}

TEST_F(TcpRails, AnInterfaceThatWasNotNamedOnlyStandsIn) {
  play({.megabits = 400}, {{"NCCL_SOCKET_IFNAME", ""}}, [](Worker& worker) {
    Load load(worker, 2);
    await_share(load, 0.99, 1);
    set_on_host_0(worker, 0, Cut::interface, false);
    await_share(load, 0, 0.01);
    set_on_host_0(worker, 0, Cut::interface, true);
    await_share(load, 0.99, 1);
  });
}

TEST_F(TcpRails, DataLeavesByTheNamedInterfacesThoughTheyShareASubnet) {
  play({.has_one_subnet = true, .megabits = 400}, {{"NCCL_SOCKET_IFNAME", "eth"}}, [](Worker& worker) {
    Load load(worker, 3);
    await_share(load, 0.3, 0.7);
  });
}

TEST_F(TcpRails, UnnamedInterfacesOnOneSubnetStandInForEachOther) {
  play({.has_one_subnet = true, .megabits = 400}, {{"NCCL_SOCKET_IFNAME", ""}}, [](Worker& worker) {
    Load load(worker, 4);
    load.make_round(false);
    set_on_host_0(worker, 0, Cut::cable, false);
    await_share(load, 0, 0.01);
  });
}

TEST_F(TcpRails, APortForEachProcessIsEnoughThoughUnnamedInterfacesShareASubnet) {
  const Environment environment = {{"NCCL_SOCKET_IFNAME", ""}, {"TUTTI_PORT_RANGE", "50000-50001"}};
  play(
      {.has_one_subnet = true}, environment, [](Worker& worker) { expect_sum(join(worker), 4); }, 4);
}

TEST_F(TcpRails, PathsThatPassOnlySmallPacketsAreLeftAndNamedOnce) {
  play({.rails = 3, .megabits = 400, .segments = true}, {{"NCCL_SOCKET_IFNAME", ""}}, [](Worker& worker) {
    Load load(worker, 5);
    load.make_round(false);
    for (const int rail : {0, 1}) set_on_host_0(worker, rail, Cut::mtu, false);
    const std::uint64_t before = Cabling::bytes_sent(2);
    load.go_on_until([&] { return Cabling::bytes_sent(2) > before + (4 << 20); });
    const std::string log = Worker::log();
    EXPECT_EQ(log.find("over eth0"), log.rfind("over eth0")) << log;
  });
}

TEST_F(TcpRails, ALastPathThatPassesOnlySmallPacketsIsAnError) {
  play({.rails = 1, .segments = true}, {{"NCCL_SOCKET_IFNAME", "eth"}, {"TUTTI_PEER_TIMEOUT", "2"}},
       [](Worker& worker) {
         ncclComm_t comm = join(worker);
         expect_sum(comm, 2);
         set_on_host_0(worker, 0, Cut::mtu, false);
         std::vector<int> values(1 << 14);
         EXPECT_EQ(
             ncclAllReduce(values.data(), values.data(), values.size(), ncclInt32, ncclSum, comm, nullptr),
             ncclRemoteError);
       });
}

// The kernel alone would try after 6.6 s and again after 13 s.
TEST_F(TcpRails, ALastPathThatComesBackInTimeCarriesOn) {
  play({.rails = 1}, {{"NCCL_SOCKET_IFNAME", "eth"}, {"TUTTI_PEER_TIMEOUT", "11"}}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    expect_sum(comm, 2);
    set_on_host_0(worker, 0, Cut::switching, false);
    const std::jthread mender([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(7500));
      if (worker.rank() == 0) Cabling::set(0, 0, Cut::switching, true);
    });
    ncclComm_t child = nullptr;
    TUTTI_MUST(ncclCommSplit(comm, 0, 0, &child, nullptr));
    expect_sum(child, 2);
  });
}

// A split is all control messages, and its links are new.
TEST_F(TcpRails, TheControlPlaneMovesToo) {
  const Outcome outcome =
      play({}, {{"NCCL_SOCKET_IFNAME", "eth"}, {"NCCL_DEBUG", "INFO"}}, [](Worker& worker) {
        ncclComm_t parent = join(worker);
        for (const int rail : {0, 1}) {
          set_on_host_0(worker, rail, Cut::switching, false);
          ncclComm_t child = nullptr;
          TUTTI_MUST(ncclCommSplit(parent, 0, 0, &child, nullptr));
          expect_sum(child, 2);
          set_on_host_0(worker, rail, Cut::switching, true);
        }
        if (worker.rank() == 1) worker.die();
        int value = 1;
        EXPECT_EQ(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, parent, nullptr), ncclRemoteError);
        EXPECT_THAT(ncclGetLastError(parent), HasSubstr("rank 1 (host1) has died"));
      });
  EXPECT_TRUE(IsSkipped() || outcome.logged("has a new control connection"));
}

TEST_F(TcpRails, ASenderThatLeavesAtOnceStillGetsItsDataPastACut) {
  play({}, {{"NCCL_SOCKET_IFNAME", "eth"}}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    int value = worker.rank() == 0 ? 7 : 0;
    const auto pass = [&] {
      TUTTI_MUST(worker.rank() == 0 ? ncclSend(&value, 1, ncclInt32, 1, comm, nullptr)
                                    : ncclRecv(&value, 1, ncclInt32, 0, comm, nullptr));
    };
    pass();
    // Small messages between ranks 0 and 1 take this one.
    set_on_host_0(worker, 1, Cut::switching, false);
    value = worker.rank() == 0 ? 8 : 0;
    pass();
    EXPECT_EQ(value, 8);
  });
}

TEST_F(TcpRails, ASenderWithNoPathLeftWaitsOnceAndSaysSo) {
  const Outcome outcome = play({}, {{"NCCL_SOCKET_IFNAME", "eth"}}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    int value = 0;
    TUTTI_MUST(worker.rank() == 0 ? ncclSend(&value, 1, ncclInt32, 1, comm, nullptr)
                                  : ncclRecv(&value, 1, ncclInt32, 0, comm, nullptr));
    for (const int rail : {0, 1}) set_on_host_0(worker, rail, Cut::switching, false);
    if (worker.rank() == 1) worker.die();
    TUTTI_MUST(ncclSend(&value, 1, ncclInt32, 1, comm, nullptr));
    TUTTI_MUST(ncclCommDestroy(comm));
  });
  if (IsSkipped()) return;
  const std::string& log = outcome.logs.front();
  EXPECT_THAT(log, HasSubstr("Rank 0 leaves, though a peer has not acknowledged"));
  EXPECT_EQ(log.find("Rank 0 leaves"), log.rfind("Rank 0 leaves")) << log;
}

// Each rank then waits for the other, for longer than it takes to find a cycle of waits, or to hear that the
// sender has finished.
TEST_F(TcpRails, AMessageThatIsHeldUpForSecondsIsNoDeadlockAndNoDeparture) {
  play({}, {{"NCCL_SOCKET_IFNAME", "eth"}}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    int value = 0;
    const auto pass = [&](int from) {
      TUTTI_MUST(worker.rank() == from ? ncclSend(&value, 1, ncclInt32, 1 - from, comm, nullptr)
                                       : ncclRecv(&value, 1, ncclInt32, from, comm, nullptr));
    };
    for (const int from : {0, 1}) pass(from);
    // The watchdogs talk over rail 0, and the messages take rail 1, which is so slow that each needs 3.5 s.
    for (const int from : {0, 1}) {
      std::vector<char> message(30 << 10, static_cast<char>(worker.rank() == from));
      if (worker.rank() == from) Cabling::limit(1, 72);
      TUTTI_MUST(worker.rank() == from
                     ? ncclSend(message.data(), message.size(), ncclChar, 1 - from, comm, nullptr)
                     : ncclRecv(message.data(), message.size(), ncclChar, from, comm, nullptr));
      EXPECT_EQ(std::ranges::count(message, 1), std::ssize(message));
    }
    TUTTI_MUST(ncclCommDestroy(comm));
  });
}

TEST_F(TcpRails, TheLossOfTheLastPathIsAnError) {
  play({}, {{"NCCL_SOCKET_IFNAME", "eth"}, {"TUTTI_PEER_TIMEOUT", "2"}}, [](Worker& worker) {
    ncclComm_t comm = join(worker);
    expect_sum(comm, 2);
    for (const int rail : {0, 1}) set_on_host_0(worker, rail, Cut::cable, false);
    int value = 1;
    EXPECT_EQ(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr), ncclRemoteError);
    EXPECT_THAT(ncclGetLastError(comm), HasSubstr(fmt::format("rank {} (", 1 - worker.rank())));
  });
}

// Each address is 10.a.b.c, and the interfaces are numbered.
std::string pairs_of(const std::vector<std::array<int, 4>>& ours,
                     const std::vector<std::array<int, 3>>& theirs) {
  const auto address = [](const auto& parts) {
    bootstrap::Address made{.bytes = {10}};
    std::copy_n(parts.begin(), 3, made.bytes.begin() + 1);
    return made;
  };
  std::vector<bootstrap::Interface> interfaces;
  for (const auto& parts : ours)
    interfaces.push_back({fmt::format("eth{}", interfaces.size()), address(parts), parts[3]});
  std::vector<bootstrap::Address> addresses;
  std::ranges::transform(theirs, std::back_inserter(addresses), address);
  std::string pairs;
  for (const bootstrap::Rail& rail : bootstrap::pair_rails(interfaces, addresses, interfaces))
    pairs += fmt::format("{}>{}{} ", rail.from.name, rail.to.bytes[2], rail.shares_subnet ? "*" : "");
  return pairs;
}

TEST(Rails, PairInterfacesBySubnetAndElseByPosition) {
  EXPECT_EQ(pairs_of({{0, 0, 1, 24}, {0, 1, 1, 24}}, {{0, 1, 2}, {0, 0, 2}}), "eth1>1 eth0>0 ");
  EXPECT_EQ(pairs_of({{0, 0, 1, 16}, {0, 1, 1, 16}}, {{0, 0, 2}, {0, 1, 2}}), "eth0>0* eth1>1* ");
  EXPECT_EQ(pairs_of({{1, 0, 1, 31}, {1, 1, 1, 31}}, {{2, 0, 1}, {2, 1, 1}}), "eth0>0 eth1>1 ");
  EXPECT_EQ(pairs_of({{0, 0, 1, 16}, {0, 1, 1, 16}}, {{0, 0, 2}}), "eth0>0* eth1>0* ");
  EXPECT_EQ(pairs_of({{0, 0, 1, 16}}, {{0, 0, 2}, {0, 1, 2}}), "eth0>0 eth0>1 ");
}

}  // namespace
}  // namespace tutti::test
