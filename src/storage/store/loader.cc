#include "storage/store/loader.h"

namespace tiffin::store {
namespace {

constexpr std::size_t kMaxAheadObjects = 65536;
// The limit per drive on read-ahead in flight, so that a client's read does not queue for long.
constexpr std::uint64_t kMaxAheadReadingBytes = 32 * kMiB;
// Long enough for every waiting call to see the failure.
constexpr std::chrono::seconds kFailureMemory{5};

}  // namespace

Error read_failure() {
  return {Code::kUnavailable,
          "a value cannot be read from the disk, and is kept; check the drive, and try again"};
}

Presence Loader::fetch(Slot slot, bool start, NumaNodeId preferred) {
  if (!objects_.has_value(slot)) return Presence::kLost;
  const Object& object = objects_[slot];
  if (object.loading) return Presence::kComing;
  if (object.in_memory()) return Presence::kInMemory;
  const std::uint64_t size = objects_.size_of(slot);
  if (object.copy != DiskCopy::kWritten || footprint(size) > memory_bytes_) return Presence::kLost;
  if (!start) return Presence::kNoRoom;

  if (preferred == kAnyNumaNode) preferred = object.preferred_numa_node;
  catalog_.set_preferred_numa_node(slot, preferred);
  const std::uint64_t version = ledger_[slot].version;
  const memory::ExtentId hole = evictor_.make_room(footprint(size), preferred, [] { return true; });
  // make_space() frees invalidated objects, and may have freed this one.
  if (ledger_[slot].version != version) return Presence::kLost;
  if (hole == memory::kNoExtent) return Presence::kNoRoom;
  catalog_.begin_load(slot, placement_.take(hole, footprint(size), preferred));
  start_read(slot, false);
  reading_bytes_ += size;
  return Presence::kComing;
}

void Loader::start_read(Slot slot, bool alone) {
  disk::Move move = ledger_.move_of(slot, objects_.bytes_of(slot));
  move.alone = alone;
  drives_[ledger_[slot].drive]->add(disk::Direction::kRead, std::move(move));
}

void Loader::read_ahead(Slot slot) {
  if (fetch(slot, false) != Presence::kNoRoom || ahead_.size() >= kMaxAheadObjects) return;
  const std::uint64_t size = objects_.size_of(slot);
  if (!ahead_.empty() && ahead_bytes_ + reading_bytes_ + size > memory_bytes_ / 2) return;
  ahead_.push_back({slot, ledger_[slot].version, size});
  ahead_bytes_ += size;
}

void Loader::on_read(const disk::Moved& moved) {
  const Slot slot = moved.tag;
  const std::optional<LoadOutcome> outcome = judge(moved);
  if (!outcome) return retries_.push_back({slot, Clock::now() + disk::kIoRetryPause});
  const bool had_trouble = troubles_.erase(slot) > 0;
  if (had_trouble) ++errors_;
  if (outcome == LoadOutcome::kLoaded) ++promotions_;
  if (outcome == LoadOutcome::kDamaged && objects_.is_stored(slot) && !ledger_[slot].synced)
    ++unsynced_losses_;
  if (outcome == LoadOutcome::kFailed) failures_.push_back({slot, failed_at_[slot] = Clock::now()});
  reading_bytes_ -= objects_.size_of(slot);
  catalog_.end_load(slot, *outcome);
}

std::optional<LoadOutcome> Loader::judge(const disk::Moved& moved) {
  const Ledger::Copy& copy = ledger_[moved.tag];
  if (moved.ok && moved.sum == copy.sum) return LoadOutcome::kLoaded;
  Trouble& trouble = troubles_[moved.tag];
  disk::Drive& drive = *drives_[copy.drive];
  if (moved.ok || drive.is_cut_off(drive.space().pieces(copy.place, objects_.size_of(moved.tag)))) {
    if (++trouble.wrong_sums == 2) return LoadOutcome::kDamaged;
  } else if (++trouble.failed_reads == disk::kIoAttempts) {
    return LoadOutcome::kFailed;
  }
  return std::nullopt;
}

bool Loader::has_failed_since(Slot slot, Time since) const {
  const auto failed = failed_at_.find(slot);
  return failed != failed_at_.end() && failed->second >= since && objects_.has_value(slot) &&
         !objects_[slot].in_memory();
}

Time Loader::advance(Time now) {
  for (; !retries_.empty() && retries_.front().time <= now; retries_.pop_front())
    start_read(retries_.front().slot, true);
  for (; !failures_.empty() && failures_.front().time + kFailureMemory < now;
       failures_.pop_front()) {
    const auto failed = failed_at_.find(failures_.front().slot);
    if (failed != failed_at_.end() && failed->second == failures_.front().time)
      failed_at_.erase(failed);
  }
  while (!ahead_.empty() && reading_bytes_ < kMaxAheadReadingBytes * drives_.size()) {
    const Ahead next = ahead_.front();
    ahead_.pop_front();
    ahead_bytes_ -= next.size;
    if (ledger_[next.slot].version == next.version && fetch(next.slot, true) == Presence::kNoRoom) {
      ahead_.clear();
      ahead_bytes_ = 0;
    }
  }
  return retries_.empty() ? Time::max() : retries_.front().time;
}

}  // namespace tiffin::store
