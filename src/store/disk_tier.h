// The store's use of its drives. With none it queues nothing, so the rest of the store need not
// ask.
#pragma once

#include <functional>
#include <span>

#include "store/loader.h"
#include "store/restore.h"
#include "store/write_behind.h"
#include "tiffin/node.h"

namespace tiffin::store {

class DiskTier final : public Catalog::Observer {
 public:
  using Then = std::function<void(Status)>;
  static constexpr std::size_t kMaxWaiters = 65536;

  DiskTier(Catalog& catalog, Evictor& evictor, Placement& placement, std::uint64_t memory_bytes);

  // Opens the drives and restores what they hold. Blocks.
  Status open(const NodeOptions& options);
  // Flushes, for as long as the drives make progress. Blocks.
  Status close();

  bool exists() const { return !drives_.empty(); }
  const Lineage& lineage() const { return lineage_; }
  std::uint64_t capacity_bytes() const;
  std::uint64_t used_bytes() const;
  // Rings when advance() has something to do. Clear it first.
  const Bell& bell() const { return bell_; }
  // Takes in finished I/O; then starts more, and returns when to call again.
  void collect();
  Time advance(Time now);

  void on_commit(std::span<const Slot> slots, bool atomic);
  void on_pin(Slot slot) { ledger_.record_pin(slot); }
  void on_invalidate() {
    if (exists()) durability_.note_invalidation();
  }

  Loader& loader() { return loader_; }
  const WriteBehind& writes() const { return writes_; }
  const Durability& durability() const { return durability_; }
  bool can_take_waiter() const { return writes_.waiters() + durability_.waiters() < kMaxWaiters; }

  // Runs `then` once no erased record can return.
  void after_erasures(Then then);
  // Runs `then` once all committed objects are durable, or cannot be.
  void flush(Then then);
  // Runs `then` once these objects have been written, or cannot be.
  void write(std::span<const Slot> slots, Then then);

  struct Location {
    std::uint8_t drive = 0;
    std::uint64_t sum = 0;
    std::vector<disk::Piece> pieces;  // None if it has not been written.
  };
  // `slot` may be any number.
  Location locate(Slot slot);
  // For each drive, absolute.
  std::vector<std::string> payload_paths() const;

  Stats stats() const;

 private:
  void on_copy_unwanted(Slot slot) override;
  void on_copy_unused(Slot slot) override { ledger_.release_payload(slot); }
  void on_space_end(SpaceId space) override { ledger_.end_space(space); }

  Status await(const std::function<void(Then)>& begin);
  Status health_since_last_flush();

  Catalog& catalog_;
  Evictor& evictor_;
  Placement& placement_;
  Bell bell_;
  Drives drives_;
  Durability durability_;
  Ledger ledger_;
  WriteBehind writes_;
  Loader loader_;
  Lineage lineage_;
  std::uint64_t damaged_at_start_ = 0;
  std::uint64_t errors_reported_ = 0;
};

}  // namespace tiffin::store
