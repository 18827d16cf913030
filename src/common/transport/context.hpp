// The parts of a rank that its links use. They outlive the links.
#pragma once

#include <functional>
#include <memory>

#include "abi/state.hpp"
#include "base/error.hpp"
#include "base/settings.hpp"
#include "bootstrap/mesh.hpp"
#include "gpu/device.hpp"
#include "transport/link_meter.hpp"
#include "transport/peer_table.hpp"

namespace tutti::transport {

struct Context {
  bootstrap::Mesh& mesh;
  const PeerTable& peer_table;
  gpu::Device& device;
  const Settings& settings;
  // Fails the communicator, from any thread.
  std::function<void(const Error&)> fail;
  // The host address. Only copy engines and the proxy need it.
  kernels::Control* control = nullptr;
  // Whether the communicator has failed. Any thread may ask.
  std::function<bool()> has_failed = [] { return false; };
  std::shared_ptr<LinkMeter> meter = std::make_shared<LinkMeter>();
};

}  // namespace tutti::transport
