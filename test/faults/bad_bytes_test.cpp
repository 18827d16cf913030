// A peer that has the secret, and sends damaged frames and messages. FUZZ_ROUNDS chooses a longer version.
#include <gmock/gmock.h>
#include <poll.h>
#include <sys/socket.h>

#include <future>
#include <optional>

#include "api/handles.hpp"
#include "api/rank.hpp"
#include "bootstrap/join.hpp"
#include "comm/monitor/snapshot.hpp"
#include "faults/processes.hpp"
#include "gpu/loader.hpp"
#include "memory/pinned_pool.hpp"
#include "support/random.hpp"
#include "transport/net/net.hpp"
#include "transport/net/socket/frames.hpp"

namespace tutti::test {
namespace {

using bootstrap::Bytes;
using bootstrap::Mesh;
using bootstrap::Writer;
using transport::socket::Frame;

Mesh& mesh_of(ncclComm_t comm) { return api::find(comm)->communicator().mesh(); }

void damage(std::span<std::byte> bytes, Random& random) {
  std::byte& byte = bytes[random.below(bytes.size())];
  byte = random.one_in(2) ? static_cast<std::byte>(random.next()) : byte ^ std::byte{1} << random.below(8);
}

constexpr std::uint32_t kSlots = 4;
constexpr std::uint32_t kSlotBytes = 8192;
constexpr std::uint32_t kFirstStep = 0xFFFF'FFFE;

// What a network has made of a stream. End 0 receives, and end 1 sends.
struct Heard {
  std::vector<Bytes> slots;
  bool is_refused = false;

  friend bool operator==(const Heard&, const Heard&) = default;
};

Bytes random_stream(Random& random) {
  Writer writer;
  std::vector<std::size_t> starts;
  for (std::uint32_t step = kFirstStep, frames = 1 + random.below(8); frames > 0; --frames) {
    starts.push_back(writer.size());
    const bool is_credit = random.one_in(3);
    Bytes data(is_credit ? 0 : random.pick(std::array{0U, 1U, random.below(kSlotBytes), kSlotBytes}));
    for (std::byte& byte : data) byte = static_cast<std::byte>(random.next());
    writer.put(Frame{is_credit ? 1U : 0U,
                     is_credit ? kFirstStep - random.below(9U) : step++,
                     {0, static_cast<std::uint32_t>(data.size())}});
    writer.put_raw(data);
  }
  Bytes stream = writer.take();
  if (!random.one_in(4)) damage(std::span(stream).subspan(random.pick(starts), 16), random);
  if (random.one_in(4)) stream.resize(random.below(stream.size()));
  return stream;
}

// The rules of docs/failures.md, for a receiver that gives no credit and a sender that has sent nothing.
// Steps may overtake each other, and so may credit.
Heard expected_of(std::span<const std::byte> stream) {
  Heard heard;
  std::array<std::optional<Bytes>, kSlots> slots;
  for (bootstrap::Reader reader(stream); reader.rest().size() >= sizeof(Frame);) {
    const auto frame = reader.get<Frame>();
    const std::uint32_t slot = frame.step - kFirstStep;
    const bool is_slot =
        frame.end == 0 && slot < kSlots && !slots.at(slot) && frame.header.bytes <= kSlotBytes;
    const bool is_old_credit =
        frame.end == 1 && frame.header.bytes == 0 && static_cast<std::int32_t>(kFirstStep - frame.step) >= 0;
    const bool is_part = frame.part <= frame.last_part && frame.last_part < transport::socket::kMostParts;
    heard.is_refused = !is_part || (!is_slot && !is_old_credit);
    if (heard.is_refused || reader.rest().size() < frame.header.bytes) break;
    const auto data = reader.get_raw(frame.header.bytes);
    if (is_slot) slots.at(slot).emplace(data.begin(), data.end());
  }
  for (const std::optional<Bytes>& data : slots) {
    if (!data) break;
    heard.slots.push_back(*data);
  }
  return heard;
}

// A TCP network with two ends, whose peer is the test.
class Listener final : transport::NetEvents {
 public:
  explicit Listener(const transport::Context& context) : net_(transport::make_socket_net(context)) {
    for (const bool sending : {false, true})
      ends_.push_back(net_->open({{1, sending}, kSlots, kSlotBytes, kFirstStep}, *this));
    memory::PinnedPool::of(context.device, context.settings).pin_all();
  }

  // Takes all that comes within the time.
  void listen(int milliseconds) {
    pollfd source = {net_->descriptor(), POLLIN};
    try {
      for (; !heard.is_refused && ::poll(&source, 1, milliseconds) > 0; milliseconds = 0) net_->poll();
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), Status::remote_error);
      EXPECT_THAT(error.what(), testing::StartsWith("rank 1 ("));
      heard.is_refused = true;
    }
  }

  Heard heard;

 private:
  void arrived(std::uint32_t step, const kernels::SlotHeader& header) override {
    const std::byte* slot = ends_[0]->slots() + std::size_t{step % kSlots} * kSlotBytes;
    heard.slots.emplace_back(slot, slot + header.bytes);
  }
  void departed(std::uint32_t /*next_step*/) override {}
  void credited(std::uint32_t /*next_step*/) override { ADD_FAILURE() << "nothing was sent"; }

  std::unique_ptr<transport::Net> net_;
  std::vector<std::unique_ptr<transport::NetEnd>> ends_;
};

// Opens a data connection from rank 1 to rank 0.
Descriptor open_data_connection(Mesh& mesh) {
  const auto answer = std::make_shared<std::promise<Descriptor>>();
  const Bytes greeting = Writer().put(std::array{1, 0, 1}).take();
  mesh.on_stream([answer, greeting](int /*peer*/, bootstrap::Stream stream) {
    if (stream.greeting == greeting) answer->set_value(std::move(stream.socket));
  });
  mesh.open_stream(0, greeting, {});
  return answer->get_future().get();
}

TEST(BadBytes, TcpTakesWhatKeepsItsLimitsAndRefusesTheRestHoweverItIsCut) {
  run(cpu_job(Path::direct, {.ranks = 1}), [](Worker& /*worker*/) {
    const Settings settings = Settings::read();
    const bootstrap::UniqueId id = bootstrap::make_unique_id(settings);
    auto joining =
        std::async(std::launch::async, [&] { return bootstrap::join_mesh(id, 1, 2, settings, {}); });
    const std::unique_ptr<Mesh> own = bootstrap::join_mesh(id, 0, 2, settings, {});
    const std::unique_ptr<Mesh> peer = joining.get();
    const transport::PeerTable peer_table(*own, {{}, {}});
    const transport::Context context = {*own, peer_table, gpu::load_backend(gpu::Vendor::cpu).device(0),
                                        settings};
    Random random{4};
    std::array<int, 2> verdicts{};
    for (int round = 0; round < setting("FUZZ_ROUNDS", 1000); ++round) {
      Listener listener(context);
      const Descriptor socket = open_data_connection(*peer);
      listener.listen(10'000);
      const Bytes stream = random_stream(random);
      for (std::span rest(stream); !rest.empty() && !listener.heard.is_refused; listener.listen(0)) {
        const std::size_t piece = std::min<std::size_t>(rest.size(), 1 + random.below(1 << random.below(15)));
        rest = rest.subspan(std::max<ssize_t>(::send(socket.get(), rest.data(), piece, MSG_NOSIGNAL), 0));
      }
      const Heard expected = expected_of(stream);
      ASSERT_TRUE(eventually([&] {
        listener.listen(0);
        return listener.heard == expected;
      })) << "round "
          << round;
      ++verdicts.at(expected.is_refused ? 1 : 0);
    }
    EXPECT_THAT(verdicts, testing::Each(testing::Gt(50)));
  });
}

// The sum may fail, but only with an error that is about a peer.
void expect_sum_or_error(ncclComm_t comm) {
  int value = 1;
  const ncclResult_t result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr);
  EXPECT_THAT(result, testing::AnyOf(ncclSuccess, ncclRemoteError, ncclInvalidUsage))
      << ncclGetLastError(comm);
  EXPECT_EQ(value, result == ncclSuccess ? 2 : -1);
}

// Rank 0 has stalled meanwhile, so that it asks for snapshots and follows probes.
TEST(BadBytes, AWatchdogOutlivesDamagedNotes) {
  run(cpu_job(Path::direct, {}), [](Worker& worker) {
    using namespace comm;
    ncclComm_t comm = join(worker);
    if (worker.rank() == 0) return expect_sum_or_error(comm);
    const Signature sum = {1, 0, Collective::all_reduce, DataType::int32};
    const Wait wait = {.call = sum, .peer = 0, .number = 1};
    const std::vector<Note> notes = {
        Question{}, Snapshot{1, {wait}, {{sum, 7}}, {{sum, 7}}, false, "", {{7, 2}}},
        Probe{{{wait, 0}, {wait, 1}}, 2, 3, 5}, Audit{{.tallies = {{1, 2}}}, 3, 4}};
    Random random{5};
    for (int round = 0; round < 10 * setting("FUZZ_ROUNDS", 300); ++round) {
      Bytes bytes = encode(random.pick(notes));
      damage(bytes, random);
      mesh_of(comm).send(0, bootstrap::Topic::watchdog, {std::move(bytes)});
      if (round % 30 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(8));
    }
    ncclResult_t state = ncclSuccess;
    TUTTI_MUST(ncclCommGetAsyncError(comm, &state));
    if (state == ncclSuccess) expect_sum_or_error(comm);
  });
}

// Each breaks one rule, so each has a communicator of its own.
TEST(BadBytes, ARequestForALinkThatCannotBeIsAnErrorThatNamesThePeer) {
  const auto request = [](std::size_t address_bytes, int sending, int use, int stripe) {
    return Writer().put_raw(Bytes(address_bytes)).put(std::array{sending, use, stripe}).take();
  };
  const std::vector<Bytes> requests = {Bytes(),
                                       Bytes(11),
                                       request(4, 0, 0, 0),
                                       request(4, 1, -1, 0),
                                       request(4, 1, 2, 0),
                                       request(4, 1, 0, -1),
                                       request(4, 1, 0, 1 << 30),
                                       request(4, 1, 1, 64),
                                       request(3, 1, 0, 0)};
  for (const Path path : {Path::shared_memory, Path::network}) {
    run(cpu_job(path, {.environment = {{"NCCL_SHM_LOCALITY", "1"}}}), [&](Worker& worker) {
      std::vector<ncclComm_t> comms;
      for (const Bytes& bytes : requests) {
        comms.push_back(join(worker));
        if (worker.rank() == 1) mesh_of(comms.back()).send(0, bootstrap::Topic::link, {bytes});
      }
      for (ncclComm_t comm : comms) {
        ncclResult_t state = ncclSuccess;
        eventually(
            [&] { return ncclCommGetAsyncError(comm, &state) != ncclSuccess || state != ncclSuccess; });
        EXPECT_EQ(state, ncclRemoteError);
        EXPECT_THAT(ncclGetLastError(comm), testing::ContainsRegex("rank 0 .* failed: rank 1 "));
      }
      worker.barrier();
    });
  }
}

}  // namespace
}  // namespace tutti::test
