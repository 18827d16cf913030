#include "bootstrap/net/address.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/un.h>

#include <algorithm>
#include <charconv>
#include <memory>

#include "bootstrap/limits.hpp"

namespace tutti::bootstrap {
namespace {

std::size_t ip_size(Family family) { return family == Family::ipv4 ? 4 : 16; }

std::string local_name(const Address& address) {
  return fmt::format("tutti-{:016x}", Reader(bytes_of(address.bytes)).get<std::uint64_t>());
}

struct HostAndPort {
  std::string host;
  std::uint16_t port = 0;
};

HostAndPort split(const std::string& comm_id) {
  const std::size_t colon = comm_id.rfind(':');
  if (colon != std::string::npos) {
    HostAndPort parts{.host = comm_id.substr(0, colon)};
    const bool bracketed = parts.host.starts_with('[') && parts.host.ends_with(']');
    if (bracketed) parts.host = parts.host.substr(1, parts.host.size() - 2);
    const char* end = comm_id.data() + comm_id.size();
    const bool is_number = std::from_chars(comm_id.data() + colon + 1, end, parts.port).ptr == end;
    const bool is_host = !parts.host.empty() && (bracketed || parts.host.find(':') == std::string::npos);
    if (is_host && is_number && parts.port != 0) return parts;
  }
  fail(Status::invalid_argument, "NCCL_COMM_ID={} is neither host:port nor [IPv6]:port", comm_id);
}

}  // namespace

Address Address::of_process(std::uint64_t token) {
  Address address{.family = Family::local};
  std::memcpy(address.bytes.data(), &token, sizeof(token));
  return address;
}

Address Address::from(const sockaddr& native) {
  Address address;
  if (native.sa_family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(native);
    std::memcpy(address.bytes.data(), &ipv4.sin_addr, sizeof(ipv4.sin_addr));
    address.port = ntohs(ipv4.sin_port);
  } else {
    const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(native);
    address.family = Family::ipv6;
    std::memcpy(address.bytes.data(), &ipv6.sin6_addr, sizeof(ipv6.sin6_addr));
    address.port = ntohs(ipv6.sin6_port);
    address.scope = ipv6.sin6_scope_id;
  }
  return address;
}

bool Address::is_loopback() const {
  if (family == Family::ipv4) return bytes[0] == IN_LOOPBACKNET;
  return family == Family::ipv6 && std::memcmp(bytes.data(), &in6addr_loopback, bytes.size()) == 0;
}

bool Address::is_link_local() const {
  if (family == Family::ipv4) return bytes[0] == 169 && bytes[1] == 254;
  return family == Family::ipv6 && bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

std::string Address::text() const {
  if (family == Family::local) return "@" + local_name(*this);
  std::array<char, INET6_ADDRSTRLEN> ip{};
  inet_ntop(family == Family::ipv4 ? AF_INET : AF_INET6, bytes.data(), ip.data(), ip.size());
  if (port == 0) return ip.data();
  if (family == Family::ipv4) return fmt::format("{}:{}", ip.data(), port);
  return fmt::format("[{}]:{}", ip.data(), port);
}

NativeAddress::NativeAddress(const Address& address) {
  const auto store = [this](const auto& native, std::size_t used) {
    std::memcpy(&storage, &native, sizeof(native));
    size = static_cast<socklen_t>(used);
  };
  if (address.family == Family::ipv4) {
    sockaddr_in ipv4{.sin_family = AF_INET, .sin_port = htons(address.port)};
    std::memcpy(&ipv4.sin_addr, address.bytes.data(), sizeof(ipv4.sin_addr));
    store(ipv4, sizeof(ipv4));
  } else if (address.family == Family::ipv6) {
    sockaddr_in6 ipv6{
        .sin6_family = AF_INET6, .sin6_port = htons(address.port), .sin6_scope_id = address.scope};
    std::memcpy(&ipv6.sin6_addr, address.bytes.data(), sizeof(ipv6.sin6_addr));
    store(ipv6, sizeof(ipv6));
  } else {
    sockaddr_un local{.sun_family = AF_UNIX};
    const std::size_t length = local_name(address).copy(&local.sun_path[1], sizeof(local.sun_path) - 1);
    store(local, offsetof(sockaddr_un, sun_path) + 1 + length);
  }
}

int native_family(const std::string& setting) {
  if (setting == "AF_INET") return AF_INET;
  return setting == "AF_INET6" ? AF_INET6 : AF_UNSPEC;
}

std::vector<Address> resolve(const std::string& comm_id, int family) {
  const auto [host, port] = split(comm_id);
  const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int code = getaddrinfo(host.c_str(), nullptr, &hints, &first); code != 0) {
    fail(Status::invalid_argument, "cannot resolve NCCL_COMM_ID={}: {}", comm_id, gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    Address address = Address::from(*entry->ai_addr);
    address.port = port;
    if (std::ranges::find(addresses, address) == addresses.end()) addresses.push_back(address);
  }
  addresses.resize(std::min(addresses.size(), kMaxAddresses));
  return addresses;
}

void write_addresses(Writer& writer, std::span<const Address> addresses) {
  writer.put(static_cast<std::uint8_t>(addresses.size()));
  for (const Address& address : addresses) {
    writer.put(address.family).put(address.port);
    writer.put_raw(bytes_of(address.bytes).first(ip_size(address.family)));
  }
}

std::vector<Address> read_addresses(Reader& reader) {
  const auto count = reader.get<std::uint8_t>();
  if (count > kMaxAddresses) fail(Status::remote_error, "a peer sent {} addresses", count);
  std::vector<Address> addresses(count);
  for (Address& address : addresses) {
    address.family = reader.get<Family>();
    if (address.family > Family::ipv6) fail(Status::remote_error, "a peer sent an unknown kind of address");
    address.port = reader.get<std::uint16_t>();
    const ByteView ip = reader.get_raw(ip_size(address.family));
    std::memcpy(address.bytes.data(), ip.data(), ip.size());
  }
  return addresses;
}

}  // namespace tutti::bootstrap
