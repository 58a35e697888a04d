#include "store/write_behind.h"

#include <algorithm>
#include <ranges>

namespace tiffin::store {
namespace {

constexpr std::uint64_t kMaxBacklogBytes = 4 * kGiB;
// For each drive. A shorter pipeline would run dry, and a longer one only pins more memory.
constexpr std::uint64_t kMaxWritingBytes = 32 * kMiB;
constexpr std::size_t kMaxWritingObjects = 4096;
// Small objects wait a moment for others to share a page or an I/O with.
constexpr std::uint64_t kGatherBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kGatherTime{5};
// Objects go to one drive until this much can be merged there, and then to the next.
constexpr std::uint64_t kStripeBytes = kMiB;

}  // namespace

WriteBehind::WriteBehind(Catalog& catalog, Ledger& ledger, Evictor& evictor, const Drives& drives,
                         std::uint64_t memory_bytes)
    : catalog_(catalog),
      ledger_(ledger),
      evictor_(evictor),
      drives_(drives),
      max_backlog_bytes_(std::min(memory_bytes / 2, kMaxBacklogBytes)) {}

// A block on disk is useless without its ancestors, so those go first.
void WriteBehind::add(Slot slot) {
  std::vector<Slot> chain;
  for (; catalog_.is_stored(slot) && catalog_[slot].copy == DiskCopy::kNone;
       slot = catalog_.parent_of(slot)) {
    chain.push_back(slot);
  }
  for (const Slot link : chain | std::views::reverse) enqueue(link);
}

void WriteBehind::enqueue(Slot slot) {
  Ledger::Copy& copy = ledger_[slot];
  if (copy.version == 0) copy.version = ledger_.next_version();
  skipped_.erase(slot);
  queued_.set_priority(slot, copy.version);
  queued_.insert(slot);
  backlog_bytes_ += catalog_.size_of(slot);
  catalog_.set_copy(slot, DiskCopy::kQueued);
}

void WriteBehind::remove(Slot slot) {
  if (queued_.contains(slot)) backlog_bytes_ -= catalog_.size_of(slot);
  queued_.erase(slot);
  skipped_.erase(slot);
}

void WriteBehind::retry_skipped() {
  while (skipped_.size() > 0) enqueue(skipped_.top());
}

void WriteBehind::on_written(const disk::Moved& moved) {
  const Slot slot = moved.tag;
  writing_.erase(ledger_[slot].version);
  writing_bytes_ -= catalog_.size_of(slot);
  backlog_bytes_ -= catalog_.size_of(slot);
  errors_ += moved.ok ? 0 : 1;
  const bool wanted = catalog_.is_stored(slot) && catalog_.spaces().is_valid(catalog_[slot].space);
  if (moved.ok && wanted) {
    ledger_[slot].sum = moved.sum;
    ledger_.record(slot);
    catalog_.set_copy(slot, DiskCopy::kWritten);
    return;
  }
  ledger_.unplace(slot);
  catalog_.set_copy(slot, DiskCopy::kNone);
  if (wanted)
    skip(slot, {Code::kUnavailable, "a write failed; check the drive and its free space"});
}

Time WriteBehind::advance(Time now) {
  Time due = Time::max();
  if (queued_.size() == 0) {
    gather_until_ = Time::max();
  } else {
    gather_until_ = std::min(gather_until_, now + kGatherTime);
    const bool urgent = !waiters_.empty() || backlog_bytes_ >= kGatherBytes || is_backlog_full();
    if (urgent || now >= gather_until_) {
      std::size_t steps = 0;
      while (steps < kMaxWritingObjects && start_next()) ++steps;
      if (steps == kMaxWritingObjects) due = now;
    } else {
      due = gather_until_;
    }
  }
  tell_waiters();
  return due;
}

bool WriteBehind::start_next() {
  if (queued_.size() == 0 || writing_bytes_ >= kMaxWritingBytes * drives_.size() ||
      writing_.size() >= kMaxWritingObjects * drives_.size()) {
    return false;
  }
  const Slot slot = queued_.top();
  if (!catalog_.spaces().is_valid(catalog_[slot].space)) {
    catalog_.unlink(slot, Exit::kInvalidated);
    return true;
  }
  const Slot parent = catalog_.parent_of(slot);
  const bool orphan = catalog_.is_stored(parent) && catalog_[parent].copy == DiskCopy::kNone;
  const Status placed = orphan ? last_skip_ : find_place(slot);
  if (!placed.ok()) {
    // What is being written can be evicted once it is there.
    if (!orphan && !writing_.empty()) return false;
    remove(slot);
    catalog_.set_copy(slot, DiskCopy::kNone);
    skip(slot, placed.error());
    return true;
  }
  queued_.erase(slot);
  writing_.insert(ledger_[slot].version);
  writing_bytes_ += catalog_.size_of(slot);
  catalog_.set_copy(slot, DiskCopy::kWriting);
  drives_[ledger_[slot].drive]->add(disk::Direction::kWrite,
                                    ledger_.move_of(slot, catalog_.bytes_of(slot)));
  return true;
}

Status WriteBehind::find_place(Slot slot, std::optional<std::size_t> only_drive) {
  const std::uint64_t size = catalog_.size_of(slot);
  Error refusal{Code::kUnavailable, "no drive is working; check them, and restart the node"};
  std::vector<std::size_t> usable;
  for (std::size_t step = 0; step < drives_.size(); ++step) {
    const std::size_t number = (step + (placed_bytes_ / kStripeBytes)) % drives_.size();
    disk::Drive& drive = *drives_[number];
    if (!drive.is_sound() || number != only_drive.value_or(number)) continue;
    if (size > drive.space().payload_capacity()) {
      refusal = {Code::kStoreFull, "a value is larger than the disk; raise its size"};
    } else if (!only_drive && !drive.budget_allows(size)) {
      refusal = {Code::kStoreFull,
                 "today's write budget is spent; raise it, or wait for 00:00 UTC"};
    } else {
      usable.push_back(number);
    }
  }
  if (usable.empty()) return refusal;
  do {
    if (std::ranges::any_of(usable,
                            [&](std::size_t drive) { return ledger_.place(slot, drive); })) {
      placed_bytes_ += std::min(size, kStripeBytes);
      return {};
    }
  } while (evictor_.evict_from_disk());
  return Error{Code::kStoreFull,
               "the disk is full of pinned or leased objects and of blocks that others extend; "
               "remove some, or raise its size"};
}

void WriteBehind::skip(Slot slot, const Error& reason) {
  skipped_.set_priority(slot, ledger_[slot].version);
  skipped_.insert(slot);
  last_skip_ = reason;
  ++skips_;
}

void WriteBehind::after_writes(std::function<void(Status)> then) {
  waiters_.emplace(ledger_.last_version(), std::move(then));
}

void WriteBehind::tell_waiters() {
  const auto oldest = [](const SlotHeap& heap) {
    return heap.size() > 0 ? heap.priority(heap.top()) : UINT64_MAX;
  };
  while (!waiters_.empty()) {
    const std::uint64_t version = waiters_.begin()->first;
    if (oldest(queued_) <= version || (!writing_.empty() && *writing_.begin() <= version)) return;
    Status outcome;
    if (oldest(skipped_) <= version) {
      outcome = fail(last_skip_.code, "{} objects are in memory only, because {}", skipped_.size(),
                     last_skip_.message);
    }
    waiters_.extract(waiters_.begin()).mapped()(outcome);
  }
}

}  // namespace tiffin::store
