#include "bootstrap/ranks/gather.hpp"

#include <algorithm>

#include "bootstrap/limits.hpp"

namespace tutti::bootstrap {
namespace {

enum class Content : std::uint8_t { blocks, failure };

// Element i is the block of the rank i before this one.
std::vector<Bytes> exchange(const Gather::Channel& channel, ByteView mine) {
  std::vector<Bytes> blocks{Bytes(mine.begin(), mine.end())};
  for (int distance = 1; distance < channel.size; distance *= 2) {
    const auto count = static_cast<std::size_t>(std::min(distance, channel.size - distance));
    Writer writer;
    writer.put(Content::blocks);
    for (const Bytes& block : std::span(blocks).first(count)) writer.put_sized(block);
    channel.send((channel.rank + distance) % channel.size, writer.take());

    const Bytes received = channel.receive((channel.rank + channel.size - distance) % channel.size);
    Reader reader(received);
    if (reader.get<Content>() != Content::blocks) {
      throw Error(Status::remote_error, reader.get_text(kMaxMessageBytes));
    }
    for (std::size_t i = 0; i < count; ++i) append(blocks.emplace_back(), reader.get_sized(kMaxMessageBytes));
  }
  return blocks;
}

void pass_on(const Gather::Channel& channel, const Error& error) {
  const std::string text = error.status() == Status::remote_error
                               ? error.what()
                               : fmt::format("rank {} failed: {}", channel.rank, error.what());
  for (int distance = 1; distance < channel.size; distance *= 2) {
    channel.send((channel.rank + distance) % channel.size,
                 Writer().put(Content::failure).put_text(text).take());
  }
}

}  // namespace

std::vector<Bytes> Gather::run(const Channel& channel, ByteView mine) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
  try {
    std::vector<Bytes> blocks = exchange(channel, mine);
    std::ranges::reverse(blocks);
    std::rotate(blocks.begin(), blocks.end() - (channel.rank + 1), blocks.end());
    return blocks;
  } catch (const Error& error) {
    failure_ = error;
    pass_on(channel, error);
    throw;
  }
}

}  // namespace tutti::bootstrap
