// The memory that the bench shares with its workers: their orders, their meeting place and their results.
// Both sides are the same program.
#pragma once

#include <array>
#include <atomic>
#include <climits>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"
#include "cli/bench/cell.hpp"
#include "cli/bench/method.hpp"
#include "nccl.h"

namespace tutti::cli {

inline constexpr std::size_t kMaxCells = 4096;
inline constexpr int kMaxLocalRanks = 1024;

// A string with no pointer in it. It drops what does not fit.
class Text {
 public:
  void assign(std::string_view text) { letters_.at(text.copy(letters_.data(), letters_.size() - 1)) = '\0'; }
  [[nodiscard]] const char* get() const { return letters_.data(); }

 private:
  std::array<char, PATH_MAX> letters_{};
};

// What the ranks are doing, for the report of a hang or a crash.
enum class Phase { init, lone_call, capture, batches, teardown };

struct Board {
  // Written before the workers start.
  Text library;
  Method method;
  int ranks = 0;
  int local_rank = -1;  // not negative if a launcher started the ranks, each with a board of its own
  std::size_t cell_count = 0;
  std::array<Cell, kMaxCells> cells{};

  // Between the ranks.
  ncclUniqueId id{};
  std::atomic<int> arrivals = 0;
  std::atomic<unsigned> round = 0;
  std::array<Sample, kMaxLocalRanks> offers{};

  // Written by one rank, which then publishes them through `started` or `finished`.
  Text backend;
  int hosts = 0;
  Text device;
  int devices = 0;
  bool graphs = false;
  int version = 0;
  double start_seconds = 0;  // from init to the first result
  std::array<Sample, kMaxCells> results{};
  std::atomic<bool> started = false;
  std::atomic<std::size_t> finished = 0;

  std::atomic<Phase> phase = Phase::init;

  // Written by the first rank to set `failed`, and read once it has ended.
  std::atomic<bool> failed = false;
  Text failure;
};

class SharedBoard : Immovable {
 public:
  // A new board, whose descriptor child processes inherit.
  SharedBoard();
  explicit SharedBoard(Descriptor inherited);
  ~SharedBoard();

  [[nodiscard]] int descriptor() const { return file_.get(); }
  Board& operator*() const { return *board_; }
  Board* operator->() const { return board_; }

 private:
  Descriptor file_;
  Board* board_;
};

}  // namespace tutti::cli
