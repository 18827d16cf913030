#include "cli/tune/target.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "base/error.hpp"
#include "cli/output.hpp"

namespace tutti::cli::tune {

Target::Target(std::string path) : path_(std::move(path)) {
  if (path_.empty()) fail(Status::invalid_argument, "the file's name is empty");
  // A symbolic link stays one.
  if (std::array<char, PATH_MAX> real{}; ::realpath(path_.c_str(), real.data()) != nullptr)
    path_ = real.data();
  static_cast<void>(read());
  const std::string folder = path_.substr(0, path_.rfind('/') + 1) + ".";
  if (::access(folder.c_str(), W_OK) != 0) fail_errno("cannot write {}", path_);
}

schedule::TuneFile Target::read() const {
  struct stat file {};
  if (::stat(path_.c_str(), &file) != 0 || (S_ISREG(file.st_mode) && file.st_size == 0)) return {};
  try {
    return schedule::read_tune_file(path_);
  } catch (const Error& error) {
    fail(Status::invalid_usage, "{} is no tune file of this release, so it is left alone: {}", path_,
         error.what());
  }
}

void Target::add(const schedule::TuneFile& jobs) const {
  schedule::TuneFile all = jobs;
  all.merge(read());
  const std::string draft = fmt::format("{}.{}", path_, ::getpid());
  try {
    Output(draft).write(schedule::format_tune_file(all));
    if (std::rename(draft.c_str(), path_.c_str()) != 0) fail_errno("cannot write {}", path_);
  } catch (const Error&) {
    ::unlink(draft.c_str());
    throw;
  }
}

}  // namespace tutti::cli::tune
