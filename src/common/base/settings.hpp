// A snapshot of every setting.
#pragma once

#include <cstdint>
#include <string>

namespace tutti {

enum class BackendChoice { automatic, cpu, cuda, hip };
enum class AlgorithmChoice { automatic, direct, ring, tree, hierarchical };
enum class ProtocolChoice { automatic, low_latency, simple };
enum class WaitChoice { automatic, spin, stream };

struct Settings {
  BackendChoice backend = BackendChoice::automatic;       // BACKEND
  AlgorithmChoice algorithm = AlgorithmChoice::automatic; // ALGO
  ProtocolChoice protocol = ProtocolChoice::automatic;    // PROTO
  WaitChoice wait = WaitChoice::automatic;                // WAIT
  bool zero_copy = true;                                  // ZERO_COPY
  bool reproducible = false;                              // REPRODUCIBLE
  bool graph_mixing = true;                               // GRAPH_MIXING_SUPPORT
  bool fine_grain = true;                                 // FINE_GRAIN
  bool p2p_disable = false;                               // P2P_DISABLE
  bool shm_disable = false;                               // SHM_DISABLE
  std::int64_t buffer_bytes = 0;       // BUFFSIZE; 0 chooses
  std::int64_t one_shot_bytes = -1;    // ONE_SHOT_BYTES; -1 chooses
  std::int64_t min_channels = 0;       // MIN_NCHANNELS or MIN_CTAS; 0 chooses
  std::int64_t max_channels = 0;       // MAX_NCHANNELS or MAX_CTAS; 0 chooses
  std::int64_t first_flag = 0;         // FIRST_FLAG: where sequence numbers start, to test their wrap
  std::int64_t cpu_block_threads = 1;  // CPU_BLOCK_THREADS
  double init_timeout = 600;           // INIT_TIMEOUT, seconds
  double peer_timeout = 60;            // PEER_TIMEOUT
  double timeout = 0;                  // TIMEOUT; 0 is none
  std::string socket_ifname;           // SOCKET_IFNAME
  std::string socket_family;           // SOCKET_FAMILY: empty, "AF_INET" or "AF_INET6"
  std::string comm_id;                 // COMM_ID
  std::string secret;                  // SECRET
  std::string host_id;                 // HOSTID

  // Reads the environment and the configuration files, and sets up the log. Only a caller's thread may.
  static Settings read();
};

}  // namespace tutti
