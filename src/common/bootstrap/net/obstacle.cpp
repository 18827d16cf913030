#include "bootstrap/net/obstacle.hpp"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
// It needs struct timespec from the headers above.
#include <linux/errqueue.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/text.hpp"

namespace tutti::bootstrap {
namespace {

// By Obstacle.
constexpr std::array<std::string_view, 10> kLikelyCauses{
    "",
    "Likely cause: a wrong interface, since this host has no route to the peer's address. Set "
    "NCCL_SOCKET_IFNAME on all hosts to an interface that joins them",
    "Likely cause: the peer's host is down, or the interface does not lead to it, since nothing on the link "
    "has its address. If the host is up, set NCCL_SOCKET_IFNAME to an interface that joins the hosts",
    "Likely cause: a firewall that drops the packets, unless the peer's host is down. Open a range of TCP "
    "ports between the hosts, and set TUTTI_PORT_RANGE to it",
    "Likely cause: another program has that port. See that all ranks have the same NCCL_COMM_ID or unique id",
    "Likely cause: a firewall, which rejects the connection. Open a range of TCP ports between the hosts, "
    "and set TUTTI_PORT_RANGE to it",
    "Likely cause: the peer's process has exited or has not started, since its host answers but nothing "
    "listens there. Look at that rank's output",
    "Likely cause: the peer's process is stopped or hangs, since its host accepts the connection but it says "
    "nothing. Look at that process",
    "Likely cause: a firewall in front of this host, since the peer is calling it too and does not get "
    "through. Open a range of TCP ports between the hosts, and set TUTTI_PORT_RANGE to it",
    "Likely cause: this host has no free port to call from, or no address of that family. Widen "
    "net.ipv4.ip_local_port_range, or close what holds the ports",
};

std::optional<sock_extended_err> icmp_message_of(int socket) {
  alignas(cmsghdr) std::array<char, 256> control{};
  msghdr message{.msg_control = control.data(), .msg_controllen = control.size()};
  if (::recvmsg(socket, &message, MSG_ERRQUEUE | MSG_DONTWAIT) < 0) return std::nullopt;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr; part = CMSG_NXTHDR(&message, part)) {
    if ((part->cmsg_level == SOL_IP && part->cmsg_type == IP_RECVERR) ||
        (part->cmsg_level == SOL_IPV6 && part->cmsg_type == IPV6_RECVERR)) {
      sock_extended_err report{};
      std::memcpy(&report, CMSG_DATA(part), sizeof report);
      return report;
    }
  }
  return std::nullopt;
}

// IPv6 reports the same as EACCES.
bool is_prohibition(const sock_extended_err& icmp) {
  return icmp.ee_origin == SO_EE_ORIGIN_ICMP && icmp.ee_type == ICMP_DEST_UNREACH &&
         (icmp.ee_code == ICMP_NET_ANO || icmp.ee_code == ICMP_HOST_ANO || icmp.ee_code == ICMP_PKT_FILTERED);
}

Obstacle obstacle_of(int error) {
  switch (error) {
    case ENETUNREACH:
    case EAFNOSUPPORT:
      return Obstacle::no_route;
    case EHOSTUNREACH:
    case EHOSTDOWN:
      return Obstacle::no_host;
    case ETIMEDOUT:
      return Obstacle::dropped;
    case EPROTO:
    case EBADMSG:
      return Obstacle::stranger;
    case EACCES:
    case EPERM:
      return Obstacle::rejected;
    case ECONNREFUSED:
      return Obstacle::no_listener;
    case EADDRNOTAVAIL:
      return Obstacle::no_free_port;
    default:
      return Obstacle::unknown;
  }
}

std::string describe_error(const CallResult& call) {
  if (call.obstacle == Obstacle::one_way) return "it waits for its own call to arrive";
  if (call.error == EBADMSG)
    return "its reply proves nothing, so it is a stranger or the connection was tampered with";
  if (call.error != 0) return std::generic_category().message(call.error);
  return call.obstacle == Obstacle::no_reply ? "connected, but no answer" : "no answer";
}

}  // namespace

CallResult judge_refusal_to_call(const Address& address, int error) {
  // These two come from a route that is marked unreachable, or as a black hole.
  if (error == EHOSTUNREACH || error == EINVAL) return {address, error, Obstacle::no_route};
  const Obstacle obstacle = obstacle_of(error);
  return {
      address, error, obstacle,
      obstacle == Obstacle::no_route || obstacle == Obstacle::rejected || obstacle == Obstacle::no_free_port};
}

CallResult judge_failed_call(const Address& address, int error, int socket) {
  const std::optional<sock_extended_err> icmp =
      address.family != Family::local ? icmp_message_of(socket) : std::nullopt;
  if (error == EACCES || (icmp && is_prohibition(*icmp))) return {address, error, Obstacle::rejected, true};
  // A host refuses with a TCP reset, and only a filter with ICMP. That may pass: Kubernetes does so for a
  // service whose pod has yet to start.
  if (icmp && error == ECONNREFUSED) return {address, error, Obstacle::rejected};
  return {address, error, obstacle_of(error)};
}

std::string describe_calls(std::span<const CallResult> calls) {
  if (calls.empty()) {
    return fmt::format("it has no address that this host can reach. {}",
                       kLikelyCauses[static_cast<std::size_t>(Obstacle::no_route)]);
  }
  std::vector<std::string> results;
  for (const CallResult& call : calls)
    results.push_back(fmt::format("{}: {}", call.address.text(), describe_error(call)));
  // A loopback address beside others says nothing of a peer on another host.
  const auto weight = [](const CallResult& call) {
    return std::pair(!call.address.is_loopback(), call.obstacle);
  };
  const std::string_view cause =
      kLikelyCauses.at(static_cast<std::size_t>(std::ranges::max(calls, {}, weight).obstacle));
  return fmt::format("{}{}{}", text::join(results, "; "), cause.empty() ? "" : ". ", cause);
}

std::optional<Obstacle> obstacle_named_in(std::string_view message) {
  for (std::size_t index = 1; index < kLikelyCauses.size(); ++index) {
    if (message.find(kLikelyCauses[index]) != std::string_view::npos) return static_cast<Obstacle>(index);
  }
  return std::nullopt;
}

}  // namespace tutti::bootstrap
