#include "kv/block_manager/offloader.h"

#include <algorithm>

#include "kv/object_store_hit.h"
#include "kv/pages.h"
#include "kv/prefix_lease.h"

namespace tiffin::block_manager {
namespace {

using Access = kv::JobTracker::Access;

kv::JobTracker::Page tracker_page_id(std::size_t pool, PageId page) { return (pool << 32U) | page; }

PlacedBlock placed_block(std::size_t pool, PageId page, const Block& block) {
  return {pool, {block.block_hash.value(), block.parent, 0, block.number, page}};
}

}  // namespace

Offloader::Offloader(const kv::Pools& pools, const kv::ManagerOptions& options,
                     kv::ManagerStats& stats, kv::Pages pages, const Client& client)
    : pools_(pools),
      options_(options),
      stats_(stats),
      pages_(std::move(pages)),
      client_(client.with_kind(KeyKind::kBlock)) {}

void Offloader::record_error(const Error& error) {
  constexpr int kBackoffInTimeouts = 5;
  ++stats_.store_errors;
  stats_.last_store_error = error;
  circuit_open_until_ = options_.now() + (kBackoffInTimeouts * options_.store_timeout);
}

StoredPrefix Offloader::longest_hit(
    const kv::PrefixHashes& hashes, std::uint64_t local, std::uint64_t stop,
    const std::function<bool(std::size_t, std::uint64_t)>& in_pool) {
  if (is_circuit_open()) return {};
  const Result<client::Call> call = client::Call::begin(client_, {options_.store_timeout, {}});
  if (!call.ok()) {
    record_error(call.error());
    return {};
  }
  kv::PresenceCache presence(*call, hashes, {0, stop}, {.verify = true});
  const auto has = [&](std::size_t group, std::uint64_t block) {
    return in_pool(group, block) || presence.has(group, block);
  };
  const auto find = [&]() -> Result<std::uint64_t> {
    const kv::Bounds hit{0, kv::longest_hit(hashes.layout(), {0, stop}, has)};
    TIFFIN_TRY(presence.status());
    return kv::start_object_store_hit(*call, hashes.layout(), presence, hit, options_.prefill_rate,
                                      has);
  };
  const Result<std::uint64_t> found = call->finish(client::Operation::kMatch, find());
  if (!found.ok()) {
    record_error(found.error());
    return {};
  }
  const std::uint64_t end = *found;
  const std::uint64_t start = kv::align_down(hashes.layout(), local);
  shm::ReadCounters counts;
  presence.count({start, stop}, std::max(start, end), std::max(start, end), counts);
  call->count_reads(counts);
  return {end, presence.locations(end), presence.object_store_ids({0, end})};
}

std::optional<kv::LeasedPrefix> Offloader::lease(const kv::PrefixHashes& hashes,
                                                 const StoredPrefix& found,
                                                 std::span<const PlacedBlock> blocks) {
  std::vector<kv::ObjectId> ids;
  for (const kv::Move& move : moves_of(blocks)) {
    const kv::Pages::State::GroupMemory& held = pages_.state().groups[move.group];
    const kv::ObjectId id{{move.group, held.shard, held.range}, move.number};
    if (!std::ranges::binary_search(found.arriving, id)) ids.push_back(id);
  }
  const auto acquire = [&]() -> Result<kv::LeasedPrefix> {
    TIFFIN_LET(call, client::Call::begin(client_, {options_.store_timeout, {}}, ids.size()));
    // The TTL does not matter: the load starts immediately, and drops the lease when it ends.
    return call.finish(client::Operation::kLease, kv::lease_prefix(call, hashes, found.tokens, ids,
                                                                   found.locations, kMaxLeaseTtl));
  };
  Result<kv::LeasedPrefix> leased = acquire();
  if (!leased.ok()) record_error(leased.error());
  if (!leased.ok() || std::ranges::count(leased->lease.held(), false) > 0) return std::nullopt;
  return std::move(*leased);
}

std::vector<kv::Move> Offloader::moves_of(std::span<const PlacedBlock> blocks) const {
  std::vector<kv::Move> moves;
  for (const PlacedBlock& block : blocks) {
    for (const std::size_t group : pools_.pools()[block.pool].groups) {
      if (!pages_.state().groups[group].is_on_rank()) continue;
      moves.emplace_back(block.move).group = static_cast<std::uint32_t>(group);
    }
  }
  return moves;
}

std::vector<bool> Offloader::results_by_block(std::span<const PlacedBlock> blocks,
                                              const TransferResult& outcome) {
  std::vector<bool> moved(blocks.size(), outcome.ok());
  if (!outcome.ok()) {
    record_error(outcome.error());
    return moved;
  }
  auto next = outcome->done.begin();
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    for (const std::size_t group : pools_.pools()[blocks[i].pool].groups) {
      if (pages_.state().groups[group].is_on_rank() && !*next++) moved[i] = false;
    }
  }
  return moved;
}

std::optional<kv::JobId> Offloader::start(std::span<const PlacedBlock> blocks, Access access,
                                          Transfer transfer) {
  std::vector<kv::JobTracker::Page> pages;
  for (const PlacedBlock& block : blocks)
    pages.push_back(tracker_page_id(block.pool, block.move.page));
  const Result<kv::JobId> id = tracker_.start(0, access, pages);
  if (!id.ok()) {
    record_error(id.error());
    return std::nullopt;
  }
  Result<Job<TransferResult>> job =
      client_.submit([moves = moves_of(blocks), transfer = std::move(transfer)](
                         const CallOptions& call) { return transfer(moves, call); },
                     options_.store_timeout);
  if (!job.ok()) {
    record_error(job.error());
    static_cast<void>(tracker_.finish(*id));
    return std::nullopt;
  }
  jobs_.emplace(*id, RunningJob{std::move(*job), {blocks.begin(), blocks.end()}, access});
  return *id;
}

std::optional<kv::JobId> Offloader::start_load(std::span<const PlacedBlock> blocks,
                                               kv::LeasedPrefix leased) {
  return start(blocks, Access::kWrite,
               [this, held = std::make_shared<kv::LeasedPrefix>(std::move(leased))](
                   std::span<const kv::Move> moves, const CallOptions& call) {
                 return kv::load_blocks(client_, pages_, moves,
                                        {.leased = true, .locations = held->locations}, call);
               });
}

std::vector<bool> Offloader::finish(kv::JobId job) {
  auto ended = jobs_.extract(job);
  const TransferResult outcome = ended.mapped().take();
  static_cast<void>(tracker_.finish(job));
  return results_by_block(ended.mapped().blocks, outcome);
}

void Offloader::cancel(kv::JobId job) {
  jobs_.erase(job);
  static_cast<void>(tracker_.finish(job));
}

Offloader::TransferResult Offloader::save(std::span<const kv::Move> moves,
                                          const CallOptions& call) const {
  return kv::save_blocks(client_, pages_, moves, {.wait_for_room = false}, call);
}

void Offloader::save_ahead(std::size_t pool, const BlockIndex& index,
                           std::span<const PageId> pages) {
  constexpr std::size_t kMaxSavesInFlight = 4;
  std::size_t in_flight = 0;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto& [id, job] = *next++;
    if (job.access != Access::kRead) continue;
    if (job.done()) {
      finish(id);
    } else {
      ++in_flight;
    }
  }
  if (in_flight >= kMaxSavesInFlight || is_circuit_open()) return;
  std::vector<PlacedBlock> blocks;
  for (const PageId page : pages) blocks.push_back(placed_block(pool, page, index[page].value()));
  start(blocks, Access::kRead, std::bind_front(&Offloader::save, this));
}

void Offloader::offload(std::size_t pool, std::span<const Evicted> evicted) {
  std::vector<kv::JobTracker::Page> pages;
  std::vector<PlacedBlock> blocks;
  for (const Evicted& victim : evicted) {
    pages.push_back(tracker_page_id(pool, victim.page));
    if (victim.block.block_hash && victim.priority >= options_.offload_priority) {
      blocks.push_back(placed_block(pool, victim.page, victim.block));
    }
  }
  for (const kv::JobId job : tracker_.jobs_using(pages)) {
    if (is_circuit_open()) {
      cancel(job);
    } else {
      finish(job);
    }
  }
  if (blocks.empty() || is_circuit_open()) return;
  // Leaves were evicted first. Save the roots first, since they matter most if the store fills up.
  std::ranges::reverse(blocks);
  // Blocks that were saved ahead are included in case the store has evicted them since. Otherwise
  // they cost only an index lookup.
  const TransferResult outcome = save(moves_of(blocks), {options_.store_timeout, {}});
  stats_.offloaded_blocks +=
      static_cast<std::uint64_t>(std::ranges::count(results_by_block(blocks, outcome), true));
}

}  // namespace tiffin::block_manager
