#include "storage/disk/metadata_writer.h"

#include <algorithm>
#include <map>

#include "storage/disk/zeroing.h"
#include "util/thread.h"

namespace tiffin::disk {

MetadataWriter::~MetadataWriter() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Status MetadataWriter::start() {
  TIFFIN_LET(thread, start_thread("tiffin-records", [this] { run(); }));
  thread_ = std::move(thread);
  return {};
}

void MetadataWriter::record_file_sizes() {
  records_end_ = records_.size();
  payloads_end_ = payloads_.size();
}

void MetadataWriter::write(std::uint64_t offset, std::string_view bytes) {
  has_unsynced_ = true;
  append(buffered_, {offset, bytes.size(), std::string(bytes)});
}

void MetadataWriter::erase(std::uint64_t offset, std::size_t bytes) {
  has_unsynced_ = true;
  append(buffered_, {offset, bytes, {}});
}

// An invalidated namespace's records are erased from the last to the first, so erasures also merge
// with one that they precede.
void MetadataWriter::append(std::vector<Change>& changes, Change change) {
  if (!changes.empty() && changes.back().bytes.empty() == change.bytes.empty() &&
      changes.back().size + change.size <= kMiB) {
    Change& last = changes.back();
    const bool precedes = change.bytes.empty() && change.offset + change.size == last.offset;
    if (precedes || last.offset + last.size == change.offset) {
      last.offset = std::min(last.offset, change.offset);
      last.size += change.size;
      last.bytes += change.bytes;
      return;
    }
  }
  changes.push_back(std::move(change));
}

void MetadataWriter::grow_records(const RecordsGrowth& growth) {
  {
    const std::scoped_lock lock(mutex_);
    growth_ = growth;
  }
  changed_.notify_one();
}

std::optional<bool> MetadataWriter::take_growth_result() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(growth_result_, std::nullopt);
}

void MetadataWriter::submit(std::uint64_t sequence) {
  if (buffered_.empty() && sequence == 0) return;
  {
    const std::scoped_lock lock(mutex_);
    if (submitted_.empty()) submitted_.swap(buffered_);
    std::ranges::move(buffered_, std::back_inserter(submitted_));
    if (sequence > 0) submitted_zeroing_ = std::exchange(buffered_zeroing_, {});
    requested_sequence_ = std::max(requested_sequence_, sequence);
  }
  buffered_.clear();
  if (sequence > 0) has_unsynced_ = false;
  changed_.notify_one();
}

void MetadataWriter::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] {
      return stopping_ || !submitted_.empty() || growth_ || requested_sequence_ > synced_sequence_;
    });
    if (stopping_) return;
    std::vector<Change> changes = std::exchange(submitted_, {});
    const std::vector<Piece> to_zero = std::exchange(submitted_zeroing_, {});
    const std::uint64_t sequence = requested_sequence_;
    const std::optional<RecordsGrowth> growth = std::exchange(growth_, std::nullopt);
    lock.unlock();
    check_files();
    if (growth) grow(*growth);
    must_rewrite_ = must_rewrite_ || !apply(changes);
    std::ranges::move(changes, std::back_inserter(unsynced_));
    if (sequence > synced_sequence_) {
      // Sync payloads first. A record that is durable without its payload would waste a read.
      sync_payloads(to_zero);
      sync_records();
      synced_sequence_ = sequence;
      completion_event_.notify();
    }
    lock.lock();
  }
}

void MetadataWriter::grow(const RecordsGrowth& growth) {
  if (growth.lent.bytes > 0) payloads_.punch_hole(growth.lent.offset, growth.lent.bytes);
  const bool is_reserved = records_.reserve_range(growth.added.offset, growth.added.bytes);
  const std::scoped_lock lock(mutex_);
  growth_result_ = is_reserved;
  completion_event_.notify();
}

void MetadataWriter::check_files() {
  if (has_lost_files_) return;
  has_lost_files_ = records_.size() < records_end_ || payloads_.size() < payloads_end_ ||
                    records_.is_deleted() || payloads_.is_deleted();
  errors_ += has_lost_files_ ? 1 : 0;
}

bool MetadataWriter::apply(std::span<const Change> changes) {
  bool ok = true;
  for (const Change& change : changes) {
    const std::uint64_t end = change.offset + change.size;
    for (std::uint64_t page = change.offset / kPageBytes; page * kPageBytes < end; ++page) {
      if (dirty_pages_.empty() || dirty_pages_.back() != page) dirty_pages_.push_back(page);
    }
    const std::string zeros(change.size - change.bytes.size(), '\0');
    if (records_.write(zeros.empty() ? change.bytes : zeros, change.offset)) {
      records_end_ = std::max(records_end_.load(), end);
    } else {
      ok = false;
    }
  }
  errors_ += ok ? 0 : 1;
  return ok;
}

void MetadataWriter::sync_payloads(std::span<const Piece> to_zero) {
  const ZeroingResult result = zero_ranges(payloads_, to_zero);
  written_bytes_ += result.written_bytes;
  if (result.used_holes) zeroes_by_holes_ = true;
  payloads_failed_ = !payloads_.sync();
  zeroing_failed_ = !to_zero.empty() && (!result.ok || payloads_failed_);
  errors_ += result.ok && !payloads_failed_ ? 0 : 1;
}

void MetadataWriter::sync_records() {
  records_failed_ = !with_retries([&] {
    if (must_rewrite_) {
      compact_unsynced();
      if (!apply(unsynced_)) return false;
    }
    must_rewrite_ = !records_.sync();
    errors_ += must_rewrite_ ? 1 : 0;
    return !must_rewrite_;
  });
  if (!records_failed_) unsynced_ = std::vector<Change>();
  std::ranges::sort(dirty_pages_);
  const auto distinct = std::ranges::unique(dirty_pages_).begin() - dirty_pages_.begin();
  written_bytes_ += static_cast<std::uint64_t>(distinct) * kPageBytes;
  dirty_pages_ = std::vector<std::uint64_t>();
}

// Keeps only the last change to each cell. That bounds the list while a drive is failing, and drops
// a record that did not fit in the file and has since been erased.
void MetadataWriter::compact_unsynced() {
  std::map<std::uint64_t, Change> latest;
  for (const Change& change : unsynced_) {
    for (std::size_t at = 0; at < change.size; at += kCellBytes) {
      Change part{change.offset + at, std::min(kCellBytes, change.size - at),
                  change.bytes.empty() ? "" : change.bytes.substr(at, kCellBytes)};
      latest.erase(latest.lower_bound(part.offset), latest.lower_bound(part.offset + part.size));
      latest.emplace(change.offset + at, std::move(part));
    }
  }
  unsynced_.clear();
  const std::uint64_t file_end = records_.size();
  for (auto& [offset, change] : latest) {
    if (!change.bytes.empty() || offset < file_end) append(unsynced_, std::move(change));
  }
}

}  // namespace tiffin::disk
