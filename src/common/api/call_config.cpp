#include "api/call_config.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "api/arguments.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"

namespace tutti::api {
namespace {

struct NamedAlgorithm {
  std::string_view name;
  AlgorithmChoice choice;  // `automatic` for one that only NCCL has
};

// NCCL has a name for each pair of an algorithm and a protocol, and accepts any prefix of such a name.
constexpr std::array<NamedAlgorithm, 13> kNamedAlgorithms{{
    {"DIRECT", AlgorithmChoice::direct},
    {"HIERARCHICAL", AlgorithmChoice::hierarchical},
    {"RING_LL128", AlgorithmChoice::ring},
    {"RING_SIMPLE", AlgorithmChoice::ring},
    {"TREE_LL128", AlgorithmChoice::tree},
    {"TREE_SIMPLE", AlgorithmChoice::tree},
    {"COLLNET_DIRECT_SIMPLE", AlgorithmChoice::automatic},
    {"COLLNET_CHAIN_SIMPLE", AlgorithmChoice::automatic},
    {"COLLNETDIRECT", AlgorithmChoice::automatic},
    {"COLLNETCHAIN", AlgorithmChoice::automatic},
    {"NVLS_SIMPLE", AlgorithmChoice::nvls},
    {"NVLSTREE_SIMPLE", AlgorithmChoice::automatic},
    {"PAT_SIMPLE", AlgorithmChoice::automatic},
}};

constexpr ChoiceSet only(AlgorithmChoice choice) { return Hint<AlgorithmChoice>(choice).sets().front(); }

// Tutti's algorithms for the collective.
ChoiceSet algorithms_for(Collective collective) {
  if (is_made_of_transfers(collective)) return only(AlgorithmChoice::direct);
  const ChoiceSet everywhere = only(AlgorithmChoice::direct) | only(AlgorithmChoice::ring) |
                               only(AlgorithmChoice::hierarchical) |
                               (collective != Collective::reduce ? only(AlgorithmChoice::nvls) : 0);
  const bool has_one_chunk = collective == Collective::all_reduce || has_root(collective);
  return has_one_chunk ? everywhere | only(AlgorithmChoice::tree) : everywhere;
}

// Returns nothing if the word names no algorithm of either library.
std::optional<ChoiceSet> algorithms_named(std::string_view word) {
  const std::string wanted = text::upper(text::trim(word));
  // These names belong to NCCL's kernels for symmetric windows.
  if (wanted.starts_with("SYMK")) return 0;
  std::optional<ChoiceSet> named;
  for (const auto& [name, choice] : kNamedAlgorithms) {
    if (!wanted.empty() && name.starts_with(wanted)) named = named.value_or(0) | only(choice);
  }
  return named;
}

// Parses a list of names, in which a leading ^ excludes one. The result is empty if the list is malformed or
// leaves nothing.
ChoiceSet select_algorithms(std::string_view selection, Collective collective) {
  ChoiceSet taken = 0;
  ChoiceSet excluded = 0;
  bool takes_any = false;
  for (std::string_view word : text::split(selection, ",")) {
    const bool excludes = text::consume(word, "^");
    const std::optional<ChoiceSet> named = algorithms_named(word);
    if (!named) return 0;
    // A name with a protocol excludes only that protocol, so the algorithm stays.
    if (excludes && word.find('_') == std::string_view::npos) excluded |= *named;
    if (!excludes) taken |= *named;
    takes_any = takes_any || !excludes;
  }
  return algorithms_for(collective) & ~excluded & (takes_any ? taken : ~0U);
}

ChoiceSet algorithms_of(const ncclCollConfig_t& config, Collective collective) {
  check_below(config.forceAlgSelection, 2, "config.forceAlgSelection");
  if (config.algSelection == nullptr || *config.algSelection == '\0') return 0;
  const ChoiceSet selected = select_algorithms(config.algSelection, collective);
  if (selected != 0) return selected;
  const std::string problem = fmt::format("config.algSelection \"{}\" leaves {} none of Tutti's algorithms",
                                          text::printable(config.algSelection), name_of(collective));
  if (config.forceAlgSelection != 0) {
    fail(Status::invalid_argument, "{}; set config.forceAlgSelection to 0 to let Tutti choose", problem);
  }
  log::info(log::Subsystem::tuning, "{}, so Tutti chooses", problem);
  return 0;
}

// NCCL takes any bound as a hint, so none is refused.
std::uint8_t channel_bound(int blocks) { return static_cast<std::uint8_t>(std::clamp(blocks, 0, UINT8_MAX)); }

}  // namespace

CallConfig CallConfig::parse(const ncclCollConfig_t* given, Collective collective) {
  if (given == nullptr) return {};
  // The first version of the struct ends before the event.
  const auto config = widened<ncclCollConfig_t>(given, NCCL_COLLCONFIG_INITIALIZER,
                                                offsetof(ncclCollConfig_t, launchCompletionEvent), "config",
                                                "NCCL_COLLCONFIG_INITIALIZER");
  CtaPolicy policy = CtaPolicy::automatic;
  if (config.CTAPolicy != NCCL_CONFIG_UNDEF_INT) {
    check_below(config.CTAPolicy, (NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO) + 1,
                "config.CTAPolicy");
    policy = (config.CTAPolicy & NCCL_CTA_POLICY_ZERO) != 0 ? CtaPolicy::zero : CtaPolicy::standard;
  }
  return {.limits = {.algorithms = algorithms_of(config, collective),
                     .min_channels = channel_bound(config.minCTAs),
                     .max_channels = channel_bound(config.maxCTAs)},
          .event = config.launchCompletionEvent,
          .policy = policy};
}

}  // namespace tutti::api
