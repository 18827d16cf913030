#include "transport/net/verbs/gpu_slots.hpp"

#include "base/fallback.hpp"
#include "base/thread.hpp"
#include "memory/device_memory.hpp"
#include "memory/reaper.hpp"

namespace tutti::transport::verbs {
namespace {

// A page of a GPU.
constexpr std::size_t kTrialBytes = 64 << 10;

}  // namespace

GpuSlots::GpuSlots(const Context& context, std::vector<const Nic*> nics)
    : device_(context.device),
      settings_(context.settings),
      nics_(std::move(nics)),
      bytes_(settings_.gdr_bytes) {
  if (nics_.empty() || bytes_ == 0) return;
  std::optional<Slab> trial = make_slab(kTrialBytes);
  is_usable_ = trial.has_value();
  if (!trial) return;
  trial->deregister();
  // Freeing may wait for the kernels of other communicators.
  memory::release_later(std::make_shared<Slab>(*std::move(trial)));
}

GpuSlots::GpuSlots(gpu::Device& device, const Settings& settings, std::vector<const Nic*> nics,
                   std::string neighbour, std::size_t bytes)
    : device_(device),
      settings_(settings),
      nics_(std::move(nics)),
      neighbour_(std::move(neighbour)),
      bytes_(bytes),
      is_usable_(true) {}

GpuSlots::~GpuSlots() {
  if (thread_.joinable()) thread_.join();
}

std::optional<Slab> GpuSlots::make_slab(std::size_t bytes) const {
  try {
    Slab slab(neighbour_.empty() ? memory::allocate(device_, bytes, gpu::MemoryKind::fine_grain,
                                                    "GPUDirect RDMA (TUTTI_GDR_BYTES)")
                                 : device_.allocate_on(neighbour_, bytes),
              settings_.dmabuf_enable, device_.info().nic_may_reorder);
    for (const Nic* nic : nics_) slab.region(*nic);
    if (!neighbour_.empty()) {
      log::info(log::Subsystem::alloc, "{} bytes of GPU {} for the sends of device {} that it relays", bytes,
                neighbour_, device_.info().ordinal);
    }
    return slab;
  } catch (const Error& error) {
    if (neighbour_.empty()) {
      log::fallback("{}. GPUDirect RDMA needs {}, so data goes through host memory", error.what(),
                    is_usable_ ? "that memory" : "dma-buf or a peer-memory driver");
    } else {
      log::fallback(
          "{}. GPU {} therefore relays no further sends to its rail. NCCL_PXN_DISABLE=1 spares the try",
          error.what(), neighbour_);
    }
    return std::nullopt;
  }
}

bool GpuSlots::reserve(std::size_t bytes, const std::function<void()>& on_settled) {
  bytes = kernels::round_up(bytes, memory::PinnedPool::kAlignment);
  if (reserved_ + bytes > bytes_) return false;
  reserved_ += bytes;
  if (thread_.joinable()) return true;
  const auto settle = [this] {
    is_pending_ = false;
    is_pending_.notify_all();
  };
  is_pending_ = true;
  try {
    thread_ = start_thread("tutti-gdr", [this, settle, on_settled] {
      try {
        slab_ = make_slab(bytes_);
        has_slab_ = slab_.has_value();
      } catch (const std::bad_alloc&) {
        has_slab_ = false;  // the links then try host memory, and say what is lacking
      }
      settle();
      on_settled();
    });
  } catch (const std::exception&) {
    settle();
    throw;
  }
  return true;
}

Slab* GpuSlots::slab() {
  is_pending_.wait(true);
  return has_slab_ && slab_ ? &*slab_ : nullptr;
}

}  // namespace tutti::transport::verbs
