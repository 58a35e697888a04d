#include "storage/store/scrubber.h"

namespace tiffin::store {
namespace {

// These limit a batch, and so the time for which a drive's writes and removals wait.
constexpr std::size_t kMaxBatchRanges = 2048;
constexpr std::uint64_t kMaxBatchWriteBytes = 64 * kMiB;
constexpr std::uint64_t kMaxBatchHoleBytes = 16 * kGiB;
constexpr unsigned kMaxReclaimSteps = 128;

}  // namespace

Time Scrubber::advance(Time now) {
  if (is_zeroing() || waiters() == 0) return Time::max();
  if (running_.empty()) {
    for (unsigned step = 0; evictor_.reclaim_invalid();) {
      if (++step == kMaxReclaimSteps) return now;
    }
    running_ = std::exchange(next_, {});
    outcome_ = {};
    cursors_.assign(drives_.size(), 0);
    // A removed value that is still being read keeps its disk space, so it needs another pass.
    needs_pass_ = catalog_.has_retired();
  }
  if (start_batches()) return Time::max();
  for (const Callback& callback : std::exchange(running_, {})) callback(outcome_);
  return now;
}

bool Scrubber::start_batches() {
  bool any = false;
  for (std::size_t number = 0; number < drives_.size(); ++number) {
    disk::Drive& drive = *drives_[number];
    const std::vector<disk::Piece>& batch =
        batches_.emplace_back(drive.allocator().stale_ranges().extract(
            cursors_[number], kMaxBatchRanges,
            drive.metadata_writer().zeroes_by_holes() ? kMaxBatchHoleBytes : kMaxBatchWriteBytes));
    cursors_[number] = batch.empty() ? UINT64_MAX : batch.back().offset + batch.back().bytes;
    drive.metadata_writer().zero_payloads(batch);
    any = any || !batch.empty();
  }
  if (any) {
    durability_.after_sync([this] { end_batches(); });
  } else {
    batches_.clear();
  }
  return any;
}

void Scrubber::end_batches() {
  for (std::size_t number = 0; number < drives_.size(); ++number) {
    disk::Drive& drive = *drives_[number];
    if (!drive.metadata_writer().zeroing_failed()) continue;
    for (const disk::Piece& range : batches_[number])
      drive.allocator().stale_ranges().add(range.offset, range.offset + range.bytes);
    cursors_[number] = UINT64_MAX;
    needs_pass_ = true;
    outcome_ = fail(Code::kUnavailable,
                    "removed values cannot be zeroed in '{}'; check the drive, and flush again",
                    printable(drive.options().folder));
  }
  batches_.clear();
}

}  // namespace tiffin::store
