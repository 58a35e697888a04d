#include "kv/block_manager/admission.h"

#include <algorithm>

#include "kv/block_manager/steps.h"
#include "kv/hit.h"
#include "util/errors.h"

namespace tiffin::block_manager {
namespace {

using kv::Request;

// `cursor` follows the prompt through the cached blocks, which supply their hashes. A ReuseFinder
// that is given the same cursor need not look those blocks up again.
Result<kv::PrefixHashes> validate_and_hash(const BlockAllocator& allocator, const Request& request,
                                           PrefixCursor& cursor) {
  if (request.prompt.empty()) return invalid("the prompt is empty; give at least one token");
  if (request.max_step_tokens == 0) return invalid("max_step_tokens is 0; give 1 or more");
  constexpr std::size_t kMaxRanges = 1024;
  if (request.retention.size() > kMaxRanges) {
    return invalid("there are {} retention ranges; give at most {}", request.retention.size(),
                   kMaxRanges);
  }
  for (const kv::Retention& range : request.retention) {
    const auto duration = range.duration.value_or(kMaxTimeout);
    if (range.priority > kv::kMaxPriority || duration.count() < 0 || duration > kMaxTimeout) {
      return invalid("a retention has priority {} for {} ms; give 0 to {}, for at most a year",
                     range.priority, duration.count(), kv::kMaxPriority);
    }
  }
  return kv::PrefixHashes::create(allocator.sizes().layout(), request.prompt, request.context,
                                  &cursor);
}

std::uint64_t final_length(const Request& request) {
  return request.prompt.size() + std::min(request.max_new_tokens, kv::kMaxPromptTokens);
}

// Returns the tokens that may be reused. The last token is always computed, for its logits.
std::span<const Token> reusable_tokens(const BlockAllocator& allocator, const Request& request) {
  const std::uint64_t limit = allocator.options().reuse ? request.max_reused_tokens : 0;
  return request.prompt.first(std::min(request.prompt.size() - 1, limit));
}

Reuse reuse_from_pools(const BlockAllocator& allocator, ReuseFinder& finder,
                       std::span<const Token> tokens) {
  Reuse reuse = finder.reuse_at(finder.longest_hit(tokens.size()));
  // Adds the matching start of the next block, which may need a copy of its page.
  finder.extend(reuse, tokens, allocator.can_copy());
  return reuse;
}

std::vector<std::uint64_t> demand_after(const BlockAllocator& allocator, const Reuse& reuse,
                                        const Request& request) {
  return demand_of(allocator.sizes(), allocator.pools(), reuse, request.prompt.size(),
                   final_length(request));
}

Status check_free_pages(const BlockAllocator& allocator, const Reuse& reuse,
                        const Request& request) {
  const std::vector<std::uint64_t> needed = demand_after(allocator, reuse, request);
  for (std::size_t pool = 0; pool < needed.size(); ++pool) {
    if (needed[pool] > allocator.pools()[pool].free_pages())
      return out_of_pages(allocator, pool, needed[pool]);
  }
  return {};
}

// A prefix that can be reused once some of its blocks are loaded from the store.
struct StoreHit {
  Reuse reuse;
  std::vector<PlacedBlock> to_load;  // These blocks have no pages yet.
  kv::LeasedPrefix lease;
};

// Returns a prefix longer than `local` tokens, if the store has the blocks that the pools lack.
// Those blocks are leased first, because allocating pages for them offloads other blocks, which
// could evict them from the store.
std::optional<StoreHit> reuse_from_store(BlockAllocator& allocator, ReuseFinder& finder,
                                         const kv::PrefixHashes& hashes, const Request& request,
                                         std::uint64_t local) {
  const std::uint64_t stop = reusable_tokens(allocator, request).size();
  if (allocator.offloader() == nullptr || kv::align_down(hashes.layout(), stop) <= local) return {};
  const StoredPrefix found = allocator.offloader()->longest_hit(
      hashes, local, stop,
      [&](std::size_t group, std::uint64_t block) { return finder.has(group, block); });
  if (found.tokens <= local) return {};
  StoreHit hit{finder.reuse_at(found.tokens), {}, {}};
  if (!check_free_pages(allocator, hit.reuse, request).ok()) return {};
  for (std::size_t pool = 0; pool < hit.reuse.tables.size(); ++pool) {
    const BlockTable& table = hit.reuse.tables[pool];
    for (std::uint64_t block = table.first; block < table.pages.size(); ++block) {
      if (table.pages[block] != kNoPage) continue;
      // A Move describes one block's transfer. The pool's first group stands for all of them, and
      // page 0 is a placeholder until begin_load().
      hit.to_load.push_back(
          {pool, hashes.move(allocator.sizes().pools()[pool].groups[0], block, 0)});
    }
  }
  std::optional<kv::LeasedPrefix> lease = allocator.offloader()->lease(hashes, found, hit.to_load);
  if (!lease) return {};
  hit.lease = std::move(*lease);
  return hit;
}

// Returns false, and leaves the sequence without pages, if the load could not start.
bool begin_load(BlockAllocator& allocator, Sequence& sequence, StoreHit hit,
                std::uint64_t max_step_tokens) {
  allocator.resume(sequence, std::move(hit.reuse));
  for (auto next = hit.to_load.begin(); next != hit.to_load.end();) {
    const std::size_t pool = next->pool;
    const auto count = std::ranges::count(hit.to_load, pool, &PlacedBlock::pool);
    for (const PageId page : allocator.allocate(pool, static_cast<std::uint64_t>(count))) {
      kv::Move& move = (next++)->move;
      sequence.tables[pool].pages[move.number] = move.page = page;
    }
  }
  const auto job = allocator.offloader()->start_load(hit.to_load, std::move(hit.lease));
  if (job) {
    sequence.load = Load{*job, std::move(hit.to_load), max_step_tokens};
  } else {
    // `false`: publish nothing for reuse. `computed` is kept, and limits resume_from_pools().
    allocator.release_all(sequence, false);
  }
  return job.has_value();
}

void resume_from_pools(BlockAllocator& allocator, Sequence& sequence) {
  ReuseFinder finder(allocator.sizes(), allocator.pools(), sequence.hashes);
  allocator.resume(sequence, reuse_from_pools(allocator, finder,
                                              std::span(sequence.tokens).first(sequence.computed)));
}

Status prepare_first_step(BlockAllocator& allocator, Sequence& sequence,
                          std::uint64_t max_step_tokens) {
  // The step has 1 to `max_step_tokens` tokens.
  TIFFIN_LET(stop, plan_step(allocator, sequence, sequence.tokens.size(), 1, max_step_tokens));
  return prepare_step(allocator, sequence, sequence.tokens.size(), stop);
}

void count_reuse(BlockAllocator& allocator, Sequence& sequence) {
  // On entry, `reused` counts only the tokens that the pools alone could provide.
  sequence.loaded = sequence.computed - std::min(sequence.computed, sequence.reused);
  sequence.reused = sequence.computed;
  allocator.stats().prompt_tokens += sequence.tokens.size();
  allocator.stats().reused_tokens += sequence.reused;
  allocator.stats().loaded_tokens += sequence.loaded;
}

}  // namespace

Result<std::vector<std::uint64_t>> demand(const BlockAllocator& allocator, const Request& request) {
  PrefixCursor cursor(allocator.sizes(), allocator.pools());
  TIFFIN_LET(hashes, validate_and_hash(allocator, request, cursor));
  ReuseFinder finder(allocator.sizes(), allocator.pools(), hashes, &cursor);
  return demand_after(
      allocator, reuse_from_pools(allocator, finder, reusable_tokens(allocator, request)), request);
}

Result<Sequence> admit(BlockAllocator& allocator, const Request& request) {
  PrefixCursor cursor(allocator.sizes(), allocator.pools());
  TIFFIN_LET(hashes, validate_and_hash(allocator, request, cursor));
  if (final_length(request) > allocator.sizes().max_tokens()) {
    return invalid(
        "the request has {} tokens including max_new_tokens, and the pools hold sequences of {}; "
        "shorten it, or give more memory or a higher max_tokens",
        final_length(request), allocator.sizes().max_tokens());
  }
  Sequence sequence{std::move(hashes), {}, request.retention, {}};
  ReuseFinder finder(allocator.sizes(), allocator.pools(), sequence.hashes, &cursor);
  // The store's contents can change at any time, so only the pools decide whether a request fits.
  Reuse local = reuse_from_pools(allocator, finder, reusable_tokens(allocator, request));
  TIFFIN_TRY(check_free_pages(allocator, local, request));
  sequence.tokens.assign(request.prompt.begin(), request.prompt.end());
  sequence.reused = local.tokens;

  std::optional<StoreHit> hit =
      reuse_from_store(allocator, finder, sequence.hashes, request, local.tokens);
  if (!hit) {
    allocator.resume(sequence, std::move(local));
  } else if (!begin_load(allocator, sequence, std::move(*hit), request.max_step_tokens)) {
    resume_from_pools(allocator, sequence);
  }
  // This takes the step's pages now, even if a load is pending, before another sequence can. They
  // were counted above, so only a failed page copy can make it fail. finish_load() retries it.
  if (const Status prepared = prepare_first_step(allocator, sequence, request.max_step_tokens);
      !prepared.ok() && !sequence.load) {
    allocator.release_all(sequence, false);
    return prepared.error();
  }
  if (!sequence.load) count_reuse(allocator, sequence);
  return sequence;
}

void finish_load(BlockAllocator& allocator, Sequence& sequence) {
  const Load load = std::exchange(sequence.load, std::nullopt).value();
  const std::vector<bool> arrived = allocator.offloader()->finish(load.job);
  for (std::size_t i = 0; i < arrived.size(); ++i) {
    if (arrived[i]) allocator.publish(sequence, load.blocks[i].pool, load.blocks[i].move.number);
  }
  if (std::ranges::count(arrived, false) > 0) {
    allocator.release_all(sequence, false);
    resume_from_pools(allocator, sequence);
  }
  count_reuse(allocator, sequence);
  // After a failed load, the shorter prefix may need more pages than are free. The step then stays
  // empty until grow() succeeds.
  sequence.step_stop = sequence.computed;
  static_cast<void>(prepare_first_step(allocator, sequence, load.max_step_tokens));
}

}  // namespace tiffin::block_manager
