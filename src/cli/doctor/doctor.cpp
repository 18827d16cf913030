#include "cli/doctor/doctor.hpp"

#include <cstdlib>
#include <deque>
#include <thread>

#include "bootstrap/join.hpp"
#include "cli/doctor/failure.hpp"
#include "cli/doctor/report.hpp"
#include "cli/doctor/trials.hpp"
#include "cli/launcher.hpp"
#include "cli/output.hpp"
#include "gpu/loader.hpp"

namespace tutti::cli::doctor {
namespace {

// One rank's examination of a host that has been surveyed.
class Examination {
 public:
  Examination(Report report, double timeout) : report_(std::move(report)), timeout_(timeout) {}

  void take_part(const bootstrap::UniqueId& id, int rank, int local_rank) {
    attempt(rank, [&] {
      gpu::Backend& backend = gpu::load_backend(report_.facts.vendor);
      gpu::Device& device = backend.device(local_rank % backend.device_count());
      device.select();
      Trials& trials = trials_.emplace(id, rank, report_.ranks, report_.facts, device, timeout_);
      add(trials.pool(report_.findings));
      report_.links = trials.test_links();
      add(check_links(report_.links, trials.rank_names()));
      add({trials.test_collective()});
    });
  }

  template <class Body>
  void attempt(int rank, Body body) {
    const std::string failure = failure_of(body);
    if (failure.empty()) return;
    // The others must not wait for this rank.
    trials_.reset();
    const char* remedy = remedy_for_connection(failure, /*peer_is_alive=*/false);
    add({{Verdict::problem, "collective",
          fmt::format("rank {} ({}) cannot go on: {}", rank, report_.facts.host, failure),
          remedy != nullptr ? remedy
                            : "Mend the other problems first. If it names a peer, look at that rank's output "
                              "and at the network between the two."}});
    is_cut_off_ = true;
  }

  // A launcher ends all ranks when one fails, so none may leave before rank 0 has spoken.
  void wait_for_all() {
    if (trials_) failure_of([&] { trials_->barrier(); });
  }

  [[nodiscard]] const Report& report() const { return report_; }
  [[nodiscard]] bool is_cut_off() const { return is_cut_off_; }
  void add(const std::vector<Finding>& findings) {
    report_.findings.insert(report_.findings.end(), findings.begin(), findings.end());
  }

 private:
  Report report_;
  double timeout_;
  std::optional<Trials> trials_;
  bool is_cut_off_ = false;
};

// A thread for each GPU.
void examine_alone(Examination& first, double timeout) {
  bootstrap::UniqueId id{};
  first.attempt(0, [&] { id = bootstrap::make_unique_id(first.report().facts.settings); });
  if (first.is_cut_off()) return;
  std::deque<Examination> others;
  {
    std::vector<std::jthread> threads;
    for (int rank = 1; rank < first.report().ranks; ++rank)
      threads.emplace_back(&Examination::take_part, &others.emplace_back(first.report(), timeout), id, rank,
                           rank);
    first.take_part(id, 0, 0);
  }
  for (const Examination& other : others) {
    if (other.is_cut_off() && first.is_cut_off()) first.add({other.report().findings.back()});
  }
}

}  // namespace

int examine(const Options& options) {
  Output output = Output::taking_stdout();
  std::optional<Launcher> launcher = Launcher::detect();
  Settings settings = Settings::read();
  // That address is where a whole job meets.
  if (!launcher) settings.comm_id.clear();
  if (launcher && settings.comm_id.empty()) settings.comm_id = launcher->next_meeting()["NCCL_COMM_ID"];

  Report report{.facts = survey(settings, launcher ? std::optional(launcher->local_rank) : std::nullopt)};
  report.ranks = launcher ? launcher->ranks : std::max(2, static_cast<int>(report.facts.gpus.size()));
  report.findings = check_host(report.facts, report.ranks);
  Examination examination(std::move(report), options.timeout);
  if (launcher) {
    examination.take_part({}, launcher->rank, launcher->local_rank);
  } else {
    examine_alone(examination, options.timeout);
  }

  const Report& result = examination.report();
  if (speaks(launcher)) {
    output.write(options.json ? as_json(result) : as_text(result));
  } else if (examination.is_cut_off()) {
    for (const Finding& finding : result.findings) {
      if (finding.verdict == Verdict::problem)
        complain("tutti doctor", fmt::format("{}: {}. {}", finding.check, finding.text, finding.remedy));
    }
  }
  if (launcher) examination.wait_for_all();
  return result.passed() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace tutti::cli::doctor
