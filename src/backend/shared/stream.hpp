// Streams, events and graphs.
#pragma once

#include <functional>
#include <memory>

#include "gpu/device.hpp"

namespace tutti::vendor {

// The device is current.
std::unique_ptr<gpu::Stream> create_stream(int ordinal);
std::unique_ptr<gpu::Event> create_event(int ordinal, bool timed);
std::unique_ptr<gpu::Order> create_order(int ordinal, bool across_graphs);
std::unique_ptr<gpu::Graph> capture(int ordinal, gpu::StreamHandle stream,
                                    const std::function<void()>& enqueue);

}  // namespace tutti::vendor
