#include "storage/store/write_backlog.h"

#include <algorithm>
#include <ranges>

namespace tiffin::store {
namespace {

constexpr std::uint64_t kMaxQueuedBytes = 4 * kGiB;

}  // namespace

WriteBacklog::WriteBacklog(Catalog& catalog, DiskIndex& disk_index, std::uint64_t memory_bytes)
    : catalog_(catalog),
      disk_index_(disk_index),
      max_queued_bytes_(std::min(memory_bytes / 2, kMaxQueuedBytes)) {}

void WriteBacklog::queue(Slot slot) {
  chain_.clear();
  for (; is_unwritten(slot); slot = objects_.parent_of(slot)) chain_.push_back(slot);
  for (const Slot block : chain_ | std::views::reverse) queue_again(block);
}

void WriteBacklog::defer(Slot slot) {
  chain_.clear();
  // A skipped ancestor, which has a version, is retried when the block is queued.
  for (; is_unwritten(slot) && lists_.list_of(slot) != WriteList::kDeferred &&
         disk_index_[slot].version == 0;
       slot = objects_.parent_of(slot)) {
    chain_.push_back(slot);
  }
  for (const Slot block : chain_ | std::views::reverse)
    lists_.push_back(WriteList::kDeferred, block);
}

void WriteBacklog::reject(Slot slot) {
  if (!is_unwritten(slot) || lists_.list_of(slot) != WriteList::kNone) return;
  lists_.push_back(WriteList::kRejected, slot);
  ++total_rejected_objects_;
  total_rejected_bytes_ += objects_.size_of(slot);
}

void WriteBacklog::queue_again(Slot slot) {
  DiskIndex::Copy& copy = disk_index_.edit(slot);
  if (copy.version == 0) {
    copy.version = disk_index_.next_version();
    const bool is_block = objects_[slot].kind == KeyKind::kBlock;
    lists_.push_back(is_block ? WriteList::kQueuedBlocks : WriteList::kQueuedNamed, slot);
  } else {
    skipped_.erase(slot);
    retrying_.erase(slot);
    queued_again_.set_priority(slot, copy.version);
    queued_again_.insert(slot);
  }
  queued_bytes_of(slot) += objects_.size_of(slot);
  catalog_.set_copy(slot, DiskCopy::kQueued);
}

void WriteBacklog::skip(Slot slot) {
  skipped_.set_priority(slot, disk_index_[slot].version);
  skipped_.insert(slot);
}

void WriteBacklog::remove(Slot slot) {
  if (objects_[slot].copy == DiskCopy::kQueued) {
    begin_write(slot);
    end_write(slot);
  }
  skipped_.erase(slot);
  retrying_.erase(slot);
}

// Only hard pins are hidden from watchers, and they are never deferred or rejected.
void WriteBacklog::on_remove(Slot slot, Tier /*tier*/, RemovalReason reason,
                             bool /*is_last_copy*/) {
  const bool awaited_write =
      objects_[slot].copy == DiskCopy::kQueued || lists_.list_of(slot) == WriteList::kDeferred;
  if (awaited_write && is_eviction(reason)) {
    ++evicted_objects_;
    evicted_bytes_ += objects_.size_of(slot);
  }
  if (is_deferred_or_rejected(slot)) lists_.erase(slot);
}

bool WriteBacklog::set_evictable(bool evictable, unsigned max_steps) {
  Tiers& tiers = catalog_.tiers();
  const bool has_changed = tiers.evicts_queued() != evictable;
  tiers.set_evicts_queued(evictable);
  unsigned steps = 0;
  for (const WriteList list : {WriteList::kQueuedNamed, WriteList::kQueuedBlocks}) {
    if (has_changed) lists_.rewind(list);
    for (Slot slot = kNoSlot; steps < max_steps && (slot = lists_.step(list)) != kNoSlot; ++steps)
      tiers.update_evictability(slot);
  }
  return steps == max_steps;
}

Slot WriteBacklog::next(bool strictly_oldest) const {
  const Slot named = lists_.front(WriteList::kQueuedNamed);
  const Slot block =
      strictly_oldest || named == kNoSlot ? lists_.front(WriteList::kQueuedBlocks) : kNoSlot;
  return std::ranges::min({named, block, queued_again_.top()}, {},
                          [this](Slot slot) { return version_of(slot); });
}

void WriteBacklog::begin_write(Slot slot) {
  lists_.erase(slot);
  queued_again_.erase(slot);
}

bool WriteBacklog::refill(unsigned max_steps) {
  for (unsigned step = 0; step < max_steps; ++step) {
    if (advance_pass()) continue;
    const Slot slot = next_to_queue();
    if (slot == kNoSlot || !has_room(objects_[slot].kind)) return wants_memory_ = false;
    // The skipped ones come in order, so a parent that is still unwritten was skipped again.
    retrying_.contains(slot) ? queue_again(slot) : queue(slot);
  }
  return true;
}

Slot WriteBacklog::next_to_queue() const {
  if (retrying_.size() > 0) return retrying_.top();
  const bool takes_rejected =
      lists_.has_marked(WriteList::kRejected) || (wants_memory_ && !has_deferred());
  return lists_.front(takes_rejected ? WriteList::kRejected : WriteList::kDeferred);
}

// The deferred objects come last, because a rejected block is deferred when its child is admitted.
// Returns whether the pass has changed its step.
bool WriteBacklog::advance_pass() {
  if (pass_ == Pass::kNone && !next_.empty()) {
    running_ = std::exchange(next_, {});
    std::swap(skipped_, retrying_);
    lists_.mark_all(WriteList::kRejected);
    pass_ = Pass::kSkippedAndRejected;
  } else if (pass_ == Pass::kSkippedAndRejected && retrying_.size() == 0 &&
             !lists_.has_marked(WriteList::kRejected)) {
    lists_.mark_all(WriteList::kDeferred);
    pass_ = Pass::kDeferred;
  } else if (pass_ == Pass::kDeferred && !lists_.has_marked(WriteList::kDeferred)) {
    pass_ = Pass::kNone;
    for (const auto& callback : std::exchange(running_, {})) callback();
  } else {
    return false;
  }
  return true;
}

// Blocks take only half of the bound, so they alone never make a hard-pinned block wait.
bool WriteBacklog::has_room(KeyKind kind) const {
  return queued_bytes_[index_of(kind)] < max_queued_bytes_ / (kind == KeyKind::kBlock ? 2 : 1);
}

bool WriteBacklog::is_deferred_or_rejected(Slot slot) const {
  const WriteList list = lists_.list_of(slot);
  return list == WriteList::kDeferred || list == WriteList::kRejected;
}

std::uint64_t WriteBacklog::oldest_queued() const {
  return std::min(version_of(next(true)), oldest_in(retrying_));
}

std::uint64_t WriteBacklog::oldest_in(const SlotHeap& heap) {
  return heap.size() > 0 ? heap.priority(heap.top()) : UINT64_MAX;
}

std::uint64_t WriteBacklog::version_of(Slot slot) const {
  return slot != kNoSlot ? disk_index_[slot].version : UINT64_MAX;
}

}  // namespace tiffin::store
