#include "transport/net/verbs/user_regions.hpp"

#include <algorithm>

namespace tutti::transport::verbs {

std::shared_ptr<void> UserRegions::add(std::span<const std::byte> bytes) {
  const std::span memory(const_cast<std::byte*>(bytes.data()), bytes.size());
  const Descriptor dma_buf =
      nics_.front().settings().dmabuf_enable ? device_.export_dma_buf(memory) : Descriptor();
  const auto keys = std::make_shared<Keys>();
  for (const Nic& nic : nics_)
    keys->push_back(nic.register_memory(memory, dma_buf, device_.info().nic_may_reorder));

  std::shared_ptr<void> result(keys.get(), [this, keys](const void* /*same*/) {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) { return entry.keys == keys; });
  });
  const std::lock_guard lock(mutex_);
  entries_.push_back({reinterpret_cast<std::uintptr_t>(bytes.data()), bytes.size(), keys});
  return result;
}

// An older region at the same address may be of memory that has since been freed.
std::shared_ptr<const UserRegions::Keys> UserRegions::find(std::uint64_t address, std::uint64_t bytes) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
    return address - entry.address < entry.bytes && bytes <= entry.bytes - (address - entry.address);
  });
  return found != entries_.rend() ? found->keys : nullptr;
}

}  // namespace tutti::transport::verbs
