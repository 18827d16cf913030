// The command line of `tutti`.

#include <CLI/CLI.hpp>

#include "bootstrap/limits.hpp"
#include "cli/bench/bench.hpp"
#include "cli/bench/board.hpp"
#include "cli/bench/plan.hpp"
#include "cli/bench/worker.hpp"
#include "cli/doctor/doctor.hpp"
#include "cli/output.hpp"
#include "cli/run.hpp"
#include "cli/status/status.hpp"
#include "cli/trace/trace.hpp"
#include "cli/tune/tune.hpp"

namespace tutti::cli {
namespace {

constexpr int kUsageStatus = 2;

void declare_timeout(CLI::App& command, double& seconds, const char* help) {
  command.add_option("--timeout", seconds, help)
      ->take_last()
      ->capture_default_str()
      ->check(CLI::Range(0.001, 1e6).description(""));
}

void declare_cells(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("What to measure (lists take commas)");
  auto* grid =
      command.add_flag("--grid", options.grid,
                       "The first five collectives, on 2, 4 and 8 ranks, at 1K, 32K, 1M, 16M and 256M");
  command.add_option("-c,--collective", options.collectives, collective_names() + " or all")->delimiter(',');
  command.add_option("-n,--ranks", options.ranks, "Rank counts (default: the launcher's ranks, else 2)")
      ->delimiter(',')
      ->check(CLI::Range(1, kMaxLocalRanks).description(""));
  auto* sizes =
      command.add_option("-s,--sizes", options.sizes, "Bytes in a rank's larger buffer, such as 4K,1M")
          ->delimiter(',');
  for (CLI::Option* sweep :
       {command.add_option("-b,--min-size", options.min_size, "The first size of a sweep"),
        command.add_option("-e,--max-size", options.max_size, "Its limit"),
        command.add_option("-f,--factor", options.factor, "From one size to the next")
            ->check(CLI::Range(2, 1 << 16).description(""))}) {
    sweep->capture_default_str()->excludes(sizes, grid);
  }
  command.add_option("-d,--type", options.types, type_names() + " or all")
      ->delimiter(',')
      ->capture_default_str();
  command.add_option("-o,--op", options.operators, operator_names() + " or all")
      ->delimiter(',')
      ->capture_default_str();
  command.add_option("-r,--root", options.root, "The root rank")
      ->check(CLI::Range(0, INT_MAX).description(""));
  command.add_flag("--in-place", options.in_place, "One buffer, for the collectives that allow it");
}

void declare_method(CLI::App& command, BenchOptions& options) {
  const CLI::Validator count = CLI::Range(1, 1 << 16).description("");
  command.option_defaults()->group("How");
  command.add_flag("-p,--processes", options.processes, "Ranks are processes, not threads");
  command.add_option("--hosts", options.method.hosts, "Divide the ranks among this many pretended hosts")
      ->check(count);
  command.add_flag("--eager", options.method.eager, "Time plain calls, not a replayed graph");
  command
      .add_option("--after", options.method.after_ms,
                  "Time a plain call that is queued behind this many milliseconds of other work")
      ->check(CLI::Range(0, 10'000).description(""));
  command.add_flag("--register", options.method.registered, "Use ncclMemAlloc and ncclCommRegister");
  command.add_flag("--windows", options.method.windows, "Use ncclMemAlloc and ncclCommWindowRegister")
      ->excludes("--register");
  command.add_flag("--bind", options.method.bind, "Keep each rank on one CPU");
  command.add_option("--offset", options.method.offset, "Bytes by which buffers miss 256-byte alignment")
      ->check(CLI::Range(0, 255).description(""));
  command.add_option("-g,--group", options.method.group, "Calls in each group")->check(count);
  command.add_option("--iterations", options.method.iterations, "Groups in a batch (default: by size)")
      ->check(count)
      ->excludes("--after");
  command.add_option("--batches", options.method.batches, "Timed batches")
      ->capture_default_str()
      ->check(count);
  declare_timeout(command, options.timeout, "Seconds after which a cell counts as hung");
}

void declare_columns(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group(
      "Libraries (SETTINGS is words such as 'A=1 B@4=2'; B is set only for 4 ranks)");
  command.add_option("--tutti", options.tutti, "The library under test (default: this build's)")
      ->type_name("PATH");
  command.add_option("--variant", options.variants, "Add a column for Tutti with these variables")
      ->type_name("SETTINGS");
  auto* peers = command.add_option("--lib", options.peers, "Add a peer with NCCL's ABI")->type_name("PATH");
  command.add_option("--peer-env", options.peer_settings, "Variables for the peers")
      ->type_name("SETTINGS")
      ->needs(peers);
  command
      .add_option("--peer-try", options.peer_tries,
                  "Also time the peers with these; a cell keeps its best time")
      ->type_name("SETTINGS")
      ->needs(peers);
}

void declare_outputs(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group("Output");
  command.add_flag_callback(
      "--json", [&] { options.json = ""; }, "Print JSON in place of the table");
  command
      .add_option_function<std::string>(
          "--json-file", [&](const std::string& path) { options.json = path; }, "Write JSON beside the table")
      ->type_name("FILE")
      ->excludes("--json");
  command.add_option("--plot", options.plot, "Draw time and bandwidth by size")->type_name("FILE.svg");
}

CLI::App* declare_bench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Time collectives and check their results");
  declare_cells(*command, options);
  declare_method(*command, options);
  declare_columns(*command, options);
  declare_outputs(*command, options);
  return command;
}

CLI::App* declare_run(CLI::App& app, RunOptions& options) {
  CLI::App* command = app.add_subcommand("run", "Run a program with Tutti in place of NCCL or RCCL");
  auto* ranks =
      command->add_option("-n,--ranks", options.ranks, "Start this many ranks, with torchrun's variables")
          ->check(CLI::Range(1, kMaxLocalRanks).description(""));
  command->add_option("--port", options.port, "MASTER_PORT (default: a free one)")
      ->check(CLI::Range(1, 65535).description(""))
      ->needs(ranks);
  command->add_option("--grace", options.grace, "Seconds from SIGTERM to SIGKILL once a rank has failed")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 1e6).description(""))
      ->needs(ranks);
  command
      ->add_option("--drop-in", options.drop_in, "The one to preload (default: rccl if the GPUs are AMD's)")
      ->check(CLI::IsMember({"nccl", "rccl"}));
  command->footer("The program and its arguments follow '--', as in: tutti run -n 2 -- python train.py");
  return command;
}

CLI::App* declare_status(CLI::App& app, status::Options& options) {
  CLI::App* command = app.add_subcommand("status", "Show what your jobs do, and which rank or link is slow");
  command->add_option("pid", options.pid, "One of your processes (default: all on this host)")
      ->check(CLI::Range(1, INT_MAX).description(""));
  auto* json = command->add_flag("--json", options.json, "Print JSON in place of text");
  auto* watch = command->add_flag("--watch", options.watch, "Print it anew each second");
  command->add_flag("--prometheus", options.prometheus, "Print metrics for Prometheus")
      ->excludes(json, watch);
  command
      ->add_option_function<std::string>(
          "--listen", [&](const std::string& address) { options.listen = address; },
          "Serve those metrics over HTTP, on loopback unless a host is given")
      ->type_name("[HOST:]PORT")
      ->excludes(json, watch);
  return command;
}

CLI::App* declare_trace(CLI::App& app, trace::Options& options) {
  CLI::App* command =
      app.add_subcommand("trace", "Merge a job's traces for Perfetto, and list its costliest calls");
  command->add_option("folder", options.folder,
                      "That of TUTTI_TRACE (default: the records of the last failure)");
  command
      ->add_option("-o,--output", options.output,
                   "The file to write (default: tutti-trace.json in the folder)")
      ->type_name("FILE");
  command->add_option("--top", options.top, "Rows in the table")
      ->capture_default_str()
      ->check(CLI::Range(1, INT_MAX).description(""));
  command->add_flag("--all", options.all_runs, "Take all jobs in the folder, and not just the last");
  return command;
}

CLI::App* declare_doctor(CLI::App& app, doctor::Options& options) {
  CLI::App* command =
      app.add_subcommand("doctor", "Check this host, or under a launcher every link of a job");
  command->add_flag("--json", options.json, "Print JSON in place of text");
  declare_timeout(*command, options.timeout, "Seconds after which a link counts as broken");
  return command;
}

CLI::App* declare_tune(CLI::App& app, tune::Options& options) {
  CLI::App* command =
      app.add_subcommand("tune", "Measure where each algorithm is fastest, for TUTTI_TUNE_FILE");
  command->add_option("file", options.file, "The tune file to make or add to")->required();
  command
      ->add_option("-n,--ranks", options.ranks,
                   "Rank counts (default: the launcher's ranks, else one for each GPU)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(2, kMaxLocalRanks).description(""));
  command->add_option("-b,--min-size", options.min_size, "The first size")->capture_default_str();
  command->add_option("-e,--max-size", options.max_size, "The last size")->capture_default_str();
  command->add_flag("--threads", options.threads, "Ranks are threads, not processes");
  declare_timeout(*command, options.timeout, "Seconds after which a call counts as hung");
  return command;
}

CLI::App* declare_worker(CLI::App& app, WorkerOptions& options) {
  CLI::App* command = app.add_subcommand(kWorkerCommand)->group("");
  command->add_option("board", options.board)->required();
  command->add_option("first-rank", options.first_rank)->required();
  command->add_option("threads", options.threads)->required();
  return command;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Collective communication for NVIDIA and AMD GPUs", "tutti");
  app.set_version_flag("--version",
                       fmt::format("Tutti {}\nWire version {}", TUTTI_VERSION_TEXT, bootstrap::kWireVersion));
  app.require_subcommand(0, 1);
  BenchOptions bench_options;
  RunOptions run_options;
  status::Options status_options;
  trace::Options trace_options;
  doctor::Options doctor_options;
  tune::Options tune_options;
  WorkerOptions worker_options;
  const CLI::App* bench_command = declare_bench(app, bench_options);
  const CLI::App* run_command = declare_run(app, run_options);
  const CLI::App* status_command = declare_status(app, status_options);
  const CLI::App* trace_command = declare_trace(app, trace_options);
  const CLI::App* doctor_command = declare_doctor(app, doctor_options);
  const CLI::App* tune_command = declare_tune(app, tune_options);
  const CLI::App* worker_command = declare_worker(app, worker_options);

  // The parser never sees the program's words, since it would split those that look like lists.
  char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
  if (dashes != argv + argc) run_options.command.assign(dashes + 1, argv + argc);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    if (app.get_subcommands().empty())
      throw CLI::RequiredError("A subcommand (bench, run, status, trace, doctor or tune)");
    if (run_command->parsed() && run_options.command.empty())
      throw CLI::RequiredError("A program after '--'");
    if (!run_command->parsed() && !run_options.command.empty()) throw CLI::ExtrasError(run_options.command);
  } catch (const CLI::ParseError& error) {
    if (run_command->parsed() && run_command->remaining_size() > 0) {
      fmt::print(stderr, "usage: tutti run [-n N] -- PROGRAM [ARGUMENT...]\n");
    }
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageStatus;
  }

  if (bench_command->parsed()) return bench(bench_options);
  if (status_command->parsed()) return status::show(status_options);
  if (trace_command->parsed()) return trace::merge(trace_options);
  if (doctor_command->parsed()) return doctor::examine(doctor_options);
  if (tune_command->parsed()) return tune::write_file(tune_options);
  if (worker_command->parsed()) return work(worker_options);
  return run(run_options);
}

int give_up(const std::exception& error, int status) {
  complain("tutti", error.what());
  return status;
}

}  // namespace
}  // namespace tutti::cli

int main(int argc, char** argv) {
  using namespace tutti;
  try {
    return cli::dispatch(argc, argv);
  } catch (const cli::StartError& error) {
    return cli::give_up(error, error.exit_status());
  } catch (const Error& error) {
    return cli::give_up(error, error.status() == Status::invalid_argument ? cli::kUsageStatus : EXIT_FAILURE);
  } catch (const std::exception& error) {
    return cli::give_up(error, EXIT_FAILURE);
  }
}
