#include "comm/enqueue/task_list.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <type_traits>
#include <utility>

namespace tutti::comm {
namespace {

// With as many queues as a block can poll.
constexpr std::size_t kTransfersPerTask =
    (kernels::kGpuProgramBytes - sizeof(kernels::Preamble) - sizeof(kernels::Part) -
     kernels::kMaxPeers * sizeof(kernels::Queue)) /
    sizeof(kernels::Transfer);

// Ranks that share a GPU have few enough channels to fit on it together, and a CPU has just its one thread.
int blocks_for(std::span<Batch* const> batches) {
  if (batches.front()->resources().device.info().vendor == gpu::Vendor::cpu) return 1;
  std::map<std::uint64_t, int> by_communicator;
  int most = 1;
  for (const Batch* batch : batches)
    most = std::max(most,
                    by_communicator[batch->resources().mesh->key()] += batch->resources().layout().channels);
  return std::min(most, kernels::kMaxTaskBlocks);
}

bool waits_or_is_awaited(const Planned& call) { return call.after != 0 || call.is_awaited; }

}  // namespace

int TaskList::PlannedStrand::blocks() const {
  return static_cast<int>(std::bit_width(channels)) - std::countr_zero(channels);
}

void TaskList::plan(std::span<Batch* const> batches, const Dependencies& dependencies) {
  owner_ = &batches.front()->resources();
  blocks_ = blocks_for(batches);
  cuts_.clear();
  planned_.clear();
  words_.assign(blocks_, 0);
  for (const Replacement& replacement : dependencies.replacements()) mark(replacement);
  for (const auto add : {&TaskList::add_works, &TaskList::add_queues, &TaskList::add_tally}) {
    int first_block = 0;
    for (Batch* batch : batches) {
      (this->*add)(*batch, first_block);
      first_block += batch->resources().layout().channels;
    }
  }
  for (PlannedStrand& strand : planned_) {
    strand.first_word = words_.size();
    words_.resize(words_.size() + strand.blocks());
  }
  list_waits(dependencies.all());
  list_strands();
  const bool crosses = std::ranges::any_of(dependencies.all(), &Dependency::crosses_communicators);
  program_.weight = 1 + (crosses ? kernels::TaskListProgram::kAcrossCommunicators : 0);
  upload();
}

void TaskList::hand_over(bool is_captured) {
  owner_->launch_memory.keep(std::move(memory_), blocks_, is_captured);
}

kernels::Launch TaskList::launch() const {
  return {reinterpret_cast<const std::byte*>(&program_), sizeof program_, blocks_,
          static_cast<int>(owner_->settings.cpu_block_threads)};
}

// Both go through slots: lent out, the send's buffer would stay in use until the peer has it all, and a
// network would write the receive's too early.
void TaskList::mark(const Replacement& replacement) {
  kernels::Transfer& send = replacement.send->transfer;
  send.reach = replacement.receive->transfer.reach = kernels::kUnreachable;
  send.marks = replacement.receive->transfer.marks = words_.size();
  words_.push_back(send.share_bytes);
  words_.resize(words_.size() + send.stripes);
}

void TaskList::add_works(Batch& batch, int first_block) {
  const Resources& rank = batch.resources();
  add_strand(rank, batch.works(), first_block, [&](std::span<const PlannedWork> works) {
    return works_in_program(rank, works, kernels::kGpuProgramBytes);
  });
}

// All the other tasks read the tally, so an empty one advances it at the end.
void TaskList::add_tally(Batch& batch, int first_block) {
  if (batch.tallies().all.calls == 0) return;
  const Resources& rank = batch.resources();
  cuts_.push_back({.rank = &rank, .after = batch.tallies()});
  const int channels = rank.layout().channels;
  planned_.push_back(
      {cuts_.size() - 1, cuts_.size(), channel_bits(0, channels, channels), first_block, true});
}

void TaskList::add_queues(Batch& batch, int first_block) {
  const auto add = [&](std::span<PlannedTransfer> transfers) {
    add_strand(batch.resources(), transfers, first_block, [](std::span<const PlannedTransfer> rest) {
      return std::min(rest.size(), kTransfersPerTask);
    });
  };
  std::span<PlannedTransfer> rest = batch.transfers();
  std::size_t shared = 0;  // the transfers at the start of `rest` that will share a task
  for (int queues = 0; shared < rest.size();) {
    const auto head = rest.begin() + static_cast<std::ptrdiff_t>(shared);
    const std::span<PlannedTransfer> queue(head, std::find_if(head, rest.end(), [&](const auto& other) {
                                             return !other.shares_queue_with(*head);
                                           }));
    const bool stands_alone =
        queue.size() > kTransfersPerTask || std::ranges::any_of(queue, waits_or_is_awaited);
    if (stands_alone || queues == kernels::kMaxPeers || shared + queue.size() > kTransfersPerTask) {
      add(rest.first(shared));
      rest = rest.subspan(shared);
      shared = queues = 0;
    }
    if (stands_alone) {
      add(queue);
      rest = rest.subspan(queue.size());
    } else {
      shared += queue.size();
      ++queues;
    }
  }
  add(rest);
}

// `fit(calls)` is how many of them one task has room for.
template <class Call, class Fit>
void TaskList::add_strand(const Resources& rank, std::span<Call> calls, int first_block, Fit fit) {
  if (calls.empty()) return;
  PlannedStrand strand = {.first_task = cuts_.size(), .first_block = first_block};
  while (!calls.empty()) {
    const std::size_t most = fit(calls);
    std::size_t count = 1;
    while (count < most && calls[count].after == 0 && !calls[count - 1].is_awaited) ++count;
    for (Planned& call : calls.first(count)) {
      call.strand = planned_.size();
      call.task = cuts_.size();
    }
    Cut& cut = cuts_.emplace_back(Cut{.rank = &rank});
    if constexpr (std::is_same_v<Call, PlannedWork>) {
      cut.works = calls.first(count);
    } else {
      cut.transfers = calls.first(count);
    }
    strand.channels |= cut.channels();
    calls = calls.subspan(count);
  }
  strand.end_task = cuts_.size();
  planned_.push_back(strand);
}

// A task waits for the last task that it needs of each strand, on all channels of that strand.
void TaskList::list_waits(std::span<const Dependency> dependencies) {
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::uint32_t> needed;  // by task and strand
  for (const auto& [later, earlier, crosses] : dependencies) {
    std::uint32_t& task = needed[{later->task, earlier->strand}];
    task = std::max(task, earlier->task);
  }
  tasks_.assign(cuts_.size(), {});
  waits_.clear();
  for (const auto& [key, awaited] : needed) {
    kernels::Task& task = tasks_[key.first];
    const PlannedStrand& strand = planned_[key.second];
    if (task.waits == 0) task.first_wait = waits_.size();
    task.waits += strand.blocks();
    for (int block = 0; block < strand.blocks(); ++block)
      waits_.push_back(
          {strand.first_word + block, static_cast<std::uint32_t>(2 * (awaited - strand.first_task + 1))});
  }
}

// One block serves a rank's channel in all strands, since they share the channel's state.
void TaskList::list_strands() {
  std::vector<std::vector<kernels::Strand>> by_block(blocks_);
  for (const PlannedStrand& strand : planned_) {
    for (int block = 0; block < strand.blocks(); ++block) {
      by_block[(strand.first_block + std::countr_zero(strand.channels) + block) % blocks_].push_back(
          {strand.first_word + block, static_cast<std::uint32_t>(strand.first_task),
           static_cast<std::uint32_t>(strand.end_task - strand.first_task), static_cast<std::uint8_t>(block),
           strand.is_last});
    }
  }
  strands_.clear();
  for (int block = 0; block < blocks_; ++block) {
    strands_.insert(strands_.end(), by_block[block].begin(), by_block[block].end());
    program_.first_strands[block + 1] = strands_.size();
  }
}

void TaskList::upload() {
  programs_.clear();
  bool is_wide = false;
  std::vector<std::size_t> offsets(cuts_.size());
  for (const PlannedStrand& strand : planned_) {
    for (std::size_t task = strand.first_task; task < strand.end_task; ++task) {
      encoder_.write_task(cuts_[task], strand.channels);
      const kernels::Launch written = encoder_.launch({});
      is_wide = is_wide || encoder_.is_wide();
      offsets[task] = programs_.size();
      tasks_[task].words = written.bytes / 8;
      programs_.insert(programs_.end(), written.program, written.program + written.bytes);
    }
  }

  const auto bytes_of = [](const auto&... parts) { return (std::span(parts).size_bytes() + ...); };
  memory_ = owner_->launch_memory.allocate(bytes_of(words_, programs_, tasks_, waits_, strands_));
  std::size_t used = 0;
  const auto put = [&]<class T>(const std::vector<T>& items) {
    std::ranges::copy(std::as_bytes(std::span(items)), memory_.host() + used);
    return reinterpret_cast<T*>(memory_.device() + std::exchange(used, used + bytes_of(items)));
  };
  program_.preamble = {.words = sizeof program_ / 8,
                       .is_task_list = true,
                       .is_wide = is_wide && 2 * blocks_ <= owner_->device.info().multiprocessors};
  program_.words = put(words_);
  const std::byte* programs = put(programs_);
  for (std::size_t task = 0; task < tasks_.size(); ++task) tasks_[task].program = programs + offsets[task];
  program_.tasks = put(tasks_);
  program_.waits = put(waits_);
  program_.strands = put(strands_);
}

}  // namespace tutti::comm
