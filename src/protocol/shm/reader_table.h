// The memory in which one client publishes its reader references, hits and counters to the node.
//
// The client can write all of it, so the node never uses its contents as an index or a bound. Any
// change to the layout needs a new wire::kProtocolVersion.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "protocol/shm/counts.h"
#include "protocol/shm/layout.h"
#include "tiffin/types.h"
#include "util/clock.h"

namespace tiffin::shm {

class ReaderTable {
 public:
  static constexpr std::uint16_t kMaxReferences = 0x7fff;  // For one value and one client.

  static std::size_t file_size(std::uint32_t max_slots);
  ReaderTable(Mapping mapping, EventFd event_fd);

  // The client calls these, from any thread.
  bool add_reference(Slot slot);
  void release(Slot slot);
  // `when` matters only to a node with lookup leases.
  void report_hit(Slot slot, std::uint32_t hash, Time when) {
    write_hit(reserve_hit(), slot, hash, when);
  }
  // The two steps of report_hit(). The node may drain the ring between them.
  std::uint64_t reserve_hit() { return shared_->ring_end.fetch_add(1, std::memory_order_relaxed); }
  void write_hit(std::uint64_t position, Slot slot, std::uint32_t hash, Time when);
  // Returns false, and counts nothing, if the table has no row left for the namespace.
  bool count(std::string_view ns, const ReadCounters& reads);
  void count(const FinishedCall& call);
  // Counts a fast read. Returns how many reads its duration stands for, or 0 if it is not sampled.
  std::uint64_t count_fast_read(Operation operation) {
    const std::atomic_ref fast_reads(
        shared_->counts.calls[static_cast<std::size_t>(operation)].fast_reads);
    const std::uint64_t before = fast_reads.fetch_add(1, std::memory_order_relaxed);
    if (before % CallCounts::kSampleEvery != 0) return 0;
    return before == 0 ? 1 : CallCounts::kSampleEvery;
  }
  bool is_rejected() const { return shared_->is_rejected.load(std::memory_order_acquire) != 0; }

  // The node calls these. After is_referenced() has returned true, the eventfd is notified when the
  // last reference is released.
  bool is_referenced(Slot slot);
  // Reports the oldest hits, up to `limit` of them. Returns whether those were all.
  bool drain_hits(const std::function<void(Slot, std::uint32_t hash, Time when)>& on_hit,
                  std::uint64_t limit = kRingSize);
  // These report what has been counted since their last calls, and ignore a stray write.
  Counts take_counts();
  void take_namespace_counts(
      const std::function<void(std::string_view ns, const NamespaceCounts&)>& visit);
  void reject() { shared_->is_rejected = 1; }
  const EventFd& event_fd() const { return event_fd_; }

 private:
  // The ring drops its oldest hits when the node falls this far behind. Only the eviction order and
  // lookup leases depend on hits.
  static constexpr std::uint64_t kRingSize = 16384;
  static constexpr std::uint16_t kNotifyOnRelease = 0x8000;

  static constexpr std::size_t kNamespaceRows = 8;

  // A row belongs to its namespace for good. Two threads may each claim one for the same name.
  struct NamespaceRow {
    std::atomic<std::uint32_t> is_named;  // Set once the next two fields are.
    std::uint8_t name_size;
    std::array<char, kMaxNamespaceBytes> name;
    NamespaceCounts counts;  // Each word is accessed atomically.
  };

  struct Layout {
    std::atomic<std::uint32_t> is_rejected;
    alignas(64) std::atomic<std::uint64_t> ring_end;
    Counts counts;  // Each word is accessed atomically.
    std::atomic<std::uint32_t> claimed_rows;
    std::array<NamespaceRow, kNamespaceRows> namespaces;
    // The node zeroes what it has drained. No hit is 0, since no object has kNoSlot.
    alignas(64) std::array<std::atomic<std::uint64_t>, kRingSize> ring;
    std::array<std::atomic<Time::rep>, kRingSize> ring_times;
  };

  NamespaceRow* row_for(std::string_view ns);

  Mapping mapping_;
  EventFd event_fd_;
  Layout* shared_;
  std::atomic<std::uint16_t>* references_;  // By slot: a count, and the kNotifyOnRelease bit.
  std::uint64_t drained_ = 0;
  std::vector<std::uint64_t> unwritten_;  // Reserved positions below `drained_`; at most kRingSize.
  CountWords last_seen_{};
  std::array<WordsOf<NamespaceCounts>, kNamespaceRows> last_seen_rows_{};
};

}  // namespace tiffin::shm
