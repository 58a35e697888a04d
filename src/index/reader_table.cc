#include "index/reader_table.h"

#include <algorithm>

namespace tiffin::index {

std::size_t ReaderTable::file_size(std::uint32_t max_slots) {
  return sizeof(Layout) + ((std::size_t{max_slots} + 1) * sizeof(std::uint16_t));
}

ReaderTable::ReaderTable(Mapping mapping, Bell bell)
    : mapping_(std::move(mapping)),
      bell_(std::move(bell)),
      shared_(mapping_.at<Layout>(0)),
      holds_(mapping_.at<std::atomic<std::uint16_t>>(sizeof(Layout))) {}

bool ReaderTable::hold(Slot slot) {
  std::uint16_t seen = 0;
  while (!holds_[slot].compare_exchange_weak(seen, static_cast<std::uint16_t>(seen + 1))) {
    if ((seen & kMaxHolds) == kMaxHolds) return false;
  }
  return true;
}

void ReaderTable::release(Slot slot) {
  if (holds_[slot].fetch_sub(1) != kWatched + 1) return;
  // If another thread holds it by now, the bit stays for that thread's release.
  std::uint16_t expected = kWatched;
  holds_[slot].compare_exchange_strong(expected, 0);
  bell_.ring();
}

void ReaderTable::report_hit(Slot slot, std::uint32_t hash, Time when) {
  const std::uint64_t position = shared_->ring_end.fetch_add(1, std::memory_order_relaxed);
  if (when != Time()) {
    shared_->ring_times[position % kRingSize].store(when.time_since_epoch().count(),
                                                    std::memory_order_relaxed);
  }
  shared_->ring[position % kRingSize].store(std::uint64_t{hash} << 32U | slot,
                                            std::memory_order_release);
  if ((position + 1) % (kRingSize / 4) == 0) bell_.ring();
}

void ReaderTable::count(const ReadCounts& counts) {
  if (counts.hits > 0) {
    shared_->hits.fetch_add(counts.hits, std::memory_order_relaxed);
    shared_->hit_bytes.fetch_add(counts.hit_bytes, std::memory_order_relaxed);
  }
  if (counts.disk_hits > 0)
    shared_->disk_hits.fetch_add(counts.disk_hits, std::memory_order_relaxed);
  if (counts.misses > 0) shared_->misses.fetch_add(counts.misses, std::memory_order_relaxed);
}

bool ReaderTable::is_held(Slot slot) {
  if ((holds_[slot].load() & kMaxHolds) == 0) return false;
  return (holds_[slot].fetch_or(kWatched) & kMaxHolds) != 0;
}

void ReaderTable::drain_hits(const std::function<void(Slot, std::uint32_t, Time)>& on_hit) {
  const std::uint64_t end = shared_->ring_end.load(std::memory_order_acquire);
  for (std::uint64_t left = std::min(end - drained_, kRingSize); left > 0; --left) {
    const std::uint64_t at = (end - left) % kRingSize;
    const std::uint64_t hit = shared_->ring[at].load(std::memory_order_acquire);
    on_hit(static_cast<Slot>(hit), static_cast<std::uint32_t>(hit >> 32U),
           Time(Clock::duration(shared_->ring_times[at].load(std::memory_order_relaxed))));
  }
  drained_ = end;
}

ReadCounts ReaderTable::counts() const {
  return {shared_->hits.load(), shared_->misses.load(), shared_->hit_bytes.load(),
          shared_->disk_hits.load()};
}

}  // namespace tiffin::index
