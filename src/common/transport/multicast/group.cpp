#include "transport/multicast/group.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "bootstrap/plain.hpp"
#include "bootstrap/together.hpp"
#include "bootstrap/wire/codec.hpp"

namespace tutti::transport {

// The driver would wait for good for a device that never joins, so the ranks meet after each step.
MulticastGroup::MulticastGroup(const Context& context, std::size_t bytes) {
  bootstrap::Mesh& mesh = context.mesh;
  const std::vector<int> members = context.peer_table.neighbours(mesh.rank());
  const int first = members.front();
  const auto devices = static_cast<int>(members.size());

  std::vector<bootstrap::Message> invitations;
  bootstrap::together(mesh, "make a multicast group", [&] {
    if (mesh.rank() != first) return;
    object_ = context.device.create_multicast(bytes, devices);
    while (std::ssize(invitations) < devices - 1) {
      bootstrap::Message& message = invitations.emplace_back();
      message.bytes = bootstrap::to_bytes(std::uint64_t{object_->size()});
      message.descriptors.push_back(object_->share().descriptor);
    }
  });
  for (std::size_t i = 0; i < invitations.size(); ++i)
    mesh.send(members[i + 1], bootstrap::Topic::multicast, std::move(invitations[i]));

  bootstrap::together(mesh, "join a multicast group", [&] {
    if (mesh.rank() != first) {
      bootstrap::Message message = mesh.receive(first, bootstrap::Topic::multicast);
      if (message.descriptors.empty() || !message.descriptors.front())
        fail(Status::system_error, "its descriptor did not arrive from rank {}", first);
      object_ = context.device.import_multicast(
          {.bytes = bootstrap::from_bytes<std::uint64_t>(message.bytes, first),
           .descriptor = std::move(message.descriptors.front())},
          devices);
    }
    object_->join();
  });
  bootstrap::together(mesh, "map a multicast group", [&] { data_ = object_->map(); });
}

// Ranks unbind at different times, so each tells all that it has bound.
std::optional<std::size_t> MulticastGroup::find_place(bootstrap::Mesh& mesh, std::size_t bytes) {
  bootstrap::Writer own;
  own.put(std::uint64_t{bytes});
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [place, length] : bound_) own.put(std::uint64_t{place}).put(std::uint64_t{length});
  }
  std::uint64_t needed = 0;
  std::multimap<std::uint64_t, std::uint64_t> taken;
  for (const bootstrap::Bytes& theirs : mesh.all_gather(own.take())) {
    bootstrap::Reader reader(theirs);
    const auto wanted = reader.get<std::uint64_t>();
    if (wanted == 0) return std::nullopt;
    needed = std::max(needed, wanted);
    while (!reader.rest().empty()) {
      const auto place = reader.get<std::uint64_t>();
      taken.emplace(place, reader.get<std::uint64_t>());
    }
  }
  std::uint64_t first = 0;
  for (const auto& [place, length] : taken) {
    if (place < first + needed) first = std::max(first, place + length);
  }
  return first + needed <= object_->size() ? std::optional(first) : std::nullopt;
}

std::shared_ptr<void> MulticastGroup::bind(std::size_t place, const Region::Allocations& allocations) {
  std::size_t end = place;
  for (const auto& allocation : allocations) end += allocation->footprint();
  std::shared_ptr<void> binding(
      this, [group = shared_from_this(), place, end](void* /*group*/) { group->unbind(place, end); });
  for (const auto& allocation : allocations) {
    object_->bind(place, *allocation);
    const std::lock_guard lock(mutex_);
    place += bound_[place] = allocation->footprint();
  }
  return binding;
}

// The driver must be given each bind's own place and size.
void MulticastGroup::unbind(std::size_t place, std::size_t end) noexcept {
  const std::lock_guard lock(mutex_);
  for (auto next = bound_.lower_bound(place); next != bound_.end() && next->first < end;
       next = bound_.erase(next))
    object_->unbind(next->first, next->second);
}

}  // namespace tutti::transport
