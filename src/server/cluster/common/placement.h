// Maps each key to its two directory nodes, which keep the records of where its replicas are. All
// releases must compute the same mapping.
//
// Keys are hashed into partitions, and a partition belongs to the two nodes that score highest for
// it (rendezvous hashing). A node that joins or leaves therefore affects only its own partitions.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "util/key.h"

namespace tiffin::cluster {

// A 128-bit hash of a key together with its namespace and kind.
struct Digest {
  bool operator==(const Digest&) const = default;
  struct Hash {
    std::size_t operator()(const Digest& digest) const noexcept { return digest.low; }
  };

  std::uint64_t high = 0;
  std::uint64_t low = 0;
};

Digest digest_of(const Scope& scope, std::string_view key);
std::vector<Digest> digests_of(const Scope& scope, std::span<const std::string_view> keys);

// A member's index in View::members.
using NodeIndex = std::uint16_t;
inline constexpr std::size_t kMaxMembers = 4096;

class Placement {
 public:
  static constexpr unsigned kPartitionBits = 20;
  using DirectoryNodes = std::array<NodeIndex, 2>;  // Equal in a cluster of one node.

  // `previous` only speeds up the computation. The result depends on `names` alone.
  explicit Placement(std::span<const std::string_view> names, const Placement* previous = nullptr);
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;
  ~Placement();

  // Thread-safe.
  DirectoryNodes directory_nodes(const Digest& digest) const {
    const std::uint32_t partition = partition_of(digest);
    const std::uint32_t entry =
        cache_ != nullptr ? cache_[partition].load(std::memory_order_relaxed) : 0;
    return entry != 0 ? std::bit_cast<DirectoryNodes>(entry)
                      : remember(partition, best_two(partition, {0, 0}, all_));
  }
  void prefetch(const Digest& digest) const {
    if (cache_ != nullptr) __builtin_prefetch(&cache_[partition_of(digest)]);
  }

 private:
  static constexpr std::size_t kPartitions = std::size_t{1} << kPartitionBits;
  static constexpr std::size_t kCacheBytes = kPartitions * sizeof(DirectoryNodes);
  // Scoring this many nodes is faster than a cache miss of the CPU.
  static constexpr std::size_t kMaxUncachedNodes = 8;

  static std::uint32_t partition_of(const Digest& digest) {
    return static_cast<std::uint32_t>(digest.high >> (64 - kPartitionBits));
  }
  void inherit(const Placement& previous);
  DirectoryNodes remember(std::uint32_t partition, DirectoryNodes nodes) const;
  DirectoryNodes best_two(std::uint32_t partition, DirectoryNodes best,
                          std::span<const NodeIndex> others) const;

  std::vector<std::uint64_t> seeds_;  // By node index.
  std::vector<NodeIndex> all_;
  // The nodes of each partition that was looked up, or 0. Null in a small cluster.
  std::atomic<std::uint32_t>* cache_ = nullptr;
  mutable std::atomic<std::size_t> cached_count_ = 0;
};

}  // namespace tiffin::cluster
