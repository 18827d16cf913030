#include "gpu/loader.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "gpu/folder.hpp"
#include "gpu/module.hpp"

namespace tutti::gpu {
namespace {

// Each major version of ROCm has an ABI of its own, and so a module.
constexpr int kOldestRocm = 5;
constexpr int kNewestRocm = 15;

bool is_loaded(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr && dlclose(handle) == 0;
}

// In order of preference.
std::vector<std::string> module_files(Vendor vendor) {
  if (vendor == Vendor::cuda) return {"libtutti_cuda.so"};
  std::vector<std::string> files;
  for (int major = kNewestRocm; major >= kOldestRocm; --major) {
    files.push_back(fmt::format("libtutti_hip{}.so", major));
    // The program's streams and buffers mean nothing to another runtime than its own.
    if (is_loaded(fmt::format("libamdhip64.so.{}", major))) return {files.back()};
  }
  files.emplace_back("libtutti_hip.so");  // on HIP's NVIDIA platform, which has no ROCm
  return files;
}

Backend& open_module(Vendor vendor) {
  const std::string folder = module_folder();
  const std::vector<std::string> files = module_files(vendor);
  std::vector<std::string> failures;
  for (const std::string& file : files) {
    const std::string path = fmt::format("{}/{}", folder, file);
    if (access(path.c_str(), F_OK) != 0) continue;
    void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (void* entry = module != nullptr ? dlsym(module, "tutti_open_backend") : nullptr) {
      return *reinterpret_cast<decltype(&tutti_open_backend)>(entry)(TUTTI_VERSION_TEXT);
    }
    failures.emplace_back(dlerror());  // NOLINT(concurrency-mt-unsafe)
  }
  if (!failures.empty()) fail(Status::system_error, "{}", text::join(failures, "; "));
  fail(Status::system_error, "{} is not installed in {}", files.size() == 1 ? files[0] : "libtutti_hip*.so",
       folder);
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

std::optional<Vendor> vendor_of(BackendChoice choice) {
  switch (choice) {
    case BackendChoice::cpu:
      return Vendor::cpu;
    case BackendChoice::cuda:
      return Vendor::cuda;
    case BackendChoice::hip:
      return Vendor::hip;
    case BackendChoice::automatic:
      break;
  }
  return std::nullopt;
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
