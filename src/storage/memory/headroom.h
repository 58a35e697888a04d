// How much more memory this process can use before the kernel kills something.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

namespace tiffin::memory {

struct Headroom {
  std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max();
  std::string limit;   // The tightest limit, in words.
  std::string remedy;  // How to raise it.
};

// Reads the host's figures and those of every enclosing cgroup, v1 or v2. `root` is put before
// each path.
Headroom measure_headroom(const std::string& root = "");

}  // namespace tiffin::memory
