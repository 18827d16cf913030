// Times messages of 1 KiB between two threads over TCP on loopback, with nothing but Linux's calls. No
// library can be faster on such connections.
#include <arpa/inet.h>
#include <fmt/core.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <thread>

#include "base/descriptor.hpp"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Connection = std::array<Descriptor, 2>;

constexpr int kBatches = 101;
constexpr std::size_t kBytes = 1 << 10;

struct Scene {
  const char* name;
  bool has_answers = true;
  bool shares_connection = false;
  // With a pause a batch is one message, before which both threads poll their sockets for that long.
  std::chrono::microseconds pause{};
};

Connection connect_on_loopback() {
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const plain = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const Descriptor listener(::socket(AF_INET, SOCK_STREAM, 0));
  Connection ends = {Descriptor(::socket(AF_INET, SOCK_STREAM, 0))};
  if (::bind(listener.get(), plain, size) != 0 || ::listen(listener.get(), 1) != 0 ||
      ::getsockname(listener.get(), plain, &size) != 0 || ::connect(ends[0].get(), plain, size) != 0)
    fail_errno("cannot connect on loopback");
  ends[1] = Descriptor(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const int on = 1;
  for (const Descriptor& end : ends) {
    if (::setsockopt(end.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0)
      fail_errno("cannot set up a socket");
  }
  return ends;
}

void send_message(int socket) {
  const std::array<std::byte, kBytes> message{};
  if (::send(socket, message.data(), kBytes, 0) != kBytes) fail_errno("cannot send");
}

void receive_message(int socket) {
  std::array<std::byte, kBytes> message{};
  for (std::size_t left = kBytes; left > 0;) {
    const ssize_t bytes = ::recv(socket, message.data(), left, MSG_DONTWAIT);
    if (bytes < 0 && errno != EAGAIN) fail_errno("cannot receive");
    left -= std::max<ssize_t>(bytes, 0);
  }
}

// Returns the median time of a message in microseconds.
double play(const Scene& scene, int side, int out, int in, Clock::time_point start) {
  const int messages = scene.pause > 0us ? 1 : 500;
  std::array<double, kBatches> times{};
  for (double& time : times) {
    std::byte unused{};
    for (start += scene.pause; Clock::now() < start;) ::recv(in, &unused, 1, MSG_DONTWAIT | MSG_PEEK);
    const Clock::time_point begin = Clock::now();
    for (int message = 0; message < messages; ++message) {
      if (side == 0 || scene.has_answers) send_message(out);
      if (side == 1 || scene.has_answers) receive_message(in);
    }
    time = std::chrono::duration<double, std::micro>(Clock::now() - begin).count() / messages;
  }
  std::ranges::sort(times);
  return times[kBatches / 2];
}

void report(const Scene& scene) {
  const std::array connections = {connect_on_loopback(), connect_on_loopback()};
  const Clock::time_point start = Clock::now() + 20ms;
  std::array<double, 2> times{};
  const auto run_side = [&](int side) {
    const auto socket_for = [&](int writer) {
      return connections.at(scene.shares_connection ? 0 : writer).at(side).get();
    };
    times.at(side) = play(scene, side, socket_for(side), socket_for(1 - side), start);
  };
  {
    const std::jthread first(run_side, 0);
    const std::jthread second(run_side, 1);
  }
  fmt::print("{:<44}{:>7.1f} us\n", scene.name, std::ranges::max(times));
}

}  // namespace
}  // namespace tutti

int main() {
  using namespace std::chrono_literals;
  try {
    tutti::report({.name = "one way", .has_answers = false});
    tutti::report({.name = "an exchange on one connection", .shares_connection = true});
    tutti::report({.name = "an exchange on a connection each way"});
    tutti::report({.name = "the same after 0.1 ms of polling", .pause = 100us});
    tutti::report({.name = "the same after 10 ms of polling", .pause = 10ms});
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
