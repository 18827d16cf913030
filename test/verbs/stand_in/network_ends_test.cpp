// Packets and zero copy between two proxies, over TCP and over verbs, with the test in the kernels' place.
#include <sys/mman.h>

#include <algorithm>

#include "kernels/primitives/link.hpp"
#include "transport/net/network.hpp"
#include "verbs/stand_in/machines.hpp"

namespace tutti::transport::verbs {
namespace {

using kernels::SlotHeader;

// More than a socket takes at once.
constexpr std::uint32_t kStepBytes = 8 << 20;
constexpr LinkShape kShape = {kSlots, kStepBytes, kernels::kMaxLinkLLBytes};
constexpr std::size_t kBufferBytes = std::size_t{3} * kStepBytes;
constexpr std::uint32_t kHash = 77;

// One rank's end, and a buffer that its network can use.
struct Player : Immovable {
  Player(Side& side, const LinkId& id)
      : context{*side.mesh, *side.peer_table, *side.device, side.settings},
        end(open_network_end(context, *side.net, id, kShape, 1)),
        buffer(static_cast<std::byte*>(
                   ::mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
               kBufferBytes),
        key(side.net->register_region(buffer)) {
    side.net->await_slots();
    side.net->poll();
    memory::PinnedPool::of(*side.device, side.settings).pin_all();
    link = {end->for_kernels(), kFirstStep};
  }
  ~Player() { ::munmap(buffer.data(), buffer.size()); }

  // Any access is a fault from now on.
  void take_back() const {
    end->revoke();
    kernels::take_back_buffers(link, true);
    ASSERT_EQ(::mprotect(buffer.data(), buffer.size(), PROT_NONE), 0);
  }

  Context context;
  std::unique_ptr<End> end;
  std::span<std::byte> buffer;
  std::shared_ptr<void> key;
  kernels::LinkState link{};
};

enum class Network : std::uint8_t { tcp, verbs };

class NetworkEnds : public OnStandIn, public testing::WithParamInterface<Network> {
 protected:
  void TearDown() override {
    sender.reset();
    receiver.reset();
    OnStandIn::TearDown();
  }

  void start() {
    lay_rails(2);
    for (Side* side : {&from, &to}) {
      side->settings.first_flag = kFirstStep;
      side->settings.socket_threads = 1;
      if (GetParam() == Network::tcp) side->make = make_socket_net;
    }
    make_nets();
    sender = std::make_unique<Player>(from, LinkId{1, true, LinkUse::steps});
    receiver = std::make_unique<Player>(to, LinkId{0, false, LinkUse::steps});
    receiver->end->connect(sender->end->introduce());
    sender->end->connect(receiver->end->introduce());
    // The pattern's length is a prime, so data in a wrong place shows.
    std::byte* const data = sender->buffer.data();
    for (std::uint32_t at = 0; at < 251; ++at) data[at] = byte_of(1, at);
    for (std::size_t done = 251; done < kBufferBytes; done *= 2)
      std::memcpy(data + done, data, std::min(done, kBufferBytes - done));
    post(0, kHash, 0);
    receive();
  }

  void poll_sender() const {
    sender->end->poll();
    from.net->poll();
  }
  void poll_receiver() const {
    receiver->end->poll();
    to.net->poll();
  }
  // Returns whether it has come to hold.
  bool poll_until(const std::function<bool()>& holds, int milliseconds = 20'000, bool both = true) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds);
    for (; !holds() && std::chrono::steady_clock::now() < deadline; std::this_thread::yield()) {
      poll_sender();
      if (both) poll_receiver();
    }
    return holds();
  }
  void poll_briefly() const {
    poll_until([] { return false; }, 30);
  }

  void poll_receiver_briefly() const {
    for (int polls = 0; polls < 20; ++polls, std::this_thread::sleep_for(std::chrono::milliseconds(1)))
      poll_receiver();
  }

  void offer(std::uint32_t steps, std::uint64_t bytes = kBufferBytes) const {
    kernels::offer_buffer(receiver->link,
                          {kHash, steps, kernels::address_of(receiver->buffer.data()), bytes});
    poll_briefly();
  }

  void post(std::uint32_t bytes, std::uint32_t hash, std::uint64_t offset) const {
    kernels::LinkState& link = sender->link;
    kernels::post(header_of(link), SlotHeader{hash, bytes, 0, place_in_buffer(link, offset)}, link.step);
    ++link.step;
  }

  void send_from_buffer(std::uint64_t offset, std::uint32_t hash = kHash) const {
    kernels::send_from(sender->link, sender->buffer.data() + offset);
    post(kStepBytes, hash, offset);
  }

  [[nodiscard]] bool has_come() const {
    SlotHeader header{};
    return has_slot(receiver->link, header);
  }
  [[nodiscard]] bool has_left() const { return has_departed(sender->link); }

  // Returns whether the next step has come in the buffer, and checks its data wherever it is.
  bool receive(std::uint64_t offset = 0) const {
    kernels::LinkState& link = receiver->link;
    SlotHeader header{};
    EXPECT_TRUE(poll_until([&] { return has_slot(link, header); }));
    const bool is_there = is_in_buffer(link, header);
    EXPECT_EQ(std::memcmp(is_there ? receiver->buffer.data() + offset : slot_of(link),
                          sender->buffer.data() + offset, header.bytes),
              0);
    free_slot(link);
    ++link.step;
    return is_there;
  }

  std::unique_ptr<Player> sender;
  std::unique_ptr<Player> receiver;
};

TEST_P(NetworkEnds, MoveAStepFromBufferToBufferAndTouchNoSlot) {
  start();
  offer(kernels::kWholeCall);
  for (const std::uint64_t offset : {std::uint64_t{2} * kStepBytes, std::uint64_t{3}}) {
    send_from_buffer(offset);
    EXPECT_TRUE(receive(offset));
  }
  for (const Player* player : {sender.get(), receiver.get()}) {
    const std::vector<std::byte> zeros(kShape.slots_bytes());
    EXPECT_EQ(std::memcmp(player->link.end.slots, zeros.data(), zeros.size()), 0);
  }
}

TEST_P(NetworkEnds, PutWhatTheOfferDoesNotCoverIntoSlots) {
  start();
  offer(2, kStepBytes + 10);
  ASSERT_EQ(::mprotect(receiver->buffer.data(), kBufferBytes, PROT_NONE), 0);
  send_from_buffer(0, kHash + 1);
  EXPECT_FALSE(receive()) << "of another call";
  send_from_buffer(11);
  EXPECT_FALSE(receive(11)) << "past the end";
  send_from_buffer(0);
  EXPECT_FALSE(receive()) << "one step too many";
  offer(kernels::kWholeCall);
  kernels::take_back_buffers(receiver->link, false);
  poll_briefly();
  send_from_buffer(0);
  EXPECT_FALSE(receive()) << "withdrawn";
}

TEST_P(NetworkEnds, KeepASourceUntilThePeersProxyHasItThoughNoKernelReceives) {
  start();
  kernels::send_from(sender->link, sender->buffer.data());
  post(10'000, kHash, 0);
  EXPECT_FALSE(poll_until([&] { return has_left(); }, 50, /*both=*/false));
  EXPECT_TRUE(poll_until([&] { return has_left(); }));
}

TEST_P(NetworkEnds, NeedNoAcknowledgementFromAReceiverThatHasTakenAllAndGone) {
  start();
  kernels::send_from(sender->link, sender->buffer.data());
  post(10'000, kHash, 0);
  EXPECT_FALSE(poll_until([&] { return has_left(); }, 20, /*both=*/false));
  receiver.reset();
  to.leave();
  EXPECT_TRUE(poll_until([&] { return has_left(); }, 20'000, /*both=*/false));
}

// On verbs the cut holds the steps up, and on TCP their size does.
TEST_P(NetworkEnds, WriteNoMoreToABufferThatIsTakenBackInTheMiddleOfAStep) {
  start();
  offer(kernels::kWholeCall);
  for (const char* port : {"a0", "a1"}) set(port, &stand_in::Device::is_cut, true);
  send_from_buffer(0);
  poll_sender();
  poll_receiver_briefly();
  if (has_come()) GTEST_SKIP() << "this host's sockets take a whole step at once";
  receiver->take_back();
  for (const char* port : {"a0", "a1"}) set(port, &stand_in::Device::is_cut, false);
  EXPECT_FALSE(poll_until([&] { return has_come(); }, 100));
}

TEST_P(NetworkEnds, ReadNoMoreOfABufferThatIsTakenBackInTheMiddleOfAStep) {
  start();
  for (const char* port : {"a0", "a1"}) set(port, &stand_in::Device::is_cut, true);
  for (std::uint64_t offset = 0; offset < kBufferBytes; offset += kStepBytes) send_from_buffer(offset);
  poll_sender();
  sender->take_back();
  for (const char* port : {"a0", "a1"}) set(port, &stand_in::Device::is_cut, false);
  send_from_buffer(0);
  EXPECT_FALSE(poll_until([&] { return has_left(); }, 100));
}

TEST_P(NetworkEnds, AwaitPacketsThatComeAfterTheirHeaderAndFlushNoneOfThem) {
  to.use_gpu_direct();
  to.settings.gdr_bytes = static_cast<std::int64_t>(kShape.slots_bytes());
  start();
  const std::uint32_t step = sender->link.step;
  const kernels::Operand out = operand_of(sender->link, 13);
  out.store(0, 0x1122'3344'5566'7788, 8);
  post(13, kHash, 0);
  EXPECT_FALSE(poll_until([&] { return has_come(); }, 30));
  out.store(8, 0x99'AABB'CCDD, 5);
  ASSERT_TRUE(poll_until([&] { return has_come(); }));
  EXPECT_TRUE(kernels::has_arrived({0, 1}, {packets_of(receiver->link), step, 13}));
  const kernels::Operand in = operand_of(receiver->link, 13);
  EXPECT_EQ(in.load(0, 8), 0x1122'3344'5566'7788);
  EXPECT_EQ(in.load(8, 5) & 0xFF'FFFF'FFFF, 0x99'AABB'CCDD);
  EXPECT_EQ(stand_in::look_at("b0").reads + stand_in::look_at("b1").reads, 0);
}

INSTANTIATE_TEST_SUITE_P(, NetworkEnds, testing::Values(Network::tcp, Network::verbs),
                         [](const auto& test) { return test.param == Network::tcp ? "tcp" : "verbs"; });

using VerbsEnds = NetworkEnds;

TEST_P(VerbsEnds, SendAStepFromItsBufferAgainOnAnotherRail) {
  start();
  offer(kernels::kWholeCall);
  set("a0", &stand_in::Device::is_cut, true);
  for (std::uint64_t offset = 0; offset < kBufferBytes; offset += kStepBytes) send_from_buffer(offset);
  poll_briefly();
  stand_in::exhaust_retries();
  for (std::uint64_t offset = 0; offset < kBufferBytes; offset += kStepBytes) EXPECT_TRUE(receive(offset));
  EXPECT_TRUE(poll_until([&] { return has_left(); }));
}

TEST_P(VerbsEnds, DropAnOfferWhoseBufferHasLostItsKeys) {
  start();
  receiver->key.reset();
  offer(kernels::kWholeCall);
  send_from_buffer(0);
  EXPECT_FALSE(receive());
}

TEST_P(VerbsEnds, FindOutThatAnAcknowledgementWasLost) {
  start();
  poll_briefly();
  const std::uint64_t before = stand_in::look_at("a0").bytes_sent;
  send_from_buffer(0);
  poll_sender();
  poll_sender();
  set(stand_in::look_at("a0").bytes_sent > before ? "a0" : "a1", &stand_in::Device::is_cut, true);
  EXPECT_FALSE(poll_until([&] { return has_left(); }, 30));
  EXPECT_TRUE(poll_until([&] { return has_left(); }));
}

INSTANTIATE_TEST_SUITE_P(, VerbsEnds, testing::Values(Network::verbs));

using TcpEnds = NetworkEnds;

TEST_P(TcpEnds, RefuseAStepThatOutlastsItsOffer) {
  start();
  offer(kernels::kWholeCall);
  send_from_buffer(0);
  poll_sender();
  poll_receiver_briefly();
  if (has_come()) GTEST_SKIP() << "this host's sockets take a whole step at once";
  kernels::take_back_buffers(receiver->link, false);
  EXPECT_THAT([&] { poll_receiver(); }, testing::ThrowsMessage<Error>(testing::HasSubstr("more steps than")));
  receiver->take_back();
}

INSTANTIATE_TEST_SUITE_P(, TcpEnds, testing::Values(Network::tcp));

}  // namespace
}  // namespace tutti::transport::verbs
