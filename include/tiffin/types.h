// The vocabulary that clients and nodes share, and every bound on it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <variant>

namespace tiffin {

inline constexpr std::size_t kMaxKeyBytes = 1024;
inline constexpr std::size_t kMaxNamespaceBytes = 255;
inline constexpr std::size_t kMaxBatchKeys = std::size_t{1} << 20;
inline constexpr std::size_t kMaxAtomicKeys = 4096;
inline constexpr std::size_t kMaxJobsInFlight = 1024;
inline constexpr unsigned kMaxReplicas = 8;
inline constexpr std::uint64_t kSlowestCopyBytesPerSecond = std::uint64_t{64} << 20;
inline constexpr std::chrono::hours kMaxTimeout{24 * 365};
inline constexpr std::chrono::hours kMaxSoftPinTtl{24 * 365};
inline constexpr std::chrono::hours kMaxLeaseTtl{1};
inline constexpr std::chrono::minutes kDefaultSoftPinTtl{30};

enum class Pin : std::uint8_t {
  kNone,
  kSoft,  // Evicted last, until its time to live ends.
  kHard,  // Never evicted.
};

// The two kinds have separate key spaces.
enum class KeyKind : std::uint8_t {
  kNamed,  // The caller's key; its value may be replaced.
  kBlock,  // Content-addressed: immutable, and may extend a parent block.
};

// Memory owned by the caller: `runs` stretches of `run_bytes`, each `stride` bytes after the last.
template <class Byte>
struct BasicRegion {
  Byte* data = nullptr;
  std::size_t run_bytes = 0;
  std::size_t runs = 1;
  std::ptrdiff_t stride = 0;

  std::size_t size() const { return run_bytes * runs; }
};
using Source = BasicRegion<const std::byte>;
using Target = BasicRegion<std::byte>;

template <class Range>
Source source_of(const Range& contiguous) {
  const auto bytes = std::as_bytes(std::span(contiguous));
  return {bytes.data(), bytes.size()};
}

template <class Range>
Target target_of(Range& contiguous) {
  const auto bytes = std::as_writable_bytes(std::span(contiguous));
  return {bytes.data(), bytes.size()};
}

// One axis of a tensor. The stride is in bytes.
struct Axis {
  std::size_t length;
  std::ptrdiff_t stride;
};

// Lets any client of the same node read under a lease.
enum class LeaseId : std::uint64_t { kNone = 0 };

struct ObjectInfo {
  std::string key;
  std::uint64_t size = 0;
  Pin pin = Pin::kNone;
};

// One copy of a value.
struct CopyInfo {
  std::string node;  // HOST:PORT. Empty if it does not listen on the network.
  std::uint64_t size = 0;
  Pin pin = Pin::kNone;
  bool in_memory = true;
};

// One node of a cluster. The figures are 0 if it did not answer.
struct NodeInfo {
  std::string address;
  std::string host;
  std::string release;
  std::string health;  // docs/cluster.md lists the words.
  std::uint64_t objects = 0;
  std::uint64_t memory_used_bytes = 0;
  std::uint64_t memory_capacity_bytes = 0;
  std::uint64_t disk_used_bytes = 0;
  std::uint64_t disk_capacity_bytes = 0;
  std::uint64_t hidden_objects = 0;
};

struct DrainProgress {
  std::uint64_t objects_left = 0;
  std::uint64_t objects_moved = 0;
  std::uint64_t bytes_moved = 0;
  std::string obstacle;  // Why the last pass moved nothing, if it did.
};

// The names are listed in docs/monitoring.md.
using Stats = std::map<std::string, std::variant<std::uint64_t, std::string>>;

}  // namespace tiffin
