// A fake NumaSystem with any number of NUMA nodes. It does not really place memory.
#pragma once

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <set>

#include "storage/memory/numa.h"

namespace tiffin::test {

class FakeNuma final : public memory::NumaSystem {
 public:
  explicit FakeNuma(memory::AvailableMemory nodes) : nodes_(std::move(nodes)) {}

  Result<memory::AvailableMemory> nodes_for(std::uint64_t /*arena_bytes*/) const override {
    return nodes_;
  }

  std::vector<unsigned> cpus_of(NumaNodeId node) const override {
    return cpu_of_node.contains(node) ? std::vector{cpu_of_node.at(node)} : std::vector<unsigned>();
  }

  // The nodes lie on a line, in the order of their numbers.
  int distance(NumaNodeId from, NumaNodeId to) const override { return std::abs(from - to); }

  Status prefer(std::span<std::byte> range, NumaNodeId node) const override {
    if (node == refused_node) return fail(Code::kUnavailable, "mbind is not permitted");
    const std::scoped_lock lock(mutex_);
    ranges_[node] = range;
    return {};
  }

  // Only the prefault threads call this, so it also records their CPUs and niceness.
  NumaNodeId node_of(std::byte* page) const override {
    const std::scoped_lock lock(mutex_);
    for (const auto& [node, range] : ranges_) {
      if (page < range.data() || page >= range.data() + range.size()) continue;
      threads_[node].cpus.insert(static_cast<unsigned>(::sched_getcpu()));
      threads_[node].niceness.insert(::getpriority(PRIO_PROCESS, static_cast<id_t>(::gettid())));
      return node == full_node ? nodes_.begin()->first : node;
    }
    return kAnyNumaNode;
  }

  struct PrefaultThreads {
    std::set<unsigned> cpus;
    std::set<int> niceness;
  };

  PrefaultThreads threads_on(NumaNodeId node) const {
    const std::scoped_lock lock(mutex_);
    return threads_[node];
  }

  std::span<std::byte> range_on(NumaNodeId node) const {
    const std::scoped_lock lock(mutex_);
    return ranges_[node];
  }

  // Set these before the arena is created.
  std::map<NumaNodeId, unsigned> cpu_of_node;
  NumaNodeId refused_node = kAnyNumaNode;
  NumaNodeId full_node = kAnyNumaNode;  // Its pages come from the first node.

 private:
  memory::AvailableMemory nodes_;
  mutable std::mutex mutex_;
  mutable std::map<NumaNodeId, std::span<std::byte>> ranges_;
  mutable std::map<NumaNodeId, PrefaultThreads> threads_;
};

}  // namespace tiffin::test
