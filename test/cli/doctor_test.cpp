// The judgements of `tutti doctor` and `tutti tune`, on hardware that the tests do not have.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "cli/doctor/report.hpp"
#include "cli/tune/choosing.hpp"

namespace tutti::cli::doctor {
namespace {

using topology::PathKind;

Facts healthy_node() {
  const GpuFacts gpu{.info = {.vendor = gpu::Vendor::cuda, .name = "Card", .pci_id = "0000:01:00.0"},
                     .nic = "mlx5_0:1",
                     .nic_distance = PathKind::pci_switch,
                     .gpu_direct_failure = ""};
  return {.backends = {{gpu::Vendor::cuda, 2, true}, {gpu::Vendor::hip, 0, false, "no module"}},
          .vendor = gpu::Vendor::cuda,
          .gpus = {gpu, gpu},
          .pairs = {{0, 1, {PathKind::nvlink, 300'000}, topology::Route::peer_access, true}},
          .locking_failure = "",
          .descriptors = 1024};
}

// A line for each warning and problem, all of which must have a remedy.
std::string amiss(const std::vector<Finding>& findings) {
  std::string lines;
  for (const Finding& finding : findings) {
    EXPECT_EQ(finding.remedy.empty(), finding.verdict < Verdict::warning) << finding.text;
    if (finding.verdict >= Verdict::warning)
      lines += fmt::format("{} {}: {}\n", name_of(finding.verdict), finding.check, finding.text);
  }
  return lines;
}

TEST(HostChecks, FindEachFaultAndNoOther) {
  EXPECT_EQ(amiss(check_host(healthy_node(), 2)), "");
  const std::vector<std::pair<std::function<void(Facts&)>, std::string>> faults{
      {[](Facts& node) { node.vendor = gpu::Vendor::cpu, node.backends[0].failure = "too old"; },
       "problem back end: this host has a GPU driver"},
      {[](Facts& node) { node.rdma_failure = "all down"; }, "warning network: jobs would use TCP: all down"},
      {[](Facts& node) { node.memlock_bytes = 1 << 30; }, "warning memlock: the limit is 1048576 KiB"},
      {[](Facts& node) { node.locking_failure = "cannot register"; }, "problem memlock: cannot register"},
      {[](Facts& node) { node.descriptors = 256; }, "warning descriptors: the limit is 256"},
      {[](Facts& node) { node.descriptors = 32; }, "problem descriptors: the limit is 32"},
      {[](Facts& node) { node.pairs[0].peer_access = false; },
       "problem peer access: the driver refuses it for GPUs 0-1"},
      {[](Facts& node) { node.pairs[0].peer_access = false, node.pairs[0].path.kind = PathKind::pci_switch; },
       "warning peer access: the driver refuses it for GPUs 0-1"},
      {[](Facts& node) { node.gpus[1].info.fine_grain = false; }, "warning fine-grain memory: GPU"},
      {[](Facts& node) { node.gpus[1].gpu_direct_failure = "bad address"; },
       "warning GPUDirect: the data of GPU"}};
  for (const auto& [spoil, wanted] : faults) {
    Facts node = healthy_node();
    spoil(node);
    const std::string lines = amiss(check_host(node, 2));
    EXPECT_TRUE(lines.starts_with(wanted) && lines.find('\n') == lines.size() - 1) << wanted << '\n' << lines;
  }
}

TEST(HostChecks, AllowWhatTheUserChoseAndWhatNothingNeeds) {
  Facts node = healthy_node();
  node.settings.backend = BackendChoice::cpu;
  node.vendor = gpu::Vendor::cpu;
  node.backends[0].failure = "too old";
  node.memlock_bytes = 64 << 10;
  node.locking_failure.reset();
  EXPECT_EQ(amiss(check_host(node, 2)), "");
  EXPECT_TRUE(amiss(check_host(node, 1000)).starts_with("warning descriptors"));
}

TEST(HostChecks, SayWhatSumsInTheSwitchWouldGainUnlessTheSettingsDecideThat) {
  Facts node = healthy_node();
  node.gpus.assign(8, {.info = {.multicasts = true}});
  const auto says = [&](const char* words) {
    const std::vector<Finding> findings = check_host(node, 8);
    return std::ranges::find(findings, "multicast", &Finding::check)->text.find(words) != std::string::npos;
  };
  EXPECT_TRUE(says("on 8 GPUs up to 1.56 times as fast"));
  node.settings.nvls = NvlsChoice::with_sums;
  EXPECT_TRUE(says("moves data and sums it"));
  node.settings.reproducible = true;
  EXPECT_TRUE(says("keeps sums out"));
  node.gpus.resize(2);
  EXPECT_TRUE(says("no NVSwitch"));
}

TEST(Reports, ShowEachGpuAndTheWayBetweenThem) {
  Report report{.facts = healthy_node()};
  report.facts.pairs[0].peer_access = false;
  for (const char* line : {"0000:01:00.0  Card", "GPU 0 to GPU 1: NVLink, about 300 GB/s, by shared memory",
                           "GPU 0 to mlx5_0:1"})
    EXPECT_NE(as_text(report).find(line), std::string::npos) << line << as_text(report);
  EXPECT_NE(as_json(report).find(R"("by": "shared memory")"), std::string::npos);
}

// Two GPUs to a host. `speed` gives each link's share of what is usual for its kind.
std::string judge_links(int ranks, const std::function<double(int, int)>& speed) {
  std::vector<LinkTrial> links;
  std::vector<std::string> names;
  for (int from = 0; from < ranks; ++from) {
    names.push_back(fmt::format("rank {}", from));
    for (int to = 0; to < ranks; ++to) {
      const bool near = from / 2 == to / 2;
      const LinkTrial::Kind kind =
          near ? LinkTrial::Kind{transport::Path::peer_access, {PathKind::nvlink, 1}} : LinkTrial::Kind{};
      if (from != to)
        links.push_back(
            {from, to, kind, speed(from, to) * (near ? 300e9 : 40e9), speed(from, to) == 0 ? "silent" : ""});
    }
  }
  return amiss(check_links(links, names));
}

TEST(LinkChecks, CompareALinkOnlyWithItsLike) {
  const auto one = [](int first, int second, double share) {
    return judge_links(6, [=](int from, int to) { return from == first && to == second ? share : 1; });
  };
  EXPECT_EQ(one(0, 1, 0.7), "");
  EXPECT_EQ(
      one(2, 3, 0.5),
      "warning links: rank 2 to rank 3 is slow: 150 GB/s by peer access, NVLink, where others reach 300\n");
  EXPECT_EQ(one(4, 1, 0.25),
            "problem links: rank 4 to rank 1 is slow: 10 GB/s by network, where others reach 40\n");
  EXPECT_EQ(one(0, 5, 0), "problem links: rank 0 to rank 5 is broken: silent\n");
}

TEST(LinkChecks, NameTheRankThatManyBadLinksShare) {
  const std::string lines = judge_links(16, [](int from, int to) { return from == 9 || to == 9 ? 0.1 : 1; });
  EXPECT_TRUE(lines.ends_with("30 links are broken or slow in all, and rank 9 is an end of 30 of them\n"))
      << lines;
}

}  // namespace
}  // namespace tutti::cli::doctor

namespace tutti::cli::tune {
namespace {

using enum schedule::Choice;
using Stretches = std::vector<schedule::Stretch>;

TEST(SwitchPoints, LieWhereTheTimesCrossWhateverALittleNoiseDoes) {
  std::mt19937 random(1);
  const auto noisy = [&](double time) { return time * (1 + static_cast<double>(random() % 100) / 2000); };
  for (int trial = 0; trial < 100; ++trial) {
    Timings timings;
    for (std::uint64_t bytes = 64; bytes <= 64 << 20; bytes *= 2) {
      const auto size = static_cast<double>(bytes);
      const double direct = 4 + size / 1e5;
      // The tree ties with two shots, and the ring takes over from 1.5 MiB.
      timings[bytes] = {{two_shot, noisy(direct)},
                        {ring, noisy(bytes < 2 << 20 ? 2 * direct : direct / 2)},
                        {tree, noisy(direct * 1.02)}};
      if (bytes <= 1 << 16) timings[bytes][one_shot] = noisy(bytes <= 4096 ? direct / 2 : direct * 2);
    }
    Stretches found = choose_stretches(timings);
    ASSERT_EQ(found.size(), 3);
    if (found[1].choice == tree) found[1].choice = two_shot;
    EXPECT_EQ(found, (Stretches{{one_shot, 6144}, {two_shot, 3 << 19}, {ring}}));
  }
}

TEST(SwitchPoints, AreSoughtOnlyAmongAlgorithmsThatTheJobHas) {
  const schedule::JobKind host{"cuda", 8, 1}, cluster{"cuda", 16, 2};
  EXPECT_TRUE(is_candidate(one_shot, host, true, Collective::all_reduce, 64));
  EXPECT_FALSE(is_candidate(one_shot, host, true, Collective::all_reduce, 1 << 30));
  EXPECT_FALSE(is_candidate(two_shot, host, false, Collective::all_reduce, 64));
  EXPECT_FALSE(is_candidate(two_shot, cluster, true, Collective::all_reduce, 64));
  EXPECT_FALSE(is_candidate(tree, cluster, true, Collective::all_gather, 64));
  EXPECT_FALSE(is_candidate(hierarchical, host, true, Collective::reduce, 64));
  EXPECT_TRUE(is_candidate(hierarchical, cluster, true, Collective::reduce, 64));
}

}  // namespace
}  // namespace tutti::cli::tune
