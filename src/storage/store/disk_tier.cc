#include "storage/store/disk_tier.h"

#include <poll.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include "util/blocking.h"
#include "util/log.h"

namespace tiffin::store {

DiskTier::DiskTier(Catalog& catalog, Evictor& evictor, Placement& placement,
                   std::uint64_t memory_bytes)
    : catalog_(catalog),
      evictor_(evictor),
      placement_(placement),
      durability_(drives_),
      disk_index_(catalog, drives_, durability_),
      overwrites_(objects_, disk_index_, durability_),
      promoter_(catalog, disk_index_, evictor, placement, drives_, codec_threads_, memory_bytes),
      writes_(catalog, disk_index_, evictor, promoter_, overwrites_, durability_, drives_,
              codec_threads_, memory_bytes),
      scrubber_(catalog, evictor, durability_, drives_) {}

Status DiskTier::close() {
  if (!exists() || phase_ != Phase::kRunning) return {};
  const Status flushed = run_until_done([this](Callback callback) { flush(std::move(callback)); });
  if (flushed.ok()) return {};
  // After a timeout, a pin that was set since the last sync may be missing from its record.
  const bool is_synced = flushed.error().code != Code::kTimeout;
  const std::uint64_t at_risk =
      objects_.count_hard_pins([&](Slot slot) { return !is_synced || !is_durable(slot); });
  if (at_risk > 0) {
    return fail(flushed.error().code, "{} hard pins are not safely on disk: {}", at_risk,
                flushed.error().message);
  }
  log_warning("no hard pin is lost, but the last flush failed: {}", flushed.error().message);
  return {};
}

void DiskTier::process_completions() {
  promoter_.begin_turn();
  bool any = false;
  for (const auto& drive : drives_) {
    const std::vector<disk::IoCompletion> taken = drive->take_completions();
    completions_.insert(completions_.end(), taken.begin(), taken.end());
  }
  const std::vector<disk::CodecResult> results = codec_threads_.take_results();
  completions_.insert(completions_.end(), results.begin(), results.end());
  for (WorkBudget budget = WorkBudget::timed(); !completions_.empty() && !budget.is_spent();
       budget.spend()) {
    any = true;
    const Completion completion = completions_.front();
    completions_.pop_front();
    std::visit([this](const auto& ended) { process(ended); }, completion);
  }
  durability_.process_completions([&](std::uint64_t sequence) {
    any = true;
    writes_.on_sync_end(sequence);
    disk_index_.on_sync_end(sequence);
    overwrites_.on_sync_end();
  });
  if (any) catalog_.collect_retired();
}

void DiskTier::process(const disk::IoCompletion& completion) {
  if (completion.direction == disk::Direction::kRead) return promoter_.on_read(completion);
  writes_.on_written(completion);
}

void DiskTier::process(const disk::CodecResult& result) {
  if (result.direction == disk::Direction::kRead) return promoter_.on_decompressed(result);
  writes_.on_compressed(result);
}

Time DiskTier::advance(Time now) {
  constexpr std::chrono::seconds kTick{1};
  if (admission_) admission_->set_tick(static_cast<std::uint64_t>(now.time_since_epoch() / kTick));
  const Time retries_due = promoter_.advance(now);
  const auto reads_due = [&] {
    return completions_.empty() && !promoter_.is_making_space() ? retries_due : now;
  };
  if (is_starting()) {
    for (const auto& drive : drives_) drive->submit_reads();
    const bool syncs = phase_ == Phase::kCommitting && durability_.waiters() > 0;
    return std::min(reads_due(), syncs ? durability_.advance(now) : Time::max());
  }
  const Time writes_due =
      writes_.advance(now, !durability_.stalled(now) && !scrubber_.is_zeroing());
  overwrites_.advance(writes_.skips(), writes_.last_skip());
  const Time scrub_due = scrubber_.advance(now);
  const Time sync_due = durability_.advance(now);
  const bool more_writes_follow =
      writes_due <= now || !completions_.empty() || writes_.is_compressing();
  for (const auto& drive : drives_) drive->submit(more_writes_follow);
  return std::min({reads_due(), writes_due, scrub_due, sync_due});
}

// An object goes straight to the queue if a call may wait for it: this put, or a later one that
// finds the queue full. Any other is deferred, and so may be evicted before it is written.
void DiskTier::on_commit(std::span<const Slot> slots, bool atomic) {
  if (!exists()) return;
  const bool is_group = atomic && slots.size() > 1;
  if (is_group) disk_index_.begin_group(slots);
  if (!is_group) decide_admission(slots);
  for (const Slot slot : slots) {
    const Object& object = objects_[slot];
    const bool is_block = object.kind == KeyKind::kBlock;
    if (object.pin == Pin::kHard ||
        (!is_block && (!writes_.is_slow() || overwrites_.is_successor(slot)))) {
      writes_.add(slot);
    } else if (is_block && admission_ && admission_->is_rejected(slot)) {
      writes_.backlog().reject(slot);
    } else {
      writes_.backlog().defer(slot);
    }
  }
}

// A pin or a replica shows that the writer wants the block kept, so such a block is admitted.
void DiskTier::decide_admission(std::span<const Slot> slots) {
  if (!admission_) return;
  std::vector<Slot> blocks;
  for (const Slot slot : slots) {
    const Object& object = objects_[slot];
    if (object.kind == KeyKind::kBlock && object.pin == Pin::kNone && object.replicas == 1)
      blocks.push_back(slot);
  }
  admission_->decide(blocks);
}

void DiskTier::on_state_change(Slot slot) {
  disk_index_.write_record_state(slot);
  if (!writes_.backlog().is_deferred_or_rejected(slot)) return;
  if (objects_[slot].pin == Pin::kHard) writes_.add(slot);
  if (objects_[slot].pin == Pin::kSoft) writes_.backlog().defer(slot);
}

// Rejected blocks fill memory if they are leased, or if they are one prompt's. Writing them does
// not help a put that its quota refuses.
bool DiskTier::request_memory(std::string_view namespace_name, Pin pin) {
  if (is_starting() || (pin != Pin::kHard && writes_.is_slow())) return false;
  WriteBacklog& backlog = writes_.backlog();
  if (backlog.rejected_bytes() == 0 || catalog_.tiers().quotas().find(namespace_name) != nullptr)
    return backlog.bytes() > 0;
  backlog.request_memory();
  return true;
}

void DiskTier::on_hidden(Slot slot) {
  if (!exists()) return;
  disk_index_.write_record_state(slot);
  overwrites_.hide_old(slot);
  durability_.record_erasure(hash_key(objects_.key_of(slot)), disk_index_[slot].drive);
}

void DiskTier::on_invalidate() {
  if (exists()) durability_.record_invalidation();
  scrubber_.record_removal();
}

bool DiskTier::can_add_waiter() const {
  return writes_.waiters() + durability_.waiters() + overwrites_.waiters() + scrubber_.waiters() <
         kMaxWaiters;
}

void DiskTier::after_erasures(Callback callback) {
  durability_.after_sync([this, callback = std::move(callback)] {
    callback(check_erasures(durability_.failed_drives()));
  });
}

void DiskTier::after_erasures(std::span<const std::string_view> keys, Callback callback) {
  std::vector<KeyHash> hashes(keys.size());
  std::ranges::transform(keys, hashes.begin(), hash_key);
  overwrites_.after_old_values(
      hashes, [this, hashes, callback = std::move(callback)](const Status& erased) {
        if (!erased.ok()) return callback(erased);
        durability_.after_sync([this, hashes, callback] {
          std::uint64_t drives = 0;
          for (const KeyHash key : hashes) drives |= durability_.failed_drives_of(key);
          callback(check_erasures(drives));
        });
      });
}

Status DiskTier::check_erasures(std::uint64_t drives) const {
  if (drives == 0) return {};
  return fail(
      Code::kUnavailable,
      "done in memory, but '{}' cannot be written, so a restart could undo it; check the "
      "drive, and repeat the call",
      printable(drives_[static_cast<std::size_t>(std::countr_zero(drives))]->options().folder));
}

void DiskTier::flush(Callback callback) {
  const ResultCheck check_result = [this,
                                    reported = reported_losses_](const Status& written) -> Status {
    TIFFIN_TRY(check_drives());
    TIFFIN_TRY(written);
    reported_losses_ = promoter_.unsynced_losses();
    if (reported_losses_ == reported) return {};
    return fail(Code::kUnavailable,
                "{} objects were lost before they were synced; check the drives",
                reported_losses_ - reported);
  };
  after_recovery([this, check_result, callback = std::move(callback)] {
    writes_.after_queueing_all(
        [this, check_result, callback] { flush_queued(check_result, callback); });
  });
}

void DiskTier::zero_removed(const Callback& callback) {
  if (!scrubber_.has_work()) return callback({});
  after_recovery([this, callback] {
    writes_.after_writes([this, callback](const Status&) { scrubber_.after_pass(callback); });
  });
}

void DiskTier::flush_queued(const ResultCheck& check_result, const Callback& callback) {
  if (!scrubber_.has_work()) return persist(check_result, callback, disk::kIoAttempts);
  // A removed value's disk space is freed only when its write has completed.
  writes_.after_writes([this, check_result, callback](const Status&) {
    scrubber_.after_pass([this, check_result, callback](const Status& scrubbed) {
      persist(
          check_result,
          [callback, scrubbed](const Status& status) { callback(status.ok() ? scrubbed : status); },
          disk::kIoAttempts);
    });
  });
}

void DiskTier::make_durable(std::span<const Slot> slots, const Callback& callback) {
  if (!exists())
    return callback(fail(Code::kUnavailable, "the node has no disk; start it with one"));
  // The slots may be reused before the writes complete, so fingerprints identify the objects.
  std::vector<std::pair<Slot, std::uint64_t>> objects;
  for (const Slot slot : slots) {
    writes_.add(slot);
    if (objects_.is_stored(slot)) objects.emplace_back(slot, objects_.fingerprint_of(slot));
  }
  const ResultCheck check_result = [this,
                                    objects = std::move(objects)](const Status& written) -> Status {
    const auto is_at_risk = [&](const std::pair<Slot, std::uint64_t>& object) {
      return objects_.is_stored(object.first) &&
             objects_.fingerprint_of(object.first) == object.second && !is_durable(object.first);
    };
    if (std::ranges::none_of(objects, is_at_risk)) return {};
    TIFFIN_TRY(written);
    TIFFIN_TRY(check_drives());
    return fail(Code::kUnavailable,
                "a value was evicted from the disk; raise the disk size, or try again");
  };
  persist(check_result, callback, disk::kIoAttempts);
}

bool DiskTier::is_durable(Slot slot) {
  return disk_index_.is_durable(slot) && !disk_index_.is_on_failed_drive(slot);
}

// A drive whose records could not be written accepts no values until a sync succeeds.
void DiskTier::after_recovery(const std::function<void()>& callback) {
  if (std::ranges::all_of(drives_, &disk::Drive::is_healthy)) return callback();
  durability_.after_sync(callback);
}

// The first sync makes the objects durable, and the second the seals of their commit groups. If any
// sync fails meanwhile, objects are queued to be written again, so the pass is repeated.
void DiskTier::persist(const ResultCheck& check_result, const Callback& callback, unsigned passes) {
  const auto finish_pass = [this, check_result, callback, passes,
                            failures = durability_.failures()](const Status& written) {
    if (durability_.failures() == failures) return callback(check_result(written));
    if (passes > 1) return persist(check_result, callback, passes - 1);
    callback(check_result(fail(Code::kUnavailable, "the drives keep failing to sync; check them")));
  };
  writes_.after_writes([this, finish_pass](const Status& written) {
    durability_.after_sync([this, finish_pass, written] {
      if (!disk_index_.has_unsynced_seals()) return finish_pass(written);
      durability_.after_sync([finish_pass, written] { finish_pass(written); });
    });
  });
}

Status DiskTier::check_drives() const {
  for (const auto& drive : drives_) {
    const std::string folder = printable(drive->options().folder);
    if (drive->metadata_writer().has_lost_files()) {
      return fail(Code::kUnavailable,
                  "a file in '{}' was truncated or deleted, so its data is no longer durable; "
                  "restart the node",
                  folder);
    }
    if (drive->sync_failed()) {
      return fail(Code::kUnavailable,
                  "'{}' cannot be written or synced; check the drive and its free space", folder);
    }
  }
  return {};
}

void DiskTier::write(std::span<const Slot> slots, Callback callback) {
  for (const Slot slot : slots) writes_.add(slot);
  writes_.after_writes(std::move(callback));
}

DiskTier::Location DiskTier::locate(Slot slot) {
  if (!objects_.has_value(slot) || objects_[slot].copy != DiskCopy::kWritten) return {};
  const DiskIndex::Copy& copy = disk_index_[slot];
  if (copy.compressed_bytes > 0) return {};
  return {copy.drive, copy.checksum, disk_index_.pieces_of(slot)};
}

std::vector<std::string> DiskTier::payload_paths() const {
  std::vector<std::string> paths;
  for (const auto& drive : drives_)
    paths.push_back(fmt::format("{}/{}", drive->options().folder, disk::kPayloadsName));
  return paths;
}

std::uint64_t DiskTier::capacity_bytes() const {
  std::uint64_t total = 0;
  for (const auto& drive : drives_) total += drive->options().size_bytes;
  return total;
}

std::uint64_t DiskTier::used_bytes() const {
  std::uint64_t total = 0;
  for (const auto& drive : drives_) total += drive->allocator().used_bytes();
  return total;
}

Stats DiskTier::stats() const {
  const auto sum = [&](auto counter) {
    std::uint64_t total = 0;
    for (const auto& drive : drives_) total += std::invoke(counter, *drive);
    return total;
  };
  std::string methods;
  for (const auto& drive : drives_) {
    methods +=
        (methods.empty() ? "" : "; ") + (drive->is_healthy() ? drive->io_method() : "failed");
  }
  Stats stats{
      {"disk_io", exists() ? methods : "none"},
      {"disk_restoring", std::uint64_t{is_starting()}},
      {"disk_capacity_bytes", capacity_bytes()},
      {"disk_used_bytes", used_bytes()},
      {"disk_operations", sum(&disk::Drive::operations)},
      {"disk_read_bytes", sum(&disk::Drive::read_bytes)},
      {"disk_written_bytes", sum(&disk::Drive::written_bytes)},
      {"disk_errors", std::reduce(corrupt_at_start_.begin(), corrupt_at_start_.end()) +
                          writes_.errors() + promoter_.errors() + sum(&disk::Drive::errors)},
      {"promotions", promoter_.promotions()},
  };
  disk_index_.add_stats(stats);
  writes_.add_stats(stats);
  return stats;
}

void DiskTier::on_disk_copy_removed(Slot slot) {
  writes_.backlog().remove(slot);
  disk_index_.erase_record(slot);
  overwrites_.drop_old(slot);
  if (objects_[slot].hidden) scrubber_.record_removal();
}

Status DiskTier::run_until_done(const std::function<void(Callback)>& begin,
                                const LockSharing& lock) {
  constexpr std::chrono::seconds kStallTimeout{60};
  const auto outcome = std::make_shared<std::optional<Status>>();
  begin([outcome](const Status& status) { *outcome = status; });
  for (Time deadline = Clock::now() + kStallTimeout; Clock::now() < deadline;) {
    event_fd_.clear();
    process_completions();
    const Time due = advance(Clock::now());
    if (*outcome) return outcome->value();
    pollfd watched{event_fd_.fd().get(), POLLIN, 0};
    // An event loop that shares the lock may take the event, so the wait must be short then.
    const Time until =
        std::min(due, lock.unlock ? Clock::now() + std::chrono::milliseconds(1) : deadline);
    lock.without_lock([&] {
      if (poll_until({&watched, 1}, until) > 0) deadline = Clock::now() + kStallTimeout;
    });
  }
  return fail(Code::kTimeout, "a drive has not responded for {} s; check it",
              kStallTimeout.count());
}

}  // namespace tiffin::store
