// What the transports owe beyond right results.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>
#include <tuple>

#include "collectives/suite.hpp"
#include "plugin/strict.hpp"
#include "support/backends.hpp"
#include "support/namespaces.hpp"
#include "transport/net/socket/poller.hpp"
#include "transport/net/socket/socket_end.hpp"

namespace tutti::test {
namespace {

using namespace std::chrono_literals;

struct Transport {
  const char* name;
  Environment environment;
};

void PrintTo(const Transport& transport, std::ostream* out) { *out << transport.name; }

const std::array<Transport, 5> kTransports = {{
    {"shm", {{"NCCL_P2P_DISABLE", "1"}}},
    {"shm_copying",
     {{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_USE_CUDA_MEMCPY", "1"}, {"NCCL_SHM_MEMCPY_MODE", "3"}}},
    {"plugin", over_strict(12, "rendezvous", {{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}})},
    {"tcp", {{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}, {"NCCL_NET", "Socket"}}},
    {"tcp_on_workers",
     {{"NCCL_P2P_DISABLE", "1"},
      {"NCCL_SHM_DISABLE", "1"},
      {"NCCL_NET", "Socket"},
      {"NCCL_SOCKET_NTHREADS", "2"}}},
}};

// Long enough for a proxy to fall asleep.
constexpr std::chrono::milliseconds kPause{30};

class Proxies : public testing::TestWithParam<std::tuple<gpu::Vendor, Transport>> {
 protected:
  void SetUp() override { skip_without(vendor()); }

  static gpu::Vendor vendor() { return std::get<gpu::Vendor>(GetParam()); }

  static void run_pair(Mode mode, void (*body)(Suite&)) {
    const Job job{2, mode, std::get<Transport>(GetParam()).environment, {}, kSanitized ? 120.0 : 15.0};
    run(on_backend(vendor(), job), [&](Worker& worker) {
      Team team(worker, vendor());
      Suite suite(team, {.in_rank_order = false}, "the test's body");
      body(suite);
    });
  }
};

// Freeing waits for the device, and may hold the runtime's locks meanwhile.
TEST_P(Proxies, ServeACallWhileTheApplicationFreesMemory) {
  if (vendor() != gpu::Vendor::cpu &&
      std::get<Transport>(GetParam()).environment.contains("NCCL_SHM_USE_CUDA_MEMCPY"))
    GTEST_SKIP() << "copy engines need the runtime";
  run_pair(Mode::processes, [](Suite& suite) {
    for (const char* stage : {"on new links", "on connected links"}) {
      Batch batch = suite.batch({suite.draw(Kind::all_reduce, Suite::kLargeBytes)});
      batch.load();
      auto spare = suite.team.ranks().front().device.allocate(16 << 20, gpu::MemoryKind::device);
      suite.team.settle();
      suite.team.worker().note(stage);
      if (suite.team.worker().rank() == 1) std::this_thread::sleep_for(kPause);
      batch.enqueue_all();
      spare.reset();
      batch.check();
    }
  });
}

// How often this process's proxies and their helpers have been switched out, and for how long they have run.
std::string proxy_activity() {
  std::string activity;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string line;
    std::getline(std::ifstream(task.path() / "comm"), line);
    if (line != "tutti-proxy" && line != "tutti-socket") continue;
    std::getline(std::ifstream(task.path() / "stat"), line);
    // Past the times come figures of the whole process.
    std::istringstream fields(line);
    for (int field = 0; field < 15 && fields >> line; ++field) activity += line + ' ';
    std::ifstream status(task.path() / "status");
    while (std::getline(status, line))
      activity += line.find("ctxt_switches") != std::string::npos ? line : "";
  }
  return activity;
}

// A thread that polls or naps is never still for this long.
void expect_to_idle(Team& team) {
  team.settle();
  team.worker().note("waiting for the proxies to sleep");
  for (std::string before; before != proxy_activity(); std::this_thread::sleep_for(kPause))
    before = proxy_activity();
  EXPECT_FALSE(proxy_activity().empty());
  team.settle();
}

TEST_P(Proxies, LastThroughThePausesOfAGraphAndThenSleep) {
  run_pair(Mode::threads, [](Suite& suite) {
    Batch batch = suite.batch(std::vector(3, suite.draw(Kind::all_reduce, 1000)));
    const Rank& rank = suite.team.ranks().front();
    const auto pause = [](void* /*unused*/) { std::this_thread::sleep_for(kPause); };
    suite.team.settle();
    auto graph = rank.device.capture(rank.stream(), [&] {
      for (std::size_t call = 0; call < batch.size(); ++call) {
        if (call > 0) rank.device.call_host(pause, nullptr, rank.stream());
        batch.enqueue(call);
      }
    });
    for (int replay = 0; replay < 2; ++replay) {
      batch.load();
      suite.team.settle();
      graph->launch(rank.stream());
      batch.check();
      expect_to_idle(suite.team);
    }
    suite.run({suite.draw(Kind::all_reduce, Suite::kLargeBytes)});
    expect_to_idle(suite.team);
    graph.reset();
  });
}

INSTANTIATE_TEST_SUITE_P(, Proxies,
                         testing::Combine(testing::ValuesIn(kVendors), testing::ValuesIn(kTransports)),
                         [](const auto& test) {
                           return fmt::format("{}_{}", gpu::name_of(std::get<gpu::Vendor>(test.param)),
                                              std::get<Transport>(test.param).name);
                         });

TEST(Containers, WithOneHostNameButNoSharedMemoryUseTheNetwork) {
  Namespaces namespaces;
  try {
    namespaces.add_hosts(2, Family::ipv4);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const Job job{3,
                Mode::processes,
                {{"NCCL_DEBUG", "INFO"}, {"NCCL_SOCKET_IFNAME", "^br-,lo"}, {"NCCL_NET", "Socket"}},
                {namespaces.entry_to(0), namespaces.entry_to(0), namespaces.entry_to(1)}};
  const Outcome outcome = run(on_backend(gpu::Vendor::cpu, job), [](Worker& worker) {
    Team team(worker, gpu::Vendor::cpu);
    Suite suite(team, {.in_rank_order = false}, "two containers");
    suite.run({suite.draw(Kind::all_reduce, Suite::kLargeBytes), suite.draw(Kind::all_to_all, 1000)});
  });
  EXPECT_TRUE(outcome.logged("0 -> 1 via P2P"));
  EXPECT_TRUE(outcome.logged("1 -> 2 via NET/Socket"));
}

TEST(Paths, InitSaysWhenNoneIsLeft) {
  const Job job{
      2,
      Mode::threads,
      {{"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}, {"NCCL_NET", "IB"}, {"NCCL_IB_DISABLE", "1"}}};
  run(on_backend(gpu::Vendor::cpu, job), [](Worker& worker) {
    ncclUniqueId id{};
    TUTTI_MUST(ncclGetUniqueId(&id));
    ncclComm_t comm = nullptr;
    EXPECT_EQ(ncclCommInitRank(&comm, 2, worker.broadcast(id), worker.rank()), ncclInvalidUsage);
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr("no path is left: NCCL_IB_DISABLE=1"));
  });
}

namespace socket = transport::socket;

struct Collector final : socket::FrameSink {
  std::span<std::byte> begin(const socket::Frame& frame) override {
    return data.emplace_back(frame.header.bytes);
  }
  void finish(const socket::Frame& frame) override { steps.push_back(frame.step); }

  std::deque<std::vector<std::byte>> data;
  std::vector<std::uint32_t> steps;
};

// The connections and the proxy of a sending end.
struct Surroundings final : socket::FrameOutlet, transport::NetEvents {
  [[nodiscard]] std::uint32_t parts_for(std::uint32_t /*bytes*/) const override { return 1; }
  void post(const socket::FrameWriter::Item& item, bool /*can_wait*/) override {
    queued.push_back(item.frame);
    item.source->on_placed(item.frame, connections.at(current));
  }
  void await_calls() const noexcept override {}
  void halt() noexcept override {}
  void arrived(std::uint32_t /*step*/, const kernels::SlotHeader& /*header*/) override {}
  void departed(std::uint32_t /*next_step*/) override {}
  void credited(std::uint32_t next_step) override { credit = next_step; }

  std::array<socket::Connection, 3> connections;
  std::size_t current = 0;
  std::vector<socket::Frame> queued;
  std::uint32_t credit = 0;
};

TEST(Frames, ThatHaveArrivedFreeTheirSlotThoughTheirRepeatIsLostToo) {
  Surroundings around;
  const memory::PinnedBuffer slots =
      memory::PinnedPool::of(gpu::load_backend(gpu::Vendor::cpu).device(0), Settings{})
          .allocate(256, "slots");
  socket::SocketEnd end(around, {{1, true}, 4, 64}, around, 0, slots);
  const auto lose_connection = [&] {
    around.queued.clear();
    end.repeat_frames_of(around.connections.at(around.current++));
  };
  end.send(0, {.bytes = 8});
  end.on_written(around.queued.at(0));
  lose_connection();
  end.on_read(socket::Frame::credit(0, 1, 1));
  EXPECT_EQ(around.credit, 0) << "the repeat has yet to read the slot";
  lose_connection();
  for (const socket::Frame& frame : around.queued) end.on_written(frame);
  EXPECT_EQ(around.credit, 1);
}

TEST(Frames, ArriveWholeHoweverTheStreamIsCut) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Random random{seed};
    const auto any_size = [&] { return static_cast<std::size_t>(random.below(1 << random.below(15))); };
    socket::FrameWriter writer;
    std::deque<std::vector<std::byte>> sent;
    std::vector<std::uint32_t> steps;
    for (std::uint32_t step = 0; step < 50; ++step) {
      std::vector<std::byte>& data = sent.emplace_back(any_size());
      std::ranges::generate(data, [&] { return static_cast<std::byte>(random.next()); });
      writer.push({{0, step, {.bytes = static_cast<std::uint32_t>(data.size())}}, data});
      steps.push_back(step);
    }

    std::vector<std::byte> stream;
    std::vector<std::uint32_t> written;
    while (!writer.empty()) {
      std::array<iovec, 6> room{};
      const std::size_t before = stream.size();
      for (const iovec& piece : writer.next(room)) {
        const auto* bytes = static_cast<const std::byte*>(piece.iov_base);
        stream.insert(stream.end(), bytes, bytes + piece.iov_len);
      }
      stream.resize(std::min(stream.size(), before + any_size()));
      writer.drop(stream.size() - before, [&](const auto& item) { written.push_back(item.frame.step); });
    }
    EXPECT_EQ(written, steps);

    socket::FrameReader reader;
    Collector collector;
    for (std::span<const std::byte> rest(stream); !rest.empty();) {
      const std::size_t cut = std::min(rest.size(), any_size() + 1);
      std::size_t placed = 0;
      for (const iovec& piece : reader.room()) {
        const std::size_t bytes = std::min(piece.iov_len, cut - placed);
        std::copy_n(rest.data() + placed, bytes, static_cast<std::byte*>(piece.iov_base));
        placed += bytes;
      }
      reader.fill(placed, collector);
      rest = rest.subspan(placed);
    }
    EXPECT_EQ(collector.steps, steps) << "seed " << seed;
    EXPECT_TRUE(collector.data == sent) << "seed " << seed;
  }
}

}  // namespace
}  // namespace tutti::test
