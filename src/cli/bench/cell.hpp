// A cell is one line of the table: one call, with all its arguments, on a number of ranks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "abi/types.hpp"

namespace tutti::cli {

enum class Work : std::uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  broadcast,
  all_to_all,  // grouped sends and receives
  reduce,
  gather,
  scatter,
  sendrecv,   // each rank to the next
  send,       // the root to the next rank
  put,        // the same as a put with its signal, for which that rank waits
  ping_pong,  // a put to the next rank, which puts what it got back into the root's window
};

struct WorkTraits {
  const char* name;
  bool reduces = false;
  bool rooted = false;
  bool wide_input = false;  // the buffer holds `count` elements for each rank
  bool wide_output = false;
  bool has_in_place = true;
  bool needs_windows = false;
  int legs = 1;  // calls that follow each other, of which the time of one is reported
};

// In the order of Work.
inline constexpr std::array<WorkTraits, 12> kWorks{{
    {.name = "all_reduce", .reduces = true},
    {.name = "all_gather", .wide_output = true},
    {.name = "reduce_scatter", .reduces = true, .wide_input = true},
    {.name = "broadcast", .rooted = true},
    {.name = "all_to_all", .wide_input = true, .wide_output = true, .has_in_place = false},
    {.name = "reduce", .reduces = true, .rooted = true},
    {.name = "gather", .rooted = true, .wide_output = true},
    {.name = "scatter", .rooted = true, .wide_input = true},
    {.name = "sendrecv", .has_in_place = false},
    {.name = "send", .rooted = true, .has_in_place = false},
    {.name = "put", .rooted = true, .has_in_place = false, .needs_windows = true},
    {.name = "ping_pong", .rooted = true, .has_in_place = false, .needs_windows = true, .legs = 2},
}};

// A run of a rank's output, and the run of input that it comes from. Positions are in elements.
struct Segment {
  static constexpr int kAllRanks = -1;

  std::size_t output = 0;
  int source = kAllRanks;  // a rank, or the reduction over all
  std::size_t input = 0;
};

struct Cell {
  Work work = Work::all_reduce;
  DataType type = DataType::float32;
  Operator op = Operator::sum;
  bool in_place = false;
  int ranks = 1;
  int root = 0;
  std::size_t count = 0;  // as the call takes it

  bool operator==(const Cell&) const = default;

  [[nodiscard]] const WorkTraits& traits() const { return kWorks.at(static_cast<std::size_t>(work)); }
  [[nodiscard]] std::size_t input_count() const { return traits().wide_input ? count * ranks : count; }
  [[nodiscard]] std::size_t output_count() const { return traits().wide_output ? count * ranks : count; }
  // The larger of a rank's two buffers.
  [[nodiscard]] std::size_t bytes() const;
  // Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
  [[nodiscard]] double bus_factor() const;
  // What `rank` must hold afterwards. Each segment has `count` elements.
  [[nodiscard]] std::vector<Segment> result_of(int rank) const;
};

}  // namespace tutti::cli
