#include "index/reader.h"

namespace tiffin::index {

Probe probe(const Table& table, Domain domain, std::string_view key, std::uint32_t hash,
            ReaderTable* holder, Found& found) {
  found = {};
  const std::uint32_t number = table.bucket_number(hash);
  const Bucket& bucket = table.bucket(number);
  const std::uint64_t seen = bucket.load(std::memory_order_acquire);
  // A split between the two loads above may have moved the key to another bucket.
  if (is_locked(seen) || table.bucket_number(hash) != number) return Probe::kRetry;
  const auto unchanged = [&] { return bucket.load(std::memory_order_seq_cst) == seen; };

  Slot slot = first_slot(seen);
  while (slot != kNoSlot && !table.matches(slot, hash, domain, key)) {
    slot = table.entry(slot).next.get();
    if (!unchanged()) return Probe::kRetry;  // Stale links could form a cycle.
  }
  if (slot == kNoSlot) return Probe::kDone;

  const Entry& entry = table.entry(slot);
  const Found candidate{slot, hash, entry.group.get(), entry.offset.get(), entry.size()};
  const bool holding = holder != nullptr && candidate.size > 0;
  if (holding && !holder->hold(slot)) return unchanged() ? Probe::kTooManyHolds : Probe::kRetry;
  if (!unchanged()) {
    if (holding) holder->release(slot);
    return Probe::kRetry;
  }
  if (candidate.size > 0) found = candidate;
  return Probe::kDone;
}

}  // namespace tiffin::index
