// Starts the processes of a job and judges how they end.
#include "support/job.hpp"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <optional>
#include <thread>

#include "base/immovable.hpp"
#include "support/board.hpp"
#include "support/namespaces.hpp"

namespace tutti::test {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr const char* kJobVariable = "HARNESS_JOB";
constexpr const char* kProcessVariable = "HARNESS_PROCESS";
// After one process fails, the others get this long to say what they saw.
constexpr Seconds kGrace(0.2);
constexpr std::size_t kReportedLogBytes = 12'000;

std::optional<double> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? std::nullopt : std::optional(std::stod(text));
}

const testing::TestInfo& current_test() { return *testing::UnitTest::GetInstance()->current_test_info(); }

// Counts from 0 in each run of a test.
int next_job_number() {
  static std::pair<const testing::TestInfo*, testing::TimeInMillis> last_run;
  static int number = 0;
  const std::pair this_run(&current_test(), current_test().result()->start_timestamp());
  number = std::exchange(last_run, this_run) == this_run ? number + 1 : 0;
  return number;
}

// Moves a descriptor above the numbers that children inherit, so that placing one there overwrites no other.
Descriptor lifted(int number) {
  const Descriptor low(number);
  Descriptor high(low ? ::fcntl(low.get(), F_DUPFD_CLOEXEC, kInheritedEnd) : -1);
  if (!high) fail_errno("cannot open a descriptor for the job");
  return high;
}

Descriptor memory_file(std::size_t bytes) {
  Descriptor file = lifted(::memfd_create("harness", MFD_CLOEXEC));
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_SETFL, O_APPEND) != 0) {
    fail_errno("cannot make a file of {} bytes", bytes);
  }
  return file;
}

struct Shared {
  Shared() {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_errno("socketpair");
    queue_input = lifted(ends[0]);
    queue_output = lifted(ends[1]);
  }

  Descriptor board_file = memory_file(sizeof(Board));
  std::shared_ptr<Board> board = map_board(board_file.get());
  Descriptor queue_input;
  Descriptor queue_output;
};

constexpr const char* kQueuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS";
const bool kTesterSetsQueues = std::getenv(kQueuesVariable) != nullptr;

std::vector<std::string> child_environment(const Job& job, int number, int process) {
  Environment all = job.mode == Mode::processes && !job.rank_environments.empty()
                        ? job.rank_environments.at(process)
                        : Environment();
  all.insert(job.environment.begin(), job.environment.end());
  // A rank with a process of its own needs no more than CUDA's default, with which a context starts sooner.
  if (job.mode == Mode::processes && !kTesterSetsQueues && !all.contains("NCCL_SHM_USE_CUDA_MEMCPY"))
    all.emplace(kQueuesVariable, "8");
  all[kJobVariable] = std::to_string(number);
  all[kProcessVariable] = std::to_string(process);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text(*entry);
    const std::size_t equals = text.find('=');
    // A child must not repeat, shard or write reports.
    if (!text.starts_with("GTEST_")) all.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  std::vector<std::string> entries;
  for (const auto& [name, value] : all) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::transform(strings.begin(), strings.end(), pointers.begin(), [](auto& text) { return text.data(); });
  return pointers;
}

class Child : Immovable {
 public:
  Child(std::vector<std::string> environment, const Shared& shared) {
    std::vector<std::string> arguments = {
        testing::internal::GetArgvs().front(), "--gtest_brief=1", "--gtest_also_run_disabled_tests",
        fmt::format("--gtest_filter={}.{}", current_test().test_suite_name(), current_test().name())};
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, log_.get(), STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, log_.get(), STDERR_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, shared.board_file.get(), kBoardDescriptor);
    ::posix_spawn_file_actions_adddup2(&actions, shared.queue_input.get(), kQueueInput);
    ::posix_spawn_file_actions_adddup2(&actions, shared.queue_output.get(), kQueueOutput);
    const int error = ::posix_spawn(&id_, "/proc/self/exe", &actions, nullptr, pointers_to(arguments).data(),
                                    pointers_to(environment).data());
    ::posix_spawn_file_actions_destroy(&actions);
    errno = error;
    if (error != 0) fail_errno("cannot start a rank");
  }

  ~Child() {
    if (exited_) return;
    ::kill(id_, SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }

  void poll() { exited_ = exited_ || ::waitpid(id_, &status_, WNOHANG) == id_; }
  [[nodiscard]] bool exited() const { return exited_; }
  [[nodiscard]] bool passed() const { return exited_ && status_ == 0; }
  [[nodiscard]] std::string log() const { return contents_of(log_.get()); }

  [[nodiscard]] std::string state() const {
    if (!exited_) return "was still running";
    if (WIFSIGNALED(status_)) return fmt::format("was killed by signal {}", WTERMSIG(status_));
    return fmt::format("exited with status {}", WEXITSTATUS(status_));
  }

 private:
  Descriptor log_ = memory_file(0);
  pid_t id_ = 0;
  int status_ = 0;
  bool exited_ = false;
};

// Returns why the job failed, or nothing.
std::string supervise(std::deque<Child>& children, Board& board, Seconds deadline) {
  auto end = Clock::now() + deadline;
  std::string cause;
  while (Clock::now() < end) {
    bool running = false;
    for (std::size_t process = 0; process < children.size(); ++process) {
      Child& child = children[process];
      Board::Seat& seat = board.seats.at(process);
      child.poll();
      seat.exited = child.exited();
      // A child that never came to its job has proved nothing.
      if (seat.dying || (child.passed() && seat.left)) continue;
      running = running || !child.exited();
      if (child.exited() && cause.empty()) {
        cause = fmt::format("process {} failed", process);
        end = Clock::now() + kGrace;
      }
    }
    if (!running) return cause;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return cause.empty() ? fmt::format("the job passed its deadline of {} s", deadline.count()) : cause;
}

// A sanitizer names the fault first, and its stacks may be longer than the excerpt.
std::string excerpt_of(const std::string& log) {
  const std::size_t end = log.size() - std::min(log.size(), kReportedLogBytes);
  const std::size_t fault = log.find("Sanitizer: ");
  return log.substr(fault == std::string::npos ? end : std::min(end, log.rfind('\n', fault) + 1),
                    kReportedLogBytes);
}

std::string report(const Job& job, const std::deque<Child>& children, const Board& board) {
  std::string text;
  for (int worker = 0; worker < worker_count(job); ++worker) {
    text += fmt::format("rank {} was at: {}\n", worker, board.seats.at(worker).activity.data());
  }
  for (std::size_t process = 0; process < children.size(); ++process) {
    text += fmt::format("--- process {} {}\n{}", process, children[process].state(),
                        excerpt_of(children[process].log()));
  }
  return text;
}

Outcome run_as_parent(const Job& job, int number) {
  const Shared shared;
  std::deque<Child> children;
  for (int process = 0; process < (job.mode == Mode::processes ? job.ranks : 1); ++process) {
    children.emplace_back(child_environment(job, number, process), shared);
  }
  const Seconds deadline(number_in("HARNESS_DEADLINE").value_or(job.deadline_seconds));
  Outcome outcome{.failure = supervise(children, *shared.board, deadline)};
  if (!outcome.failure.empty()) outcome.failure += "\n" + report(job, children, *shared.board);
  for (const Child& child : children) outcome.logs.push_back(child.log());
  if (outcome.failure.empty() && number_in("HARNESS_VERBOSE").value_or(0) != 0) {
    for (const std::string& log : outcome.logs) fmt::print("{}", log);
  }
  return outcome;
}

[[noreturn]] void run_as_child(const Job& job, const Body& body, int process) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  enter_namespace();
  for (int number = kBoardDescriptor; number < kInheritedEnd; ++number) ::fcntl(number, F_SETFD, FD_CLOEXEC);
  run_workers(job, body, *map_board(kBoardDescriptor), process);
  // Not _exit: static destructors and the sanitizers' last checks are part of the test.
  std::exit(0);
}

}  // namespace

bool is_child() { return number_in(kProcessVariable).has_value(); }

bool Outcome::logged(std::string_view text) const {
  return std::any_of(logs.begin(), logs.end(),
                     [&](const std::string& log) { return log.find(text) != std::string::npos; });
}

Outcome attempt(const Job& job, const Body& body) {
  if (job.ranks < 1 || job.ranks > Board::kSeats) {
    fail(Status::invalid_argument, "a job has 1 to {} ranks, not {}", Board::kSeats, job.ranks);
  }
  set_test_defaults();
  const int number = next_job_number();
  if (const auto process = number_in(kProcessVariable)) {
    // What the test expects of its earlier jobs fails here, and must not get into the log.
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    if (number_in(kJobVariable) == number) run_as_child(job, body, static_cast<int>(*process));
    return {};
  }
  if (job.mode != Mode::processes && number_in("HARNESS_INLINE").value_or(0) != 0) {
    set_variables(job.environment);
    run_workers(job, body, *Shared().board, 0);
    return {};
  }
  return run_as_parent(job, number);
}

Outcome run(const Job& job, const Body& body) {
  Outcome outcome = attempt(job, body);
  if (!outcome.failure.empty()) ADD_FAILURE() << outcome.failure;
  return outcome;
}

void set_variables(const Environment& environment) {
  for (const auto& [name, value] : environment) ::setenv(name.c_str(), value.c_str(), 1);
}

void set_test_defaults() {
  // Streams that share a hardware queue run one after another, and ranks wait for each other.
  ::setenv(kQueuesVariable, "32", 0);
  ::setenv("GPU_MAX_HW_QUEUES", "32", 0);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  // The failures of tests would push out those of the user's own jobs.
  ::setenv("TUTTI_FAILURE_FOLDER", "none", 0);
  if (kSanitizers.find("thread") != std::string_view::npos) ::setenv("TUTTI_CPU_BLOCK_THREADS", "3", 0);
}

}  // namespace tutti::test
