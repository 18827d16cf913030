// The values of the settings that take one of a few words.
#pragma once

namespace tutti {

// settings_table.hpp spells the values of each enum in this order.
enum class BackendChoice { automatic, cpu, cuda, hip };
// `nvls` is no algorithm of its own. It lets the direct and the hierarchical ones use multicast.
enum class AlgorithmChoice { automatic, direct, ring, tree, hierarchical, nvls };
enum class ProtocolChoice { automatic, low_latency, simple };
enum class NvlsChoice { never, with_sums, without_sums };
enum class WaitChoice { automatic, spin, stream };
enum class CtaPolicy { standard, efficiency, zero, automatic };
enum class GpuDirectLevel { never, one_switch, switches, numa_node, always, automatic };
enum class PeerLevel { never, fabric, one_switch, switches, numa_node, always, automatic };

}  // namespace tutti
