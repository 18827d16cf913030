// What a link does for a GPU, and with a peer that breaks the rules.
#include "support/forwarding_device.hpp"
#include "transport/net/verbs/verbs_end.hpp"
#include "verbs/stand_in/machines.hpp"

namespace tutti::transport::verbs {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class VerbsLinks : public OnStandIn {
 protected:
  VerbsLinks() { lay_rails(1); }
};

// A device whose allocations can be refused, and that may order a NIC's writes.
class OddDevice final : public test::ForwardingDevice {
 public:
  void set_orders_writes(bool orders) { info_.orders_nic_writes = orders; }

  std::unique_ptr<gpu::Memory> allocate(std::size_t bytes, gpu::MemoryKind kind) override {
    if (is_full && kind == gpu::MemoryKind::fine_grain) fail(Status::system_error, "out of memory");
    return ForwardingDevice::allocate(bytes, kind);
  }

  bool is_full = false;
};

// Its pinned pool is never destroyed.
OddDevice& odd_device() {
  static auto& device = *new OddDevice;
  device.set_orders_writes(false);
  device.is_full = false;
  return device;
}

TEST_F(VerbsLinks, TakeGpuMemoryOnlyOnceOneNeedsIt) {
  to.use_gpu_direct();
  make_nets();
  EXPECT_EQ(to.net->gpu_direct_nics().size(), 1);
  EXPECT_TRUE(to.net->device_memory().empty());
  connect();
  EXPECT_EQ(to.end->route(), "IB/b0:1/GDRDMA");
  EXPECT_EQ(to.end->slots(), to.net->device_memory().at(0)->data());
  expect_steps_to_arrive();
  EXPECT_GT(stand_in::look_at("b0").reads, 0) << "the writes were not flushed";
  Record unused;
  EXPECT_EQ(to.net->open({{0, false, LinkUse::steps, 1}, kSlots, kSlotBytes}, unused)->route(), "IB/b0:1")
      << "the slab is full";
}

TEST_F(VerbsLinks, GoThroughHostMemoryIfTheGpuHasFilledUpSinceInit) {
  OddDevice& device = odd_device();
  to.device = &device;
  to.use_gpu_direct();
  make_nets();
  device.is_full = true;
  connect();
  expect_steps_to_arrive();
  EXPECT_TRUE(to.net->device_memory().empty());
}

TEST_F(VerbsLinks, DoNotFlushForADeviceThatOrdersWrites) {
  OddDevice& device = odd_device();
  device.set_orders_writes(true);
  to.device = &device;
  to.use_gpu_direct();
  connect();
  expect_steps_to_arrive();
  EXPECT_EQ(to.end->route(), "IB/b0:1/GDRDMA");
  EXPECT_EQ(stand_in::look_at("b0").reads, 0);
}

TEST_F(VerbsLinks, RegisterDeviceMemoryAgainWhenItHasNewPages) {
  from.use_gpu_direct();
  to.use_gpu_direct();
  connect();
  expect_steps_to_arrive(2);
  for (Side* side : {&from, &to}) {
    side->net->suspend(true);
    side->net->device_memory().at(0)->release();
    side->net->device_memory().at(0)->restore();
  }
  std::jthread other([&] { to.net->resume(); });
  from.net->resume();
  other.join();
  expect_steps_to_arrive();
}

TEST_F(VerbsLinks, LetOnlySmallStepsDepartBeforeTheirAcknowledgement) {
  connect();
  expect_steps_to_arrive(1);
  await([&] { return from.record.credits == 1; });
  set("a0", &stand_in::Device::loses_acknowledgements, true);
  send(100);
  send(kSlotBytes);
  take();
  take();
  EXPECT_EQ(std::tuple(from.record.departures, from.record.credits, from.net->is_drained()),
            std::tuple(2, 1, false));
  set("a0", &stand_in::Device::loses_acknowledgements, false);
  await([&] { return from.record.credits == 3; });
  EXPECT_EQ(std::tuple(from.record.departures, from.net->is_drained()), std::tuple(3, true));
}

TEST_F(VerbsLinks, GiveASlowReceiverAllTheTimeThatItNeeds) {
  connect();
  fill_all_slots();
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1200);
  await([&] { return std::chrono::steady_clock::now() > end; });
  EXPECT_EQ(from.record.credits, 0);
  take();
  await([&] { return from.record.credits == 1; });
}

class VerbsQueuePairs : public VerbsLinks, public testing::WithParamInterface<const char*> {};

TEST_P(VerbsQueuePairs, ThatRunOutNameTheLimitAndWhatToLower) {
  from.settings.ib_qps_per_connection = 4;
  stand_in::change(GetParam(), [](stand_in::Device& device) { device.max_qp = 3; });
  connect();
  EXPECT_THAT([&] { await_failure(); },
              ThrowsMessage<Error>(testing::AllOf(HasSubstr(fmt::format("a queue pair on {}:1", GetParam())),
                                                  HasSubstr("has 3 there, and the device allows 3 (max_qp)"),
                                                  HasSubstr("lower NCCL_IB_QPS_PER_CONNECTION"))));
}

INSTANTIATE_TEST_SUITE_P(, VerbsQueuePairs, testing::Values("a0", "b0"),
                         [](const auto& test) { return test.index == 0 ? "sender" : "receiver"; });

TEST_F(VerbsLinks, RefuseAStepWithoutCredit) {
  connect();
  expect_steps_to_arrive(1);
  from.end->send(kFirstStep + 1 + kSlots, {});
  EXPECT_THAT([&] { await_failure(); }, ThrowsMessage<Error>(HasSubstr("it had no credit")));
}

TEST_F(VerbsLinks, CheckAnAddress) {
  open();
  bootstrap::Bytes address = from.end->address();
  for (std::size_t size = 0; size < address.size(); ++size)
    EXPECT_THROW(to.end->connect({address.data(), size}), Error);
  address[offsetof(EndAddress, slot_bytes)] ^= std::byte{2};
  EXPECT_THAT([&] { to.end->connect(address); }, ThrowsMessage<Error>(HasSubstr("another shape")));
}

TEST_F(VerbsLinks, RefuseNotesThatCannotBe) {
  connect();
  expect_steps_to_arrive(1);
  const PathAddress address{.port = {.mtu = IBV_MTU_4096}, .pairs = {{}}};
  for (const Note& note : std::vector<Note>{{{.end = 1}, address},
                                            {{.path = 9, .route = {0, 1}}, address},
                                            {{.path = 9}},
                                            {{.kind = Note::Kind::accept}},
                                            {{.kind = Note::Kind::connected}}}) {
    from.mesh->send(1, bootstrap::Topic::path, {encode(note)});
    EXPECT_THAT([&] { await_failure(); }, ThrowsMessage<Error>(HasSubstr("NET/IB: rank 0 (")));
  }
}

}  // namespace
}  // namespace tutti::transport::verbs
