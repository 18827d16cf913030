#include "simulator/core/memory.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "simulator/core/capture.hpp"
#include "simulator/core/device.hpp"

namespace tutti::simulator {
namespace {

constexpr std::size_t kPageBytes = 64 << 10;  // a multiple of every host's
constexpr std::size_t kPlainAlignment = 256;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::size_t rounded(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

void* map(void* address, std::size_t bytes, int protection, int flags, int file = -1, off_t offset = 0) {
  void* mapped =
      ::mmap(address, bytes, protection, flags | (address != nullptr ? MAP_FIXED : 0), file, offset);
  require(mapped != MAP_FAILED, Code::out_of_memory);
  return mapped;
}

Descriptor make_file(std::size_t bytes) {
  Descriptor file(::memfd_create("simulated GPU", MFD_CLOEXEC));
  require(file && ::ftruncate(file.get(), static_cast<off_t>(bytes)) == 0, Code::out_of_memory);
  return file;
}

ino_t inode_of(const Descriptor& file) {
  struct stat status {};
  ::fstat(file.get(), &status);
  return status.st_ino;
}

// Enough to show a program that counts on zeros, without touching all pages of a large allocation.
void scribble(void* address, std::size_t bytes) { std::memset(address, 0xCD, std::min(bytes, kPageBytes)); }

std::array<std::atomic<std::size_t>, kGpus> used_bytes;

std::shared_ptr<void> charge(int gpu, std::size_t bytes) {
  require(bytes <= free_bytes(gpu), Code::out_of_memory);
  used_bytes[gpu] += bytes;
  return {&used_bytes[gpu], [=](void* /*counter*/) { used_bytes[gpu] -= bytes; }};
}

// All plain memory of a process is one sparse file, in which no offset is used twice. Locks on two bytes tell
// other processes of an allocation: the exporter locks one while it lives, and each importer the other. The
// kernel drops the locks of a process that dies.
struct Heap {
  static constexpr std::uint64_t kLiveMark = 0;
  static constexpr std::uint64_t kImportMark = 1;

  Descriptor file = make_file(std::size_t{1} << 50);
  std::atomic<std::uint64_t> end = 0;
};

Heap& heap() {
  static auto& only_one = *new Heap;
  return only_one;
}

bool lock_byte(const Descriptor& file, int command, short type, std::uint64_t offset) {
  struct flock range = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(offset), .l_len = 1};
  return ::fcntl(file.get(), command, &range) == 0 && range.l_type != F_UNLCK;
}

bool is_locked_by_others(const Descriptor& file, std::uint64_t offset) {
  return lock_byte(file, F_OFD_GETLK, F_WRLCK, offset);
}

Region take_when_idle(const void* address, Region::Kind kind, Code otherwise = Code::invalid_value) {
  check_unsafe_call();
  const std::optional<Region> region = region_at(address_of(address));
  require(region.has_value(), otherwise);
  const Gpus users = region->kind == Region::imported ? region->users : only(region->owner);
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if ((users & only(gpu)) != 0) device(gpu).wait_until_idle();
  }
  return remove_region(address_of(address), kind, otherwise);
}

struct Reservations {
  std::mutex mutex;
  std::map<std::uintptr_t, std::size_t, std::greater<>> bytes_at;
};

Reservations& reservations() {
  static auto& only_one = *new Reservations;
  return only_one;
}

bool is_reserved(std::uintptr_t address, std::size_t bytes) {
  const std::lock_guard lock(reservations().mutex);
  const auto found = reservations().bytes_at.lower_bound(address);
  return found != reservations().bytes_at.end() && address + bytes <= found->first + found->second;
}

// The range must be whole mappings.
std::vector<Region> mappings_in(const void* address, std::size_t bytes) {
  std::vector<Region> mappings;
  for (std::uintptr_t at = address_of(address); at < address_of(address) + bytes;
       at = mappings.back().end()) {
    std::optional<Region> region = region_at(at);
    require(region && region->kind == Region::mapped && region->base == at &&
                region->end() <= address_of(address) + bytes,
            Code::invalid_value);
    mappings.push_back(*std::move(region));
  }
  return mappings;
}

}  // namespace

std::size_t free_bytes(int gpu) { return kGpuBytes - used_bytes[gpu]; }

void* allocate_plain(int gpu, std::size_t bytes, bool is_coherent) {
  check_unsafe_call();
  require(bytes > 0, Code::invalid_value);
  require(bytes <= kGpuBytes, Code::out_of_memory);
  const std::size_t whole = rounded(bytes, kPageBytes);
  auto pages = std::make_shared<Pages>(Pages{.charge = charge(gpu, whole)});
  const std::uint64_t offset = heap().end.fetch_add(whole);
  void* address = map(nullptr, whole, kReadWrite, MAP_SHARED, heap().file.get(), static_cast<off_t>(offset));
  scribble(address, bytes);
  add_region({address_of(address), rounded(bytes, kPlainAlignment), Region::plain, gpu, only(gpu),
              is_coherent, 0, offset, pages});
  return address;
}

void free_plain(const void* address) {
  if (address == nullptr) return;
  const Region region = take_when_idle(address, Region::plain);
  lock_byte(heap().file, F_OFD_SETLK, F_UNLCK, region.offset + Heap::kLiveMark);
  if (is_locked_by_others(heap().file, region.offset + Heap::kImportMark))
    violate("device memory is freed while another process has its IPC handle open");
  const std::size_t whole = rounded(region.bytes, kPageBytes);
  ::munmap(pointer_to(region.base), whole);
  ::fallocate(heap().file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(region.offset), static_cast<off_t>(whole));
}

void* allocate_pinned(int gpu, std::size_t bytes) {
  check_unsafe_call();
  require(bytes > 0, Code::invalid_value);
  void* address = map(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS);
  scribble(address, bytes);
  add_region({address_of(address), rounded(bytes, kPlainAlignment), Region::pinned, gpu, kAllGpus});
  return address;
}

void free_pinned(const void* address) {
  const Region region = take_when_idle(address, Region::pinned);
  ::munmap(pointer_to(region.base), region.bytes);
}

void register_host(int gpu, void* address, std::size_t bytes) {
  check_unsafe_call();
  require(address != nullptr && bytes > 0, Code::invalid_value);
  require(add_region({address_of(address), bytes, Region::registered, gpu, kAllGpus}),
          Code::host_memory_already_registered);
}

void unregister_host(const void* address) {
  take_when_idle(address, Region::registered, Code::host_memory_not_registered);
}

IpcHandle export_plain(const void* address) {
  const std::optional<Region> region = region_at(address_of(address));
  require(region && region->kind == Region::plain && !has_fault("refused-ipc"), Code::invalid_value);
  lock_byte(heap().file, F_OFD_SETLK, F_RDLCK, region->offset + Heap::kLiveMark);
  return {::getpid(),    heap().file.get(), inode_of(heap().file), region->offset,
          region->bytes, region->owner,     region->is_coherent};
}

void* import_plain(int gpu, const IpcHandle& handle) {
  check_unsafe_call();
  require(handle.process != ::getpid(), Code::invalid_context);
  require(gpu == handle.owner || can_access_peer(gpu, handle.owner), Code::peer_access_unsupported);
  const std::string path = fmt::format("/proc/{}/fd/{}", handle.process, handle.heap);
  auto pages = std::make_shared<Pages>(Pages{Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC))});
  require(pages->file && inode_of(pages->file) == handle.inode &&
              lock_byte(pages->file, F_OFD_SETLK, F_RDLCK, handle.offset + Heap::kImportMark) &&
              is_locked_by_others(pages->file, handle.offset + Heap::kLiveMark),
          Code::invalid_handle);
  void* address = map(nullptr, handle.bytes, kReadWrite, MAP_SHARED, pages->file.get(),
                      static_cast<off_t>(handle.offset));
  add_region({address_of(address), handle.bytes, Region::imported, handle.owner, only(gpu),
              handle.is_coherent, 0, 0, pages});
  return address;
}

void close_plain(const void* address) {
  const Region region = take_when_idle(address, Region::imported);
  ::munmap(pointer_to(region.base), region.bytes);
}

std::uint64_t number_of(const Pages& pages) { return inode_of(pages.file); }

// The facts come last in the file, for importers.
PagesHandle create_file(Pages::Facts facts, std::size_t file_bytes) {
  require(!has_fault("old-driver"), Code::not_supported);
  require(facts.bytes > 0 && facts.bytes % kGranularity == 0, Code::invalid_value);
  Pages pages = {make_file(file_bytes), facts};
  require(::pwrite(pages.file.get(), &facts, sizeof facts, static_cast<off_t>(file_bytes)) == sizeof facts,
          Code::out_of_memory);
  return new std::shared_ptr(std::make_shared<Pages>(std::move(pages)));
}

PagesHandle create_pages(Pages::Facts facts) {
  std::shared_ptr<void> charged = charge(facts.owner, facts.bytes);
  PagesHandle pages = create_file(facts, facts.bytes);
  (*pages)->charge = std::move(charged);
  void* start = map(nullptr, kPageBytes, kReadWrite, MAP_SHARED, (*pages)->file.get());
  scribble(start, facts.bytes);
  ::munmap(start, kPageBytes);
  return pages;
}

void release_pages(PagesHandle pages) {
  require(pages != nullptr, Code::invalid_value);
  delete pages;
}

PagesHandle retain_pages(const void* address) {
  const std::optional<Region> region = region_at(address_of(address));
  require(region && region->kind == Region::mapped, Code::invalid_value);
  return new std::shared_ptr(region->pages);
}

int export_pages(PagesHandle pages) {
  require(pages != nullptr && (*pages)->facts.is_shareable && !has_fault("refused-ipc"), Code::invalid_value);
  const int descriptor = ::fcntl((*pages)->file.get(), F_DUPFD_CLOEXEC, 0);
  require(descriptor >= 0, Code::out_of_memory);
  return descriptor;
}

PagesHandle import_pages(int descriptor) {
  auto pages = std::make_shared<Pages>(Pages{Descriptor(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0))});
  constexpr off_t kFactsBytes = sizeof(Pages::Facts);
  struct stat status {};
  require(::fstat(pages->file.get(), &status) == 0 && ::pread(pages->file.get(), &pages->facts, kFactsBytes,
                                                              status.st_size - kFactsBytes) == kFactsBytes,
          Code::invalid_value);
  return new std::shared_ptr(std::move(pages));
}

// The descriptor is of no use to a NIC.
int export_dma_buf(const void* address, std::size_t bytes) {
  require(!has_fault("old-driver"), Code::not_supported);
  const std::optional<Region> region = region_at(address_of(address));
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  require(region && !region->is_on_host() && address_of(address) % page == 0 && bytes % page == 0 &&
              address_of(address) + bytes <= rounded(region->end(), page),
          Code::invalid_value);
  return ::fcntl((region->kind == Region::plain ? heap().file : region->pages->file).get(), F_DUPFD_CLOEXEC,
                 0);
}

void* reserve_addresses(std::size_t bytes) {
  require(bytes > 0 && bytes % kGranularity == 0, Code::invalid_value);
  const std::uintptr_t wide = address_of(map(nullptr, bytes + kGranularity, PROT_NONE, kUnbacked));
  const std::uintptr_t start = rounded(wide, kGranularity);
  ::munmap(pointer_to(wide), start - wide);
  ::munmap(pointer_to(start + bytes), wide + kGranularity - start);
  const std::lock_guard lock(reservations().mutex);
  reservations().bytes_at[start] = bytes;
  return pointer_to(start);
}

void free_addresses(void* address, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kGranularity)
    require(!region_at(address_of(address) + at), Code::invalid_value);
  const std::lock_guard lock(reservations().mutex);
  const auto found = reservations().bytes_at.find(address_of(address));
  require(found != reservations().bytes_at.end() && found->second == bytes, Code::invalid_value);
  reservations().bytes_at.erase(found);
  ::munmap(address, bytes);
}

void map_pages(void* address, std::size_t bytes, PagesHandle pages) {
  require(pages != nullptr && address_of(address) % kGranularity == 0 && bytes == (*pages)->facts.bytes &&
              is_reserved(address_of(address), bytes),
          Code::invalid_value);
  const Pages::Facts& facts = (*pages)->facts;
  require(add_region(
              {address_of(address), bytes, Region::mapped, facts.owner, 0, facts.is_coherent, 0, 0, *pages}),
          Code::invalid_value);
  if (facts.team == 0) map(address, bytes, kReadWrite, MAP_SHARED, (*pages)->file.get());
}

void unmap_pages(void* address, std::size_t bytes) {
  for (const Region& mapping : mappings_in(address, bytes)) remove_region(mapping.base, Region::mapped);
  map(address, bytes, PROT_NONE, kUnbacked);
}

void grant(const void* address, std::size_t bytes, int gpu, bool is_allowed) {
  for (const Region& mapping : mappings_in(address, bytes)) {
    require(gpu == mapping.owner || can_access_peer(gpu, mapping.owner), Code::invalid_device);
    set_user(mapping.base, gpu, is_allowed);
  }
}

}  // namespace tutti::simulator
