// grid.cpp is compiled as for ThreadSanitizer, so it calls a function before each load and store, and in
// place of each atomic access. This file has those functions, which hold the kernel to its GPU's grants.
#include "simulator/cuda/host_kernel.hpp"

#include <pthread.h>

#include <csetjmp>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>

#include "base/backoff.hpp"
#include "kernels/platform/platform.hpp"
#include "simulator/core/address_space.hpp"
#include "simulator/core/device.hpp"
#include "simulator/cuda/multicast.hpp"

// The linker gives these names to the start and the end of this library.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace tutti::simulator {
namespace {

using Range = Translator::Range;

struct Running {
  Device& its_device;
  Range stack;
  Translator translator;
  std::jmp_buf at_fault;
};

__attribute__((tls_model("initial-exec"))) thread_local Running* running = nullptr;

Range own_stack() {
  pthread_attr_t attributes;
  void* lowest = nullptr;
  std::size_t bytes = 0;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstack(&attributes, &lowest, &bytes);
  pthread_attr_destroy(&attributes);
  return {address_of(lowest), bytes};
}

// Returns whether a write there would arrive. The kernel's frames have no destructors, so a fault can jump
// out.
bool check(const volatile void* pointer, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  Running* launch = running;
  if (launch == nullptr || bytes == 0 || launch->stack.holds(address, bytes)) return true;
  running = nullptr;  // a look-up copies memory too
  if (const Range* range = launch->translator.find(address, bytes)) {
    running = launch;
    return !range->loses_writes;
  }
  launch->its_device.fault(Code::illegal_address, launch->translator.explain(address, bytes));
  std::longjmp(launch->at_fault, 1);  // NOLINT(cert-err52-cpp)
}

// `access` returns why it faults, or nothing.
template <class Access>
void through_switch(Access access) {
  Running* launch = std::exchange(running, nullptr);
  if (const std::string why = access(launch->its_device.gpu()); !why.empty()) {
    launch->its_device.fault(Code::illegal_address, why);
  } else {
    running = launch;
    return;
  }
  std::longjmp(launch->at_fault, 1);  // NOLINT(cert-err52-cpp)
}

void run_passes(Grid& grid, Running& launch) {
  if (setjmp(launch.at_fault) != 0) return;  // NOLINT(cert-err52-cpp)
  for (Backoff backoff; !launch.its_device.has_faulted();) {
    const bool is_quiet = !backoff.is_long();
    running = &launch;
    const Progress progress = grid.pass(is_quiet);
    running = nullptr;
    if (progress == Progress::finished) return;
    progress == Progress::some ? backoff.reset() : backoff.give_way();
  }
}

}  // namespace

void run_kernel(int gpu, const std::vector<std::byte>& program, int blocks) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local const Range stack = own_stack();
  std::vector<Line> memory(blocks * Grid::bytes_per_block() / sizeof(Line));
  Grid grid = {program.data(), blocks, memory.data()->bytes};
  const Range library = {address_of(__ehdr_start), address_of(_end) - address_of(__ehdr_start)};
  Running launch = {device(gpu), stack,
                    Translator(gpu, {library,
                                     {address_of(program.data()), program.size()},
                                     {address_of(memory.data()), memory.size() * sizeof(Line)}})};
  run_passes(grid, launch);
  running = nullptr;
}

}  // namespace tutti::simulator

using tutti::simulator::check;

void tutti::kernels::multicast_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  check(from, bytes);
  simulator::through_switch([&](int gpu) { return simulator::store_to_all(gpu, to, from, bytes); });
}

void tutti::kernels::load_sum_of_bytes(std::byte* to, const std::byte* from, std::size_t bytes,
                                       DataType type) {
  check(to, bytes);
  simulator::through_switch([&](int gpu) { return simulator::sum_all(gpu, to, from, bytes, type); });
}

extern "C" {

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_read_range(void* address, std::size_t bytes) { check(address, bytes); }
void __tsan_write_range(void* address, std::size_t bytes) { check(address, bytes); }

#define TUTTI_ACCESSES(bytes)                                                 \
  void __tsan_read##bytes(void* address) { check(address, bytes); }           \
  void __tsan_write##bytes(void* address) { check(address, bytes); }          \
  void __tsan_unaligned_read##bytes(void* address) { check(address, bytes); } \
  void __tsan_unaligned_write##bytes(void* address) { check(address, bytes); }
TUTTI_ACCESSES(1)
TUTTI_ACCESSES(2)
TUTTI_ACCESSES(4)
TUTTI_ACCESSES(8)
TUTTI_ACCESSES(16)

// Only these stores can be lost, which includes every flag.
#define TUTTI_ATOMICS(bits)                                                                              \
  std::uint##bits##_t __tsan_atomic##bits##_load(const volatile std::uint##bits##_t* word, int) {        \
    check(word, sizeof *word);                                                                           \
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);                                                      \
  }                                                                                                      \
  void __tsan_atomic##bits##_store(volatile std::uint##bits##_t* word, std::uint##bits##_t value, int) { \
    if (check(word, sizeof *word)) __atomic_store_n(word, value, __ATOMIC_RELEASE);                      \
  }                                                                                                      \
  std::uint##bits##_t __tsan_atomic##bits##_fetch_add(volatile std::uint##bits##_t* word,                \
                                                      std::uint##bits##_t amount, int) {                 \
    check(word, sizeof *word);                                                                           \
    return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);                                           \
  }
TUTTI_ATOMICS(8)
TUTTI_ATOMICS(32)
TUTTI_ATOMICS(64)

// Only blocks of several host threads use these, and the simulation has none.
void __tsan_atomic32_fetch_sub() { std::abort(); }
void __tsan_atomic8_exchange() { std::abort(); }
void __tsan_atomic8_compare_exchange_strong() { std::abort(); }

void* __real_memcpy(void* to, const void* from, std::size_t bytes);
void* __real_memset(void* to, int value, std::size_t bytes);

void* __wrap_memcpy(void* to, const void* from, std::size_t bytes) {
  check(from, bytes);
  check(to, bytes);
  return __real_memcpy(to, from, bytes);
}

void* __wrap_memset(void* to, int value, std::size_t bytes) {
  check(to, bytes);
  return __real_memset(to, value, bytes);
}

}  // extern "C"
