#include "cli/paths.hpp"

#include <array>
#include <climits>
#include <cstdlib>

#include "base/error.hpp"

namespace tutti::cli {
namespace {

std::string resolve(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  if (::realpath(path.c_str(), resolved.data()) == nullptr) fail_errno("cannot find {}", path);
  return resolved.data();
}

}  // namespace

std::string program_path() { return resolve("/proc/self/exe"); }

std::string drop_in_folder() {
  const std::string program = program_path();
  return resolve(program.substr(0, program.rfind('/')) + "/../lib/tutti");
}

}  // namespace tutti::cli
