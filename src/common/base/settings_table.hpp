// Every setting. This table makes the Settings struct, the parser, the report and docs/settings.md.
//
// An entry is X(type, field, default, syntax, names, help). The syntaxes are in setting_syntax.hpp.
//   own("X")        answers to TUTTI_X.
//   nccl("X", "Y")  answers to TUTTI_X, NCCL_X and RCCL_X, and to the same for Y, which is optional.
//   theirs("X")     answers to NCCL_X and RCCL_X, where TUTTI_X is another setting.
// After a change, `cmake --build build --target settings_page` rewrites the page.
#pragma once

// clang-format off
#define TUTTI_SETTINGS(X)                                                                                    \
  X(BackendChoice, backend, BackendChoice::automatic, Word<BackendChoice>("auto|cpu|cuda|hip"),              \
    own("BACKEND"), "The back end. `auto` falls back to CPU ranks where there is no GPU.")                   \
  X(bool, reproducible, false, Switch(),                                                                     \
    own("REPRODUCIBLE"), "Reduce in rank order, so that the bits depend on nothing but the inputs.")         \
  X(double, init_timeout, 600, Seconds(0.001),                                                               \
    own("INIT_TIMEOUT"), "How long init waits for the other ranks.")                                         \
  X(double, peer_timeout, 60, Seconds(0.001),                                                                \
    own("PEER_TIMEOUT"), "How long a peer may stay silent while a call needs it.")                           \
  X(double, timeout, 0, Seconds(0),                                                                          \
    own("TIMEOUT"), "How long a call waits for a live peer. 0 is without limit.")                            \
  X(double, stall_report, 60, Seconds(0),                                                                    \
    own("STALL_REPORT"), "How long a call waits before it reports who is missing. 0 is never.")              \
                                                                                                             \
  X(log::Level, debug, log::Level::none, Word<log::Level>("NONE|VERSION|WARN|INFO|TRACE"),                   \
    nccl("DEBUG"), "How much is logged. `TRACE` is the same as `INFO`.")                                     \
  X(log::Subsystems, debug_subsystems, log::kSetupSubsystems, SubsystemList(),                               \
    nccl("DEBUG_SUBSYS"), "What logs at `INFO`. Unknown names are ignored.")                                 \
  X(std::string, debug_file, "", Text("path"),                                                               \
    nccl("DEBUG_FILE"), "A file to overwrite with the log, in place of stdout. `%h` is the host name and "   \
                        "`%p` the process id.")                                                              \
  X(std::string, trace, "", Text("folder"),                                                                  \
    own("TRACE"), "Record the times of every call there, for `tutti trace`.")                                \
  X(std::string, failure_folder, "", Text("folder, or `none`"),                                              \
    own("FAILURE_FOLDER"), "Where a rank that fails writes its last calls, in place of `/tmp/tutti-UID`.")   \
  X(std::string, profiler_plugin, "", Text("file or suffix, or `none`"),                                     \
    nccl("PROFILER_PLUGIN"), "The profiler plug-in, in place of `libnccl-profiler.so`.")                     \
                                                                                                             \
  X(Hint<AlgorithmChoice>, algorithm, {},                                                                    \
    HintList<AlgorithmChoice>("Direct|Ring|Tree|Hierarchical|NVLS",                                          \
                              "CollNet|CollNetDirect|CollNetChain|NVLSTree|PAT"),                            \
    nccl("ALGO"), "The algorithms to choose from.")                                                          \
  X(Hint<ProtocolChoice>, protocol, {}, HintList<ProtocolChoice>("LL|Simple", "LL128"),                      \
    nccl("PROTO"), "The protocols to choose from.")                                                          \
  X(NvlsChoice, nvls, NvlsChoice::without_sums, Word<NvlsChoice>("0|1|2"),                                   \
    nccl("NVLS_ENABLE"), "Whether an NVSwitch multicasts. With 1 it also sums, in an order that may vary.")  \
  X(std::int64_t, buffer_bytes, 0, Bytes(0, kGiB),                                                           \
    nccl("BUFFSIZE"), "The buffer between two ranks, for each channel. 0 chooses.")                          \
  X(std::int64_t, one_shot_bytes, -1, Bytes(-1, kGiB),                                                       \
    own("ONE_SHOT_BYTES"), "The largest message that is pushed to all peers in one hop. -1 chooses.")        \
  X(std::string, tune_file, "", Text("path"),                                                                \
    own("TUNE_FILE"), "Switch points that `tutti tune` has measured. Rank 0's hold on all ranks.")           \
  X(std::string, tuner_plugin, "", Text("file or suffix, or `none`"),                                        \
    nccl("TUNER_PLUGIN"), "The tuner plug-in, in place of `libnccl-tuner.so`. Rank 0's holds on all ranks.") \
  X(std::int64_t, min_channels, 0, Integer(0, 1024),                                                         \
    nccl("MIN_NCHANNELS", "MIN_CTAS"), "The fewest channels (GPU blocks) for a call. 0 chooses.")            \
  X(std::int64_t, max_channels, 0, Integer(0, 1024),                                                         \
    nccl("MAX_NCHANNELS", "MAX_CTAS"), "The most channels (GPU blocks) for a call. 0 chooses.")              \
  X(CtaPolicy, cta_policy, CtaPolicy::automatic, PolicyFlags(),                                              \
    nccl("CTA_POLICY"), "With `ZERO`, calls that only move data launch no kernel. `auto` leaves it to "      \
                        "`config.CTAPolicy`.")                                                               \
  X(bool, zero_copy, true, Switch(),                                                                         \
    own("ZERO_COPY"), "Let peers use each other's buffers directly where they can reach them.")              \
  X(std::int64_t, auto_register_bytes, 8L << 30, Bytes(0, kUnbounded),                                       \
    own("AUTO_REGISTER_BYTES"), "The most exportable memory of a process that its peers map without "        \
                                "`ncclCommRegister`. 0 turns that off.")                                     \
  X(std::int64_t, device_api_version, 0, Integer(0, 22809),                                                  \
    own("DEVICE_API_VERSION"), "The release of NCCL 2.28 that a program was built with, such as 22803, "     \
                               "since its `ncclDevCommCreate` does not say. 0 assumes 2.28.7 or later.")     \
  X(WaitChoice, wait, WaitChoice::automatic, Word<WaitChoice>("auto|spin|stream"),                           \
    own("WAIT"), "Whether a GPU waits for peers in the kernel or in the stream. `auto` takes the stream "    \
                 "when processes share a GPU.")                                                              \
  X(bool, graph_mixing, true, Switch(),                                                                      \
    nccl("GRAPH_MIXING_SUPPORT"), "Keep captured and plain calls on one communicator in order.")             \
                                                                                                             \
  X(bool, p2p_disable, false, Switch(),                                                                      \
    nccl("P2P_DISABLE"), "Use no direct access between GPUs, nor between ranks that share one.")             \
  X(PeerLevel, p2p_level, PeerLevel::automatic, PeerDistanceLevel(),                                         \
    nccl("P2P_LEVEL"), "The greatest distance between two GPUs that access each other's memory.")            \
  X(bool, shm_disable, false, Switch(),                                                                      \
    nccl("SHM_DISABLE"), "Use no shared host memory between ranks.")                                         \
  X(std::int64_t, shm_locality, 2, Integer(1, 2),                                                            \
    nccl("SHM_LOCALITY"), "Put a shared-memory buffer with the sender (1) or the receiver (2).")             \
  X(bool, shm_use_memcpy, false, Switch(),                                                                   \
    nccl("SHM_USE_CUDA_MEMCPY"), "Move shared-memory data with the copy engines.")                           \
  X(std::int64_t, shm_memcpy_mode, 1, Integer(1, 3),                                                         \
    nccl("SHM_MEMCPY_MODE"), "Use the copy engines of the sender (1), the receiver (2) or both (3).")        \
  X(std::string, topo_file, "", Text("path"),                                                                \
    own("TOPO_FILE"), "XML that describes this host: hwloc's replaces it, and NCCL's regroups it.")          \
  X(std::string, site_topo_file, "", Text("path"),                                                           \
    theirs("TOPO_FILE"), "The same where `TUTTI_TOPO_FILE` is not set. A bad file gets only a warning.")     \
                                                                                                             \
  X(bool, fine_grain, true, Switch(),                                                                        \
    own("FINE_GRAIN"), "On AMD, use fine-grain memory for what a peer writes while a kernel polls it.")      \
  X(bool, pinning, true, Switch(),                                                                           \
    own("PINNING"), "Pin the host pool's memory. 0 gives pageable memory.")                                  \
  X(std::int64_t, pinned_budget, 0, Bytes(0, kUnbounded),                                                    \
    own("PINNED_BUDGET"), "The most that the host pool holds. 0 is its ranks' share of the available "       \
                          "memory, among the host's ranks.")                                                 \
  X(std::int64_t, pinned_block, 256 << 20, Bytes(1, kUnbounded),                                             \
    own("PINNED_BLOCK"), "The most that the host pool grows at a time, unless one request needs more.")      \
                                                                                                             \
  X(std::string, comm_id, "", Text("`host:port` or `[IPv6]:port`"),                                          \
    nccl("COMM_ID"), "Where ranks meet, so that each can derive the unique id by itself.")                   \
  X(std::string, secret, "", Secret(),                                                                       \
    own("SECRET"), "What ranks that meet through `NCCL_COMM_ID` prove to each other.")                       \
  X(std::string, psk, "", Secret(),                                                                          \
    own("PSK"), "Encrypt TCP with this key of 32 bytes or more, unless `ncclSetEncryption` has set one.")    \
  X(std::string, host_id, "", Text("text"),                                                                  \
    nccl("HOSTID"), "This host's identity. Ranks with different ones use the network.")                      \
  X(std::string, net, "", Text("`IB`, `Socket` or a plug-in's name"),                                        \
    nccl("NET"), "The network. It is an error if `IB` is missing, and a warning if the plug-in is.")         \
  X(std::string, net_plugin, "", Text("list of files or suffixes, or `none`"),                               \
    nccl("NET_PLUGIN"), "The network plug-ins to try, in place of `libnccl-net.so`.")                        \
  X(std::string, socket_ifname, "", Text("list of name prefixes"),                                           \
    nccl("SOCKET_IFNAME"), "The interfaces to use. A leading `^` excludes, `=` takes exact names and `^=` "  \
                           "does both.")                                                                     \
  X(std::string, socket_family, "", Word<std::string>("AF_INET|AF_INET6"),                                   \
    nccl("SOCKET_FAMILY"), "Use only IPv4 or only IPv6.")                                                    \
  X(PortRange, port_range, {}, Ports(),                                                                      \
    own("PORT_RANGE"), "The TCP ports that listeners may take. Without it they take any that is free.")      \
  X(std::int64_t, sockets_per_peer, 0, Integer(0, 64),                                                       \
    nccl("NSOCKS_PERTHREAD"), "The TCP sockets that carry data to one peer. 0 chooses.")                     \
  X(std::int64_t, socket_threads, -1, Integer(-1, 16),                                                       \
    nccl("SOCKET_NTHREADS"), "The most threads that copy for TCP beside the proxy. -1 takes spare cores.")   \
  X(std::int64_t, cross_nic, 2, Integer(0, 2),                                                               \
    nccl("CROSS_NIC"), "A receiver takes its sender's rail always (0), never (1) or if it is near (2).")     \
  X(GpuDirectLevel, net_gdr_level, GpuDirectLevel::automatic, DistanceLevel(),                               \
    nccl("NET_GDR_LEVEL"), "The greatest distance between a GPU and a NIC that use GPUDirect RDMA.")         \
  X(std::int64_t, net_gdr_read, -1, Integer(-1, 1),                                                          \
    nccl("NET_GDR_READ"), "Use GPUDirect RDMA for sending too. -1 chooses.")                                 \
  X(std::int64_t, gdr_bytes, 192 << 20, Bytes(0, kUnbounded),                                                \
    own("GDR_BYTES"), "A communicator's GPU memory for GPUDirect RDMA. Relays take up to as much again.")    \
  X(bool, pxn_disable, false, Switch(),                                                                      \
    nccl("PXN_DISABLE"), "Relay no send through the GPU that is on its receiver's rail.")                    \
  X(std::int64_t, p2p_pxn_level, 2, Integer(0, 2),                                                           \
    nccl("P2P_PXN_LEVEL"), "0 is the same as `NCCL_PXN_DISABLE=1`. Both 1 and 2 allow relays.")              \
  X(bool, dmabuf_enable, true, Switch(),                                                                     \
    nccl("DMABUF_ENABLE"), "Register GPU memory with a NIC through dma-buf where possible.")                 \
  X(bool, gdr_flush_disable, false, Switch(),                                                                \
    nccl("GDR_FLUSH_DISABLE"), "Skip the read that makes received data visible to the GPU.")                 \
                                                                                                             \
  X(bool, ib_disable, false, Switch(),                                                                       \
    nccl("IB_DISABLE"), "Use TCP in place of InfiniBand and RoCE.")                                          \
  X(std::string, ib_hca, "", Text("list of `name[:port]`"),                                                  \
    nccl("IB_HCA"), "The verbs devices to use, with `^` and `=` as for interfaces.")                         \
  X(std::int64_t, ib_gid_index, -1, Integer(-1, 255),                                                        \
    nccl("IB_GID_INDEX"), "The GID on RoCE. -1 chooses by the next three settings.")                         \
  X(std::int64_t, ib_roce_version, 2, Integer(1, 2),                                                         \
    nccl("IB_ROCE_VERSION_NUM"), "The RoCE version of the chosen GID.")                                      \
  X(std::string, ib_addr_family, "AF_INET", Word<std::string>("AF_INET|AF_INET6"),                           \
    nccl("IB_ADDR_FAMILY"), "The address family of the chosen GID.")                                         \
  X(std::string, ib_addr_range, "", Text("`address/bits`"),                                                  \
    nccl("IB_ADDR_RANGE"), "The subnet of the chosen GID.")                                                  \
  X(std::int64_t, ib_timeout, 20, Integer(0, 31),                                                            \
    nccl("IB_TIMEOUT"), "One try lasts 4.096 microseconds times 2 to this power. 0 is without limit.")       \
  X(std::int64_t, ib_retry_count, 7, Integer(0, 7),                                                          \
    nccl("IB_RETRY_CNT"), "How often a packet is sent again.")                                               \
  X(std::int64_t, ib_service_level, 0, Integer(0, 15),                                                       \
    nccl("IB_SL"), "The service level.")                                                                     \
  X(std::int64_t, ib_traffic_class, 0, Integer(0, 255),                                                      \
    nccl("IB_TC"), "The traffic class on RoCE.")                                                             \
  X(std::int64_t, ib_fifo_traffic_class, -1, Integer(-1, 255),                                               \
    nccl("IB_FIFO_TC"), "The traffic class of control messages. -1 is that of data.")                        \
  X(std::int64_t, ib_pkey_index, 0, Integer(0, 65535),                                                       \
    nccl("IB_PKEY"), "The index of the partition key.")                                                      \
  X(std::int64_t, ib_qps_per_connection, 1, Integer(1, 128),                                                 \
    nccl("IB_QPS_PER_CONNECTION"), "The queue pairs between two ranks, for each channel.")                   \
  X(bool, ib_split_data_on_qps, false, Switch(),                                                             \
    nccl("IB_SPLIT_DATA_ON_QPS"), "Spread each message over the queue pairs, in place of taking turns.")     \
  X(std::int64_t, ib_relaxed_ordering, 2, Integer(0, 2),                                                     \
    nccl("IB_PCI_RELAXED_ORDERING"), "Relaxed PCIe ordering: never (0), or if available (1 and 2).")         \
  X(bool, ib_use_inline, true, Switch(),                                                                     \
    nccl("IB_USE_INLINE"), "Put control messages inside their work requests, where the NIC can.")            \
  X(bool, ib_ece_enable, true, Switch(),                                                                     \
    nccl("IB_ECE_ENABLE"), "Negotiate enhanced connection establishment.")                                   \
  X(bool, ib_return_async_events, true, Switch(),                                                            \
    nccl("IB_RETURN_ASYNC_EVENTS"), "Act on a fatal event of a verbs device, and not only log it.")

// The tests use these to reach rare states. They are read like the others, but nothing lists them.
#define TUTTI_TEST_SETTINGS(X)                                                                               \
  X(std::int64_t, first_flag, 0, Integer(0, kUnbounded),                                                     \
    own("FIRST_FLAG"), "Where sequence numbers start, to reach their wrap.")                                 \
  X(std::int64_t, cpu_channels, 0, Integer(0, 64),                                                           \
    own("CPU_CHANNELS"), "CPU ranks plan their calls as a GPU with this many channels would.")               \
  X(std::int64_t, staging_bytes, 0, Bytes(0, kGiB),                                                          \
    own("STAGING_BYTES"), "The size of the copy engines' slots. CPU ranks then obey the policy ZERO too.")   \
  X(std::int64_t, cpu_block_threads, 1, Integer(1, 1024),                                                    \
    own("CPU_BLOCK_THREADS"), "The threads that run one block on a CPU rank.")
// clang-format on
