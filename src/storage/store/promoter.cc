#include "storage/store/promoter.h"

namespace tiffin::store {
namespace {

using disk::ValueState;

constexpr std::size_t kMaxReadAheadObjects = 65536;
// The limit per drive on read-ahead in flight, so that a client's read does not queue for long. It
// is twice what the drive takes at once, so that the drive does not idle during the checksums.
constexpr std::uint64_t kMaxReadAheadInFlightBytes = 64 * kMiB;
// The most reads that one call of advance() starts.
constexpr unsigned kMaxReadSteps = 128;
// Long enough for every waiting call to see the failure.
constexpr std::chrono::seconds kFailureRetention{5};

}  // namespace

Error read_failure() {
  return {Code::kUnavailable,
          "a value cannot be read from the disk, and is kept; check the drive, and try again"};
}

FetchStatus Promoter::fetch(Slot slot, bool start, NumaNodeId preferred) {
  if (!objects_.has_value(slot)) return FetchStatus::kLost;
  const Object& object = objects_[slot];
  if (object.loading) return FetchStatus::kLoading;
  if (object.in_memory()) return FetchStatus::kInMemory;
  const std::uint64_t size = objects_.size_of(slot);
  if (object.copy != DiskCopy::kWritten || footprint(size) > memory_bytes_)
    return FetchStatus::kLost;
  if (!start) return FetchStatus::kNotStarted;

  if (preferred == kAnyNumaNode) preferred = object.preferred_numa_node;
  catalog_.set_preferred_numa_node(slot, preferred);
  const std::uint64_t version = disk_index_[slot].version;
  const auto [hole, is_pending] =
      evictor_.make_space(footprint(size), preferred, [] { return true; }, budget_);
  is_making_space_ = is_making_space_ || is_pending;
  // make_space() frees invalidated objects, and may have freed this one.
  if (disk_index_[slot].version != version) return FetchStatus::kLost;
  if (hole == memory::kNoExtent) return FetchStatus::kNotStarted;
  catalog_.begin_load(slot, placement_.allocate(hole, footprint(size), preferred));
  start_read(slot, false);
  reading_bytes_ += size;
  return FetchStatus::kLoading;
}

void Promoter::start_read(Slot slot, bool no_merge) {
  if (disk_index_[slot].compressed_bytes > 0) return compressed_reads_.start(slot, no_merge);
  disk::IoRequest request = disk_index_.request_for(slot, objects_.bytes_of(slot));
  request.no_merge = no_merge;
  drives_[disk_index_[slot].drive]->add(disk::Direction::kRead, std::move(request));
}

void Promoter::read_ahead(Slot slot) {
  if (fetch(slot, false) != FetchStatus::kNotStarted || read_ahead_.size() >= kMaxReadAheadObjects)
    return;
  const std::uint64_t size = objects_.size_of(slot);
  if (!read_ahead_.empty() && read_ahead_bytes_ + reading_bytes_ + size > memory_bytes_ / 2) return;
  read_ahead_.push_back({slot, disk_index_[slot].version, size});
  read_ahead_bytes_ += size;
}

void Promoter::on_read(const disk::IoCompletion& completion) {
  const Slot slot = completion.tag;
  const DiskIndex::Copy& copy = disk_index_[slot];
  if (!completion.ok) return end_attempt(slot, ValueState::kUnreadable);
  if (copy.compressed_bytes > 0) return compressed_reads_.decompress(slot);
  end_attempt(slot,
              completion.checksum == copy.checksum ? ValueState::kValid : ValueState::kCorrupt);
}

void Promoter::on_decompressed(const disk::CodecResult& result) {
  const bool is_valid =
      result.compressed_bytes > 0 && result.checksum == disk_index_[result.tag].checksum;
  end_attempt(result.tag, is_valid ? ValueState::kValid : ValueState::kCorrupt);
}

void Promoter::end_attempt(Slot slot, ValueState state) {
  if (disk_index_[slot].compressed_bytes > 0) compressed_reads_.end(slot);
  const std::optional<LoadOutcome> outcome = outcome_of(slot, state);
  if (!outcome) return retries_.push_back({slot, Clock::now() + disk::kIoRetryPause});
  const bool had_errors = read_errors_.erase(slot) > 0;
  if (had_errors) ++errors_;
  if (outcome != LoadOutcome::kLoaded) log_failure(slot, *outcome);
  if (outcome == LoadOutcome::kLoaded) {
    ++promotions_;
    disk_index_.mark_verified(slot);
  }
  if (outcome == LoadOutcome::kCorrupt && objects_.is_stored(slot) && !disk_index_[slot].synced)
    ++unsynced_losses_;
  if (outcome == LoadOutcome::kFailed) failures_.push_back({slot, failed_at_[slot] = Clock::now()});
  reading_bytes_ -= objects_.size_of(slot);
  ++ended_loads_;
  catalog_.end_load(slot, *outcome);
}

// Keys are left out, since they may be a customer's.
void Promoter::log_failure(Slot slot, LoadOutcome outcome) {
  const bool is_corrupt = outcome == LoadOutcome::kCorrupt;
  if (!(is_corrupt ? corruption_log_throttle_ : failure_log_throttle_).allow()) return;
  log_warning("a value of {} in '{}' {} ({} disk read errors so far); check the drive",
              format_size(objects_.size_of(slot)),
              printable(drives_[disk_index_[slot].drive]->options().folder),
              is_corrupt ? "is corrupt, and is dropped" : "cannot be read, and is kept", errors_);
}

std::optional<LoadOutcome> Promoter::outcome_of(Slot slot, ValueState state) {
  if (state == ValueState::kValid) return LoadOutcome::kLoaded;
  ReadErrors& read_errors = read_errors_[slot];
  if (state == ValueState::kCorrupt ||
      drives_[disk_index_[slot].drive]->is_truncated(disk_index_.pieces_of(slot))) {
    if (++read_errors.checksum_mismatches == 2) return LoadOutcome::kCorrupt;
  } else if (++read_errors.failed_reads == disk::kIoAttempts) {
    return LoadOutcome::kFailed;
  }
  return std::nullopt;
}

bool Promoter::has_failed_since(Slot slot, Time since) const {
  const auto failed = failed_at_.find(slot);
  return failed != failed_at_.end() && failed->second >= since && objects_.has_value(slot) &&
         !objects_[slot].in_memory();
}

Time Promoter::advance(Time now) {
  unsigned steps = 0;
  for (; !retries_.empty() && retries_.front().time <= now; retries_.pop_front()) {
    if (++steps > kMaxReadSteps) return now;
    start_read(retries_.front().slot, true);
  }
  for (; !failures_.empty() && failures_.front().time + kFailureRetention < now;
       failures_.pop_front()) {
    const auto failed = failed_at_.find(failures_.front().slot);
    if (failed != failed_at_.end() && failed->second == failures_.front().time)
      failed_at_.erase(failed);
  }
  while (!read_ahead_.empty() && reading_bytes_ < kMaxReadAheadInFlightBytes * drives_.size()) {
    if (++steps > kMaxReadSteps) return now;
    const ReadAhead next = read_ahead_.front();
    const bool lacks_memory = disk_index_[next.slot].version == next.version &&
                              fetch(next.slot, true) == FetchStatus::kNotStarted;
    if (lacks_memory && is_making_space_) break;
    read_ahead_.pop_front();
    read_ahead_bytes_ -= next.size;
    if (lacks_memory) {
      read_ahead_.clear();
      read_ahead_bytes_ = 0;
    }
  }
  return retries_.empty() ? Time::max() : retries_.front().time;
}

}  // namespace tiffin::store
