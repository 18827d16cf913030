#include "cli/paths.hpp"

#include <array>
#include <climits>
#include <cstdlib>

#include "base/error.hpp"
#include "gpu/folder.hpp"

namespace tutti::cli {

std::string program_path() {
  std::array<char, PATH_MAX> path{};
  if (::realpath("/proc/self/exe", path.data()) == nullptr) fail_errno("cannot find this program's file");
  return path.data();
}

std::string drop_in_folder() { return gpu::module_folder(); }

std::string measured_library() { return drop_in_folder() + "/libnccl.so.2"; }

}  // namespace tutti::cli
