// A multicast object is a file that lists what each GPU has bound. Every process that has the object maps
// that list, and reaches the bound pages through their owners' descriptors.
#include "simulator/cuda/multicast.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "base/backoff.hpp"
#include "base/immovable.hpp"
#include "kernels/primitives/numbers.hpp"
#include "simulator/cuda/context.hpp"

namespace tutti::simulator {
namespace {

// The faults strike this one.
constexpr int kFaultyGpu = 1;

struct Binding {
  std::atomic<std::uint64_t> bytes;  // written last, and 0 while the entry is free
  std::uint64_t place;
  std::uint64_t offset;  // in the pages
  std::uint64_t number;  // of the pages
  pid_t process;
  int descriptor;

  [[nodiscard]] bool overlaps(std::uint64_t first, std::uint64_t count) const {
    const std::uint64_t length = bytes;
    return length != 0 && place < first + count && first < place + length;
  }
};

struct Table {
  std::atomic<Gpus> joined;
  std::array<std::array<Binding, 64>, kGpus> bindings;
};

// One process's side of an object.
struct View : Immovable {
  explicit View(const Pages& object)
      : table(*static_cast<Table*>(
            ::mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, object.file.get(), 0))) {}
  ~View() {
    if (!bound.empty()) violate("a multicast object is released while memory is bound to it");
    ::munmap(&table, sizeof table);
  }

  Table& table;
  std::map<const Binding*, std::shared_ptr<Pages>> bound;   // by this process
  std::map<const Binding*, std::shared_ptr<Pages>> opened;  // for its kernels
};

struct Switch {
  std::mutex mutex;
  int binds = 0;  // of the faulty GPU
  // The bytes that kernels have stored, and those that they have summed, by the pages of their own copies.
  std::array<std::map<std::uint64_t, std::uint64_t>, 2> traffic;
};

Switch& the_switch() {
  static auto& only_one = *new Switch;
  return only_one;
}

View& view_of(Pages& object) {
  require(object.facts.team != 0, Code::invalid_value);
  const std::lock_guard lock(the_switch().mutex);
  if (!object.table) object.table = std::make_shared<View>(object);
  return *static_cast<View*>(object.table.get());
}

Pages& object_of(CUmemGenericAllocationHandle handle) {
  require(handle != 0, Code::invalid_value);
  return **reinterpret_cast<PagesHandle>(pointer_to(handle));
}

// One GPU's copy of some bytes.
struct Copy {
  int gpu;
  std::shared_ptr<Pages> pages;
  off_t offset;
};

// The pages are null if their process has gone, or has unbound them meanwhile.
std::shared_ptr<Pages> open_pages(View& view, const Binding& binding) {
  const std::lock_guard lock(the_switch().mutex);
  std::shared_ptr<Pages>& pages = view.opened[&binding];
  if (pages && number_of(*pages) == binding.number) return pages;
  const std::string path = fmt::format("/proc/{}/fd/{}", binding.process, binding.descriptor);
  pages = std::make_shared<Pages>(Pages{Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC))});
  if (!pages->file || number_of(*pages) != binding.number) pages.reset();
  return pages;
}

// Calls visit(copies, bytes done, bytes now) for each piece that lies in one page.
template <class Visit>
std::string each_piece(int gpu, const std::byte* address, std::size_t bytes, std::size_t alignment, bool sums,
                       Visit visit) {
  const auto fault = [&](const char* why) {
    return fmt::format("a kernel on GPU {} uses {} bytes at {} by multicast, {}", gpu, bytes,
                       static_cast<const void*>(address), why);
  };
  const std::optional<Region> region = region_at(address_of(address));
  if (!region || !region->is_multicast() || (region->users & only(gpu)) == 0)
    return fault("which is no multicast address that it was granted");
  if (address_of(address) % alignment != 0) return fault("which is not aligned");
  View& view = view_of(*region->pages);
  for (std::size_t done = 0, now = 0; done < bytes; done += now) {
    const std::uint64_t place = address_of(address) + done - region->base;
    now = std::min(bytes - done, kGranularity - place % kGranularity);
    std::vector<Copy> copies;
    for (int member = 0; member < kGpus; ++member) {
      if (member == kFaultyGpu && has_fault(sums ? "wrong-sums" : "lost-multicast")) continue;
      for (const Binding& binding : view.table.bindings.at(member)) {
        if (!binding.overlaps(place, now)) continue;
        if (auto pages = open_pages(view, binding))
          copies.push_back({member, pages, static_cast<off_t>(binding.offset + place - binding.place)});
      }
    }
    if (const auto own = std::ranges::find(copies, gpu, &Copy::gpu); own != copies.end()) {
      const std::lock_guard lock(the_switch().mutex);
      the_switch().traffic.at(sums ? 1 : 0)[number_of(*own->pages)] += now;
    }
    visit(copies, done, now);
  }
  return {};
}

// The terms are added in float32, and the sum is rounded once.
template <class Format>
void add_up(const std::vector<Copy>& copies, std::byte* to, std::size_t bytes) {
  std::vector<typename Format::Bits> terms(bytes / sizeof(typename Format::Bits));
  std::vector<float> totals(terms.size(), Format::kNothing);
  for (const Copy& copy : copies) {
    if (::pread(copy.pages->file.get(), terms.data(), bytes, copy.offset) < 0)
      violate("bound pages are lost");
    for (std::size_t i = 0; i < terms.size(); ++i) totals[i] += Format::widen(terms[i]);
  }
  std::ranges::transform(totals, terms.begin(), Format::narrow);
  std::memcpy(to, terms.data(), bytes);
}

void bind(Pages& object, std::size_t place, const Region& memory, std::size_t offset, std::size_t bytes) {
  View& view = view_of(object);
  require(memory.kind == Region::mapped && !memory.is_multicast() &&
              (memory.pages->facts.is_shareable || !object.facts.is_shareable) &&
              (view.table.joined & only(memory.owner)) != 0 && bytes > 0 &&
              (place | offset | bytes) % kGranularity == 0 && offset + bytes <= memory.bytes &&
              place + bytes <= object.facts.bytes,
          Code::invalid_value);
  await_team(object);
  const std::lock_guard lock(the_switch().mutex);
  if (memory.owner == kFaultyGpu) {
    require(!has_fault("failed-binds"), Code::system_not_ready);
    require(!has_fault("full-switch") || the_switch().binds++ == 0, Code::out_of_memory);
  }
  auto& bindings = view.table.bindings.at(memory.owner);
  require(std::ranges::none_of(bindings, [&](const Binding& other) { return other.overlaps(place, bytes); }),
          Code::invalid_value);
  auto* const free = std::ranges::find_if(bindings, [](const Binding& other) { return other.bytes == 0; });
  require(free != bindings.end(), Code::out_of_memory);
  view.bound[free] = memory.pages;
  free->place = place;
  free->offset = offset;
  free->number = number_of(*memory.pages);
  free->process = ::getpid();
  free->descriptor = memory.pages->file.get();
  free->bytes = bytes;
}

}  // namespace

bool has_multicast() {
  return !has_fault("no-multicast") && !has_fault("old-driver") && !has_fault("no-peer-access");
}

void await_team(Pages& pages) {
  if (pages.facts.team == 0) return;
  const Table& table = view_of(pages).table;
  for (Backoff backoff; std::popcount(table.joined.load()) < pages.facts.team;) backoff.wait();
}

// As a GPU does, it writes the last word whole.
std::string store_to_all(int gpu, std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kWord = 8;
  std::vector<std::byte> words(kernels::round_up(bytes, kWord), std::byte{0xEE});
  std::memcpy(words.data(), from, bytes);
  return each_piece(gpu, to, words.size(), bytes > kWord ? 2 * kWord : kWord, false,
                    [&](const std::vector<Copy>& copies, std::size_t done, std::size_t now) {
                      for (const Copy& copy : copies) {
                        if (::pwrite(copy.pages->file.get(), &words[done], now, copy.offset) < 0)
                          violate("bound pages are lost");
                      }
                    });
}

std::string sum_all(int gpu, std::byte* to, const std::byte* from, std::size_t bytes, DataType type) {
  thread_local std::minstd_rand random(gpu + 1);
  const auto add = type == DataType::float32    ? add_up<kernels::Float32>
                   : type == DataType::bfloat16 ? add_up<kernels::BFloat16>
                   : type == DataType::float16  ? add_up<kernels::Float16>
                                                : nullptr;
  if (add == nullptr) return fmt::format("a kernel on GPU {} has the switch sum {}", gpu, name_of(type));
  if (gpu == kFaultyGpu && has_fault("late-sums"))
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  return each_piece(gpu, from, bytes, 16, true,
                    [&](std::vector<Copy>& copies, std::size_t done, std::size_t now) {
                      std::ranges::shuffle(copies, random);
                      add(copies, to + done, now);
                    });
}

}  // namespace tutti::simulator

using namespace tutti::simulator;

// The bytes that this process's kernels have multicast, or had the switch sum, in the allocation at an
// address, or else in all. The real driver has no such function, so tests look it up by name.
extern "C" [[gnu::visibility("default")]] std::uint64_t simulated_multicast_bytes(bool sums,
                                                                                  const void* address) {
  const std::optional<Region> region = region_at(address_of(address));
  const std::lock_guard lock(the_switch().mutex);
  std::uint64_t total = 0;
  for (const auto& [number, bytes] : the_switch().traffic.at(sums ? 1 : 0))
    total += !region || number == number_of(*region->pages) ? bytes : 0;
  return total;
}

CUresult cuMulticastGetGranularity(std::size_t* bytes, const CUmulticastObjectProp* /*properties*/,
                                   CUmulticastGranularity_flags option) {
  return driver_call([&] { *bytes = option == CU_MULTICAST_GRANULARITY_MINIMUM ? kGranularity : 512 << 20; });
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp* properties) {
  return driver_call([&] {
    require(has_multicast(), Code::not_supported);
    require(properties->numDevices > 1 && properties->numDevices <= kGpus, Code::invalid_value);
    const bool is_shareable = properties->handleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    *handle = address_of(create_file(
        {properties->size, -1, true, is_shareable, static_cast<int>(properties->numDevices)}, sizeof(Table)));
  });
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice ordinal) {
  return driver_call([&] {
    std::atomic<Gpus>& joined = view_of(object_of(handle)).table.joined;
    require(std::popcount(joined.load()) < object_of(handle).facts.team, Code::invalid_device);
    require((joined.fetch_or(only(gpu_at(ordinal))) & only(gpu_at(ordinal))) == 0, Code::invalid_device);
  });
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, std::size_t place, CUdeviceptr address,
                             std::size_t bytes, unsigned long long /*flags*/) {
  return driver_call([&] {
    const std::optional<Region> memory = region_at(address);
    require(memory.has_value(), Code::invalid_value);
    tutti::simulator::bind(object_of(handle), place, *memory, address - memory->base, bytes);
  });
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice ordinal, std::size_t place,
                           std::size_t bytes) {
  return driver_call([&] {
    View& view = view_of(object_of(handle));
    const std::lock_guard lock(the_switch().mutex);
    for (Binding& binding : view.table.bindings.at(gpu_at(ordinal))) {
      if (binding.bytes != bytes || binding.place != place) continue;
      binding.bytes = 0;
      view.bound.erase(&binding);
      view.opened.clear();
      return;
    }
    violate("an unbind does not repeat the offset and the size of a bind");
  });
}
