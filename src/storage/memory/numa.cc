#include "storage/memory/numa.h"

#include <numa.h>
#include <numaif.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>

namespace tiffin::memory {
namespace {

// MPOL_PREFERRED_MANY, from Linux 5.15; libnuma before 2.0.15 lacks the name.
constexpr int kPreferredMany = 5;

constexpr const char* kAllowPlacement = "; allow mbind, which in a container takes CAP_SYS_NICE";

struct FreeBitmask {
  void operator()(bitmask* mask) const { ::numa_bitmask_free(mask); }
};
using Bitmask = std::unique_ptr<bitmask, FreeBitmask>;

bool is_set(const Bitmask& mask, unsigned bit) {
  return ::numa_bitmask_isbitset(mask.get(), bit) != 0;
}

// Leaves the cause of a failure in errno. numa_tonode_memory() would print it and return nothing.
bool set_policy(std::span<std::byte> range, int policy, unsigned node) {
  const Bitmask nodes(::numa_bitmask_alloc(node + 1));
  ::numa_bitmask_setbit(nodes.get(), node);
  // mbind() reads one bit fewer than its `maxnode` argument.
  return ::mbind(range.data(), range.size(), policy, nodes->maskp, nodes->size + 1, 0) == 0;
}

Error placement_error(std::string_view action) {
  Error error = errno_error(action);
  error.message += kAllowPlacement;
  return error;
}

Bitmask all_cpus_of(NumaNodeId node) {
  Bitmask cpus(::numa_allocate_cpumask());
  if (::numa_node_to_cpus(node, cpus.get()) != 0) ::numa_bitmask_clearall(cpus.get());
  return cpus;
}

class HostNuma final : public NumaSystem {
 public:
  Result<AvailableMemory> nodes_for(std::uint64_t arena_bytes) const override {
    AvailableMemory nodes = measure_numa_nodes();
    if (nodes.size() <= 1) return nodes;
    if (arena_bytes < kMinDividedArenaBytes) return AvailableMemory();
    int policy = MPOL_DEFAULT;
    Bitmask allowed(::numa_allocate_nodemask());
    if (::get_mempolicy(&policy, allowed->maskp, allowed->size + 1, nullptr, 0) != 0) {
      return placement_error("place memory on NUMA nodes");
    }
    // An explicit memory policy of the process is respected. The exception is interleaving, which
    // would put the first page of every huge page on the same node; its nodes get segments instead.
    if (policy != MPOL_DEFAULT && policy != MPOL_INTERLEAVE) return AvailableMemory();
    if (policy == MPOL_DEFAULT) allowed.reset(::numa_get_mems_allowed());
    // A node without CPUs is slow memory, such as CXL, or a GPU's own memory.
    std::erase_if(nodes, [&](const auto& node) {
      return !is_set(allowed, node.first) ||
             ::numa_bitmask_weight(all_cpus_of(node.first).get()) == 0;
    });
    return nodes;
  }

  std::vector<unsigned> cpus_of(NumaNodeId node) const override {
    std::vector<unsigned> cpus;
    if (::numa_available() < 0 || ::numa_max_node() == 0) return cpus;
    const Bitmask usable(::numa_allocate_cpumask());
    if (::numa_sched_getaffinity(0, usable.get()) < 0) return cpus;
    const Bitmask on_node = all_cpus_of(node);
    for (unsigned cpu = 0; cpu < usable->size; ++cpu) {
      if (is_set(usable, cpu) && is_set(on_node, cpu)) cpus.push_back(cpu);
    }
    return cpus;
  }

  int distance(NumaNodeId from, NumaNodeId to) const override { return ::numa_distance(from, to); }

  // MPOL_PREFERRED_MANY makes the kernel reclaim the node's page cache once it has to use another
  // node. MPOL_PREFERRED leaves the page cache alone while any node has free pages.
  Status prefer(std::span<std::byte> range, NumaNodeId node) const override {
    if (set_policy(range, kPreferredMany, node) || set_policy(range, MPOL_PREFERRED, node))
      return {};
    return placement_error(fmt::format("place memory on NUMA node {}", node));
  }

  NumaNodeId node_of(std::byte* page) const override {
    int node = 0;
    const bool known = ::get_mempolicy(&node, nullptr, 0, page, MPOL_F_NODE | MPOL_F_ADDR) == 0;
    return known ? static_cast<NumaNodeId>(node) : kAnyNumaNode;
  }
};

}  // namespace

const NumaSystem& host_numa() {
  // Never destroyed, because a node's threads may still run while the process exits.
  static const HostNuma* const host = new HostNuma();
  return *host;
}

// libnuma reports only free memory, of which a host with a large page cache has little.
AvailableMemory measure_numa_nodes() {
  AvailableMemory nodes;
  std::error_code none;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/devices/system/node", none)) {
    std::ifstream file(entry.path() / "meminfo");
    std::map<std::string, std::uint64_t> kib;
    NumaNodeId node = 0;
    for (std::string line, name; std::getline(file, line);) {
      std::istringstream fields(line);  // "Node 0 MemFree: 1024 kB"
      if (fields >> name >> node >> name) fields >> kib[name];
    }
    if (kib["MemTotal:"] == 0) continue;
    nodes[node] = kKiB * (kib["MemFree:"] + kib["Active(file):"] + kib["Inactive(file):"] +
                          kib["SReclaimable:"]);
  }
  return nodes;
}

std::string describe(const AvailableMemory& numa_nodes) {
  std::string text;
  for (const auto& [node, bytes] : numa_nodes) {
    text += fmt::format("{}node {} has {} available", text.empty() ? "" : ", ", node,
                        format_size(bytes));
  }
  return text.empty() ? "the kernel shows no NUMA nodes" : text;
}

Status bind_to_numa_node(const Mapping& mapping, unsigned node) {
  const AvailableMemory nodes = measure_numa_nodes();
  const auto chosen = node < kAnyNumaNode ? nodes.find(static_cast<NumaNodeId>(node)) : nodes.end();
  if (chosen == nodes.end()) {
    return invalid("there is no NUMA node {} with memory: {}; choose another, or give none", node,
                   describe(nodes));
  }
  // Bound memory cannot spill over: the kernel would kill a process instead.
  if (chosen->second < mapping.size()) {
    return invalid("NUMA node {} cannot hold {}: {}; ask for less memory, or choose another node",
                   node, format_size(mapping.size()), describe(nodes));
  }
  if (set_policy({mapping.data(), mapping.size()}, MPOL_BIND, node)) return {};
  const bool outside_cpuset = errno == EINVAL;
  Error error = errno_error(fmt::format("bind memory to NUMA node {}", node));
  error.message +=
      outside_cpuset ? "; choose a node that the process's cpuset.mems allows" : kAllowPlacement;
  return error;
}

}  // namespace tiffin::memory
