#include "transport/shm/shared_memory.hpp"

#include <algorithm>
#include <deque>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/primitives/ll.hpp"
#include "memory/device_memory.hpp"
#include "memory/pinned_pool.hpp"
#include "memory/shared_host.hpp"
#include "transport/exchange.hpp"

namespace tutti::transport {

bool uses_copy_engines(const Settings& settings, bool sending) {
  return settings.shm_use_memcpy && (settings.shm_memcpy_mode & (sending ? 1 : 2)) != 0;
}

namespace {

// By mesh, sender, receiver, use and stripe.
using LinkKey = std::tuple<std::uint64_t, int, int, LinkUse, int>;
using LinkExchange = Exchange<LinkKey, memory::PinnedBuffer>;

}  // namespace

// Between processes the buffer is a file. Ranks of one process and device take it from their pool instead,
// since a descriptor and two mappings for each pair of ranks would soon exhaust the process.
class SharedMemory::DirectEnd : public End {
 public:
  DirectEnd(SharedMemory& owner, const LinkId& link, const LinkShape& shape)
      : owner_(owner), link_(link), shape_(shape) {
    const PeerTable& peer_table = owner_.context_.peer_table;
    if (peer_table.same_process(rank(), link.peer) && peer_table.same_device(rank(), link.peer)) {
      take_from_pool();
    } else if (holds_buffer()) {
      file_ = memory::SharedHostMemory::create(device(), bytes(), "a link", owner_.numa_node_);
    }
  }

  bootstrap::Message introduce() final {
    bootstrap::Message message;
    if (file_.descriptor()) message.descriptors.push_back(file_.descriptor().duplicate());
    file_.drop_descriptor();
    return message;
  }

  void connect(bootstrap::Message introduction) override {
    if (pooled_ || holds_buffer()) return;
    if (introduction.descriptors.size() != 1)
      fail(Status::remote_error, "rank {} sent no memory for a link", link_.peer);
    if (!introduction.descriptors.front())
      fail(Status::system_error, "no room for the descriptor that rank {} sent; see ulimit -n", link_.peer);
    file_ = memory::SharedHostMemory::open(device(), std::move(introduction.descriptors.front()), bytes());
    file_.drop_descriptor();
  }

  [[nodiscard]] kernels::LinkEnd for_kernels() const override {
    return at(pooled_ ? pooled_->device() : file_.device());
  }

  // A GPU has the pages locked.
  void suspend(bool drained) override {
    const auto is_cpu = [&](int which) {
      return owner_.context_.peer_table.info(which).vendor == gpu::Vendor::cpu;
    };
    has_discarded_ = drained && link_.sending && is_cpu(rank()) && is_cpu(link_.peer);
    if (has_discarded_) memory::discard_pages({on_host().slots, shape_.slots_bytes()});
  }

  // Writing reserves the pages again.
  void resume() final {
    if (has_discarded_) std::fill_n(on_host().slots, shape_.slots_bytes(), std::byte{0});
  }

  [[nodiscard]] std::string route() const final {
    const auto side = [&](bool sending) { return uses_copy_engines(settings(), sending) ? "CE" : "direct"; };
    return fmt::format("SHM/{}/{}", side(true), side(false));
  }

  [[nodiscard]] bool is_proxied() const override { return false; }
  bool poll() override { return false; }

 protected:
  [[nodiscard]] gpu::Device& device() const { return owner_.context_.device; }
  [[nodiscard]] const Settings& settings() const { return owner_.context_.settings; }
  [[nodiscard]] kernels::LinkEnd on_host() const { return at(pooled_ ? pooled_->host() : file_.host()); }

  SharedMemory& owner_;
  LinkId link_;
  LinkShape shape_;

 private:
  [[nodiscard]] int rank() const { return owner_.context_.mesh.rank(); }
  [[nodiscard]] bool holds_buffer() const { return link_.sending == (settings().shm_locality == 1); }
  [[nodiscard]] std::size_t bytes() const { return kCreditBytes + shape_.buffer_bytes(); }
  [[nodiscard]] kernels::LinkEnd at(std::byte* start) const {
    return shape_.end(start + kCreditBytes, start, static_cast<std::uint32_t>(settings().first_flag));
  }

  // The sender's end is made first, and then the receiver's finds its buffer.
  void take_from_pool() {
    const LinkKey key = {owner_.context_.mesh.key(), link_.sending ? rank() : link_.peer,
                         link_.sending ? link_.peer : rank(), link_.use, link_.stripe};
    pooled_ = LinkExchange::get().find(key);
    if (pooled_) return;
    pooled_ = std::make_shared<memory::PinnedBuffer>(
        memory::PinnedPool::of(device(), settings()).allocate(bytes(), "a link"));
    LinkExchange::get().put(key, pooled_);
  }

  memory::SharedHostMemory file_;
  std::shared_ptr<memory::PinnedBuffer> pooled_;
  bool has_discarded_ = false;
};

// Credit needs no proxy: once the receiver's kernel has emptied a slot, each copy of it is free.
class SharedMemory::CopyingEnd final : public DirectEnd {
 public:
  CopyingEnd(SharedMemory& owner, const LinkId& link, const LinkShape& shape)
      : DirectEnd(owner, link, shape),
        engine_(link.sending ? owner.outward_ : owner.inward_),
        headers_(memory::PinnedPool::of(device(), settings())
                     .allocate(shape.slot_count * sizeof(kernels::Header), "a link's headers")),
        slots_(engine_.slots->data() + engine_.taken),
        announced_(shape.slot_count),
        started_(static_cast<std::uint32_t>(settings().first_flag)),
        finished_(started_) {
    engine_.taken += shape.slots_bytes();
    if (engine_.taken > engine_.slots->size())
      fail(Status::internal_error, "the copy engines have no slots left for rank {}", link.peer);
  }

  ~CopyingEnd() override {
    try {
      copier().drain(stream());
    } catch (const Error&) {
      // A device that has faulted copies no more.
    }
  }

  void connect(bootstrap::Message introduction) override {
    DirectEnd::connect(std::move(introduction));
    from_ = to_ = on_host();
    kernels::LinkEnd& own = link_.sending ? from_ : to_;
    own.headers = reinterpret_cast<kernels::Header*>(headers_.host());
    for (std::size_t at = 0; at < shape_.slots_bytes(); at += shape_.slot_bytes) {
      const Copier::Slot on_device = {slots_ + at, slots_ + at};
      const Copier::Slot shared = {on_host().slots + at, DirectEnd::for_kernels().slots + at};
      copies_.emplace_back(device(), link_.sending ? shared : on_device, link_.sending ? on_device : shared,
                           stream());
    }
    if (link_.sending) report_departures();
  }

  [[nodiscard]] kernels::LinkEnd for_kernels() const override {
    kernels::LinkEnd end = DirectEnd::for_kernels();
    end.headers = reinterpret_cast<kernels::Header*>(headers_.device());
    end.slots = slots_;
    end.traits = kernels::LinkEnd::proxied;
    return end;
  }

  [[nodiscard]] bool is_proxied() const override { return true; }

  void suspend(bool drained) override {
    copier().drain(stream());
    DirectEnd::suspend(drained);
  }

  bool poll() override {
    const bool started = start_copies();
    const bool helped = finished_ != started_ && copier().poll();
    return finish_copies() || started || helped;
  }

 private:
  [[nodiscard]] Copier& copier() const { return *owner_.copier_; }
  [[nodiscard]] std::size_t slot_of(std::uint32_t step) const { return step % shape_.slot_count; }
  [[nodiscard]] gpu::StreamHandle stream() const { return engine_.stream->handle(); }

  bool start_copies() {
    const std::uint32_t first = started_;
    for (; started_ - finished_ < shape_.slot_count; ++started_) {
      const std::size_t slot = slot_of(started_);
      kernels::SlotHeader& header = announced_[slot];
      // Pairs with announce_slot, or with the other side's finish_copies.
      if (!kernels::read<true>(from_.headers[slot], header, started_)) break;
      if (header.bytes > shape_.slot_bytes) {
        fail(Status::remote_error, "a slot of {} bytes on the link with rank {} claims to hold {}",
             shape_.slot_bytes, link_.peer, header.bytes);
      }
      copier().start(copies_[slot], header.bytes);
    }
    return started_ != first;
  }

  bool finish_copies() {
    const std::uint32_t first = finished_;
    for (; finished_ != started_ && copies_[slot_of(finished_)].has_finished(); ++finished_) {
      kernels::post(to_.headers[slot_of(finished_)], announced_[slot_of(finished_)], finished_);
    }
    if (finished_ == first) return false;
    if (link_.sending) {
      owner_.doorbells_.ring(link_.peer);
      report_departures();
    }
    owner_.doorbells_.ring();
    return true;
  }

  void report_departures() const {
    kernels::store_word(from_.credit + kernels::kDepartedWord, kernels::credit_for(finished_));
  }

  Engine& engine_;
  memory::PinnedBuffer headers_;
  std::byte* slots_;
  // By slot.
  std::vector<kernels::SlotHeader> announced_;
  std::deque<Copier::Copy> copies_;
  kernels::LinkEnd from_{};
  kernels::LinkEnd to_{};
  std::uint32_t started_;
  std::uint32_t finished_;
};

SharedMemory::SharedMemory(const Context& context, const Doorbells& doorbells, int numa_node,
                           std::size_t staging_bytes)
    : context_(context), doorbells_(doorbells), numa_node_(numa_node) {
  if (staging_bytes == 0) return;
  if (uses_copy_engines(context.settings, true)) outward_ = make_engine(staging_bytes);
  if (uses_copy_engines(context.settings, false)) inward_ = make_engine(staging_bytes);
  copier_.emplace(context, doorbells);
}

SharedMemory::Engine SharedMemory::make_engine(std::size_t bytes) {
  gpu::Device& device = context_.device;
  const gpu::MemoryKind kind =
      memory::polled_kind(device, context_.settings).value_or(gpu::MemoryKind::pinned);
  return {.slots = memory::allocate(device, bytes, kind, "the copy engines' slots"),
          .stream = device.create_stream()};
}

std::vector<gpu::Memory*> SharedMemory::device_memory() const {
  std::vector<gpu::Memory*> all;
  for (const Engine* engine : {&outward_, &inward_}) {
    if (engine->slots) all.push_back(engine->slots.get());
  }
  return all;
}

std::unique_ptr<End> SharedMemory::open(const LinkId& link, const LinkShape& shape) {
  if (uses_copy_engines(context_.settings, link.sending))
    return std::make_unique<CopyingEnd>(*this, link, shape);
  return std::make_unique<DirectEnd>(*this, link, shape);
}

}  // namespace tutti::transport
