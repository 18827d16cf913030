#include "cli/bench/buffers.hpp"

#include <algorithm>

namespace tutti::cli {
namespace {

constexpr std::size_t kAlignment = 256;
// Whole periods of every type, and a length that keeps the copies aligned.
constexpr std::size_t kTileBytes = Pattern::kPeriod * 4 * kAlignment;
// Negative or huge in every type, so never the result of a reduction.
constexpr std::uint8_t kCleared = 0xEE;

}  // namespace

Buffers::Buffers(const Library& library, gpu::Device& device, gpu::StreamHandle stream, int rank,
                 const Method& method, std::size_t bytes)
    : device_(device),
      stream_(stream),
      rank_(rank),
      method_(method),
      capacity_(stride(bytes) * method.group),
      inputs_(allocate(library)),
      outputs_(allocate(library)),
      staging_(device.allocate(std::min(bytes, kTileBytes), gpu::MemoryKind::pinned)),
      expected_(std::min(bytes, kTileBytes)) {}

std::shared_ptr<std::byte> Buffers::allocate(const Library& library) const {
  if (method_.registered || method_.windows) return library.allocate(capacity_);
  const std::shared_ptr<gpu::Memory> owner = device_.allocate(capacity_, gpu::MemoryKind::device);
  return {owner, owner->data()};
}

void Buffers::register_with(Caller& caller) const {
  for (const std::span buffer : {std::span(inputs_.get(), capacity_), std::span(outputs_.get(), capacity_)}) {
    if (method_.registered) caller.register_memory(buffer);
    if (method_.windows) caller.register_window(buffer);
  }
}

std::size_t Buffers::stride(std::size_t bytes) const {
  return (method_.offset + bytes + kAlignment - 1) / kAlignment * kAlignment;
}

Pattern Buffers::pattern_of(const Cell& cell, std::uint64_t seed, std::size_t call) const {
  return {cell, seed * method_.group + call};
}

std::vector<Operands> Buffers::operands(const Cell& cell) const {
  const std::size_t own_share = rank_ * cell.count * size_of(cell.type);
  std::vector<Operands> calls;
  for (int call = 0; call < method_.group; ++call) {
    const std::size_t start = call * stride(cell.bytes()) + method_.offset;
    std::byte* output = outputs_.get() + start;
    if (cell.in_place) {
      calls.push_back({.input = output + (cell.traits().wide_output ? own_share : 0),
                       .output = output + (cell.traits().wide_input ? own_share : 0)});
    } else {
      calls.push_back({.input = inputs_.get() + start, .output = output});
    }
  }
  return calls;
}

void Buffers::prepare(const Cell& cell, std::uint64_t seed) {
  device_.fill(outputs_.get(), kCleared, stride(cell.bytes()) * method_.group, stream_);
  const std::vector<Operands> calls = operands(cell);
  for (std::size_t call = 0; call < calls.size(); ++call) {
    write_input(cell, pattern_of(cell, seed, call), calls[call].input);
  }
}

void Buffers::write_input(const Cell& cell, const Pattern& pattern, std::byte* input) {
  const std::size_t bytes = cell.input_count() * size_of(cell.type);
  const std::span tile(staging_->data(), std::min(bytes, kTileBytes));
  pattern.write(tile, rank_, 0);
  device_.copy(input, tile.data(), tile.size(), stream_);
  for (std::size_t done = tile.size(); done < bytes; done *= 2) {
    device_.copy(input + done, input, std::min(done, bytes - done), stream_);
  }
  device_.synchronize(stream_);
}

std::size_t Buffers::count_wrong(const Cell& cell, std::uint64_t seed) {
  const std::vector<Operands> calls = operands(cell);
  std::size_t wrong = 0;
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (const Segment& segment : cell.result_of(rank_)) {
      wrong += check_segment(cell, pattern_of(cell, seed, call), segment, calls[call].output);
    }
  }
  return wrong;
}

std::size_t Buffers::check_segment(const Cell& cell, const Pattern& pattern, const Segment& segment,
                                   const std::byte* output) {
  const std::size_t bytes = cell.count * size_of(cell.type);
  const std::byte* start = output + segment.output * size_of(cell.type);
  pattern.write(std::span(expected_).first(std::min(bytes, kTileBytes)), segment.source, segment.input);
  std::size_t wrong = 0;
  for (std::size_t done = 0; done < bytes; done += kTileBytes) {
    const std::span piece(staging_->data(), std::min(bytes - done, kTileBytes));
    device_.copy(piece.data(), start + done, piece.size(), stream_);
    device_.synchronize(stream_);
    wrong += pattern.count_wrong(piece, expected_.data());
  }
  return wrong;
}

}  // namespace tutti::cli
