// A child process and all that it starts.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "base/immovable.hpp"
#include "cli/environment.hpp"

namespace tutti::cli {

using Command = std::vector<std::string>;

// A command that could not be started.
class StartError : public Error {
 public:
  StartError(const std::string& program, int error_number);

  // As in a shell: 127 if the program was not found, else 126.
  [[nodiscard]] int exit_status() const { return exit_status_; }

 private:
  int exit_status_;
};

// How a process ended.
struct Ending {
  int status = 0;  // as in a shell: 128 plus the signal, if one ended it
  std::string text;
};

// The command leads a process group, which outlives neither this object nor this process, even if this
// process is killed. Only a process with one thread may make one.
class Process : Immovable {
 public:
  Process(const Command& command, const Environment& environment);
  ~Process();

  // Collects whatever has ended, without waiting.
  void poll();
  // Signals the whole group.
  void signal(int number) const;

  // The command's own, as of the last poll.
  [[nodiscard]] const std::optional<Ending>& ending() const { return ending_; }
  // Whether the rest of the group has ended too.
  [[nodiscard]] bool gone() const { return gone_; }

 private:
  void collect(int wait_options);
  void end();

  pid_t leader_ = -1;
  pid_t keeper_ = -1;
  std::optional<Ending> ending_;
  bool gone_ = false;
};

// Turns this process into the command.
[[noreturn]] void become(const Command& command, const Environment& environment);

}  // namespace tutti::cli
