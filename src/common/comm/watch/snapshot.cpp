#include "comm/watch/snapshot.hpp"

#include "base/text.hpp"

namespace tutti::comm {
namespace {

using bootstrap::Reader;
using bootstrap::Writer;

constexpr std::size_t kMaxText = 8 << 10;
constexpr std::size_t kMaxItems = 4096;

template <class T>
void put_all(Writer& writer, const std::vector<T>& items) {
  static_assert(bootstrap::Plain<T>);
  writer.put_sized(std::as_bytes(std::span(items)));
}

template <class T>
std::vector<T> get_all(Reader& reader) {
  Reader items(reader.get_sized(kMaxItems * sizeof(T)));
  std::vector<T> all;
  while (!items.rest().empty()) all.push_back(items.get<T>());
  return all;
}

void put_text(Writer& writer, std::string_view text) { writer.put_text(text.substr(0, kMaxText)); }
std::string get_text(Reader& reader) { return text::printable(reader.get_text(kMaxText)); }

void check_rank(int rank, int ranks) {
  if (rank < 0 || rank >= ranks) fail(Status::remote_error, "a note names rank {} of {}", rank, ranks);
}

void put(Writer& /*writer*/, Question /*question*/) {}

void put(Writer& writer, const Snapshot& snapshot) {
  writer.put(snapshot.rank).put(std::int32_t{snapshot.has_graphs ? 1 : 0});
  put_all(writer, snapshot.waits);
  put_all(writer, snapshot.begun);
  put_all(writer, snapshot.enqueued);
  put_text(writer, snapshot.ending);
}

void put(Writer& writer, const Probe& probe) {
  put_all(writer, probe.path);
  writer.put(probe.hops).put(probe.trace).put(probe.last_lap);
}

void put(Writer& writer, const Verdict& verdict) {
  writer.put(std::int32_t{verdict.kind});
  put_text(writer, verdict.text);
}

Snapshot get_snapshot(Reader& reader, int ranks) {
  Snapshot snapshot;
  snapshot.rank = reader.get_index(ranks);
  snapshot.has_graphs = reader.get_index(2) != 0;
  snapshot.waits = get_all<Wait>(reader);
  snapshot.begun = get_all<Begun>(reader);
  snapshot.enqueued = get_all<Enqueued>(reader);
  snapshot.ending = get_text(reader);
  for (const Wait& wait : snapshot.waits) check_rank(wait.peer, ranks);
  return snapshot;
}

Probe get_probe(Reader& reader, int ranks) {
  Probe probe = {get_all<Probe::Hop>(reader), reader.get<std::uint32_t>(), reader.get<std::uint32_t>(),
                 reader.get<std::uint32_t>()};
  if (probe.path.empty() || probe.path.size() > Probe::kNamedHops)
    fail(Status::remote_error, "a probe names {} hops", probe.path.size());
  for (const Probe::Hop& hop : probe.path) {
    check_rank(hop.rank, ranks);
    check_rank(hop.wait.peer, ranks);
  }
  return probe;
}

}  // namespace

bootstrap::Bytes encode(const Note& note) {
  Writer writer;
  writer.put(static_cast<std::int32_t>(note.index()));
  std::visit([&](const auto& content) { put(writer, content); }, note);
  return writer.take();
}

Note decode(bootstrap::ByteView bytes, int ranks) {
  Reader reader(bytes);
  switch (reader.get_index(std::variant_size_v<Note>)) {
    case 0:
      return Question{};
    case 1:
      return get_snapshot(reader, ranks);
    case 2:
      return get_probe(reader, ranks);
    default:
      return Verdict{static_cast<Verdict::Kind>(reader.get_index(Verdict::delay + 1)), get_text(reader)};
  }
}

}  // namespace tutti::comm
