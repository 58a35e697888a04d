#include "kv/block_manager/steps.h"

#include <algorithm>

#include "kv/hit.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::block_manager {
namespace {

using kv::Attention;

// Returns the first block that the step writes. Only that block's page can be shared or indexed,
// because later pages are newly allocated.
std::uint64_t first_written(const kv::Pool& pool, const Sequence& sequence,
                            const BlockTable& table) {
  return pool.attention == Attention::kRecurrent ? table.first
                                                 : sequence.computed / pool.block_tokens;
}

// Returns the table length needed for a step that ends at `stop`. Full attention allocates for all
// `tokens` at once, so that a prompt cannot run out of those pages partway.
std::uint64_t blocks_for(const kv::Pools& sizes, const kv::Pool& pool, std::uint64_t tokens,
                         std::uint64_t stop) {
  if (pool.attention == Attention::kRecurrent) return 1;
  const std::uint64_t last = pool.attention == Attention::kFull ? tokens : stop;
  return divide_up(last + sizes.extra_tokens(), pool.block_tokens);
}

// Moves the recurrent state's page to the table entry of the block in which the step ends.
void place_state(const kv::Pool& pool, BlockTable& table, std::uint64_t stop) {
  const PageId page = std::exchange(table.pages[table.first], kNoPage);
  table.first = (stop - 1) / pool.block_tokens;
  table.pages.resize(table.first + 1, kNoPage);
  table.pages[table.first] = page;
}

}  // namespace

Error out_of_pages(const BlockAllocator& allocator, std::size_t pool, std::uint64_t needed) {
  return fail(Code::kStoreFull,
              "the pool of group '{}' has {} free pages and {} are needed; wait for a sequence to "
              "end, or free one",
              printable(group_of(allocator.sizes(), pool).name),
              allocator.pools()[pool].free_pages(), needed);
}

Result<std::uint64_t> plan_step(const BlockAllocator& allocator, const Sequence& sequence,
                                std::uint64_t tokens, std::uint64_t min_tokens,
                                std::uint64_t max_tokens) {
  const kv::Pools& sizes = allocator.sizes();
  const std::uint64_t earliest = sequence.computed + min_tokens;
  std::uint64_t stop = sequence.computed + std::min(max_tokens, tokens - sequence.computed);
  bool has_state = false;
  for (std::size_t number = 0; number < sizes.pools().size(); ++number) {
    const kv::Pool& pool = sizes.pools()[number];
    const PagePool& pages = allocator.pools()[number];
    const BlockTable& table = sequence.tables[number];
    const std::uint64_t written = first_written(pool, sequence, table);
    const std::uint64_t copies =
        written < table.pages.size() && pages.ref_count(table.pages[written]) > 1 ? 1 : 0;
    const std::uint64_t blocks =
        std::max(blocks_for(sizes, pool, tokens, earliest), table.pages.size());
    const std::uint64_t needed = blocks - table.pages.size() + copies;
    if (needed > pages.free_pages()) return out_of_pages(allocator, number, needed);
    if (pool.attention == Attention::kRecurrent) {
      has_state = true;
    } else {
      const std::uint64_t usable_pages = table.pages.size() + pages.free_pages() - copies;
      stop = std::min(stop, (usable_pages * pool.block_tokens) - sizes.extra_tokens());
    }
  }
  // Recurrent state is reusable only at the end of a step, and a prompt's last token is never
  // reused. So the step ends at the last aligned position before that token.
  const std::uint64_t snapshot = kv::align_down(sizes.layout(), std::min(stop, tokens - 1));
  const bool snapshots = has_state && allocator.options().reuse && allocator.can_copy();
  return snapshots && snapshot >= earliest ? snapshot : stop;
}

Status prepare_step(BlockAllocator& allocator, Sequence& sequence, std::uint64_t tokens,
                    std::uint64_t stop) {
  const kv::Pools& sizes = allocator.sizes();
  for (std::size_t number = 0; number < sizes.pools().size(); ++number) {
    BlockTable& table = sequence.tables[number];
    const std::uint64_t written = first_written(sizes.pools()[number], sequence, table);
    if (written < table.pages.size())
      TIFFIN_TRY(allocator.make_writable(number, table.pages[written]));
  }
  for (std::size_t number = 0; number < sizes.pools().size(); ++number) {
    const kv::Pool& pool = sizes.pools()[number];
    BlockTable& table = sequence.tables[number];
    const std::uint64_t blocks =
        std::max(blocks_for(sizes, pool, tokens, stop), table.pages.size());
    const std::vector<PageId> fresh = allocator.allocate(number, blocks - table.pages.size());
    table.pages.insert(table.pages.end(), fresh.begin(), fresh.end());
    // State that is still loading stays in its entry, since it must be published as that block.
    if (pool.attention == Attention::kRecurrent && !sequence.load) place_state(pool, table, stop);
  }
  sequence.step_stop = stop;
  return {};
}

void advance(BlockAllocator& allocator, Sequence& sequence) {
  const std::uint64_t start = std::exchange(sequence.computed, sequence.step_stop);
  for (std::size_t pool = 0; pool < sequence.tables.size(); ++pool) {
    const kv::Group& group = group_of(allocator.sizes(), pool);
    for (std::uint64_t block = std::max(start / group.block_tokens, sequence.tables[pool].first);
         block < sequence.computed / group.block_tokens; ++block) {
      allocator.publish(sequence, pool, block);
    }
    allocator.release_before(sequence, pool, kv::first_needed_block(group, sequence.computed));
  }
}

Status rewind(BlockAllocator& allocator, Sequence& sequence, std::uint64_t count) {
  if (count >= sequence.tokens.size()) {
    return invalid("cannot rewind {} of the sequence's {} tokens; keep one, or free it", count,
                   sequence.tokens.size());
  }
  const std::uint64_t kept = sequence.tokens.size() - count;
  const bool undoes_advance = kept < sequence.computed;
  for (std::size_t pool = 0; pool < sequence.tables.size(); ++pool) {
    const kv::Group& group = group_of(allocator.sizes(), pool);
    const bool is_released = group.attention == Attention::kRecurrent ||
                             kv::first_needed_block(group, kept) < sequence.tables[pool].first;
    if (undoes_advance && is_released) {
      return invalid("group '{}' no longer has what token {} needs; rewind before advancing",
                     printable(group.name), kept);
    }
  }
  sequence.tokens.resize(kept);
  sequence.hashes.truncate(sequence.tokens);
  sequence.computed = std::min(sequence.computed, kept);
  sequence.step_stop = std::min(sequence.step_stop, kept);
  for (std::size_t number = 0; number < sequence.tables.size(); ++number) {
    const kv::Pool& pool = allocator.sizes().pools()[number];
    if (pool.attention != Attention::kRecurrent) {
      // Blocks that advance() has passed may be shared, so they cannot hold extra tokens.
      const std::uint64_t extra = undoes_advance ? 0 : allocator.sizes().extra_tokens();
      allocator.release_from(sequence, number, divide_up(kept + extra, pool.block_tokens));
    } else if (sequence.step_stop > 0) {
      place_state(pool, sequence.tables[number], sequence.step_stop);
    }
  }
  return {};
}

Sequence fork(BlockAllocator& allocator, const Sequence& parent) {
  Sequence child{parent.hashes, parent.tokens, {}, {}};
  Reuse shared{parent.computed, parent.tables};
  for (std::size_t pool = 0; pool < shared.tables.size(); ++pool) {
    shared.tables[pool].pages.resize(
        divide_up(parent.computed, allocator.sizes().pools()[pool].block_tokens));
  }
  allocator.resume(child, std::move(shared));
  child.retention = parent.retention;
  child.reused = parent.computed;
  return child;
}

}  // namespace tiffin::block_manager
