// The sizes of a rank's links, against the memory that they must fit.
#include "comm/state/sizing.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "common/schedule/layouts.hpp"

namespace tutti::comm {
namespace {

TEST(Sizing, CollectivesAndAnAllToAllFitTheDefaultMemoryForGpuDirect) {
  constexpr int kEach = 8;
  const Settings settings;
  for (int hosts = 2; hosts <= 16; ++hosts) {
    schedule::CommLayout layout = schedule::layout_of(std::vector(hosts, kEach), {}, 24);
    layout.step_slot_bytes = 52 << 10;
    const schedule::Planner planner(layout, 0);
    const transport::PathLayout network =
        transport::network_layout(size_links(planner, settings), layout.ranks - 1);
    const std::size_t for_steps =
        network.step.slots_bytes() *
        std::ranges::count_if(planner.peers(), [](int peer) { return peer >= kEach; });
    const std::size_t for_transfers =
        network.transfer.slots_bytes() * network.cheap_stripes * 2 * (layout.ranks - kEach);
    EXPECT_LE(for_steps + for_transfers, settings.gdr_bytes) << hosts << " hosts";
  }
}

}  // namespace
}  // namespace tutti::comm
