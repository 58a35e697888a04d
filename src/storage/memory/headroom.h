// Measures how much more memory this process can use before the kernel's OOM killer acts.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <limits>
#include <string>

namespace tiffin::memory {

struct Headroom {
  std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max();
  std::string limit;   // Describes the tightest limit, for an error message.
  std::string remedy;  // How to raise it.
};

// Considers the host and every enclosing cgroup, v1 or v2. `root` is prepended to each path.
Headroom measure_headroom(const std::string& root = "");

// Whether the process may have a memory limit that this one does not share. Shared memory counts
// against the limit of whichever process touches it first. A `pid` of 0 is in another container.
bool has_other_memory_limit(pid_t pid, const std::string& root = "");

}  // namespace tiffin::memory
