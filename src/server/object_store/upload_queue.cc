#include "server/object_store/upload_queue.h"

namespace tiffin::object_store {
namespace {

using store::Slot;

// A batch that is not full is closed after this long without a new block, or at this age.
constexpr std::chrono::milliseconds kMaxBatchIdleTime{500};
constexpr std::chrono::seconds kMaxBatchAge{5};
constexpr std::uint32_t kSecondsBetweenOffers = 60;
constexpr std::size_t kMaxOpenBatches = 1024;
constexpr std::size_t kMaxClosedBatches = 65536;
constexpr std::uint64_t kMaxQueuedBlocks = std::uint64_t{1} << 22U;

std::uint32_t seconds_of(Time time) {
  return static_cast<std::uint32_t>(time.time_since_epoch() / std::chrono::seconds(1));
}

}  // namespace

UploadQueue::UploadQueue(const store::ObjectTable& objects, const Epochs& epochs,
                         std::uint64_t memory_bytes, DiskAdmission admission)
    : objects_(objects),
      epochs_(epochs),
      memory_bytes_(memory_bytes),
      now_(seconds_of(tick_time_)),
      batch_bytes_(max_batch_bytes(memory_bytes)) {
  if (admission == DiskAdmission::kAdaptive) policy_.emplace(objects, memory_bytes);
}

void UploadQueue::tick(std::uint64_t size_limit, bool is_full, bool close_all) {
  tick_time_ = Clock::now();
  now_ = seconds_of(tick_time_);
  if (policy_) policy_->set_tick(now_);
  if (size_limit != 0) {
    batch_bytes_ = std::min(max_batch_bytes(memory_bytes_), size_limit / 16);
    if (policy_) policy_->set_fill(size_limit, is_full);
  }
  for (auto next = open_.begin(); next != open_.end();) {
    const bool is_due = close_all || tick_time_ >= next->second.extended_at + kMaxBatchIdleTime ||
                        tick_time_ >= next->second.opened_at + kMaxBatchAge;
    next = is_due ? close(next) : std::next(next);
  }
}

std::optional<Batch> UploadQueue::take() {
  if (closed_.empty()) return std::nullopt;
  Batch batch = std::move(closed_.front());
  closed_.pop_front();
  queued_blocks_ -= batch.keys.size();
  queued_bytes_ -= batch.bytes;
  return batch;
}

std::vector<Slot> UploadQueue::admit(std::string_view namespace_name,
                                     std::span<const BlockKey> keys, Epochs::Generation since) {
  std::vector<Slot> slots;
  std::vector<Slot> pending;
  for (const BlockKey& key : keys) {
    const Slot slot = objects_.find({namespace_name, KeyKind::kBlock}, view_of(key));
    if (!is_tracked(slot) || blocks_[slot].generation < since) continue;
    slots.push_back(slot);
    if (std::exchange(blocks_[slot].decision, Decision::kAdmitted) == Decision::kPending)
      pending.push_back(slot);
  }
  if (policy_) policy_->decide(pending);
  for (const Slot slot : pending) {
    if (!policy_ || !policy_->is_rejected(slot)) continue;
    blocks_[slot].decision = Decision::kRejected;
    rejected_bytes_ += objects_.size_of(slot);
  }
  std::erase_if(slots, [&](Slot slot) {
    if (blocks_[slot].decision == Decision::kAdmitted && objects_[slot].in_memory()) return false;
    blocks_[slot].next_offer = 0;
    return true;
  });
  for (const Slot slot : slots) offer_rejected_ancestors(slot);
  return slots;
}

// A block is of no use without those before it.
void UploadQueue::offer_rejected_ancestors(Slot slot) {
  for (Slot parent = objects_.parent_of(slot);
       is_tracked(parent) && blocks_[parent].decision == Decision::kRejected;
       parent = objects_.parent_of(parent)) {
    blocks_[parent].decision = Decision::kAdmitted;
    offer(parent);
  }
}

void UploadQueue::mark_loaded(Slot slot, Epochs::Generation since, bool is_expiring) {
  if (!is_tracked(slot)) return;
  blocks_[slot].generation = std::max(blocks_[slot].generation, since);
  if (is_expiring) offer(slot);
}

void UploadQueue::on_insert(Slot slot, store::Tier /*tier*/, store::InsertReason reason) {
  const store::Object& object = objects_[slot];
  if (object.kind != KeyKind::kBlock || is_tracked(slot) ||
      objects_.key_size_of(slot) != sizeof(BlockKey) || objects_.size_of(slot) > kMaxBlockBytes) {
    return;
  }
  // To the policy, all of this node's own tiers are the memory above the bucket.
  if (policy_) policy_->on_insert(slot, store::Tier::kMemory, reason);
  BlockState& block = blocks_.extend_to(slot) = {.decision = Decision::kAdmitted};
  if (reason != store::InsertReason::kPut) return;
  // The node that a copy came from is uploading the block, or has done so.
  block.next_offer = now_ + kSecondsBetweenOffers;
  if (!object.is_from_client) return;
  block.generation = epochs_.generation();
  block.decision = Decision::kPending;
  offer(slot);
}

void UploadQueue::on_remove(Slot slot, store::Tier /*tier*/, store::RemovalReason reason,
                            bool is_last_copy) {
  if (!is_last_copy || !is_tracked(slot)) return;
  if (policy_) policy_->on_remove(slot, store::Tier::kMemory, reason, true);
  blocks_.erase(slot);
}

void UploadQueue::on_use(Slot slot) {
  if (!is_tracked(slot)) return;
  if (policy_) policy_->on_use(slot);
  if (now_ < blocks_[slot].next_offer) return;
  blocks_[slot].decision = Decision::kAdmitted;
  offer(slot);
}

void UploadQueue::offer(Slot slot) {
  if (!objects_.is_live(slot)) return;
  blocks_[slot].next_offer = now_ + kSecondsBetweenOffers;
  const shm::Domain domain =
      objects_.namespaces().domain(objects_[slot].namespace_id, KeyKind::kBlock);
  auto open = open_.find(domain);
  if (open == open_.end()) {
    if (open_.size() == kMaxOpenBatches) close(open_.begin());
    open = open_.emplace(domain, OpenBatch{{objects_.namespace_of(slot)}, tick_time_}).first;
  }
  open->second.extended_at = tick_time_;
  Batch& batch = open->second.batch;
  std::ranges::copy(objects_.key_of(slot), batch.keys.emplace_back().begin());
  batch.bytes += objects_.size_of(slot);
  ++queued_blocks_;
  queued_bytes_ += objects_.size_of(slot);
  if (batch.bytes >= batch_bytes_ || batch.keys.size() == kMaxPackBlocks) close(open);
}

// The oldest batch is dropped first, because its blocks are the likeliest to have left memory.
UploadQueue::OpenBatches::iterator UploadQueue::close(OpenBatches::iterator open) {
  while (!closed_.empty() && (queued_bytes_ > memory_bytes_ || queued_blocks_ > kMaxQueuedBlocks ||
                              closed_.size() == kMaxClosedBatches)) {
    dropped_bytes_ += closed_.front().bytes;
    take();
  }
  closed_.push_back(std::move(open->second.batch));
  return open_.erase(open);
}

}  // namespace tiffin::object_store
