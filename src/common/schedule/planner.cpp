#include "schedule/planner.hpp"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "abi/shares.hpp"
#include "schedule/hierarchical.hpp"
#include "schedule/tree.hpp"

namespace tutti::schedule {
namespace {

using kernels::divide_up;
using kernels::round_up;

// One shot sends each byte to every peer, and twice over with its flags. Without a fast path it wins while a
// rank sends less than this; on a CPU, while it reads less than this.
constexpr std::uint64_t kOneShotTraffic = 256 << 10;
// Zero copy seems to win sooner only if a benchmark never rewrites its inputs, which stay in the reader's
// cache.
constexpr std::uint64_t kCpuOneShotTraffic = 32 << 10;

// Beyond this many slices a share, not even a setting makes a call travel as packets.
constexpr std::uint64_t kMostSlices = 16;

// The traffic that makes another channel worth its block.
constexpr std::uint64_t kOneShotPerChannel = 4 << 10;
constexpr std::uint64_t kTwoShotPerChannel = 16 << 10;
constexpr std::uint64_t kNetworkPerChannel = 128 << 10;
// Nor should another channel cut messages shorter than this.
constexpr std::uint64_t kShortestMessage = 16 << 10;
constexpr std::uint64_t kShortestSocketMessage = 64 << 10;

// Longer routes stay in device memory if they can, which leaves a program's room to more calls.
constexpr std::size_t kMostCarriedSteps = 8;

constexpr std::uint64_t kSlicesPerShare = 4;
// What two shots move between two signals, at the least. A wide block moves twice as much.
constexpr std::uint64_t kSmallestRound = 64 << 10;

int most_channels(const CommLayout& layout, const Shape& shape) {
  return shape.limits.max_channels > 0 ? std::min<int>(layout.channels, shape.limits.max_channels)
                                       : layout.channels;
}

// What one shot on all channels moves of each chunk.
std::uint64_t shot_bytes(const CommLayout& layout, const Shape& shape) {
  return std::uint64_t{kernels::shot_slice_bytes(layout.ranks)} * most_channels(layout, shape);
}

bool has_fast_shots(const CommLayout& layout, const Shape& shape) {
  return kernels::has_fast_shots(layout.ranks, shape.collective, shape.type, shape.op);
}

// The full algorithms start as slowly as this many shots of a fast path run. Staged, those of two hops fence
// twice.
std::uint64_t quick_shots(const CommLayout& layout, const Shape& shape) {
  const bool is_staged = !layout.zero_copy || !layout.one_process;
  return is_staged && !kernels::has_chunk_per_rank(shape.collective) ? 4 : 2;
}

// Whether the call can be a reduce-scatter or a scatter, followed by an all-gather.
bool can_split(const CommLayout& layout, const Shape& shape) {
  return shape.collective == Collective::all_reduce ||
         (shape.collective == Collective::broadcast && layout.ranks > 2);
}

std::uint64_t most_for_one_shot(const CommLayout& layout, const Shape& shape) {
  if (layout.on_cpus)
    return kCpuOneShotTraffic / (shape.collective == Collective::broadcast ? 1 : layout.ranks - 1);
  if (!has_fast_shots(layout, shape))
    return std::min(kOneShotTraffic / (layout.ranks - 1), shot_bytes(layout, shape));
  // A call that would take a second shot moves fewer bytes as two shots, if it can split.
  return shot_bytes(layout, shape) * (can_split(layout, shape) ? 1 : quick_shots(layout, shape));
}

// The user's limit comes first, then the measured one.
bool suits_one_shot(const CommLayout& layout, const Shape& shape) {
  if (layout.one_shot_bytes >= 0) return shape.bytes <= static_cast<std::uint64_t>(layout.one_shot_bytes);
  const std::optional<Choice> tuned = tuned_choice(layout.tuning, shape.collective, shape.bytes);
  if (tuned && traits_of(*tuned).algorithm == AlgorithmChoice::direct) return tuned == Choice::one_shot;
  return shape.bytes <= most_for_one_shot(layout, shape);
}

bool suits_split_shots(const CommLayout& layout, const Shape& shape) {
  return has_fast_shots(layout, shape) &&
         shape.bytes <= shot_bytes(layout, shape) * layout.ranks * (quick_shots(layout, shape) / 2);
}

// Shares start at a pack, and long ones at a cache line.
std::uint64_t share_for(std::uint64_t chunk_bytes, int channels) {
  const std::uint64_t share = divide_up<std::uint64_t>(chunk_bytes, channels);
  return round_up<std::uint64_t>(share, share > kernels::kInboxData ? 512 : 16);
}

std::uint64_t chunk_bytes(const Shape& shape, int chunks) {
  return kernels::has_chunk_per_rank(shape.collective) ? shape.bytes
                                                       : divide_up<std::uint64_t>(shape.bytes, chunks);
}

Steps alone(const Shape& shape) {
  Steps steps;
  shape.op == Operator::premul_sum ? steps.receive_reduce({}, kWhole) : steps.keep_send(kWhole, {});
  return steps;
}

Steps along(const Ring& ring, const Shape& shape, bool as_chain) {
  Steps steps;
  switch (shape.collective) {
    case Collective::all_reduce:
      (as_chain ? chain_all_reduce : ring_all_reduce)(ring, steps);
      break;
    case Collective::reduce_scatter:
      (as_chain ? chain_reduce_scatter : ring_reduce_scatter)(ring, steps);
      break;
    case Collective::reduce:
      (as_chain ? chain_reduce : ring_reduce)(ring, shape.root, steps);
      break;
    case Collective::broadcast:
      ring_broadcast(ring, shape.root, steps);
      break;
    default:
      ring_all_gather(ring, steps);
  }
  return steps;
}

Steps along(const Branch& branch, Collective collective) {
  Steps steps;
  (collective == Collective::all_reduce ? tree_all_reduce
   : collective == Collective::reduce   ? tree_reduce
                                        : tree_broadcast)(branch, steps);
  return steps;
}

// Route r has the links of peers[r].
Routes pack(const std::vector<Steps>& per_route, std::span<const Peers> peers, int chunks = 1) {
  Routes routes{.count = static_cast<int>(per_route.size()), .chunks = chunks};
  std::size_t longest = 0;
  for (const Steps& steps : per_route) longest = std::max(longest, steps.list().size());
  for (std::size_t route = 0; route < per_route.size(); ++route) {
    std::uint64_t moves = 0;
    LinkLoad& load = routes.loads.emplace_back();
    for (const NamedStep& step : per_route[route].list()) {
      routes.steps.push_back({peers[route].roles_of(step.from, false), peers[route].roles_of(step.to, true),
                              static_cast<std::uint8_t>(step.flags), static_cast<std::uint32_t>(step.lag),
                              static_cast<std::uint32_t>(step.chunks.first),
                              static_cast<std::uint32_t>(step.chunks.count)});
      routes.longest_lag = std::max<std::uint32_t>(routes.longest_lag, step.lag);
      load.ends |= kernels::ends_of(routes.steps.back());
      auto& sent = (step.flags & kernels::Step::partial) != 0 ? load.partials : load.results;
      each_role(routes.steps.back().sends, [&](int role) { sent[role] += step.chunks.count; });
      moves += step.chunks.count;
    }
    routes.steps.resize(round_up(routes.steps.size(), longest));
    routes.ends |= load.ends;
    routes.moves_per_round = std::max(routes.moves_per_round, moves);
  }
  return routes;
}

bool are_same(const Routes& a, const Routes& b) {
  const auto fields = [](const kernels::Step& step) {
    return std::tuple(step.receives, step.sends, step.flags, step.lag, step.chunk, step.repeat);
  };
  return a.count == b.count && a.chunks == b.chunks && a.slices == b.slices &&
         a.first_order == b.first_order && std::ranges::equal(a.steps, b.steps, {}, fields, fields);
}

// Only such a form has a step for each chunk. It has no root, so all its routes are known at init.
bool can_be_stored(const Form& form) { return form.owners > 0; }

// The bytes of a chunk that make another channel worth its block.
std::uint64_t steps_per_channel(const CommLayout& layout, int chunks) {
  if (layout.hosts.size() == 1) return kernels::kMaxLinkLLBytes;
  return std::max(kNetworkPerChannel / chunks,
                  layout.speeds.over_sockets ? kShortestSocketMessage : kShortestMessage);
}

}  // namespace

Plan narrowed(Plan plan, std::uint64_t bytes, const CommLayout& layout) {
  if (plan.algorithm != kernels::Algorithm::one_shot_ll || bytes == 0) return plan;
  const std::uint64_t most = kernels::shot_slice_bytes(layout.ranks);
  plan.channels = static_cast<int>(std::min<std::uint64_t>(plan.channels, divide_up(bytes, most)));
  plan.share_bytes = share_for(bytes, plan.channels);
  return plan;
}

Planner::Planner(CommLayout layout, int rank) : layout_(std::move(layout)), rank_(rank), model_(layout_) {
  const Member member(layout_, rank);
  for (Order& order : ring_orders(layout_)) {
    needs_orders_ = needs_orders_ || !std::ranges::is_sorted(order);
    rails_.emplace_back(layout_, tree_at(static_cast<int>(rings_.size())), member);
    rings_.emplace_back(std::move(order), rank);
  }
  if (model_.hierarchy() && !std::ranges::is_sorted(hierarchical_order(layout_))) needs_orders_ = true;
  if (layout_.reproducible) chain_.emplace(rank_order(layout_), rank);
  for (int tree = 0, count = tree_count(layout_); tree < count; ++tree) peers_.push_back(peers_of(tree));
  if (layout_.hosts.size() > 1) fit_slots();
}

bool Planner::uses(AlgorithmChoice algorithm, bool as_chain) const {
  return layout_.ranks > 1 && std::ranges::any_of(kPlannedCollectives, [&](Collective collective) {
           return model_.allows(collective, algorithm) &&
                  (layout_.reproducible && reduces(collective)) == as_chain;
         });
}

// Channels that share a route must have the same roles for its links. So the algorithms with the fewest
// routes come first.
Peers Planner::peers_of(int tree) const {
  Peers peers;
  const auto name_tree = [&] {
    if (uses(AlgorithmChoice::tree)) Tree(rails_, tree_at(tree)).name_peers(peers);
  };
  if (const auto& hierarchy = model_.hierarchy(); hierarchy && uses(AlgorithmChoice::hierarchical))
    Hierarchical(layout_, *hierarchy, rank_).name_peers(peers);
  if (chain_ && uses(AlgorithmChoice::ring, true)) chain_->name_peers(peers);
  if (layout_.has_one_tree) name_tree();
  if (uses(AlgorithmChoice::ring)) rings_[tree % rings_.size()].name_peers(peers);
  name_tree();
  return peers;
}

void Planner::set_speeds(const LinkSpeeds& speeds) {
  layout_.speeds = speeds;
  model_ = Model(layout_);
}

void Planner::set_multicast(kernels::Multicast most) {
  layout_.multicast = most;
  model_ = Model(layout_);
}

Plan Planner::plan(const Shape& shape) {
  const AlgorithmChoice algorithm = model_.choose(shape);
  if (algorithm != AlgorithmChoice::direct)
    return plan_steps(shape, algorithm, model_.cost(shape, algorithm));
  const bool takes_slots =
      layout_.on_cpus && layout_.protocol.forced(shape.collective) != ProtocolChoice::low_latency;
  if (const std::optional<Plan> plan = takes_slots ? one_shot_simple(shape) : as_ll(shape)) return *plan;
  return two_shot(shape);
}

Plan Planner::plan_steps(const Shape& shape, AlgorithmChoice algorithm, const Cost& cost) {
  return stepwise(shape, cost, routes_for(shape, algorithm, cost));
}

Plan Planner::plan_local(const Shape& shape, LocalPass pass) const {
  const auto routes_of = [](void (Steps::*step)(Chunks)) {
    Steps steps;
    (steps.*step)(kWhole);
    return pack({steps}, std::array<Peers, 1>());
  };
  // They outlive the calls that are made during exit.
  static const Routes& widening = *new Routes(routes_of(&Steps::begin_reduction_here));
  static const Routes& completing = *new Routes(routes_of(&Steps::end_reduction_here));
  Plan plan =
      stepwise(shape, {.partials = Partials::exact}, pass == LocalPass::widen ? widening : completing);
  plan.waits = 0;
  return plan;
}

std::vector<int> Planner::peers() const {
  std::vector<int> all(kernels::schedule_link(layout_.channels, 0, false), -1);
  for (int channel = 0; channel < layout_.channels; ++channel) {
    for (const bool sending : {false, true})
      std::ranges::copy(peers_[channel % peers_.size()].of(sending),
                        all.begin() + kernels::schedule_link(channel, 0, sending));
  }
  return all;
}

int Planner::links_within_hosts() const {
  int links = (uses(AlgorithmChoice::ring) ? 1 : 0) + (uses(AlgorithmChoice::ring, true) ? 1 : 0);
  if (uses(AlgorithmChoice::tree)) links += layout_.hosts.size() == 1 ? 3 : 2;
  if (const auto& hierarchy = model_.hierarchy(); hierarchy && uses(AlgorithmChoice::hierarchical))
    links += static_cast<int>(hierarchy->inside(hierarchy->widest()).strides().size());
  return std::min({links, layout_.largest_host() - 1, kernels::kLinkRoles});
}

// The most that any rank has in one direction, on all channels.
std::uint64_t Planner::network_links() const {
  const int hosts = static_cast<int>(layout_.hosts.size());
  const auto& hierarchy = model_.hierarchy();
  const int on_every_channel = hierarchy && uses(AlgorithmChoice::hierarchical)
                                   ? static_cast<int>(hierarchy->across(hierarchy->widest()).strides().size())
                                   : 0;
  const int on_own_rail = std::min(1 + (uses(AlgorithmChoice::tree) ? 3 : 0), hosts - 1 - on_every_channel) +
                          (rings_keep_rails(layout_) ? 0 : 1);
  const int rails = std::min(rail_count(layout_), layout_.smallest_host());
  return on_every_channel * layout_.channels + on_own_rail * divide_up(layout_.channels, rails) +
         (chain_ ? layout_.channels : 0);
}

void Planner::fit_slots() {
  constexpr std::uint64_t kPage = 4 << 10;
  const std::uint64_t in_host = std::max(links_within_hosts() * layout_.channels, 1);
  const std::uint64_t most =
      std::min(kNetworkStepBytes / network_links(), kHostStepBytes / in_host) / kStepSlots;
  layout_.step_slot_bytes =
      static_cast<std::uint32_t>(std::min<std::uint64_t>(layout_.step_slot_bytes, most / kPage * kPage));
}

// Twice the slots keep a long wire full.
std::uint32_t Planner::network_slots() const {
  constexpr std::uint32_t kDeep = 2 * kStepSlots;
  return network_links() * kDeep * layout_.step_slot_bytes <= kNetworkStepBytes ? kDeep : kStepSlots;
}

std::vector<std::int32_t> Planner::orders() const {
  std::vector<std::int32_t> all;
  if (!needs_orders_) return all;
  const auto append = [&](const Order& order) { all.insert(all.end(), order.begin(), order.end()); };
  for (const Ring& ring : rings_) append(ring.order());
  if (model_.hierarchy()) append(hierarchical_order(layout_));
  return all;
}

const std::vector<kernels::Step>& Planner::stored_steps() {
  for (const Collective collective : kPlannedCollectives) {
    for (const Cost& cost : model_.costs(collective, AlgorithmChoice::hierarchical)) {
      if (can_be_stored(cost.form)) routes_for({collective}, AlgorithmChoice::hierarchical, cost);
    }
  }
  return stored_steps_;
}

int Planner::channels_for(const Shape& shape, std::uint64_t bytes, std::uint64_t per_channel) const {
  if (bytes == 0) return 1;
  const int most = most_channels(layout_, shape);
  const int fewest = std::min<int>(std::max<int>(layout_.min_channels, shape.limits.min_channels), most);
  return static_cast<int>(std::clamp<std::uint64_t>(divide_up(bytes, per_channel), fewest, most));
}

std::optional<Plan> Planner::as_ll(const Shape& shape) const {
  const ProtocolChoice protocol = layout_.protocol.forced(shape.collective);
  if (protocol == ProtocolChoice::simple) return std::nullopt;
  const bool is_forced = protocol == ProtocolChoice::low_latency;
  const bool suits = suits_one_shot(layout_, shape);
  const bool splits = !suits && can_split(layout_, shape);
  if (!is_forced && !suits && !(splits && suits_split_shots(layout_, shape))) return std::nullopt;

  const std::uint64_t chunk = chunk_bytes(shape, splits ? layout_.ranks : 1);
  const std::uint64_t slice = kernels::shot_slice_bytes(layout_.ranks);
  if (chunk > kMostSlices * shot_bytes(layout_, shape)) return std::nullopt;
  const int channels = channels_for(shape, chunk, std::min(slice, kOneShotPerChannel / layout_.ranks));
  const std::uint64_t share = share_for(chunk, channels);
  return Plan{splits ? kernels::Algorithm::two_shot_ll : kernels::Algorithm::one_shot_ll, channels, share,
              std::max<std::uint64_t>(divide_up(share, slice), 1) * (splits ? 2 : 1)};
}

std::optional<Plan> Planner::one_shot_simple(const Shape& shape) const {
  // A CPU runs its channels in turn, so it takes no more than it must.
  const int channels = channels_for(shape, shape.bytes, std::max<std::uint64_t>(shape.bytes, 1));
  const std::uint64_t share = share_for(shape.bytes, channels);
  const std::uint64_t slice = kernels::outbox_slice_bytes(shape.collective, layout_.ranks);
  if (!suits_one_shot(layout_, shape) || share > kMostSlices * slice) return std::nullopt;
  return Plan{kernels::Algorithm::one_shot_simple, channels, share,
              std::max<std::uint64_t>(divide_up(share, slice), 1)};
}

Plan Planner::two_shot(const Shape& shape) const {
  const std::uint64_t chunk = chunk_bytes(shape, kernels::owner_count(shape.collective, layout_.ranks));
  const int channels = channels_for(shape, chunk, kTwoShotPerChannel / layout_.ranks);
  const std::uint64_t share = share_for(chunk, channels);
  // A short share takes smaller slices, so that its stages still overlap.
  const std::uint64_t wanted =
      std::max(share / kSlicesPerShare, kSmallestRound * (layout_.has_wide_blocks ? 2 : 1) / layout_.ranks);
  int shift = 0;
  while (!layout_.on_cpus && layout_.slot_bytes >> (shift + 1) >= wanted &&
         layout_.slot_bytes % (1024 << shift) == 0)
    ++shift;
  return {kernels::Algorithm::two_shot_simple, channels, share,
          divide_up<std::uint64_t>(share, layout_.slot_bytes >> shift) + 2, shift};
}

Plan Planner::stepwise(const Shape& shape, const Cost& cost, const Routes& routes) const {
  const std::uint64_t growth = cost.growth(shape);
  const std::uint64_t chunk = chunk_bytes(shape, routes.chunks);
  const int channels = channels_for(shape, chunk, steps_per_channel(layout_, routes.chunks) / growth);
  const std::uint64_t share = share_for(chunk, channels);

  std::uint64_t slice = layout_.step_slot_bytes / growth;
  // With one chunk, only slices keep all the hops busy at once.
  if (routes.chunks == 1)
    slice = std::min(slice, std::max(kSmallestSlice, round_up<std::uint64_t>(share / (cost.hops + 1), 512)));
  if (!layout_.on_cpus && layout_.hosts.size() == 1)
    slice = std::min(
        slice, std::max(kSmallestSlice / 2 / growth, round_up<std::uint64_t>(share / kSlicesPerStep, 512)));
  // Packets need no fence, and win as long as they take no further round.
  const ProtocolChoice protocol = layout_.protocol.forced(shape.collective);
  const bool fits_ll = protocol == ProtocolChoice::automatic && !layout_.on_cpus &&
                       layout_.hosts.size() == 1 &&
                       share * growth <= std::uint64_t{kSlicesPerStep} * kernels::kMaxLinkLLBytes;
  if (protocol == ProtocolChoice::low_latency || fits_ll)
    slice = std::min(slice, kernels::kMaxLinkLLBytes / growth);
  if (layout_.ranks == 1) slice = (1U << 30) / growth;
  const std::uint64_t rounds = divide_up(share, slice * routes.slices);

  const kernels::Schedule schedule = {
      .chunks = static_cast<std::uint32_t>(routes.chunks),
      .slice_bytes = static_cast<std::uint32_t>(slice),
      .rounds = static_cast<std::uint32_t>(rounds + routes.longest_lag),
      .ends = routes.ends,
      .steps = static_cast<std::uint16_t>(routes.steps.size() / routes.count),
      .slices = static_cast<std::uint8_t>(routes.slices),
      .routes = static_cast<std::uint8_t>(routes.count),
      .wide = growth > 1,
  };
  return {kernels::Algorithm::steps, channels, share, rounds * routes.moves_per_round, 0, &routes, schedule};
}

const Routes& Planner::routes_for(const Shape& shape, AlgorithmChoice algorithm, const Cost& cost) {
  std::vector<const Routes*>& by_root =
      index_[static_cast<std::size_t>(shape.collective)][static_cast<std::size_t>(algorithm)];
  // A lone rank has no use for the root, and its steps depend on the operator instead.
  const std::size_t root = layout_.ranks > 1 ? shape.root : static_cast<int>(shape.op);
  const std::vector<Cost>& forms = model_.costs(shape.collective, algorithm);
  const std::size_t variant = root * forms.size() + (&cost - forms.data());
  if (variant >= by_root.size()) by_root.resize(variant + 1);
  if (by_root[variant] != nullptr) return *by_root[variant];

  Routes routes = make_routes(shape, algorithm, cost.form);
  const auto known =
      std::ranges::find_if(routes_, [&](const auto& other) { return are_same(*other, routes); });
  if (known != routes_.end()) return *(by_root[variant] = known->get());
  if (can_be_stored(cost.form) && routes.steps.size() > kMostCarriedSteps) {
    routes.first_stored = stored_steps_.size();
    stored_steps_.insert(stored_steps_.end(), routes.steps.begin(), routes.steps.end());
  }
  return *(by_root[variant] = routes_.emplace_back(std::make_unique<Routes>(std::move(routes))).get());
}

Routes Planner::make_routes(const Shape& shape, AlgorithmChoice algorithm, const Form& form) const {
  if (layout_.ranks == 1) return pack({alone(shape)}, peers_);
  if (const auto& hierarchy = model_.hierarchy(); hierarchy && algorithm == AlgorithmChoice::hierarchical)
    return hierarchical_routes(shape, *hierarchy, form);
  return algorithm == AlgorithmChoice::tree ? tree_routes(shape) : ring_routes(shape);
}

Routes Planner::ring_routes(const Shape& shape) const {
  const bool per_rank = kernels::has_chunk_per_rank(shape.collective);
  if (chain_ && reduces(shape.collective))
    return pack({along(*chain_, shape, true)}, peers_, per_rank ? layout_.ranks : 1);
  std::vector<Steps> per_route(rings_.size());
  for (std::size_t rail = 0; rail < rings_.size(); ++rail)
    per_route[rail] = along(rings_[rail], shape, false);
  Routes routes = pack(per_route, peers_, has_root(shape.collective) ? 1 : layout_.ranks);
  if (per_rank && needs_orders_) routes.first_order = 0;
  return routes;
}

Routes Planner::tree_routes(const Shape& shape) const {
  std::vector<Steps> per_route;
  if (layout_.ranks == 2) {
    pair_all_reduce(rings_.front(), per_route.emplace_back());
    return pack(per_route, peers_);
  }
  const Member root(layout_, shape.root);
  for (int index = 0; index < std::ssize(peers_); ++index) {
    const Tree tree(rails_, tree_at(index));
    per_route.push_back(along(has_root(shape.collective) ? tree.branch_from(root) : tree.branch_from_centre(),
                              shape.collective));
  }
  return pack(per_route, peers_);
}

Routes Planner::hierarchical_routes(const Shape& shape, const Hierarchy& hierarchy, const Form& form) const {
  const Hierarchical own(layout_, hierarchy, rank_);
  std::vector<Steps> per_route(form.owners == 0 ? rails_.size() : 1);
  for (int route = 0; route < std::ssize(per_route); ++route)
    per_route[route] = own.steps(form, shape, route);
  Routes routes = pack(per_route, peers_, hierarchy.chunks(form, shape.collective));
  routes.slices = hierarchy.slices(form);
  if (kernels::has_chunk_per_rank(shape.collective) && needs_orders_)
    routes.first_order = rings_.size() * layout_.ranks;
  return routes;
}

}  // namespace tutti::schedule
