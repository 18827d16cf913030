#include "transport/one_sided/one_sided.hpp"

#include <algorithm>
#include <utility>

namespace tutti::transport {
namespace {

bool are_gpus_that_map_windows(const PeerTable& peers, bool peers_map) {
  for (int rank = 0; rank < peers.size(); ++rank) {
    const PeerInfo& info = peers.info(rank);
    const bool exports_pages = info.aliases_memory != 0 && info.polls_own_memory != 0;
    if (info.vendor != gpu::Vendor::cuda || !(exports_pages || peers.is_one_process())) return false;
  }
  return peers_map || peers.size() == 1;
}

}  // namespace

OneSided::OneSided(Context context, Windows* windows)
    : context_(std::move(context)),
      may_stage_(!are_gpus_that_map_windows(context_.peer_table, windows != nullptr)),
      target_(context_, windows, may_stage_),
      // A GPU that stages puts stages all, so that none of them writes late.
      origin_(context_, may_stage_ && context_.device.info().vendor != gpu::Vendor::cpu ? nullptr : windows,
              may_stage_) {
  context_.mesh.on_message(bootstrap::Topic::one_sided,
                           [this, guard = guard_](int peer, bootstrap::Message message) {
                             const std::lock_guard lock(guard->mutex);
                             if (guard->is_alive) on_message(peer, message);
                           });
}

OneSided::~OneSided() {
  const std::lock_guard lock(guard_->mutex);
  guard_->is_alive = false;
}

// A call would wait for ever for a message that is dropped, so any error fails the communicator.
void OneSided::on_message(int peer, bootstrap::Message& message) {
  try {
    const std::span<const std::byte> bytes = message.bytes;
    const std::size_t size = std::min(bytes.size(), sizeof(OneSidedMessage));
    const auto header = bootstrap::from_bytes<OneSidedMessage>(bytes.first(size), peer);
    if (header.kind > OneSidedMessage::Kind::delivered)
      fail(Status::remote_error, "rank {} sent an unknown message about a one-sided call", peer);
    if (header.is_from_origin()) {
      target_.on_message(peer, header, bytes.subspan(size), message.descriptors);
    } else {
      origin_.on_message(peer, header);
    }
  } catch (const std::exception&) {
    context_.fail(current_error());
  }
}

}  // namespace tutti::transport
