#include "transport/dimensions.hpp"

#include <algorithm>
#include <bit>

namespace tutti::transport {
namespace {

// The slots of a rank's transfers in one direction, for each block that can serve them. A pair of ranks gets
// enough to fill PCIe, and an all-to-all takes no more in all until each peer is down to the least.
constexpr std::size_t kTransferBytes = 4 << 20;
constexpr std::size_t kLeastBytesPerPeer = 32 << 10;
constexpr std::size_t kMostStripes = 8;
constexpr std::uint32_t kTransferSlots = 4;

// Each link that a rank may open takes a place in its tables.
constexpr int kMostNetworkStripes = 32 << 10;
// A transfer takes a further stripe only for this many times the bytes of its slots.
constexpr std::uint64_t kBytesPerSlotByte = 8;

// Each slot costs a handshake, so stripes go first when memory is short, and slots shrink below `step` last.
PathLayout spread_over_stripes(const Dimensions& dimensions, int peers, std::size_t most_stripes,
                               std::size_t largest_slot) {
  const std::size_t blocks = std::min<std::size_t>(dimensions.channels, kMostStripes);
  const std::size_t slots_bytes = blocks * std::max(kTransferBytes / std::max(peers, 1), kLeastBytesPerPeer);
  const std::size_t per_slot = slots_bytes / kTransferSlots;
  const std::size_t stripes =
      std::clamp<std::size_t>(per_slot / dimensions.step.slot_bytes, 1, std::min(blocks, most_stripes));
  const auto slot_bytes =
      static_cast<std::uint32_t>(std::min(std::bit_floor(per_slot / stripes), largest_slot));
  return {.step = {dimensions.step.slot_count, dimensions.step.slot_bytes},
          .transfer = {kTransferSlots, slot_bytes},
          .stripes = static_cast<int>(stripes)};
}

}  // namespace

int PathLayout::stripes_for(std::uint64_t bytes) const {
  if (stripes == cheap_stripes) return stripes;
  return static_cast<int>(std::clamp<std::uint64_t>(bytes / (kBytesPerSlotByte * transfer.slots_bytes()),
                                                    cheap_stripes, stripes));
}

PathLayout shared_memory_layout(const Dimensions& dimensions, int peers, bool copy_engines) {
  const std::size_t step_bytes = dimensions.step.slot_bytes;
  // Starting a copy takes the proxy as long as PCIe needs for a quarter of a megabyte.
  if (copy_engines) return spread_over_stripes(dimensions, peers, kMostStripes / 2, 4 * step_bytes);
  PathLayout layout = spread_over_stripes(dimensions, peers, kMostStripes, 2 * step_bytes);
  layout.step.ll_bytes = dimensions.step.ll_bytes;
  layout.transfer.ll_bytes = std::min(dimensions.transfer.ll_bytes, layout.transfer.slot_bytes / 8);
  return layout;
}

PathLayout network_layout(const Dimensions& dimensions, int peers) {
  PathLayout layout =
      spread_over_stripes(dimensions, peers, kMostStripes / 2, 2 * dimensions.step.slot_bytes);
  layout.step.slot_count = dimensions.network_slots;
  layout.step.ll_bytes = dimensions.network_ll_bytes;
  layout.transfer.ll_bytes = std::min(dimensions.network_ll_bytes, layout.transfer.slot_bytes / 8);
  // Links open at first use, so a long send has a whole window however large the job is.
  const int most = std::min(
      {dimensions.channels, static_cast<int>(kMostStripes), kMostNetworkStripes / std::max(peers, 1)});
  if (layout.stripes < static_cast<int>(kMostStripes / 2)) layout.stripes = std::max(layout.stripes, most);
  return layout;
}

}  // namespace tutti::transport
