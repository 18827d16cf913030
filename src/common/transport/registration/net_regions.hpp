// The regions that the application has registered, in a job whose NICs need a key to use them.
//
// Nothing is registered automatically: a key pins its memory and takes room in the NIC's tables.
#pragma once

#include <map>
#include <memory>

#include "transport/context.hpp"
#include "transport/net/net.hpp"
#include "transport/registration/registry.hpp"

namespace tutti::transport {

// Thread-safe.
class NetRegions final : RegistrationTarget {
 public:
  // `table` is the device address at which kernels find the rows. The network outlives this.
  NetRegions(Context context, Net& net, const RankActivity& rank, WindowRow* table);
  // No launch or graph may be left.
  ~NetRegions() override;

  [[nodiscard]] Registry& registry() { return registry_; }

 private:
  void attach(Attachment attachment, std::function<void(bool)> done) override;
  void bar(std::size_t row) override { set_own_word(row, kBarredWindow); }
  void detach(Serial serial, bool /*may_be_in_use*/) override { keys_.erase(serial); }
  void set_own_word(std::size_t row, std::uint64_t value) const;

  const Context context_;
  Net& net_;
  WindowRow* table_;
  std::map<Serial, std::shared_ptr<void>> keys_;
  TaskThread thread_{[this] { return registry_.sweep(); }};
  Registry registry_;
};

}  // namespace tutti::transport
