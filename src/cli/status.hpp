// `tutti status`: what the communicators of a running process do.
#pragma once

namespace tutti::cli {

struct StatusOptions {
  int pid = 0;
  bool json = false;
};

int status(const StatusOptions& options);

}  // namespace tutti::cli
