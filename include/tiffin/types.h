// The basic types that clients and nodes share, and the limits on keys, batches and timeouts.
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

// How strongly a value is protected from eviction.
enum class Pin : std::uint8_t {
  kNone,
  kSoft,  // Evicted last, until its time to live ends.
  kHard,  // Never evicted.
};

// Each kind has its own keys: equal bytes under different kinds name different objects.
enum class KeyKind : std::uint8_t {
  kNamed,  // A key that the caller chooses. Its value may be replaced.
  kBlock,  // A content-addressed key. Its value is immutable and may have a parent block.
};

// A strided region of the caller's memory: `runs` contiguous runs of `run_bytes` bytes, each
// starting `stride` bytes after the start of the previous one.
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

// Returns a region that refers to a contiguous range, such as a vector. Nothing is copied.
template <class Range>
Source source_of(const Range& contiguous) {
  const auto bytes = std::as_bytes(std::span(contiguous));
  return {bytes.data(), bytes.size()};
}

// Like source_of(), for memory that a call writes to.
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

// Identifies a lease. Any client of the same node can pass it to a read.
enum class LeaseId : std::uint64_t { kNone = 0 };

struct ObjectInfo {
  std::string key;
  std::uint64_t size = 0;
  Pin pin = Pin::kNone;
  std::string space = {};  // The name of its namespace. Only Client::list_nested() sets it.
};

// One replica of a value.
struct CopyInfo {
  std::string node;  // HOST:PORT, or empty if the node does not listen on the network.
  std::uint64_t size = 0;
  Pin pin = Pin::kNone;
  bool in_memory = true;
};

// One node of a cluster. The counts are 0 if the node did not respond.
struct NodeInfo {
  std::string address;
  std::string host;
  std::string release;
  std::string health;  // docs/operations/cluster.md lists the possible values.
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
  std::string obstacle;  // Why the last pass moved nothing; otherwise empty.
};

// A node's statistics by name. docs/reference/metrics.md lists the names.
using Stats = std::map<std::string, std::variant<std::uint64_t, std::string>>;

}  // namespace tiffin
