// NVSwitch's multicast objects. They came with CUDA 12.1, so an older driver or toolkit has none.
#pragma once

namespace tutti::vendor {

bool has_multicast(int ordinal);

}  // namespace tutti::vendor
