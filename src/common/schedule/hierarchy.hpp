// The shape of a job's hierarchical collectives, which is the same on all ranks.
//
// Each chunk has an owner and a rail. It spreads from the owner along the rail to one rank of every host, and
// inside each host from there. A reduction takes the same ways backwards. Both stages are Fans, as wide as a
// channel's links allow.
#pragma once

#include <optional>
#include <vector>

#include "abi/state.hpp"
#include "schedule/fan.hpp"
#include "schedule/layout.hpp"

namespace tutti::schedule {

// One way to run a collective. The cost model chooses among a collective's forms.
struct Form {
  int inside = Fan::kRing;  // the radix of each stage
  int across = Fan::kRing;
  // How many hosts, from the first, own chunks. With 0 there is one chunk, and each channel takes another
  // rail.
  int owners = 0;
  bool is_pipelined = false;  // see Pipeline
};

class Hierarchy {
 public:
  // Nothing on one host, or in a job so large that a call would take too many steps or links. It always
  // leaves the links that rings need.
  static std::optional<Hierarchy> of(const CommLayout& layout, bool must_leave_room_for_trees);

  [[nodiscard]] int hosts() const { return hosts_; }
  [[nodiscard]] int rails() const { return rails_; }
  // The widest fans. Their links serve all forms.
  [[nodiscard]] const Form& widest() const { return widest_; }
  [[nodiscard]] Fan inside(const Form& form) const { return {largest_host_, form.inside}; }
  [[nodiscard]] Fan across(const Form& form) const { return {hosts_, form.across}; }
  [[nodiscard]] bool leaves_room_for_trees() const { return links(true) <= kernels::kLinkRoles; }

  [[nodiscard]] std::vector<Form> forms(Collective collective) const;
  [[nodiscard]] int chunks(const Form& form, Collective collective) const;
  // How many hosts' chunks a rank takes from its rail before it turns to those that its own host passes on.
  [[nodiscard]] int batch(const Form& form) const;
  // How many slices a step moves before the next step's turn.
  [[nodiscard]] int slices(const Form& form) const;
  // Whether an input meets so few partial sums on its way to the result that they may be rounded.
  [[nodiscard]] bool may_round(const Form& form, Collective collective) const;
  // Whether two hosts all-reduce in one hop, for which each sums its own inputs twice.
  [[nodiscard]] bool is_pair(const Form& form, Collective collective) const {
    return hosts_ == 2 && form.owners == 0 && collective == Collective::all_reduce;
  }

 private:
  explicit Hierarchy(const CommLayout& layout);

  [[nodiscard]] bool is_direct_inside() const { return widest_.inside >= largest_host_; }
  [[nodiscard]] Form narrowest() const;
  [[nodiscard]] int links(bool with_trees) const;
  [[nodiscard]] int delay() const;

  int ranks_;
  int hosts_;
  int rails_;
  int largest_host_;
  bool has_switch_;  // one route serves a host as well as several
  bool rings_keep_rails_;
  Form widest_;
};

}  // namespace tutti::schedule
