// Runs a body on several ranks, in child processes, so that a crash or a hang fails one test and no more.
//
// A child is this program started again on the current test alone. It runs the test up to the job, then the
// body, and exits. So the body may capture anything that the test computes the same way each time. In a child
// a test's earlier jobs do not run and give an empty outcome: do not ASSERT on one if another job follows.
//
// In a body, the first failed expectation or uncaught exception ends the job without unwinding, since a
// destructor might wait for a kernel that will never finish.
//
// For debugging, HARNESS_VERBOSE=1 prints the logs of jobs that pass, HARNESS_DEADLINE=seconds replaces every
// deadline, and HARNESS_INLINE=1 runs a job of one process in the test's own.
#pragma once

#include <csignal>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/descriptor.hpp"

namespace tutti::test {

inline constexpr std::string_view kSanitizers = TUTTI_TEST_SANITIZERS;
inline constexpr bool kSanitized = !kSanitizers.empty();

using Environment = std::map<std::string, std::string>;

enum class Mode {
  threads,     // one process, a thread for each rank
  processes,   // a process for each rank
  one_thread,  // one thread drives every rank
};

struct Job {
  int ranks = 2;
  Mode mode = Mode::threads;
  Environment environment;
  // By rank, or empty. Ranks that share a process get theirs only while Team makes their communicator.
  std::vector<Environment> rank_environments;
  double deadline_seconds = 120;
};

struct Outcome {
  std::string failure;            // empty if every rank passed
  std::vector<std::string> logs;  // stdout and stderr, by process

  [[nodiscard]] bool logged(std::string_view text) const;
};

struct Board;

// One thread of a job: a rank, or all of them in Mode::one_thread.
class Worker {
 public:
  Worker(const Job& job, Board& board, int index) : job_(job), board_(board), index_(index) {}

  [[nodiscard]] const Job& job() const { return job_; }
  // The first rank that this worker drives.
  [[nodiscard]] int rank() const { return index_; }
  [[nodiscard]] int rank_count() const { return job_.mode == Mode::one_thread ? job_.ranks : 1; }

  // Waits for every worker that has neither returned nor died.
  void barrier();

  // Gives every worker the value of the one that drives `root`.
  template <class Value>
  Value broadcast(Value value, int root = 0) {
    static_assert(std::is_trivially_copyable_v<Value> && sizeof(Value) <= kMessageBytes);
    broadcast_bytes(&value, sizeof value, root);
    return value;
  }

  // The job has one queue of descriptors.
  static void send_descriptor(const Descriptor& descriptor);
  static Descriptor receive_descriptor();

  // What a report of a failure, a crash or a hang says that this worker was doing.
  void note(std::string_view activity);
  // What this process has written so far.
  [[nodiscard]] static std::string log();

  // Raises a signal that kills or stops this process. The job does not count that as a failure.
  [[noreturn]] void die(int signal = SIGKILL);
  // In Mode::processes.
  void await_exit(int rank) const;

  static constexpr std::size_t kMessageBytes = 256;

 private:
  void broadcast_bytes(void* bytes, std::size_t size, int root);

  const Job& job_;
  Board& board_;
  int index_;
};

using Body = std::function<void(Worker&)>;

// Fails the current test if the job fails.
Outcome run(const Job& job, const Body& body);
// Leaves the verdict to the caller.
Outcome attempt(const Job& job, const Body& body);

// Sets variables in this process.
void set_variables(const Environment& environment);
// Sets what every test needs before a vendor's runtime starts.
void set_test_defaults();

}  // namespace tutti::test
