// Finds deadlocks among meetings: the calls in which ranks wait for each other on the host, such as Split and
// Shrink. These launch no kernel, so no stall shows when ranks are in different meetings, or some in a
// meeting and some in a collective.
//
// A rank that has waited for long sends a message called a chase to the ranks that it waits for. A rank that
// has not begun that meeting, and is waiting elsewhere, passes the chase on. If the chase gets back to its
// origin, no rank on its way can move. That conflict is flooded, and fails the meetings of all ranks.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/immovable.hpp"
#include "bootstrap/mesh.hpp"

namespace tutti::comm {

struct Meeting {
  enum Kind : std::uint8_t {
    of_all,        // on the communicator's own mesh
    of_survivors,  // on the mesh of the new communicator, as is the next
    of_subset,     // a rank may be in several of these at once
  };

  Kind kind = of_all;
  std::string call;        // for messages
  std::vector<int> ranks;  // empty for all; ascending for survivors
  // Identifies the meeting. Its ranks have made the same earlier calls with exactly these ranks, so they
  // compute the same label without communicating, whichever other meetings they took part in.
  std::uint64_t label = 0;
  std::uint32_t conflicts = 0;  // that the rank had heard of when it planned the meeting
  bool needs_health = false;    // no rank comes to it once its communicator has failed or was revoked
};

// A message that follows waits from rank to rank. One that has come full circle describes the conflict.
struct Chase {
  std::int32_t origin = 0;
  std::uint32_t conflicts = 0;  // that the origin had heard of
  std::uint32_t hops = 0;
  std::uint64_t start = 0;    // the origin's meeting, or 0 if it waits in a kernel
  std::uint64_t awaited = 0;  // the same for the sender
  std::uint8_t kinds = 0;     // a bit for each kind of meeting on the way
  bool is_complete = false;
  bool needs_health = false;  // as the sender's meeting does
  std::string text;
  std::vector<int> excluded;  // from every meeting of survivors on the way, in ascending order

  [[nodiscard]] bootstrap::Bytes encode() const;
  // Throws unless the bytes are a chase whose ranks are below `ranks`.
  static Chase decode(bootstrap::ByteView bytes, int ranks);
};

// Thread-safe.
class Meetings : Immovable {
 public:
  // What the rank's kernels do.
  struct Activity {
    std::vector<int> awaited;  // for long, by a call that must end before the rank's next meeting; ascending
    std::string call;
    bool is_idle = false;
    bool has_failed = false;  // or was revoked
    bool is_finalized = false;
    bool is_destroyed = false;
  };

  explicit Meetings(bootstrap::Mesh& mesh) : mesh_(mesh) {}

  // Throws if the others have given up on this meeting of survivors already.
  Meeting plan(Meeting::Kind kind, std::string call, std::vector<int> ranks);
  // Runs `gather`, which waits in all-gathers on `where` until the meeting's ranks have come.
  void hold(const Meeting& meeting, bootstrap::Mesh& where, const std::function<void()>& gather);
  // Plans and holds a meeting of all ranks, and gives its label. A call that a failed or revoked communicator
  // refuses `needs_health`.
  std::uint64_t hold_with_all(std::string call, const std::function<void()>& gather,
                              bool needs_health = false);

  // For the watchdog.
  void tick(Activity activity);
  // Takes a chase from a peer. If it shows a conflict that involves a kernel, this returns the text with
  // which the communicator must fail.
  std::optional<std::string> hear(bootstrap::ByteView bytes);
  void hear(int peer, bootstrap::Departure how);

 private:
  struct Held {
    const Meeting& meeting;
    bootstrap::Mesh& where;
    std::int64_t since = 0;
    std::optional<Error> conflict;
  };

  // These run under the mutex.
  void enter(Held& held);
  void give_up_on(const Held& held, int peer, bootstrap::Departure how) const;
  void end_meetings_of_all();
  void end_meetings_that_need_health();
  [[nodiscard]] const Held* blocking() const;
  [[nodiscard]] std::vector<int> excluded_from(const Meeting& meeting) const;
  void start_chases();
  void send_on(Chase chase, const Meeting& meeting);
  void add_hop(Chase& chase, const std::string& activity) const;
  // Why the origin of the chase waits for this rank in vain, or null.
  [[nodiscard]] const char* reason_not_to_come(const Chase& chase) const;
  [[nodiscard]] bool is_back(const Chase& chase) const;
  std::optional<std::string> settle(const Chase& conflict);

  bootstrap::Mesh& mesh_;
  std::mutex mutex_;
  std::int64_t now_ = 0;  // in ticks
  Activity activity_;
  std::list<Held> held_;
  std::map<std::uint64_t, std::uint64_t> planned_;  // how many, by the hash of the call and its ranks
  std::unordered_set<std::uint64_t> begun_;
  std::vector<std::pair<int, bootstrap::Departure>> departures_;
  std::optional<Meeting> last_survivors_;  // the last such meeting that has succeeded
  std::int64_t next_chase_ = 0;
  std::set<std::pair<std::uint64_t, int>> sent_on_;  // lately, by start, and for a kernel by origin
  std::uint32_t conflicts_ = 0;
  std::optional<Error> conflict_;  // the last one
  std::int64_t conflict_due_ = 0;
  bool breaks_mesh_ = false;
  bool is_late_ =
      false;  // the last conflict has failed a meeting of survivors that this rank is yet to begin
};

}  // namespace tutti::comm
