// Calls under NCCL_CTA_POLICY_ZERO, which run as commands and copies as one-sided calls do.
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <optional>

#include "faults/caller.hpp"
#include "faults/stages.hpp"

namespace tutti::test {
namespace {

using CopyEngines = OnStage;
using CopyEngineFaults = OnStage;
using CopyEnginePolicy = OnStage;
using BusyGpu = OnStage;

constexpr std::size_t kSlotBytes = 4096;
// It takes more rounds than a lane has slots, and overflows a pipe.
constexpr std::size_t kLongBytes = 3 * kSlotBytes + 4;

Job with_policy(int ranks, Mode mode) {
  return {.ranks = ranks,
          .mode = mode,
          .environment = {{"NCCL_CTA_POLICY", "ZERO"}, {"TUTTI_STAGING_BYTES", std::to_string(kSlotBytes)}}};
}

// Null unless NVIDIA's driver, or its stand-in, is loaded and has the function.
template <class Function>
Function* in_driver(const char* name) {
  void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(driver != nullptr ? ::dlsym(driver, name) : nullptr);
}

// The launches and copies within a GPU that this process has enqueued. Only the simulator counts them.
std::uint64_t multiprocessor_uses(gpu::Vendor vendor) {
  return is_simulated(vendor) ? in_driver<std::uint64_t()>("simulated_multiprocessor_uses")() : 0;
}

// Writes the bytes that belong to one part of a rank's input.
void paint(std::span<std::byte> image, int rank, int part = 0) {
  auto state = static_cast<std::uint32_t>(rank * 64 + part);
  for (std::byte& byte : image) byte = static_cast<std::byte>((state = state * 1664525 + 1013904223) >> 24);
}

// A rank's calls, each with buffers of its own.
class Script {
 public:
  Script(Rank& rank, int ranks) : rank_(rank), ranks_(ranks), own_(rank.index) {}

  void add(Collective collective, std::size_t bytes, bool is_in_place, int root) {
    const bool gathers = collective == Collective::all_gather || collective == Collective::gather;
    const bool deals = collective == Collective::all_to_all || collective == Collective::scatter;
    const bool has_parts = gathers || collective == Collective::all_to_all;
    Buffer input = carve((deals ? ranks_ : 1) * bytes);
    Buffer output = carve((has_parts ? ranks_ : 1) * bytes);
    if (is_in_place && gathers) input = output.part(own_ * bytes, bytes);
    if (is_in_place && !gathers) output = deals && !has_parts ? input.part(own_ * bytes, bytes) : input;
    for (int part = 0; part < (deals ? ranks_ : 1); ++part)
      paint(input.part(part * bytes, bytes).image, own_, part);

    calls_.emplace_back([=](ncclComm_t comm, tuttiStream_t stream) {
      const auto rooted = collective == Collective::broadcast ? ncclBroadcast
                          : collective == Collective::gather  ? ncclGather
                                                              : ncclScatter;
      if (has_root(collective)) return rooted(input.data, output.data, bytes, ncclUint8, root, comm, stream);
      return (gathers ? ncclAllGather : ncclAlltoAll)(input.data, output.data, bytes, ncclUint8, comm,
                                                      stream);
    });
    if (collective == Collective::gather && root != own_) return;
    for (int part = 0; part < (has_parts ? ranks_ : 1); ++part)
      expect(output.part(part * bytes, bytes), has_parts ? part : root, deals ? own_ : 0);
  }

  // Sends `buffer`, or else bytes that name this rank and the tag.
  void send(std::size_t bytes, int peer, int tag, std::optional<Buffer> buffer = {}) {
    const Buffer input = buffer ? *buffer : carve(bytes);
    if (!buffer) paint(input.image, own_, tag);
    calls_.emplace_back([=](ncclComm_t comm, tuttiStream_t stream) {
      return ncclSend(input.data, bytes, ncclUint8, peer, comm, stream);
    });
  }

  Buffer receive(std::size_t bytes, int peer, int tag, std::optional<int> author = {}) {
    const Buffer output = carve(bytes);
    calls_.emplace_back([=](ncclComm_t comm, tuttiStream_t stream) {
      return ncclRecv(output.data, bytes, ncclUint8, peer, comm, stream);
    });
    expect(output, author.value_or(peer), tag);
    return output;
  }

  // A kernel's call, whose result is what rank 0 paints with the tag.
  Buffer maximum(int tag) {
    const Buffer input = carve(kLongBytes);
    const Buffer output = carve(kLongBytes);
    paint(input.image, 0, tag);
    calls_.emplace_back([=](ncclComm_t comm, tuttiStream_t stream) {
      return ncclAllReduce(input.data, output.data, kLongBytes, ncclUint8, ncclMax, comm, stream);
    });
    expect(output, 0, tag);
    return output;
  }

  // Has the last call use the rank's first communicator.
  void move_to_first_communicator() {
    calls_.back() = [call = calls_.back(), first = rank_.comms.front()](ncclComm_t, tuttiStream_t stream) {
      return call(first, stream);
    };
  }

  void enqueue(tuttiStream_t stream) const {
    for (const auto& call : calls_) TUTTI_MUST(call(rank_.comms.back(), stream));
  }
  void enqueue() const { enqueue(rank_.api_stream()); }
  void enqueue_as_group() const {
    in_group([this] { enqueue(); });
  }

  void expect_results() const {
    for (const auto& [buffer, rank, part] : results_) paint(buffer.image, rank, part);
  }
  void check() const {
    expect_results();
    EXPECT_EQ(rank_.arena.differences(), "") << "on rank " << own_;
  }
  // For calls that are not in place, so that they can run again.
  void wipe_results() const {
    for (const Result& result : results_) std::ranges::fill(result.buffer.image, std::byte{0});
    rank_.arena.upload();
  }

 private:
  struct Result {
    Buffer buffer;
    int rank;
    int part;
  };

  Buffer carve(std::size_t bytes) {
    return rank_.arena.carve(bytes, calls_.size() % 5,
                             [call = calls_.size()] { return fmt::format("call {}", call); });
  }
  void expect(Buffer buffer, int rank, int part) { results_.push_back({buffer, rank, part}); }

  Rank& rank_;
  int ranks_;
  int own_;
  std::vector<std::function<ncclResult_t(ncclComm_t, tuttiStream_t)>> calls_;
  std::vector<Result> results_;
};

void move_data_without_multiprocessors(Team& team) {
  const int ranks = team.size();
  std::map<int, std::array<Script, 2>> scripts;
  for (Rank& rank : team.ranks()) {
    auto& [collectives, transfers] =
        scripts.emplace(rank.index, std::array{Script(rank, ranks), Script(rank, ranks)}).first->second;
    int root = 0;
    for (const std::size_t bytes : {std::size_t{0}, std::size_t{1}, kSlotBytes, kLongBytes}) {
      for (const Collective collective : {Collective::all_gather, Collective::all_to_all,
                                          Collective::broadcast, Collective::gather, Collective::scatter}) {
        for (const bool is_in_place : {false, true})
          collectives.add(collective, bytes, is_in_place, ++root % ranks);
      }
      for (int peer = 0; peer < ranks; ++peer) {
        transfers.receive(bytes, peer, rank.index);
        transfers.send(bytes, peer, peer);
      }
    }
    rank.arena.upload();
  }
  team.settle();
  const std::uint64_t uses = multiprocessor_uses(team.vendor());
  team.together([&](Rank& rank) { scripts.at(rank.index)[0].enqueue(); });
  team.together([&](Rank& rank) { scripts.at(rank.index)[1].enqueue_as_group(); });
  team.settle();
  EXPECT_EQ(multiprocessor_uses(team.vendor()), uses);
  for (auto& [rank, both] : scripts) {
    both[0].expect_results();
    both[1].check();
  }
}

TEST_P(CopyEngines, MoveDataBetweenProcessesWithNoMultiprocessor) {
  play(with_policy(3, Mode::processes), move_data_without_multiprocessors);
}

TEST_P(CopyEngines, MoveDataBetweenOneThreadsRanksWithNoMultiprocessor) {
  play(with_policy(4, Mode::one_thread), move_data_without_multiprocessors);
}

// Rank 0 makes one group, and its peers make the same calls singly and in an order that no fixed order of its
// copies would suit.
TEST_P(CopyEngines, AGroupWithKernelsServesPeersInAnyOrderAndReplays) {
  play(with_policy(3, Mode::processes), [](Team& team) {
    Rank& rank = team.ranks().front();
    Script script(rank, 3);
    if (rank.index == 0) {
      script.receive(kLongBytes, 1, 1, 2);
      script.receive(kLongBytes, 2, 2);
      script.send(kLongBytes, 1, 3);
      script.send(kLongBytes, 2, 4);
      script.add(Collective::all_gather, kLongBytes, false, 0);
      script.send(kLongBytes, 1, 5, script.maximum(5));
    } else if (rank.index == 1) {
      const Buffer passed_on = script.receive(kLongBytes, 2, 1);
      script.send(kLongBytes, 0, 1, passed_on);
      script.receive(kLongBytes, 0, 3);
      script.add(Collective::all_gather, kLongBytes, false, 0);
      script.maximum(5);
      script.receive(kLongBytes, 0, 5);
    } else {
      script.receive(kLongBytes, 0, 4);
      script.send(kLongBytes, 0, 2);
      script.send(kLongBytes, 1, 1);
      script.add(Collective::all_gather, kLongBytes, false, 0);
      script.maximum(5);
    }
    // One launch for both kernels' calls would hold up the send between them.
    script.maximum(6);
    const auto enqueue = [&] { rank.index == 0 ? script.enqueue_as_group() : script.enqueue(); };
    // Rank 2 never captures, so replays meet plain calls.
    const auto graph = rank.index == 2 ? nullptr : rank.device.capture(rank.stream(), enqueue);
    for (const bool replays : {true, false, true}) {
      script.wipe_results();
      team.settle();
      replays&& graph ? graph->launch(rank.stream()) : enqueue();
      team.settle();
      script.check();
    }
  });
}

// Adds a communicator with the policy to a rank whose first one lacks it.
ncclComm_t split_with_policy(Rank& rank, int policy) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.CTAPolicy = policy;
  ncclComm_t child = nullptr;
  TUTTI_MUST(ncclCommSplit(rank.comms.front(), 0, 0, &child, &config));
  return rank.comms.emplace_back(child);
}

// Rank 0 makes the groups. Rank 1 makes its calls singly, so any other order on rank 0 is a deadlock.
TEST_P(CopyEngines, TransfersOfKernelsGoLastAndTogetherUnlessACopyNeedsTheirData) {
  Job job = with_policy(2, Mode::processes);
  job.environment.erase("NCCL_CTA_POLICY");
  const Outcome outcome = play(job, [](Team& team) {
    Rank& rank = team.ranks().front();
    split_with_policy(rank, NCCL_CTA_POLICY_ZERO);
    const int peer = 1 - rank.index;
    Script late(rank, 2);
    Script needed(rank, 2);
    const auto send_in_kernel = [&](Script& script, int tag) {
      script.send(kLongBytes, peer, tag);
      script.move_to_first_communicator();
    };
    const auto receive_in_kernel = [&](Script& script, int tag) {
      const Buffer output = script.receive(kLongBytes, peer, tag);
      script.move_to_first_communicator();
      return output;
    };
    if (rank.index == 0) {
      receive_in_kernel(late, 1);
      late.add(Collective::all_gather, kLongBytes, false, 0);
      send_in_kernel(late, 2);
      late.send(kLongBytes, peer, 3);

      needed.send(kLongBytes, peer, 4, receive_in_kernel(needed, 4));
      needed.add(Collective::all_gather, kLongBytes, false, 0);
    } else {
      late.receive(kLongBytes, peer, 3);
      late.add(Collective::all_gather, kLongBytes, false, 0);
      receive_in_kernel(late, 2);
      send_in_kernel(late, 1);

      send_in_kernel(needed, 4);
      needed.receive(kLongBytes, peer, 4, rank.index);
      needed.add(Collective::all_gather, kLongBytes, false, 0);
    }
    rank.arena.upload();
    team.settle();
    for (const Script* script : {&late, &needed})
      rank.index == 0 ? script->enqueue_as_group() : script->enqueue();
    team.settle();
    late.expect_results();
    needed.check();
  });
  EXPECT_FALSE(outcome.logged("in spite of NCCL_CTA_POLICY_ZERO"));
}

// The calls are made against the flow of the data, and one stream has them all.
TEST_P(CopyEngines, OneThreadPassesDataOnInOneStream) {
  Job job = with_policy(3, Mode::one_thread);
  job.environment["CUDA_VISIBLE_DEVICES"] = "0";
  play(job, [](Team& team) {
    std::deque<Script> scripts;
    for (Rank& rank : team.ranks()) {
      Script& script = scripts.emplace_back(rank, 3);
      std::optional<Buffer> passed_on;
      if (rank.index < 2) passed_on = script.receive(kLongBytes, rank.index + 1, 0, 2);
      script.send(kLongBytes, (rank.index + 2) % 3, 0, passed_on);
      if (rank.index == 2) script.receive(kLongBytes, 0, 0, 2);
      script.add(Collective::all_to_all, kLongBytes, false, 0);
      rank.arena.upload();
    }
    team.together([&](Rank& rank) { scripts[rank.index].enqueue(team.ranks().front().api_stream()); });
    team.settle();
    for (const Script& script : scripts) script.check();
  });
}

// Each case has a communicator of its own.
void expect_mismatch(Team& team, const std::string& words, const std::function<void(const Caller&)>& calls) {
  Rank& rank = team.ranks().front();
  if (rank.comms.back() == nullptr) team.connect();
  const Caller caller(rank, rank.comms.back(), rank.stream());
  // In a graph, the hosts' records of their calls explain nothing.
  const auto graph = rank.device.capture(rank.stream(), [&] { calls(caller); });
  team.worker().barrier();
  graph->launch(rank.stream());
  caller.expect_release(ncclInvalidUsage, words);
  graph->launch(rank.stream());
  caller.wait();
  team.worker().barrier();
  caller.abort();
}

TEST_P(CopyEngineFaults, MismatchesAndCyclesAreNamed) {
  play(with_policy(2, Mode::processes), [](Team& team) {
    expect_mismatch(team, "ranks disagree on the count", [](const Caller& on) { on.broadcast(on.rank, 0); });
    expect_mismatch(team, "sends 40 bytes",
                    [](const Caller& on) { on.rank == 0 ? on.send(10, 1) : on.receive(11, 0); });
    expect_mismatch(team, "waits in AlltoAll(count 10, int32) for rank 1",
                    [](const Caller& on) { on.rank == 0 ? on.all_to_all(10) : on.send(kLongBytes, 0); });
    expect_mismatch(team, "waits in Broadcast(count 10, int32, root 0) for rank 1",
                    [](const Caller& on) { on.rank == 0 ? on.broadcast(10, 0) : on.all_reduce(10); });
  });
}

TEST_P(CopyEngineFaults, AReceiveOfAnotherTypeGetsOneWarningUnlessItIsOfBytes) {
  const Outcome outcome = play(with_policy(2, Mode::processes), [](Team& team) {
    const Caller on(team);
    for (const auto& [count, type] : {std::pair(10, ncclFloat32), std::pair(40, ncclUint8)}) {
      TUTTI_MUST(on.rank == 1 ? ncclSend(on.input.data, 10, ncclInt32, 0, on.comm, on.stream)
                              : ncclRecv(on.output.data, count, type, 1, on.comm, on.stream));
    }
    TUTTI_MUST(ncclCommFinalize(on.comm));
    team.settle();
  });
  EXPECT_EQ(count_in(outcome, "the bytes arrive as they are"), 1);
  EXPECT_TRUE(outcome.logged("sends int32, but rank 0"));
  EXPECT_TRUE(outcome.logged("receives it as float32"));
}

TEST_P(CopyEngineFaults, ADeadPeersSendArrivesAndLaterCallsArePoisoned) {
  play(with_policy(3, Mode::processes), [](Team& team) {
    const Caller caller(team);
    if (caller.rank == 2) {
      caller.send(10, 0);
      caller.wait();
      team.worker().die();
    }
    team.worker().await_exit(2);
    if (caller.rank == 0) {
      caller.receive(10, 2);
      caller.wait();
      caller.expect_output(10, 1);
    }
    // A graph still runs if the other rank's call has failed the communicator first.
    const auto graph = caller.self.device.capture(
        caller.stream, [&] { caller.rank == 0 ? caller.receive(kLongBytes, 2) : caller.all_to_all(10); });
    team.worker().barrier();
    graph->launch(caller.stream);
    caller.expect_release(ncclRemoteError, "rank 2 (");
    caller.expect_output(caller.rank == 0 ? kLongBytes : 30, 0xFF);
    team.worker().barrier();
    caller.abort();
  });
}

// Rank 1's kernel already waits, and would take rank 0's data before it heard of the abort.
TEST_P(CopyEngineFaults, AKernelPassesOnNoOutputOfAnAbortedCall) {
  play(with_policy(2, Mode::processes), [](Team& team) {
    const Caller caller(team);
    if (caller.rank == 0) caller.receive(10, 1);
    caller.all_reduce(10);
    team.worker().barrier();
    if (caller.rank == 0) {
      caller.abort();
      caller.wait();
    } else {
      caller.expect_release(ncclRemoteError, "rank 0 (");
      caller.expect_output(10, 0xFF);
      caller.abort();
    }
    team.worker().barrier();
  });
}

TEST_P(CopyEnginePolicy, TheConfigChoosesItAndACallMayOptOut) {
  Job job = with_policy(2, Mode::processes);
  job.environment.erase("NCCL_CTA_POLICY");
  job.environment["NCCL_DEBUG"] = "INFO";
  const Outcome outcome = play(job, [](Team& team) {
    Rank& rank = team.ranks().front();
    ncclComm_t child = split_with_policy(rank, NCCL_CTA_POLICY_ZERO | NCCL_CTA_POLICY_EFFICIENCY);
    const Caller caller(rank, child, rank.stream());
    const auto launches = [&](ncclComm_t comm, int policy) {
      ncclCollConfig_t own = NCCL_COLLCONFIG_INITIALIZER;
      own.CTAPolicy = policy;
      const std::uint64_t before = multiprocessor_uses(team.vendor());
      TUTTI_MUST(ncclAllGatherConfig(caller.input.data, caller.output.data, 10, ncclInt32, comm,
                                     caller.stream, &own));
      team.settle();
      caller.expect_output(20, 1);
      return multiprocessor_uses(team.vendor()) > before;
    };
    EXPECT_FALSE(launches(child, NCCL_CONFIG_UNDEF_INT));
    EXPECT_EQ(launches(child, NCCL_CTA_POLICY_DEFAULT), is_simulated(team.vendor()));
    EXPECT_EQ(launches(rank.comms.front(), NCCL_CTA_POLICY_ZERO), is_simulated(team.vendor()));
  });
  EXPECT_EQ(count_in(outcome, "moves data with the copy engines"), 2);
  EXPECT_EQ(outcome.logged("made without that policy"), vendor() != gpu::Vendor::cpu);
}

TEST_P(CopyEnginePolicy, RanksOnSeveralHostsLaunchKernelsAndSayWhy) {
  const Outcome outcome = play(over(Path::network, with_policy(2, Mode::processes)), [](Team& team) {
    const Caller caller(team);
    caller.all_to_all(10);
    team.settle();
    caller.expect_output(20, 1);
  });
  EXPECT_EQ(count_in(outcome, "in spite of NCCL_CTA_POLICY_ZERO, since its ranks are on several hosts"), 2);
}

// Each block sets its own word, and spins until the word after those of all blocks is set.
constexpr const char* kHoldingKernel = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry hold(.param .u64 words) {
  .reg .u32 %n, %one;
  .reg .u64 %first, %word;
  .reg .pred %waits;
  ld.param.u64 %first, [words];
  mov.u32 %n, %ctaid.x;
  mad.wide.u32 %word, %n, 4, %first;
  mov.u32 %one, 1;
  st.volatile.u32 [%word], %one;
  mov.u32 %n, %nctaid.x;
  mad.wide.u32 %word, %n, 4, %first;
  mov.u32 %n, %tid.x;
  setp.eq.u32 %waits, %n, 0;
  @!%waits bra done;
again:
  nanosleep.u32 10000;
  ld.volatile.u32 %n, [%word];
  setp.eq.u32 %waits, %n, 0;
  @%waits bra again;
done:
  bar.sync 0;
  ret;
})";

// While it lives, a kernel has all threads of all multiprocessors.
class HeldGpu : Immovable {
 public:
  explicit HeldGpu(Rank& rank) : rank_(rank) {
    constexpr int kThreadsPerMultiprocessor = 39;  // the driver's number for the attribute
    constexpr int kThreads = 512;
    int threads = 0;
    void* module = nullptr;
    void* function = nullptr;
    rank.device.select();
    call("cuDeviceGetAttribute", &threads, kThreadsPerMultiprocessor, rank.device.info().ordinal);
    call("cuModuleLoadData", &module, kHoldingKernel);
    call("cuModuleGetFunction", &function, module, "hold");
    blocks_ = rank.device.info().multiprocessors * (threads / kThreads);
    words_ = rank.device.allocate((blocks_ + 1) * sizeof(std::uint32_t), gpu::MemoryKind::pinned);
    void* address = words_->data();
    std::array<void*, 1> arguments = {&address};
    call("cuLaunchKernel", function, blocks_, 1, 1, kThreads, 1, 1, 0, rank.stream(Lane::second),
         arguments.data(), static_cast<void**>(nullptr));
    for (int block = 0; block < blocks_; ++block) eventually([&] { return word(block) != 0; });
  }

  ~HeldGpu() {
    word(blocks_) = 1;
    rank_.device.synchronize(rank_.stream(Lane::second));
  }

 private:
  template <class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    EXPECT_EQ(in_driver<int(Arguments...)>(name)(arguments...), 0) << name;
  }
  [[nodiscard]] std::atomic_ref<std::uint32_t> word(int index) const {
    return std::atomic_ref(reinterpret_cast<std::uint32_t*>(words_->data())[index]);
  }

  Rank& rank_;
  int blocks_ = 0;
  std::unique_ptr<gpu::Memory> words_;
};

// The slots have their usual size here.
void gather_on_a_held_gpu(Team& team) {
  constexpr std::size_t kBytes = (9 << 20) + 4;
  Rank& rank = team.ranks().front();
  Script script(rank, 2);
  script.add(Collective::all_gather, kBytes, false, 0);
  script.add(Collective::all_gather, 8, false, 0);
  script.send(kBytes / 2, 1 - rank.index, 0);
  script.receive(kBytes / 2, 1 - rank.index, 0);
  const auto graph = rank.device.capture(rank.stream(), [&] { script.enqueue_as_group(); });
  for (const bool replays : {false, true}) {
    script.wipe_results();
    team.settle();
    team.worker().note(replays ? "replaying on a held GPU" : "calling on a held GPU");
    std::optional<HeldGpu> held;
    if (rank.index == 0 || team.worker().job().mode == Mode::processes) held.emplace(rank);
    team.worker().barrier();
    replays ? graph->launch(rank.stream()) : script.enqueue_as_group();
    rank.device.synchronize(rank.stream());
    team.worker().barrier();
    held.reset();
    team.settle();
    script.check();
  }
}

TEST_P(BusyGpu, ThreadsGatherWhileAKernelHoldsEveryMultiprocessor) {
  if (is_simulated(vendor())) GTEST_SKIP() << "the simulator runs only Tutti's kernels";
  play({.environment = {{"NCCL_CTA_POLICY", "ZERO"}}}, gather_on_a_held_gpu);
}

TEST_P(BusyGpu, ProcessesGatherWhileAKernelHoldsEveryMultiprocessor) {
  if (is_simulated(vendor())) GTEST_SKIP() << "the simulator runs only Tutti's kernels";
  play({.mode = Mode::processes, .environment = {{"NCCL_CTA_POLICY", "ZERO"}}}, gather_on_a_held_gpu);
}

constexpr Stage kOnCpus = {gpu::Vendor::cpu, Path::direct};
constexpr Stage kOnGpus = {gpu::Vendor::cuda, Path::direct};

INSTANTIATE_TEST_SUITE_P(, CopyEngines,
                         testing::Values(kOnCpus, Stage{gpu::Vendor::cpu, Path::shared_memory}, kOnGpus),
                         name_stage);
INSTANTIATE_TEST_SUITE_P(, CopyEngineFaults, testing::Values(kOnCpus, kOnGpus), name_stage);
INSTANTIATE_TEST_SUITE_P(, CopyEnginePolicy, testing::Values(kOnCpus, kOnGpus), name_stage);
INSTANTIATE_TEST_SUITE_P(, BusyGpu, testing::Values(kOnGpus), name_stage);

}  // namespace
}  // namespace tutti::test
