// A multicast group joins the ranks of one host. Each binds memory of its own at the same place in the group,
// and their kernels then reach all those copies by one address.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/registration/region.hpp"

namespace tutti::transport {

// Thread-safe.
class MulticastGroup : public std::enable_shared_from_this<MulticastGroup>, Immovable {
 public:
  // Collective over the whole job, in which each host gets a group. If any rank cannot join its own, all
  // throw a bootstrap::AgreedError.
  MulticastGroup(const Context& context, std::size_t bytes);

  // The multicast address of place 0.
  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t page_bytes() const { return object_->page_bytes(); }

  // Collective, in a job of one host. Finds a place with room for the longest of the ranks' `bytes`, at which
  // no rank has anything bound. There is none if a rank gives 0.
  std::optional<std::size_t> find_place(bootstrap::Mesh& mesh, std::size_t bytes);
  // Binds the allocations one after the other, for as long as the result lives.
  std::shared_ptr<void> bind(std::size_t place, const Region::Allocations& allocations);

 private:
  void unbind(std::size_t place, std::size_t end) noexcept;

  std::unique_ptr<gpu::Multicast> object_;
  std::byte* data_ = nullptr;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> bound_;  // the bytes at each place
};

}  // namespace tutti::transport
