#include "comm/monitor/audit.hpp"

#include <algorithm>
#include <utility>

#include "comm/monitor/diagnosis.hpp"

namespace tutti::comm {
namespace {

// Describes a call of `other` for which `ended`, a rank that has made its last call, has made no matching
// one.
std::optional<std::string> find_omission(const Audit& ended, const Audit& other, const RankNames& name) {
  const Snapshot& first = ended.snapshot;
  const Snapshot& second = other.snapshot;
  if (!first.has_finished) return std::nullopt;
  if (precedes(first.checkpoint, second.checkpoint)) {
    const auto call = std::ranges::find_if(second.enqueued, [&](const Enqueued& enqueued) {
      return enqueued.number == second.checkpoint && !is_transfer(enqueued.call.collective);
    });
    const bool is_known = call != second.enqueued.end() && !second.has_graphs;
    return fmt::format(
        "ranks disagree on the number of calls: {} has made {}collective {}, but {} has ended without it",
        name(second.rank), is_known ? describe(call->call) + " as " : "", second.checkpoint,
        name(first.rank));
  }
  // A graph's transfers run as often as it is replayed, which the host does not see.
  if (first.has_graphs || second.has_graphs || !precedes(ended.receives, other.sends)) return std::nullopt;
  return fmt::format(
      "a send has no receive: {} has made {} sends to {}, which has ended after {} receives from it",
      name(second.rank), other.sends, name(first.rank), ended.receives);
}

}  // namespace

std::vector<int> Auditor::neighbours() const {
  if (ranks_ <= 2) return std::vector(ranks_ - 1, 1 - rank_);
  return {(rank_ + 1) % ranks_, (rank_ + ranks_ - 1) % ranks_};
}

bool Auditor::compares_with(int peer) const {
  return ranks_ <= kSmallJob || (peer + 1) % ranks_ == rank_ || (rank_ + 1) % ranks_ == peer;
}

bool Auditor::has_sent_to(int peer) const {
  return transfers_[peer].sends.load(std::memory_order_relaxed) != 0;
}

std::vector<int> Auditor::awaited(const Snapshot& mine) const {
  std::vector<int> peers;
  for (int peer = 0; peer < ranks_; ++peer) {
    const bool compares = mine.checkpoint != 0 && compares_with(peer);
    const bool has_sent = !mine.has_graphs && has_sent_to(peer);
    if (peer == rank_ || (!compares && !has_sent)) continue;
    // A receive may come much later than its send, so the receiver's Finalize checks what is still open.
    const auto heard = heard_.find(peer);
    if (heard == heard_.end() || !heard->second.answers_last ||
        precedes(heard->second.snapshot.checkpoint, mine.checkpoint) || !heard->second.snapshot.waits.empty())
      peers.push_back(peer);
  }
  return peers;
}

std::vector<int> Auditor::unfinished() const {
  std::vector<int> peers;
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_ || (!compares_with(peer) && !has_sent_to(peer))) continue;
    const auto heard = heard_.find(peer);
    // A peer that has finalized first still waits for this rank's last audit.
    if (heard == heard_.end() || !heard->second.answers_last || heard->second.snapshot.ending.empty())
      peers.push_back(peer);
  }
  return peers;
}

Audit Auditor::audit_for(int peer, Snapshot mine, bool wants_answer) const {
  const auto heard = heard_.find(peer);
  // A rank that holds the peer's data of another call is about to report that.
  std::erase_if(mine.waits,
                [&](const Wait& wait) { return wait.peer != peer || wait.need != Wait::other_call; });
  return {.snapshot = std::move(mine),
          .sends = transfers_[peer].sends.load(std::memory_order_relaxed),
          .receives = transfers_[peer].receives.load(std::memory_order_relaxed),
          .wants_answer = wants_answer,
          .answers_last = heard != heard_.end() && heard->second.snapshot.has_finished};
}

void Auditor::hear(int peer, Audit audit) {
  audit.snapshot.rank = peer;
  heard_[peer] = std::move(audit);
}

std::optional<std::string> Auditor::find_mismatch(const Snapshot& mine, const RankNames& name) const {
  for (const auto& [peer, theirs] : heard_) {
    const Audit own = audit_for(peer, mine, false);
    if (auto text = compare_calls(mine, theirs.snapshot, name)) return text;
    if (auto text = find_omission(own, theirs, name)) return text;
    if (auto text = find_omission(theirs, own, name)) return text;
  }
  return std::nullopt;
}

}  // namespace tutti::comm
