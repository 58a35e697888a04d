// A block manager's traffic with the store. Any failure there costs only reuse.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kv/block_manager/page_pool.h"
#include "tiffin/job_tracker.h"
#include "util/clock.h"

namespace tiffin::paging {

// A block of a pool, and its page.
struct Placed {
  std::size_t pool;
  kv::Move move;  // Stands for each of the pool's groups.
};

class Backing {
 public:
  Backing(const kv::Pools& pools, const kv::ManagerOptions& options, kv::ManagerStats& stats,
          kv::Pages pages, const Client& client);

  // The longest prefix of `stop` tokens for which each block is `in_pool` or in the store.
  // The tokens from `local` on count as asked of the store.
  std::uint64_t longest_hit(const kv::Chains& chains, std::uint64_t local, std::uint64_t stop,
                            const std::function<bool(std::size_t, std::uint64_t)>& in_pool);
  // Keeps the blocks in the store, on this rank's shards. Nothing if one has gone.
  std::optional<Lease> lease(std::span<const Placed> blocks);

  // The pages are the job's until finish() or cancel(). Nothing if it could not start.
  std::optional<kv::JobId> start_load(std::span<const Placed> blocks, Lease lease);
  bool is_done(kv::JobId job) const { return jobs_.at(job).done(); }
  // Waits. For each of the job's blocks, whether all its groups were moved.
  std::vector<bool> finish(kv::JobId job);
  void cancel(kv::JobId job);

  // Starts saving free blocks that will soon be evicted, so that their eviction need not wait.
  void save_ahead(std::size_t pool, const BlockIndex& index, std::span<const PageId> pages);
  // Returns once no job reads these pages, and their blocks are in the store if they can be.
  void offload(std::size_t pool, std::span<const Evicted> evicted);

 private:
  using Outcome = Result<kv::Moved>;
  using Transfer = std::function<Outcome(std::span<const kv::Move>, const CallOptions&)>;

  struct Running : Job<Outcome> {
    std::vector<Placed> blocks;
    kv::JobTracker::Access access;
  };

  bool is_resting() const { return options_.now() < rest_until_; }
  void note(const Error& error);
  std::vector<kv::Move> moves_of(std::span<const Placed> blocks) const;
  std::vector<bool> by_block(std::span<const Placed> blocks, const Outcome& outcome);
  std::optional<kv::JobId> start(std::span<const Placed> blocks, kv::JobTracker::Access access,
                                 Transfer transfer);
  Outcome save(std::span<const kv::Move> moves, const CallOptions& call) const;

  const kv::Pools& pools_;
  const kv::ManagerOptions& options_;
  kv::ManagerStats& stats_;
  kv::Pages pages_;
  Client client_;
  Time rest_until_ = Time::min();
  kv::JobTracker tracker_;
  std::map<kv::JobId, Running> jobs_;  // Last, so that they are cancelled first.
};

}  // namespace tiffin::paging
