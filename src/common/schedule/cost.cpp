#include "schedule/cost.hpp"

#include <algorithm>
#include <optional>

#include "abi/shares.hpp"
#include "schedule/pipeline.hpp"
#include "schedule/tree.hpp"

namespace tutti::schedule {
namespace {

constexpr std::uint64_t kMiB = 1 << 20;

// In nanoseconds.
struct LinkCost {
  std::uint64_t per_hop;
  std::uint64_t per_mib;
};

constexpr std::uint64_t per_mib_at(std::uint64_t megabytes_per_second) {
  return std::max<std::uint64_t>(kMiB * 1000 / megabytes_per_second, 1);
}

// Typical figures. The bandwidths stand in where the machine does not tell its own.
constexpr LinkCost kPeerAccess = {3'000, per_mib_at(200'000)};
constexpr LinkCost kHostMemory = {3'000, per_mib_at(15'000)};
constexpr LinkCost kNetwork = {15'000, per_mib_at(12'500)};  // of one rail
// What a block spends on a slice, and a proxy on a message, however short.
constexpr std::uint64_t kPerSlice = 1'000;
constexpr std::uint64_t kPerSkippedStep = 100;
constexpr std::uint64_t kPerMessage = 1'000;
constexpr std::uint64_t kPerSocketMessage = 8'000;

// Up to this count, the bytes that rounding a partial sum would save are not worth the precision.
constexpr std::uint64_t kMostExactBytes = 16 << 10;

LinkCost at_speed(LinkCost typical, std::uint32_t megabytes_per_second) {
  return {typical.per_hop, megabytes_per_second != 0 ? per_mib_at(megabytes_per_second) : typical.per_mib};
}

std::uint64_t scale(std::uint64_t per_mib, std::uint64_t bytes) {
  return bytes / kMiB * per_mib + bytes % kMiB * per_mib / kMiB;
}

// The job's size and links. A leader is a host, or a rank if there is one host.
class Cluster {
 public:
  Cluster(const CommLayout& layout, const std::optional<Hierarchy>& hierarchy)
      : layout_(layout),
        hierarchy_(hierarchy),
        ranks_(layout.ranks),
        spans_hosts_(layout.hosts.size() > 1),
        leaders_(spans_hosts_ ? layout.hosts.size() : ranks_),
        chain_hops_(spans_hosts_ ? layout.largest_host() - 1 : 0),
        inside_(at_speed(!layout.on_cpus && (layout.direct || spans_hosts_) ? kPeerAccess : kHostMemory,
                         layout.speeds.inside)),
        across_(spans_hosts_ ? at_speed(kNetwork, layout.speeds.rail) : inside_),
        per_message_(layout.speeds.over_sockets ? kPerSocketMessage : kPerMessage),
        host_per_mib_(over_rails(spans_hosts_ ? std::min(rail_count(layout), layout.smallest_host()) : 1)) {}

  [[nodiscard]] std::vector<Cost> costs(Collective collective, AlgorithmChoice algorithm) const {
    if (algorithm == AlgorithmChoice::direct) {
      if (collective > Collective::broadcast || (layout_.direct && ranks_ > 1)) return {direct(collective)};
      return {};
    }
    if (collective > Collective::broadcast) return {};
    const bool in_order = layout_.reproducible && reduces(collective);
    std::vector<Cost> all;
    if (algorithm == AlgorithmChoice::ring) all.push_back(in_order ? chain(collective) : ring(collective));
    if (algorithm == AlgorithmChoice::tree && !in_order && has_tree(collective))
      all.push_back(tree(collective));
    if (algorithm == AlgorithmChoice::hierarchical && hierarchy_) {
      for (const Form& form : hierarchy_->forms(collective))
        all.push_back(hierarchical(*hierarchy_, form, collective));
    }
    for (Cost& cost : all) {
      if (ranks_ > 1 && reduces(collective)) cost.partials = std::max(cost.partials, Partials::exact);
    }
    return all;
  }

 private:
  // What a MiB takes out of a host, if it is spread over so many rails.
  [[nodiscard]] std::uint64_t over_rails(std::uint64_t rails) const {
    const std::uint64_t at_least =
        spans_hosts_ && layout_.speeds.host != 0 ? per_mib_at(layout_.speeds.host) : 1;
    return std::max(across_.per_mib / rails, at_least);
  }

  [[nodiscard]] bool has_tree(Collective collective) const {
    return !kernels::has_chunk_per_rank(collective) &&
           ranks_ > (collective == Collective::all_reduce ? 1 : 2) &&
           (!hierarchy_ || hierarchy_->leaves_room_for_trees());
  }

  // The hops between leaders and along chains.
  [[nodiscard]] Cost path(std::uint64_t across, std::uint64_t inside) const {
    return {.latency = across * across_.per_hop + inside * inside_.per_hop,
            .fill_per_mib = across * across_.per_mib + inside * inside_.per_mib,
            .hops = static_cast<int>(across + inside)};
  }

  // From a ring's first rank to its last, some times over.
  [[nodiscard]] Cost laps(std::uint64_t count) const {
    return path(count * (leaders_ - 1), count * (ranks_ - leaders_));
  }

  // With this traffic out of each host, and out of each rank of a chain.
  [[nodiscard]] std::uint64_t busiest(std::uint64_t across_per_mib, std::uint64_t inside_copies) const {
    return std::max(across_per_mib, chain_hops_ > 0 ? inside_copies * inside_.per_mib : 0);
  }

  // Of the bytes that each of the ranks sends, where each has a chunk.
  [[nodiscard]] std::uint64_t exchange_per_mib(Collective collective) const {
    const std::uint64_t one = busiest(host_per_mib_, 1);
    if (collective == Collective::all_reduce) return 2 * one * (ranks_ - 1) / ranks_;
    const bool once = collective == Collective::reduce || collective == Collective::broadcast;
    return once ? one : one * (ranks_ - 1);
  }

  [[nodiscard]] Cost direct(Collective collective) const {
    Cost cost = {.latency = (collective == Collective::all_reduce ? 2 : 1) * across_.per_hop,
                 .per_mib = exchange_per_mib(collective)};
    if (collective == Collective::all_to_all && spans_hosts_) {
      const std::uint64_t own = chain_hops_ + 1;
      cost.per_mib = busiest(own * (ranks_ - own) * over_rails(own), chain_hops_);
    }
    if (is_transfer(collective)) cost.per_mib = across_.per_mib;
    return cost;
  }

  [[nodiscard]] Cost ring(Collective collective) const {
    Cost cost = laps(collective == Collective::all_reduce ? 2 : 1);
    cost.per_mib = exchange_per_mib(collective);
    // With a chunk for each rank, all links are busy from the start.
    if (!has_root(collective)) cost.fill_per_mib = 0;
    cost.hides_latency = spans_hosts_ && !has_root(collective);
    return cost;
  }

  [[nodiscard]] Cost chain(Collective collective) const {
    Cost cost = laps(2);
    cost.per_mib = 2 * busiest(across_.per_mib, 1) * (collective == Collective::reduce_scatter ? ranks_ : 1);
    return cost;
  }

  // A rank that serves several links in turn keeps each less busy than a ring's.
  [[nodiscard]] Cost tree(Collective collective) const {
    const std::uint64_t ways = collective == Collective::all_reduce ? 2 : 1;
    const std::uint64_t radius = tree_radius(static_cast<int>(leaders_));
    Cost cost = ranks_ == 2
                    ? laps(1)
                    : path(ways == 2 ? 2 * radius : std::min(2 * radius, leaders_ - 1), 2 * chain_hops_);
    const std::uint64_t copies = std::min(leaders_ - 1, layout_.channels == 1 ? ways + 1 : ways);
    cost.per_mib = busiest(copies * host_per_mib_, ways) * 5 / 4;
    // A leader sends to its two children in turn.
    if (spans_hosts_ && leaders_ > 2) cost.latency += radius * per_message_;
    return cost;
  }

  // The chunks that the busiest rank of a rail sends on it.
  [[nodiscard]] std::uint64_t messages_of(const Hierarchy& hierarchy, const Form& form,
                                          Collective collective) const {
    if (hierarchy.is_pair(form, collective)) return 1;
    const Fan fan = hierarchy.across(form);
    std::vector<std::uint64_t> sent(leaders_);
    for (int distance = 0; distance < fan.size(); ++distance) {
      const bool sums_too = collective == Collective::all_reduce && distance > 0;
      const std::size_t count = fan.children(distance).size() + (sums_too ? 1 : 0);
      for (int owner = 0; owner < std::max(form.owners, 1); ++owner)
        sent[(owner + distance) % leaders_] += count;
    }
    const int layers = kernels::divide_up(layout_.largest_host(), hierarchy.rails());
    return std::ranges::max(sent) * (kernels::has_chunk_per_rank(collective) ? layers : 1);
  }

  // A fan takes one route through a host. Where there are several, it fills them only if it is direct.
  [[nodiscard]] std::uint64_t inside_copies(const Fan& inside) const {
    return inside.depth() <= 1 ? 1 : layout_.routes();
  }

  // Of a form with one chunk, whose channels take the rails in turn.
  [[nodiscard]] Cost with_one_chunk(const Hierarchy& hierarchy, const Form& form,
                                    Collective collective) const {
    const std::uint64_t ways = collective == Collective::all_reduce ? 2 : 1;
    const bool is_pair = hierarchy.is_pair(form, collective);
    const Fan inside = hierarchy.inside(form);
    Cost cost = path(is_pair ? 1 : ways * hierarchy.across(form).depth(), ways * inside.depth());
    cost.per_mib = busiest(messages_of(hierarchy, form, collective) * host_per_mib_,
                           (is_pair ? 3 : ways) * inside.strides().size() * inside_copies(inside));
    // An all-reduce starts a round only when the results of the one before have come back.
    if (ways == 2) {
      const std::uint64_t round =
          std::uint64_t{kSlicesPerStep} * std::max(layout_.step_slot_bytes, 1U) * layout_.channels;
      cost.per_mib += cost.latency * kMiB / round;
    }
    return cost;
  }

  // The time that a form takes for a byte, beside one of two rings.
  [[nodiscard]] std::uint64_t percent_of_rings(const Form& form, Collective collective) const {
    // Even rings idle a little, and a pipeline does not. But on PCIe a direct exchange crowds the bridges.
    if (form.is_pipelined && layout_.has_fast_hosts()) return 90;
    // Wider fans send in bursts, and their links idle in between. With multicast it is the ring inside a host
    // that loses, since its blocks store each chunk twice. That sways no reduction, since the bits of a sum
    // must not depend on whether the switch has passed its trial.
    const bool multicasts = layout_.multicast != kernels::Multicast::none && !reduces(collective) &&
                            layout_.algorithm.allows(collective, AlgorithmChoice::nvls);
    const bool is_slower_inside = (form.inside != Fan::kRing) != multicasts;
    const bool is_slower_across = form.across != Fan::kRing && !form.is_pipelined;
    return 100 + (is_slower_inside ? 10 : 0) + (is_slower_across ? 10 : 0);
  }

  [[nodiscard]] Cost with_many_chunks(const Hierarchy& hierarchy, const Form& form,
                                      Collective collective) const {
    const std::uint64_t ways = collective == Collective::all_reduce ? 2 : 1;
    const std::uint64_t chunks = hierarchy.chunks(form, collective);
    const Fan inside = hierarchy.inside(form);
    const Fan across = hierarchy.across(form);
    const std::uint64_t far = across.hops(across.in_waves());
    const std::uint64_t near = inside.hops(inside.by_distance());
    const std::uint64_t batches = kernels::divide_up(hierarchy.hosts(), hierarchy.batch(form));
    // While a host passes one batch on, the next is on its way.
    const Cost longest = path(ways * far, ways * near);
    const Cost in_turn = path(ways, ways * near * batches);
    Cost cost = in_turn.latency > longest.latency ? in_turn : longest;
    // A block takes the chunks one by one, and does about half of that while it would wait anyway.
    cost.latency += ways * chunks * kPerSlice / 2;
    cost.fill_per_mib = 0;
    cost.hides_latency = form.across == Fan::kRing;

    const std::uint64_t rails = hierarchy.rails();
    const std::uint64_t per_chunk_mib =
        std::max(messages_of(hierarchy, form, collective) * rails * over_rails(rails),
                 ways * chunks * inside_copies(inside) * inside_.per_mib * chain_hops_ / (chain_hops_ + 1));
    cost.per_mib = per_chunk_mib / (kernels::has_chunk_per_rank(collective) ? 1 : chunks);
    // A block passes over all steps in each round that fills or drains a pipeline.
    if (form.is_pipelined)
      cost.latency += Pipeline(across, collective).longest_lag() * ways * chunks * kPerSkippedStep;
    cost.per_mib = cost.per_mib * percent_of_rings(form, collective) / 100;
    return cost;
  }

  [[nodiscard]] Cost hierarchical(const Hierarchy& hierarchy, const Form& form, Collective collective) const {
    Cost cost = form.owners == 0 ? with_one_chunk(hierarchy, form, collective)
                                 : with_many_chunks(hierarchy, form, collective);
    // A hop's latency covers its own message.
    const std::uint64_t messages = messages_of(hierarchy, form, collective);
    const std::uint64_t hops =
        hierarchy.across(form).depth() * (collective == Collective::all_reduce ? 2 : 1);
    cost.latency += (messages - std::min(messages, hops)) * per_message_;
    cost.form = form;
    if (reduces(collective) && hierarchy.may_round(form, collective)) cost.partials = Partials::may_round;
    return cost;
  }

  const CommLayout& layout_;
  const std::optional<Hierarchy>& hierarchy_;
  std::uint64_t ranks_;
  bool spans_hosts_;
  std::uint64_t leaders_;
  std::uint64_t chain_hops_;  // of the longest
  LinkCost inside_;
  LinkCost across_;
  std::uint64_t per_message_;
  std::uint64_t host_per_mib_;  // over the rails that the channels take
};

}  // namespace

bool may_stay_narrow(const Shape& shape) {
  return shape.type == DataType::bfloat16 && (shape.op == Operator::sum || shape.op == Operator::avg) &&
         shape.bytes > kMostExactBytes;
}

std::uint64_t Cost::growth(const Shape& shape) const {
  const bool stays_narrow = partials == Partials::may_round && may_stay_narrow(shape);
  return partials == Partials::none || stays_narrow ? 1 : partial_growth(shape.type, shape.op);
}

std::uint64_t Cost::nanoseconds(const Shape& shape) const {
  // Half of an all-reduce moves results, which never grow.
  const std::uint64_t bytes = shape.collective == Collective::all_reduce
                                  ? shape.bytes * (1 + growth(shape)) / 2
                                  : shape.bytes * growth(shape);
  const std::uint64_t moving = scale(per_mib, bytes);
  return (hides_latency ? std::max(latency + moving / 2, moving + latency / hops) : latency + moving) +
         scale(fill_per_mib, std::min(bytes, kSmallestSlice));
}

std::vector<Cost> predict(const CommLayout& layout, const std::optional<Hierarchy>& hierarchy,
                          Collective collective, AlgorithmChoice algorithm) {
  return Cluster(layout, hierarchy).costs(collective, algorithm);
}

}  // namespace tutti::schedule
