#include "api/dialect.hpp"

#include "api/arguments.hpp"
#include "gpu/loader.hpp"

namespace tutti::api {

static_assert(static_cast<int>(DataType::float8_e5m2) == ncclFloat8e5m2);

gpu::Backend& backend_for(Dialect dialect, BackendChoice choice) {
  return gpu::choose_backend(gpu::vendor_of(choice),
                             dialect == Dialect::rccl ? gpu::Vendor::hip : gpu::Vendor::cuda);
}

DataType type_for(Dialect dialect, const gpu::DeviceInfo& device, ncclDataType_t code) {
  check_below(code, ncclNumTypes, "datatype");
  if (dialect == Dialect::rccl && device.fnuz_fp8) {
    if (code == ncclFloat8e4m3) return DataType::float8_e4m3_fnuz;
    if (code == ncclFloat8e5m2) return DataType::float8_e5m2_fnuz;
  }
  return static_cast<DataType>(code);
}

}  // namespace tutti::api
