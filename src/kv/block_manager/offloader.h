// Saves a block manager's evicted blocks to the store, and loads them back. A failure of the store
// only reduces reuse.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kv/block_manager/page_pool.h"
#include "kv/stored_objects.h"
#include "tiffin/job_tracker.h"
#include "util/clock.h"

namespace tiffin::block_manager {

struct PlacedBlock {
  std::size_t pool;
  kv::Move move;  // Applies to every group of the pool.
};

struct StoredPrefix {
  std::uint64_t tokens = 0;
  kv::Locations locations;
  std::vector<kv::ObjectId> arriving;  // From the object store, and so not to be leased. Sorted.
};

class Offloader {
 public:
  Offloader(const kv::Pools& pools, const kv::ManagerOptions& options, kv::ManagerStats& stats,
            kv::Pages pages, const Client& client);

  // Returns the longest prefix, up to `stop` tokens, whose needed blocks are each `in_pool` or in
  // the store. Only tokens from `local` on count in the store's hit statistics.
  StoredPrefix longest_hit(const kv::PrefixHashes& hashes, std::uint64_t local, std::uint64_t stop,
                           const std::function<bool(std::size_t, std::uint64_t)>& in_pool);
  // Leases this rank's shards of the blocks. Returns nullopt on failure, or if a block is missing.
  std::optional<kv::LeasedPrefix> lease(const kv::PrefixHashes& hashes, const StoredPrefix& found,
                                        std::span<const PlacedBlock> blocks);

  // Returns nullopt on failure. The job owns the pages until finish() or cancel().
  std::optional<kv::JobId> start_load(std::span<const PlacedBlock> blocks, kv::LeasedPrefix leased);
  bool is_done(kv::JobId job) const { return jobs_.at(job).done(); }
  // Waits for the job. Returns, for each of its blocks, whether all groups were transferred.
  std::vector<bool> finish(kv::JobId job);
  void cancel(kv::JobId job);

  // Starts saving free blocks that will soon be evicted, so that their eviction does not block.
  void save_ahead(std::size_t pool, const BlockIndex& index, std::span<const PageId> pages);
  // Blocks until no job reads these pages, and saves their blocks to the store if possible.
  void offload(std::size_t pool, std::span<const Evicted> evicted);

 private:
  using TransferResult = Result<kv::Moved>;
  using Transfer = std::function<TransferResult(std::span<const kv::Move>, const CallOptions&)>;

  struct RunningJob : Job<TransferResult> {
    std::vector<PlacedBlock> blocks;
    kv::JobTracker::Access access;
  };

  // A circuit breaker: after an error the store is skipped for a while, so that a hung node does
  // not stall every engine step for a full timeout.
  bool is_circuit_open() const { return options_.now() < circuit_open_until_; }
  void record_error(const Error& error);
  std::vector<kv::Move> moves_of(std::span<const PlacedBlock> blocks) const;
  std::vector<bool> results_by_block(std::span<const PlacedBlock> blocks,
                                     const TransferResult& outcome);
  std::optional<kv::JobId> start(std::span<const PlacedBlock> blocks, kv::JobTracker::Access access,
                                 Transfer transfer);
  TransferResult save(std::span<const kv::Move> moves, const CallOptions& call) const;

  const kv::Pools& pools_;
  const kv::ManagerOptions& options_;
  kv::ManagerStats& stats_;
  kv::Pages pages_;
  Client client_;
  Time circuit_open_until_ = Time::min();
  kv::JobTracker tracker_;
  // Declared last, so that jobs are cancelled before other members are destroyed.
  std::map<kv::JobId, RunningJob> jobs_;
};

}  // namespace tiffin::block_manager
