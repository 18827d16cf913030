#include "comm/bundles.hpp"

#include <algorithm>
#include <functional>

#include "kernels/shares.hpp"

namespace tutti::comm {
namespace {

using kernels::divide_up;
using kernels::Work;

// Larger calls fill the channels by themselves.
constexpr std::uint64_t kMostBundledBytes = 64 << 10;
// Each slice of a piece costs two shots.
constexpr std::uint64_t kMostSlicesPerPiece = 4;

std::uint64_t most_pieces(const schedule::Job& job) {
  return std::min(kernels::kMaxPieces, job.ranks * job.channels);
}

std::uint64_t pieces_in(const PlannedWork& call, std::uint64_t slices, const schedule::Job& job) {
  return divide_up(call.work.bytes, slices * kernels::shot_slice_bytes(job.ranks));
}

// The calls at the start that one bundle can hold. None if they are better off side by side.
std::span<const PlannedWork> run_at(std::span<const PlannedWork> calls, const schedule::Job& job) {
  const Work& first = calls.front().work;
  if (!kernels::has_short_shots(job.ranks, first.collective, first.type, first.op)) return {};
  std::size_t length = 0;
  std::uint64_t pieces = 0;
  int channels = 0;
  for (const PlannedWork& call : calls) {
    const Work& work = call.work;
    pieces += pieces_in(call, kMostSlicesPerPiece, job);
    if (work.collective != Collective::all_reduce || !kernels::is_lines(work.algorithm) ||
        work.bytes > kMostBundledBytes || work.type != first.type || work.op != first.op ||
        pieces > most_pieces(job))
      break;
    ++length;
    channels += schedule::narrowed(call.plan, work.bytes, job).channels;
  }
  return calls.first(length > 1 && channels > job.channels ? length : 0);
}

std::uintptr_t address_of(const std::byte* buffer) { return reinterpret_cast<std::uintptr_t>(buffer); }

}  // namespace

void Bundler::bundle(std::vector<PlannedWork>& works, const schedule::Job& job) {
  if (job.channels == 1) return;
  pieces_.clear();
  auto kept = works.begin();
  for (std::span<const PlannedWork> rest = works; !rest.empty(); ++kept) {
    const std::span<const PlannedWork> run = run_at(rest, job);
    *kept = run.empty() ? rest.front() : join(run, job);
    rest = rest.subspan(std::max<std::size_t>(run.size(), 1));
  }
  works.erase(kept, works.end());

  // Only now have they stopped moving.
  const kernels::Range* next = pieces_.data();
  for (PlannedWork& planned : works)
    planned.pieces = {std::exchange(next, next + planned.work.pieces), planned.work.pieces};
}

PlannedWork Bundler::join(std::span<const PlannedWork> calls, const schedule::Job& job) {
  const auto count_pieces = [&](std::uint64_t slices) {
    std::uint64_t count = 0;
    for (const PlannedWork& call : calls) count += pieces_in(call, slices, job);
    return count;
  };
  std::uint64_t slices = 1;
  while (count_pieces(slices) > most_pieces(job)) ++slices;
  const std::uint64_t piece_bytes = slices * kernels::shot_slice_bytes(job.ranks);

  PlannedWork bundle = {.work = calls.front().work};
  Work& work = bundle.work;
  for (const PlannedWork& call : calls) {
    work.input = std::min(work.input, call.work.input, std::less());
    work.output = std::min(work.output, call.work.output, std::less());
  }
  work.bytes = work.share_bytes = work.signature = 0;
  for (const PlannedWork& call : calls) {
    const kernels::Range whole = {address_of(call.work.input) - address_of(work.input),
                                  address_of(call.work.output) - address_of(work.output), call.work.bytes};
    for (std::uint64_t at = 0; at < whole.bytes; at += piece_bytes, ++work.pieces)
      pieces_.push_back(whole.slice(at, piece_bytes));
    work.bytes += whole.bytes;
    work.share_bytes = std::max(work.share_bytes, std::min(whole.bytes, piece_bytes));
    work.signature = kernels::mix(work.signature, call.work.signature);
    bundle.input_bytes = std::max(bundle.input_bytes, whole.input + whole.bytes);
    bundle.output_bytes = std::max(bundle.output_bytes, whole.output + whole.bytes);
  }
  work.algorithm = kernels::Algorithm::split_shot;
  work.channels = static_cast<std::uint8_t>(divide_up<int>(work.pieces, job.ranks));
  work.scalar_is_address = false;
  work.is_tangled = are_tangled(calls);
  work.size = sizeof(Work) + work.pieces * sizeof(kernels::Range);
  bundle.plan = {work.algorithm, work.channels, work.share_bytes,
                 slices * (work.is_tangled ? work.pieces + 1 : 2)};
  return bundle;
}

// Whether one of the calls writes what another reads or writes.
bool Bundler::are_tangled(std::span<const PlannedWork> calls) {
  accesses_.clear();
  for (const PlannedWork& call : calls) {
    const Work& work = call.work;
    accesses_.push_back({address_of(work.output), address_of(work.output) + work.bytes, true});
    if (work.input != work.output)
      accesses_.push_back({address_of(work.input), address_of(work.input) + work.bytes, false});
  }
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

}  // namespace tutti::comm
