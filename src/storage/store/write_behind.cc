#include "storage/store/write_behind.h"

#include <algorithm>
#include <ranges>

namespace tiffin::store {
namespace {

constexpr std::uint64_t kMaxBacklogBytes = 4 * kGiB;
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
constexpr std::size_t kMaxUnsyncedObjects = 65536;
constexpr std::size_t kMaxReadBackObjects = 1024;

}  // namespace

WriteBehind::WriteBehind(Catalog& catalog, DiskIndex& disk_index, Evictor& evictor,
                         Promoter& promoter, const Overwrites& overwrites, Durability& durability,
                         const Drives& drives, std::uint64_t memory_bytes)
    : catalog_(catalog),
      disk_index_(disk_index),
      evictor_(evictor),
      promoter_(promoter),
      overwrites_(overwrites),
      durability_(durability),
      drives_(drives),
      max_backlog_bytes_(std::min(memory_bytes / 2, kMaxBacklogBytes)) {}

// A block on disk is useless without its ancestors, so those go first.
void WriteBehind::add(Slot slot) {
  std::vector<Slot> chain;
  for (; objects_.is_stored(slot) && objects_[slot].copy == DiskCopy::kNone;
       slot = objects_.parent_of(slot)) {
    chain.push_back(slot);
  }
  for (const Slot block : chain | std::views::reverse) enqueue(block);
}

void WriteBehind::enqueue(Slot slot) {
  DiskIndex::Copy& copy = disk_index_[slot];
  if (copy.version == 0) copy.version = disk_index_.next_version();
  skipped_.erase(slot);
  queued_.set_priority(slot, copy.version);
  queued_.insert(slot);
  backlog_bytes_ += objects_.size_of(slot);
  catalog_.set_copy(slot, DiskCopy::kQueued);
}

void WriteBehind::remove(Slot slot) {
  if (queued_.contains(slot)) backlog_bytes_ -= objects_.size_of(slot);
  queued_.erase(slot);
  skipped_.erase(slot);
}

void WriteBehind::retry_skipped() {
  while (skipped_.size() > 0) enqueue(skipped_.top());
  if (std::exchange(reading_back_failed_, false)) reading_back_since_ = Clock::now();
}

void WriteBehind::on_written(const disk::IoCompletion& completion) {
  const Slot slot = completion.tag;
  DiskIndex::Copy& copy = disk_index_[slot];
  const bool ok = !writing_.extract(copy.version).mapped().may_be_lost && completion.ok;
  const std::uint64_t size = objects_.size_of(slot);
  writing_bytes_ -= size;
  errors_ += completion.ok ? 0 : 1;
  if (!ok || !objects_.is_stored(slot) || objects_.is_invalidated(slot)) {
    backlog_bytes_ -= size;
    return write_again(slot);
  }
  copy.checksum = completion.checksum;
  disk_index_.write_record(slot);
  unsynced_.push_back({slot, copy.version, durability_.next_sequence()});
  const bool replaces = overwrites_.is_successor(slot);
  if (objects_[slot].pin == Pin::kHard || copy.group != 0 || replaces) {
    awaiting_sync_.insert(copy.version);
    awaited_sequence_ = durability_.next_sequence();
    durability_.sync_by(replaces ? Clock::now() : Clock::now() + kSyncBatchDelay);
  } else {
    backlog_bytes_ -= size;
    catalog_.set_copy(slot, DiskCopy::kWritten);
  }
  if (unsynced_.size() >= kMaxUnsyncedObjects) durability_.sync_by(Clock::now());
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
  if (was_awaiting_sync) backlog_bytes_ -= objects_.size_of(slot);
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
void WriteBehind::read_back() {
  std::uint64_t bytes = 0;
  auto next = to_read_back_.begin();
  for (std::size_t steps = 0; next != to_read_back_.end() && !reading_back_failed_ &&
                              steps < kMaxReadBackObjects && bytes < kMaxWritingBytes;) {
    const auto [version, slot] = *next;
    const bool wanted = objects_.is_stored(slot) && disk_index_[slot].version == version;
    reading_back_failed_ = wanted && promoter_.has_failed_since(slot, reading_back_since_);
    if (reading_back_failed_) return;
    const FetchStatus status = wanted ? promoter_.fetch(slot, true) : FetchStatus::kLost;
    if (status == FetchStatus::kNotStarted) return;
    if (status == FetchStatus::kLoading) {
      bytes += objects_.size_of(slot);
      ++steps;
      ++next;
      continue;
    }
    if (status == FetchStatus::kInMemory) write_again(slot);
    next = to_read_back_.erase(next);
  }
}

// Requeues an object that is in memory and whose disk copy may be invalid.
void WriteBehind::write_again(Slot slot) {
  disk_index_.deallocate(slot);
  if (!objects_.is_stored(slot)) return catalog_.set_copy(slot, DiskCopy::kNone);
  catalog_.revoke_disk_copy(slot);
  if (++disk_index_[slot].failed_writes < disk::kIoAttempts) return enqueue(slot);
  skip(slot, {Code::kUnavailable, "a write failed; check the drive and its free space"});
}

Time WriteBehind::advance(Time now, bool may_start) {
  read_back();
  const Time due = may_start ? start_writes(now) : Time::max();
  if (awaited_sequence_ == durability_.next_sequence() && (!waiters_.empty() || is_backlog_full()))
    durability_.sync_by(now);
  notify_waiters();
  return due;
}

Time WriteBehind::start_writes(Time now) {
  if (queued_.size() == 0) return batch_deadline_ = Time::max();
  batch_deadline_ = std::min(batch_deadline_, now + kBatchDelay);
  const bool urgent = !waiters_.empty() || overwrites_.waiters() > 0 ||
                      backlog_bytes_ >= kBatchBytes || is_backlog_full();
  if (!urgent && now < batch_deadline_) return batch_deadline_;
  std::size_t steps = 0;
  while (steps < kMaxWritingObjects && start_next()) ++steps;
  return steps == kMaxWritingObjects ? now : Time::max();
}

bool WriteBehind::start_next() {
  if (queued_.size() == 0 || writing_bytes_ >= kMaxWritingBytes * drives_.size() ||
      writing_.size() >= kMaxWritingObjects * drives_.size()) {
    return false;
  }
  const Slot slot = queued_.top();
  if (objects_.is_invalidated(slot)) {
    catalog_.unlink(slot, RemovalReason::kInvalidated);
    return true;
  }
  const Slot parent = objects_.parent_of(slot);
  const bool parent_was_skipped =
      objects_.is_stored(parent) && objects_[parent].copy == DiskCopy::kNone;
  const Status placed = parent_was_skipped ? last_skip_ : allocate_on_disk(slot);
  if (!placed.ok()) {
    // Wait for the writes in flight, whose objects may then be evicted to make space.
    if (!parent_was_skipped && !(writing_.empty() && awaiting_sync_.empty())) return false;
    remove(slot);
    catalog_.set_copy(slot, DiskCopy::kNone);
    skip(slot, placed.error());
    return true;
  }
  queued_.erase(slot);
  writing_.emplace(disk_index_[slot].version, Writing{disk_index_[slot].drive});
  writing_bytes_ += objects_.size_of(slot);
  catalog_.set_copy(slot, DiskCopy::kWriting);
  drives_[disk_index_[slot].drive]->add(disk::Direction::kWrite,
                                        disk_index_.request_for(slot, objects_.bytes_of(slot)));
  return true;
}

Status WriteBehind::allocate_on_disk(Slot slot, std::optional<std::size_t> only_drive) {
  const std::uint64_t size = objects_.size_of(slot);
  Error error{Code::kUnavailable, "no drive is working; check them"};
  std::vector<std::size_t> usable;
  for (std::size_t step = 0; step < drives_.size(); ++step) {
    const std::size_t number = (step + (placed_bytes_ / kStripeBytes)) % drives_.size();
    disk::Drive& drive = *drives_[number];
    if (!drive.is_healthy() || number != only_drive.value_or(number)) continue;
    if (size > drive.allocator().payload_capacity()) {
      error = {Code::kStoreFull, "a value is larger than the disk; raise the disk size"};
    } else if (!only_drive && !drive.budget_allows(size)) {
      error = {Code::kStoreFull, "today's write budget is spent; raise it, or wait for 00:00 UTC"};
    } else {
      usable.push_back(number);
    }
  }
  if (usable.empty()) return error;
  do {
    if (std::ranges::any_of(usable,
                            [&](std::size_t drive) { return disk_index_.allocate(slot, drive); })) {
      placed_bytes_ += std::min(size, kStripeBytes);
      return {};
    }
  } while (evictor_.evict_from_disk());
  return Error{Code::kStoreFull,
               "the disk is full of pinned or leased objects and of blocks that have children; "
               "remove some, or raise the disk size"};
}

void WriteBehind::skip(Slot slot, const Error& reason) {
  skipped_.set_priority(slot, disk_index_[slot].version);
  skipped_.insert(slot);
  disk_index_[slot].failed_writes = 0;
  last_skip_ = reason;
  ++skips_;
}

void WriteBehind::after_writes(std::function<void(Status)> callback) {
  waiters_.emplace(disk_index_.last_version(), std::move(callback));
}

void WriteBehind::notify_waiters() {
  const auto oldest = [](const SlotHeap& heap) {
    return heap.size() > 0 ? heap.priority(heap.top()) : UINT64_MAX;
  };
  const auto first_key = [](const auto& map) {
    return map.empty() ? UINT64_MAX : map.begin()->first;
  };
  while (!waiters_.empty()) {
    const std::uint64_t version = waiters_.begin()->first;
    const bool is_reading_back = first_key(to_read_back_) <= version;
    if (oldest(queued_) <= version || first_key(writing_) <= version ||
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
    } else if (oldest(skipped_) <= version) {
      outcome = fail(last_skip_.code, "{} objects are in memory only, because {}", skipped_.size(),
                     last_skip_.message);
    }
    waiters_.extract(waiters_.begin()).mapped()(outcome);
  }
}

}  // namespace tiffin::store
