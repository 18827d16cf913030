#include "schedule/cost.hpp"

namespace tutti::schedule {
namespace {

struct LinkCost {
  double seconds_per_hop;
  double bytes_per_second;
};

constexpr LinkCost kPeerAccess = {2e-6, 200e9};
constexpr LinkCost kHostMemory = {3e-6, 15e9};
constexpr LinkCost kNetwork = {15e-6, 10e9};

// The bytes that the busiest rank sends or receives, in units of the call's count.
double traffic(Collective collective, double ranks) {
  switch (collective) {
    case Collective::all_reduce:
      return 2 * (ranks - 1) / ranks;
    case Collective::reduce:
    case Collective::broadcast:
    case Collective::send:
    case Collective::receive:
      return 1;
    default:
      return ranks - 1;
  }
}

}  // namespace

double estimate_seconds(const Job& job, Collective collective, std::uint64_t bytes) {
  const LinkCost link = job.hosts.size() > 1         ? kNetwork
                        : job.direct && !job.on_cpus ? kPeerAccess
                                                     : kHostMemory;
  const bool on_ring = !job.direct && collective <= Collective::broadcast;
  const double hops = (on_ring ? job.ranks - 1 : 1) * (collective == Collective::all_reduce ? 2 : 1);
  return hops * link.seconds_per_hop +
         traffic(collective, job.ranks) * static_cast<double>(bytes) / link.bytes_per_second;
}

}  // namespace tutti::schedule
