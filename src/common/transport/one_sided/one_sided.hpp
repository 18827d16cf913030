// Carries puts and signals. As in MPI, the rank that makes the call is the origin, and the other the target.
//
// The first put to a window asks its target about it. If the origin has the window mapped, it copies the
// data. Otherwise the put is staged: the data travels in the control plane's messages, and the target's
// service thread copies it, or parks it if the window is on a GPU. Inside a host a signal is a count in
// shared memory. Between hosts, and behind data in messages, it is part of the last message.
#pragma once

#include <memory>

#include "base/immovable.hpp"
#include "transport/context.hpp"
#include "transport/one_sided/origin.hpp"
#include "transport/one_sided/target.hpp"

namespace tutti::transport {

class OneSided : Immovable {
 public:
  // `windows` is null where peers map nothing.
  OneSided(Context context, Windows* windows);
  ~OneSided();

  // Whether puts may be staged. All ranks get the same answer. GPUs that can map each other's windows must do
  // so, since a wait that may have data to land needs a kernel.
  [[nodiscard]] bool may_stage() const { return may_stage_; }
  [[nodiscard]] Target& target() { return target_; }
  [[nodiscard]] Origin& origin() { return origin_; }

 private:
  void on_message(int peer, bootstrap::Message& message);

  const Context context_;
  const bool may_stage_;
  const std::shared_ptr<bootstrap::HandlerGuard> guard_ =
      std::make_shared<bootstrap::HandlerGuard>(/*alive=*/true);
  Target target_;
  Origin origin_;
};

}  // namespace tutti::transport
