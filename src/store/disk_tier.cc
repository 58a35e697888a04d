#include "store/disk_tier.h"

#include <poll.h>

#include <algorithm>
#include <filesystem>

namespace tiffin::store {

DiskTier::DiskTier(Catalog& catalog, Evictor& evictor, Placement& placement,
                   std::uint64_t memory_bytes)
    : catalog_(catalog),
      evictor_(evictor),
      placement_(placement),
      durability_(drives_),
      ledger_(catalog, drives_, durability_),
      writes_(catalog, ledger_, evictor, drives_, memory_bytes),
      loader_(catalog, ledger_, evictor, placement, drives_, memory_bytes) {}

Status DiskTier::open(const NodeOptions& options) {
  if (options.disks.size() > kMaxDisks) {
    return invalid("there are {} disks and the limit is {}", options.disks.size(), kMaxDisks);
  }
  TIFFIN_LET(bell, Bell::create());
  bell_ = std::move(bell);
  if (options.disks.empty()) return {};
  placement_.align_for_direct_io();

  disk::FileSystem& files =
      options.file_system != nullptr ? *options.file_system : disk::real_file_system();
  std::vector<disk::Survey> surveys(options.disks.size());
  for (const DiskOptions& disk : options.disks) {
    for (const auto& earlier : drives_) {
      std::error_code absent;
      if (!std::filesystem::equivalent(disk.folder, earlier->options().folder, absent)) continue;
      return invalid("the folder '{}' is given twice; give one for each drive",
                     printable(disk.folder));
    }
    TIFFIN_LET(drive, disk::Drive::open(disk, files, surveys[drives_.size()]));
    TIFFIN_TRY(drive->start(bell_));
    damaged_at_start_ += surveys[drives_.size()].damaged;
    drives_.push_back(std::move(drive));
  }
  catalog_.disk_policy().expect(capacity_bytes());
  const auto sync = [this] {
    return await([this](Then then) { after_erasures(std::move(then)); });
  };
  const auto log = [&](const std::string& line) {
    if (options.log) options.log(line);
  };
  return restore({catalog_, ledger_, evictor_, writes_, drives_, sync, log,
                  options.network.is_pooled(), lineage_},
                 std::move(surveys));
}

Status DiskTier::close() {
  if (!exists()) return {};
  return await([this](Then then) { flush(std::move(then)); });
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
  if (any) catalog_.collect_retired();
}

Time DiskTier::advance(Time now) {
  loader_.advance();
  const bool was_stalled = durability_.stalled(now);
  const Time writes_due = was_stalled ? Time::max() : writes_.advance(now);
  const Time sync_due = durability_.advance(now);
  for (const auto& drive : drives_) drive->send();
  return was_stalled && !durability_.stalled(now) ? now : std::min(writes_due, sync_due);
}

void DiskTier::on_commit(std::span<const Slot> slots, bool atomic) {
  if (!exists()) return;
  if (atomic && slots.size() > 1) ledger_.begin_group(slots);
  for (const Slot slot : slots) writes_.add(slot);
}

void DiskTier::after_erasures(Then then) {
  durability_.after_sync([this, then = std::move(then)] {
    const auto unsafe = std::ranges::find_if(drives_, [](const auto& drive) {
      return drive->scribe().health() == disk::Health::kUnsafe;
    });
    if (unsafe == drives_.end()) return then({});
    then(fail(Code::kUnavailable,
              "done in memory, but '{}' cannot be written, so a restart could undo it; empty that "
              "folder before the next start",
              printable((*unsafe)->options().folder)));
  });
}

// The first sync makes the objects durable, and the second the seals of their groups.
void DiskTier::flush(Then then) {
  writes_.retry_skipped();
  writes_.after_writes([this, then = std::move(then)](const Status& written) {
    durability_.after_sync([this, then, written] {
      durability_.after_sync([this, then, written] {
        const Status health = health_since_last_flush();
        then(written.ok() ? health : written);
      });
    });
  });
}

void DiskTier::write(std::span<const Slot> slots, Then then) {
  for (const Slot slot : slots) writes_.add(slot);
  writes_.after_writes(std::move(then));
}

DiskTier::Location DiskTier::locate(Slot slot) {
  if (!catalog_.has_value(slot) || catalog_[slot].copy != DiskCopy::kWritten) return {};
  const Ledger::Copy& copy = ledger_[slot];
  return {copy.drive, copy.sum,
          drives_[copy.drive]->space().pieces(copy.place, catalog_.size_of(slot))};
}

std::vector<std::string> DiskTier::payload_paths() const {
  std::vector<std::string> paths;
  for (const auto& drive : drives_) {
    std::error_code ignored;
    paths.push_back(std::filesystem::absolute(drive->options().folder, ignored) /
                    disk::kPayloadsName);
  }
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
      {"disk_errors",
       damaged_at_start_ + writes_.errors() + loader_.errors() + sum(&disk::Drive::errors)},
      {"promotions", loader_.promotions()},
  };
}

void DiskTier::on_copy_unwanted(Slot slot) {
  writes_.remove(slot);
  ledger_.erase_record(slot);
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
  return fail(Code::kTimeout, "a drive has not answered for {} s; check it", kPatience.count());
}

Status DiskTier::health_since_last_flush() {
  std::uint64_t errors = 0;
  for (const auto& drive : drives_) {
    if (!drive->is_sound()) {
      return fail(Code::kUnavailable,
                  "the records in '{}' have failed or were deleted, so nothing there will outlive "
                  "the node; check the drive, and restart the node",
                  printable(drive->options().folder));
    }
    errors += drive->scribe().errors();
  }
  if (std::exchange(errors_reported_, errors) == errors) return {};
  return fail(Code::kUnavailable,
              "a drive failed to write or sync since the last flush, so objects may be lost in a "
              "restart; check its files and its free space");
}

}  // namespace tiffin::store
