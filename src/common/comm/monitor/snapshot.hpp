// What the watchdogs of a communicator tell each other.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "abi/state.hpp"
#include "base/error.hpp"
#include "base/wrapping.hpp"
#include "bootstrap/wire/codec.hpp"

namespace tutti::comm {

// In jobs up to this size a rank that needs to know what others do asks all of them.
inline constexpr int kSmallJob = kernels::kMaxPeers;

// What ranks must agree on in a call.
struct Signature {
  std::uint64_t count = 0;
  std::int32_t root = 0;  // the peer of a send or a receive
  Collective collective = Collective::all_reduce;
  DataType type = DataType::uint8;
  Operator op = Operator::sum;
  std::uint8_t options = 0;  // kBias, and above it a digest of the call's limits, if it has any

  static constexpr std::uint8_t kBias = 1;
  // A transfer has no options. With these, a send stands for a put or a signal, and a receive for a wait.
  static constexpr std::uint8_t kOneSided = 2;

  [[nodiscard]] constexpr bool is_one_sided() const {
    return is_transfer(collective) && options == kOneSided;
  }
  friend bool operator==(const Signature&, const Signature&) = default;
};
static_assert(sizeof(Signature) == 16);

// A call as the host enqueued it.
struct Enqueued {
  Signature call;
  std::uint32_t number = 0;  // counts the collectives, from 1; a send or a receive bears that of the next
  std::uint32_t padding = 0;
};
static_assert(sizeof(Enqueued) == 24);

// A collective as a block began it.
struct Begun {
  Signature call;
  std::uint32_t number = 0;  // on its channel
  std::uint32_t hash = 0;    // of the communicator's collectives up to this one
  std::uint32_t channel = 0;
  std::uint32_t padding = 0;
};
static_assert(sizeof(Begun) == 32);

// What a block needs from a peer's block on the same channel.
struct Wait {
  enum Need : std::uint8_t {
    data,
    credit,
    other_call,  // data has come, but it belongs to another call
    process,     // an answer of the peer's process, which none of its pending calls holds up
  };

  Signature call;
  Signature announced;  // for `other_call` in a transfer or on the copy engines, the peer's call
  std::int32_t peer = 0;
  std::uint32_t number = 0;  // of a collective, on its channel
  std::uint32_t stamp = 0;   // changes whenever the block moves
  std::uint16_t channel = 0;
  Need need = data;
  std::uint8_t padding = 0;

  [[nodiscard]] bool runs_as_transfers() const {
    return is_transfer(call.collective) || is_made_of_transfers(call.collective);
  }
  friend bool operator==(const Wait&, const Wait&) = default;
};
static_assert(sizeof(Wait) == 48);

using kernels::Tally;

// Whether a rank runs a task list, whose calls go on side by side and may wait for each other.
enum class Tasks : std::uint8_t {
  none,
  stalled,   // none moves unless one of the snapshot's waits ends
  may_move,  // perhaps for a cause outside the communicator
};

// A note holds no more of any list.
inline constexpr std::size_t kMaxNoteItems = 4096;

struct Snapshot {
  int rank = 0;
  std::vector<Wait> waits;  // of the blocks that have polled in vain for a while, and still do; by channel
  std::vector<Begun> begun;
  std::vector<Enqueued> enqueued;  // the last calls, oldest first
  bool has_graphs = false;         // so calls may run in another order than they were enqueued
  std::string ending;              // why the rank will make no more calls, if so
  std::vector<Tally> tallies;      // of the last checkpoints and stalls, in no order
  std::uint32_t checkpoint = 0;    // the number of the last collective that has left one
  std::uint32_t collectives = 0;   // the number of the last that was enqueued
  std::uint32_t communicator = 0;  // tells it from the others of a process
  Tasks tasks = Tasks::none;
  bool has_finished = false;  // it is finalized or destroyed, and all its calls have ended
  bool is_held = false;       // behind a call of another communicator, which has stalled on the same stream
  bool has_data_under_way = false;  // which may yet end a peer's wait, however long a failover takes
};

// Follows waits from rank to rank. One that comes back to its origin has found a cycle.
struct Probe {
  struct Hop {
    Wait wait;
    std::int32_t rank = 0;
    std::uint32_t communicator = 0;
  };
  static constexpr std::size_t kNamedHops = 6;

  std::vector<Hop> path;  // the first hops, and the latest
  std::uint32_t hops = 0;
  std::uint32_t trace = 0;     // a hash of all hops
  std::uint32_t last_lap = 0;  // the trace with which the origin's previous probe came back
};

// A cause of failure that all ranks are to report. If several arise at once, every rank takes the one that
// compares least.
struct Verdict {
  enum Kind : std::uint8_t {
    mismatch,
    departure,
    fault,  // of the origin's own device or transport
    timeout,
    delay,  // no failure
  };

  Kind kind = mismatch;
  std::string text;

  friend auto operator<=>(const Verdict&, const Verdict&) = default;  // NOLINT(modernize-use-nullptr)
};

// Asks for a Snapshot.
struct Question {};

// Lets a peer find a mismatch in which nobody waits.
struct Audit {
  Snapshot snapshot;
  // The transfers with that peer that were enqueued.
  std::uint32_t sends = 0;
  std::uint32_t receives = 0;
  bool wants_answer = false;
  bool answers_last = false;  // the sender has the audit that the peer sent after its last call
};

// A rank sends this when it aborts with calls unfinished. No collective that is waiting then can finish.
struct Abandonment {
  std::string text;
};

using Note = std::variant<Question, Snapshot, Probe, Verdict, Audit, Abandonment>;

bootstrap::Bytes encode(const Note& note);
// Throws unless the bytes are a note whose ranks are below `ranks`.
Note decode(bootstrap::ByteView bytes, int ranks);

}  // namespace tutti::comm
