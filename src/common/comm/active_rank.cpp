#include "comm/active_rank.hpp"

#include <utility>

#include "base/log.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/monitor/watchdog.hpp"
#include "comm/one_sided/stream_server.hpp"
#include "comm/state/tuner_plugin.hpp"
#include "gpu/loader.hpp"

namespace tutti::comm {

ActiveRank::ActiveRank(std::unique_ptr<bootstrap::Mesh> joined, gpu::Device& own_device,
                       Settings own_settings, std::string own_name)
    : Resources(std::move(joined), own_device, std::move(own_settings), std::move(own_name)) {
  tuner = agree_on_tuner_hints(*this);
  observer = std::make_unique<Observer>(*this);
  make_state(observer->first_stopwatch());
  watchdog = std::make_unique<Watchdog>(*this, *observer);
  connect_early();
  log::info(log::Subsystem::init, "Tutti {}: rank {} of {} on {} device {} ({}), {} channels, {}{}{}",
            TUTTI_VERSION_TEXT, rank, layout().ranks, gpu::name_of(device.info().vendor),
            device.info().ordinal, device.info().name, layout().channels,
            layout().direct ? "all peers mapped" : "over links",
            layout().multicast == kernels::Multicast::sums ? ", with multicast and sums in the switch"
            : multicast                                    ? ", with multicast"
                                                           : "",
            links->waits_in_stream() ? ", waiting in the stream" : "");
}

ActiveRank::~ActiveRank() = default;

void ActiveRank::fail(const Error& why) const noexcept { watchdog->fail(why); }

}  // namespace tutti::comm
