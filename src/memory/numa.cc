#include "memory/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

namespace tiffin::memory {

std::map<unsigned, std::uint64_t> measure_numa_nodes() {
  std::map<unsigned, std::uint64_t> nodes;
  std::error_code none;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/devices/system/node", none)) {
    std::ifstream file(entry.path() / "meminfo");
    std::map<std::string, std::uint64_t> kib;
    unsigned node = 0;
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

std::string describe(const std::map<unsigned, std::uint64_t>& numa_nodes) {
  std::string text;
  for (const auto& [node, bytes] : numa_nodes) {
    text += fmt::format("{}node {} has {} available", text.empty() ? "" : ", ", node,
                        format_size(bytes));
  }
  return text.empty() ? "the kernel shows no NUMA nodes" : text;
}

Status bind_to_numa_node(const Mapping& mapping, unsigned node) {
  const auto nodes = measure_numa_nodes();
  const auto chosen = nodes.find(node);
  if (chosen == nodes.end()) {
    return invalid("there is no NUMA node {} with memory: {}; choose another, or give none", node,
                   describe(nodes));
  }
  // Bound memory cannot spill over: the kernel would kill a process instead.
  if (chosen->second < mapping.size()) {
    return invalid("NUMA node {} cannot hold {}: {}; ask for less memory, or choose another node",
                   node, format_size(mapping.size()), describe(nodes));
  }
  constexpr unsigned kWordBits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask((node / kWordBits) + 1);
  mask.back() = 1UL << (node % kWordBits);
  // The kernel reads one bit fewer than it is told.
  if (::syscall(SYS_mbind, mapping.data(), mapping.size(), long{MPOL_BIND}, mask.data(),
                (mask.size() * kWordBits) + 1, 0L) == 0) {
    return {};
  }
  const bool outside_cpuset = errno == EINVAL;
  Error error = errno_error(fmt::format("bind memory to NUMA node {}", node));
  error.message += outside_cpuset ? "; choose a node that the process's cpuset.mems allows"
                                  : "; allow mbind, which in a container takes CAP_SYS_NICE";
  return error;
}

}  // namespace tiffin::memory
