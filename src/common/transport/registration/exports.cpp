#include "transport/registration/exports.hpp"

#include <algorithm>
#include <bit>

#include "base/fallback.hpp"

namespace tutti::transport {
namespace {

// A region can have thousands of allocations, and each one that is on its way holds a file descriptor.
constexpr int kMostUnanswered = 8;
// For a peer that no longer touches the memory, but must let its kernels end before it can unmap it. Those
// may be waiting for this rank.
constexpr std::chrono::milliseconds kUnmappingPatience{200};

}  // namespace

Exports::Exports(const Context& context, WindowRow* table)
    : context_(context), table_(table), rank_(context.mesh.rank()) {
  for (int peer = 0; peer < context.mesh.size(); ++peer)
    importers_ |= context.peer_table.same_process(rank_, peer) ? 0 : 1U << peer;
}

void Exports::attach(Attachment attachment, std::function<void(bool)> done) {
  const Serial serial = attachment.serial;
  pending_.emplace(serial, Export{std::move(attachment), std::move(done)});
  advance();
}

void Exports::advance() {
  for (auto next = pending_.begin(); next != pending_.end();) {
    auto& [serial, pending] = *next++;
    try {
      if (!advance(pending)) continue;
      publish(pending);
      published_.insert(pending_.extract(serial)).position->second.done(true);
    } catch (const std::exception& error) {
      if (pending.attachment.automatic_charge) {
        log::info(log::Subsystem::reg, "Rank {} cannot share a buffer: {}", rank_, error.what());
      } else {
        log::fallback("Rank {} cannot share a registered buffer, so calls on it are staged: {}", rank_,
                      error.what());
      }
      refuse(serial);
    }
  }
}

bool Exports::advance(Export& pending) {
  const std::size_t allocations = pending.attachment.region->allocations().size();
  while (pending.allocations_sent < allocations && std::ranges::max(unanswered_) < kMostUnanswered)
    send_allocation(pending);
  return pending.allocations_sent == allocations && pending.answers_due == 0;
}

void Exports::send_allocation(Export& pending) {
  const Region& region = *pending.attachment.region;
  gpu::Memory& allocation = *region.allocations()[pending.allocations_sent++];
  const PeerTable& peers = context_.peer_table;
  for (int peer = 0; peer < peers.size(); ++peer) {
    if (peers.same_process(rank_, peer) && !peers.same_device(rank_, peer))
      allocation.grant(peers.info(peer).ordinal);
  }
  if (importers_ == 0) return;
  if ((importers_ & departed_) != 0) fail(Status::remote_error, "a peer has gone");

  const gpu::MemoryHandle handle = allocation.share();
  // The driver exports whatever is mapped at the address by now.
  if (!allocation.is_live()) fail(Status::invalid_usage, "it has been freed");
  const MappingMessage message = {
      .kind = MappingMessage::Kind::map,
      .is_automatic = pending.attachment.automatic_charge ? 1U : 0U,
      .serial = pending.attachment.serial,
      .address = reinterpret_cast<std::uintptr_t>(region.bytes().data()),
      .region_bytes = region.bytes().size(),
      .offset = static_cast<std::uint64_t>(allocation.data() - region.bytes().data()),
      .bytes = handle.bytes,
      .opaque = handle.opaque};
  for (Ranks rest = importers_; rest != 0; rest &= rest - 1) {
    const int peer = std::countr_zero(rest);
    message.send(context_.mesh, peer, handle.descriptor ? handle.descriptor.duplicate() : Descriptor());
    ++unanswered_[peer];
    ++pending.answers_due;
  }
}

void Exports::publish(const Export& mapped) {
  const Attachment& attachment = mapped.attachment;
  if (attachment.is_in_graph) {
    // A replay may be reading the row, so the entry that opens it is written last.
    WindowRow barred = mapped.offsets;
    barred[rank_] = kBarredWindow;
    context_.device.copy_now(table_ + attachment.row, &barred, sizeof barred);
  }
  context_.device.copy_now(table_ + attachment.row, &mapped.offsets, sizeof mapped.offsets);
  const UserBuffer bytes = attachment.region->bytes();
  log::info(log::Subsystem::reg, "All peers have mapped {} bytes at {}{}", bytes.size(),
            static_cast<const void*>(bytes.data()), attachment.automatic_charge ? ", automatically" : "");
}

// A replay may be reading the row, so the word that it tests is written last.
void Exports::publish_multicast(std::size_t row, UserBuffer region, std::uint64_t place,
                                const std::byte* address) const {
  const auto write = [&](int word, std::uint64_t target) {
    const std::uint64_t offset = target - reinterpret_cast<std::uintptr_t>(region.data());
    context_.device.copy_now(&table_[row][word], &offset, sizeof offset);
  };
  write(kernels::kMulticastPlaceWord, place);
  write(kernels::kMulticastAddressWord, reinterpret_cast<std::uintptr_t>(address));
}

void Exports::refuse(Serial serial) {
  const std::function<void(bool)> done = std::move(pending_.at(serial).done);
  detach(serial, false);
  done(false);
}

void Exports::bar(std::size_t row) {
  context_.device.copy_now(&table_[row][rank_], &kBarredWindow, sizeof kBarredWindow);
}

void Exports::detach(Serial serial, bool may_be_in_use) {
  auto node = pending_.contains(serial) ? pending_.extract(serial) : published_.extract(serial);
  if (!node || importers_ == 0 || node.mapped().allocations_sent == 0) return;
  {
    const std::lock_guard lock(mutex_);
    detached_.emplace(serial, Detached{std::move(node.mapped().attachment), importers_, importers_});
  }
  const MappingMessage message = {
      .kind = may_be_in_use ? MappingMessage::Kind::unmap_orphan : MappingMessage::Kind::unmap,
      .serial = serial};
  for (Ranks rest = importers_ & ~departed_; rest != 0; rest &= rest - 1)
    message.send(context_.mesh, std::countr_zero(rest));
  drop_unmapped();
}

void Exports::on_message(int peer, const MappingMessage& message) {
  if ((departed_ >> peer & 1) != 0) return;
  message.kind == MappingMessage::Kind::mapped ? on_mapped(peer, message) : on_unmapping(peer, message);
}

void Exports::on_mapped(int peer, const MappingMessage& message) {
  --unanswered_[peer];
  if (const auto found = pending_.find(message.serial); found != pending_.end()) {
    Export& pending = found->second;
    --pending.answers_due;
    pending.offsets[peer] =
        message.address - reinterpret_cast<std::uintptr_t>(pending.attachment.region->bytes().data());
    if (message.address == 0) refuse(message.serial);
  }
  advance();
}

void Exports::on_unmapping(int peer, const MappingMessage& message) {
  const auto found = detached_.find(message.serial);
  if (found == detached_.end()) return;
  {
    const std::lock_guard lock(mutex_);
    const Ranks others = ~(1U << peer);
    found->second.silent &= others;
    if (message.kind == MappingMessage::Kind::unmapped) {
      found->second.mapping &= others;
      overdue_ &= others;
    }
  }
  drop_unmapped();
}

void Exports::on_departure(int peer) {
  if ((importers_ >> peer & 1) == 0) return;
  {
    const std::lock_guard lock(mutex_);
    departed_ |= 1U << peer;
  }
  unanswered_[peer] = 0;
  while (!pending_.empty()) refuse(pending_.begin()->first);
  drop_unmapped();
}

// A region may be the last owner of memory from ncclMemAlloc. It goes first, so that a thread that waits
// finds the memory freed.
void Exports::drop_unmapped() {
  for (auto& [serial, detached] : detached_) {
    if ((detached.mapping & ~departed_) != 0) continue;
    const UserBuffer bytes = detached.attachment.region->bytes();
    log::info(log::Subsystem::reg, "All peers have unmapped {} bytes at {}", bytes.size(),
              static_cast<const void*>(bytes.data()));
    detached.attachment = {};
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(detached_, [](const auto& entry) { return !entry.second.attachment.region; });
  changed_.notify_all();
}

void Exports::await_unmapping(std::chrono::steady_clock::time_point deadline) {
  const auto all = [this](Ranks Detached::*which) {
    Ranks ranks = 0;
    for (const auto& [serial, detached] : detached_) ranks |= detached.*which;
    return ranks & ~departed_;
  };
  const auto is_dropping = [this] {
    return std::ranges::any_of(
        detached_, [this](const auto& entry) { return (entry.second.mapping & ~departed_) == 0; });
  };
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return (all(&Detached::silent) & ~overdue_) == 0; });
  overdue_ |= all(&Detached::silent);
  changed_.wait_until(lock, std::min(deadline, std::chrono::steady_clock::now() + kUnmappingPatience),
                      [&] { return (all(&Detached::mapping) & ~overdue_) == 0 && !is_dropping(); });
  overdue_ |= all(&Detached::mapping);
}

}  // namespace tutti::transport
