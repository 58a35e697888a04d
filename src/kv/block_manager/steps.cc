#include "kv/block_manager/steps.h"

#include <algorithm>

#include "kv/hit.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::paging {
namespace {

using kv::Attention;

// The one page that a step writes and that may be shared or reusable: later ones are always new.
std::uint64_t first_written(const kv::Pool& pool, const Sequence& sequence, const Lane& lane) {
  return pool.attention == Attention::kRecurrent ? lane.first
                                                 : sequence.computed / pool.block_tokens;
}

// How many blocks a table must have for a step to `stop`. Full attention takes all at once, so that
// a prompt that has begun cannot be starved there.
std::uint64_t blocks_for(const kv::Pools& shape, const kv::Pool& pool, std::uint64_t tokens,
                         std::uint64_t stop) {
  if (pool.attention == Attention::kRecurrent) return 1;
  const std::uint64_t last = pool.attention == Attention::kFull ? tokens : stop;
  return divide_up(last + shape.extra_tokens(), pool.block_tokens);
}

// Lists recurrent state under the block that `stop` ends in.
void place_state(const kv::Pool& pool, Lane& lane, std::uint64_t stop) {
  const PageId page = std::exchange(lane.table[lane.first], kNoPage);
  lane.first = (stop - 1) / pool.block_tokens;
  lane.table.resize(lane.first + 1, kNoPage);
  lane.table[lane.first] = page;
}

}  // namespace

Error no_room(const Pager& pager, std::size_t pool, std::uint64_t needed) {
  return fail(Code::kStoreFull,
              "the pool of group '{}' has {} free pages and {} are needed; wait for a sequence to "
              "end, or free one",
              printable(group_of(pager.shape(), pool).name), pager.pools()[pool].free_pages(),
              needed);
}

Result<std::uint64_t> plan_step(const Pager& pager, const Sequence& sequence, std::uint64_t tokens,
                                std::uint64_t least, std::uint64_t most) {
  const kv::Pools& shape = pager.shape();
  const std::uint64_t earliest = sequence.computed + least;
  std::uint64_t stop = sequence.computed + std::min(most, tokens - sequence.computed);
  bool has_state = false;
  for (std::size_t number = 0; number < shape.pools().size(); ++number) {
    const kv::Pool& pool = shape.pools()[number];
    const PagePool& pages = pager.pools()[number];
    const Lane& lane = sequence.lanes[number];
    const std::uint64_t written = first_written(pool, sequence, lane);
    const std::uint64_t copies =
        written < lane.table.size() && pages.holders(lane.table[written]) > 1 ? 1 : 0;
    const std::uint64_t blocks =
        std::max(blocks_for(shape, pool, tokens, earliest), lane.table.size());
    const std::uint64_t needed = blocks - lane.table.size() + copies;
    if (needed > pages.free_pages()) return no_room(pager, number, needed);
    if (pool.attention == Attention::kRecurrent) {
      has_state = true;
    } else {
      const std::uint64_t room = lane.table.size() + pages.free_pages() - copies;
      stop = std::min(stop, (room * pool.block_tokens) - shape.extra_tokens());
    }
  }
  // State can be reused only where a step ended, and a prompt's last token is never reused.
  const std::uint64_t snapshot = kv::align_down(shape.layout(), std::min(stop, tokens - 1));
  const bool snapshots = has_state && pager.options().reuse && pager.can_copy();
  return snapshots && snapshot >= earliest ? snapshot : stop;
}

Status prepare_step(Pager& pager, Sequence& sequence, std::uint64_t tokens, std::uint64_t stop) {
  const kv::Pools& shape = pager.shape();
  for (std::size_t number = 0; number < shape.pools().size(); ++number) {
    Lane& lane = sequence.lanes[number];
    const std::uint64_t written = first_written(shape.pools()[number], sequence, lane);
    if (written < lane.table.size()) TIFFIN_TRY(pager.make_writable(number, lane.table[written]));
  }
  for (std::size_t number = 0; number < shape.pools().size(); ++number) {
    const kv::Pool& pool = shape.pools()[number];
    Lane& lane = sequence.lanes[number];
    const std::uint64_t blocks = std::max(blocks_for(shape, pool, tokens, stop), lane.table.size());
    const std::vector<PageId> fresh = pager.take(number, blocks - lane.table.size());
    lane.table.insert(lane.table.end(), fresh.begin(), fresh.end());
    // State that is still to arrive must be published under its own block first.
    if (pool.attention == Attention::kRecurrent && !sequence.load) place_state(pool, lane, stop);
  }
  sequence.step_stop = stop;
  return {};
}

void advance(Pager& pager, Sequence& sequence) {
  const std::uint64_t start = std::exchange(sequence.computed, sequence.step_stop);
  for (std::size_t pool = 0; pool < sequence.lanes.size(); ++pool) {
    const kv::Group& group = group_of(pager.shape(), pool);
    for (std::uint64_t block = std::max(start / group.block_tokens, sequence.lanes[pool].first);
         block < sequence.computed / group.block_tokens; ++block) {
      pager.publish(sequence, pool, block);
    }
    pager.release_before(sequence, pool, kv::first_needed_block(group, sequence.computed));
  }
}

Status rewind(Pager& pager, Sequence& sequence, std::uint64_t count) {
  if (count >= sequence.tokens.size()) {
    return invalid("cannot rewind {} of the sequence's {} tokens; keep one, or free it", count,
                   sequence.tokens.size());
  }
  const std::uint64_t kept = sequence.tokens.size() - count;
  const bool undoes_advance = kept < sequence.computed;
  for (std::size_t pool = 0; pool < sequence.lanes.size(); ++pool) {
    const kv::Group& group = group_of(pager.shape(), pool);
    const bool gone = group.attention == Attention::kRecurrent ||
                      kv::first_needed_block(group, kept) < sequence.lanes[pool].first;
    if (undoes_advance && gone) {
      return invalid("group '{}' no longer has what token {} needs; rewind before advancing",
                     printable(group.name), kept);
    }
  }
  sequence.tokens.resize(kept);
  sequence.chains.truncate(sequence.tokens);
  sequence.computed = std::min(sequence.computed, kept);
  sequence.step_stop = std::min(sequence.step_stop, kept);
  for (std::size_t number = 0; number < sequence.lanes.size(); ++number) {
    const kv::Pool& pool = pager.shape().pools()[number];
    if (pool.attention != Attention::kRecurrent) {
      // The blocks that were advanced over may be shared, so they are no place for extra tokens.
      const std::uint64_t extra = undoes_advance ? 0 : pager.shape().extra_tokens();
      pager.release_from(sequence, number, divide_up(kept + extra, pool.block_tokens));
    } else if (sequence.step_stop > 0) {
      place_state(pool, sequence.lanes[number], sequence.step_stop);
    }
  }
  return {};
}

Sequence fork(Pager& pager, const Sequence& parent) {
  Sequence child{parent.chains, parent.tokens, {}, {}};
  Reuse shared{parent.computed, parent.lanes};
  for (std::size_t pool = 0; pool < shared.lanes.size(); ++pool) {
    shared.lanes[pool].table.resize(
        divide_up(parent.computed, pager.shape().pools()[pool].block_tokens));
  }
  pager.resume(child, std::move(shared));
  child.retention = parent.retention;
  child.reused = parent.computed;
  return child;
}

}  // namespace tiffin::paging
