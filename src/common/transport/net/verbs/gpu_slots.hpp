// The GPU memory that a rank's NICs read and write. It is taken when the first link needs it.
//
// The proxy must not wait for the vendor's runtime, so a thread of its own allocates.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "transport/context.hpp"
#include "transport/net/verbs/slabs.hpp"

namespace tutti::transport::verbs {

class GpuSlots : Immovable {
 public:
  // It finds out at once, with a small allocation, whether the drivers let `nics` reach the GPU. With none,
  // it is not usable.
  GpuSlots(const Context& context, std::vector<const Nic*> nics);
  // So many bytes on the neighbour's GPU that has this PCI id. There is no trial, so that a job without
  // transfers leaves the other GPUs alone.
  GpuSlots(gpu::Device& device, const Settings& settings, std::vector<const Nic*> nics, std::string neighbour,
           std::size_t bytes);
  ~GpuSlots();

  [[nodiscard]] bool is_usable() const { return is_usable_; }

  // Sets room aside, if there is any, and starts to allocate unless that has begun. `on_settled` then runs on
  // another thread.
  bool reserve(std::size_t bytes, const std::function<void()>& on_settled);

  // Any thread may call these.
  [[nodiscard]] bool is_pending() const { return is_pending_; }
  // Waits while it is pending. Null if nothing was reserved, or the allocation has failed.
  Slab* slab();
  // Whether the allocation has been tried in vain. It does not wait, and is for the thread that reserves.
  [[nodiscard]] bool has_failed() const { return thread_.joinable() && !is_pending_ && !has_slab_; }

 private:
  // Nothing, after a warning, if it fails.
  [[nodiscard]] std::optional<Slab> make_slab(std::size_t bytes) const;

  gpu::Device& device_;
  const Settings& settings_;
  std::vector<const Nic*> nics_;
  std::string neighbour_;  // empty for the device's own memory
  std::size_t bytes_;
  bool is_usable_ = false;
  std::size_t reserved_ = 0;
  std::optional<Slab> slab_;
  std::atomic<bool> has_slab_ = false;
  std::atomic<bool> is_pending_ = false;
  std::thread thread_;
};

}  // namespace tutti::transport::verbs
