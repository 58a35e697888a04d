#include "storage/disk/scribe.h"

#include <algorithm>
#include <map>

#include "storage/disk/zeroing.h"
#include "util/thread.h"

namespace tiffin::disk {

Scribe::~Scribe() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Status Scribe::start() {
  TIFFIN_LET(thread, start_thread("tiffin-records", [this] { run(); }));
  thread_ = std::move(thread);
  return {};
}

void Scribe::accept_sizes() {
  records_end_ = records_.size();
  payloads_end_ = payloads_.size();
}

void Scribe::write(std::uint64_t offset, std::string_view bytes) {
  has_unsynced_ = true;
  append(collected_, {offset, std::string(bytes), false});
}

void Scribe::erase(std::uint64_t offset, std::size_t bytes) {
  has_unsynced_ = true;
  append(collected_, {offset, std::string(bytes, '\0'), true});
}

void Scribe::append(std::vector<Change>& changes, Change change) {
  if (!changes.empty() && changes.back().erases == change.erases &&
      changes.back().offset + changes.back().bytes.size() == change.offset) {
    changes.back().bytes += change.bytes;
  } else {
    changes.push_back(std::move(change));
  }
}

void Scribe::send(std::uint64_t ticket) {
  if (collected_.empty() && ticket == 0) return;
  {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(collected_, std::back_inserter(sent_));
    if (ticket > 0) sent_zeroing_ = std::exchange(collected_zeroing_, {});
    wanted_ticket_ = std::max(wanted_ticket_, ticket);
  }
  collected_.clear();
  if (ticket > 0) has_unsynced_ = false;
  changed_.notify_one();
}

void Scribe::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !sent_.empty() || wanted_ticket_ > synced_; });
    if (stopping_) return;
    std::vector<Change> changes = std::exchange(sent_, {});
    const std::vector<Piece> to_zero = std::exchange(sent_zeroing_, {});
    const std::uint64_t ticket = wanted_ticket_;
    lock.unlock();
    check_files();
    must_rewrite_ = must_rewrite_ || !apply(changes);
    std::ranges::move(changes, std::back_inserter(unsynced_));
    if (ticket > synced_) {
      // Sync payloads first. A record that is durable without its payload would waste a read.
      sync_payloads(to_zero);
      sync_records();
      synced_ = ticket;
      done_.ring();
    }
    lock.lock();
  }
}

void Scribe::check_files() {
  if (has_lost_files_) return;
  has_lost_files_ = records_.size() < records_end_ || payloads_.size() < payloads_end_ ||
                    records_.is_deleted() || payloads_.is_deleted();
  errors_ += has_lost_files_ ? 1 : 0;
}

bool Scribe::apply(std::span<const Change> changes) {
  bool ok = true;
  for (const Change& change : changes) {
    const std::uint64_t end = change.offset + change.bytes.size();
    for (std::uint64_t page = change.offset / kPageBytes; page * kPageBytes < end; ++page) {
      if (dirty_pages_.empty() || dirty_pages_.back() != page) dirty_pages_.push_back(page);
    }
    if (records_.write(change.bytes, change.offset)) {
      records_end_ = std::max(records_end_.load(), end);
    } else {
      ok = false;
    }
  }
  errors_ += ok ? 0 : 1;
  return ok;
}

void Scribe::sync_payloads(std::span<const Piece> to_zero) {
  const Zeroed zeroed = zero_ranges(payloads_, to_zero);
  written_bytes_ += zeroed.written_bytes;
  if (zeroed.used_holes) zeroes_by_holes_ = true;
  payloads_failed_ = !payloads_.sync();
  zeroing_failed_ = !to_zero.empty() && (!zeroed.ok || payloads_failed_);
  errors_ += zeroed.ok && !payloads_failed_ ? 0 : 1;
}

void Scribe::sync_records() {
  records_failed_ = !with_retries([&] {
    if (must_rewrite_) {
      compact_unsynced();
      if (!apply(unsynced_)) return false;
    }
    must_rewrite_ = !records_.sync();
    errors_ += must_rewrite_ ? 1 : 0;
    return !must_rewrite_;
  });
  if (!records_failed_) unsynced_.clear();
  std::ranges::sort(dirty_pages_);
  const auto distinct = std::ranges::unique(dirty_pages_).begin() - dirty_pages_.begin();
  written_bytes_ += static_cast<std::uint64_t>(distinct) * kPageBytes;
  dirty_pages_.clear();
}

// Keeps only the last change to each cell. That bounds the list while a drive is failing, and drops
// a record that did not fit in the file and has since been erased.
void Scribe::compact_unsynced() {
  std::map<std::uint64_t, Change> latest;
  for (const Change& change : unsynced_) {
    for (std::size_t at = 0; at < change.bytes.size(); at += kCellBytes) {
      Change part{change.offset + at, change.bytes.substr(at, kCellBytes), change.erases};
      latest.erase(latest.lower_bound(part.offset),
                   latest.lower_bound(part.offset + part.bytes.size()));
      latest.emplace(change.offset + at, std::move(part));
    }
  }
  unsynced_.clear();
  const std::uint64_t file_end = records_.size();
  for (auto& [offset, change] : latest) {
    if (!change.erases || offset < file_end) append(unsynced_, std::move(change));
  }
}

}  // namespace tiffin::disk
