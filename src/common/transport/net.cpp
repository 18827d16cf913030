#include "transport/net.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "bootstrap/plain.hpp"

namespace tutti::transport {
namespace {

enum class Demand : std::uint8_t { none, verbs, socket, unknown };

struct Stance {
  Demand demand;
  std::uint8_t has_verbs;
};

Demand demand_of(const Settings& settings) {
  const std::string name = text::upper(settings.net);
  if (name.empty()) return Demand::none;
  return name == "IB" ? Demand::verbs : name == "SOCKET" ? Demand::socket : Demand::unknown;
}

// The verbs network, or why there is none.
struct Attempt {
  std::unique_ptr<Net> net;
  std::string reason;
};

Attempt try_verbs(const Context& context) {
  const Demand demand = demand_of(context.settings);
  if (demand == Demand::unknown) return {nullptr, "Tutti has only IB and Socket"};
  if (demand == Demand::socket) return {nullptr, "NCCL_NET=Socket"};
  if (context.settings.ib_disable) return {nullptr, "NCCL_IB_DISABLE=1"};
  try {
    return {make_verbs_net(context)};
  } catch (const Error& error) {
    return {nullptr, error.what()};
  }
}

void require_demanded(const Context& context, const Attempt& attempt) {
  const Demand demand = demand_of(context.settings);
  if (attempt.net || demand == Demand::none || demand == Demand::socket) return;
  fail(Status::invalid_usage, "NCCL_NET={} demands a network that rank {} lacks, so no path is left: {}",
       text::printable(context.settings.net), context.mesh.rank(), attempt.reason);
}

}  // namespace

void check_demanded_net(const Context& context) {
  if (demand_of(context.settings) != Demand::none) require_demanded(context, try_verbs(context));
}

std::unique_ptr<Net> agree_on_net(const Context& context) {
  Attempt verbs = try_verbs(context);
  const std::vector<Stance> all =
      bootstrap::all_gather(context.mesh, Stance{demand_of(context.settings), verbs.net != nullptr});
  require_demanded(context, verbs);
  const auto name_of = [&](auto stance) {
    const auto rank = static_cast<int>(stance - all.begin());
    return name_rank(rank, context.mesh.member(rank));
  };

  if (const auto odd = std::ranges::find(all, Demand::unknown, &Stance::demand); odd != all.end())
    fail(Status::invalid_usage, "NCCL_NET on {} demands a network that Tutti lacks", name_of(odd));
  const auto lacking = std::ranges::find(all, 0, &Stance::has_verbs);
  if (lacking == all.end()) return std::move(verbs.net);
  if (const auto strict = std::ranges::find(all, Demand::verbs, &Stance::demand); strict != all.end()) {
    fail(Status::invalid_usage, "{} has NCCL_NET=IB, but {} cannot use InfiniBand or RoCE", name_of(strict),
         name_of(lacking));
  }
  if (verbs.net) {
    log::warn("Using TCP, since {} cannot use InfiniBand or RoCE", name_of(lacking));
  } else {
    log::info(log::Subsystem::net, "Using TCP: {}", verbs.reason);
  }
  return make_socket_net(context);
}

}  // namespace tutti::transport
