#include "comm/communicator.hpp"

#include <chrono>
#include <utility>

#include "base/backoff.hpp"
#include "base/lifetime/exit.hpp"
#include "bootstrap/together.hpp"
#include "comm/active_rank.hpp"
#include "comm/enqueue/entering.hpp"
#include "comm/monitor/observer.hpp"
#include "comm/monitor/watchdog.hpp"
#include "comm/one_sided/closing.hpp"
#include "memory/reaper.hpp"
#include "transport/one_sided/one_sided.hpp"
#include "transport/registration/windows.hpp"

namespace tutti::comm {
namespace {

// An abort waits this long for kernels to let go of the application's buffers.
constexpr std::chrono::milliseconds kAbortPatience{800};
// Programs reset the device right after a destroy, so its memory should be gone by then. The wait is short
// since freeing may wait for the kernels of others.
constexpr std::chrono::milliseconds kReleasePatience{150};
// For the peers to unmap a buffer that is deregistered, and all that are still registered at the end.
constexpr std::chrono::milliseconds kUnmapPatience{2000};
constexpr std::chrono::milliseconds kLastUnmapPatience{100};

// The last owner may be a graph, whose thread must not call the vendor's runtime. The reaper's pointer is
// made beforehand, since a deleter cannot fail.
std::shared_ptr<ActiveRank> released_when_idle(std::shared_ptr<ActiveRank> owner) {
  ActiveRank* const plain = owner.get();
  return {plain, [owner = std::move(owner)](ActiveRank* resources) mutable {
            memory::release_later(std::move(owner), [resources] { return resources->order->idle(); });
          }};
}

}  // namespace

Communicator::Communicator(std::unique_ptr<bootstrap::Mesh> mesh, gpu::Device& device,
                           const Settings& settings, std::string name)
    : resources_(released_when_idle(
          std::make_shared<ActiveRank>(std::move(mesh), device, settings, std::move(name)))) {}

Communicator::~Communicator() {
  resources_->observer->close();
  resources_->watchdog->close();
  try {
    if (resources_->windows) resources_->windows->close_automatic();
    if (!idle()) return;
    resources_->links->drain();
    if (resources_->windows) resources_->windows->await_unmapping(kLastUnmapPatience);
    const bool is_urgent = device().info().vendor != gpu::Vendor::cpu || resources_->links->needs_closing();
    if (!is_urgent || resources_.use_count() > 1) return;
    resources_.reset();
    memory::wait_for_releases(kReleasePatience);
  } catch (const std::exception&) {
    // A device that has faulted frees nothing.
  }
}

int Communicator::rank() const { return resources_->rank; }
int Communicator::size() const { return resources_->layout().ranks; }
gpu::Device& Communicator::device() const { return resources_->device; }
const Settings& Communicator::settings() const { return resources_->settings; }
const std::string& Communicator::name() const { return resources_->name; }
bootstrap::Mesh& Communicator::mesh() const { return *resources_->mesh; }
Meetings& Communicator::meetings() const { return resources_->watchdog->meetings(); }

void Communicator::meet(std::string call, const std::function<void()>& gather) const {
  try {
    meetings().hold_with_all(std::move(call), gather, /*needs_health=*/true);
  } catch (const bootstrap::AgreedError&) {
    throw;
  } catch (const std::exception&) {
    resources_->fail(current_error());
    throw_failure(*resources_);
    throw;
  }
}
void Communicator::set_timeout(double seconds) { resources_->timeout = seconds; }
std::optional<Error> Communicator::failure() const { return resources_->health.failure(); }
bool Communicator::idle() const { return resources_->order->idle(); }
void Communicator::finalize() { resources_->watchdog->finalize(); }
bool Communicator::is_settled() const { return idle() && resources_->watchdog->is_audited(); }
Counters Communicator::counters() const { return resources_->watchdog->counters(); }

std::shared_ptr<transport::Serial> Communicator::open_window(
    std::shared_ptr<const transport::Region> region) {
  transport::Registry* registry = resources_->registry();
  return registry != nullptr && !resources_->health.has_failed() ? registry->hold(std::move(region))
                                                                 : nullptr;
}

std::shared_ptr<void> Communicator::open_for_puts(transport::WindowNumber number, std::span<std::byte> bytes,
                                                  std::shared_ptr<transport::Serial> registration) {
  resources_->one_sided->target().add(number, bytes, std::move(registration));
  if (bytes.empty()) return nullptr;
  return {resources_.get(),
          [this, number, bytes](ActiveRank* rank) { close_window(*rank, number, bytes, is_aborted_); }};
}

transport::SymmetricMemory& Communicator::symmetric_memory() const { return *resources_->symmetric_memory; }
const void* Communicator::abort_word() const { return &resources_->health.control()->abort; }

bool Communicator::has_window_in(transport::UserBuffer bytes) const {
  return resources_->one_sided->target().has_window_in(bytes);
}

transport::OpenWindow Communicator::open_peer_window(const OneSidedCall& put,
                                                     transport::WindowNumber number) {
  Backoff backoff;
  const auto end_report = [&](HostWaits* waits) {
    if (backoff.is_long()) waits->end(HostWaits::in_call);
  };
  const std::unique_ptr<HostWaits, decltype(end_report)> waits(&resources_->host_waits, end_report);
  for (;; backoff.wait()) {
    if (const std::optional<Error> why = failure()) throw Error(*why);
    if (auto window = resources_->one_sided->origin().open(put.peer, number)) return *std::move(window);
    if (backoff.is_long())
      waits->report(HostWaits::in_call, {{.call = put.signature(), .peer = put.peer, .need = Wait::process}},
                    0);
  }
}

void Communicator::await_unmapping() const {
  if (resources_->windows) resources_->windows->await_unmapping(kUnmapPatience);
  if (resources_->net_regions && !resources_->peer_table.is_one_process())
    resources_->registry()->await_retirement(std::chrono::steady_clock::now() + kUnmapPatience);
}

void Communicator::await_calls() const {
  try {
    for (Backoff backoff; !idle() && !failure() && !is_exit_overdue();) backoff.wait();
  } catch (const Error& why) {
    resources_->health.suspect(why);
  }
  if (resources_->health.has_failed()) await_kernels();
}

void Communicator::fail(const Error& why) { resources_->fail(why); }

void Communicator::abort(const Error& why) {
  is_aborted_ = true;
  try {
    if (resources_->windows && !resources_->health.has_failed()) resources_->windows->note_finished_calls();
  } catch (const std::exception&) {
    // The device has faulted, so the peers keep their mappings until their own communicators end.
  }
  resources_->watchdog->abort(why);
  mesh().mark_aborted();
  await_kernels();
}

// For a communicator that has failed.
void Communicator::await_kernels() const {
  const auto deadline = std::chrono::steady_clock::now() + kAbortPatience;
  try {
    for (Backoff backoff; !idle() && std::chrono::steady_clock::now() < deadline;) backoff.wait();
  } catch (const Error&) {
    // A device that has faulted runs no more kernels.
  }
}

void Communicator::suspend() {
  await_calls();
  if (!resources_->health.has_failed()) resources_->await_unordered_replays();
  if (const std::optional<Error> why = failure()) throw Error(*why);
  if (resources_->windows) resources_->windows->close_automatic();
  await_unmapping();
  suspension_.suspend();
}

void Communicator::resume() {
  if (const std::optional<Error> why = failure()) throw Error(*why);
  suspension_.resume();
}

double Communicator::estimate_seconds(const Call& call) const {
  return 1e-9 * static_cast<double>(resources_->planner.model().nanoseconds(
                    resources_->shape_of(signature_of(call), call.limits)));
}

void prepare_to_free(const gpu::Memory& allocation) {
  transport::Windows::close_automatic_everywhere(allocation, kUnmapPatience);
}

}  // namespace tutti::comm
