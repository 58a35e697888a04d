// The counters that a client keeps of its own reads and calls, since local reads bypass the node.
//
// They are stored in the ReaderTable, and the enums' values are sent over the network. So any
// change here needs a new wire::kProtocolVersion.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "tiffin/result.h"

namespace tiffin::shm {

// The result of looking up a key. A token that needs several blocks gets their highest value.
enum class LookupResult : std::uint8_t {
  kMemory,
  kDisk,
  kRemote,  // A hit on another node.
  kObjectStore,
  kStranded,  // Stored, but unusable because another block is missing.
  kEvicted,
  kRemoved,
  kLost,    // Corrupt, or found and then gone before it was read.
  kAbsent,  // The node has no record of the key.
};
inline constexpr std::size_t kLookupResults = static_cast<std::size_t>(LookupResult::kAbsent) + 1;

constexpr bool is_hit(LookupResult result) { return result <= LookupResult::kObjectStore; }

// Counters saturate, so that no client's report can make one decrease.
constexpr std::uint64_t saturating_add(std::uint64_t one, std::uint64_t other) {
  return one + std::min(other, UINT64_MAX - one);
}

struct ReadAmount {
  ReadAmount& operator+=(const ReadAmount& other) {
    keys = saturating_add(keys, other.keys);
    bytes = saturating_add(bytes, other.bytes);
    tokens = saturating_add(tokens, other.tokens);
    return *this;
  }

  std::uint64_t keys = 0;
  std::uint64_t bytes = 0;
  std::uint64_t tokens = 0;
};

struct ReadTotals {
  ReadAmount& operator[](LookupResult result) {
    return by_result[static_cast<std::size_t>(result)];
  }
  const ReadAmount& operator[](LookupResult result) const {
    return by_result[static_cast<std::size_t>(result)];
  }
  ReadTotals& operator+=(const ReadTotals& other) {
    for (std::size_t i = 0; i < kLookupResults; ++i) by_result[i] += other.by_result[i];
    return *this;
  }
  ReadAmount hits() const;
  ReadAmount misses() const;

  std::array<ReadAmount, kLookupResults> by_result{};
};

struct NamespaceCounts {
  NamespaceCounts& operator+=(const NamespaceCounts& other) {
    reads += other.reads;
    saved_microseconds = saturating_add(saved_microseconds, other.saved_microseconds);
    return *this;
  }

  ReadTotals reads;
  std::uint64_t saved_microseconds = 0;
};

// Accumulates one call's reads. It initializes only the results that occur, because clearing all of
// them would slow a small read.
class ReadCounters {
 public:
  ReadCounters() = default;
  ReadCounters(const ReadCounters&) = delete;
  ReadCounters& operator=(const ReadCounters&) = delete;

  void add(LookupResult result, const ReadAmount& amount) {
    const auto i = static_cast<unsigned>(result);
    Sums& sums = sums_[i];
    if ((used_ & (1U << i)) == 0) sums = {};
    used_ |= 1U << i;
    sums = {sums.keys + amount.keys, sums.bytes + amount.bytes, sums.tokens + amount.tokens};
  }
  void add_key(LookupResult result, std::uint64_t bytes = 0) { add(result, {1, bytes}); }

  template <class Visit>
  void for_each(Visit visit) const {
    for (unsigned left = used_; left != 0; left &= left - 1) {
      const auto i = static_cast<unsigned>(std::countr_zero(left));
      visit(static_cast<LookupResult>(i),
            ReadAmount{sums_[i].keys, sums_[i].bytes, sums_[i].tokens});
    }
  }
  std::uint64_t hit_bytes() const {
    std::uint64_t bytes = 0;
    for_each([&](LookupResult result, const ReadAmount& amount) {
      bytes += is_hit(result) ? amount.bytes : 0;
    });
    return bytes;
  }

 private:
  struct Sums {
    std::uint64_t keys, bytes, tokens;
  };

  unsigned used_ = 0;  // A bit for each of `sums_` that has been set.
  std::array<Sums, kLookupResults> sums_;
};

enum class Operation : std::uint8_t {
  kGet,
  kExists,
  kPut,
  kReserve,
  kCommit,
  kRemove,
  kPin,
  kLease,
  kWait,
  kPrefetch,
  kDemote,
  kFlush,
  kInvalidate,
  kList,
  kMatch,
  kLoad,
  kSave,
};
inline constexpr std::size_t kOperations = static_cast<std::size_t>(Operation::kSave) + 1;

// NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): codes start at 1.
inline constexpr Code kNoFailure{};

struct FinishedCall {
  Operation operation;
  Code failure;
  std::uint64_t nanoseconds;
  // If not 0, this is a timing sample for that many fast reads, which are already counted.
  std::uint64_t sampled_from = 0;
};

struct CallCounts {
  // One in this many fast reads is timed. A prime stays out of step with callers' loops.
  static constexpr std::uint64_t kSampleEvery = 31;
  // Bucket `n` ends at 2^n µs, and the last bucket is unbounded.
  static constexpr std::size_t kBuckets = 26;
  static constexpr std::size_t kCodes = static_cast<std::size_t>(Code::kCancelled);

  static constexpr std::size_t bucket_of(std::uint64_t nanoseconds) {
    const std::uint64_t whole_microseconds = (std::max<std::uint64_t>(nanoseconds, 1) - 1) / 1000;
    return std::min(static_cast<std::size_t>(std::bit_width(whole_microseconds)), kBuckets - 1);
  }

  std::uint64_t succeeded() const { return saturating_add(fast_reads, other_calls); }

  // Successful calls. A fast read is a local one that takes little longer than reading the clock.
  std::uint64_t fast_reads = 0;
  std::uint64_t other_calls = 0;
  std::uint64_t nanoseconds = 0;
  std::array<std::uint64_t, kBuckets> durations{};
  std::array<std::uint64_t, kCodes> failures{};  // By code, from 1.
};

// Consists only of 64-bit counters that never decrease, so it can be treated as CountWords.
struct Counts {
  // `increment` adds an amount to a counter.
  template <class Increment>
  void add(const FinishedCall& call, Increment increment) {
    CallCounts& counts = calls[static_cast<std::size_t>(call.operation)];
    if (call.failure != kNoFailure)
      return increment(counts.failures[static_cast<std::size_t>(call.failure) - 1], 1);
    if (call.sampled_from == 0) increment(counts.other_calls, 1);
    const std::uint64_t weight = std::max<std::uint64_t>(call.sampled_from, 1);
    increment(counts.durations[CallCounts::bucket_of(call.nanoseconds)], weight);
    increment(counts.nanoseconds, call.nanoseconds * weight);
  }
  Counts& operator+=(const Counts& other);
  // These count the calls of all operations.
  std::uint64_t finished() const;
  std::uint64_t failed() const;

  ReadTotals reads;
  std::array<CallCounts, kOperations> calls{};
};

template <class T>
using WordsOf = std::array<std::uint64_t, sizeof(T) / sizeof(std::uint64_t)>;
using CountWords = WordsOf<Counts>;

}  // namespace tiffin::shm
