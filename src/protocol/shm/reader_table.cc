#include "protocol/shm/reader_table.h"

#include <algorithm>
#include <optional>
#include <string>

namespace tiffin::shm {
namespace {

// More than a client could add between two collections: 288 PB, or nine years of nanoseconds.
constexpr std::uint64_t kMaxDelta = std::uint64_t{1} << 58U;

void increment_shared(std::uint64_t& counter, std::uint64_t amount) {
  if (amount != 0) std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
}

// Returns nothing if no counter has changed. A counter that has decreased or jumped indicates a
// stray write, so such a sample is ignored too.
template <class T>
std::optional<T> take_increase(T& shared, WordsOf<T>& last_seen) {
  auto* const words = reinterpret_cast<std::uint64_t*>(&shared);
  WordsOf<T> deltas;
  for (std::size_t i = 0; i < deltas.size(); ++i) {
    const std::uint64_t seen = std::atomic_ref(words[i]).load(std::memory_order_relaxed);
    deltas[i] = seen - std::exchange(last_seen[i], seen);
  }
  const std::uint64_t largest = std::ranges::max(deltas);
  if (largest == 0 || largest > kMaxDelta) return std::nullopt;
  return std::bit_cast<T>(deltas);
}

}  // namespace

std::size_t ReaderTable::file_size(std::uint32_t max_slots) {
  return sizeof(Layout) + ((std::size_t{max_slots} + 1) * sizeof(std::uint16_t));
}

ReaderTable::ReaderTable(Mapping mapping, EventFd event_fd)
    : mapping_(std::move(mapping)),
      event_fd_(std::move(event_fd)),
      shared_(mapping_.at<Layout>(0)),
      references_(mapping_.at<std::atomic<std::uint16_t>>(sizeof(Layout))) {}

bool ReaderTable::add_reference(Slot slot) {
  std::uint16_t seen = 0;
  while (!references_[slot].compare_exchange_weak(seen, static_cast<std::uint16_t>(seen + 1))) {
    if ((seen & kMaxReferences) == kMaxReferences) return false;
  }
  return true;
}

void ReaderTable::release(Slot slot) {
  if (references_[slot].fetch_sub(1) != kNotifyOnRelease + 1) return;
  // If another thread has added a reference by now, the bit stays set for that thread's release.
  std::uint16_t expected = kNotifyOnRelease;
  references_[slot].compare_exchange_strong(expected, 0);
  event_fd_.notify();
}

void ReaderTable::write_hit(std::uint64_t position, Slot slot, std::uint32_t hash, Time when) {
  if (when != Time()) {
    shared_->ring_times[position % kRingSize].store(when.time_since_epoch().count(),
                                                    std::memory_order_relaxed);
  }
  shared_->ring[position % kRingSize].store(std::uint64_t{hash} << 32U | slot,
                                            std::memory_order_release);
  if ((position + 1) % (kRingSize / 4) == 0) event_fd_.notify();
}

ReaderTable::NamespaceRow* ReaderTable::row_for(std::string_view ns) {
  for (NamespaceRow& row : shared_->namespaces) {
    if (row.is_named.load(std::memory_order_acquire) != 0 &&
        std::string_view(row.name.data(), row.name_size) == ns)
      return &row;
  }
  if (shared_->claimed_rows.load(std::memory_order_relaxed) >= kNamespaceRows) return nullptr;
  const std::uint32_t number = shared_->claimed_rows++;
  if (number >= kNamespaceRows) return nullptr;
  NamespaceRow& row = shared_->namespaces[number];
  row.name_size = static_cast<std::uint8_t>(ns.copy(row.name.data(), row.name.size()));
  row.is_named.store(1, std::memory_order_release);
  return &row;
}

bool ReaderTable::count(std::string_view ns, const ReadCounters& reads) {
  NamespaceRow* const row = row_for(ns);
  if (row == nullptr) return false;
  reads.for_each([&](LookupResult result, const ReadAmount& amount) {
    ReadAmount& total = row->counts.reads[result];
    increment_shared(total.keys, amount.keys);
    increment_shared(total.bytes, amount.bytes);
    increment_shared(total.tokens, amount.tokens);
  });
  return true;
}

void ReaderTable::count(const FinishedCall& call) { shared_->counts.add(call, increment_shared); }

bool ReaderTable::is_referenced(Slot slot) {
  if ((references_[slot].load() & kMaxReferences) == 0) return false;
  return (references_[slot].fetch_or(kNotifyOnRelease) & kMaxReferences) != 0;
}

bool ReaderTable::drain_hits(const std::function<void(Slot, std::uint32_t, Time)>& on_hit,
                             std::uint64_t limit) {
  const std::uint64_t end = shared_->ring_end.load(std::memory_order_acquire);
  const auto drain_one = [&](std::uint64_t position) {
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
    return end - position > kRingSize || drain_one(position);
  });
  std::uint64_t left = std::min(end - drained_, kRingSize);
  for (; left > 0 && limit > 0; --left, --limit) {
    if (!drain_one(end - left) && unwritten_.size() < kRingSize) unwritten_.push_back(end - left);
  }
  drained_ = end - left;
  return left == 0;
}

Counts ReaderTable::take_counts() {
  return take_increase(shared_->counts, last_seen_).value_or(Counts());
}

void ReaderTable::take_namespace_counts(
    const std::function<void(std::string_view, const NamespaceCounts&)>& visit) {
  for (std::size_t i = 0; i < kNamespaceRows; ++i) {
    NamespaceRow& row = shared_->namespaces[i];
    if (row.is_named.load(std::memory_order_acquire) == 0) {
      last_seen_rows_[i] = {};  // A stray write may have cleared the row.
      continue;
    }
    // The name is copied, because the client could change it.
    if (const auto increase = take_increase(row.counts, last_seen_rows_[i]))
      visit(std::string(row.name.data(), row.name_size), *increase);
  }
}

}  // namespace tiffin::shm
