// A disk tier without drives, for replaying traces. It uses the node's own admission and eviction
// policies, but its writes and reads complete at once and move no bytes.
#pragma once

#include <span>

#include "storage/store/disk_admission.h"
#include "storage/store/evictor.h"
#include "tiffin/node.h"

namespace tiffin::store {

class DiskModel final : public Watcher {
 public:
  // The store must have no objects yet, and must outlive the model.
  DiskModel(Catalog& catalog, Evictor& evictor, Placement& placement, std::uint64_t capacity,
            DiskAdmission admission);
  DiskModel(const DiskModel&) = delete;
  DiskModel& operator=(const DiskModel&) = delete;
  ~DiskModel() override;

  void begin_request() { policy_.set_tick(++requests_); }
  // Writes those of the committed blocks that are admitted.
  void on_commit(std::span<const Slot> blocks);
  // Brings a block that is only on disk into memory, if there is space.
  void load(Slot slot);
  std::uint64_t written_bytes() const { return written_bytes_; }

 private:
  void on_remove(Slot slot, Tier tier, RemovalReason reason, bool is_last_copy) override;
  void write_with_ancestors(Slot slot);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Evictor& evictor_;
  Placement& placement_;
  std::uint64_t capacity_;
  DiskAdmission admission_;
  AdmissionPolicy policy_;
  std::uint64_t requests_ = 0;
  std::uint64_t used_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
};

}  // namespace tiffin::store
