#include "gpu/loader.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <mutex>
#include <string>

#include "base/error.hpp"
#include "base/log.hpp"
#include "gpu/module.hpp"

namespace tutti::gpu {
namespace {

// The folder of the library or program that this code is linked into.
std::string own_folder() {
  Dl_info info{};
  const bool in_library = dladdr(reinterpret_cast<void*>(&own_folder), &info) != 0 &&
                          std::string_view(info.dli_fname).find(".so") != std::string_view::npos;
  std::array<char, PATH_MAX> path{};
  if (realpath(in_library ? info.dli_fname : "/proc/self/exe", path.data()) == nullptr) {
    fail_errno("cannot find the folder of the back ends");
  }
  const std::string_view file = path.data();
  return std::string(file.substr(0, file.rfind('/')));
}

Backend& open_module(Vendor vendor) {
  const std::string file = fmt::format("libtutti_{}.so", name_of(vendor));
  const std::string folder = own_folder();
  for (const char* place : {"tutti", "../lib/tutti"}) {
    const std::string path = fmt::format("{}/{}/{}", folder, place, file);
    if (access(path.c_str(), F_OK) != 0) continue;
    void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    void* entry = module != nullptr ? dlsym(module, "tutti_open_backend") : nullptr;
    if (entry == nullptr) fail(Status::system_error, "{}", dlerror());  // NOLINT(concurrency-mt-unsafe)
    return *reinterpret_cast<decltype(&tutti_open_backend)>(entry)(TUTTI_VERSION_TEXT);
  }
  fail(Status::system_error, "{} is not installed beside {}", file, folder);
}

// A module is tried once.
struct Attempt {
  std::once_flag once;
  Backend* backend = nullptr;
  std::string failure;
};

}  // namespace

std::string_view name_of(Vendor vendor) {
  return vendor == Vendor::cuda ? "cuda" : vendor == Vendor::hip ? "hip" : "cpu";
}

Backend& load_backend(Vendor vendor) {
  if (vendor == Vendor::cpu) return cpu_backend();
  static auto& attempts = *new std::array<Attempt, 2>;
  Attempt& attempt = attempts[vendor == Vendor::cuda ? 0 : 1];
  std::call_once(attempt.once, [&] {
    try {
      attempt.backend = &open_module(vendor);
    } catch (const Error& error) {
      attempt.failure = error.what();
    }
  });
  if (attempt.backend == nullptr) {
    fail(Status::device_error, "the {} back end is not usable: {}", name_of(vendor), attempt.failure);
  }
  return *attempt.backend;
}

Backend& choose_backend(std::optional<Vendor> demanded, Vendor preferred) {
  if (demanded) return load_backend(*demanded);
  std::string reasons;
  for (const Vendor vendor : {preferred, preferred == Vendor::cuda ? Vendor::hip : Vendor::cuda}) {
    try {
      return load_backend(vendor);
    } catch (const Error& error) {
      reasons += fmt::format("; {}", error.what());
    }
  }
  static std::once_flag logged;
  std::call_once(logged, [&] { log::warn("Falling back to CPU ranks{}", reasons); });
  return cpu_backend();
}

}  // namespace tutti::gpu
