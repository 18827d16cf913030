// Shows each call as a range in AMD's profiler. This file is part of libtutti.so.
#include <dlfcn.h>

#include "api/tracer.hpp"

namespace tutti {
namespace {

int (*roctx_push)(const char*) = nullptr;
int (*roctx_pop)() = nullptr;

constexpr api::Tracer kRoctx{[](const char* name) { roctx_push(name); }, [] { roctx_pop(); }};

// The profiler is preloaded, so it is there before this library. Without it, a call pays for one test of a
// pointer.
__attribute__((constructor)) void find_profiler() {
  roctx_push = reinterpret_cast<decltype(roctx_push)>(dlsym(RTLD_DEFAULT, "roctxRangePushA"));
  roctx_pop = reinterpret_cast<decltype(roctx_pop)>(dlsym(RTLD_DEFAULT, "roctxRangePop"));
  if (roctx_push != nullptr && roctx_pop != nullptr) api::set_tracer(&kRoctx);
}

}  // namespace
}  // namespace tutti
