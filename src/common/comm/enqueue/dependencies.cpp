#include "comm/enqueue/dependencies.hpp"

#include <algorithm>

#include "comm/enqueue/buffer_users.hpp"

namespace tutti::comm {

void Dependencies::find(std::span<Batch* const> batches) {
  accesses_.clear();
  all_.clear();
  replacements_.clear();
  if (batches.size() == 1 && batches[0]->works().size() + batches[0]->transfers().size() <= 1) return;
  for (Batch* batch : batches) list_accesses(*batch);
  if (!any_collide()) return;
  std::ranges::sort(accesses_, {}, [](const Access& access) { return access.call->position; });
  BufferUsers<const Access*> users;
  for (const Access& access : accesses_) {
    users.add(&access, access.begin, access.end, access.writes,
              [&](const Access* earlier) { return order(*earlier, access); });
  }
}

void Dependencies::list_accesses(Batch& batch) {
  const auto add = [&](Planned& call, PlannedTransfer* transfer, const void* buffer, std::uint64_t bytes,
                       bool writes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(buffer);
    if (bytes > 0) accesses_.push_back({begin, begin + bytes, &call, transfer, &batch, writes});
  };
  for (PlannedWork& planned : batch.works()) {
    const kernels::Work& work = planned.work;
    const bool is_in_place = work.input == work.output && planned.input_bytes == planned.output_bytes;
    // The root of a broadcast in place changes nothing.
    const bool only_reads = is_in_place && work.collective == Collective::broadcast;
    add(planned, nullptr, work.output, planned.output_bytes, !only_reads);
    if (!is_in_place) add(planned, nullptr, work.input, planned.input_bytes, false);
    if (work.scalar_is_address)
      add(planned, nullptr, std::bit_cast<const void*>(work.scalar), size_of(work.type), false);
    if (const std::byte* partials = planned.plan.schedule.partials)
      add(planned, nullptr, partials, work.bytes * partial_growth(work.type, work.op), false);
  }
  for (PlannedTransfer& planned : batch.transfers()) {
    const kernels::Transfer& transfer = planned.transfer;
    const bool is_local = planned.direction == kernels::Direction::local;
    add(planned, is_local ? nullptr : &planned, transfer.data, transfer.bytes(),
        planned.direction != kernels::Direction::send);
    if (is_local) add(planned, nullptr, transfer.source, transfer.bytes(), false);
  }
}

// Most groups share no buffer, and one pass by address shows that.
bool Dependencies::any_collide() {
  std::ranges::sort(accesses_, {}, &Access::begin);
  std::uintptr_t touched = 0;
  std::uintptr_t written = 0;
  for (const Access& access : accesses_) {
    if (access.begin < (access.writes ? touched : written)) return true;
    touched = std::max(touched, access.end);
    if (access.writes) written = std::max(written, access.end);
  }
  return false;
}

// Returns whether the later access now follows the earlier.
bool Dependencies::order(const Access& earlier, const Access& later) {
  if (earlier.call == later.call) return false;
  const bool crosses = earlier.batch != later.batch;
  // One thread may drive several ranks of a communicator, whose calls need each other.
  if (crosses && earlier.batch->resources().mesh->key() == later.batch->resources().mesh->key()) return false;

  if (!earlier.writes && earlier.transfer != nullptr && later.transfer != nullptr &&
      earlier.begin == later.begin && earlier.end == later.end) {
    const bool has_one = !replacements_.empty() && replacements_.back().receive == later.transfer;
    if (!has_one) replacements_.push_back({earlier.transfer, later.transfer});
    if (replacements_.back().send == earlier.transfer) return true;
  }
  later.call->after = std::max(later.call->after, earlier.call->position);
  earlier.call->is_awaited = true;
  all_.push_back({later.call, earlier.call, crosses});
  return true;
}

}  // namespace tutti::comm
