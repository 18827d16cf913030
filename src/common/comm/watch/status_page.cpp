#include "comm/watch/status_page.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>

#include "base/text.hpp"
#include "comm/resources.hpp"
#include "comm/watch/status_file.hpp"
#include "memory/process.hpp"

namespace tutti::comm {
namespace {

constexpr std::size_t kShownCalls = 16;

Descriptor make_file() {
  Descriptor file(::memfd_create(kStatusFileName, MFD_CLOEXEC));
  if (!file) fail_errno("cannot make the page for `tutti status`");
  return file;
}

// The bytes of the UTF-8 character beyond ASCII with which the text starts, or 0.
std::size_t wide_letter_at(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const auto length = static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(text.front())));
  if (length < 2 || length >= kLeast.size() || length > text.size()) return 0;
  char32_t code = text.front() & 0x7F >> length;
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return code >= kLeast.at(length) && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

// Names come from users and may be in any encoding, so a byte that is not UTF-8 stands for itself.
std::string quoted(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const std::size_t wide = wide_letter_at(text);
    const char letter = text.front();
    json += text.substr(0, wide);
    text.remove_prefix(std::max<std::size_t>(wide, 1));
    if (wide != 0) continue;
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') json += '\\';
    if (code < ' ' || code > '~') {
      json += fmt::format("\\u{:04x}", code);
    } else {
      json += letter;
    }
  }
  return json + '"';
}

std::string activity_of(const Snapshot& snapshot) {
  std::vector<std::string> awaited;
  for (const int rank : awaited_ranks(snapshot)) awaited.push_back(std::to_string(rank));
  return fmt::format(R"({{"rank":{},"activity":{},"waits_for":[{}]}})", snapshot.rank,
                     quoted(describe_activity(snapshot)), text::join(awaited, ","));
}

std::string last_calls(std::span<const Enqueued> enqueued) {
  std::vector<std::string> calls;
  for (const Enqueued& entry : enqueued.last(std::min(enqueued.size(), kShownCalls))) {
    const bool has_number = entry.call.count > 0 && !is_transfer(entry.call.collective);
    calls.push_back(fmt::format(R"({{"collective":{},"call":"{}"}})",
                                has_number ? std::to_string(entry.number) : "null", describe(entry.call)));
  }
  return text::join(calls, ",");
}

}  // namespace

StatusPage::StatusPage() : file_(make_file()) {}

std::shared_ptr<StatusPage> StatusPage::get() {
  struct Current {
    std::mutex mutex;
    std::weak_ptr<StatusPage> page;
  };
  auto& current = memory::process_wide<Current>();
  const std::lock_guard lock(current.mutex);
  std::shared_ptr<StatusPage> page = current.page.lock();
  if (!page) current.page = page = std::make_shared<StatusPage>();
  return page;
}

void StatusPage::write(const void* owner, std::string section) {
  const std::lock_guard lock(mutex_);
  sections_[owner] = std::move(section);
  has_changed_ = true;
}

void StatusPage::erase(const void* owner) {
  const std::lock_guard lock(mutex_);
  has_changed_ = sections_.erase(owner) != 0 || has_changed_;
}

void StatusPage::publish() {
  const std::lock_guard lock(mutex_);
  if (!has_changed_) return;
  std::string page = fmt::format(R"({{"pid":{},"communicators":[)", ::getpid());
  const char* separator = "";
  for (const auto& [owner, section] : sections_) page.append(std::exchange(separator, ",")).append(section);
  page += "]}";
  // Padding in place of truncation keeps the page whole between any two system calls.
  page.resize(file_bytes_ = std::max(file_bytes_, page.size()), ' ');
  has_changed_ = ::pwrite(file_.get(), page.data(), page.size(), 0) != std::ssize(page);
}

std::string status_section(const Resources& rank, const Counters& counters, const Snapshot& mine,
                           const Peers& peers) {
  std::vector<std::string> activities = {activity_of(mine)};
  for (const auto& [peer, snapshot] : peers) activities.push_back(activity_of(snapshot));
  const std::optional<Error> failure = rank.health.failure();
  const char* state = failure                ? "failed"
                      : !mine.ending.empty() ? "destroyed"
                      : mine.waits.empty()   ? "ok"
                                             : "waiting";
  const std::string most_awaited =
      counters.most_awaited_rank < 0 ? "null"
                                     : fmt::format(R"({{"rank":{},"seconds":{:.1f}}})",
                                                   counters.most_awaited_rank, counters.most_awaited_seconds);
  return fmt::format(R"({{"id":"{:016x}","name":{},"rank":{},"size":{},"host":{},"state":"{}","error":{},)"
                     R"("calls":{},"sent_bytes":{{"peer":{},"shared_memory":{},"network":{}}},)"
                     R"("waiting_seconds":{:.1f},"most_awaited":{},"ranks":[{}],"last_calls":[{}]}})",
                     rank.mesh->key(), quoted(rank.name), rank.rank, rank.job().ranks,
                     quoted(rank.mesh->member(rank.rank).host_name), state,
                     failure ? quoted(failure->what()) : "null", counters.calls, counters.peer_bytes,
                     counters.shared_memory_bytes, counters.network_bytes, counters.waiting_seconds,
                     most_awaited, text::join(activities, ","), last_calls(mine.enqueued));
}

}  // namespace tutti::comm
