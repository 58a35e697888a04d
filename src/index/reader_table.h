// The memory that one client shares with the node: what it holds, what it hit, and its counts.
//
// The client can write all of it, so the node takes nothing in it as an index or a bound.
// Any change to its layout needs a new wire::kProtocolVersion.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "base/clock.h"
#include "index/layout.h"

namespace tiffin::index {

struct ReadCounts {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t hit_bytes = 0;
  std::uint64_t disk_hits = 0;  // Those of the hits that were not in memory.

  ReadCounts& operator+=(const ReadCounts& other) {
    hits += other.hits;
    misses += other.misses;
    hit_bytes += other.hit_bytes;
    disk_hits += other.disk_hits;
    return *this;
  }
};

class ReaderTable {
 public:
  static constexpr std::uint16_t kMaxHolds = 0x7fff;  // Of one value, by one client.

  static std::size_t file_size(std::uint32_t max_slots);
  ReaderTable(Mapping mapping, Bell bell);

  // The client's side, for any thread.
  bool hold(Slot slot);
  void release(Slot slot);
  // `when` matters only to a node with lookup leases.
  void report_hit(Slot slot, std::uint32_t hash, Time when);
  void count(const ReadCounts& counts);
  bool dismissed() const { return shared_->dismissed.load(std::memory_order_acquire) != 0; }

  // The node's side. After is_held() says yes, the bell rings when the hold ends.
  bool is_held(Slot slot);
  void drain_hits(const std::function<void(Slot, std::uint32_t hash, Time when)>& on_hit);
  ReadCounts counts() const;
  void dismiss() { shared_->dismissed = 1; }
  const Bell& bell() const { return bell_; }

 private:
  // The ring drops its oldest hits when the node falls this far behind; only eviction's order and
  // lookup leases depend on them.
  static constexpr std::uint64_t kRingSize = 16384;
  static constexpr std::uint16_t kWatched = 0x8000;

  struct Layout {
    std::atomic<std::uint32_t> dismissed;
    alignas(64) std::atomic<std::uint64_t> hits;
    std::atomic<std::uint64_t> misses;
    std::atomic<std::uint64_t> hit_bytes;
    std::atomic<std::uint64_t> disk_hits;
    std::atomic<std::uint64_t> ring_end;
    alignas(64) std::array<std::atomic<std::uint64_t>, kRingSize> ring;
    std::array<std::atomic<Clock::rep>, kRingSize> ring_times;
  };

  Mapping mapping_;
  Bell bell_;
  Layout* shared_;
  std::atomic<std::uint16_t>* holds_;  // By slot: a count, and the kWatched bit.
  std::uint64_t drained_ = 0;
};

}  // namespace tiffin::index
