#include "cli/run.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <deque>

#include "base/descriptor.hpp"
#include "cli/paths.hpp"

namespace tutti::cli {
namespace {

bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

std::string drop_in_file(const std::string& choice) {
  const bool amd = choice.empty() ? exists("/dev/kfd") && !exists("/dev/nvidiactl") : choice == "rccl";
  return amd ? "librccl.so.1" : "libnccl.so.2";
}

// The user's libraries stay first, as sanitizers and allocators need, unless one is what we replace.
std::string preload_list(const std::string& ours) {
  const auto theirs = variable("LD_PRELOAD");
  if (!theirs) return ours;
  const bool rival = theirs->find("libnccl.so") != std::string::npos ||  //
                     theirs->find("librccl.so") != std::string::npos;
  return rival ? ours + ":" + *theirs : *theirs + ":" + ours;
}

Environment drop_in_environment(const std::string& choice) {
  const std::string folder = drop_in_folder();
  const std::string file = drop_in_file(choice);
  const std::string path = folder + "/" + file;
  if (!exists(path)) fail_errno("cannot find the drop-in {}", path);
  if (folder.find_first_of(":;") != std::string::npos) {
    fail(Status::invalid_usage, "the loader cannot use a path with a colon or semicolon: move {}", folder);
  }
  const auto search = variable("LD_LIBRARY_PATH");
  // A space ends an entry of LD_PRELOAD, but not one of the search path.
  return {{"LD_PRELOAD", preload_list(folder.find(' ') == std::string::npos ? path : file)},
          {"LD_LIBRARY_PATH", search ? folder + ":" + *search : folder},
          {"VLLM_NCCL_SO_PATH", path}};
}

int free_port() {
  const Descriptor probe(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // Rank 0 may listen on every address, so the port must be free on all.
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (!probe || ::bind(probe.get(), generic, size) != 0 || ::getsockname(probe.get(), generic, &size) != 0) {
    fail_errno("cannot find a free port");
  }
  return ntohs(address.sin_port);
}

// What torchrun sets for a job on one host.
Environment rank_environment(Environment environment, int rank, int ranks, int port) {
  for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) environment[name] = std::to_string(rank);
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"}) {
    environment[name] = std::to_string(ranks);
  }
  environment.insert({{"GROUP_RANK", "0"},
                      {"GROUP_WORLD_SIZE", "1"},
                      {"ROLE_NAME", "default"},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"MASTER_PORT", std::to_string(port)},
                      {"TORCHELASTIC_RUN_ID", fmt::format("tutti-{}", ::getpid())},
                      {"TORCHELASTIC_RESTART_COUNT", "0"},
                      {"TORCHELASTIC_MAX_RESTARTS", "0"},
                      {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  if (ranks > 1) suggest(environment, "OMP_NUM_THREADS", "1");
  return environment;
}

class RankProcesses {
 public:
  RankProcesses(const RunOptions& options, const Environment& environment) {
    sigemptyset(&watched_);
    for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP}) {
      sigaddset(&watched_, number);
    }
    pthread_sigmask(SIG_BLOCK, &watched_, nullptr);
    const int port = options.port != 0 ? options.port : free_port();
    for (int rank = 0; rank < options.ranks; ++rank) {
      ranks_.emplace_back(options.command, rank_environment(environment, rank, options.ranks, port));
    }
  }

  // Returns when a rank has failed or all have finished.
  int wait() {
    while (true) {
      step();
      std::size_t finished = 0;
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        const auto& ending = ranks_[rank].ending();
        if (!ending) continue;
        if (ending->status != 0) {
          fmt::print(stderr, "tutti run: rank {} {}\n", rank, ending->text);
          return ending->status;
        }
        ++finished;
      }
      if (finished == ranks_.size()) return EXIT_SUCCESS;
    }
  }

  // Asks whatever is left to end. The destructor kills what has not.
  void wind_down(std::chrono::duration<double> grace) {
    signal_all(SIGTERM);
    const auto deadline = std::chrono::steady_clock::now() + grace;
    while (!std::ranges::all_of(ranks_, &Process::gone) && std::chrono::steady_clock::now() < deadline)
      step();
  }

 private:
  // Waits briefly for a signal, and passes it on.
  void step() {
    const timespec patience{.tv_nsec = 200'000'000};
    const int number = ::sigtimedwait(&watched_, nullptr, &patience);
    if (number == SIGTSTP) {
      suspend();
    } else if (number > 0 && number != SIGCHLD) {
      signal_all(number);
    }
    for (Process& rank : ranks_) rank.poll();
  }

  // The ranks have no terminal, so they would ignore SIGTSTP.
  void suspend() {
    signal_all(SIGSTOP);
    ::kill(::getpid(), SIGSTOP);
    signal_all(SIGCONT);
  }

  void signal_all(int number) {
    for (const Process& rank : ranks_) rank.signal(number);
  }

  sigset_t watched_{};
  std::deque<Process> ranks_;
};

}  // namespace

int run(const RunOptions& options) {
  const Environment environment = drop_in_environment(options.drop_in);
  if (options.ranks == 0) become(options.command, environment);
  RankProcesses job(options, environment);
  const int status = job.wait();
  job.wind_down(std::chrono::duration<double>(options.grace));
  return status;
}

}  // namespace tutti::cli
