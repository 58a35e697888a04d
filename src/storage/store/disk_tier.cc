#include "storage/store/disk_tier.h"

#include <poll.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include "util/log.h"

namespace tiffin::store {

DiskTier::DiskTier(Catalog& catalog, Evictor& evictor, Placement& placement,
                   std::uint64_t memory_bytes)
    : catalog_(catalog),
      evictor_(evictor),
      placement_(placement),
      durability_(drives_),
      ledger_(catalog, drives_, durability_),
      overwrites_(objects_, ledger_, durability_),
      loader_(catalog, ledger_, evictor, placement, drives_, memory_bytes),
      writes_(catalog, ledger_, evictor, loader_, overwrites_, durability_, drives_, memory_bytes),
      scrubber_(catalog, evictor, durability_, drives_) {}

Status DiskTier::close() {
  if (!exists() || phase_ != Phase::kRunning) return {};
  const Status flushed = await([this](Then then) { flush(std::move(then)); });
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

void DiskTier::collect() {
  bool any = false;
  for (const auto& drive : drives_) {
    for (const disk::Moved& moved : drive->take_moved()) {
      any = true;
      if (moved.direction == disk::Direction::kRead) {
        loader_.on_read(moved);
      } else {
        writes_.on_written(moved);
      }
    }
  }
  durability_.collect([&](std::uint64_t ticket) {
    any = true;
    writes_.on_sync_end(ticket);
    ledger_.on_sync_end(ticket);
    overwrites_.on_sync_end();
  });
  if (any) catalog_.collect_retired();
}

Time DiskTier::advance(Time now) {
  if (phase_ == Phase::kPrepared) return Time::max();
  if (phase_ == Phase::kRecording) return durability_.advance(now);
  const Time reads_due = loader_.advance(now);
  const Time writes_due =
      writes_.advance(now, !durability_.stalled(now) && !scrubber_.is_zeroing());
  overwrites_.advance(writes_.skips(), writes_.last_skip());
  const Time scrub_due = scrubber_.advance(now);
  const Time sync_due = durability_.advance(now);
  for (const auto& drive : drives_) drive->send();
  return std::min({reads_due, writes_due, scrub_due, sync_due});
}

void DiskTier::on_commit(std::span<const Slot> slots, bool atomic) {
  if (!exists()) return;
  if (atomic && slots.size() > 1) ledger_.begin_group(slots);
  for (const Slot slot : slots) writes_.add(slot);
}

void DiskTier::on_hidden(Slot slot) {
  if (!exists()) return;
  ledger_.record_pin(slot);
  overwrites_.hide_old(slot);
  durability_.note_erasure(hash_key(objects_.key_of(slot)), ledger_[slot].drive);
}

void DiskTier::on_invalidate() {
  if (exists()) durability_.note_invalidation();
  scrubber_.note_removal();
}

bool DiskTier::can_take_waiter() const {
  return writes_.waiters() + durability_.waiters() + overwrites_.waiters() + scrubber_.waiters() <
         kMaxWaiters;
}

void DiskTier::after_erasures(Then then) {
  durability_.after_sync(
      [this, then = std::move(then)] { then(check_erasures(durability_.unsafe_drives())); });
}

void DiskTier::after_erasures(std::span<const std::string_view> keys, Then then) {
  std::vector<KeyHash> hashes(keys.size());
  std::ranges::transform(keys, hashes.begin(), hash_key);
  overwrites_.after_old_values(hashes, [this, hashes, then = std::move(then)](const Status& gone) {
    if (!gone.ok()) return then(gone);
    durability_.after_sync([this, hashes, then] {
      std::uint64_t drives = 0;
      for (const KeyHash key : hashes) drives |= durability_.unsafe_drives_of(key);
      then(check_erasures(drives));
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

void DiskTier::flush(Then then) {
  const Verdict verdict = [this, reported = reported_losses_](const Status& written) -> Status {
    TIFFIN_TRY(check_drives());
    TIFFIN_TRY(written);
    reported_losses_ = loader_.unsynced_losses();
    if (reported_losses_ == reported) return {};
    return fail(Code::kUnavailable,
                "{} objects were lost before they were synced; check the drives",
                reported_losses_ - reported);
  };
  after_recovery([this, verdict, then = std::move(then)] {
    writes_.retry_skipped();
    if (!scrubber_.has_work()) return persist(verdict, then, disk::kIoAttempts);
    // A removed value's disk space is freed only when its write has completed.
    writes_.after_writes([this, verdict, then](const Status&) {
      scrubber_.after_pass([this, verdict, then](const Status& scrubbed) {
        persist(
            verdict,
            [then, scrubbed](const Status& status) { then(status.ok() ? scrubbed : status); },
            disk::kIoAttempts);
      });
    });
  });
}

void DiskTier::make_durable(std::span<const Slot> slots, const Then& then) {
  if (!exists()) return then(fail(Code::kUnavailable, "the node has no disk; start it with one"));
  // The slots may be reused before the writes complete, so fingerprints identify the objects.
  std::vector<std::pair<Slot, std::uint64_t>> objects;
  for (const Slot slot : slots) {
    writes_.add(slot);
    if (objects_.is_stored(slot)) objects.emplace_back(slot, objects_.fingerprint_of(slot));
  }
  const Verdict verdict = [this, objects = std::move(objects)](const Status& written) -> Status {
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
  persist(verdict, then, disk::kIoAttempts);
}

bool DiskTier::is_durable(Slot slot) {
  return ledger_.is_durable(slot) && !ledger_.is_on_failed_drive(slot);
}

// A drive whose records could not be written accepts no values until a sync succeeds.
void DiskTier::after_recovery(const std::function<void()>& then) {
  if (std::ranges::all_of(drives_, &disk::Drive::is_sound)) return then();
  durability_.after_sync(then);
}

// The first sync makes the objects durable, and the second the seals of their commit groups. If any
// sync fails meanwhile, objects are queued to be written again, so the pass is repeated.
void DiskTier::persist(const Verdict& verdict, const Then& then, unsigned passes) {
  const auto judge = [this, verdict, then, passes,
                      failures = durability_.failures()](const Status& written) {
    if (durability_.failures() == failures) return then(verdict(written));
    if (passes > 1) return persist(verdict, then, passes - 1);
    then(verdict(fail(Code::kUnavailable, "the drives keep failing to sync; check them")));
  };
  writes_.after_writes([this, judge](const Status& written) {
    durability_.after_sync([this, judge, written] {
      if (!ledger_.has_unsynced_seals()) return judge(written);
      durability_.after_sync([judge, written] { judge(written); });
    });
  });
}

Status DiskTier::check_drives() const {
  for (const auto& drive : drives_) {
    const std::string folder = printable(drive->options().folder);
    if (drive->scribe().has_lost_files()) {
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

void DiskTier::write(std::span<const Slot> slots, Then then) {
  for (const Slot slot : slots) writes_.add(slot);
  writes_.after_writes(std::move(then));
}

DiskTier::Location DiskTier::locate(Slot slot) {
  if (!objects_.has_value(slot) || objects_[slot].copy != DiskCopy::kWritten) return {};
  const Ledger::Copy& copy = ledger_[slot];
  return {copy.drive, copy.sum,
          drives_[copy.drive]->space().pieces(copy.place, objects_.size_of(slot))};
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
  for (const auto& drive : drives_) total += drive->space().used_bytes();
  return total;
}

Stats DiskTier::stats() const {
  const auto sum = [&](auto figure) {
    std::uint64_t total = 0;
    for (const auto& drive : drives_) total += std::invoke(figure, *drive);
    return total;
  };
  std::string methods;
  for (const auto& drive : drives_) {
    methods += (methods.empty() ? "" : "; ") + (drive->is_sound() ? drive->io_method() : "failed");
  }
  return {
      {"disk_io", exists() ? methods : "none"},
      {"disk_objects", ledger_.recorded_objects()},
      {"disk_capacity_bytes", capacity_bytes()},
      {"disk_used_bytes", used_bytes()},
      {"disk_backlog_bytes", writes_.backlog_bytes()},
      {"disk_operations", sum(&disk::Drive::operations)},
      {"disk_read_bytes", sum(&disk::Drive::read_bytes)},
      {"disk_written_bytes", sum(&disk::Drive::written_bytes)},
      {"disk_skipped_writes", writes_.skips()},
      {"disk_errors", std::reduce(damaged_at_start_.begin(), damaged_at_start_.end()) +
                          writes_.errors() + loader_.errors() + sum(&disk::Drive::errors)},
      {"promotions", loader_.promotions()},
  };
}

void DiskTier::on_copy_unwanted(Slot slot) {
  writes_.remove(slot);
  ledger_.erase_record(slot);
  overwrites_.drop_old(slot);
  if (objects_[slot].hidden) scrubber_.note_removal();
}

Status DiskTier::await(const std::function<void(Then)>& begin) {
  constexpr std::chrono::seconds kPatience{60};
  const auto outcome = std::make_shared<std::optional<Status>>();
  begin([outcome](const Status& status) { *outcome = status; });
  for (Time give_up = Clock::now() + kPatience; Clock::now() < give_up;) {
    bell_.clear();
    collect();
    const Time due = advance(Clock::now());
    if (*outcome) return outcome->value();
    pollfd watched{bell_.fd().get(), POLLIN, 0};
    if (::poll(&watched, 1, poll_timeout(std::min(due, give_up))) > 0)
      give_up = Clock::now() + kPatience;
  }
  return fail(Code::kTimeout, "a drive has not responded for {} s; check it", kPatience.count());
}

}  // namespace tiffin::store
