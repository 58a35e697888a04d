// Decides which blocks go to the bucket, and groups them into batches, each of which becomes a
// pack.
//
// A block is offered when a client puts it, and is then subject to the admission policy. It is
// offered again when it is used, so that the bucket regains what it has lost or never got. A queued
// block stays evictable, so a slow bucket costs hits and delays no put.
//
// The store's lock guards all of it.
#pragma once

#include <deque>

#include "server/object_store/epochs.h"
#include "storage/store/disk_admission.h"

namespace tiffin::object_store {

struct Batch {
  std::string namespace_name;
  std::vector<BlockKey> keys;
  std::uint64_t bytes = 0;
};

class UploadQueue final : public store::Watcher {
 public:
  UploadQueue(const store::ObjectTable& objects, const Epochs& epochs, std::uint64_t memory_bytes,
              DiskAdmission admission);

  // Call it several times a second. It closes the batches that have waited long enough, or all.
  void tick(std::uint64_t size_limit, bool is_full, bool close_all);
  std::size_t closed_batches() const { return closed_.size(); }
  std::optional<Batch> take();
  // Returns the slots of those of a taken batch's keys that are to be uploaded under this epoch.
  // They are in memory.
  std::vector<store::Slot> admit(std::string_view namespace_name, std::span<const BlockKey> keys,
                                 Epochs::Generation since);
  // For a block that was loaded from the bucket, and so belongs to the epoch that began at `since`.
  // It is offered again if its pack will soon be deleted.
  void mark_loaded(store::Slot slot, Epochs::Generation since, bool is_expiring);

  std::uint64_t queued_bytes() const { return queued_bytes_; }
  std::uint64_t rejected_bytes() const { return rejected_bytes_; }
  std::uint64_t dropped_bytes() const { return dropped_bytes_; }

  void on_insert(store::Slot slot, store::Tier tier, store::InsertReason reason) override;
  void on_remove(store::Slot slot, store::Tier tier, store::RemovalReason reason,
                 bool is_last_copy) override;
  void on_use(store::Slot slot) override;

 private:
  enum class Decision : std::uint8_t { kUntracked, kPending, kAdmitted, kRejected };
  struct BlockState {
    // That of its put. It is 0 for a copy from a disk or another node, whose put is unknown.
    Epochs::Generation generation = 0;
    std::uint32_t next_offer = 0;  // In the seconds of `now_`.
    Decision decision = Decision::kUntracked;
  };
  struct OpenBatch {
    Batch batch;
    Time opened_at;
    Time extended_at;
  };
  // By the namespace's domain, which unlike its id is never reused.
  using OpenBatches = std::map<shm::Domain, OpenBatch>;

  bool is_tracked(store::Slot slot) const {
    return blocks_.covers(slot) && blocks_[slot].decision != Decision::kUntracked;
  }
  void offer(store::Slot slot);
  void offer_rejected_ancestors(store::Slot slot);
  OpenBatches::iterator close(OpenBatches::iterator open);

  const store::ObjectTable& objects_;
  const Epochs& epochs_;
  const std::uint64_t memory_bytes_;
  std::optional<store::AdmissionPolicy> policy_;  // Empty if every block is admitted.
  ChunkedArray<BlockState> blocks_;
  OpenBatches open_;
  std::deque<Batch> closed_;
  Time tick_time_ = Clock::now();
  std::uint32_t now_ = 0;
  std::uint64_t batch_bytes_;
  std::uint64_t queued_blocks_ = 0;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t rejected_bytes_ = 0;
  std::uint64_t dropped_bytes_ = 0;
};

// The size at which a batch is closed, on a node with this much memory.
inline std::uint64_t max_batch_bytes(std::uint64_t memory_bytes) {
  return std::clamp(memory_bytes / 16, kMiB, kMaxPackBytes);
}

}  // namespace tiffin::object_store
