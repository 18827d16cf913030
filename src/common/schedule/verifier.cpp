#include "schedule/verifier.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <tuple>

#include "abi/shares.hpp"
#include "abi/step_cursor.hpp"
#include "base/error.hpp"

namespace tutti::schedule {
namespace {

using kernels::kLinkRoles;
using kernels::schedule_link;
using kernels::Step;

constexpr std::size_t kRestOfProgram = 800;

#define TUTTI_REQUIRE(condition, ...) \
  if (!(condition)) fail(Status::internal_error, __VA_ARGS__)

std::span<const Step> route_of(const RankPlan& rank, int channel) {
  const kernels::Schedule& schedule = rank.plan.schedule;
  return std::span(rank.steps)
      .subspan(std::size_t{schedule.steps} * (channel % schedule.routes), schedule.steps);
}

kernels::Work work_of(const Shape& shape, const Plan& plan) {
  return {.bytes = shape.bytes,
          .share_bytes = plan.share_bytes,
          .root = shape.root,
          .collective = shape.collective,
          .channels = static_cast<std::uint8_t>(plan.channels)};
}

// One for a host's sum, and one for each hop of a tree between the hosts.
int most_roundings(const CommLayout& layout) {
  const std::size_t hosts = layout.hosts.size();
  return 1 + (hosts <= 16 ? 2 : static_cast<int>(std::bit_width(hosts - 1)));
}

constexpr std::uint64_t scramble(std::uint64_t value) {
  const std::uint64_t product = (value ^ value >> 29 ^ 0x5851F42D4C957F2D) * 0x9E3779B97F4A7C15;
  return product ^ product >> 32;
}

// A slice of the collective's data.
struct Place {
  std::uint32_t chunk = 0;
  std::uint32_t slice = 0;

  friend bool operator==(Place, Place) = default;
};

using RankSet = std::bitset<kMostVerifiedRanks>;

int first_of(const RankSet& ranks) {
  int rank = 0;
  while (!ranks.test(rank)) ++rank;
  return rank;
}

// What a slice of a buffer or a slot holds.
struct Symbol {
  RankSet inputs;
  std::uint64_t expression = 0;  // a hash of the operations and roundings, up to commutativity
  Place place;
  std::uint32_t bytes = 0;
  int roundings = 0;  // to a narrow type, of the input that has met the most
  bool partial = false;
  bool in_order = true;  // if folded, then from rank 0 upwards

  friend bool operator==(const Symbol&, const Symbol&) = default;
};

struct Fifo {
  std::vector<Symbol> slots;
  std::size_t sent = 0;
  std::size_t received = 0;
};

// One step on one slice.
struct Move {
  const Step& step;
  Place place;
  std::uint32_t bytes;

  [[nodiscard]] bool has(Step::Flag flag) const { return (step.flags & flag) != 0; }
};

// Every rank's block on one channel.
class Channel {
 public:
  Channel(const CommLayout& layout, const Shape& shape, std::span<const RankPlan> ranks, int channel,
          std::uint32_t slots)
      : layout_(layout),
        shape_(shape),
        ranks_(ranks),
        schedule_(ranks.front().plan.schedule),
        work_(work_of(shape, ranks.front().plan)),
        channel_(channel),
        slots_(slots),
        slices_(kernels::divide_up<std::uint64_t>(std::min(work_.share_bytes, work_.bytes),
                                                  schedule_.slice_bytes)),
        cursors_(ranks.size(), Cursor(0)),
        links_(ranks.size() * kLinkRoles),
        outgoing_(links_.size()),
        outputs_(ranks.size() * schedule_.chunks * slices_) {}

  void prove() {
    for (int rank = 0; rank < layout_.ranks; ++rank) connect(rank);
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < layout_.ranks; ++rank) moved = advance(rank) || moved;
    }
    for (int rank = 0; rank < layout_.ranks; ++rank) {
      const Cursor& at = cursors_[rank];
      TUTTI_REQUIRE(at.round == ranks_[rank].plan.schedule.rounds,
                    "deadlock on channel {}: rank {} waits in step {} of round {}", channel_, rank, at.step,
                    at.round);
    }
    for (const Fifo& link : links_)
      TUTTI_REQUIRE(link.sent == link.received, "a slot on channel {} is never received", channel_);
    for (Place place; place.chunk < schedule_.chunks; ++place.chunk) {
      for (place.slice = 0; bytes_at(place) > 0; ++place.slice) check_results(place);
    }
  }

 private:
  using Cursor = kernels::StepCursor;

  [[nodiscard]] int peer(int rank, int role, bool sending) const {
    return ranks_[rank].peers[schedule_link(channel_, role, sending)];
  }
  Fifo& incoming(int rank, int role) { return links_[rank * kLinkRoles + role]; }
  Fifo& outgoing(int rank, int role) { return *outgoing_[rank * kLinkRoles + role]; }
  // kLinkRoles if the rank has no such link.
  [[nodiscard]] int role_of(int rank, int other, bool sending) const {
    int role = 0;
    while (role < kLinkRoles && peer(rank, role, sending) != other) ++role;
    return role;
  }

  [[nodiscard]] std::uint32_t bytes_at(Place place) const {
    return kernels::share_of(work_, place.chunk, channel_)
        .slice(std::uint64_t{place.slice} * schedule_.slice_bytes, schedule_.slice_bytes)
        .bytes;
  }

  // A reduce-scatter's output is one chunk, whichever a step names.
  Symbol& output(int rank, Place place) {
    const std::size_t chunk = shape_.collective == Collective::reduce_scatter ? rank : place.chunk;
    return outputs_[(chunk * slices_ + place.slice) * ranks_.size() + rank];
  }

  void connect(int rank) {
    unsigned receives = 0;
    unsigned sends = 0;
    for (const Step& step : route_of(ranks_[rank], channel_)) {
      receives |= step.receives;
      sends |= step.sends;
    }
    each_role(sends, [&](int role) {
      check_end(rank, role, true);
      const int other = peer(rank, role, true);
      outgoing_[rank * kLinkRoles + role] = &incoming(other, role_of(other, rank, false));
    });
    each_role(receives, [&](int role) {
      check_end(rank, role, false);
      incoming(rank, role).slots.resize(slots_);
    });
    const Order& host = layout_.hosts[Member(layout_, rank).host].front();
    for (const bool sending : {false, true}) {
      const auto links =
          std::ranges::count_if(host, [&](int other) { return role_of(rank, other, sending) < kLinkRoles; });
      TUTTI_REQUIRE(links <= ranks_[rank].links_within_hosts,
                    "rank {} reserves no memory for its {} links within its host", rank, links);
    }
  }

  void check_end(int rank, int role, bool sending) const {
    const int other = peer(rank, role, sending);
    TUTTI_REQUIRE(
        other >= 0 && other < layout_.ranks && other != rank && role_of(other, rank, !sending) < kLinkRoles,
        "rank {} takes rank {} for its peer in role {} on channel {}, but not the reverse", rank, other, role,
        channel_);
  }

  // Runs the rank until it must wait. Returns whether it moved any data.
  bool advance(int rank) {
    const RankPlan& own = ranks_[rank];
    const std::span<const Step> route = route_of(own, channel_);
    Cursor& at = cursors_[rank];
    const auto has_bytes = [&](const Step& step, std::uint64_t /*offset*/) {
      return move_at(own, step, at).bytes > 0;
    };
    bool moved = false;
    for (; at.seek(own.plan.schedule, route.data(), has_bytes) && is_ready(rank, route[at.step]);
         ++at.slice, moved = true)
      run(rank, move_at(own, route[at.step], at));
    return moved;
  }

  [[nodiscard]] Move move_at(const RankPlan& own, const Step& step, const Cursor& at) const {
    std::uint32_t chunk =
        step.chunk >= at.repeat ? step.chunk - at.repeat : step.chunk + schedule_.chunks - at.repeat;
    if (!own.orders.empty())
      chunk = own.orders.at(channel_ % own.plan.schedule.routes * schedule_.chunks + chunk);
    const Place place = {chunk, (at.round - step.lag) * schedule_.slices + at.slice};
    return {step, place, bytes_at(place)};
  }

  bool is_ready(int rank, const Step& step) {
    bool ready = true;
    each_role(step.receives, [&](int role) {
      const Fifo& link = incoming(rank, role);
      ready = ready && link.received < link.sent;
    });
    each_role(step.sends, [&](int role) {
      const Fifo& link = outgoing(rank, role);
      ready = ready && link.sent - link.received < link.slots.size();
    });
    return ready;
  }

  void run(int rank, const Move& move) {
    const bool folds = move.has(Step::reduces);
    Symbol total;
    const auto take = [&](const Symbol& source) {
      total = total.inputs.none() ? source : fold(rank, total, source);
    };
    const auto take_earlier = [&](const Symbol& source) {
      TUTTI_REQUIRE(source.bytes == wire_bytes(move, folds),
                    "rank {} expects a size of {} bytes, but finds {}", rank, wire_bytes(move, folds),
                    source.bytes);
      TUTTI_REQUIRE(source.place == move.place, "rank {} finds slice {} of chunk {} out of order", rank,
                    source.place.slice, source.place.chunk);
      TUTTI_REQUIRE(source.partial == folds, "rank {} confuses a partial result with a final one", rank);
      take(source);
    };
    if (move.has(Step::reads_input)) take(read_input(rank, move));
    each_role(move.step.receives, [&](int role) {
      Fifo& link = incoming(rank, role);
      take_earlier(link.slots[link.received++ % slots_]);
    });

    total.partial = move.has(Step::partial);
    total.bytes = wire_bytes(move, total.partial);
    if (folds && partial_growth(shape_.type, shape_.op) > 1 && !(total.partial && schedule_.wide)) {
      total.expression = scramble(total.expression);
      // One input alone passes unchanged.
      total.roundings += total.inputs.count() > 1 ? 1 : 0;
      TUTTI_REQUIRE(total.roundings <= most_roundings(layout_), "rank {} rounds a sum {} times", rank,
                    total.roundings);
    }
    if (move.has(Step::writes_output)) write_output(rank, move, total);
    each_role(move.step.sends, [&](int role) {
      Fifo& link = outgoing(rank, role);
      TUTTI_REQUIRE(total.bytes <= layout_.step_slot_bytes, "rank {} overfills a slot with {} bytes", rank,
                    total.bytes);
      link.slots[link.sent++ % slots_] = total;
    });
  }

  [[nodiscard]] std::uint32_t wire_bytes(const Move& move, bool partial) const {
    return partial && schedule_.wide ? move.bytes * (sizeof(float) / size_of(shape_.type)) : move.bytes;
  }

  static Symbol fold(int rank, Symbol total, const Symbol& next) {
    TUTTI_REQUIRE((total.inputs & next.inputs).none(), "rank {} folds in the input of rank {} twice", rank,
                  first_of(total.inputs & next.inputs));
    // In rank order, a rank's own input meets the fold of all ranks before it.
    const std::size_t before = next.inputs.count();
    total.in_order = next.in_order && (next.inputs >> before).none() && total.inputs == RankSet(1) << before;
    total.roundings = std::max(total.roundings, next.roundings);
    total.inputs |= next.inputs;
    total.expression = scramble(total.expression + next.expression);
    return total;
  }

  Symbol read_input(int rank, const Move& move) {
    TUTTI_REQUIRE(shape_.collective != Collective::broadcast || rank == shape_.root,
                  "rank {} has no input to read", rank);
    const auto own = static_cast<std::uint32_t>(rank);
    // An all-gather's input is one chunk, whichever a step names.
    const Place place = {shape_.collective == Collective::all_gather ? own : move.place.chunk,
                         move.place.slice};
    const Symbol input = {RankSet(1) << own, scramble(own), place, move.bytes};
    const bool shared = shape_.collective != Collective::reduce_scatter || place.chunk == own;
    const Symbol& written = output(rank, place);
    TUTTI_REQUIRE(!shared || written.inputs.none() || written == input,
                  "in place, rank {} reads an input that it has overwritten", rank);
    return input;
  }

  void write_output(int rank, const Move& move, const Symbol& symbol) {
    TUTTI_REQUIRE(shape_.collective != Collective::reduce || rank == shape_.root,
                  "rank {} has no output to write", rank);
    TUTTI_REQUIRE(symbol.bytes == move.bytes, "rank {} writes a wide partial result to its output", rank);
    output(rank, move.place) = symbol;
  }

  void check_results(Place place) {
    RankSet inputs;
    for (int rank = 0; rank < layout_.ranks; ++rank)
      inputs[rank] = kernels::contributes(work_, rank, static_cast<int>(place.chunk));
    const Symbol* first = nullptr;
    for (int rank = 0; rank < layout_.ranks; ++rank) {
      if (!kernels::receives(work_, rank, static_cast<int>(place.chunk))) continue;
      const Symbol& result = output(rank, place);
      TUTTI_REQUIRE(result.inputs == inputs && result.place == place && !result.partial,
                    "rank {} lacks the result for slice {} of chunk {} on channel {}", rank, place.slice,
                    place.chunk, channel_);
      TUTTI_REQUIRE(result.in_order || !layout_.reproducible, "rank {}'s result is not folded in rank order",
                    rank);
      if (first == nullptr) first = &result;
      TUTTI_REQUIRE(result.expression == first->expression, "rank {} may get other bits than its peers",
                    rank);
    }
  }

  const CommLayout& layout_;
  const Shape& shape_;
  std::span<const RankPlan> ranks_;
  const kernels::Schedule& schedule_;  // for what all ranks agree on
  kernels::Work work_;
  int channel_;
  std::uint32_t slots_;
  std::size_t slices_;  // of the longest share
  std::vector<Cursor> cursors_;
  std::vector<Fifo> links_;      // by receiver and role
  std::vector<Fifo*> outgoing_;  // by sender and role
  std::vector<Symbol> outputs_;
};

auto cut_of(const Plan& plan) {
  const kernels::Schedule& schedule = plan.schedule;
  return std::tuple(plan.algorithm, plan.channels, plan.share_bytes, schedule.chunks, schedule.slice_bytes,
                    schedule.slices, schedule.wide);
}

void check_cover(const CommLayout& layout, const Shape& shape, const Plan& plan) {
  const bool stepwise = plan.algorithm == kernels::Algorithm::steps;
  const bool per_rank = kernels::has_chunk_per_rank(shape.collective);
  std::uint64_t chunks =
      stepwise ? plan.schedule.chunks : kernels::owner_count(shape.collective, layout.ranks);
  if (plan.algorithm == kernels::Algorithm::two_shot_ll) chunks = layout.ranks;
  TUTTI_REQUIRE(!per_rank || chunks == static_cast<std::uint64_t>(layout.ranks),
                "the plan lacks a chunk for each rank");
  if (per_rank || kernels::is_one_hop(plan.algorithm)) chunks = 1;
  TUTTI_REQUIRE(plan.channels >= 1 && plan.channels <= layout.channels &&
                    chunks * plan.channels * plan.share_bytes >= shape.bytes,
                "the shares do not cover the data");
  TUTTI_REQUIRE((plan.share_bytes | plan.schedule.slice_bytes) % size_of(shape.type) == 0,
                "the plan cuts an element");
  if (!stepwise || layout.ranks == 1) return;
  const bool widens = reduces(shape.collective) && partial_growth(shape.type, shape.op) > 1;
  const bool may_round = shape.type == DataType::bfloat16 &&
                         (shape.op == Operator::sum || shape.op == Operator::avg) &&
                         layout.hosts.size() > 1 && !layout.reproducible;
  TUTTI_REQUIRE(plan.schedule.wide == widens || (may_round && widens),
                "partial results travel in the wrong type");
}

void check_step(const Step& step, const kernels::Schedule& schedule, const CommLayout& layout,
                const Shape& shape) {
  if (step.repeat == 0) return;
  const int sources = std::popcount(step.receives) + ((step.flags & Step::reads_input) != 0 ? 1 : 0);
  const bool folds = (step.flags & Step::reduces) != 0;
  TUTTI_REQUIRE(folds ? sources >= 1 : sources == 1, "a step has {} sources", sources);
  TUTTI_REQUIRE(step.sends != 0 || (step.flags & Step::writes_output) != 0, "a step has no destination");
  TUTTI_REQUIRE(folds ? reduces(shape.collective) : (step.flags & Step::partial) == 0,
                "a step confuses copying with reducing");
  TUTTI_REQUIRE(folds || layout.ranks > 1 || shape.op != Operator::premul_sum,
                "a lone rank skips its scalar");
  TUTTI_REQUIRE((kernels::ends_of(step) & ~schedule.ends) == 0,
                "a step uses a link that its kernel does not load");
  TUTTI_REQUIRE(step.chunk < schedule.chunks && step.repeat <= schedule.chunks,
                "a step names a chunk that does not exist");
}

#undef TUTTI_REQUIRE

}  // namespace

RankPlan::RankPlan(const Planner& planner, const Plan& own_plan)
    : plan(own_plan), peers(planner.peers()), links_within_hosts(planner.links_within_hosts()) {
  if (plan.routes == nullptr) return;
  steps = plan.routes->steps;
  is_stored = plan.routes->first_stored.has_value();
  if (const std::optional<std::size_t> first = plan.routes->first_order) {
    orders = planner.orders();
    orders.erase(orders.begin(), orders.begin() + static_cast<std::ptrdiff_t>(*first));
  }
}

void verify(const CommLayout& layout, const Shape& shape, std::span<const RankPlan> ranks,
            std::uint32_t slots) {
  if (layout.ranks > kMostVerifiedRanks || std::ssize(ranks) != layout.ranks)
    fail(Status::invalid_argument, "the verifier needs a plan for each rank, of at most {}",
         kMostVerifiedRanks);
  const Plan& plan = ranks.front().plan;
  for (const RankPlan& rank : ranks) {
    if (cut_of(rank.plan) != cut_of(plan))
      fail(Status::internal_error, "rank {} cuts the data unlike rank 0", &rank - ranks.data());
    if (rank.steps.size() >
        (rank.is_stored ? kernels::kMostSteps : (kernels::kGpuProgramBytes - kRestOfProgram) / sizeof(Step)))
      fail(Status::internal_error, "the steps of rank {} do not fit a program", &rank - ranks.data());
    for (const Step& step : rank.steps) check_step(step, rank.plan.schedule, layout, shape);
  }
  check_cover(layout, shape, plan);
  if (plan.algorithm != kernels::Algorithm::steps) return;
  for (int channel = 0; channel < plan.channels; ++channel)
    Channel(layout, shape, ranks, channel, slots).prove();
}

}  // namespace tutti::schedule
