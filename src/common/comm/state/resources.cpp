#include "comm/state/resources.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/backoff.hpp"
#include "base/fallback.hpp"
#include "bootstrap/plain.hpp"
#include "bootstrap/together.hpp"
#include "comm/state/agreement.hpp"
#include "comm/state/sizing.hpp"
#include "memory/device_memory.hpp"
#include "schedule/multicast.hpp"
#include "transport/multicast/multicast.hpp"
#include "transport/one_sided/one_sided.hpp"
#include "transport/p2p/cross_memory.hpp"
#include "transport/registration/net_regions.hpp"
#include "transport/registration/windows.hpp"
#include "transport/staging/staging.hpp"
#include "transport/symmetric/symmetric_memory.hpp"

namespace tutti::comm {

Resources::Resources(std::unique_ptr<bootstrap::Mesh> joined, gpu::Device& own_device, Settings own_settings,
                     std::string own_name)
    : mesh(std::move(joined)),
      device(own_device),
      settings(std::move(own_settings)),
      name(std::move(own_name)),
      rank(mesh->rank()),
      peer_table(agree(*mesh, device, settings)),
      planner(choose_layout(*mesh, peer_table, settings), rank),
      health(device, settings, layout().channels) {
  const std::vector<int> neighbours = peer_table.neighbours(rank);
  const auto shares_pool = [&](int peer) {
    return peer_table.same_process(rank, peer) && peer_table.same_device(rank, peer);
  };
  memory::PinnedPool::of(device, settings)
      .set_share(static_cast<int>(std::ranges::count_if(neighbours, shares_pool)),
                 static_cast<int>(neighbours.size()));
  device.prepare();
  make_links();
  if (const std::optional<transport::NetSpeed> own =
          layout().hosts.size() > 1 ? links->net_speed() : std::nullopt)
    planner.set_speeds(agree_on_speeds(*mesh, layout().speeds, *own));
  order = &links->order();
  try_multicast();
  if (layout().on_cpus && layout().direct && layout().zero_copy && !layout().one_process)
    cross_memory = transport::CrossMemory::probe(transport_context());
  if (settings.cta_policy == CtaPolicy::zero)
    staging = transport::Staging::create(transport_context(), links->joins_all());
}

Resources::~Resources() = default;

void Resources::await_unordered_replays() const {
  if (recorder.has_graphs() && !order->covers_replays()) device.synchronize_all();
}

transport::Registry* Resources::registry() const {
  return windows ? &windows->registry() : net_regions ? &net_regions->registry() : nullptr;
}

void Resources::open_links(const schedule::Plan& plan, int first_channel) {
  for (int stripe = 0; stripe < plan.channels; ++stripe) {
    const int channel = (first_channel + stripe) % layout().channels;
    schedule::each_role(plan.routes->load_of(channel).ends, [&](int end) {
      const bool sending = end >= kernels::kLinkRoles;
      links->open({planner.peer(channel, end % kernels::kLinkRoles, sending), sending,
                   transport::LinkUse::steps, channel});
    });
  }
}

// It ends with all ranks in step: none may launch, and spin, while another on its GPU still does what can
// wait for the device.
void Resources::connect_early() {
  const auto open = [&](const transport::LinkId& link) {
    if (link.peer >= 0 && links->connects_at_init(link.peer)) links->open(link);
  };
  for (int index = 0; index < kernels::schedule_link(layout().channels, 0, false); ++index)
    open(links->link_at(index));
  for (const bool sending : {false, true}) {
    for (const int peer : peer_table.neighbours(rank)) {
      for (int stripe = 0; stripe < links->stripes(peer); ++stripe)
        open({peer, sending, transport::LinkUse::transfers, stripe});
    }
  }
  for (Backoff backoff;; backoff.wait()) {
    if (const std::optional<Error> why = health.suspicion()) throw Error(*why);
    const auto connected = bootstrap::all_gather<std::uint8_t>(*mesh, links->has_connected() ? 1 : 0);
    if (std::ranges::count(connected, 0) == 0) return;
  }
}

transport::Context Resources::transport_context() {
  return {*mesh,
          peer_table,
          device,
          settings,
          [this](const Error& why) { health.suspect(why); },
          &health.shared(),
          [this] { return health.has_failed(); },
          link_meter};
}

void Resources::make_links() {
  const transport::Context context = transport_context();
  links = std::make_unique<transport::Links>(context, size_links(planner, settings), planner.peers());
  if (!layout().direct || links->joins_all()) return;
  // Some pair lacks peer access after all, so the arenas need room for rings instead.
  schedule::CommLayout indirect = layout();
  indirect.direct = false;
  planner = schedule::Planner(std::move(indirect), rank);
  links.reset();
  links = std::make_unique<transport::Links>(context, size_links(planner, settings), planner.peers());
  // Until a rank's new proxy listens, a request for a link would go to its old one, and be lost.
  static_cast<void>(bootstrap::all_gather<std::uint8_t>(*mesh, 0));
}

void Resources::try_multicast() {
  const kernels::Multicast use = schedule::wanted_multicast(planner, settings.nvls);
  if (use != kernels::Multicast::none && !settings.p2p_disable &&
      transport::Multicast::is_offered(peer_table)) {
    try {
      bootstrap::together(*mesh, "use multicast", [&] {
        for (const int peer : peer_table.neighbours(rank)) {
          if (links->path(peer) > transport::Path::peer_access)
            fail(Status::device_error, "it has no peer access to rank {}", peer);
        }
      });
      multicast = std::make_unique<transport::Multicast>(
          transport_context(), schedule::multicast_layout(layout(), rank, use).bytes, use);
      planner.set_multicast(use);
      return;
    } catch (const bootstrap::AgreedError& error) {
      log::fallback("No rank uses multicast, since {}", error.what());
    }
  }
  const auto is_demanded = [&](Collective collective) {
    return settings.algorithm.forced(collective) == AlgorithmChoice::nvls;
  };
  constexpr const char* kWarning = "NCCL_ALGO=NVLS is ignored, since the job has no multicast";
  if (std::ranges::any_of(schedule::kPlannedCollectives, is_demanded) && log::first_time(kWarning))
    log::write_alert(kWarning);
}

void Resources::make_state(const kernels::Stopwatch& stopwatch) {
  const std::vector<kernels::LinkState> first_links = links->initial_states();
  const std::span<const kernels::Step> all_steps = planner.stored_steps();
  const std::vector<std::int32_t> all_orders = planner.orders();
  const std::size_t links_at = kernels::round_up(sizeof(kernels::RankState), alignof(kernels::LinkState));
  const std::size_t steps_at = links_at + std::span(first_links).size_bytes();
  const std::size_t orders_at = steps_at + all_steps.size_bytes();
  std::vector<std::byte> image(orders_at + std::span(all_orders).size_bytes());
  const bool has_windows = layout().direct && layout().zero_copy && layout().ranks > 1;
  const bool has_keys = layout().zero_copy && links->buffer_access() == transport::BufferAccess::registered;
  const std::size_t windows_at = kernels::round_up(image.size(), sizeof(transport::WindowRow));
  state_memory = memory::allocate(
      device, windows_at + (has_windows || has_keys ? transport::Windows::kTableBytes : 0),
      device.info().fine_grain_frees_at_once ? gpu::MemoryKind::fine_grain : gpu::MemoryKind::device,
      "a communicator's state");
  link_states = reinterpret_cast<kernels::LinkState*>(state_memory->data() + links_at);
  stored_steps = reinterpret_cast<const kernels::Step*>(state_memory->data() + steps_at);
  if (!all_orders.empty()) orders = reinterpret_cast<const std::int32_t*>(state_memory->data() + orders_at);

  auto* const window_table = reinterpret_cast<transport::WindowRow*>(state_memory->data() + windows_at);
  const transport::RankActivity activity = {*order, [this] { return health.has_failed(); },
                                            [this] { return recorder.has_graphs(); }};
  if (has_windows) {
    windows = std::make_unique<transport::Windows>(transport_context(), activity, window_table);
  } else if (has_keys) {
    net_regions =
        std::make_unique<transport::NetRegions>(transport_context(), links->net(), activity, window_table);
  }
  one_sided = std::make_unique<transport::OneSided>(transport_context(), windows.get());
  symmetric_memory =
      std::make_unique<transport::SymmetricMemory>(transport_context(), windows.get(), multicast.get());

  kernels::RankState first{
      .tables = {
          .control = health.control(),
          .directory = links->directory(),
          .links = link_states,
          .windows = reinterpret_cast<const std::uint64_t(*)[kernels::kWindowWords]>(window_table),
          .doorbells = links->doorbells().all(),
          .slot_bytes = layout().slot_bytes,
          .slot_count = layout().slot_count,
          .area_bytes = layout().area_bytes(),
      }};
  for (int peer = 0; layout().direct && peer < layout().ranks; ++peer)
    first.tables.arenas[peer] = links->arena(peer);
  if (multicast) {
    first.tables.multicast = schedule::multicast_layout(layout(), rank, layout().multicast).slots;
    first.tables.multicast.all = multicast->all_slots();
    first.tables.multicast.own = multicast->own_slots().data();
  }
  for (kernels::ChannelState& channel : first.channels)
    channel.epoch = static_cast<std::uint32_t>(settings.first_flag);

  first.stopwatch = stopwatch;
  first.process_reader = cross_memory.get();

  std::memcpy(image.data(), &first, sizeof first);
  std::ranges::copy(std::as_bytes(std::span(first_links)), image.data() + links_at);
  std::ranges::copy(std::as_bytes(all_steps), image.data() + steps_at);
  std::ranges::copy(std::as_bytes(std::span(all_orders)), image.data() + orders_at);
  device.copy_now(state_memory->data(), image.data(), image.size());
}

}  // namespace tutti::comm
