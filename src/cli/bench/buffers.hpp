// One rank's buffers: allocated once, then filled and checked for each cell.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cli/bench/library.hpp"
#include "cli/bench/method.hpp"
#include "cli/bench/pattern.hpp"

namespace tutti::cli {

class Buffers {
 public:
  // Makes room for cells of up to `bytes`.
  Buffers(const Library& library, gpu::Device& device, gpu::StreamHandle stream, int rank,
          const Method& method, std::size_t bytes);

  // Registers them, if the method asks for that. All ranks call it together.
  void register_with(Caller& caller) const;
  // One pair for each call of a group.
  [[nodiscard]] std::vector<Operands> operands(const Cell& cell) const;
  // Clears the outputs and writes the inputs that `seed` stands for. They are in place on return.
  void prepare(const Cell& cell, std::uint64_t seed);
  // The number of output elements that are not what those inputs give.
  [[nodiscard]] std::size_t count_wrong(const Cell& cell, std::uint64_t seed);

 private:
  [[nodiscard]] std::shared_ptr<std::byte> allocate(const Library& library) const;
  [[nodiscard]] std::size_t stride(std::size_t bytes) const;
  [[nodiscard]] Pattern pattern_of(const Cell& cell, std::uint64_t seed, std::size_t call) const;
  void write_input(const Cell& cell, const Pattern& pattern, std::byte* input);
  std::size_t check_segment(const Cell& cell, const Pattern& pattern, const Segment& segment,
                            const std::byte* output);

  gpu::Device& device_;
  gpu::StreamHandle stream_;
  int rank_;
  Method method_;
  std::size_t capacity_;  // of each of the next two
  std::shared_ptr<std::byte> inputs_;
  std::shared_ptr<std::byte> outputs_;
  std::unique_ptr<gpu::Memory> staging_;
  std::vector<std::byte> expected_;
};

}  // namespace tutti::cli
