#include "kv/block_manager/pager.h"

#include <algorithm>

#include "kv/pages.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::paging {

using kv::Attention;
using kv::BlockEvent;

Pager::Pager(kv::Pools shape, kv::ManagerOptions options)
    : shape_(std::move(shape)), options_(std::move(options)) {
  for (const kv::Pool& pool : shape_.pools()) {
    pools_.emplace_back(group_of(shape_, pools_.size()), pool.pages, options_.partial_reuse);
    event_key_of_.emplace_back(shape_.layout(), pool.groups[0], 0);
  }
}

void Pager::attach(const kv::Pages& pages, const std::optional<Client>& store) {
  copy_ = [pages](std::size_t group, PageId from, PageId to) {
    return pages.state().groups[group].is_held() ? pages.copy(group, from, to) : Status();
  };
  if (store) backing_.emplace(shape_, options_, stats_, pages, *store);
}

std::vector<BlockEvent> Pager::take_events() {
  std::vector<BlockEvent> taken(std::move_iterator(events_.begin()),
                                std::move_iterator(events_.end()));
  events_.clear();
  return taken;
}

void Pager::resume(Sequence& sequence, Reuse reuse) {
  sequence.lanes = std::move(reuse.lanes);
  sequence.computed = sequence.step_stop = reuse.tokens;
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const Lane& lane = sequence.lanes[pool];
    PagePool& pages = pools_[pool];
    for (std::uint64_t block = lane.first; block < lane.table.size(); ++block) {
      const PageId page = lane.table[block];
      if (page == kNoPage) continue;
      pages.hold(page);
      if (sequence.retention.empty() || !pages.index()[page]) continue;
      if (const auto worth = worth_of(sequence, pool, block)) pages.set_worth(page, *worth);
    }
  }
}

std::vector<PageId> Pager::take(std::size_t pool, std::uint64_t count) {
  if (count == 0) return {};
  PagePool& pages = pools_[pool];
  if (pages.has_lapsing_worth()) pages.lapse(options_.now());
  std::vector<PageId> taken(count);
  std::vector<Evicted> evicted;
  for (PageId& page : taken) page = pages.take(evicted);
  retire(pool, evicted);

  if (backing_) {
    constexpr std::uint64_t kMostAhead = 64;
    const std::uint64_t ahead = std::min(kMostAhead, divide_up(shape_.pools()[pool].pages, 8));
    const std::vector<PageId> cold = pages.newly_cold(ahead, options_.offload_priority);
    if (!cold.empty()) backing_->save_ahead(pool, pages.index(), cold);
  }
  return taken;
}

void Pager::retire(std::size_t pool, std::span<const Evicted> evicted) {
  for (const Evicted& lost : evicted) {
    if (!lost.block.link) continue;
    ++stats_.evicted_blocks;
    record(BlockEvent::Kind::kRemoved, pool, lost.block, lost.priority);
  }
  if (backing_ && !evicted.empty()) backing_->offload(pool, evicted);
}

Status Pager::make_writable(std::size_t pool, PageId& page) {
  PagePool& pages = pools_[pool];
  if (pages.holders(page) == 1) {
    const std::optional<Block>& block = pages.index()[page];
    if (!block) return {};
    // A whole block is worth a copy, if there is room for one.
    if (!block->link || pages.free_pages() == 0 || !copy_) {
      retire(pool, std::array{pages.take_over(page)});
      return {};
    }
  }
  if (!copy_) return invalid("a shared page must be copied; attach the pages to the manager first");
  const PageId fresh = take(pool, 1)[0];
  for (const std::size_t group : shape_.pools()[pool].groups) {
    if (const Status copied = copy_(group, page, fresh); !copied.ok()) {
      pages.release(fresh);
      return copied;
    }
  }
  ++stats_.copied_pages;
  pages.release(std::exchange(page, fresh));
  return {};
}

std::optional<Worth> Pager::worth_of(const Sequence& sequence, std::size_t pool,
                                     std::uint64_t block) const {
  const std::uint64_t block_tokens = shape_.pools()[pool].block_tokens;
  const kv::Retention* best = nullptr;
  for (const kv::Retention& range : sequence.retention) {
    const bool overlaps =
        range.start < (block + 1) * block_tokens && block * block_tokens < range.stop;
    if (overlaps && (best == nullptr || range.priority > best->priority)) best = &range;
  }
  if (best == nullptr) return std::nullopt;
  return Worth{best->priority, best->duration ? options_.now() + *best->duration : Time::max()};
}

void Pager::publish(const Sequence& sequence, std::size_t pool, std::uint64_t block) {
  const PageId page = sequence.lanes[pool].table[block];
  const kv::Pool& kind = shape_.pools()[pool];
  const bool recurrent = kind.attention == Attention::kRecurrent;
  // A snapshot of state is of use only if the sequence can go on in a copy.
  if (!options_.reuse || pools_[pool].index()[page] || (recurrent && !copy_)) return;

  const std::span<const Token> computed = std::span(sequence.tokens).first(sequence.computed);
  const bool whole = (block + 1) * kind.block_tokens <= computed.size();
  Block content{sequence.chains.link_before(kind.groups[0], block),
                std::nullopt,
                static_cast<std::uint32_t>(block),
                {}};
  if (whole) content.link = sequence.chains.links(kind.groups[0])[block];
  if (!recurrent) {
    const auto plain = plain_tokens(sequence.chains, computed, block, kind.block_tokens);
    content.tokens.assign(plain.begin(), plain.end());
  }
  const Worth worth = worth_of(sequence, pool, block).value_or(Worth{});
  if (!pools_[pool].publish(page, std::move(content), worth) || !whole) return;
  if (BlockEvent* event = record(BlockEvent::Kind::kStored, pool,
                                 pools_[pool].index()[page].value(), worth.priority)) {
    const auto tokens = computed.subspan(block * kind.block_tokens, kind.block_tokens);
    event->tokens.assign(tokens.begin(), tokens.end());
  }
}

BlockEvent* Pager::record(BlockEvent::Kind kind, std::size_t pool, const Block& block,
                          unsigned priority) {
  if (options_.max_events == 0) return nullptr;
  if (events_.size() == options_.max_events) events_.pop_front();
  const kv::KeyMaker& key_of = event_key_of_[pool];
  events_.push_back(
      {.number = events_recorded_++,
       .kind = kind,
       .pool = pool,
       .key = key_of(block.link.value()),
       .parent = block.number > 0 ? std::optional(key_of(block.parent)) : std::nullopt,
       .priority = priority});
  return &events_.back();
}

void Pager::release_before(Sequence& sequence, std::size_t pool, std::uint64_t first) {
  Lane& lane = sequence.lanes[pool];
  for (; lane.first < first; ++lane.first) {
    pools_[pool].release(std::exchange(lane.table[lane.first], kNoPage));
  }
}

// The last block first, so that it is evicted first.
void Pager::release_from(Sequence& sequence, std::size_t pool, std::uint64_t end) {
  Lane& lane = sequence.lanes[pool];
  for (; lane.table.size() > std::max(end, lane.first); lane.table.pop_back()) {
    pools_[pool].release(lane.table.back());
  }
}

void Pager::release_all(Sequence& sequence, bool publishing) {
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const Lane& lane = sequence.lanes[pool];
    // A step that was not advanced over may have changed recurrent state.
    if (publishing && shape_.pools()[pool].attention != Attention::kRecurrent) {
      // Whole blocks too: the twin that kept one from being published may have gone.
      const std::uint64_t end = divide_up(sequence.computed, shape_.pools()[pool].block_tokens);
      for (std::uint64_t block = lane.first; block < end; ++block) {
        if (pools_[pool].holders(lane.table[block]) == 1) publish(sequence, pool, block);
      }
    }
    release_from(sequence, pool, 0);
  }
}

}  // namespace tiffin::paging
