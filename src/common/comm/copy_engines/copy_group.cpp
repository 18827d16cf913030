#include "comm/copy_engines/copy_group.hpp"

#include <deque>
#include <iterator>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "comm/call_buffers.hpp"
#include "comm/copy_engines/copied_call.hpp"
#include "comm/driven_peers.hpp"
#include "comm/enqueue/batch.hpp"
#include "comm/enqueue/buffer_users.hpp"
#include "comm/enqueue/entering.hpp"

namespace tutti::comm {
namespace {

// Calls with the same strand keep their order: a rank's collectives, or its transfers with one peer in one
// direction.
using Strand = std::tuple<const Communicator*, Collective, int>;

Strand strand_of(const Request& request) {
  const Call& call = request.call;
  return is_transfer(call.collective) ? Strand(request.communicator, call.collective, call.root)
                                      : Strand(request.communicator, Collective::all_reduce, 0);
}

}  // namespace

CopyGroup::CopyGroup(std::span<const Request> group)
    : group_(group.begin(), group.end()), nodes_(group.size()) {
  for (const Request& request : group) throw_failure(*rank_of(request));
  check_own_transfers();
  // A lone call behaves as it does in a kernel: a long send waits for its receive.
  if (group.size() > 1) {
    const bool has_peers = drives_peers(group);
    // The peers may not group the collectives of different communicators, so those keep their order. That
    // cannot hold if the peers' own calls stand between them.
    link_strands(/*links_communicators=*/!has_peers);
    link_by_buffers();
    find_urgencies();
    if (has_peers) find_partners();
    allow_spills();
  }
  for (std::size_t index = 0; index < group.size(); ++index) {
    if (nodes_[index].is_ready()) ready_.insert(index);
  }
}

// A batch knows the rules for a rank's sends to itself, and planning those has no effect.
void CopyGroup::check_own_transfers() const {
  GroupState state;
  state.reset(group_);
  std::map<const Communicator*, Batch> batches;
  for (const Request& request : group_) {
    if (!is_transfer(request.call.collective) || request.call.root != request.communicator->rank()) continue;
    const auto [batch, is_new] = batches.try_emplace(request.communicator);
    if (is_new) batch->second.reset(rank_of(request), state);
    batch->second.add(request.call);
  }
  for (auto& [communicator, batch] : batches) batch.finish();
}

void CopyGroup::link(std::size_t earlier, std::size_t later) {
  nodes_[earlier].followers.push_back(later);
  ++nodes_[later].unlaunched;
}

void CopyGroup::link_strands(bool links_communicators) {
  const auto append = [this](auto& last_of, const auto& key, std::size_t index) {
    const auto [last, is_new] = last_of.try_emplace(key, index);
    if (!is_new) link(std::exchange(last->second, index), index);
  };
  std::map<gpu::StreamHandle, std::size_t> last_collectives;
  std::map<Strand, std::size_t> last_of_strands;
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const Request& request = group_[index];
    append(last_of_strands, strand_of(request), index);
    if (links_communicators && !is_transfer(request.call.collective))
      append(last_collectives, request.call.stream, index);
  }
}

void CopyGroup::link_by_buffers() {
  BufferUsers<std::size_t> users;
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const auto follow = [&](std::size_t earlier) {
      if (are_peers(*group_[index].communicator, *group_[earlier].communicator)) return false;
      if (earlier != index) link(earlier, index);
      return true;
    };
    const auto use = [&](transport::UserBuffer buffer, bool writes) {
      const auto begin = reinterpret_cast<std::uintptr_t>(buffer.data());
      if (!buffer.empty()) users.add(index, begin, begin + buffer.size(), writes, follow);
    };
    const CallBuffers buffers(group_[index]);
    for (const transport::UserBuffer input : buffers.inputs) use(input, false);
    use(buffers.output, true);
  }
}

// Receives and the transfers of kernels wait for their peers, so they go last unless another call needs them.
void CopyGroup::find_urgencies() {
  for (std::size_t index = group_.size(); index-- > 0;) {
    const Collective collective = group_[index].call.collective;
    if (!is_transfer(collective)) continue;
    const bool is_needed = std::ranges::any_of(
        nodes_[index].followers, [&](std::size_t later) { return nodes_[later].urgency != Urgency::last; });
    nodes_[index].urgency = collective == Collective::send && is_copied(group_[index]) ? Urgency::send
                            : is_needed                                                ? Urgency::in_order
                                                                                       : Urgency::last;
  }
}

// It is a guess, since earlier groups may have left the ranks out of step. So it only ever delays a call.
void CopyGroup::find_partners() {
  constexpr int kAll = -1;
  std::map<Strand, std::size_t> lengths;
  std::map<std::tuple<std::uint64_t, int, int, std::size_t>, std::vector<std::size_t>> by_place;
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const auto& [communicator, call] = group_[index];
    const int own = communicator->rank();
    const auto [from, to] = call.collective == Collective::send      ? std::pair(own, call.root)
                            : call.collective == Collective::receive ? std::pair(call.root, own)
                                                                     : std::pair(kAll, kAll);
    by_place[{communicator->mesh().key(), from, to, lengths[strand_of(group_[index])]++}].push_back(index);
  }
  for (const auto& [place, indices] : by_place) {
    for (const std::size_t index : indices) {
      if (group_[index].call.collective == Collective::send) continue;
      std::ranges::remove_copy(indices, std::back_inserter(nodes_[index].partners), index);
    }
  }
}

// Whether the call would wait for one that this thread cannot enqueue with it, perhaps on the same stream.
bool CopyGroup::is_early(std::size_t index) const {
  const bool needs_launch = is_copied(group_[index]) && is_transfer(group_[index].call.collective);
  return std::ranges::any_of(nodes_[index].partners, [&](std::size_t partner) {
    return needs_launch ? !nodes_[partner].is_launched : nodes_[partner].unlaunched > 0;
  });
}

// Either end's group may be what keeps a receive from running, so each allows for all that it has on a pipe.
void CopyGroup::allow_spills() {
  std::map<Strand, std::uint64_t> totals;
  for (const Request& request : group_)
    totals[strand_of(request)] += kPipeHeaderBytes + request.call.count * size_of(request.call.type);
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const Request& request = group_[index];
    nodes_[index].allowance = totals[strand_of(request)];
    if (is_copied(request) && request.call.collective == Collective::receive)
      rank_of(request)->staging->pipe_from(request.call.root).allow(nodes_[index].allowance);
  }
}

void CopyGroup::launch(LaunchKernels launch_kernels) {
  bool has_launched = false;
  const auto launch_all = [&] {
    streams_.join();
    for (std::vector<std::size_t> wave; !(wave = take_wave()).empty(); has_launched = true) {
      if (is_copied(group_[wave.front()])) {
        launch_copies(wave);
        continue;
      }
      std::vector<Request> calls;
      for (const std::size_t index : wave) calls.push_back(group_[index]);
      launch_kernels(calls);
    }
    streams_.part();
  };
  // If a part of the group has run, the program cannot simply make it again. A wave may have run in part too.
  guarded(launch_all, [&](const Error& why) {
    const auto has_failed = [](const Request& request) { return rank_of(request)->health.has_failed(); };
    if (has_launched || std::ranges::any_of(group_, has_failed)) {
      for (const Request& request : group_) rank_of(request)->fail(why);
    }
    quietly([&] { streams_.part(); });
  });
  for (const Request& request : group_) throw_failure(*rank_of(request));
}

// A wave is what must be enqueued together: one transfer, one collective of all the ranks that this thread
// drives, or calls that are ready for kernels. It is empty once all calls have been taken.
std::vector<std::size_t> CopyGroup::take_wave() {
  std::optional<std::tuple<bool, Urgency, std::size_t>> best;
  for (const std::size_t index : ready_) {
    const std::tuple place(is_early(index), nodes_[index].urgency, index);
    best = std::min(best.value_or(place), place);
  }
  std::vector<std::size_t> wave;
  if (!best) return wave;
  const std::size_t leader = std::get<std::size_t>(*best);
  take(leader, wave);
  if (!is_transfer(group_[leader].call.collective)) take_partners(leader, wave);
  if (!is_copied(group_[leader])) take_more_kernels(wave);
  return wave;
}

void CopyGroup::take_partners(std::size_t index, std::vector<std::size_t>& wave) {
  for (const std::size_t partner : nodes_[index].partners) {
    if (nodes_[partner].is_ready() && is_copied(group_[partner]) == is_copied(group_[index]))
      take(partner, wave);
  }
}

// The transfers of kernels may need each other, so they all go together. Collectives gain from that too, but
// must not hold up copies that the peers may need first.
void CopyGroup::take_more_kernels(std::vector<std::size_t>& wave) {
  const auto is_pressing = [this](std::size_t index) {
    return is_copied(group_[index]) && !nodes_[index].is_launched && nodes_[index].urgency != Urgency::last;
  };
  while (first_pressing_ < group_.size() && !is_pressing(first_pressing_)) ++first_pressing_;
  bool do_copies_wait = false;
  // Taking a call can make later ones ready.
  for (std::size_t index = 0, seen = 0; ready_.lower_bound(index) != ready_.end(); ++index) {
    index = *ready_.lower_bound(index);
    for (; seen < wave.size(); ++seen)
      do_copies_wait = do_copies_wait || std::ranges::any_of(nodes_[wave[seen]].followers, is_pressing);
    do_copies_wait = do_copies_wait || first_pressing_ <= index;
    const bool is_collective = !is_transfer(group_[index].call.collective);
    if (is_copied(group_[index]) || (is_collective && do_copies_wait)) continue;
    take(index, wave);
    if (is_collective) take_partners(index, wave);
  }
  std::ranges::sort(wave);
}

void CopyGroup::take(std::size_t index, std::vector<std::size_t>& wave) {
  wave.push_back(index);
  nodes_[index].is_launched = true;
  ready_.erase(index);
  for (const std::size_t later : nodes_[index].followers) {
    if (--nodes_[later].unlaunched == 0) ready_.insert(later);
  }
}

void CopyGroup::launch_copies(std::span<const std::size_t> wave) const {
  std::deque<CopiedCall> calls;
  for (const std::size_t index : wave)
    calls.emplace_back(rank_of(group_[index]), group_[index].call, nodes_[index].allowance);
  bool has_entered = false;
  const auto enqueue = [&] {
    for (CopiedCall& call : calls) {
      call.enter();
      has_entered = true;
    }
    for (bool more = true; more;) {
      more = false;
      for (CopiedCall& call : calls) more = call.take_turn() || more;
    }
    for (CopiedCall& call : calls) call.leave();
  };
  guarded(enqueue, [&](const Error& why) {
    for (const std::size_t index : wave.first(has_entered ? wave.size() : 0))
      rank_of(group_[index])->fail(why);
    for (CopiedCall& call : calls) quietly([&] { call.leave(); });
  });
}

}  // namespace tutti::comm
