#include "cli/process.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <tuple>

#include "base/descriptor.hpp"
#include "base/thread.hpp"

namespace tutti::cli {
namespace {

std::string describe_start_error(const std::string& program, int error_number) {
  if (error_number == ENOENT) return fmt::format("{}: command not found", program);
  return fmt::format("cannot run {}: {}", program, std::generic_category().message(error_number));
}

Ending ending_of(int wait_status) {
  if (WIFEXITED(wait_status)) {
    return {WEXITSTATUS(wait_status), fmt::format("exited with status {}", WEXITSTATUS(wait_status))};
  }
  const int number = WTERMSIG(wait_status);
  const char* name = ::strsignal(number);  // NOLINT(concurrency-mt-unsafe): one thread
  return {128 + number, fmt::format("was ended by signal {} ({})", number, name)};
}

// Returns only on failure, with the error's number.
int execute(Command command, const Environment& environment) {
  for (const auto& [name, value] : environment) {
    if (::setenv(name.c_str(), value.c_str(), 1) != 0) return errno;  // NOLINT(concurrency-mt-unsafe)
  }
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  ::execvp(words.front(), words.data());
  return errno;
}

[[noreturn]] void lead(pid_t parent, const Command& command, const Environment& environment, int line) {
  // A session rather than a background group, which would be stopped when it read the terminal.
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // The program must not start children before a keeper watches them.
  char go = 0;
  if (::getppid() != parent || ::read(line, &go, 1) != 1) ::_exit(EXIT_FAILURE);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  const int error_number = execute(command, environment);
  std::ignore = ::write(line, &error_number, sizeof error_number);
  ::_exit(EXIT_FAILURE);
}

// The kernel tells only direct children of a parent's death, so one of them stays to end the group.
[[noreturn]] void keep(pid_t parent, pid_t group) {
  ::setsid();
  ::prctl(PR_SET_NAME, "rank-keeper");
  ::prctl(PR_SET_PDEATHSIG, SIGHUP);
  sigset_t hangup;
  sigemptyset(&hangup);
  sigaddset(&hangup, SIGHUP);
  while (::getppid() == parent) ::sigwaitinfo(&hangup, nullptr);
  ::kill(-group, SIGKILL);
  ::_exit(EXIT_SUCCESS);
}

pid_t start_keeper(pid_t group) {
  const pid_t self = ::getpid();
  const SignalsBlocked blocked;
  const pid_t keeper = ::fork();
  if (keeper == 0) keep(self, group);
  return keeper;
}

}  // namespace

StartError::StartError(const std::string& program, int error_number)
    : Error(Status::system_error, describe_start_error(program, error_number)),
      exit_status_(error_number == ENOENT ? 127 : 126) {}

Process::Process(const Command& command, const Environment& environment) {
  // Orphans of the group become children of this process, so waitpid can tell when the group is empty.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::ignore = std::signal(SIGCHLD, SIG_DFL);

  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail_errno("cannot make a pair of sockets");
  const Descriptor line(ends[0]);
  {
    const Descriptor theirs(ends[1]);
    const pid_t self = ::getpid();
    leader_ = ::fork();
    if (leader_ < 0) fail_errno("cannot start {}", command.front());
    if (leader_ == 0) lead(self, command, environment, theirs.get());
  }
  keeper_ = start_keeper(leader_);
  int error_number = keeper_ > 0 ? 0 : errno;
  if (keeper_ > 0) ::send(line.get(), "", 1, MSG_NOSIGNAL);
  ::shutdown(line.get(), SHUT_WR);
  // The leader answers only if it cannot execute the program.
  std::ignore = ::read(line.get(), &error_number, sizeof error_number);
  if (error_number == 0) return;
  end();
  throw StartError(command.front(), error_number);
}

Process::~Process() { end(); }

void Process::poll() { collect(WNOHANG); }

void Process::signal(int number) const {
  if (!gone_) ::kill(-leader_, number);
}

void Process::end() {
  signal(SIGKILL);
  collect(0);
}

void Process::collect(int wait_options) {
  while (!gone_) {
    int status = 0;
    const pid_t ended = ::waitpid(-leader_, &status, wait_options);
    if (ended == 0) return;
    if (ended == leader_) ending_ = ending_of(status);
    gone_ = ended < 0 && errno != EINTR;
  }
  // The group's number may now be given to a stranger.
  if (keeper_ > 0) {
    ::kill(keeper_, SIGKILL);
    ::waitpid(std::exchange(keeper_, -1), nullptr, 0);
  }
}

void become(const Command& command, const Environment& environment) {
  throw StartError(command.front(), execute(command, environment));
}

}  // namespace tutti::cli
