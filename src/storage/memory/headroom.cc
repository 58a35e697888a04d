#include "storage/memory/headroom.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::memory {
namespace {

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "memory.current", ""};

std::optional<std::uint64_t> read_number(const std::string& path) {
  std::uint64_t number = 0;
  if (std::ifstream(path) >> number) return number;
  return std::nullopt;
}

// Reads one field from a file of "name number" lines.
std::optional<std::uint64_t> read_field(const std::string& path, const std::string& wanted) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string name;
    std::uint64_t number = 0;
    if (std::istringstream(line) >> name >> number && name == wanted) return number;
  }
  return std::nullopt;
}

void apply_cgroup(const std::string& folder, const CgroupFiles& files, Headroom& tightest) {
  const std::optional<std::uint64_t> limit = read_number(folder + "/" + files.limit);
  if (!limit) return;
  std::uint64_t used = read_number(folder + "/" + files.usage).value_or(0);
  // The kernel reclaims the page cache before it kills a process.
  for (const char* cache : {"active_file", "inactive_file"}) {
    const std::string field = std::string(files.stat_prefix) + cache;
    used -= std::min(used, read_field(folder + "/memory.stat", field).value_or(0));
  }
  const std::uint64_t left = *limit - std::min(*limit, used);
  if (left >= tightest.bytes) return;
  tightest = {left,
              fmt::format("the cgroup limit of {} in {}/{} leaves {}", format_size(*limit),
                          printable(folder), files.limit, format_size(left)),
              "raise the container's memory limit"};
}

using Cgroups = std::vector<std::pair<std::string, const CgroupFiles*>>;

// Returns the folders of the memory cgroups that enclose a process, innermost first.
Cgroups cgroups_of(std::string_view process, const std::string& root) {
  Cgroups cgroups;
  std::ifstream memberships(fmt::format("{}/proc/{}/cgroup", root, process));
  for (std::string line; std::getline(memberships, line);) {
    std::istringstream fields(line);
    std::string controllers;
    std::string path;
    fields.ignore(16, ':');
    if (!std::getline(fields, controllers, ':') || !std::getline(fields, path)) continue;
    const bool version1 = ("," + controllers + ",").find(",memory,") != std::string::npos;
    if (!version1 && !controllers.empty()) continue;
    const CgroupFiles& files = version1 ? kVersion1 : kVersion2;
    // In a container the deeper folders may be absent, and the mount's root is its own cgroup.
    for (path += path.ends_with('/') ? "" : "/"; path.find('/') != std::string::npos;) {
      path.resize(path.rfind('/'));
      cgroups.emplace_back(fmt::format("{}{}{}", root, files.mount, path), &files);
    }
  }
  return cgroups;
}

}  // namespace

Headroom measure_headroom(const std::string& root) {
  Headroom tightest;
  if (const auto kib = read_field(root + "/proc/meminfo", "MemAvailable:")) {
    tightest = {*kib * kKiB, fmt::format("the host has {} available", format_size(*kib * kKiB)),
                "free memory on the host"};
  }
  for (const auto& [folder, files] : cgroups_of("self", root))
    apply_cgroup(folder, *files, tightest);
  return tightest;
}

bool has_other_memory_limit(pid_t pid, const std::string& root) {
  // Version 1 writes "no limit" as a number close to 2^63.
  constexpr std::uint64_t kNoLimit = std::uint64_t{1} << 62U;
  if (pid == 0) return true;
  const Cgroups own = cgroups_of("self", root);
  return std::ranges::any_of(cgroups_of(std::to_string(pid), root), [&](const auto& cgroup) {
    return std::ranges::count(own, cgroup) == 0 &&
           read_number(cgroup.first + "/" + cgroup.second->limit).value_or(kNoLimit) < kNoLimit;
  });
}

}  // namespace tiffin::memory
