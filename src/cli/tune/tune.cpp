#include "cli/tune/tune.hpp"

#include <sys/mman.h>

#include <cmath>
#include <cstdlib>

#include "base/descriptor.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "cli/bench/job.hpp"
#include "cli/output.hpp"
#include "cli/paths.hpp"
#include "cli/tune/choosing.hpp"
#include "cli/tune/target.hpp"

namespace tutti::cli::tune {
namespace {

using schedule::Choice;

Collective collective_of(const Cell& cell) {
  switch (cell.work) {
    case Work::reduce:
      return Collective::reduce;
    case Work::reduce_scatter:
      return Collective::reduce_scatter;
    case Work::all_gather:
      return Collective::all_gather;
    case Work::broadcast:
      return Collective::broadcast;
    default:
      return Collective::all_reduce;
  }
}

std::uint64_t count_bytes(const Cell& cell) { return cell.count * size_of(cell.type); }

// These spellings win over any other, and over a tune file.
Environment forcing(Choice choice) {
  if (choice == Choice::one_shot) return {{"TUTTI_ALGO", "Direct,NVLS"}, {"TUTTI_ONE_SHOT_BYTES", "1G"}};
  if (choice == Choice::two_shot) return {{"TUTTI_ALGO", "Direct,NVLS"}, {"TUTTI_ONE_SHOT_BYTES", "0"}};
  if (choice == Choice::hierarchical) return {{"TUTTI_ALGO", "Hierarchical,NVLS"}};
  return {{"TUTTI_ALGO", traits_of(choice).name}};
}

class Tuner {
 public:
  explicit Tuner(const Options& options)
      : options_(options),
        launcher_(options.ranks.empty() ? Launcher::detect() : std::nullopt),
        progress_(speaks(launcher_)) {
    if (speaks(launcher_)) target_.emplace(options.file);
  }

  void run() {
    for (const int ranks : rank_counts()) tune(ranks);
    if (!speaks(launcher_)) return;
    target_->add(file_);
    output_.write(fmt::format("Jobs use these with TUTTI_TUNE_FILE={}\n", text::printable(options_.file)));
  }

 private:
  std::vector<int> rank_counts() {
    if (launcher_) return {launcher_->ranks};
    if (!options_.ranks.empty()) return options_.ranks;
    return {std::max(2, measure({Cell{.count = 1}}, {}, "counting the GPUs").start->devices)};
  }

  void tune(int ranks) {
    const std::vector<Cell> cells =
        plan_cells({.collectives = {"all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast"},
                    .min_size = options_.min_size,
                    .max_size = options_.max_size,
                    .factor = 2},
                   ranks);
    const JobOutcome before = measure(cells, {}, "as it is");
    const schedule::JobKind kind{before.start->backend, ranks, before.start->hosts};
    schedule::Tuning& tuning = file_[kind];
    for (const auto& [collective, timings] : time_choices(kind, cells))
      tuning[collective] = choose_stretches(timings);

    // The timings that chose would flatter the choice, so its gain is measured anew.
    const Descriptor copy(
        ::memfd_create("tutti-tune", 0));  // NOLINT(android-cloexec-memfd-create): inherited
    const std::string path = fmt::format("/proc/self/fd/{}", copy.get());
    Output(path).write(schedule::format_tune_file(file_));
    const JobOutcome after = measure(cells, {{"TUTTI_TUNE_FILE", path}}, "tuned");
    double gain = 0;
    for (std::size_t i = 0; i < cells.size(); ++i)
      gain += std::log(before.samples[i].seconds / after.samples[i].seconds);
    if (!speaks(launcher_)) return;
    output_.write(fmt::format("{}# {:.2f} times as fast as before on {}, as the geometric mean of {} calls\n",
                              schedule::format_tuning(kind, tuning),
                              std::exp(gain / static_cast<double>(cells.size())), before.start->device,
                              cells.size()));
  }

  std::map<Collective, Timings> time_choices(const schedule::JobKind& kind, const std::vector<Cell>& all) {
    std::map<Collective, Timings> timings;
    for (std::size_t index = 0; index < schedule::kChoices.size(); ++index) {
      const auto choice = static_cast<Choice>(index);
      std::vector<Cell> cells = all;
      std::erase_if(cells, [&](const Cell& cell) {
        return !is_candidate(choice, kind, direct_, collective_of(cell), count_bytes(cell));
      });
      if (cells.empty()) continue;
      const std::vector<Sample> samples = measure(cells, forcing(choice), traits_of(choice).name).samples;
      for (std::size_t i = 0; i < cells.size(); ++i)
        timings[collective_of(cells[i])][count_bytes(cells[i])][choice] = samples[i].seconds;
    }
    return timings;
  }

  // Throws unless every cell was measured and right.
  JobOutcome measure(const std::vector<Cell>& cells, Environment environment, const char* what) {
    const Job job{.library = measured_library(),
                  .environment = worker_environment(std::move(environment), launcher_),
                  .cells = cells,
                  .processes = !options_.threads,
                  .launcher = launcher_,
                  .timeout = options_.timeout};
    JobOutcome outcome = run_job(job, [&](std::size_t finished) {
      progress_.show(fmt::format("{}: {}", what, describe(cells[std::min(finished, cells.size() - 1)])));
    });
    progress_.clear();
    if (!outcome.failure.empty()) fail(Status::system_error, "cannot tune ({}): {}", what, outcome.failure);
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (outcome.samples[i].wrong != 0)
        fail(Status::internal_error, "cannot tune ({}): {} gave a wrong result", what, describe(cells[i]));
    }
    return outcome;
  }

  const Options& options_;
  Output output_ = Output::taking_stdout();
  bool direct_ = !Settings::read().p2p_disable;
  std::optional<Launcher> launcher_;
  Progress progress_;
  std::optional<Target> target_;
  schedule::TuneFile file_;
};

}  // namespace

int write_file(const Options& options) {
  Tuner(options).run();
  return EXIT_SUCCESS;
}

}  // namespace tutti::cli::tune
