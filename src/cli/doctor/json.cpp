#include <nlohmann/json.hpp>

#include "cli/doctor/report.hpp"
#include "gpu/loader.hpp"
#include "topology/tree.hpp"

namespace tutti::cli::doctor {
namespace {

using Object = nlohmann::ordered_json;

Object or_null(const std::string& text) { return text.empty() ? Object() : Object(text); }

Object object_of(const BackendFacts& backend) {
  return {{"name", gpu::name_of(backend.vendor)},
          {"devices", backend.devices},
          {"error", or_null(backend.failure)}};
}

Object object_of(const GpuFacts& gpu) {
  return {{"ordinal", gpu.info.ordinal},
          {"name", gpu.info.name},
          {"pci_id", gpu.info.pci_id},
          {"nearest_nic", or_null(gpu.nic)}};
}

Object object_of(const NicFacts& nic) {
  return {
      {"name", nic.name}, {"kind", nic.kind}, {"detail", nic.detail}, {"up", nic.up}, {"in_use", nic.chosen}};
}

Object object_of(const PairFacts& pair) {
  return {{"gpus", {pair.first, pair.second}},
          {"kind", name_of(pair.path.kind)},
          {"estimated_gbps", pair.path.bandwidth / 1000.0},
          {"by", way_of(pair)}};
}

Object object_of(const SettingInForce& setting) {
  return {{"name", setting.name},
          {"value", setting.value},
          {"origin", setting.origin.empty() ? "default" : setting.origin}};
}

Object object_of(const Link& link) {
  return {{"from", link.from},
          {"to", link.to},
          {"by", name_of(link.kind)},
          {"gbps", link.failure.empty() ? Object(link.bytes_per_second / 1e9) : Object()},
          {"error", or_null(link.failure)}};
}

Object object_of(const Finding& finding) {
  return {{"check", finding.check},
          {"verdict", name_of(finding.verdict)},
          {"text", finding.text},
          {"remedy", or_null(finding.remedy)}};
}

template <class Item>
Object array_of(const std::vector<Item>& items) {
  Object array = Object::array();
  for (const Item& item : items) array.push_back(object_of(item));
  return array;
}

}  // namespace

std::string as_json(const Report& report) {
  const Facts& facts = report.facts;
  const Object all{{"passed", report.passed()},
                   {"version", TUTTI_VERSION_TEXT},
                   {"host", facts.host},
                   {"ranks", report.ranks},
                   {"backend", gpu::name_of(facts.vendor)},
                   {"backends", array_of(facts.backends)},
                   {"gpus", array_of(facts.gpus)},
                   {"nics", array_of(facts.nics)},
                   {"topology", draw_tree(facts.machine)},
                   {"paths", array_of(facts.pairs)},
                   {"settings", array_of(facts.settings_report.settings)},
                   {"ignored_variables", facts.settings_report.ignored},
                   {"links", array_of(report.links)},
                   {"checks", array_of(report.findings)}};
  // Variables and paths may hold any bytes.
  return all.dump(2, ' ', false, Object::error_handler_t::replace) + '\n';
}

}  // namespace tutti::cli::doctor
