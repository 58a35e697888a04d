#include "protocol/shm/reader_table.h"

#include <algorithm>
#include <cstddef>

namespace tiffin::index {
namespace {

// More than a client could add between two collections: 288 PB, or nine years of nanoseconds.
constexpr std::uint64_t kMaxRise = std::uint64_t{1} << 58U;

void raise_shared(std::uint64_t& counter, std::uint64_t amount) {
  if (amount != 0) std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace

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
  // If another thread has added a reference by now, the bit stays set for that thread's release.
  std::uint16_t expected = kWatched;
  holds_[slot].compare_exchange_strong(expected, 0);
  bell_.ring();
}

void ReaderTable::write_hit(std::uint64_t position, Slot slot, std::uint32_t hash, Time when) {
  if (when != Time()) {
    shared_->ring_times[position % kRingSize].store(when.time_since_epoch().count(),
                                                    std::memory_order_relaxed);
  }
  shared_->ring[position % kRingSize].store(std::uint64_t{hash} << 32U | slot,
                                            std::memory_order_release);
  if ((position + 1) % (kRingSize / 4) == 0) bell_.ring();
}

void ReaderTable::count(const Tally& reads) {
  reads.for_each([&](Fate fate, const Amount& amount) {
    Amount& total = shared_->counts.reads[fate];
    raise_shared(total.keys, amount.keys);
    raise_shared(total.bytes, amount.bytes);
    raise_shared(total.tokens, amount.tokens);
  });
}

void ReaderTable::count(const FinishedCall& call) { shared_->counts.add(call, raise_shared); }

bool ReaderTable::is_held(Slot slot) {
  if ((holds_[slot].load() & kMaxHolds) == 0) return false;
  return (holds_[slot].fetch_or(kWatched) & kMaxHolds) != 0;
}

void ReaderTable::drain_hits(const std::function<void(Slot, std::uint32_t, Time)>& on_hit) {
  const std::uint64_t end = shared_->ring_end.load(std::memory_order_acquire);
  const auto take = [&](std::uint64_t position) {
    const std::uint64_t i = position % kRingSize;
    const std::uint64_t hit = shared_->ring[i].load(std::memory_order_acquire);
    if (hit == 0) return false;
    shared_->ring[i].store(0, std::memory_order_relaxed);
    on_hit(static_cast<Slot>(hit), static_cast<std::uint32_t>(hit >> 32U),
           Time(Clock::duration(shared_->ring_times[i].load(std::memory_order_relaxed))));
    return true;
  };
  // A position that was reserved and not yet written is tried again until the ring reuses it.
  std::erase_if(unwritten_, [&](std::uint64_t position) {
    return end - position > kRingSize || take(position);
  });
  for (std::uint64_t left = std::min(end - drained_, kRingSize); left > 0; --left) {
    if (!take(end - left) && unwritten_.size() < kRingSize) unwritten_.push_back(end - left);
  }
  drained_ = end;
}

// A counter that has decreased or jumped indicates a stray write, so the whole sample is ignored.
Counts ReaderTable::collect_counts() {
  auto* const words = mapping_.at<std::uint64_t>(offsetof(Layout, counts));
  CountWords rises;
  for (std::size_t i = 0; i < rises.size(); ++i) {
    const std::uint64_t seen = std::atomic_ref(words[i]).load(std::memory_order_relaxed);
    rises[i] = seen - std::exchange(last_seen_[i], seen);
  }
  if (std::ranges::max(rises) <= kMaxRise)
    std::ranges::transform(collected_, rises, collected_.begin(), capped_sum);
  return std::bit_cast<Counts>(collected_);
}

}  // namespace tiffin::index
