#include "api/dialect.hpp"

#include <optional>

#include "gpu/loader.hpp"

namespace tutti::api {
namespace {

std::optional<gpu::Vendor> vendor_of(BackendChoice choice) {
  switch (choice) {
    case BackendChoice::cpu:
      return gpu::Vendor::cpu;
    case BackendChoice::cuda:
      return gpu::Vendor::cuda;
    case BackendChoice::hip:
      return gpu::Vendor::hip;
    case BackendChoice::automatic:
      break;
  }
  return std::nullopt;
}

}  // namespace

gpu::Backend& backend_for(Dialect dialect, BackendChoice choice) {
  return gpu::choose_backend(vendor_of(choice),
                             dialect == Dialect::rccl ? gpu::Vendor::hip : gpu::Vendor::cuda);
}

}  // namespace tutti::api
