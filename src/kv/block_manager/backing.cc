#include "kv/block_manager/backing.h"

#include <algorithm>

#include "kv/census.h"
#include "kv/pages.h"

namespace tiffin::paging {
namespace {

using Access = kv::JobTracker::Access;

kv::JobTracker::Page tracked(std::size_t pool, PageId page) { return (pool << 32U) | page; }

Placed placed(std::size_t pool, PageId page, const Block& block) {
  return {pool, {block.link.value(), block.parent, 0, block.number, page}};
}

}  // namespace

Backing::Backing(const kv::Pools& pools, const kv::ManagerOptions& options, kv::ManagerStats& stats,
                 kv::Pages pages, const Client& client)
    : pools_(pools),
      options_(options),
      stats_(stats),
      pages_(std::move(pages)),
      client_(client.with_kind(KeyKind::kBlock)) {}

void Backing::note(const Error& error) {
  constexpr int kRestInTimeouts = 5;
  ++stats_.store_errors;
  stats_.last_store_error = error;
  rest_until_ = options_.now() + (kRestInTimeouts * options_.store_timeout);
}

std::uint64_t Backing::longest_hit(const kv::Chains& chains, std::uint64_t local,
                                   std::uint64_t stop,
                                   const std::function<bool(std::size_t, std::uint64_t)>& in_pool) {
  if (is_resting()) return 0;
  const Result<client::Call> call = client::Call::begin(client_, {options_.store_timeout, {}});
  if (!call.ok()) {
    note(call.error());
    return 0;
  }
  kv::Census census(*call, chains);
  const std::uint64_t end =
      kv::longest_hit(chains.layout(), {0, stop}, [&](std::size_t group, std::uint64_t block) {
        return in_pool(group, block) || census.has(group, block);
      });
  if (const Status looked = call->finish(client::Operation::kMatch, census.status());
      !looked.ok()) {
    note(looked.error());
    return 0;
  }
  const std::uint64_t start = kv::align_down(chains.layout(), local);
  index::Tally counts;
  census.count({start, stop}, std::max(start, end), std::max(start, end), counts);
  call->connection().count_reads(counts);
  return end;
}

std::optional<Lease> Backing::lease(std::span<const Placed> blocks) {
  std::vector<kv::KeyMaker> key_of;
  for (const kv::Pages::State::Part& part : pages_.state().groups) {
    key_of.emplace_back(pools_.layout(), key_of.size(), part.shard);
  }
  std::vector<Digest> keys;
  for (const kv::Move& move : moves_of(blocks)) keys.push_back(key_of[move.group](move.link));
  // The load starts at once, and its end drops the lease.
  Result<Lease> taken =
      client_.lease(kv::as_keys(keys), kMaxLeaseTtl, {options_.store_timeout, {}});
  if (!taken.ok()) note(taken.error());
  if (!taken.ok() || std::ranges::count(taken->held(), false) > 0) return std::nullopt;
  return std::move(*taken);
}

std::vector<kv::Move> Backing::moves_of(std::span<const Placed> blocks) const {
  std::vector<kv::Move> moves;
  for (const Placed& block : blocks) {
    for (const std::size_t group : pools_.pools()[block.pool].groups) {
      if (!pages_.state().groups[group].is_held()) continue;
      moves.emplace_back(block.move).group = static_cast<std::uint32_t>(group);
    }
  }
  return moves;
}

std::vector<bool> Backing::by_block(std::span<const Placed> blocks, const Outcome& outcome) {
  std::vector<bool> moved(blocks.size(), outcome.ok());
  if (!outcome.ok()) {
    note(outcome.error());
    return moved;
  }
  auto next = outcome->done.begin();
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    for (const std::size_t group : pools_.pools()[blocks[at].pool].groups) {
      if (pages_.state().groups[group].is_held() && !*next++) moved[at] = false;
    }
  }
  return moved;
}

std::optional<kv::JobId> Backing::start(std::span<const Placed> blocks, Access access,
                                        Transfer transfer) {
  std::vector<kv::JobTracker::Page> pages;
  for (const Placed& block : blocks) pages.push_back(tracked(block.pool, block.move.page));
  const Result<kv::JobId> id = tracker_.start(0, access, pages);
  if (!id.ok()) {
    note(id.error());
    return std::nullopt;
  }
  Result<Job<Outcome>> job =
      client_.submit([moves = moves_of(blocks), transfer = std::move(transfer)](
                         const CallOptions& call) { return transfer(moves, call); },
                     options_.store_timeout);
  if (!job.ok()) {
    note(job.error());
    static_cast<void>(tracker_.finish(*id));
    return std::nullopt;
  }
  jobs_.emplace(*id, Running{std::move(*job), {blocks.begin(), blocks.end()}, access});
  return *id;
}

std::optional<kv::JobId> Backing::start_load(std::span<const Placed> blocks, Lease lease) {
  return start(blocks, Access::kWrite,
               [this, held = std::make_shared<Lease>(std::move(lease))](
                   std::span<const kv::Move> moves, const CallOptions& call) {
                 return kv::load_blocks(client_, pages_, moves, {.leased = true}, call);
               });
}

std::vector<bool> Backing::finish(kv::JobId job) {
  auto ended = jobs_.extract(job);
  const Outcome outcome = ended.mapped().take();
  static_cast<void>(tracker_.finish(job));
  return by_block(ended.mapped().blocks, outcome);
}

void Backing::cancel(kv::JobId job) {
  jobs_.erase(job);
  static_cast<void>(tracker_.finish(job));
}

Backing::Outcome Backing::save(std::span<const kv::Move> moves, const CallOptions& call) const {
  return kv::save_blocks(client_, pages_, moves, {.wait_for_room = false}, call);
}

void Backing::save_ahead(std::size_t pool, const BlockIndex& index, std::span<const PageId> pages) {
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
  if (in_flight >= kMaxSavesInFlight || is_resting()) return;
  std::vector<Placed> blocks;
  for (const PageId page : pages) blocks.push_back(placed(pool, page, index[page].value()));
  start(blocks, Access::kRead, std::bind_front(&Backing::save, this));
}

void Backing::offload(std::size_t pool, std::span<const Evicted> evicted) {
  std::vector<kv::JobTracker::Page> pages;
  std::vector<Placed> blocks;
  for (const Evicted& lost : evicted) {
    pages.push_back(tracked(pool, lost.page));
    if (lost.block.link && lost.priority >= options_.offload_priority) {
      blocks.push_back(placed(pool, lost.page, lost.block));
    }
  }
  for (const kv::JobId job : tracker_.jobs_using(pages)) {
    if (is_resting()) {
      cancel(job);
    } else {
      finish(job);
    }
  }
  if (blocks.empty() || is_resting()) return;
  // Leaves were evicted first, but a store that fills up should keep the roots.
  std::ranges::reverse(blocks);
  // What was saved ahead costs only a look at the index, in case the store has lost it since.
  const Outcome outcome = save(moves_of(blocks), {options_.store_timeout, {}});
  stats_.offloaded_blocks +=
      static_cast<std::uint64_t>(std::ranges::count(by_block(blocks, outcome), true));
}

}  // namespace tiffin::paging
