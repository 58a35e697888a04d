// The disk tier: starts, flushes and stops the drives, and coordinates writes (WriteBehind), reads
// (Promoter), records (DiskIndex) and syncs (Durability). Without drives it queues no work, so the
// rest of the store can call it unconditionally.
#pragma once

#include <deque>
#include <functional>
#include <span>
#include <variant>

#include "storage/store/disk_identity.h"
#include "storage/store/disk_model.h"
#include "storage/store/restore.h"
#include "storage/store/scrubber.h"
#include "storage/store/write_behind.h"
#include "tiffin/node.h"

namespace tiffin::store {

class DiskTier final : public Catalog::Observer {
 public:
  using Callback = std::function<void(Status)>;
  static constexpr std::size_t kMaxWaiters = 65536;
  struct Preview {
    // True if in doubt. A block that is not yet restored reads as absent, which a hard pin must
    // not.
    bool may_have_pinned_blocks = false;
    DiskIdentity identity;
  };

  DiskTier(Catalog& catalog, Evictor& evictor, Placement& placement, std::uint64_t memory_bytes);

  // Start-up has three steps, and the last two block. After open(), the store may serve blocks.
  Status open(const NodeOptions& options);
  // Checks the drives and restores their objects, but changes no data. Nothing is written until
  // commit_start() has succeeded.
  Status prepare(const NodeOptions& options, const LockSharing& lock = {});
  // Call it once nothing else can fail the start-up. A standalone node passes no `cluster`.
  Status commit_start(std::string_view cluster = {}, const LockSharing& lock = {});
  // While this is true, the store may lack keys that the drives have, and must not remove any.
  bool is_starting() const { return phase_ != Phase::kRunning; }
  // Reads only the drives' headers, without their locks.
  static Preview preview(const NodeOptions& options);
  // Flushes, and blocks for as long as the drives make progress. Fails only if a hard pin is not
  // durable; other failures are logged.
  Status close();

  bool exists() const { return exists_; }
  const DiskIdentity& disk_identity() const { return disk_identity_; }
  std::uint64_t capacity_bytes() const;
  std::uint64_t used_bytes() const;
  // Signals that process_completions() has work. Clear it before that call.
  const EventFd& event_fd() const { return event_fd_; }
  // Call these in order. advance() starts new I/O, and returns when it should be called again.
  void process_completions();
  Time advance(Time now);

  void on_commit(std::span<const Slot> slots, bool atomic);
  void on_state_change(Slot slot);
  void on_hidden(Slot slot);
  void on_remove() { scrubber_.record_removal(); }
  void on_invalidate();

  Promoter& promoter() { return promoter_; }
  const WriteBehind& writes() const { return writes_; }
  const Durability& durability() const { return durability_; }
  bool can_add_waiter() const;
  // For a put that found nothing to evict. Returns whether writes will soon let objects leave
  // memory, so that the put should wait even if it was asked not to.
  bool request_memory(std::string_view namespace_name, Pin pin);

  // Calls back once all erasures of records so far are durable.
  void after_erasures(Callback callback);
  // Calls back once no removed or replaced value of these keys can reappear after a crash.
  void after_erasures(std::span<const std::string_view> keys, Callback callback);
  // Calls back once all committed objects are durable and removed values are zeroed, or on failure.
  void flush(Callback callback);
  // Does only the zeroing.
  void zero_removed(const Callback& callback);
  // Calls back once those of the objects that are still stored are durable, or on failure.
  void make_durable(std::span<const Slot> slots, const Callback& callback);
  bool is_durable(Slot slot);
  // Calls back once the objects have been written, not necessarily synced, or on failure.
  void write(std::span<const Slot> slots, Callback callback);

  struct Location {
    std::uint8_t drive = 0;
    std::uint64_t checksum = 0;
    std::vector<disk::Piece> pieces;  // Empty if the object is compressed or has not been written.
  };
  // `slot` may be any number.
  Location locate(Slot slot);
  // Returns the absolute path of each drive's payload file.
  std::vector<std::string> payload_paths() const;

  Stats stats() const;

  // For a store without drives.
  DiskModel make_model(std::uint64_t capacity, DiskAdmission admission) {
    return {catalog_, evictor_, placement_, capacity, admission};
  }

 private:
  enum class Phase : std::uint8_t { kRestoring, kCommitting, kRunning };
  using Completion = std::variant<disk::IoCompletion, disk::CodecResult>;
  // Computes the result of a pass of persist() from the result of its writes.
  using ResultCheck = std::function<Status(const Status&)>;

  void on_replaced(Slot slot, Slot successor) override { overwrites_.keep_old(slot, successor); }
  void on_disk_copy_removed(Slot slot) override;
  void on_disk_copy_released(Slot slot) override { disk_index_.release_payload(slot); }
  void on_namespace_end(NamespaceId ns) override { disk_index_.erase_namespace(ns); }

  RestoreContext restore_context() { return {catalog_, disk_index_, evictor_, writes_, drives_}; }
  Result<RestorePlan> scan_drives(const NodeOptions& options, Drives& drives, disk::Header& latest);
  void process(const disk::IoCompletion& completion);
  void process(const disk::CodecResult& result);
  void finish_start(const LockSharing& lock);
  void decide_admission(std::span<const Slot> slots);
  void flush_queued(const ResultCheck& check_result, const Callback& callback);
  Status run_until_done(const std::function<void(Callback)>& begin, const LockSharing& lock = {});
  void after_recovery(const std::function<void()>& callback);
  void persist(const ResultCheck& check_result, const Callback& callback, unsigned passes);
  Status check_drives() const;
  Status check_erasures(std::uint64_t drives) const;

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Evictor& evictor_;
  Placement& placement_;
  EventFd event_fd_;
  // The buffers outlive the threads of the next two, which use them.
  std::optional<disk::BufferPool> write_buffers_;
  Drives drives_;
  disk::CodecThreads codec_threads_{event_fd_};
  Durability durability_;
  DiskIndex disk_index_;
  Overwrites overwrites_;
  Promoter promoter_;
  WriteBehind writes_;
  Scrubber scrubber_;
  std::optional<AdmissionPolicy> admission_;  // Empty if every block is admitted.
  std::deque<Completion> completions_;        // Those that have not been processed yet.
  bool exists_ = false;
  Phase phase_ = Phase::kRunning;
  bool has_host_folders_ = true;
  disk::Header latest_;  // The latest header found at start-up.
  DiskIdentity disk_identity_;
  std::vector<Relocation> relocations_;
  std::vector<std::uint64_t> corrupt_at_start_;  // For each drive.
  std::uint64_t reported_losses_ = 0;
};

}  // namespace tiffin::store
