#include "comm/enqueue/batch.hpp"

#include <algorithm>
#include <bit>
#include <tuple>

#include "base/log.hpp"
#include "comm/communicator.hpp"
#include "comm/enqueue/fast_paths.hpp"
#include "schedule/multicast.hpp"
#include "schedule/transfer.hpp"
#include "transport/registration/registry.hpp"

namespace tutti::comm {
namespace {

using kernels::Direction;

// A send from a buffer awaits its acknowledgement, which for a smaller share takes longer than a copy.
bool is_worth_showing(const transport::Links& links, std::uint64_t share_bytes) {
  const transport::BufferAccess access = links.buffer_access();
  return access != transport::BufferAccess::none &&
         share_bytes >= (access == transport::BufferAccess::registered ? 64U << 10 : 512U << 10);
}

std::byte* bytes_at(const void* buffer, std::uint64_t offset = 0) {
  return const_cast<std::byte*>(static_cast<const std::byte*>(buffer)) + offset;
}

std::uint64_t bytes_of(const Call& call) { return call.count * size_of(call.type); }

std::uint32_t hash_of(const Call& call) {
  std::uint32_t hash = call.limits.bits();
  for (const auto part : std::bit_cast<std::array<std::uint32_t, 4>>(signature_of(call)))
    hash = kernels::mix(hash, part);
  return hash;
}

schedule::Shape shape_of(const Call& call) {
  const Signature signature = signature_of(call);
  return {call.collective, call.type, signature.op, signature.root, bytes_of(call), call.limits};
}

// Whether some rank can finish the call without hearing from all others, and so without noticing a mismatch.
bool may_end_unheard(const Call& call, const schedule::Plan& plan) {
  return plan.algorithm == kernels::Algorithm::steps && (has_root(call.collective) || call.count == 0);
}

// Pulling a reduce would bring all ranks' whole inputs over the root's one link.
kernels::ZeroCopyMode zero_copy_mode(const schedule::CommLayout& layout, const Call& call,
                                     const schedule::Plan& plan) {
  if (plan.algorithm != kernels::Algorithm::two_shot_simple || !layout.zero_copy)
    return kernels::ZeroCopyMode::never;
  if (layout.one_process) return kernels::ZeroCopyMode::push;
  return call.collective == Collective::reduce ? kernels::ZeroCopyMode::never : kernels::ZeroCopyMode::pull;
}

// A CPU rank lets peers copy from its process where they have not mapped the buffer. Longer buffers do not
// fit the caches, and then the two copies through shared memory, which overlap, are as fast.
kernels::Reach or_own_process(kernels::Reach reach, const Resources& rank, std::uint64_t bytes) {
  constexpr std::uint64_t kMostBytes = 16 << 20;
  const bool is_read = reach == kernels::kUnreachable && rank.cross_memory && bytes <= kMostBytes;
  return is_read ? kernels::kOwnProcess : reach;
}

void warn_if_unselected(const schedule::Planner& planner, const schedule::Shape& shape) {
  const AlgorithmChoice algorithm = planner.model().choose(shape);
  const auto is_selected = [&](AlgorithmChoice some) {
    return (shape.limits.algorithms & Hint(some).sets().front()) != 0;
  };
  const bool has_multicast = planner.layout().multicast != kernels::Multicast::none;
  if (planner.layout().ranks == 1 || is_selected(algorithm) ||
      (has_multicast && is_selected(AlgorithmChoice::nvls)))
    return;
  const std::string warning = fmt::format(
      "{} takes {}, since the communicator has none of the algorithms in config.algSelection. It may lack "
      "Ring and Tree unless NCCL_ALGO lists them, as in Direct,Ring,Tree or Hierarchical,Ring,Tree",
      name_of(shape.collective), schedule::name_of_algorithm(algorithm));
  if (log::first_time(warning)) log::write_alert(warning);
}

void log_plan(const schedule::Planner& planner, const schedule::Shape& shape, const PlannedWork& planned) {
  constexpr std::array kUses = {"", ", may multicast", ", may sum in the switch"};
  const schedule::Plan& plan = planned.plan;
  const char* name = schedule::name_of_algorithm(planner.model().choose(shape));
  log::info(log::Subsystem::tuning, "{}: {} Bytes -> Algo {} proto {} channel{{Lo..Hi}}={{0..{}}}{}",
            name_of(shape.collective), shape.bytes, name, kernels::uses_ll(plan.algorithm) ? "LL" : "Simple",
            plan.channels - 1, kUses.at(static_cast<std::size_t>(planned.work.multicast)));
}

bool has_same_address(const Resources& rank, const void* buffer, bool same_process, bool same_device) {
  return same_process && (same_device || rank.device.classify(buffer) == gpu::PointerKind::shared);
}

}  // namespace

bool GroupState::is_captured() {
  if (!is_captured_) {
    is_captured_ = std::ranges::any_of(requests_, [](const Request& request) {
      return request.communicator->device().is_capturing(request.call.stream);
    });
  }
  return *is_captured_;
}

void Batch::reset(const std::shared_ptr<ActiveRank>& resources, GroupState& group) {
  owner_ = &resources;
  group_ = &group;
  streams_.clear();
  works_.clear();
  transfers_.clear();
  own_sends_.clear();
  own_receives_.clear();
  tallies_ = {};
  may_offer_ = false;
}

void Batch::add(const Call& call) {
  if (std::ranges::find(streams_, call.stream) == streams_.end()) streams_.push_back(call.stream);
  if (is_transfer(call.collective)) {
    if (call.root == resources().rank) return add_own_transfer(call);
    const bool sends = call.collective == Collective::send;
    add_transfer(sends ? Direction::send : Direction::receive, call.root, sends ? call.input : call.output,
                 kernels::label_of(bytes_of(call), Collective::send, call.type));
    return;
  }
  // The tally is a sum, so the call's own hash enters its signature in another form. Otherwise two calls that
  // have changed places would look alike.
  const std::uint32_t hash = hash_of(call);
  const std::uint32_t signature = tallies_.all.hash + kernels::mix(hash, 0);
  if (is_made_of_transfers(call.collective)) {
    add_exchanges(call, signature);
  } else if (call.bias != nullptr && call.count > 0) {
    add_biased(call, signature);
  } else {
    add_collective(call, signature);
  }
  tallies_.all = tallies_.all + kernels::Tally{1, hash};
  const bool is_work = !is_made_of_transfers(call.collective);
  if (resources().layout().ranks > 1 &&
      (is_work ? may_end_unheard(call, works_.back().plan) : has_root(call.collective)))
    tallies_.checkpoint = tallies_.all;
  if (is_work) works_.back().tallies = tallies_;
}

void Batch::finish() {
  Resources& rank = resources();
  if (own_sends_.size() != own_receives_.size()) {
    fail(Status::invalid_usage,
         "rank {} has {} sends to itself and {} receives from itself in one group: each needs the other",
         rank.rank, own_sends_.size(), own_receives_.size());
  }
  // Pairs with neighbouring turns use the same channels.
  std::ranges::sort(transfers_, {}, [&](const PlannedTransfer& planned) {
    return std::tuple(schedule::turn_of(rank.rank, planned.peer, rank.layout().ranks), planned.direction,
                      planned.position);
  });
  for (const PlannedWork& planned : works_) {
    if (planned.plan.routes != nullptr) rank.open_links(planned.plan, 0);
  }
  for (const PlannedTransfer& planned : transfers_) {
    if (rank.links->path(planned.peer) <= transport::Path::peer_access) continue;
    for (int stripe = 0; stripe < planned.transfer.stripes; ++stripe)
      rank.links->open(
          {planned.peer, planned.direction == Direction::send, transport::LinkUse::transfers, stripe});
  }
}

void Batch::release_windows(std::optional<gpu::StreamHandle> stream) const {
  if (transport::Registry* registry = may_offer_ ? resources().registry() : nullptr)
    registry->end_launch(stream);
}

void Batch::add_collective(const Call& call, std::uint32_t signature) {
  schedule::Planner& planner = resources().planner;
  const schedule::Shape shape = resources().with_hints(shape_of(call));
  const PlannedWork& planned = add_work(call, planner.plan(shape), signature);
  if (log::enabled(log::Level::info, log::Subsystem::tuning)) log_plan(planner, shape, planned);
  if (call.limits.algorithms != 0) warn_if_unselected(planner, shape);
}

// An all-reduce and then a local pass. Where the sum of a narrow type would round before the bias is added,
// it is a sum of float32 instead, which takes turns in the rank's scratch memory.
void Batch::add_biased(const Call& call, std::uint32_t signature) {
  Resources& rank = resources();
  const Operator op = call.reduction.op;
  const auto add_pass = [&](const Call& local, schedule::LocalPass pass) -> PlannedWork& {
    return add_work(local, rank.planner.plan_local(shape_of(local), pass), signature);
  };
  const auto add_bias = [&](Call part, std::uint64_t offset, const void* sum) {
    part.input = bytes_at(call.bias, offset);
    // An average and a premultiplied sum have been scaled by then.
    part.reduction = {.op = op < Operator::avg ? op : Operator::sum};
    add_pass(part, schedule::LocalPass::complete).plan.schedule.partials = bytes_at(sum);
  };
  if (partial_growth(call.type, op) == 1) {
    add_collective(call, signature);
    return add_bias(call, 0, call.output);
  }

  std::byte* const scratch = rank.launch_memory.scratch();
  constexpr std::size_t kTurn = LaunchMemory::kScratchBytes / sizeof(float);
  for (std::size_t first = 0; first < call.count; first += kTurn) {
    const std::uint64_t offset = first * size_of(call.type);
    Call part = call;
    part.count = std::min(call.count - first, kTurn);
    part.input = bytes_at(call.input, offset);
    part.output = scratch;
    add_pass(part, schedule::LocalPass::widen).output_bytes = part.count * sizeof(float);
    add_collective({.input = scratch,
                    .output = scratch,
                    .count = part.count,
                    .type = DataType::float32,
                    .reduction = {.op = op == Operator::premul_sum ? Operator::sum : op}},
                   signature);
    part.output = bytes_at(call.output, offset);
    add_bias(part, offset, scratch);
  }
}

PlannedWork& Batch::add_work(const Call& call, const schedule::Plan& plan, std::uint32_t signature) {
  const Resources& rank = resources();
  const schedule::Shape shape = shape_of(call);
  const Extent extent = extent_of(call.collective, shape.root == rank.rank, rank.layout().ranks);
  const void* scalar_address = shape.op == Operator::premul_sum ? call.reduction.scalar_address : nullptr;
  PlannedWork& planned = works_.emplace_back();
  planned.position = group_->next_position();
  planned.plan = plan;
  planned.input_bytes = extent.input * shape.bytes;
  planned.output_bytes = extent.output * shape.bytes;
  planned.tallies = tallies_;
  planned.has_limits = call.limits.bits() != 0;
  kernels::Work& work = planned.work;
  work = kernels::Work{
      .input = bytes_at(call.input),
      .output = bytes_at(call.output),
      .bytes = shape.bytes,
      .share_bytes = plan.share_bytes,
      .scalar = scalar_address != nullptr ? reinterpret_cast<std::uintptr_t>(scalar_address)
                                          : call.reduction.scalar,
      .signature = signature,
      .root = shape.root,
      .collective = shape.collective,
      .type = shape.type,
      .op = shape.op,
      .algorithm = plan.algorithm,
      .channels = static_cast<std::uint8_t>(plan.channels),
      .scalar_is_address = scalar_address != nullptr,
      .zero_copy = zero_copy_mode(rank.layout(), call, plan),
      .size = sizeof(kernels::Work),
      .slice_shift = static_cast<std::uint8_t>(plan.slice_shift),
      .multicast = schedule::multicast_of(rank.layout(), shape, plan),
  };
  if (work.zero_copy != kernels::ZeroCopyMode::never) {
    may_offer_ = true;
    work.input_reach = reach_for_all(call.input, planned.input_bytes);
    work.output_reach = reach_for_all(call.output, planned.output_bytes);
    // With more ranks, one copy into shared memory serves all readers.
    if (!reduces(call.collective) && rank.layout().ranks == 2) {
      work.input_reach = or_own_process(work.input_reach, rank, planned.output_bytes);
      work.output_reach = or_own_process(work.output_reach, rank, planned.output_bytes);
    }
  }
  if (plan.routes != nullptr) {
    work.size += sizeof(kernels::Schedule) + plan.routes->in_program().size_bytes();
    if (const auto first = plan.routes->first_stored)
      planned.plan.schedule.stored = rank.stored_steps + *first;
    if (const auto first = plan.routes->first_order) planned.plan.schedule.orders = rank.orders + *first;
    if (plan.routes->ends != 0) show_to_network(planned);
  }
  return planned;
}

void Batch::show_to_network(PlannedWork& planned) {
  kernels::Work& work = planned.work;
  const kernels::Schedule& schedule = planned.plan.schedule;
  if (!is_worth_showing(*resources().links, work.share_bytes)) return;
  // The turns of a biased all-reduce share their hash, so one could take the offer of the one before.
  const gpu::Memory* scratch = resources().launch_memory.scratch_memory();
  if (scratch != nullptr && scratch->data() == work.output) return;
  // Where all reduce the same chunk, a rank may have its result before the peers have its input.
  const bool is_replaced_early = work.input == work.output && schedule.chunks == 1;
  if (!reduces(work.collective) || !(schedule.wide || work.op == Operator::premul_sum || is_replaced_early))
    work.input_reach = reach_for_network(work.input, planned.input_bytes);
  // In the other collectives, ranks pass on results that are not their own.
  if (!reduces(work.collective) || work.collective == Collective::all_reduce)
    work.output_reach = reach_for_network(work.output, planned.output_bytes);
}

// All-to-all, gather and scatter are transfers between pairs of ranks.
void Batch::add_exchanges(const Call& call, std::uint32_t signature) {
  const int rank = resources().rank;
  const std::uint64_t bytes = bytes_of(call);
  const std::uint64_t label = kernels::label_of(bytes, call.collective, call.type);
  const auto moves = [&](int from, int to) {
    return call.collective == Collective::all_to_all ||
           (call.collective == Collective::gather ? to : from) == call.root;
  };
  const auto input_for = [&](int peer) {
    return bytes_at(call.input, call.collective == Collective::gather ? 0 : peer * bytes);
  };
  const auto output_for = [&](int peer) {
    return bytes_at(call.output, call.collective == Collective::scatter ? 0 : peer * bytes);
  };
  for (int peer = 0; peer < resources().layout().ranks; ++peer) {
    if (peer == rank) {
      if (moves(rank, rank)) add_local(output_for(rank), input_for(rank), bytes);
      continue;
    }
    if (moves(rank, peer)) add_transfer(Direction::send, peer, input_for(peer), label).signature = signature;
    if (moves(peer, rank))
      add_transfer(Direction::receive, peer, output_for(peer), label).signature = signature;
  }
}

// A send to the rank itself and its receive become one copy, in the place of the later of the two.
void Batch::add_own_transfer(const Call& call) {
  std::vector<Call>& same_kind = call.collective == Collective::send ? own_sends_ : own_receives_;
  const std::size_t nth = same_kind.size();
  same_kind.push_back(call);
  if (nth >= own_sends_.size() || nth >= own_receives_.size()) return;
  const Call& send = own_sends_[nth];
  const Call& receive = own_receives_[nth];
  const std::uint64_t bytes = bytes_of(send);
  if (bytes != bytes_of(receive)) {
    fail(Status::invalid_usage, "rank {} sends {} bytes to itself, but receives {}", resources().rank, bytes,
         bytes_of(receive));
  }
  const auto [low, high] = std::minmax(
      {reinterpret_cast<std::uintptr_t>(send.input), reinterpret_cast<std::uintptr_t>(receive.output)});
  if (low != high && high - low < bytes) {
    fail(Status::invalid_argument,
         "rank {} sends {} bytes to itself, and the receive's buffer partly overlaps the send's",
         resources().rank, bytes);
  }
  add_local(receive.output, send.input, bytes);
}

kernels::Transfer& Batch::add_transfer(Direction direction, int peer, const void* data, std::uint64_t label) {
  const schedule::CommLayout& layout = resources().layout();
  const transport::Links& links = *resources().links;
  const std::uint64_t bytes = kernels::bytes_in(label);
  // On a network each stripe costs a message.
  const bool is_on_network = links.path(peer) == transport::Path::network;
  const bool has_ll = !layout.on_cpus && !is_on_network && links.shape({peer}).ll_bytes > 0;
  const schedule::Spread spread =
      schedule::spread_of(bytes, links.stripes_for(peer, bytes), has_ll || direction == Direction::local);
  const bool offers = direction == Direction::send && !is_on_network &&
                      !is_short_share(links.shape({peer}), std::min(spread.share_bytes, bytes));
  may_offer_ = may_offer_ || offers;
  PlannedTransfer& planned = transfers_.emplace_back();
  planned.position = group_->next_position();
  planned.direction = direction;
  planned.peer = peer;
  planned.transfer = {
      .data = bytes_at(data),
      .label = label,
      .share_bytes = spread.share_bytes,
      .reach = offers ? reach_for(peer, data, label) : kernels::kUnreachable,
      .stripes = static_cast<std::uint8_t>(spread.stripes),
      .ll_only = layout.protocol.forced(Collective::send) == ProtocolChoice::low_latency,
  };
  if (is_on_network && is_worth_showing(links, spread.share_bytes) && !planned.transfer.ll_only)
    planned.transfer.reach = reach_for_network(data, bytes);
  return planned.transfer;
}

void Batch::add_local(void* to, const void* from, std::uint64_t bytes) {
  if (to == from || bytes == 0) return;
  add_transfer(Direction::local, resources().rank, to,
               kernels::label_of(bytes, Collective::send, DataType::uint8))
      .source = bytes_at(from);
}

kernels::Reach Batch::reach_for_all(const void* buffer, std::uint64_t bytes) const {
  const Resources& rank = resources();
  if (bytes == 0 ||
      has_same_address(rank, buffer, rank.peer_table.is_one_process(), rank.peer_table.is_one_device()))
    return kernels::kSameAddress;
  return window_of(buffer, bytes, true);
}

kernels::Reach Batch::reach_for(int peer, const void* buffer, std::uint64_t label) const {
  const Resources& rank = resources();
  if (!rank.layout().zero_copy || rank.links->path(peer) != transport::Path::peer_access)
    return kernels::kUnreachable;
  if (has_same_address(rank, buffer, rank.peer_table.same_process(rank.rank, peer),
                       rank.peer_table.same_device(rank.rank, peer)))
    return kernels::kSameAddress;
  // A send that fits in the slots ends before its receive is posted, and programs come to rely on that. With
  // zero copy it would wait, so only the application may ask for that. An all-to-all waits for its peers
  // anyway.
  const std::uint64_t bytes = kernels::bytes_in(label);
  const bool waits_anyway = kernels::collective_in(label) == Collective::all_to_all ||
                            bytes > rank.links->stripes(peer) * rank.links->shape({peer}).slots_bytes();
  const kernels::Reach reach = rank.windows ? window_of(buffer, bytes, waits_anyway) : kernels::kUnreachable;
  return waits_anyway ? or_own_process(reach, rank, bytes) : reach;
}

kernels::Reach Batch::reach_for_network(const void* buffer, std::uint64_t bytes) {
  const Resources& rank = resources();
  if (bytes == 0 || !rank.layout().zero_copy) return kernels::kUnreachable;
  if (rank.links->buffer_access() == transport::BufferAccess::host_memory)
    return rank.device.is_on_host(buffer) ? kernels::kSameAddress : kernels::kUnreachable;
  if (!rank.net_regions) return kernels::kUnreachable;
  may_offer_ = true;
  return window_of(buffer, bytes, false);
}

kernels::Reach Batch::window_of(const void* buffer, std::uint64_t bytes, bool may_register) const {
  transport::Registry* const registry = resources().registry();
  if (registry == nullptr) return kernels::kUnreachable;
  const std::optional<std::size_t> row =
      registry->find({bytes_at(buffer), bytes}, {[this] { return group_->is_captured(); }, may_register});
  return row ? static_cast<kernels::Reach>(kernels::kFirstWindow + *row) : kernels::kUnreachable;
}

}  // namespace tutti::comm
