#include "cli/doctor/probe.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

namespace tutti::cli::doctor {
namespace {

constexpr int kTimedTransfers = 4;

Pattern pattern_for(const Cell& cell) { return {cell, cell.count}; }

}  // namespace

Probe::Probe(gpu::Device& device, std::size_t bytes)
    : device_(device),
      owned_stream_(device.info().vendor == gpu::Vendor::cpu ? nullptr : device.create_stream()),
      stream_(owned_stream_ ? owned_stream_->handle() : nullptr),
      buffer_(device.allocate(bytes, gpu::MemoryKind::device)),
      staging_(bytes) {}

double Probe::transfer(const Communicator& pair, int sender) {
  const Cell cell{.work = Work::send, .type = DataType::uint8, .ranks = 2, .count = staging_.size()};
  const bool sends = pair->rank() == sender;
  const int peer = 1 - pair->rank();
  load(cell, pair->rank());
  std::chrono::duration<double> best{HUGE_VAL};
  // The first also connects the link.
  for (int count = 0; count <= kTimedTransfers; ++count) {
    const auto start = std::chrono::steady_clock::now();
    run(pair,
        {.collective = sends ? Collective::send : Collective::receive, .count = cell.count, .root = peer});
    // A send ends before its data has arrived, so the first byte comes back.
    run(pair, {.collective = sends ? Collective::receive : Collective::send, .count = 1, .root = peer});
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  check(cell, sender);
  return static_cast<double>(cell.count) / best.count();
}

void Probe::all_reduce(const Communicator& all) {
  for (const std::size_t count : {std::size_t{7}, std::size_t{10'001}, staging_.size() / sizeof(float)}) {
    const Cell cell{.ranks = all->size(), .count = count};
    load(cell, all->rank());
    run(all, {.count = count, .type = cell.type});
    check(cell, Segment::kAllRanks);
  }
}

void Probe::load(const Cell& cell, int rank) {
  pattern_for(cell).write(std::span(staging_).first(cell.bytes()), rank, 0);
  device_.copy_now(buffer_->data(), staging_.data(), cell.bytes());
}

void Probe::run(const Communicator& communicator, comm::Call call) {
  call.input = call.output = buffer_->data();
  call.stream = stream_;
  const comm::Request request{communicator.get(), call};
  comm::launch({&request, 1});
  device_.synchronize(stream_);
  if (const std::optional<Error> failure = communicator->failure()) throw Error(*failure);
}

void Probe::check(const Cell& cell, int source) {
  std::vector<std::byte> expected(cell.bytes());
  pattern_for(cell).write(expected, source, 0);
  device_.copy_now(staging_.data(), buffer_->data(), cell.bytes());
  const std::size_t wrong =
      pattern_for(cell).count_wrong(std::span(staging_).first(cell.bytes()), expected.data());
  if (wrong != 0) fail(Status::system_error, "{} of {} elements arrived wrong", wrong, cell.count);
}

}  // namespace tutti::cli::doctor
