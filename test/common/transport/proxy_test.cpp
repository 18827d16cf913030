#include "transport/proxy/proxy.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>

#include "bootstrap/join.hpp"
#include "gpu/loader.hpp"
#include "topology/machine.hpp"

namespace tutti::transport {
namespace {

// Its first poll returns only when it is told to, like one that meets a lock of the driver's.
class StuckNet : public Net {
 public:
  std::unique_ptr<NetEnd> open(const NetLink& /*link*/, NetEvents& /*events*/) override { return nullptr; }
  bool poll() override {
    is_polling = true;
    is_polling.notify_all();
    may_return.wait(false);
    return false;
  }
  void arm() override {}
  [[nodiscard]] int descriptor() const override { return -1; }

  std::atomic<bool> is_polling = false;
  std::atomic<bool> may_return = false;
};

TEST(Proxy, ASweepThatIsStuckHoldsUpNobodyWhoAsksWhetherItIsDrained) {
  const Settings settings{.socket_ifname = "lo"};
  const auto mesh = bootstrap::join_mesh(bootstrap::make_unique_id(settings), 0, 1, settings, {});
  const PeerTable peers(*mesh, std::vector<PeerInfo>(1));
  const Context context{*mesh, peers, gpu::load_backend(gpu::Vendor::cpu).device(0), settings};
  StuckNet net;
  Proxy proxy(context, topology::Machine{}, &net, {});
  net.is_polling.wait(false);

  std::future<bool> is_drained = std::async(std::launch::async, [&] { return proxy.is_drained(); });
  EXPECT_EQ(is_drained.wait_for(std::chrono::seconds(10)), std::future_status::ready);
  net.may_return = true;
  net.may_return.notify_all();
  EXPECT_FALSE(is_drained.get());
  proxy.drain();
  EXPECT_TRUE(proxy.is_drained());
}

}  // namespace
}  // namespace tutti::transport
