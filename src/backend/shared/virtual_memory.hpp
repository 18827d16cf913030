// Virtual memory. It is shared as a descriptor, outlives a dead exporter, is made and freed without waiting
// for the device, and can give up its pages for a while.
#pragma once

#include <cstddef>
#include <memory>

#include "backend/shared/vendor.hpp"

namespace tutti::vendor {

// Not yet zeroed.
std::unique_ptr<gpu::Memory> allocate_virtual(int ordinal, std::size_t bytes);
// The same for the kernels of `ordinal`, with pages on `owner`, to which that has peer access.
std::unique_ptr<gpu::Memory> allocate_virtual_on(int owner, int ordinal, std::size_t bytes);
std::unique_ptr<gpu::Memory> import_virtual(int ordinal, const gpu::MemoryHandle& handle);
std::unique_ptr<gpu::AddressRange> reserve_range(int ordinal, std::size_t bytes);

gpu::MemoryHandle export_pages(Pages pages, std::size_t bytes);
Pages import_pages(const gpu::MemoryHandle& handle);
void give_access(void* address, std::size_t bytes, int ordinal);

}  // namespace tutti::vendor
