// Closes a window to puts.
#pragma once

#include <cstddef>
#include <span>

#include "comm/active_rank.hpp"
#include "transport/one_sided/messages.hpp"

namespace tutti::comm {

// Waits for a bounded time until the puts that peers have enqueued are in the window. Afterwards no staged
// put writes to it. An abort must return soon, and so waits least.
void close_window(ActiveRank& rank, transport::WindowNumber number, std::span<std::byte> bytes,
                  bool is_aborted) noexcept;

}  // namespace tutti::comm
