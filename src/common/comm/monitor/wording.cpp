#include "comm/monitor/wording.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace tutti::comm {
namespace {

constexpr std::size_t kMostListed = 8;

template <class Word>
std::string list(const std::vector<int>& ranks, const Word& word) {
  std::vector<std::string> words;
  for (const int rank : std::span(ranks).first(std::min(ranks.size(), kMostListed)))
    words.push_back(word(rank));
  if (ranks.size() > kMostListed) words.push_back(fmt::format("and {} more", ranks.size() - kMostListed));
  return text::join(words, ", ");
}

std::string list(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") +
         list(ranks, [](int rank) { return std::to_string(rank); });
}

std::string describe_one_sided(const Signature& call) {
  if (call.collective == Collective::receive)
    return fmt::format("WaitSignal(opCnt {}, peer {})", call.count, call.root);
  if (call.count == 0) return fmt::format("Signal(peer {})", call.root);
  return fmt::format("PutSignal(count {}, {}, peer {})", call.count, name_of(call.type), call.root);
}

}  // namespace

std::string describe(const Signature& call) {
  if (call.is_one_sided()) return describe_one_sided(call);
  std::string text = fmt::format("{}(count {}, {}", name_of(call.collective), call.count, name_of(call.type));
  if (reduces(call.collective)) text += fmt::format(", {}", name_of(call.op));
  if (has_root(call.collective)) text += fmt::format(", root {}", call.root);
  if (is_transfer(call.collective)) text += fmt::format(", peer {}", call.root);
  if ((call.options & Signature::kBias) != 0) text += ", with a bias";
  if (call.options > Signature::kBias) text += ", with a config";
  return text + ")";
}

std::vector<int> awaited_ranks(const Snapshot& snapshot) {
  std::vector<int> ranks;
  for (const Wait& wait : snapshot.waits) ranks.push_back(wait.peer);
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

JsonText json_of_calls(std::span<const Enqueued> enqueued, std::size_t most) {
  std::vector<JsonText> calls;
  for (const Enqueued& entry : enqueued.last(std::min(enqueued.size(), most))) {
    const bool has_number = !is_transfer(entry.call.collective);
    calls.push_back(JsonText::object(
        {{"collective", has_number ? JsonText(entry.number) : JsonText()}, {"call", describe(entry.call)}}));
  }
  return JsonText::array(calls);
}

std::vector<int> missing_ranks(const Snapshot& mine, const Peers& peers) {
  std::vector<int> ranks = awaited_ranks(mine);
  std::erase_if(ranks, [&](int rank) { return peers.contains(rank) && !peers.at(rank).waits.empty(); });
  return ranks;
}

std::string describe_activity(const Snapshot& snapshot) {
  if (!snapshot.ending.empty()) return "has ended";
  if (!snapshot.waits.empty())
    return fmt::format("waits in {} for {}", describe(snapshot.waits[0].call), list(awaited_ranks(snapshot)));
  if (snapshot.is_held) return "is behind a stalled call of another communicator on its stream";
  if (snapshot.enqueued.empty()) return "has made no call";
  const Enqueued& last = snapshot.enqueued.back();
  return "last enqueued " + describe(last.call) +
         (is_transfer(last.call.collective) ? "" : fmt::format(" as collective {}", last.number));
}

std::string describe_delay(const Snapshot& mine, const Peers& peers, double seconds, const RankNames& name) {
  const std::vector<int> missing = missing_ranks(mine, peers);
  std::string text = missing.empty()
                         ? fmt::format("{} has made no progress for {:g} s", name(mine.rank), seconds)
                         : fmt::format("{} {} not arrived after {:g} s", list(missing, name),
                                       missing.size() == 1 ? "has" : "have", seconds);

  std::map<std::string, std::vector<int>> by_activity = {{describe_activity(mine), {mine.rank}}};
  for (const auto& [rank, snapshot] : peers) by_activity[describe_activity(snapshot)].push_back(rank);
  for (const int rank : missing) {
    if (!peers.contains(rank)) by_activity["does not answer"].push_back(rank);
  }
  for (auto& [activity, ranks] : by_activity) {
    std::ranges::sort(ranks);
    text += fmt::format("; {}{} {}", ranks.size() == 1 ? "" : "each of ", list(ranks), activity);
  }
  return text;
}

}  // namespace tutti::comm
