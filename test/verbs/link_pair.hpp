// A link between two ranks, with the test in the proxy's place.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "bootstrap/join.hpp"
#include "gpu/loader.hpp"
#include "memory/pinned_pool.hpp"
#include "support/random.hpp"
#include "transport/net/net.hpp"

namespace tutti::transport::verbs {

inline constexpr std::uint32_t kSlots = 4;
inline constexpr std::uint32_t kSlotBytes = 20 << 10;
inline constexpr std::uint32_t kFirstStep = ~0U - 9;

struct Record final : NetEvents {
  void arrived(std::uint32_t step, const kernels::SlotHeader& header) override {
    EXPECT_EQ(step, static_cast<std::uint32_t>(kFirstStep + headers.size()));
    headers.push_back(header);
  }
  void departed(std::uint32_t next_step) override { departures = next_step - kFirstStep; }
  void credited(std::uint32_t next_step) override { credits = next_step - kFirstStep; }

  std::vector<kernels::SlotHeader> headers;
  std::uint32_t departures = 0;
  std::uint32_t credits = 0;
};

struct Side {
  Settings settings{.socket_ifname = "lo", .ib_timeout = 18};
  gpu::Device* device = &gpu::load_backend(gpu::Vendor::cpu).device(0);
  std::unique_ptr<bootstrap::Mesh> mesh;
  std::optional<PeerTable> peer_table;
  std::unique_ptr<Net> (*make)(const Context&) = make_verbs_net;
  std::unique_ptr<Net> net;
  Record record;
  std::unique_ptr<NetEnd> end;

  void make_net() {
    peer_table.emplace(*mesh, std::vector<PeerInfo>(2));
    net = make({*mesh, *peer_table, *device, settings});
  }

  void leave() {
    end.reset();
    net.reset();
    mesh.reset();
  }

  void use_gpu_direct() {
    settings.net_gdr_level = GpuDirectLevel::always;
    settings.net_gdr_read = 1;
    settings.gdr_bytes = std::int64_t{kSlots} * kSlotBytes;
  }

  [[nodiscard]] std::byte* slot(std::uint32_t count) const {
    return end->slots() + std::size_t{(kFirstStep + count) % kSlots} * kSlotBytes;
  }
};

class LinkPair : public testing::Test {
 protected:
  void join() {
    from.settings.host_id = "from";
    to.settings.host_id = "to";
    const bootstrap::UniqueId id = bootstrap::make_unique_id(from.settings);
    const std::jthread other([&] { to.mesh = bootstrap::join_mesh(id, 1, 2, to.settings, {}); });
    from.mesh = bootstrap::join_mesh(id, 0, 2, from.settings, {});
  }

  void make_nets() {
    from.make_net();
    to.make_net();
    const std::jthread other([&] { to.net->meet_peers(); });
    from.net->meet_peers();
  }

  void open(int stripe = 0) {
    if (!from.net) make_nets();
    from.end =
        from.net->open({{1, true, LinkUse::steps, stripe}, kSlots, kSlotBytes, kFirstStep}, from.record);
    to.end = to.net->open({{0, false, LinkUse::steps, stripe}, kSlots, kSlotBytes, kFirstStep}, to.record);
    for (Side* side : {&from, &to}) {
      side->net->await_slots();
      side->net->poll();
      memory::PinnedPool::of(*side->device, side->settings).pin_all();
    }
  }

  void connect(int stripe = 0) {
    open(stripe);
    to.end->connect(from.end->address());
    from.end->connect(to.end->address());
  }

  // It sleeps as the proxy does, so a missing wake-up fails.
  void await(const std::function<bool()>& done) {
    const auto poll = [&] { return from.net->poll() + (to.net && to.net->poll()) > 0; };
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (!done()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("the link does not move");
      if (poll()) continue;
      from.net->arm();
      if (to.net) to.net->arm();
      if (poll() || done()) continue;
      std::array<pollfd, 2> sources = {
          {{from.net->descriptor(), POLLIN}, {to.net ? to.net->descriptor() : -1, POLLIN}}};
      if (::poll(sources.data(), sources.size(), 20'000) == 0) throw std::runtime_error("no wake-up came");
    }
  }

  void await_failure() {
    await([] { return false; });
  }

  static std::byte byte_of(std::uint32_t count, std::uint32_t at) {
    return static_cast<std::byte>(at % 251 + count);
  }

  void send(std::uint32_t bytes) {
    for (std::uint32_t i = 0; i < kSlotBytes; ++i) from.slot(sent)[i] = byte_of(sent, i);
    from.end->send(kFirstStep + sent, {sent, bytes, 1, 2});
    sizes_.push_back(bytes);
    ++sent;
  }

  [[nodiscard]] bool has_credit() const {
    return sent - std::min(from.record.credits, from.record.departures) < kSlots;
  }

  // Checks the next step, and that nothing else has written to its slot since it was last freed.
  void take() {
    await([&] { return to.record.headers.size() > taken; });
    const kernels::SlotHeader header = to.record.headers[taken];
    ASSERT_EQ(std::tuple(header.hash, header.bytes, header.label, header.address),
              std::tuple(taken, sizes_[taken], 1, 2));
    std::vector<std::byte> expected(kSlotBytes);
    for (std::uint32_t i = 0; i < header.bytes; ++i) expected[i] = byte_of(taken, i);
    ASSERT_EQ(std::memcmp(to.slot(taken), expected.data(), kSlotBytes), 0) << "step " << taken;
    std::memset(to.slot(taken), 0, kSlotBytes);
    to.end->give_credit(kFirstStep + ++taken);
  }

  void fill_all_slots() {
    while (has_credit()) send(8);
    await([&] { return to.record.headers.size() == sent && from.net->is_drained(); });
  }

  // Steps of many sizes, across the wrap of their numbers. It leaves none under way.
  void expect_steps_to_arrive(
      std::uint32_t count = 40, const std::function<void()>& between = [] {}) {
    const std::array<std::uint32_t, 8> sizes = {0, 1, 4095, 4096, 4097, 17'289, kSlotBytes - 1, kSlotBytes};
    for (const std::uint32_t end = sent + count; taken < end && !HasFatalFailure(); take()) {
      await([&] { return sent > taken || has_credit(); });
      while (sent < end && has_credit()) {
        send(random.pick(sizes));
        between();
      }
    }
  }

  Side from;
  Side to;
  test::Random random{7};
  std::uint32_t sent = 0;
  std::uint32_t taken = 0;

 private:
  std::vector<std::uint32_t> sizes_;
};

}  // namespace tutti::transport::verbs
