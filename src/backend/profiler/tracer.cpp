#include "gpu/tracer.hpp"

#include <dlfcn.h>

#include <cstdlib>

#if TUTTI_HAS_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace tutti::gpu {
namespace {

#if TUTTI_HAS_NVTX

// NCCL's, so that filters that name it still apply. The first use loads the profiler.
nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("NCCL");
  return handle;
}

void push_nvtx(const char* name) {
  const nvtxEventAttributes_t range{.version = NVTX_VERSION,
                                    .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                    .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                    .message = {.ascii = name}};
  nvtxDomainRangePushEx(domain(), &range);
}

// NVIDIA's profilers name themselves in a variable.
const Tracer* find_nvtx() {
  static constexpr Tracer kNvtx{push_nvtx, [] { nvtxDomainRangePop(domain()); }};
  return ::secure_getenv("NVTX_INJECTION64_PATH") != nullptr ? &kNvtx : nullptr;
}

#else

const Tracer* find_nvtx() { return nullptr; }

#endif

// AMD's is preloaded.
const Tracer* find_roctx() {
  static const auto push = reinterpret_cast<int (*)(const char*)>(::dlsym(RTLD_DEFAULT, "roctxRangePushA"));
  static const auto pop = reinterpret_cast<int (*)()>(::dlsym(RTLD_DEFAULT, "roctxRangePop"));
  static constexpr Tracer kRoctx{[](const char* name) { push(name); }, [] { pop(); }};
  return push != nullptr && pop != nullptr ? &kRoctx : nullptr;
}

}  // namespace

const Tracer* find_tracer() {
  const Tracer* nvtx = find_nvtx();
  return nvtx != nullptr ? nvtx : find_roctx();
}

}  // namespace tutti::gpu
