#include "protocol/shm/reader.h"

namespace tiffin::shm {

[[gnu::flatten]] void prepare_probes(const Table& table, Domain domain,
                                     std::span<const std::string_view> keys,
                                     std::span<FoundEntry> found) {
  constexpr unsigned kFollowedLinks = 2;
  std::array<std::uint32_t, kMaxPreparedKeys> buckets_then_slots;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    found[i].hash = table.hash(domain, keys[i]);
    buckets_then_slots[i] = table.bucket_number(found[i].hash);
    __builtin_prefetch(&table.bucket(buckets_then_slots[i]));
  }
  if (keys.size() == 1) return;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    buckets_then_slots[i] =
        first_slot(table.bucket(buckets_then_slots[i]).load(std::memory_order_relaxed));
    __builtin_prefetch(&table.entry(buckets_then_slots[i]));
  }
  for (unsigned link = 0; link < kFollowedLinks; ++link) {
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const Entry& entry = table.entry(buckets_then_slots[i]);
      const Slot next = entry.next.get();
      // Advances without a branch, which would be unpredictable.
      buckets_then_slots[i] +=
          (next - buckets_then_slots[i]) * static_cast<Slot>(entry.hash.get() != found[i].hash);
      __builtin_prefetch(&table.entry(buckets_then_slots[i]));
    }
  }
  if (keys.empty() || keys[0].size() <= kInlineKeyBytes) return;
  for (std::size_t i = 0; i < keys.size(); ++i)
    __builtin_prefetch(&table.cell(table.entry(buckets_then_slots[i]).first_cell.get()));
}

[[gnu::flatten]] ProbeResult probe(const Table& table, Domain domain, std::string_view key,
                                   std::uint32_t hash, ReaderTable* reader_table,
                                   FoundEntry& found) {
  found = {.hash = hash};
  const std::uint32_t number = table.bucket_number(hash);
  const Bucket& bucket = table.bucket(number);
  const std::uint64_t seen = bucket.load(std::memory_order_acquire);
  // A split between the two loads above may have moved the key to another bucket.
  if (is_locked(seen) || table.bucket_number(hash) != number) return ProbeResult::kRetry;
  const auto unchanged = [&] { return bucket.load(std::memory_order_seq_cst) == seen; };

  Slot slot = first_slot(seen);
  while (slot != kNoSlot && !table.matches(slot, hash, domain, key)) {
    slot = table.entry(slot).next.get();
    if (!unchanged()) return ProbeResult::kRetry;  // Stale links could form a cycle.
  }
  if (slot == kNoSlot) return ProbeResult::kDone;

  const Entry& entry = table.entry(slot);
  const std::uint64_t offset = entry.offset.get();
  const LookupResult result = offset == kOnDisk ? LookupResult::kDisk : LookupResult::kMemory;
  const FoundEntry candidate{slot, hash, entry.group.get(), result, offset, entry.size()};
  const bool takes_reference = reader_table != nullptr && candidate.size > 0;
  if (takes_reference && offset == kMoving) return ProbeResult::kRetry;
  if (takes_reference && !reader_table->add_reference(slot))
    return unchanged() ? ProbeResult::kTooManyReferences : ProbeResult::kRetry;
  if (!unchanged()) {
    if (takes_reference) reader_table->release(slot);
    return ProbeResult::kRetry;
  }
  if (candidate.size > 0) found = candidate;
  return ProbeResult::kDone;
}

}  // namespace tiffin::shm
