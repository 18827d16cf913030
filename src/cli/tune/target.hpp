// The file that a run of `tutti tune` adds to.
#pragma once

#include <string>

#include "schedule/tune_file.hpp"

namespace tutti::cli::tune {

class Target {
 public:
  // Throws if the file cannot be written, or holds anything but switch points.
  explicit Target(std::string path);

  // Keeps the file's other jobs. A job that starts meanwhile reads all of the old file or all of the new.
  void add(const schedule::TuneFile& jobs) const;

 private:
  [[nodiscard]] schedule::TuneFile read() const;

  std::string path_;
};

}  // namespace tutti::cli::tune
