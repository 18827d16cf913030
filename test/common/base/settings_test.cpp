#include "base/settings.hpp"

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <random>
#include <set>
#include <thread>
#include <type_traits>

#include "base/setting_sources.hpp"
#include "base/setting_syntax.hpp"
#include "base/text.hpp"
#include "sandbox.hpp"

namespace tutti::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using Texts = std::vector<std::string>;

constexpr const char* kRefused = "(refused)";

class SettingsTest : public Sandbox {
 protected:
  // What the setting becomes when `name` is the only variable.
  [[nodiscard]] std::string reading(const std::string& name, const std::string& value) const {
    forget_variables();
    set(name, value);
    const SettingsReport report = report_settings();
    if (!report.problems.empty()) return kRefused;
    for (const SettingInForce& setting : report.settings) {
      if (setting.name == name && !setting.origin.empty()) return setting.value;
    }
    return "(unset)";
  }

  void expect_readings(const std::string& name, const Texts& values, const std::string& expected) const {
    for (const std::string& value : values) EXPECT_EQ(reading(name, value), expected) << name << "=" << value;
  }

  static std::string problems() { return text::join(report_settings().problems, "\n"); }
  [[nodiscard]] Printed printed_by_read() const { return printed_by(Settings::read); }
};

std::string assignments_in(const std::string& bytes) {
  const Source source = parse_configuration(bytes, "file");
  Texts parts = source.problems;
  for (const Assignment& assignment : source.assignments) {
    parts.push_back(assignment.name + "=" + assignment.value);
  }
  return text::join(parts, "|");
}

std::string utf16(std::u16string_view units, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : units) {
    bytes += static_cast<char>(big_endian ? unit >> 8U : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8U);
  }
  return bytes;
}

std::string random_text(std::mt19937& random, const Texts& pieces, unsigned most) {
  std::string result;
  for (auto count = 1 + random() % most; count > 0; --count) {
    const bool noise = random() % 16 == 0;
    result += noise ? std::string(1, static_cast<char>(random())) : pieces[random() % pieces.size()];
  }
  return result;
}

TEST_F(SettingsTest, DefaultsHoldInSilence) {
  Settings settings;
  const Printed printed = printed_by([&] { settings = Settings::read(); });
  EXPECT_EQ(printed.out + printed.err, "");
  EXPECT_EQ(settings.backend, BackendChoice::automatic);
  EXPECT_EQ(settings.init_timeout, 600);
  EXPECT_EQ(settings.peer_timeout, 60);
  EXPECT_EQ(settings.timeout, 0);
  EXPECT_EQ(settings.shm_locality, 2);
  EXPECT_EQ(settings.shm_memcpy_mode, 1);
}

TEST_F(SettingsTest, EveryNameIsUniqueAndTakesItsOwnDefault) {
  std::set<std::string> seen;
  for (const SettingDescription& setting : describe_settings()) {
    for (const std::string& name : setting.names) {
      EXPECT_TRUE(seen.insert(name).second) << name;
      EXPECT_EQ(reading(name, setting.fallback), setting.fallback.empty() ? "(unset)" : setting.fallback)
          << name;
    }
  }
}

TEST_F(SettingsTest, WordsReachTheirEnumerators) {
  set("TUTTI_BACKEND", "HIP");
  set("TUTTI_WAIT", "Spin");
  set("NCCL_ALGO", "tree");
  set("NCCL_PROTO", "ll");
  set("NCCL_NET_GDR_LEVEL", "phb");
  set("NCCL_SOCKET_FAMILY", "af_inet6");
  set("NCCL_DEBUG_SUBSYS", "coll,reg");
  const Settings settings = Settings::read();
  EXPECT_EQ(settings.backend, BackendChoice::hip);
  EXPECT_EQ(settings.wait, WaitChoice::spin);
  EXPECT_EQ(settings.algorithm.forced(Collective::gather), AlgorithmChoice::tree);
  EXPECT_EQ(settings.protocol.forced(Collective::send), ProtocolChoice::low_latency);
  EXPECT_EQ(settings.net_gdr_level, GpuDirectLevel::numa_node);
  EXPECT_EQ(settings.socket_family, "AF_INET6");
  EXPECT_EQ(settings.debug_subsystems, log::set_of(log::Subsystem::coll, log::Subsystem::reg));
}

TEST_F(SettingsTest, APeerLevelIsAWordOrAnOldNumberThatSkipsNvlink) {
  for (const auto& [text, level] : {std::pair{"0", PeerLevel::never},
                                    {"nvl", PeerLevel::fabric},
                                    {"1", PeerLevel::one_switch},
                                    {"PHB", PeerLevel::numa_node},
                                    {"5", PeerLevel::always}}) {
    set("NCCL_P2P_LEVEL", text);
    EXPECT_EQ(Settings::read().p2p_level, level) << text;
  }
}

TEST_F(SettingsTest, ACtaPolicyIsANumberOrJoinedWords) {
  for (const auto& [text, policy] : {std::pair{"2", CtaPolicy::zero},
                                     {"default", CtaPolicy::standard},
                                     {"ZERO|EFFICIENCY", CtaPolicy::zero},
                                     {"ZERO|NONE", CtaPolicy::automatic}}) {
    set("NCCL_CTA_POLICY", text);
    EXPECT_EQ(Settings::read().cta_policy, policy) << text;
  }
}

TEST_F(SettingsTest, EachSourceOverridesTheOnesBelowIt) {
  save(path(".nccl.conf"), "NCCL_BUFFSIZE=1");
  EXPECT_EQ(Settings::read().buffer_bytes, 1);
  save(path("named"), "NCCL_BUFFSIZE=2\nTUTTI_BUFFSIZE=3");
  set("NCCL_CONF_FILE", path("named"));
  EXPECT_EQ(Settings::read().buffer_bytes, 3);
  std::int64_t value = 3;
  for (const char* name : {"RCCL_BUFFSIZE", "NCCL_BUFFSIZE", "TUTTI_BUFFSIZE"}) {
    set(name, std::to_string(++value));
    EXPECT_EQ(Settings::read().buffer_bytes, value);
  }
}

TEST_F(SettingsTest, EmptyMeansUnset) {
  save(path(".nccl.conf"), "TUTTI_MAX_CTAS=\nNCCL_MAX_CTAS=5");
  set("TUTTI_MAX_NCHANNELS", "");
  set("NCCL_MAX_NCHANNELS", " ");
  set("NCCL_CONF_FILE", "");
  EXPECT_EQ(Settings::read().max_channels, 5);
}

TEST_F(SettingsTest, NcclNamesWithAnotherMeaningAreNotRead) {
  set("NCCL_TOPO_FILE", "nccl.xml");
  set("NCCL_TIMEOUT", "1800000");
  EXPECT_EQ(Settings::read().topo_file, "");
  EXPECT_EQ(Settings::read().timeout, 0);
}

TEST_F(SettingsTest, NumbersAreReadExactlyOrRefused) {
  expect_readings("NCCL_IB_TC", {"106", "+106", "0x6a", "0X6A", " 106\r"}, "106");
  expect_readings("NCCL_IB_TC", {"7", "07"}, "7");
  expect_readings("NCCL_IB_TC", {"256", "-1", "010", "08", "1.5", "1e2", "1 2", "0x", "0x-1", "+-1", "4K"},
                  kRefused);
  expect_readings("TUTTI_FIRST_FLAG", {"9223372036854775808", "18446744073709551617"}, kRefused);
  expect_readings("TUTTI_PINNED_BUDGET", {"4194304", "0x400000", "4M", "4 MiB", "4096kb"}, "4194304");
  expect_readings("TUTTI_PINNED_BUDGET", {"M", "4Q", "4MM", "1.5G", "4,096", "16777216T", "-1K"}, kRefused);
  expect_readings("TUTTI_INIT_TIMEOUT", {"16", "0x10", "1.6e1", "16.0"}, "16");
  expect_readings("TUTTI_INIT_TIMEOUT", {"0", "-1", "nan", "inf", "1e30", "0,5", "10m"}, kRefused);
  expect_readings("NCCL_P2P_DISABLE", {"1", "True", "on", "YES"}, "1");
  expect_readings("NCCL_P2P_DISABLE", {"0", "false", "OFF", "no"}, "0");
  expect_readings("NCCL_P2P_DISABLE", {"2", "maybe"}, kRefused);
  expect_readings("NCCL_NET_GDR_LEVEL", {"SYS", "4", "5"}, "SYS");
  expect_readings("NCCL_NET_GDR_LEVEL", {"loc", "0"}, "LOC");
}

TEST_F(SettingsTest, HintsTakeListsInversionsAndFunctions) {
  expect_readings("NCCL_ALGO", {"Ring", "RING,", "ring,PAT", "^direct,tree,hierarchical,nvls"}, "Ring");
  expect_readings("NCCL_ALGO", {"^PAT", "^CollNetDirect,NVLSTree", "auto"}, "auto");
  expect_readings("NCCL_ALGO", {"^NVLS", "^NVLS,NVLSTree"}, "Direct,Ring,Tree,Hierarchical");
  expect_readings("NCCL_ALGO", {"tree, ring"}, "Ring,Tree");
  expect_readings("NCCL_ALGO", {"ring;allreduce:tree", "ring ; all_reduce : tree;"}, "Ring;AllReduce:Tree");
  expect_readings("NCCL_ALGO", {"PAT", "bogus", "ring,bogus", "^", ";", "reduce:", "sum:ring", "ring;tree"},
                  kRefused);
  expect_readings("NCCL_PROTO", {"^LL128", "LL,LL128,Simple"}, "auto");
  expect_readings("NCCL_PROTO", {"^LL,LL128"}, "Simple");
  expect_readings("NCCL_PROTO", {"LL128", "^LL,Simple"}, kRefused);
}

TEST_F(SettingsTest, AHintAnswersForEachCollective) {
  static_assert(std::has_unique_object_representations_v<Hint<AlgorithmChoice>>);
  set("NCCL_ALGO", "^ring;allreduce:tree;sendrecv:ring");
  const Hint<AlgorithmChoice> hint = Settings::read().algorithm;
  EXPECT_EQ(hint.forced(Collective::all_reduce), AlgorithmChoice::tree);
  EXPECT_EQ(hint.forced(Collective::receive), AlgorithmChoice::ring);
  EXPECT_EQ(hint.forced(Collective::broadcast), AlgorithmChoice::automatic);
  EXPECT_FALSE(hint.allows(Collective::broadcast, AlgorithmChoice::ring));
  EXPECT_TRUE(hint.allows(Collective::broadcast, AlgorithmChoice::direct));
  EXPECT_TRUE(Settings().algorithm.allows(Collective::broadcast, AlgorithmChoice::ring));
  EXPECT_TRUE(hint == AlgorithmChoice::automatic);
  EXPECT_TRUE(Hint(AlgorithmChoice::ring) == AlgorithmChoice::ring);
}

TEST_F(SettingsTest, SubsystemListsInvertAndSkipUnknownNames) {
  expect_readings("NCCL_DEBUG_SUBSYS", {"init,NET", "NET,NVLS,INIT"}, "INIT,NET");
  expect_readings("NCCL_DEBUG_SUBSYS", {"^INIT,COLL,P2P,SHM,NET,GRAPH,TUNING,ENV,ALLOC,PROXY"},
                  "BOOTSTRAP,REG");
  EXPECT_EQ(reading("NCCL_DEBUG_SUBSYS", "all"), reading("NCCL_DEBUG_SUBSYS", "^unknown"));
}

TEST_F(SettingsTest, ABadValueWarnsOnceAndTakesTheDefault) {
  set("NCCL_SHM_LOCALITY", "7");
  const Printed first = printed_by_read();
  EXPECT_THAT(first.err, HasSubstr("NCCL WARN NCCL_SHM_LOCALITY=7 "));
  EXPECT_THAT(first.err, HasSubstr("1 to 2"));
  EXPECT_EQ(first.out, "");
  EXPECT_EQ(printed_by_read().err, "");
  EXPECT_EQ(Settings::read().shm_locality, 2);
  set("NCCL_SHM_LOCALITY", "8\n\x1b");
  EXPECT_THAT(printed_by_read().err, HasSubstr("NCCL_SHM_LOCALITY=8\\x0a\\x1b "));
}

TEST_F(SettingsTest, ThreadsThatReadAtOnceAgreeAndWarnOnce) {
  set("NCCL_BUFFSIZE", "for threads");
  set("NCCL_MIN_CTAS", "3");
  set("NCCL_DEBUG", "INFO");
  set("NCCL_DEBUG_FILE", path("log"));
  std::vector<Settings> results(8);
  const Printed printed = printed_by([&] {
    std::vector<std::jthread> threads;
    for (Settings& result : results) threads.emplace_back([&result] { result = Settings::read(); });
  });
  for (const Settings& result : results) EXPECT_EQ(result.min_channels, 3);
  EXPECT_EQ(text::split(printed.err, "\n").size(), 1U) << printed.err;
  EXPECT_THAT(contents(path("log")), HasSubstr("NCCL INFO NCCL_MIN_CTAS set by environment to 3\n"));
}

TEST_F(SettingsTest, InfoListsWhatHasNoEffect) {
  save(path(".nccl.conf"), "NCCL_COLLNET_ENABLE=0\nNCCL_CUMEM_ENABLE=0\nNCCL_IB_SL=1");
  set("NCCL_CUMEM_ENABLE", "1");
  set("NCCL_DEBUG", "info");
  const Printed printed = printed_by_read();
  EXPECT_THAT(printed.out, HasSubstr("without effect in Tutti: NCCL_COLLNET_ENABLE NCCL_CUMEM_ENABLE\n"));
  EXPECT_EQ(printed.err, "");
}

TEST_F(SettingsTest, AMisspeltNameGetsASuggestion) {
  const std::pair<const char*, std::string> slips[] = {
      {"TUTTI_TIMOUT", "TUTTI_TIMEOUT"},     {"TUTTI_BAKCEND", "TUTTI_BACKEND"},
      {"TUTTI_ZEROCOPY", "TUTTI_ZERO_COPY"}, {"TUTTI_algo", "TUTTI_ALGO"},
      {"TUTTI_ALGORITHM", "TUTTI_ALGO"},     {"TUTTI_REPRODUCABLE", "TUTTI_REPRODUCIBLE"}};
  for (const auto& [slip, meant] : slips) {
    forget_variables();
    set(slip, "1");
    EXPECT_THAT(printed_by_read().err, HasSubstr("Did you mean " + meant + "?"));
  }
  forget_variables();
  for (const char* unrelated : {"TUTTI_ROOT", "TUTTI_DIR", "TUTTI_TEST", "NCCL_TIMOUT"}) set(unrelated, "1");
  EXPECT_EQ(problems(), "");
}

TEST_F(SettingsTest, TheSecretIsNeverShown) {
  save(path(".nccl.conf"), "TUTTI_SECRET='hush\nTUTTI_SECRET hush\nTUTTI_SECRT=hush\nTUTTI_SECRET=hush # !");
  set("NCCL_DEBUG", "INFO");
  const Printed printed = printed_by_read();
  EXPECT_THAT(printed.out, HasSubstr("TUTTI_SECRET set by " + path(".nccl.conf:4 to (hidden)")));
  EXPECT_EQ(text::split(printed.err, "\n").size(), 3U) << printed.err;
  EXPECT_THAT(printed.out + printed.err, Not(HasSubstr("hush")));
  EXPECT_EQ(Settings::read().secret, "hush");
}

TEST_F(SettingsTest, ANamedFileThatCannotBeReadWarnsAndNeverHangs) {
  for (const std::string& file : Texts{path("missing"), path(""), "/dev/zero"}) {
    set("NCCL_CONF_FILE", file);
    EXPECT_THAT(problems(), HasSubstr("NCCL_CONF_FILE=" + file + " is ignored: "));
  }
  ASSERT_EQ(::mkfifo(path("fifo").c_str(), 0600), 0);
  set("NCCL_CONF_FILE", path("fifo"));
  EXPECT_EQ(problems(), "");
}

TEST_F(SettingsTest, RandomValuesAreRefusedOrReadBackAlike) {
  const Texts pieces{"0", "1", "7", "99999999999", "-",    "0x", "K",   ".",    "e",          " ",
                     ",", ";", ":", "^",           "ring", "LL", "net", "tree", "allreduce:", "simple"};
  const Texts names{"NCCL_ALGO",  "NCCL_PROTO",    "NCCL_DEBUG_SUBSYS", "NCCL_BUFFSIZE",
                    "NCCL_IB_TC", "TUTTI_TIMEOUT", "NCCL_NET_GDR_LEVEL"};
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    const std::string& name = names[random() % names.size()];
    const std::string shown = reading(name, random_text(random, pieces, 4));
    if (shown.starts_with('(')) continue;
    ++accepted;
    ASSERT_EQ(reading(name, shown), shown) << name;
  }
  EXPECT_GT(accepted, 100);
}

TEST(ConfigurationFile, IsReadAsPeopleSaveIt) {
  const Texts forms{
      "NCCL_DEBUG=INFO\nNCCL_IB_HCA==mlx5_0:1\n",
      "\ufeffNCCL_DEBUG=INFO\r\n\r\nNCCL_IB_HCA==mlx5_0:1\r\n\x1a",
      "NCCL_DEBUG=INFO\rNCCL_IB_HCA==mlx5_0:1",
      "# tuning\n  export NCCL_DEBUG = \"INFO\" # loud\nexport\tNCCL_IB_HCA='=mlx5_0:1'\t\nPATH=/bin",
      "nccl_debug=\u00a0\u201cINFO\u201d\n#NCCL_NET=IB\nNCCL_NET= # none\nNCCL_IB_HCA==mlx5_0:1\t# rail",
      "NCCL_DEBUG=INFO\n\ufeffNCCL_DEBUG=INFO\nNCCL_IB_HCA==mlx5_0:1",
      utf16(u"\ufeffNCCL_DEBUG=INFO\r\nNCCL_IB_HCA==mlx5_0:1\r\n", false),
      utf16(u"\ufeffNCCL_DEBUG=INFO\r\nNCCL_IB_HCA==mlx5_0:1\r\n", true)};
  for (const std::string& form : forms) {
    EXPECT_EQ(assignments_in(form), "NCCL_DEBUG=INFO|NCCL_IB_HCA==mlx5_0:1") << text::printable(form);
  }
}

TEST(ConfigurationFile, KeepsAValueAsItWasWritten) {
  EXPECT_EQ(assignments_in("TUTTI_SECRET=a#b=c'd"), "TUTTI_SECRET=a#b=c'd");
  EXPECT_EQ(assignments_in("TUTTI_SECRET=' a # b '"), "TUTTI_SECRET= a # b ");
  EXPECT_EQ(assignments_in("TUTTI_SECRET=it\u2019s\u00a0me"), "TUTTI_SECRET=it\u2019s\u00a0me");
  EXPECT_EQ(assignments_in(utf16(u"\ufeffNCCL_HOSTID=\u00e9\u65e5\U0001f3bb", false)),
            "NCCL_HOSTID=\u00e9\u65e5\U0001f3bb");
}

TEST(ConfigurationFile, NamesEachLineThatItIgnoresAndReadsTheRest) {
  EXPECT_EQ(assignments_in("\r\nNCCL_DEBUG: INFO\r\nNCCL_NET=IB"),
            "file:2 is ignored: expected NAME=value|NCCL_NET=IB");
  EXPECT_EQ(assignments_in("NCCL_NET=\"IB\"x"), "file:1 is ignored: text follows its quotes");
  EXPECT_EQ(assignments_in("NCCL_NET=IB\nNCCL_NET=Socket"),
            "file:2 is ignored: file:1 already set NCCL_NET|NCCL_NET=IB");
  EXPECT_EQ(assignments_in("export NCCL_HOSTID=a NCCL_NET=IB"),
            "file:1 is ignored: it must set one variable only");
  EXPECT_EQ(assignments_in(utf16(u"NCCL_NET=IB", false)), "file is ignored: it is not text");
}

TEST(ConfigurationFile, RandomBytesGiveOnlyAssignmentsThatTheyHold) {
  const Texts pieces{"\nNCCL_A=", "\nTUTTI_B", "export ", "=", "\"",     "'",
                     "#",         " ",         "\r",      "x", "\u201c", "\xe2"};
  std::mt19937 random(2);
  int found = 0;
  for (int round = 0; round < 5000; ++round) {
    const std::string bytes = random_text(random, pieces, 12);
    for (const Assignment& assignment : parse_configuration(bytes, "file").assignments) {
      ++found;
      ASSERT_FALSE(assignment.value.empty());
      ASSERT_EQ(assignment.value.find_first_of("\r\n"), std::string::npos);
      ASSERT_NE(bytes.find(assignment.value), std::string::npos) << text::printable(bytes);
    }
    ASSERT_TRUE(parse_configuration("\xff\xfe" + bytes, "file").assignments.empty());
  }
  EXPECT_GT(found, 500);
}

std::string settings_table() {
  std::string table = "| Setting | Values | Default | Meaning |\n| --- | --- | --- | --- |\n";
  for (const SettingDescription& setting : describe_settings()) {
    Texts names;
    for (const std::string& name : setting.names) {
      if (setting.names.size() == 1 || name.starts_with("NCCL_")) names.push_back("`" + name + "`");
    }
    table += fmt::format("| {} | {} | {} | {} |\n", text::join(names, ", "), setting.values,
                         setting.fallback.empty() ? "unset" : "`" + setting.fallback + "`", setting.help);
  }
  return table;
}

TEST(SettingsPage, EndsWithTheTable) {
  const std::string page = contents(SETTINGS_PAGE);
  const std::size_t start = page.find("| Setting |");
  ASSERT_NE(start, std::string::npos);
  const std::string wanted = page.substr(0, start) + settings_table();
  if (std::getenv("REWRITE_SETTINGS_PAGE") != nullptr) save(SETTINGS_PAGE, wanted);
  EXPECT_EQ(contents(SETTINGS_PAGE), wanted) << "run: cmake --build build --target settings_page";
}

TEST(PortRanges, AreTwoPortsInOrder) {
  for (const char* text : {"50000-50100", "50000 - 50100", "50000:50100"})
    EXPECT_EQ(syntax::Ports::show(syntax::Ports::parse(text).value()), "50000-50100") << text;
  EXPECT_EQ(syntax::Ports::show(syntax::Ports::parse("80").value()), "80-80");
  for (const char* text : {"-", "0-10", "9-8", "1-65536", "5-", "-5", "1-2-3", "1,2", "low-high"})
    EXPECT_FALSE(syntax::Ports::parse(text)) << text;
}

}  // namespace
}  // namespace tutti::test
