#include "api/config.hpp"

#include <algorithm>
#include <cstring>

#include "api/arguments.hpp"

namespace tutti::api {
namespace {

constexpr std::size_t kHeaderBytes = offsetof(ncclConfig_t, blocking);

// Copies one field from the caller's struct into `config`, if that struct is long enough to hold it.
template <class Field>
void copy_field(Field& field, const ncclConfig_t& config, const ncclConfig_t* given) {
  const auto offset = static_cast<std::size_t>(reinterpret_cast<const std::byte*>(&field) -
                                               reinterpret_cast<const std::byte*>(&config));
  if (offset + sizeof(Field) <= config.size) {
    std::memcpy(&field, reinterpret_cast<const std::byte*>(given) + offset, sizeof(Field));
  }
}

// Copies the fields that Tutti uses into this version's struct.
ncclConfig_t widened(const ncclConfig_t* given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  std::memcpy(&config, given, kHeaderBytes);
  check_initialized(config, kHeaderBytes, NCCL_API_MAGIC, "config", "NCCL_CONFIG_INITIALIZER");
  copy_field(config.blocking, config, given);
  copy_field(config.minCTAs, config, given);
  copy_field(config.maxCTAs, config, given);
  copy_field(config.netName, config, given);
  copy_field(config.commName, config, given);
  copy_field(config.CTAPolicy, config, given);
  copy_field(config.nvlsHostMode, config, given);
  return config;
}

int channels_of(int blocks, const char* name) {
  if (blocks == NCCL_CONFIG_UNDEF_INT) return 0;
  check_at_least(blocks, 1, name);
  return blocks;
}

}  // namespace

Config Config::parse(const ncclConfig_t* given, const Config& fallback) {
  if (given == nullptr) return fallback;
  const ncclConfig_t raw = widened(given);
  if (raw.blocking != NCCL_CONFIG_UNDEF_INT) check_below(raw.blocking, 2, "config.blocking");
  Config config{.blocking = raw.blocking != 0,
                .min_channels = channels_of(raw.minCTAs, "config.minCTAs"),
                .max_channels = channels_of(raw.maxCTAs, "config.maxCTAs"),
                // The policy is a hint, so one that NCCL does not define counts as the default.
                .wants_no_blocks = (raw.CTAPolicy & ~NCCL_CTA_POLICY_EFFICIENCY) == NCCL_CTA_POLICY_ZERO,
                .avoids_multicast = raw.nvlsHostMode == ncclNvlsHostModeDisable ||
                                    raw.nvlsHostMode == ncclNvlsHostModeDisableTransport,
                .net = raw.netName != nullptr ? raw.netName : "",
                .name = raw.commName != nullptr ? raw.commName : ""};
  if (config.max_channels != 0) check_at_least(config.max_channels, config.min_channels, "config.maxCTAs");
  return config;
}

Settings Config::applied_to(Settings settings) const {
  if (settings.max_channels == 0 && max_channels != 0) {
    settings.max_channels = std::max<std::int64_t>(max_channels, settings.min_channels);
  }
  if (settings.min_channels == 0) {
    settings.min_channels = settings.max_channels == 0
                                ? min_channels
                                : std::min<std::int64_t>(min_channels, settings.max_channels);
  }
  // Ranks compare the policy at init, so all that have the same effect get the same value.
  const bool is_zero =
      settings.cta_policy == CtaPolicy::automatic ? wants_no_blocks : settings.cta_policy == CtaPolicy::zero;
  settings.cta_policy = is_zero ? CtaPolicy::zero : CtaPolicy::standard;
  if (avoids_multicast) settings.nvls = NvlsChoice::never;
  if (settings.net.empty()) settings.net = net;
  return settings;
}

}  // namespace tutti::api
