#include "protocol/shm/reader.h"

namespace tiffin::index {

[[gnu::flatten]] void prepare_probes(const Table& table, Domain domain,
                                     std::span<const std::string_view> keys,
                                     std::span<Found> found) {
  constexpr unsigned kFollowedLinks = 2;
  std::array<std::uint32_t, kPreparedKeys> places;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    found[i].hash = table.hash(domain, keys[i]);
    places[i] = table.bucket_number(found[i].hash);
    __builtin_prefetch(&table.bucket(places[i]));
  }
  if (keys.size() == 1) return;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    places[i] = first_slot(table.bucket(places[i]).load(std::memory_order_relaxed));
    __builtin_prefetch(&table.entry(places[i]));
  }
  for (unsigned link = 0; link < kFollowedLinks; ++link) {
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const Entry& entry = table.entry(places[i]);
      const Slot next = entry.next.get();
      // Advances without a branch, which would be unpredictable.
      places[i] += (next - places[i]) * static_cast<Slot>(entry.hash.get() != found[i].hash);
      __builtin_prefetch(&table.entry(places[i]));
    }
  }
}

[[gnu::flatten]] Probe probe(const Table& table, Domain domain, std::string_view key,
                             std::uint32_t hash, ReaderTable* holder, Found& found) {
  found = {.hash = hash};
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
  const std::uint64_t offset = entry.offset.get();
  const Fate fate = offset == kOnDisk ? Fate::kDisk : Fate::kMemory;
  const Found candidate{slot, hash, entry.group.get(), fate, offset, entry.size()};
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
