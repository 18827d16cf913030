#include "comm/state/agreement.hpp"

#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "base/text.hpp"
#include "bootstrap/plain.hpp"
#include "gpu/loader.hpp"
#include "schedule/tune_file.hpp"

namespace tutti::comm {
namespace {

// Calls visit(field, name) for each setting that ranks must share.
template <class Visit>
void each_shared_setting(Settings& settings, Visit visit) {
  visit(settings.reproducible, "TUTTI_REPRODUCIBLE");
  visit(settings.algorithm, "NCCL_ALGO");
  visit(settings.protocol, "NCCL_PROTO");
  visit(settings.nvls, "NCCL_NVLS_ENABLE");
  visit(settings.buffer_bytes, "NCCL_BUFFSIZE");
  visit(settings.one_shot_bytes, "TUTTI_ONE_SHOT_BYTES");
  visit(settings.min_channels, "NCCL_MIN_NCHANNELS");
  visit(settings.max_channels, "NCCL_MAX_NCHANNELS");
  visit(settings.cta_policy, "NCCL_CTA_POLICY");
  visit(settings.zero_copy, "TUTTI_ZERO_COPY");
  visit(settings.wait, "TUTTI_WAIT");
  visit(settings.p2p_disable, "NCCL_P2P_DISABLE");
  visit(settings.p2p_level, "NCCL_P2P_LEVEL");
  visit(settings.shm_disable, "NCCL_SHM_DISABLE");
  visit(settings.shm_locality, "NCCL_SHM_LOCALITY");
  visit(settings.shm_use_memcpy, "NCCL_SHM_USE_CUDA_MEMCPY");
  visit(settings.shm_memcpy_mode, "NCCL_SHM_MEMCPY_MODE");
  visit(settings.sockets_per_peer, "NCCL_NSOCKS_PERTHREAD");
  visit(settings.cpu_channels, "TUTTI_CPU_CHANNELS");
  visit(settings.staging_bytes, "TUTTI_STAGING_BYTES");
  visit(settings.first_flag, "TUTTI_FIRST_FLAG");
}

void adopt(Settings& settings, const std::byte* values, int rank) {
  each_shared_setting(settings, [&]<class T>(T& field, const char* name) {
    const T own = field;
    if constexpr (std::is_same_v<T, bool>) {
      field = *values != std::byte{0};
    } else {
      std::memcpy(&field, values, sizeof field);
    }
    values += sizeof field;
    if (std::memcmp(&own, &field, sizeof field) != 0)
      log::alert("{} differs between rank {} and rank 0, whose value holds", name, rank);
  });
}

schedule::Tuning own_tuning(const schedule::JobKind& kind, const std::string& path) {
  if (path.empty()) return {};
  const std::string setting = "TUTTI_TUNE_FILE=" + text::printable(path);
  try {
    schedule::Tuning tuning = schedule::read_tune_file(path)[kind];
    log::info(log::Subsystem::init, "{} has {} switch points for {} {} ranks on {} hosts", setting,
              tuning.empty() ? "no" : "the", kind.ranks, kind.backend, kind.hosts);
    return tuning;
  } catch (const Error& error) {
    const std::string warning = fmt::format("{} is ignored: {}", setting, error.what());
    if (log::first_time(warning)) log::write_alert(warning);
    return {};
  }
}

}  // namespace

transport::PeerTable agree(bootstrap::Mesh& mesh, const gpu::Device& device, Settings& settings) {
  using transport::PeerInfo;
  bootstrap::Bytes mine = bootstrap::to_bytes(transport::describe_device(device, settings));
  each_shared_setting(settings, [&](const auto& field, const char* /*name*/) {
    const bootstrap::Bytes bytes = bootstrap::to_bytes(field);
    mine.insert(mine.end(), bytes.begin(), bytes.end());
  });

  const std::vector<bootstrap::Bytes> all = mesh.all_gather(mine);
  std::vector<PeerInfo> infos;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (all[rank].size() != mine.size()) {
      fail(Status::invalid_usage, "{} is not built as rank {} is: run the same release of Tutti on all",
           name_rank(rank, mesh.member(rank)), mesh.rank());
    }
    infos.push_back(bootstrap::from_bytes<PeerInfo>(std::span(all[rank]).first(sizeof(PeerInfo)), rank));
  }
  adopt(settings, all.front().data() + sizeof(PeerInfo), mesh.rank());
  return {mesh, std::move(infos)};
}

schedule::Tuning agree_on_tuning(bootstrap::Mesh& mesh, const transport::PeerTable& peer_table,
                                 const Settings& settings) {
  const schedule::JobKind kind{std::string(gpu::name_of(peer_table.info(0).vendor)), peer_table.size(),
                               static_cast<int>(peer_table.hosts().size())};
  const schedule::Tuning own = own_tuning(kind, settings.tune_file);
  const std::string mine = mesh.rank() == 0 ? schedule::format_tune_file({{kind, own}}) : "";
  const bootstrap::Bytes first = mesh.all_gather(std::as_bytes(std::span(mine))).front();
  schedule::Tuning agreed =
      schedule::parse_tune_file({reinterpret_cast<const char*>(first.data()), first.size()})[kind];
  if (agreed != own)
    log::alert("TUTTI_TUNE_FILE differs between rank {} and rank 0, whose switch points hold", mesh.rank());
  return agreed;
}

}  // namespace tutti::comm
