// The objects that are not yet safely on disk, and the order in which they are written.
//
// - A queued object cannot be evicted unless the drives are slow, so the queue is bounded. It stays
//   in the bound's count while it is written, and while it awaits a sync.
// - A deferred object did not fit in the queue. It joins the queue when there is room, unless it
//   has been evicted by then. This is why puts need not wait for the drives.
// - A rejected block was not admitted, and a skipped object could not be written. Both stay in
//   memory as if there were no disk, until a flush or a demotion queues them.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "storage/store/disk_index.h"
#include "storage/store/write_lists.h"

namespace tiffin::store {

class WriteBacklog final : public Watcher {
 public:
  WriteBacklog(Catalog& catalog, DiskIndex& disk_index, std::uint64_t memory_bytes);

  // These three do nothing if the object is queued or written. A block on disk is useless without
  // its ancestors, so queue() and defer() apply to those first. queue() ignores the bound.
  void queue(Slot slot);
  void defer(Slot slot);
  void reject(Slot slot);
  // For an object that is neither queued nor on disk. It keeps its place in the order.
  void queue_again(Slot slot);
  void skip(Slot slot);
  // Takes the object out of the queue, or out of the skipped ones.
  void remove(Slot slot);

  // Named values go first unless `strictly_oldest`, because a put may be waiting for them.
  Slot next(bool strictly_oldest) const;
  // The object from next() stays in the bound's count from begin_write() to end_write().
  void begin_write(Slot slot);
  void end_write(Slot slot) { queued_bytes_of(slot) -= objects_.size_of(slot); }

  // Queues some deferred objects, if there is room. Returns true if more could follow at once.
  bool refill(unsigned max_steps);
  // Makes the queued objects evictable or not, a few in each call. Returns true if more remain.
  bool set_evictable(bool evictable, unsigned max_steps);
  // Makes the next refill() take rejected blocks too, so that they can leave memory.
  void request_memory() { wants_memory_ = true; }
  // Calls back once all objects that are deferred, rejected or skipped now are queued or gone.
  void after_queueing_all(std::function<void()> callback) { next_.push_back(std::move(callback)); }
  std::size_t waiters() const { return next_.size() + running_.size(); }

  bool has_room(KeyKind kind) const;
  // Whether puts that need the disk should wait, so that the queue cannot displace everything.
  bool is_full(KeyKind kind) const { return queued_bytes_[index_of(kind)] >= max_queued_bytes_; }
  std::uint64_t max_queued_bytes() const { return max_queued_bytes_; }
  bool is_long() const { return bytes() >= max_queued_bytes_ / 2; }
  bool has_deferred() const { return lists_.front(WriteList::kDeferred) != kNoSlot; }
  bool is_deferred_or_rejected(Slot slot) const;

  // These two are versions; see DiskIndex::Copy. They are UINT64_MAX if there is no such object.
  std::uint64_t oldest_queued() const;
  std::uint64_t oldest_skipped() const { return oldest_in(skipped_); }
  std::uint64_t skipped_objects() const { return skipped_.size(); }

  std::uint64_t queued_bytes() const { return queued_bytes_[0] + queued_bytes_[1]; }
  // The bytes that will be written unless they are evicted first.
  std::uint64_t bytes() const { return queued_bytes() + lists_.bytes(WriteList::kDeferred); }
  std::uint64_t rejected_bytes() const { return lists_.bytes(WriteList::kRejected); }
  std::uint64_t total_rejected_objects() const { return total_rejected_objects_; }
  std::uint64_t total_rejected_bytes() const { return total_rejected_bytes_; }
  // Totals of the queued and deferred objects that were evicted.
  std::uint64_t evicted_objects() const { return evicted_objects_; }
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }

 private:
  // The steps of the pass that after_queueing_all() waits for.
  enum class Pass : std::uint8_t { kNone, kSkippedAndRejected, kDeferred };

  void on_remove(Slot slot, Tier tier, RemovalReason reason, bool is_last_copy) override;
  static std::size_t index_of(KeyKind kind) { return static_cast<std::size_t>(kind); }
  static std::uint64_t oldest_in(const SlotHeap& heap);
  std::uint64_t& queued_bytes_of(Slot slot) { return queued_bytes_[index_of(objects_[slot].kind)]; }
  std::uint64_t version_of(Slot slot) const;
  bool is_unwritten(Slot slot) const {
    return objects_.is_stored(slot) && objects_[slot].copy == DiskCopy::kNone;
  }
  Slot next_to_queue() const;
  bool advance_pass();

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  DiskIndex& disk_index_;
  std::uint64_t max_queued_bytes_;
  WriteLists lists_{objects_};
  // These are ordered by version. An object that is queued for the first time is in `lists_`.
  SlotHeap queued_again_;
  SlotHeap skipped_;
  SlotHeap retrying_;                            // Those that were skipped when the pass began.
  std::array<std::uint64_t, 2> queued_bytes_{};  // By kind of key.
  std::vector<Slot> chain_;                      // Scratch space.
  bool wants_memory_ = false;
  Pass pass_ = Pass::kNone;
  std::vector<std::function<void()>> next_;
  std::vector<std::function<void()>> running_;
  std::uint64_t total_rejected_objects_ = 0;
  std::uint64_t total_rejected_bytes_ = 0;
  std::uint64_t evicted_objects_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store
