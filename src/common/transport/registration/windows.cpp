#include "transport/registration/windows.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/lifetime/fork.hpp"
#include "memory/app_allocations.hpp"

namespace tutti::transport {
namespace {

struct AllWindows {
  std::mutex mutex;
  std::vector<Windows*> list;
};

// A peer in this process needs access to the owner's own mapping. If the application maps the same pages
// again, they lose that access and no call could tell.
Registry::Options registry_options(const Context& context) {
  const PeerTable& peers = context.peer_table;
  const int rank = context.mesh.rank();
  bool needs_grants = false;
  for (int peer = 0; peer < peers.size(); ++peer)
    needs_grants = needs_grants || (peers.same_process(rank, peer) && !peers.same_device(rank, peer));
  return {.automatic_bytes = static_cast<std::size_t>(context.settings.auto_register_bytes),
          .automates_foreign_memory = !needs_grants};
}

}  // namespace

Windows::Windows(Context context, const RankActivity& rank, WindowRow* table)
    : context_(std::move(context)),
      exports_(context_, table),
      imports_(context_, rank, thread_),
      registry_(context_.device, rank, exports_, *thread_, registry_options(context_)) {
  auto& all = process_wide<AllWindows>();
  const std::lock_guard lock(all.mutex);
  all.list.reserve(all.list.size() + 1);
  // Nothing may throw once the handler can start the thread.
  context_.mesh.on_message(bootstrap::Topic::registration,
                           [this, thread = thread_](int peer, bootstrap::Message message) {
                             auto held = std::make_shared<bootstrap::Message>(std::move(message));
                             thread->post([this, peer, held] { on_message(peer, *held); });
                           });
  all.list.push_back(this);
}

Windows::~Windows() {
  {
    auto& all = process_wide<AllWindows>();
    const std::lock_guard lock(all.mutex);
    std::erase(all.list, this);
  }
  thread_->stop();
  try {
    registry_.retire_all();
  } catch (const std::exception&) {
    // The peers unmap the rest when their own communicators end.
  }
}

std::shared_ptr<std::byte> Windows::hold(int peer, Serial serial, UserBuffer theirs) {
  if (context_.peer_table.same_process(context_.mesh.rank(), peer)) {
    const std::shared_ptr<gpu::Memory> allocation = memory::find_app_allocation(theirs.data());
    if (!allocation) return nullptr;
    return {allocation, allocation->data() + (theirs.data() - allocation->data())};
  }
  return imports_.hold(peer, serial, theirs);
}

void Windows::await_unmapping(std::chrono::milliseconds patience) {
  // Ranks of one process map nothing, and one thread may have yet to make the calls of the others.
  if (context_.peer_table.is_one_process()) return;
  const auto deadline = Registry::Clock::now() + patience;
  registry_.await_retirement(deadline);
  exports_.await_unmapping(deadline);
}

void Windows::close_automatic_everywhere(const gpu::Memory& allocation, std::chrono::milliseconds patience) {
  const auto deadline = Registry::Clock::now() + patience;
  auto& all = process_wide<AllWindows>();
  const std::lock_guard lock(all.mutex);
  std::vector<Windows*> affected;
  for (Windows* windows : all.list) {
    if (windows->registry_.close_automatic(UserBuffer(allocation.data(), allocation.size())))
      affected.push_back(windows);
  }
  for (Windows* windows : affected) {
    windows->registry_.await_retirement(deadline);
    windows->exports_.await_unmapping(deadline);
  }
}

void Windows::note_departure(int peer) {
  thread_->post_lazily([this, peer] {
    exports_.on_departure(peer);
    imports_.on_departure(peer);
  });
}

void Windows::on_message(int peer, bootstrap::Message& message) {
  const auto decoded = bootstrap::from_bytes<MappingMessage>(message.bytes, peer);
  if (decoded.is_from_owner()) {
    imports_.on_message(peer, decoded, message.descriptors);
  } else {
    exports_.on_message(peer, decoded);
  }
}

TaskThread::Delay Windows::sweep() { return std::min(imports_.sweep(), registry_.sweep()); }

}  // namespace tutti::transport
