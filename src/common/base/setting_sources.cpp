#include "base/setting_sources.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <system_error>

#include "base/descriptor.hpp"
#include "base/text.hpp"

namespace tutti {
namespace {

constexpr std::size_t kMostFileBytes = 1 << 20;
constexpr std::size_t kNowhere = std::string_view::npos;

bool has_setting_prefix(std::string_view name) {
  return std::any_of(kSettingPrefixes.begin(), kSettingPrefixes.end(),
                     [&](std::string_view prefix) { return name.starts_with(prefix); });
}

void append_utf8(std::string& result, char32_t code) {
  const unsigned tail = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  constexpr std::array<unsigned, 4> kLead{0, 0xc0, 0xe0, 0xf0};
  result += static_cast<char>(kLead[tail] | code >> (6 * tail));
  for (unsigned i = tail; i-- > 0;) result += static_cast<char>(0x80U | (code >> (6 * i) & 0x3fU));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) << 8U |
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string result;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xd800 && code < 0xdc00 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ffU) << 10U | (unit(at) & 0x3ffU));
    }
    append_utf8(result, code);
  }
  return result;
}

// UTF-8 with plain line feeds, spaces and quotes, from whatever an editor or a web page made of them.
std::string plain_text(std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> kPlainForms[] = {
      {"\r\n", "\n"},   {"\r", "\n"},     {"\ufeff", ""},  {"\u200b", ""},  {"\u00a0", " "},
      {"\u201c", "\""}, {"\u201d", "\""}, {"\u2018", "'"}, {"\u2019", "'"}, {"\x1a", ""}};
  const bool big_endian = bytes.starts_with("\xfe\xff");
  const bool wide = big_endian || bytes.starts_with("\xff\xfe");
  const std::string decoded = wide ? from_utf16(bytes, big_endian) : std::string(bytes);
  std::string result;
  for (std::string_view rest = decoded; !rest.empty();) {
    const auto* form = std::find_if(std::begin(kPlainForms), std::end(kPlainForms),
                                    [&](const auto& forms) { return rest.starts_with(forms.first); });
    const bool plain = form == std::end(kPlainForms);
    result += plain ? rest.substr(0, 1) : form->second;
    rest.remove_prefix(plain ? 1 : form->first.size());
  }
  return result;
}

// What follows `=`, without its quotes or a comment. Nothing if the quotes do not enclose it.
std::optional<std::string_view> unquoted(std::string_view written) {
  const std::string_view value = text::trim(written);
  if (!value.starts_with('"') && !value.starts_with('\'')) {
    return text::trim(written.substr(0, std::min(written.find(" #"), written.find("\t#"))));
  }
  const std::size_t close = value.find(value.front(), 1);
  if (close == kNowhere) return std::nullopt;
  const std::string_view rest = text::trim(value.substr(close + 1));
  if (!rest.empty() && !rest.starts_with('#')) return std::nullopt;
  return text::trim(value.substr(1, close - 1));
}

// A problem never quotes the line, which may hold the secret.
void parse_line(std::string_view line, const std::string& origin, Source& source) {
  if (line.empty() || line.starts_with('#')) return;
  if (!text::consume(line, "export ")) text::consume(line, "export\t");
  const std::size_t equals = line.find('=');
  const std::string name = text::upper(text::trim(line.substr(0, equals)));
  const bool well_named = name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == kNowhere;
  if (equals == kNowhere || name.empty() || !well_named) {
    source.problems.push_back(fmt::format("{} is ignored: expected NAME=value", origin));
    return;
  }
  if (!has_setting_prefix(name)) return;
  const auto value = unquoted(line.substr(equals + 1));
  const Assignment* earlier = source.find(name);
  if (!value) {
    source.problems.push_back(
        fmt::format("{} is ignored: quotes must enclose the value of {}", origin, name));
  } else if (earlier != nullptr && earlier->value != *value) {
    source.problems.push_back(fmt::format("{} is ignored: {} already set {}", origin, earlier->origin, name));
  } else if (earlier == nullptr && !value->empty()) {
    source.assignments.push_back({name, std::string(*value), origin});
  }
}

std::string read_bytes(const std::string& path, std::error_code& error) {
  // Without O_NONBLOCK, a FIFO that nobody writes would hang init.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::string bytes;
  std::array<char, 4096> buffer{};
  while (file && bytes.size() <= kMostFileBytes) {
    const ssize_t count = ::read(file.get(), buffer.data(), buffer.size());
    if (count == 0) return bytes;
    if (count < 0 && errno != EINTR) break;
    if (count > 0) bytes.append(buffer.data(), static_cast<std::size_t>(count));
  }
  error.assign(bytes.size() > kMostFileBytes ? EFBIG : errno, std::generic_category());
  return {};
}

// `named_by` is the variable that asked for the file. Without one, it need not exist.
Source read_file(const std::string& path, const Assignment* named_by) {
  std::error_code error;
  const std::string bytes = read_bytes(path, error);
  if (!error) return parse_configuration(bytes, path);
  if (named_by == nullptr && ::access(path.c_str(), F_OK) != 0) return {};
  const std::string what = named_by == nullptr ? path : fmt::format("{}={}", named_by->name, path);
  return {.problems = {fmt::format("{} is ignored: {}", what, error.message())}};
}

Source read_environment() {
  Source source;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t equals = assignment.find('=');
    if (equals == kNowhere || !has_setting_prefix(assignment)) continue;
    const std::string_view value = text::trim(assignment.substr(equals + 1));
    if (value.empty()) continue;
    source.assignments.push_back(
        {std::string(assignment.substr(0, equals)), std::string(value), "environment"});
  }
  return source;
}

std::string home_folder() {
  const char* home = ::secure_getenv("HOME");
  if (home != nullptr && *home != '\0') return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(::geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

Source read_user_file(const Source& environment) {
  for (const std::string_view variable : kFileVariables) {
    if (const Assignment* named = environment.find(variable)) return read_file(named->value, named);
  }
  const std::string home = home_folder();
  return home.empty() ? Source{} : read_file(home + "/.nccl.conf", nullptr);
}

}  // namespace

const Assignment* Source::find(std::string_view name) const {
  const auto found = std::find_if(assignments.begin(), assignments.end(),
                                  [&](const Assignment& assignment) { return assignment.name == name; });
  return found == assignments.end() ? nullptr : &*found;
}

Source parse_configuration(std::string_view bytes, std::string_view path) {
  const std::string plain = plain_text(bytes);
  if (plain.find('\0') != kNowhere) return {.problems = {fmt::format("{} is ignored: it is not text", path)}};
  Source source;
  std::string_view rest = plain;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    parse_line(text::trim(line), fmt::format("{}:{}", path, number), source);
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  return source;
}

std::vector<Source> read_sources() {
  const Source environment = read_environment();
  return {environment, read_user_file(environment), read_file("/etc/nccl.conf", nullptr)};
}

}  // namespace tutti
