// What one launch does. A program travels as the kernel's argument, so a graph owns its copy and the
// stream's own queue gives back-pressure.
//
//   Preamble, Part[parts], and for each part either (Work [Schedule [Step[]] | Range[]])[calls] or
//   Queue[queues], Transfer[]
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/state.hpp"
#include "abi/types.hpp"

namespace tutti::kernels {

// What every GPU accepts as a kernel's arguments.
inline constexpr std::size_t kGpuProgramBytes = 4000;

// A program may be launched several times with a stream wait in between. Each launch is a pass.
struct Pass {
  bool resumes;
  bool may_yield;
  bool quiet;    // the caller retries at once, so a wait that ends the pass is no stall yet
  bool is_task;  // of a task list, whose other tasks get the block at any long wait
};

// A GPU's kernels speak the same protocols, so the ranks of a call may run different ones. The code around a
// call's own costs it microseconds, and so the common calls have kernels with little else.
enum class Kernel : std::uint8_t {
  latency,  // the fast paths, and what they can leave unfinished
  direct,   // Algorithm::two_shot_simple for calls that are `is_common`, and transfers inside a host
  general,  // any program, and task lists
};

// What a launch's blocks try first. With any but `none`, the latency kernel runs the program, which starts as
// the struct named here.
enum class FastPath : std::uint8_t {
  none,
  ll_single,  // a ShotProgram with one call of one shot, on consecutive channels
  ll_batch,   // any other ShotProgram
  p2p_ll,     // a P2pLLProgram
  p2p_fast,   // a P2pFastProgram
  steps_ll,   // a StepsLLProgram
  moves,      // a MoveProgram
  chores,     // a ChoreProgram
};

struct alignas(8) Preamble {
  std::uint16_t words;  // the size of a GPU's program, in units of 8 bytes
  Pass pass;
  FastPath fast_path;
  bool is_task_list : 1;  // the program is a TaskListProgram
  bool is_wide : 1;       // the blocks each take a whole multiprocessor; never with a fast path
  bool is_direct : 1;     // Kernel::direct has all that the program needs
  Timing timing;

  [[nodiscard]] constexpr Kernel kernel() const {
    return fast_path != FastPath::none ? Kernel::latency : is_direct ? Kernel::direct : Kernel::general;
  }
};
static_assert(sizeof(Preamble) == 24);

// Ranks may group their collectives as they like, so calls can only be fused where all ranks have the same
// ones at hand. A rank proposes that in the call before them, and then launches them in both forms.
enum class Condition : std::uint8_t { always, if_agreed, unless_agreed };

// One rank's share of a launch: `blocks` blocks, which serve the channels from `first_channel` on.
struct Part {
  RankState* state;
  Tally step;                   // what its collectives add to the tally
  Tally checkpoint;             // the same up to the last that can end before the peers begin, if any
  std::uint64_t idle_channels;  // a bit for each that has no block in this launch
  std::uint32_t proposal;       // a hash of the calls that the rank can fuse after its one work, or 0
  std::int32_t rank;
  std::int32_t ranks;
  std::uint32_t work_offset;
  std::uint32_t queue_offset;
  std::uint16_t calls;
  std::uint8_t queues;
  std::uint8_t channels;  // of the communicator
  std::uint8_t first_channel;
  std::uint8_t blocks;
  Condition condition;
  bool has_doorbells;
};
static_assert(sizeof(Part) == 64);

// Counts a call's channels from 0.
constexpr int stripe_of(int channel, int first_channel, int channels) {
  return channel >= first_channel ? channel - first_channel : channel - first_channel + channels;
}

// Folds a value into a hash. For a given hash it is one to one, and so is it for a given value.
constexpr std::uint32_t mix(std::uint32_t hash, std::uint32_t value) {
  const std::uint32_t product = (hash ^ value) * 0x9E3779B1U + 1;
  return product ^ product >> 15;
}

enum class Algorithm : std::uint8_t {
  one_shot_ll,
  two_shot_ll,
  one_shot_simple,  // only on CPUs
  two_shot_simple,  // or zero copy, if every rank offers its buffers
  steps,
};

constexpr bool uses_ll(Algorithm algorithm) { return algorithm <= Algorithm::two_shot_ll; }

// Each rank gets all that it needs straight from the others, so the count is one chunk.
constexpr bool is_one_hop(Algorithm algorithm) {
  return algorithm == Algorithm::one_shot_ll || algorithm == Algorithm::one_shot_simple;
}

// How the chunks' owners reach the other ranks' buffers, if every rank offers its own.
enum class ZeroCopyMode : std::uint8_t {
  never,
  push,  // they read and write them
  pull,  // they only read them, since a process may be stopped in the middle and go on much later
};

// What a collective has an NVSwitch do.
enum class Multicast : std::uint8_t {
  none,
  results,  // one store takes a result to all ranks of the host
  sums,     // that too, and one load returns the sum of their inputs
};

// One collective. Its data is cut into chunks, and each chunk into one share per channel.
struct Work {
  const std::byte* input;
  std::byte* output;
  std::uint64_t bytes;  // of the call's count
  std::uint64_t share_bytes;
  std::uint64_t scalar;     // or its address
  std::uint32_t signature;  // with the hash of the launch's tally, it gives the hash on the wire
  std::int32_t root;
  Collective collective;
  DataType type;
  Operator op;
  Algorithm algorithm;
  std::uint8_t first_channel;
  std::uint8_t channels;
  bool scalar_is_address;
  ZeroCopyMode zero_copy;  // the same on every rank
  Reach input_reach;
  Reach output_reach;
  std::uint16_t size;            // with the schedule or the segments that follow
  std::uint8_t segments;         // of a fused all-reduce
  std::uint8_t slice_shift : 4;  // Algorithm::two_shot_simple fills this power of two less than a slot
  Multicast multicast : 4;       // the same on every rank
};
static_assert(sizeof(Work) == 64);

inline constexpr int kMaxSegments = 128;

// Combines a slice from some links and perhaps from the rank itself, and passes the result on.
struct Step {
  enum Flag : std::uint8_t {
    reads_input = 1,
    reads_partials = 2,  // at Schedule::partials
    writes_output = 4,
    reduces = 8,   // without it the step has one source, and copies it
    partial = 16,  // what it passes on is not yet the result
  };

  std::uint16_t receives;  // a bit per role
  std::uint16_t sends;
  std::uint32_t flags : 8;
  std::uint32_t lag : 24;  // in round r it works on the slices of round r - lag
  std::uint32_t chunk;     // a position; each repeat takes the one before, cyclically
  std::uint32_t repeat;    // 0 pads a route
};
static_assert(sizeof(Step) == 16);

// A bit for each end of a link that the step uses, in the order of schedule_link.
constexpr std::uint32_t sending_ends(const Step& step) { return std::uint32_t{step.sends} << kLinkRoles; }
constexpr std::uint32_t ends_of(const Step& step) { return step.receives | sending_ends(step); }

// Each round runs a route's steps in turn, each on `slices` consecutive slices of its share.
// Channel c follows route c % routes.
struct Schedule {
  const Step* stored;          // the steps in device memory; null if they follow in the program
  const std::int32_t* orders;  // per route, the chunk at each position; null if they are equal
  const std::byte* partials;   // that an earlier call has left, for a local step
  std::uint32_t chunks;
  std::uint32_t slice_bytes;
  std::uint32_t rounds;  // with the longest lag
  std::uint32_t ends;    // ends_of all steps
  std::uint16_t steps;   // per route
  std::uint8_t slices;
  std::uint8_t routes;
  bool wide;  // partial results of a narrow type travel as float32
};
static_assert(sizeof(Schedule) == 48);

enum class Direction : std::uint8_t { send, receive, local };

// The transfers with one peer in one direction, in order. They are spread over up to `stripes` links, and
// stripe l is served by channel (first_channel + l) % channels on both ranks.
struct alignas(8) Queue {
  std::uint32_t first_link;
  std::uint32_t transfer_offset;
  std::int32_t peer;
  std::uint16_t transfers;
  std::uint8_t first_channel;
  std::uint8_t stripes;
  Direction direction;
  bool takes_offers;   // an address from a peer on another host is never followed
  bool shows_buffers;  // to a network, in some of its transfers
};

struct Transfer {
  std::byte* data;
  const std::byte* source;    // of a local transfer
  std::uint64_t label;        // has its size
  std::uint64_t share_bytes;  // per stripe
  std::uint32_t signature;    // as a Work's, if it is part of a collective
  // A receive into the buffer of an earlier send stays just behind that send. If not 0, this is the index of
  // the task list's words that both use: the send's share_bytes, and then how far each of its stripes has
  // come.
  std::uint32_t marks;
  Reach reach;
  std::uint8_t stripes;
  bool ll_only;

  [[nodiscard]] constexpr std::uint64_t bytes() const { return bytes_in(label); }
};
static_assert(sizeof(Transfer) == 48);

// The hash that a transfer puts on the wire.
constexpr std::uint32_t transfer_hash(std::uint64_t label, std::uint32_t signature, Tally before) {
  return collective_in(label) == Collective::send ? 0 : before.hash + signature;
}

inline constexpr int kFastPathRanks = 8;
// Of a share for FastPath::ll_single: a packet for each thread of a GPU's block.
inline constexpr std::uint32_t kSingleShotBytes = 2 << 10;

// The works follow. If there are several, so does a word for each channel, with a bit for each work that uses
// it, and only the last may be a fused all-reduce.
struct ShotProgram {
  Preamble preamble;
  Part part;
  std::uint32_t area_bytes;
  std::byte* arenas[kFastPathRanks];  // by distance from this rank, cyclically
};

// All the transfers of one block.
struct P2pPair {
  struct Half {
    std::byte* data;
    std::uint32_t link;
    std::uint32_t bytes;  // 0 if there is none
    std::uint32_t label;
    std::uint32_t signature;
  };

  Half send;
  Half receive;
  std::uint8_t channel;
  bool is_local;
};

// A P2pPair for each block follows.
struct P2pLLProgram {
  Preamble preamble;
  Part part;
  LinkState* links;
};

// A transfer whose shares are no larger, and fit half a slot, can take FastPath::p2p_fast. Its buffer is
// never offered.
inline constexpr std::uint32_t kP2pFastBytes = 32 << 10;

// The queues follow, and then the one transfer of each.
struct P2pFastProgram {
  Preamble preamble;
  Part part;
  LinkState* links;
  std::uint8_t channels[kMaxChannels];  // by block
};

// Of a slice: four for each thread of a GPU's block. A copy counts 4 bytes as one.
inline constexpr std::uint32_t kStepsLLElements = 1024;
inline constexpr int kStepsLLRoutes = 16;

// The one work follows. Its steps take one round.
struct StepsLLProgram {
  Preamble preamble;
  Part part;
  LinkState* links;
  std::uint32_t ends[kStepsLLRoutes];  // ends_of each route's steps
  std::uint32_t longest_slice;         // on the wire
  std::uint32_t has_proxy;
  // What share_of gives, in 32 bits: how far each chunk moves a share in the count, and further in a buffer.
  std::uint32_t count_stride;
  std::uint32_t input_stride;
  std::uint32_t output_stride;
};

struct WordMove {
  std::uint64_t* to;
  const std::uint64_t* from;
  // With `results`, `to` is a multicast address. With `sums`, `from` is one, of four float32.
  Multicast multicast;
};

// Tries the paths to the peers. It needs no communicator, so its part is empty.
struct MoveProgram {
  Preamble preamble;
  Part part;
  WordMove moves[kMaxPeers];  // null after the last
};

// A copy that the host asks for, in pinned memory. The host sets `bytes` last, and the kernel clears it.
struct Chore {
  std::uint64_t bytes;
  std::uint64_t to;
  std::uint64_t from;
};

// Holds a stream, and does chores meanwhile: its one block writes the number of a command into `word`, and
// ends when the host has cleared that. Its part is empty.
struct ChoreProgram {
  Preamble preamble;
  Part part;
  std::uint64_t* word;
  std::uint64_t command;
  Chore* chore;
};

// Task lists.
//
// The calls of a group must not block each other, whatever their number. Where one program cannot ensure
// that, they are cut into tasks, each an ordinary program of one part, which lie in pinned host memory. Tasks
// that must run in order form a strand. A block takes turns between its strands until all have ended.

struct Task {
  const std::byte* program;
  std::uint32_t first_wait;
  std::uint16_t words;  // of the program
  std::uint32_t waits;
};

// A task begins only when the progress in this word has come so far.
struct TaskWait {
  std::uint32_t word;
  std::uint32_t progress;
};

// One channel of a strand. Its progress counts each beginning and each end of a task.
struct Strand {
  std::uint32_t word;
  std::uint32_t first_task;
  std::uint32_t tasks;
  std::uint8_t block;  // in the tasks' programs
  bool is_last;        // it runs after all the strands before it
};

inline constexpr int kMaxTaskBlocks = 256;

struct TaskListProgram {
  Preamble preamble;
  // The first words count each block's runs of the list. The others bear the parity of the run that wrote
  // them, so a graph can replay the list with no reset.
  std::uint64_t* words;
  const Strand* strands;
  const Task* tasks;
  const TaskWait* waits;
  // 1, and kAcrossCommunicators too if some call waits for one of another communicator.
  std::uint64_t weight;
  std::uint32_t first_strands[kMaxTaskBlocks + 2];  // by block, and then the end

  static constexpr std::uint64_t kAcrossCommunicators = std::uint64_t{1} << 32;
};

// Where a block begins, which a fast path may change.
struct Start {
  int block;
  std::uint16_t item;
};

// What Device::launch takes.
struct Launch {
  const std::byte* program;  // aligned to 8 bytes
  std::size_t bytes;
  int blocks;
  int host_threads = 1;  // per block, on the CPU

  [[nodiscard]] const Preamble& preamble() const { return *reinterpret_cast<const Preamble*>(program); }
};

}  // namespace tutti::kernels
