// Turns a call into what one rank's kernel does. Planning is pure, so all ranks choose alike.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "abi/program.hpp"
#include "schedule/layout.hpp"
#include "schedule/model.hpp"
#include "schedule/peers.hpp"
#include "schedule/rail.hpp"
#include "schedule/ring.hpp"

namespace tutti::schedule {

inline constexpr std::array kPlannedCollectives = {Collective::all_reduce, Collective::reduce,
                                                   Collective::reduce_scatter, Collective::all_gather,
                                                   Collective::broadcast};

// What the slots of a rank's links for steps may take in a job of several hosts: those of one direction on
// the network, which GPUDirect keeps in device memory, and those in its arena.
inline constexpr std::uint64_t kNetworkStepBytes = 64 << 20;
inline constexpr std::uint64_t kHostStepBytes = 72 << 20;

// What the steps of one route ask of a channel's links.
struct LinkLoad {
  std::uint32_t ends = 0;  // kernels::ends_of all steps
  // By role: the shares that it sends as results, and as partial results.
  std::array<std::uint32_t, kernels::kLinkRoles> results{};
  std::array<std::uint32_t, kernels::kLinkRoles> partials{};
};

// A rank's steps on every route, each padded to the same length.
struct Routes {
  std::vector<kernels::Step> steps;
  std::vector<LinkLoad> loads;  // by route
  int count = 1;
  int chunks = 1;
  std::uint32_t longest_lag = 0;
  std::uint32_t ends = 0;  // of all routes
  std::uint64_t moves_per_round = 0;
  int slices = kSlicesPerStep;
  // If set, positions stand for the ranks in Planner::orders from this one on.
  std::optional<std::size_t> first_order;
  // If set, there is one route, and kernels find it in Planner::stored_steps from this one on.
  std::optional<std::size_t> first_stored;

  [[nodiscard]] const LinkLoad& load_of(int channel) const { return loads[channel % count]; }
  // The steps that a program carries.
  [[nodiscard]] std::span<const kernels::Step> in_program() const {
    return std::span(steps).first(first_stored ? 0 : steps.size());
  }
  [[nodiscard]] std::span<const kernels::Step> of_channel(int channel) const {
    const std::size_t length = steps.size() / count;
    return std::span(steps).subspan(channel % count * length, length);
  }
};

struct Plan {
  kernels::Algorithm algorithm = kernels::Algorithm::one_shot_ll;
  int channels = 1;
  std::uint64_t share_bytes = 0;
  std::uint64_t waits = 1;  // about how many a block makes
  int slice_shift = 0;
  // For Algorithm::steps. The schedule lacks its addresses.
  const Routes* routes = nullptr;
  kernels::Schedule schedule{};
};

// What a rank does with no peer, before and after an all-reduce with a bias.
enum class LocalPass {
  widen,     // writes the input to the output as a partial result
  complete,  // folds Schedule::partials and the input into the output
};

// The plan for a call that runs beside many others: on as few channels as keep it quick.
Plan narrowed(Plan plan, std::uint64_t bytes, const CommLayout& layout);

// One thread at a time may use it.
class Planner {
 public:
  // Between hosts, it shrinks the slots of steps where all their links would take too much memory.
  Planner(CommLayout layout, int rank);

  [[nodiscard]] const CommLayout& layout() const { return layout_; }
  [[nodiscard]] const Model& model() const { return model_; }
  // For a collective that is not made of transfers. The plan's routes last as long as the planner.
  Plan plan(const Shape& shape);
  // In one of the forms that Model::costs has for the algorithm, which is not the direct one.
  Plan plan_steps(const Shape& shape, AlgorithmChoice algorithm, const Cost& cost);
  [[nodiscard]] Plan plan_local(const Shape& shape, LocalPass pass) const;

  // The speeds of a network are known only once it has been chosen. They change no link.
  void set_speeds(const LinkSpeeds& speeds);
  // The same holds for multicast, once the ranks have tried it.
  void set_multicast(kernels::Multicast most);

  // The rank at the other end of each link that some plan can use, by kernels::schedule_link, or -1.
  [[nodiscard]] std::vector<int> peers() const;
  [[nodiscard]] int peer(int channel, int role, bool sending) const {
    return peers_[channel % peers_.size()].of(sending)[role];
  }
  // The most links that a channel of any rank has each way with its own host.
  [[nodiscard]] int links_within_hosts() const;
  // The slots of a link on a network.
  [[nodiscard]] std::uint32_t network_slots() const;
  // The orders of ranks that routes refer to, one after the other.
  [[nodiscard]] std::vector<std::int32_t> orders() const;
  // The long routes, one after the other. They grow with the job, so they would not fit a program.
  const std::vector<kernels::Step>& stored_steps();

 private:
  [[nodiscard]] int channels_for(const Shape& shape, std::uint64_t bytes, std::uint64_t per_channel) const;
  [[nodiscard]] std::optional<Plan> as_ll(const Shape& shape) const;
  [[nodiscard]] std::optional<Plan> one_shot_simple(const Shape& shape) const;
  [[nodiscard]] Plan two_shot(const Shape& shape) const;
  [[nodiscard]] Plan stepwise(const Shape& shape, const Cost& cost, const Routes& routes) const;
  [[nodiscard]] int tree_at(int index) const { return layout_.has_one_tree ? 0 : index; }
  // Whether a rank can take steps of the algorithm, and for rings whether in rank order.
  [[nodiscard]] bool uses(AlgorithmChoice algorithm, bool as_chain = false) const;
  [[nodiscard]] std::uint64_t network_links() const;
  void fit_slots();
  [[nodiscard]] Peers peers_of(int tree) const;
  const Routes& routes_for(const Shape& shape, AlgorithmChoice algorithm, const Cost& cost);
  [[nodiscard]] Routes make_routes(const Shape& shape, AlgorithmChoice algorithm, const Form& form) const;
  [[nodiscard]] Routes ring_routes(const Shape& shape) const;
  [[nodiscard]] Routes tree_routes(const Shape& shape) const;
  [[nodiscard]] Routes hierarchical_routes(const Shape& shape, const Hierarchy& hierarchy,
                                           const Form& form) const;

  CommLayout layout_;
  int rank_;
  Model model_;
  std::vector<Ring> rings_;
  std::vector<Rail> rails_;
  std::optional<Ring> chain_;
  std::vector<Peers> peers_;   // by tree
  bool needs_orders_ = false;  // some order is not that of the ranks

  // Roots that lie the same way from this rank share their routes, so there are few of them however many
  // calls come. The index is by collective, algorithm, and root and form.
  std::vector<std::unique_ptr<const Routes>> routes_;
  std::array<std::array<std::vector<const Routes*>, kAlgorithms.size() + 1>, kPlannedCollectives.size()>
      index_;
  std::vector<kernels::Step> stored_steps_;
};

}  // namespace tutti::schedule
