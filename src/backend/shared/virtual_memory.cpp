#include "backend/shared/virtual_memory.hpp"

#include <fcntl.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace tutti::vendor {
namespace {

std::size_t in_whole_pages(int ordinal, std::size_t bytes) {
  const auto properties = properties_on(ordinal);
  std::size_t unit = 0;
  check(GPU(MemGetAllocationGranularity)(&unit, &properties, kLeastGranularity), "find the GPU's page size");
  return ((bytes == 0 ? 0 : bytes - 1) / unit + 1) * unit;
}

// Several mappings may share their pages, and different threads end them. Each therefore keeps a reference to
// the pages until it is unmapped, and only one ends at a time, so the driver sees a single last user.
struct Mapping {
  std::span<std::byte> bytes;  // empty if the pages were never mapped
  Pages pages{};

  void end() const {
    static auto& mutex = *new std::mutex;
    // On AMD no mappings share pages, and unmapping may wait for a kernel that needs another thread.
    std::unique_lock lock(mutex, std::defer_lock);
    if (kVendor == gpu::Vendor::cuda) lock.lock();
    if (!bytes.empty()) static_cast<void>(GPU(MemUnmap)(device_address(bytes.data()), bytes.size()));
    if (pages != Pages{}) static_cast<void>(GPU(MemRelease)(pages));
  }
};

class VirtualRange final : public gpu::AddressRange {
 public:
  VirtualRange(int ordinal, std::size_t bytes) : ordinal_(ordinal), bytes_(in_whole_pages(ordinal, bytes)) {
    check(reserve_addresses(&address_, bytes_), "reserve addresses");
  }

  ~VirtualRange() override {
    release_on(ordinal_, [this] {
      for (const Mapping& mapping : mappings_) mapping.end();
      return GPU(MemAddressFree)(device_address(address_), bytes_);
    });
  }

  [[nodiscard]] std::byte* data() const override { return static_cast<std::byte*>(address_); }

  void append(const gpu::MemoryHandle& handle) override {
    const Unrestricted unrestricted(ordinal_);
    std::byte* const start = mappings_.empty() ? data() : std::to_address(mappings_.back().bytes.end());
    const std::size_t bytes = in_whole_pages(ordinal_, handle.bytes);
    map(start, bytes, import_pages(handle));
  }

  void alias(std::size_t offset, const std::byte* source, std::size_t bytes) override {
    const Unrestricted unrestricted(ordinal_);
    const std::size_t mapped_bytes = in_whole_pages(ordinal_, bytes);
    map(data() + offset, mapped_bytes, retain_pages(source));
  }

  void unalias(std::size_t offset, std::size_t bytes) noexcept override {
    release_on(ordinal_, [&] {
      std::erase_if(mappings_, [&](const Mapping& mapping) {
        const std::byte* const start = mapping.bytes.data();
        if (start < data() + offset || start >= data() + offset + bytes) return false;
        mapping.end();
        return true;
      });
      return kSuccess;
    });
  }

 private:
  void map(std::byte* start, std::size_t bytes, Pages pages) {
    const Result result = GPU(MemMap)(device_address(start), bytes, 0, pages, 0);
    if (result != kSuccess) Mapping{{}, pages}.end();
    check(result, "map device memory");
    mappings_.push_back({{start, bytes}, pages});
    give_access(start, bytes, ordinal_);
  }

  int ordinal_;
  std::size_t bytes_;
  void* address_ = nullptr;
  std::vector<Mapping> mappings_;
};

class VirtualMemory final : public gpu::Memory {
 public:
  // `ordinal` is current for its calls, and the pages that it makes lie on `owner`.
  VirtualMemory(int ordinal, int owner, std::size_t bytes)
      : ordinal_(ordinal), owner_(owner), bytes_(bytes), mapped_bytes_(in_whole_pages(owner, bytes)) {}

  ~VirtualMemory() override {
    release_on(ordinal_, [this] {
      unmap();
      return address_ != nullptr ? GPU(MemAddressFree)(device_address(address_), mapped_bytes_) : kSuccess;
    });
  }

  [[nodiscard]] bool is_releasable() const override { return true; }

  void release() override {
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    unmap();
  }

  void restore() override {
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    const auto properties = properties_on(owner_);
    check(GPU(MemCreate)(&handle_, mapped_bytes_, &properties, 0),
          fmt::format("allocate {} bytes on the GPU", bytes_).c_str());
    map();
  }

  void reimport(const gpu::MemoryHandle& handle) override {
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    handle_ = import_pages(handle);
    map();
  }

  [[nodiscard]] std::size_t footprint() const override { return mapped_bytes_; }
  [[nodiscard]] std::byte* data() const override { return static_cast<std::byte*>(address_); }
  [[nodiscard]] std::size_t size() const override { return bytes_; }

  [[nodiscard]] gpu::MemoryHandle share() const override {
    const Unrestricted unrestricted(ordinal_);
    return export_pages(handle_, bytes_);
  }

  [[nodiscard]] Descriptor dma_buf() const override {
    const Unrestricted unrestricted(ordinal_);
    return export_dma_buf(owner_, address_, mapped_bytes_);
  }

  void grant(int ordinal) override {
    const Unrestricted unrestricted(ordinal_);
    const std::lock_guard lock(mutex_);
    give_access(address_, mapped_bytes_, ordinal);
    users_.insert(ordinal);
  }

 private:
  void map() {
    if (address_ == nullptr) check(reserve_addresses(&address_, mapped_bytes_), "reserve addresses");
    check(GPU(MemMap)(device_address(address_), mapped_bytes_, 0, handle_, 0), "map device memory");
    mapped_ = true;
    for (const int user : users_) give_access(address_, mapped_bytes_, user);
  }

  void unmap() {
    Mapping{{data(), std::exchange(mapped_, false) ? mapped_bytes_ : 0}, std::exchange(handle_, {})}.end();
  }

  int ordinal_;
  int owner_;
  std::size_t bytes_;
  std::size_t mapped_bytes_;
  Pages handle_{};
  void* address_ = nullptr;
  bool mapped_ = false;
  std::mutex mutex_;  // the ranks of a process grant themselves access at the same time
  std::set<int> users_ = {ordinal_, owner_};  // the devices that have access
};

}  // namespace

std::unique_ptr<gpu::Memory> allocate_virtual(int ordinal, std::size_t bytes) {
  auto memory = std::make_unique<VirtualMemory>(ordinal, ordinal, bytes);
  memory->restore();
  return memory;
}

// Making the owner current would give this process a CUDA context there, which takes hundreds of megabytes.
// HIP has no such contexts.
std::unique_ptr<gpu::Memory> allocate_virtual_on(int owner, int ordinal, std::size_t bytes) {
  auto memory = std::make_unique<VirtualMemory>(kVendor == gpu::Vendor::cuda ? ordinal : owner, owner, bytes);
  memory->restore();
  memory->grant(ordinal);
  return memory;
}

std::unique_ptr<gpu::Memory> import_virtual(int ordinal, const gpu::MemoryHandle& handle) {
  auto memory = std::make_unique<VirtualMemory>(ordinal, ordinal, handle.bytes);
  memory->reimport(handle);
  return memory;
}

std::unique_ptr<gpu::AddressRange> reserve_range(int ordinal, std::size_t bytes) {
  return std::make_unique<VirtualRange>(ordinal, bytes);
}

gpu::MemoryHandle export_pages(Pages pages, std::size_t bytes) {
  int number = -1;
  check(GPU(MemExportToShareableHandle)(&number, pages, kDescriptorHandle, 0), "share device memory");
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return {bytes, {}, Descriptor(number)};
}

Pages import_pages(const gpu::MemoryHandle& handle) {
  void* number = reinterpret_cast<void*>(
      static_cast<std::intptr_t>(handle.descriptor.get()));  // NOLINT(performance-no-int-to-ptr)
  Pages pages{};
  check(GPU(MemImportFromShareableHandle)(&pages, number, kDescriptorHandle), "import a peer's memory");
  return pages;
}

void give_access(void* address, std::size_t bytes, int ordinal) {
  const auto access = access_for(ordinal);
  check(GPU(MemSetAccess)(device_address(address), bytes, &access, 1), "give a GPU access to memory");
}

}  // namespace tutti::vendor
