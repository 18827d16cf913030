#include "cli/bench/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/error.hpp"

namespace tutti::cli {
namespace {

// Whether work that is made of sends and receives has one from `sender` to `receiver`.
bool connects(const Cell& cell, int sender, int receiver) {
  const bool neighbours = (sender + 1) % cell.ranks == receiver;
  switch (cell.work) {
    case Work::gather:
      return receiver == cell.root;
    case Work::scatter:
      return sender == cell.root;
    case Work::sendrecv:
      return neighbours;
    case Work::send:
      return neighbours && sender == cell.root;
    default:
      return true;
  }
}

}  // namespace

Library::Library(const std::string& path) {
  void* handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text per thread
  if (handle == nullptr) fail(Status::system_error, "cannot load {}", ::dlerror());
#define TUTTI_FIND(name) name = reinterpret_cast<decltype(name)>(::dlsym(handle, "nccl" #name));
  TUTTI_BENCH_FUNCTIONS(TUTTI_FIND)
  TUTTI_BENCH_NEWER_FUNCTIONS(TUTTI_FIND)
#undef TUTTI_FIND
  const auto require = [&](bool found, const char* name) {
    if (!found) fail(Status::invalid_argument, "{} lacks nccl{}, so it is not an NCCL 2 library", path, name);
  };
#define TUTTI_REQUIRE(name) require((name) != nullptr, #name);
  TUTTI_BENCH_FUNCTIONS(TUTTI_REQUIRE)
#undef TUTTI_REQUIRE
  init_with_settings = reinterpret_cast<decltype(init_with_settings)>(::dlsym(handle, "tuttiCommInitRank"));
}

Library::Library(const std::string& path, const std::string& host) : Library(path) {
  settings = "NCCL_HOSTID=" + host;
  if (init_with_settings != nullptr) return;
  // NCCL reads the variable at its first init and never again, so each host has a copy of its file.
  Dl_info loaded{};
  ::dladdr(reinterpret_cast<void*>(GetVersion), &loaded);
  const std::filesystem::path copy =
      std::filesystem::temp_directory_path() / fmt::format("tutti-bench-{}-{}.so", ::getpid(), host);
  std::filesystem::copy_file(loaded.dli_fname, copy);
  const std::shared_ptr<void> remover(nullptr, [&](void* /*unused*/) { ::unlink(copy.c_str()); });
  *this = Library(copy);
  ::setenv("NCCL_HOSTID", host.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): see the declaration
  const Caller first(*this, unique_id(), 0, 1, nullptr);
}

void Library::check(ncclResult_t result, const char* what) const {
  if (result == ncclSuccess) return;
  const char* detail = GetLastError != nullptr ? GetLastError(nullptr) : nullptr;
  const bool detailed = detail != nullptr && *detail != '\0';
  fail(Status::system_error, "{} failed: {}", what, detailed ? detail : GetErrorString(result));
}

int Library::version() const {
  int code = 0;
  check(GetVersion(&code), "ncclGetVersion");
  return code;
}

ncclUniqueId Library::unique_id() const {
  ncclUniqueId id{};
  check(GetUniqueId(&id), "ncclGetUniqueId");
  return id;
}

std::shared_ptr<std::byte> Library::allocate(std::size_t bytes) const {
  if (MemAlloc == nullptr || MemFree == nullptr || CommRegister == nullptr) {
    fail(Status::invalid_argument,
         "registered buffers need ncclMemAlloc and ncclCommRegister, from NCCL 2.19 on");
  }
  void* address = nullptr;
  check(MemAlloc(&address, bytes), "ncclMemAlloc");
  return {static_cast<std::byte*>(address), MemFree};
}

Caller::Caller(const Library& library, const ncclUniqueId& id, int rank, int ranks, gpu::StreamHandle stream)
    : library_(library), rank_(rank), stream_(static_cast<tuttiStream_t>(stream)) {
  library_.check(library_.settings.empty() ? library_.CommInitRank(&comm_, ranks, id, rank)
                                           : library_.init_with_settings(&comm_, ranks, id, rank, nullptr,
                                                                         library_.settings.c_str()),
                 "ncclCommInitRank");
}

Caller::~Caller() { library_.CommDestroy(comm_); }

void Caller::register_memory(std::span<std::byte> memory) const {
  void* handle = nullptr;
  library_.check(library_.CommRegister(comm_, memory.data(), memory.size(), &handle), "ncclCommRegister");
}

// NCCL answers with a null handle where it has no symmetric memory.
void Caller::register_window(std::span<std::byte> memory) {
  if (library_.CommWindowRegister == nullptr)
    fail(Status::invalid_argument, "--windows needs ncclCommWindowRegister, from NCCL 2.27 on");
  ncclWindow_t handle = nullptr;
  library_.check(
      library_.CommWindowRegister(comm_, memory.data(), memory.size(), &handle, NCCL_WIN_COLL_SYMMETRIC),
      "ncclCommWindowRegister");
  if (handle == nullptr)
    fail(Status::invalid_usage, "the library has no windows, and so no puts, on these ranks");
  windows_.push_back({memory, handle});
}

void Caller::enqueue(const Cell& cell, const std::vector<Operands>& calls) const {
  const char* name = cell.traits().name;
  if (calls.size() > 1) library_.check(library_.GroupStart(), name);
  for (const Operands& buffers : calls) library_.check(call(cell, buffers), name);
  if (calls.size() > 1) library_.check(library_.GroupEnd(), name);
}

void Caller::check_health() const {
  ncclResult_t state = ncclSuccess;
  library_.check(library_.CommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
  library_.check(state, "an enqueued call");
}

ncclResult_t Caller::call(const Cell& cell, Operands buffers) const {
  const auto [input, output] = buffers;
  const auto type = static_cast<ncclDataType_t>(cell.type);
  const auto op = static_cast<ncclRedOp_t>(cell.op);
  switch (cell.work) {
    case Work::all_reduce:
      return library_.AllReduce(input, output, cell.count, type, op, comm_, stream_);
    case Work::all_gather:
      return library_.AllGather(input, output, cell.count, type, comm_, stream_);
    case Work::reduce_scatter:
      return library_.ReduceScatter(input, output, cell.count, type, op, comm_, stream_);
    case Work::broadcast:
      return library_.Broadcast(input, output, cell.count, type, cell.root, comm_, stream_);
    case Work::reduce:
      return library_.Reduce(input, output, cell.count, type, op, cell.root, comm_, stream_);
    case Work::gather:
      if (library_.Gather == nullptr) break;
      return library_.Gather(input, output, cell.count, type, cell.root, comm_, stream_);
    case Work::scatter:
      if (library_.Scatter == nullptr) break;
      return library_.Scatter(input, output, cell.count, type, cell.root, comm_, stream_);
    case Work::put:
    case Work::ping_pong:
      put_and_wait(cell, buffers);
      return ncclSuccess;
    default:
      break;
  }
  return transfer(cell, buffers);
}

ncclResult_t Caller::transfer(const Cell& cell, Operands buffers) const {
  const auto type = static_cast<ncclDataType_t>(cell.type);
  const std::size_t share = cell.count * size_of(cell.type);
  library_.check(library_.GroupStart(), "ncclGroupStart");
  for (int peer = 0; peer < cell.ranks; ++peer) {
    if (connects(cell, rank_, peer)) {
      const std::byte* from = buffers.input + (cell.traits().wide_input ? peer * share : 0);
      library_.check(library_.Send(from, cell.count, type, peer, comm_, stream_), "ncclSend");
    }
    if (connects(cell, peer, rank_)) {
      std::byte* to = buffers.output + (cell.traits().wide_output ? peer * share : 0);
      library_.check(library_.Recv(to, cell.count, type, peer, comm_, stream_), "ncclRecv");
    }
  }
  return library_.GroupEnd();
}

// Every rank has its output at the same place in the same window.
void Caller::put_and_wait(const Cell& cell, Operands buffers) const {
  if (library_.PutSignal == nullptr || library_.WaitSignal == nullptr)
    fail(Status::invalid_argument, "puts need ncclPutSignal and ncclWaitSignal, from NCCL 2.29 on");
  const auto window = std::ranges::find_if(windows_, [&](const Window& known) {
    return buffers.output >= known.memory.data() && buffers.output < std::to_address(known.memory.end());
  });
  if (window == windows_.end()) fail(Status::internal_error, "the output of a put is in no window");
  const auto leg = [&](int origin, int target, const std::byte* data) {
    if (rank_ == origin) {
      library_.check(
          library_.PutSignal(data, cell.count, static_cast<ncclDataType_t>(cell.type), target, window->handle,
                             buffers.output - window->memory.data(), 0, 0, 0, comm_, stream_),
          "ncclPutSignal");
    }
    ncclWaitSignalDesc_t signal = {.opCnt = 1, .peer = origin};
    if (rank_ == target) library_.check(library_.WaitSignal(1, &signal, comm_, stream_), "ncclWaitSignal");
  };
  const int next = (cell.root + 1) % cell.ranks;
  leg(cell.root, next, buffers.input);
  if (cell.work == Work::ping_pong) leg(next, cell.root, buffers.output);
}

}  // namespace tutti::cli
