// Allocations, their handles for other processes, and virtual memory.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.hpp"
#include "simulator/core/address_space.hpp"

namespace tutti::simulator {

inline constexpr std::size_t kGpuBytes = std::size_t{80} << 30;
inline constexpr std::size_t kGranularity = 2 << 20;

// It counts only the allocations of this process.
std::size_t free_bytes(int gpu);

// New device memory is not zeroed. The calls that free wait for the GPU's work first.
void* allocate_plain(int gpu, std::size_t bytes, bool is_coherent);
void free_plain(const void* address);
void* allocate_pinned(int gpu, std::size_t bytes);
void free_pinned(const void* address);
void register_host(int gpu, void* address, std::size_t bytes);
void unregister_host(const void* address);

struct IpcHandle {
  pid_t process;
  int heap;  // a descriptor of that process
  ino_t inode;
  std::uint64_t offset;
  std::uint64_t bytes;
  int owner;
  bool is_coherent;
};
static_assert(sizeof(IpcHandle) <= 64);

IpcHandle export_plain(const void* address);
void* import_plain(int gpu, const IpcHandle& handle);
void close_plain(const void* address);

// Memory that has no address of its own. It is free once no handle, mapping or descriptor holds it.
struct Pages {
  struct Facts {
    std::size_t bytes;
    int owner;
    bool is_coherent;
    bool is_shareable;
    // Unless it is 0, they are a multicast object for so many GPUs, which has no memory of its own.
    int team = 0;
  };

  Descriptor file;
  Facts facts{};
  std::shared_ptr<void> charge;  // against free_bytes
  std::shared_ptr<void> table;   // of a multicast object
};

// What the API's handles point to.
using PagesHandle = std::shared_ptr<Pages>*;

// No other pages that exist have the same number.
std::uint64_t number_of(const Pages& pages);
PagesHandle create_pages(Pages::Facts facts);
// The same with a file of zeros, and no charge.
PagesHandle create_file(Pages::Facts facts, std::size_t file_bytes);
void release_pages(PagesHandle pages);
PagesHandle retain_pages(const void* address);
int export_pages(PagesHandle pages);
PagesHandle import_pages(int descriptor);
int export_dma_buf(const void* address, std::size_t bytes);

void* reserve_addresses(std::size_t bytes);
void free_addresses(void* address, std::size_t bytes);
// No GPU may use the mapping until it is granted.
void map_pages(void* address, std::size_t bytes, PagesHandle pages);
void unmap_pages(void* address, std::size_t bytes);
void grant(const void* address, std::size_t bytes, int gpu, bool is_allowed);

}  // namespace tutti::simulator
