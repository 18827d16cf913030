// Runs the ranks of a test as threads or as processes.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <set>

#include "bootstrap/mesh.hpp"

namespace tutti::bootstrap {

using namespace std::chrono_literals;

enum class Layout { threads, threads_on_hosts, processes, processes_on_hosts };

Settings loopback_settings();

class Rank {
 public:
  struct Shared {
    UniqueId id{};
    std::atomic<int> arrivals = 0;
  };

  Rank(int own_rank, int ranks, Layout layout, Shared& shared);

  // A barrier of all ranks, outside the code under test.
  void meet();
  // Lets the others pass the next barrier, without waiting for them.
  void arrive();
  // At all barriers so far.
  [[nodiscard]] int arrivals() const { return shared_.arrivals; }
  // Rank 0 makes it.
  UniqueId share_id();
  [[nodiscard]] std::unique_ptr<Mesh> join(const UniqueId& id) const;
  std::unique_ptr<Mesh> join() { return join(share_id()); }

  int rank;
  int size;
  Settings settings = loopback_settings();

 private:
  Shared& shared_;
  int meetings_ = 0;
};

// A process may end by SIGKILL or exit_now. One that has stopped itself is killed after the others end.
void run_ranks(Layout layout, int size, const std::function<void(Rank&)>& body);
// Without destroying anything.
[[noreturn]] void exit_now();

// Collects what handlers report. It must outlive the mesh.
class Witness {
 public:
  void listen(Mesh& mesh);
  // Waits for as many. They read "3 died" or "3 says hello", in order of arrival.
  std::vector<std::string> events(std::size_t count);

 private:
  std::mutex mutex_;
  std::vector<std::string> events_;
};

bool eventually(const std::function<bool()>& condition);
Bytes to_bytes(std::string_view text);
std::string to_text(const Bytes& bytes);
int count_entries(const char* folder);

// That `action` throws `status` with all of `words` in its text.
testing::AssertionResult fails(const std::function<void()>& action, Status status,
                               const std::vector<std::string>& words);

}  // namespace tutti::bootstrap
