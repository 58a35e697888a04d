#include "server/object_store/range_reader.h"

namespace tiffin::object_store {
namespace {

// Records are stored once this much has arrived, while it is still in the CPU's cache.
constexpr std::uint64_t kStepBytes = 512 * kKiB;
constexpr std::size_t kMaxStepRecords = 64;

}  // namespace

void RangeReader::read(const Load& load, const PackRange& range) {
  if (!context_.health.is_available()) return;
  std::span<const WantedRecord> rest = range.records;
  std::uint64_t position = rest.front().offset;  // That of the next byte to arrive.
  thread_local std::string buffer;               // The bytes from the first of `rest` on.
  buffer.clear();
  std::size_t step = 0;  // The records that `buffer` is being filled with.
  const Time started_at = Clock::now();
  std::optional<Time> first_byte_at;

  const auto consume = [&](std::string_view bytes) {
    if (!first_byte_at) first_byte_at = Clock::now();
    read_bytes_ += bytes.size();
    while (!bytes.empty()) {
      const std::uint64_t start = rest.front().offset;
      while (step < std::min(rest.size(), kMaxStepRecords) &&
             (step == 0 || rest[step - 1].end() - start < kStepBytes)) {
        ++step;
      }
      const std::uint64_t end = position < start ? start : rest[step - 1].end();
      const std::string_view part = bytes.substr(0, end - position);
      if (position >= start) buffer += part;
      position += part.size();
      bytes.remove_prefix(part.size());
      if (position < rest[step - 1].end()) continue;
      std::vector<Arrived> records;
      for (const WantedRecord& wanted : rest.first(step)) {
        records.push_back(
            {&wanted, std::string_view(buffer).substr(wanted.offset - start, wanted.record_bytes)});
      }
      if (!store_records(load, *range.pack, records)) return false;
      rest = rest.subspan(std::exchange(step, 0));
      buffer.clear();
    }
    return true;
  };
  const Result<bool> exists = context_.bucket.get_range(key_of_pack(*range.pack), position,
                                                        rest.back().end(), kUrgent, consume);
  if (buffer.capacity() > 8 * kMiB) std::string().swap(buffer);

  if (!exists.ok()) {
    if (exists.error().code != Code::kCancelled) context_.health.record_failure();
    context_.errors.add(ErrorLog::kRead, "read a pack", exists.error());
  } else if (!*exists) {
    // Another node has deleted it, as it may.
    context_.index.erase_pack(*range.pack);
  } else if (!rest.empty()) {
    for (const WantedRecord& record : rest) report_corrupt(*range.pack, record);
  } else if (first_byte_at) {
    context_.health.record_read(*first_byte_at - started_at, Clock::now() - *first_byte_at,
                                range.bytes());
  }
}

bool RangeReader::store_records(const Load& load, const std::string& pack,
                                std::span<Arrived> records) {
  LockedStore& locked_store = context_.locked_store;
  const bool has_space = reserve(load, pack, records);
  std::vector<store::Slot> verified;
  for (Arrived& arrived : records) {
    if (arrived.slot == store::kNoSlot) continue;
    arrived.is_verified = decode_record(arrived.record, arrived.wanted->fingerprint, arrived.value);
    if (arrived.is_verified) {
      verified.push_back(arrived.slot);
    } else {
      report_corrupt(pack, *arrived.wanted);
    }
  }
  // An invalidation writes its marker before it reaches the store. If it reached the store after
  // the blocks were reserved, the commit discards them. If before, this check sees the marker.
  const bool is_current =
      epochs_.confirm(load.epoch, std::max(load.started_at, invalidated_at_.load()));
  if (is_current && !verified.empty()) commit_(load.namespace_name, std::move(verified));

  const StoreLock lock(locked_store);
  for (const Arrived& arrived : records) {
    if (arrived.slot == store::kNoSlot) continue;
    if (!is_current || !arrived.is_verified) {
      locked_store.store().abort(arrived.slot);
      continue;
    }
    loaded_bytes_ += arrived.wanted->size;
    upload_queue_.mark_loaded(locked_store.objects().find({load.namespace_name, KeyKind::kBlock},
                                                          view_of(arrived.wanted->key)),
                              load.epoch.since, arrived.wanted->is_expiring);
  }
  locked_store.wakeup().notify();
  return has_space && is_current;
}

bool RangeReader::reserve(const Load& load, const std::string& pack, std::span<Arrived> records) {
  std::vector<std::pair<Arrived*, Block>> blocks;
  for (Arrived& arrived : records) {
    const std::optional<Block> block = describe_record(arrived.record);
    if (block && block->key == arrived.wanted->key && block->size == arrived.wanted->size &&
        block->parent != block->key) {
      blocks.emplace_back(&arrived, *block);
    } else {
      report_corrupt(pack, *arrived.wanted);
    }
  }
  const Scope scope{load.namespace_name, KeyKind::kBlock};
  const StoreLock lock(context_.locked_store);
  store::Store& store = context_.locked_store.store();
  store.drain_some_hits();
  store::Store::EvictionGuard parents(store);
  for (const auto& [arrived, block] : blocks) {
    if (block.parent) parents.add(scope, view_of(*block.parent));
  }
  for (const auto& [arrived, block] : blocks) {
    if (store.contains(scope, view_of(block.key))) continue;
    arrived->slot = reserve_block(scope, block);
    if (arrived->slot == store::kNoSlot) return false;
    store.set_element_bytes(arrived->slot, block.element_bytes);
    arrived->value = context_.locked_store.objects().bytes_of(arrived->slot);
  }
  return true;
}

// Unlocks the store whenever the budget is spent, so that evictions do not delay other clients.
store::Slot RangeReader::reserve_block(const Scope& scope, const Block& block) {
  LockedStore& locked_store = context_.locked_store;
  const std::string_view parent = block.parent ? view_of(*block.parent) : std::string_view();
  for (const Time deadline = Clock::now() + std::chrono::seconds(1);
       Clock::now() < deadline && !locked_store.is_stopping();) {
    store::WorkBudget budget;
    const store::Reserved reserved = locked_store.store().try_reserve(
        scope, view_of(block.key), parent, block.size, kAnyNumaNode, budget);
    if (!reserved.is_pending) return reserved.slot;
    const StoreUnlock unlock(locked_store);
    yield();
  }
  return store::kNoSlot;
}

// The block is then a miss, so an engine computes it and it is uploaded again.
void RangeReader::report_corrupt(const std::string& pack, const WantedRecord& record) {
  context_.index.erase_block(pack, record.fingerprint);
  context_.errors.add(
      ErrorLog::kCorrupt, "use a block",
      invalid("{} is corrupt at byte {}; the block is a miss", key_of_pack(pack), record.offset));
}

void RangeReader::add_stats(Stats& stats) const {
  stats["object_store_read_bytes"] = read_bytes_.load();
  stats["object_store_loaded_bytes"] = loaded_bytes_.load();
}

}  // namespace tiffin::object_store
