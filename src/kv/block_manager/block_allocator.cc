#include "kv/block_manager/block_allocator.h"

#include <algorithm>

#include "kv/pages.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::block_manager {

using kv::Attention;
using kv::BlockEvent;

BlockAllocator::BlockAllocator(kv::Pools sizes, kv::ManagerOptions options)
    : sizes_(std::move(sizes)), options_(std::move(options)) {
  for (const kv::Pool& pool : sizes_.pools()) {
    pools_.emplace_back(group_of(sizes_, pools_.size()), pool.pages, options_.partial_reuse);
    const auto group = static_cast<std::uint32_t>(pool.groups[0]);
    event_key_makers_.emplace_back(
        sizes_.layout(), kv::ChainId{group, 0, kv::all_layers(sizes_.layout().groups()[group])});
  }
}

void BlockAllocator::attach(const kv::Pages& pages, const std::optional<Client>& store) {
  copy_ = [pages](std::size_t group, PageId from, PageId to) {
    return pages.state().groups[group].is_on_rank() ? pages.copy(group, from, to) : Status();
  };
  if (store) offloader_.emplace(sizes_, options_, stats_, pages, *store);
}

std::vector<BlockEvent> BlockAllocator::take_events() {
  std::vector<BlockEvent> taken(std::move_iterator(events_.begin()),
                                std::move_iterator(events_.end()));
  events_.clear();
  return taken;
}

void BlockAllocator::resume(Sequence& sequence, Reuse reuse) {
  sequence.tables = std::move(reuse.tables);
  sequence.computed = sequence.step_stop = reuse.tokens;
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const BlockTable& table = sequence.tables[pool];
    PagePool& pages = pools_[pool];
    for (std::uint64_t block = table.first; block < table.pages.size(); ++block) {
      const PageId page = table.pages[block];
      if (page == kNoPage) continue;
      pages.add_reference(page);
      if (sequence.retention.empty() || !pages.index()[page]) continue;
      if (const auto priority = priority_of(sequence, pool, block))
        pages.set_priority(page, *priority);
    }
  }
}

std::vector<PageId> BlockAllocator::allocate(std::size_t pool, std::uint64_t count) {
  if (count == 0) return {};
  PagePool& pages = pools_[pool];
  if (pages.has_expiring_priority()) pages.expire_priorities(options_.now());
  std::vector<PageId> taken(count);
  std::vector<Evicted> evicted;
  for (PageId& page : taken) page = pages.allocate(evicted);
  handle_evictions(pool, evicted);

  if (offloader_) {
    constexpr std::uint64_t kMaxSaveAheadPages = 64;
    const std::uint64_t ahead =
        std::min(kMaxSaveAheadPages, divide_up(sizes_.pools()[pool].pages, 8));
    const std::vector<PageId> candidates =
        pages.next_eviction_candidates(ahead, options_.offload_priority);
    if (!candidates.empty()) offloader_->save_ahead(pool, pages.index(), candidates);
  }
  return taken;
}

void BlockAllocator::handle_evictions(std::size_t pool, std::span<const Evicted> evicted) {
  for (const Evicted& victim : evicted) {
    if (!victim.block.block_hash) continue;
    ++stats_.evicted_blocks;
    record_event(BlockEvent::Kind::kRemoved, pool, victim.block, victim.priority);
  }
  if (offloader_ && !evicted.empty()) offloader_->offload(pool, evicted);
}

Status BlockAllocator::make_writable(std::size_t pool, PageId& page) {
  PagePool& pages = pools_[pool];
  if (pages.ref_count(page) == 1) {
    const std::optional<Block>& block = pages.index()[page];
    if (!block) return {};
    // Evict the block and write in place, unless it is full and can be preserved by a copy.
    if (!block->block_hash || pages.free_pages() == 0 || !copy_) {
      handle_evictions(pool, std::array{pages.evict(page)});
      return {};
    }
  }
  if (!copy_) return invalid("a shared page must be copied; attach the pages to the manager first");
  const PageId fresh = allocate(pool, 1)[0];
  for (const std::size_t group : sizes_.pools()[pool].groups) {
    if (const Status copied = copy_(group, page, fresh); !copied.ok()) {
      pages.release(fresh);
      return copied;
    }
  }
  ++stats_.copied_pages;
  pages.release(std::exchange(page, fresh));
  return {};
}

std::optional<Priority> BlockAllocator::priority_of(const Sequence& sequence, std::size_t pool,
                                                    std::uint64_t block) const {
  const std::uint64_t block_tokens = sizes_.pools()[pool].block_tokens;
  const kv::Retention* best = nullptr;
  for (const kv::Retention& range : sequence.retention) {
    const bool overlaps =
        range.start < (block + 1) * block_tokens && block * block_tokens < range.stop;
    if (overlaps && (best == nullptr || range.priority > best->priority)) best = &range;
  }
  if (best == nullptr) return std::nullopt;
  return Priority{best->priority, best->duration ? options_.now() + *best->duration : Time::max()};
}

void BlockAllocator::publish(const Sequence& sequence, std::size_t pool, std::uint64_t block) {
  const PageId page = sequence.tables[pool].pages[block];
  const kv::Pool& sizing = sizes_.pools()[pool];
  const bool recurrent = sizing.attention == Attention::kRecurrent;
  // A recurrent snapshot is useful only if a sequence can continue in a copy of it.
  if (!options_.reuse || pools_[pool].index()[page] || (recurrent && !copy_)) return;

  const std::span<const Token> computed = std::span(sequence.tokens).first(sequence.computed);
  const bool whole = (block + 1) * sizing.block_tokens <= computed.size();
  Block content{sequence.hashes.parent_hash(sizing.groups[0], block),
                std::nullopt,
                static_cast<std::uint32_t>(block),
                {}};
  if (whole) content.block_hash = sequence.hashes.block_hashes(sizing.groups[0])[block];
  if (!recurrent) {
    const auto plain = tokens_before_media(sequence.hashes, computed, block, sizing.block_tokens);
    content.tokens.assign(plain.begin(), plain.end());
  }
  const Priority priority = priority_of(sequence, pool, block).value_or(Priority{});
  if (!pools_[pool].publish(page, std::move(content), priority) || !whole) return;
  if (BlockEvent* event = record_event(BlockEvent::Kind::kStored, pool,
                                       pools_[pool].index()[page].value(), priority.level)) {
    const auto tokens = computed.subspan(block * sizing.block_tokens, sizing.block_tokens);
    event->tokens.assign(tokens.begin(), tokens.end());
  }
}

BlockEvent* BlockAllocator::record_event(BlockEvent::Kind kind, std::size_t pool,
                                         const Block& block, unsigned priority) {
  if (options_.max_events == 0) return nullptr;
  if (events_.size() == options_.max_events) events_.pop_front();
  const kv::KeyMaker& make_key = event_key_makers_[pool];
  events_.push_back(
      {.number = events_recorded_++,
       .kind = kind,
       .pool = pool,
       .key = make_key(block.block_hash.value()),
       .parent = block.number > 0 ? std::optional(make_key(block.parent)) : std::nullopt,
       .priority = priority});
  return &events_.back();
}

void BlockAllocator::release_before(Sequence& sequence, std::size_t pool, std::uint64_t first) {
  BlockTable& table = sequence.tables[pool];
  for (; table.first < first; ++table.first) {
    pools_[pool].release(std::exchange(table.pages[table.first], kNoPage));
  }
}

// Releases the last block first, so that it is evicted first.
void BlockAllocator::release_from(Sequence& sequence, std::size_t pool, std::uint64_t end) {
  BlockTable& table = sequence.tables[pool];
  for (; table.pages.size() > std::max(end, table.first); table.pages.pop_back()) {
    pools_[pool].release(table.pages.back());
  }
}

void BlockAllocator::release_all(Sequence& sequence, bool publishing) {
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const BlockTable& table = sequence.tables[pool];
    // Recurrent state is not published, because an unfinished step may have changed it.
    if (publishing && sizes_.pools()[pool].attention != Attention::kRecurrent) {
      // Retry full blocks too: a duplicate that prevented publication may since have been evicted.
      const std::uint64_t end = divide_up(sequence.computed, sizes_.pools()[pool].block_tokens);
      for (std::uint64_t block = table.first; block < end; ++block) {
        if (pools_[pool].ref_count(table.pages[block]) == 1) publish(sequence, pool, block);
      }
    }
    release_from(sequence, pool, 0);
  }
}

}  // namespace tiffin::block_manager
