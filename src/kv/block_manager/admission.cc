#include "kv/block_manager/admission.h"

#include <algorithm>

#include "kv/block_manager/steps.h"
#include "kv/hit.h"
#include "util/errors.h"

namespace tiffin::paging {
namespace {

using kv::Request;

Result<kv::Chains> check(const Pager& pager, const Request& request, Trail& trail) {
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
  return kv::Chains::create(pager.shape().layout(), request.prompt, request.context, &trail);
}

std::uint64_t last_tokens(const Request& request) {
  return request.prompt.size() + std::min(request.max_new_tokens, kv::kMaxPromptTokens);
}

// The last token is always computed, for its logits.
std::span<const Token> reusable(const Pager& pager, const Request& request) {
  const std::uint64_t most = pager.options().reuse ? request.max_reused_tokens : 0;
  return request.prompt.first(std::min(request.prompt.size() - 1, most));
}

Reuse from_pools(const Pager& pager, ReuseFinder& finder, std::span<const Token> tokens) {
  Reuse reuse = finder.at(finder.longest_hit(tokens.size()));
  finder.extend(reuse, tokens, pager.can_copy());
  return reuse;
}

std::vector<std::uint64_t> demand_after(const Pager& pager, const Reuse& reuse,
                                        const Request& request) {
  return demand_of(pager.shape(), pager.pools(), reuse, request.prompt.size(),
                   last_tokens(request));
}

Status check_room(const Pager& pager, const Reuse& reuse, const Request& request) {
  const std::vector<std::uint64_t> needed = demand_after(pager, reuse, request);
  for (std::size_t pool = 0; pool < needed.size(); ++pool) {
    if (needed[pool] > pager.pools()[pool].free_pages()) return no_room(pager, pool, needed[pool]);
  }
  return {};
}

struct Offer {
  Reuse reuse;
  std::vector<Placed> to_load;  // Without pages, so far.
  Lease lease;
};

// A longer prefix than `local`, with the blocks that the pools lack taken from the store. They are
// leased first, since making room for them puts others there.
std::optional<Offer> from_store(Pager& pager, ReuseFinder& finder, const kv::Chains& chains,
                                const Request& request, std::uint64_t local) {
  const std::uint64_t stop = reusable(pager, request).size();
  if (pager.backing() == nullptr || kv::align_down(chains.layout(), stop) <= local) return {};
  const std::uint64_t end = pager.backing()->longest_hit(
      chains, local, stop,
      [&](std::size_t group, std::uint64_t block) { return finder.has(group, block); });
  if (end <= local) return {};
  Offer offer{finder.at(end), {}, {}};
  if (!check_room(pager, offer.reuse, request).ok()) return {};
  for (std::size_t pool = 0; pool < offer.reuse.lanes.size(); ++pool) {
    const Lane& lane = offer.reuse.lanes[pool];
    for (std::uint64_t block = lane.first; block < lane.table.size(); ++block) {
      if (lane.table[block] != kNoPage) continue;
      offer.to_load.push_back({pool, chains.move(pager.shape().pools()[pool].groups[0], block, 0)});
    }
  }
  std::optional<Lease> lease = pager.backing()->lease(offer.to_load);
  if (!lease) return {};
  offer.lease = std::move(*lease);
  return offer;
}

// False if the load could not start; the sequence then has no pages again.
bool begin_load(Pager& pager, Sequence& sequence, Offer offer, std::uint64_t max_step_tokens) {
  pager.resume(sequence, std::move(offer.reuse));
  for (auto next = offer.to_load.begin(); next != offer.to_load.end();) {
    const std::size_t pool = next->pool;
    const auto count = std::ranges::count(offer.to_load, pool, &Placed::pool);
    for (const PageId page : pager.take(pool, static_cast<std::uint64_t>(count))) {
      kv::Move& move = (next++)->move;
      sequence.lanes[pool].table[move.number] = move.page = page;
    }
  }
  const auto job = pager.backing()->start_load(offer.to_load, std::move(offer.lease));
  if (job) {
    sequence.load = Load{*job, std::move(offer.to_load), max_step_tokens};
  } else {
    pager.release_all(sequence, false);
  }
  return job.has_value();
}

void resume_from_pools(Pager& pager, Sequence& sequence) {
  ReuseFinder finder(pager.shape(), pager.pools(), sequence.chains);
  pager.resume(sequence,
               from_pools(pager, finder, std::span(sequence.tokens).first(sequence.computed)));
}

Status prepare_first_step(Pager& pager, Sequence& sequence, std::uint64_t max_step_tokens) {
  TIFFIN_LET(stop, plan_step(pager, sequence, sequence.tokens.size(), 1, max_step_tokens));
  return prepare_step(pager, sequence, sequence.tokens.size(), stop);
}

void count_reuse(Pager& pager, Sequence& sequence) {
  // Until now, `reused` was what the pools alone offered.
  sequence.loaded = sequence.computed - std::min(sequence.computed, sequence.reused);
  sequence.reused = sequence.computed;
  pager.stats().prompt_tokens += sequence.tokens.size();
  pager.stats().reused_tokens += sequence.reused;
  pager.stats().loaded_tokens += sequence.loaded;
}

}  // namespace

Result<std::vector<std::uint64_t>> demand(const Pager& pager, const Request& request) {
  Trail trail(pager.shape(), pager.pools());
  TIFFIN_LET(chains, check(pager, request, trail));
  ReuseFinder finder(pager.shape(), pager.pools(), chains, &trail);
  return demand_after(pager, from_pools(pager, finder, reusable(pager, request)), request);
}

Result<Sequence> admit(Pager& pager, const Request& request) {
  Trail trail(pager.shape(), pager.pools());
  TIFFIN_LET(chains, check(pager, request, trail));
  if (last_tokens(request) > pager.shape().max_tokens()) {
    return invalid(
        "the request has {} tokens with its new ones, and the pools hold sequences of {}; shorten "
        "it, or give more memory or a higher max_tokens",
        last_tokens(request), pager.shape().max_tokens());
  }
  Sequence sequence{std::move(chains), {}, request.retention, {}};
  ReuseFinder finder(pager.shape(), pager.pools(), sequence.chains, &trail);
  // The store changes at any time, so it has no say in whether a request fits.
  Reuse local = from_pools(pager, finder, reusable(pager, request));
  TIFFIN_TRY(check_room(pager, local, request));
  sequence.tokens.assign(request.prompt.begin(), request.prompt.end());
  sequence.reused = local.tokens;

  std::optional<Offer> offer = from_store(pager, finder, sequence.chains, request, local.tokens);
  if (!offer) {
    pager.resume(sequence, std::move(local));
  } else if (!begin_load(pager, sequence, std::move(*offer), request.max_step_tokens)) {
    resume_from_pools(pager, sequence);
  }
  // Only a failed copy can stop this. The end of a load tries again.
  if (const Status prepared = prepare_first_step(pager, sequence, request.max_step_tokens);
      !prepared.ok() && !sequence.load) {
    pager.release_all(sequence, false);
    return prepared.error();
  }
  if (!sequence.load) count_reuse(pager, sequence);
  return sequence;
}

void settle_load(Pager& pager, Sequence& sequence) {
  const Load load = std::exchange(sequence.load, std::nullopt).value();
  const std::vector<bool> arrived = pager.backing()->finish(load.job);
  for (std::size_t at = 0; at < arrived.size(); ++at) {
    if (arrived[at]) pager.publish(sequence, load.blocks[at].pool, load.blocks[at].move.number);
  }
  if (std::ranges::count(arrived, false) > 0) {
    pager.release_all(sequence, false);
    resume_from_pools(pager, sequence);
  }
  count_reuse(pager, sequence);
  // If there is no room for the step, it stays empty until grow() finds some.
  sequence.step_stop = sequence.computed;
  static_cast<void>(prepare_first_step(pager, sequence, load.max_step_tokens));
}

}  // namespace tiffin::paging
