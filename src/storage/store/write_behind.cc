#include "storage/store/write_behind.h"

#include <algorithm>

#include "util/log.h"

namespace tiffin::store {
namespace {

// The most objects that one call of advance() queues, and the most that it starts or evicts.
constexpr unsigned kMaxWriteSteps = 128;
// The limits per drive on writes in flight. Less would idle the drive; more only ties up memory.
constexpr std::uint64_t kMaxWritingBytes = 32 * kMiB;
constexpr std::size_t kMaxWritingObjects = 4096;
// Small objects wait briefly, so that they can share a page or an I/O with others.
constexpr std::uint64_t kBatchBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kBatchDelay{5};
// Consecutive objects go to one drive, where they can be merged, until they add up to this.
constexpr std::uint64_t kStripeBytes = kMiB;
// A sync for objects that must stay in memory is delayed this long, so that others can share it.
constexpr std::chrono::milliseconds kSyncBatchDelay{20};
// A sync starts when this many written objects await one. At the second limit, writes pause.
constexpr std::size_t kUnsyncedObjectsPerSync = 16384;
constexpr std::size_t kMaxUnsyncedObjects = 65536;
constexpr std::size_t kMaxReadBackObjects = 256;

}  // namespace

WriteBehind::WriteBehind(Catalog& catalog, DiskIndex& disk_index, Evictor& evictor,
                         Promoter& promoter, const Overwrites& overwrites, Durability& durability,
                         const Drives& drives, disk::CodecThreads& codec_threads,
                         std::uint64_t memory_bytes)
    : catalog_(catalog),
      disk_index_(disk_index),
      evictor_(evictor),
      promoter_(promoter),
      overwrites_(overwrites),
      durability_(durability),
      drives_(drives),
      backlog_(catalog, disk_index, memory_bytes),
      compression_(objects_, disk_index, drives, codec_threads) {}

void WriteBehind::add(Slot slot) {
  backlog_.queue(slot);
  const std::uint64_t group = disk_index_[slot].group;
  if (group == 0 || std::exchange(last_added_group_, group) == group) return;
  for (const Slot member : disk_index_.members_of(group)) backlog_.queue(member);
}

void WriteBehind::after_queueing_all(std::function<void()> callback) {
  if (std::exchange(reading_back_failed_, false)) reading_back_since_ = Clock::now();
  backlog_.after_queueing_all(std::move(callback));
}

void WriteBehind::on_written(const disk::IoCompletion& completion) {
  const Slot slot = completion.tag;
  DiskIndex::Copy& copy = disk_index_.edit(slot);
  const bool ok = !writing_.extract(copy.version).mapped().may_be_lost && completion.ok;
  const std::uint64_t size = objects_.size_of(slot);
  writing_bytes_ -= size;
  speed_.on_written(size);
  errors_ += completion.ok ? 0 : 1;
  if (!completion.ok && error_log_throttle_.allow()) {
    log_warning("a write to '{}' has failed ({} so far); check the drive",
                printable(drives_[copy.drive]->options().folder), errors_);
  }
  if (!ok || !objects_.is_stored(slot) || objects_.is_invalidated(slot)) {
    backlog_.end_write(slot);
    return write_again(slot);
  }
  if (copy.compressed_bytes == 0) copy.checksum = completion.checksum;
  disk_index_.write_record(slot);
  unsynced_.push_back({slot, copy.version, durability_.next_sequence()});
  const bool replaces = overwrites_.is_successor(slot);
  if (objects_[slot].pin == Pin::kHard || copy.group != 0 || replaces) {
    awaiting_sync_.insert(copy.version);
    awaited_sequence_ = durability_.next_sequence();
    durability_.sync_by(replaces ? Clock::now() : Clock::now() + kSyncBatchDelay);
  } else {
    backlog_.end_write(slot);
    catalog_.set_copy(slot, DiskCopy::kWritten);
  }
  if (unsynced_.size() >= kUnsyncedObjectsPerSync) durability_.sync_by(Clock::now());
}

// The kernel reports a failed write-back only once, and not which write it was.
void WriteBehind::on_sync_end(std::uint64_t sequence) {
  for (auto& [version, writing] : writing_) {
    if (drives_[writing.drive]->sync_failed()) writing.may_be_lost = true;
  }
  std::erase_if(unsynced_,
                [&](const Unsynced& written) { return apply_sync_result(written, sequence); });
}

bool WriteBehind::apply_sync_result(const Unsynced& written, std::uint64_t sequence) {
  const Slot slot = written.slot;
  if (disk_index_[slot].version != written.version) return true;
  const bool failed = drives_[disk_index_[slot].drive]->sync_failed();
  if (!failed && written.sequence > sequence) return false;
  const bool was_awaiting_sync = awaiting_sync_.erase(written.version) > 0;
  if (was_awaiting_sync) backlog_.end_write(slot);
  if (!failed) {
    disk_index_.mark_synced(slot);
    if (was_awaiting_sync) catalog_.set_copy(slot, DiskCopy::kWritten);
  } else if (was_awaiting_sync) {
    write_again(slot);
  } else {
    if (to_read_back_.empty()) reading_back_since_ = Clock::now();
    to_read_back_.emplace(written.version, slot);
  }
  return true;
}

// Loads demoted objects whose sync failed, to write them again. Their checksums are verified.
bool WriteBehind::read_back() {
  std::uint64_t bytes = 0;
  std::size_t loading = 0;
  auto next = to_read_back_.begin();
  for (unsigned steps = 0; next != to_read_back_.end() && !reading_back_failed_ &&
                           loading < kMaxReadBackObjects && bytes < kMaxWritingBytes;) {
    const auto [version, slot] = *next;
    const bool wanted = objects_.is_stored(slot) && disk_index_[slot].version == version;
    reading_back_failed_ = wanted && promoter_.has_failed_since(slot, reading_back_since_);
    if (reading_back_failed_) return false;
    const FetchStatus status = wanted ? promoter_.fetch(slot, true) : FetchStatus::kLost;
    if (status == FetchStatus::kNotStarted) return false;
    if (status == FetchStatus::kLoading) {
      bytes += objects_.size_of(slot);
      ++loading;
      ++next;
      continue;
    }
    if (status == FetchStatus::kInMemory) write_again(slot);
    next = to_read_back_.erase(next);
    if (++steps == kMaxWriteSteps) return true;
  }
  return false;
}

// Requeues an object that is in memory and whose disk copy may be invalid.
void WriteBehind::write_again(Slot slot) {
  disk_index_.deallocate(slot);
  if (!objects_.is_stored(slot)) return catalog_.set_copy(slot, DiskCopy::kNone);
  catalog_.revoke_disk_copy(slot);
  if (++disk_index_.edit(slot).failed_writes < disk::kIoAttempts) return backlog_.queue_again(slot);
  skip(slot, {Code::kUnavailable, "a write failed; check the drive and its free space"});
}

Time WriteBehind::advance(Time now, bool may_start) {
  const Time read_back_due = read_back() ? now : Time::max();
  const Time refill_due = backlog_.refill(kMaxWriteSteps) ? now : Time::max();
  const Time writes_due = may_start ? start_writes(now) : Time::max();
  const bool is_awaited =
      waiters() > 0 || backlog_.is_full(KeyKind::kNamed) || !backlog_.has_room(KeyKind::kBlock);
  if (awaited_sequence_ == durability_.next_sequence() && is_awaited) durability_.sync_by(now);
  notify_waiters();
  return std::min({read_back_due, refill_due, writes_due, update_speed(now)});
}

Time WriteBehind::update_speed(Time now) {
  const Time due = speed_.update(now, backlog_.is_long());
  if (is_slow() && now >= next_slow_warning_) {
    next_slow_warning_ = now + std::chrono::minutes(10);
    log_warning(
        "the drives write more slowly than --disk-min-speed, so values without a hard pin may be "
        "evicted before they are written; check the drives");
  }
  return backlog_.set_evictable(is_slow(), kMaxWriteSteps) ? now : due;
}

Time WriteBehind::start_writes(Time now) {
  const bool has_queued = backlog_.next(true) != kNoSlot;
  batch_deadline_ = has_queued ? std::min(batch_deadline_, now + kBatchDelay) : Time::max();
  const bool urgent = waiters() > 0 || overwrites_.waiters() > 0 ||
                      backlog_.bytes() >= kBatchBytes || backlog_.is_long();
  const bool is_batch_due = has_queued && (urgent || now >= batch_deadline_);
  const std::uint64_t queued_before = backlog_.queued_bytes();
  unsigned steps = kMaxWriteSteps;
  while (steps > 0 &&
         (start_next_compressed(steps) || (is_batch_due && steps > 0 && start_next(steps)))) {
  }
  if (backlog_.queued_bytes() < queued_before) {
    // A skip or a removal has made room in the queue, and no completion follows it.
    catalog_.collect_retired();
    return now;
  }
  if (steps == 0) return now;
  return is_batch_due ? Time::max() : batch_deadline_;
}

// A hung drive keeps the memory of its writes, so they may take only a part of a small memory.
bool WriteBehind::has_room_to_write() const {
  return writing_bytes_ <
             std::min(kMaxWritingBytes * drives_.size(), backlog_.max_queued_bytes()) &&
         writing_.size() < kMaxWritingObjects * drives_.size() &&
         unsynced_.size() < kMaxUnsyncedObjects;
}

bool WriteBehind::has_room_to_compress() const {
  return compression_.bytes() < kMaxWritingBytes * drives_.size() &&
         compression_.bytes() + writing_bytes_ < backlog_.max_queued_bytes() &&
         compression_.size() < kMaxWritingObjects * drives_.size();
}

bool WriteBehind::start_next(unsigned& steps) {
  const Slot slot = backlog_.next(waiters() > 0);
  if (slot == kNoSlot ||
      !(compression_.is_enabled() ? has_room_to_compress() : has_room_to_write()))
    return false;
  --steps;
  if (objects_.is_invalidated(slot)) {
    catalog_.unlink(slot, RemovalReason::kInvalidated);
    return true;
  }
  const Result<bool> accepted =
      compression_.is_enabled() ? Result<bool>(compression_.add(slot)) : place(slot, steps);
  if (!accepted.ok()) {
    backlog_.remove(slot);
    catalog_.set_copy(slot, DiskCopy::kNone);
    skip(slot, accepted.error());
    return true;
  }
  if (!*accepted) return false;
  backlog_.begin_write(slot);
  catalog_.set_copy(slot, DiskCopy::kWriting);
  if (!compression_.is_enabled()) write(slot, {});
  return true;
}

bool WriteBehind::start_next_compressed(unsigned& steps) {
  const CompressionQueue::Item* const item = compression_.ready();
  if (item == nullptr) return false;
  const Slot slot = item->slot;
  const bool is_wanted = objects_.is_stored(slot) && !objects_.is_invalidated(slot);
  if (is_wanted && !has_room_to_write()) return false;
  --steps;
  if (!is_wanted) {
    compression_.pop();
    backlog_.end_write(slot);
    catalog_.set_copy(slot, DiskCopy::kNone);
    if (objects_.is_stored(slot)) catalog_.unlink(slot, RemovalReason::kInvalidated);
    return true;
  }
  disk_index_.edit(slot).compressed_bytes = item->result.compressed_bytes;
  disk_index_.edit(slot).checksum = item->result.checksum;
  const Result<bool> placed = place(slot, steps);
  if (placed.ok() && !*placed) return false;
  disk::BufferPool::Buffer compressed = compression_.pop().buffer;
  if (placed.ok()) {
    write(slot, std::move(compressed));
    return true;
  }
  disk_index_.deallocate(slot);
  backlog_.end_write(slot);
  catalog_.set_copy(slot, DiskCopy::kNone);
  skip(slot, placed.error());
  return true;
}

Result<bool> WriteBehind::place(Slot slot, unsigned& steps) {
  const Slot parent = objects_.parent_of(slot);
  const bool parent_was_skipped = objects_.is_stored(parent) &&
                                  objects_[parent].copy == DiskCopy::kNone &&
                                  !backlog_.is_deferred_or_rejected(parent);
  if (parent_was_skipped) return last_skip_;
  Result<bool> placed = allocate_on_disk(slot, steps);
  // Wait for the writes in flight, whose objects may then be evicted to make space.
  if (!placed.ok() && !(writing_.empty() && awaiting_sync_.empty())) return false;
  return placed;
}

void WriteBehind::write(Slot slot, disk::BufferPool::Buffer compressed) {
  const DiskIndex::Copy& copy = disk_index_[slot];
  const std::span<std::byte> payload =
      compressed ? compressed.bytes().first(copy.compressed_bytes) : objects_.bytes_of(slot);
  writing_.emplace_hint(writing_.end(), copy.version, Writing{copy.drive, std::move(compressed)});
  writing_bytes_ += objects_.size_of(slot);
  speed_.on_started(objects_.size_of(slot));
  drives_[copy.drive]->add(disk::Direction::kWrite, disk_index_.request_for(slot, payload));
}

Result<bool> WriteBehind::allocate_on_disk(Slot slot, unsigned& steps,
                                           std::optional<std::size_t> only_drive) {
  const std::uint64_t size = disk_index_.payload_bytes_of(slot);
  std::pair<Code, const char*> error{Code::kUnavailable, "no drive is working; check them"};
  std::array<std::size_t, kMaxDisks> numbers;
  std::size_t count = 0;
  for (std::size_t step = 0; step < drives_.size(); ++step) {
    const std::size_t number = (step + (placed_bytes_ / kStripeBytes)) % drives_.size();
    disk::Drive& drive = *drives_[number];
    if (!drive.is_healthy() || number != only_drive.value_or(number)) continue;
    if (size > drive.allocator().payload_capacity()) {
      error = {Code::kStoreFull, "a value is larger than the disk; raise the disk size"};
    } else if (!only_drive && !drive.budget_allows(size)) {
      error = {Code::kStoreFull, "today's write budget is spent; raise it, or wait for 00:00 UTC"};
    } else {
      numbers[count++] = number;
    }
  }
  if (count == 0) return Error{error.first, error.second};
  const std::span usable(numbers.data(), count);
  const auto allocates = [&](std::size_t drive) { return disk_index_.allocate(slot, drive); };
  const auto is_growing = [&](std::size_t drive) { return drives_[drive]->is_growing_records(); };
  for (Progress evicted = Progress::kDone; evicted != Progress::kFailed;) {
    if (std::ranges::any_of(usable, allocates)) {
      placed_bytes_ += std::min(size, kStripeBytes);
      return true;
    }
    if (steps == 0 || std::ranges::any_of(usable, is_growing)) return false;
    evicted = evictor_.evict_from_disk();
    steps = evicted == Progress::kPending ? 0 : steps - 1;
  }
  return Error{Code::kStoreFull,
               "the disk is full of pinned or leased objects and of blocks that have children; "
               "remove some, or raise the disk size"};
}

void WriteBehind::skip(Slot slot, const Error& reason) {
  backlog_.skip(slot);
  disk_index_.edit(slot).failed_writes = 0;
  skipped_bytes_ += objects_.size_of(slot);
  last_skip_ = reason;
  ++skips_;
}

void WriteBehind::after_writes(std::function<void(Status)> callback) {
  waiters_.emplace(disk_index_.last_version(), std::move(callback));
}

void WriteBehind::notify_waiters() {
  const auto first_key = [](const auto& map) {
    return map.empty() ? UINT64_MAX : map.begin()->first;
  };
  while (!waiters_.empty()) {
    const std::uint64_t version = waiters_.begin()->first;
    const bool is_reading_back = first_key(to_read_back_) <= version;
    if (backlog_.oldest_queued() <= version || compression_.oldest_version() <= version ||
        first_key(writing_) <= version ||
        (!awaiting_sync_.empty() && *awaiting_sync_.begin() <= version) ||
        (is_reading_back && !reading_back_failed_)) {
      return;
    }
    Status outcome;
    if (is_reading_back) {
      outcome =
          fail(Code::kUnavailable,
               "a sync failed, and {} objects cannot be read to be written again; check the drive",
               to_read_back_.size());
    } else if (backlog_.oldest_skipped() <= version) {
      outcome = fail(last_skip_.code, "{} objects are in memory only, because {}",
                     backlog_.skipped_objects(), last_skip_.message);
    }
    waiters_.extract(waiters_.begin()).mapped()(outcome);
  }
}

void WriteBehind::add_stats(Stats& stats) const {
  stats["disk_backlog_bytes"] = backlog_bytes();
  stats["disk_unwritten_bytes"] = unwritten_bytes();
  stats["disk_slow"] = std::uint64_t{is_slow()};
  stats["disk_skipped_writes"] = skips_ + backlog_.evicted_objects();
  stats["disk_skipped_bytes"] = skipped_bytes_ + backlog_.evicted_bytes();
  stats["disk_rejected_writes"] = backlog_.total_rejected_objects();
  stats["disk_rejected_bytes"] = backlog_.total_rejected_bytes();
}

}  // namespace tiffin::store
