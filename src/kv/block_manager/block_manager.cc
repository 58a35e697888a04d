// Validates each call of BlockManager, and passes it on to the admission and step functions.
#include "tiffin/block_manager.h"

#include <algorithm>
#include <unordered_map>

#include "kv/block_manager/admission.h"
#include "kv/block_manager/steps.h"
#include "kv/object_store_hit.h"
#include "kv/pages.h"
#include "util/errors.h"

namespace tiffin::kv {

using block_manager::Sequence;

struct BlockManager::State {
  State(const Pools& pools, const ManagerOptions& options) : allocator(pools, options) {}

  Result<Sequence*> find(SequenceId id) {
    const auto found = sequences.find(id);
    if (found != sequences.end()) return &found->second;
    return invalid("there is no sequence {}; it was freed, or is another manager's",
                   static_cast<std::uint64_t>(id));
  }

  Result<Sequence*> find_loaded(SequenceId id) {
    TIFFIN_LET(sequence, find(id));
    if (sequence->load) block_manager::finish_load(allocator, *sequence);
    return sequence;
  }

  SequenceId add_sequence(Sequence sequence) {
    return sequences.emplace(SequenceId{++added}, std::move(sequence)).first->first;
  }

  Status check_unused() const {
    if (added == 0 && !allocator.can_copy()) return {};
    return invalid("attach once, before the first sequence");
  }

  block_manager::BlockAllocator allocator;
  std::unordered_map<SequenceId, Sequence> sequences;
  std::uint64_t added = 0;
};

Result<BlockManager> BlockManager::create(const Pools& pools, const ManagerOptions& options) {
  if (options.max_events > kMaxBufferedEvents) {
    return invalid("max_events is {}; give at most {}", options.max_events, kMaxBufferedEvents);
  }
  if (options.store_timeout.count() <= 0 || options.store_timeout > kMaxTimeout) {
    return invalid("store_timeout is out of range; give more than 0, and at most a year");
  }
  TIFFIN_TRY(check_prefill_rate(options.prefill_rate));
  return BlockManager(std::make_unique<State>(pools, options));
}

BlockManager::BlockManager(std::unique_ptr<State> state) : state_(std::move(state)) {}
BlockManager::BlockManager(BlockManager&& other) noexcept = default;
BlockManager& BlockManager::operator=(BlockManager&& other) noexcept = default;
BlockManager::~BlockManager() = default;

Status BlockManager::attach(const Pages& pages, const std::optional<Client>& store) {
  TIFFIN_TRY(state_->check_unused());
  const Layout& layout = pools().layout();
  if (pages.state().layout.digest() != layout.digest() || !pages.state().writable) {
    return invalid("the pages are read-only or of another layout; make them from the manager's");
  }
  for (std::size_t group = 0; group < layout.groups().size(); ++group) {
    const Pages::State::GroupMemory& memory = pages.state().groups[group];
    const std::uint64_t needed = pools().pools()[pools().pool_of(group)].pages;
    if (memory.is_on_rank() && memory.page_count < needed) {
      return invalid("group '{}' has tensors of {} pages; allocate the {} of its pool",
                     printable(layout.groups()[group].name), memory.page_count, needed);
    }
  }
  state_->allocator.attach(pages, store);
  return {};
}

Status BlockManager::attach(CopyPage copy) {
  TIFFIN_TRY(state_->check_unused());
  state_->allocator.attach(std::move(copy));
  return {};
}

const Pools& BlockManager::pools() const { return state_->allocator.sizes(); }

std::vector<std::uint64_t> BlockManager::free_pages() const {
  std::vector<std::uint64_t> pages;
  for (const block_manager::PagePool& pool : state_->allocator.pools())
    pages.push_back(pool.free_pages());
  return pages;
}

std::uint64_t BlockManager::available_tokens() const {
  return pools().available_tokens(free_pages());
}

Result<std::vector<std::uint64_t>> BlockManager::demand(const Request& request) const {
  return block_manager::demand(state_->allocator, request);
}

Result<bool> BlockManager::fits(const Request& request) const {
  const std::uint64_t limit = pools().max_tokens();
  if (request.max_new_tokens > limit || request.prompt.size() > limit - request.max_new_tokens) {
    return false;
  }
  TIFFIN_LET(needed, demand(request));
  return std::ranges::equal(needed, free_pages(), std::less_equal());
}

Result<SequenceId> BlockManager::add(const Request& request) {
  TIFFIN_LET(sequence, block_manager::admit(state_->allocator, request));
  return state_->add_sequence(std::move(sequence));
}

Status BlockManager::grow(SequenceId id, std::span<const Token> tokens,
                          std::uint64_t max_step_tokens) {
  if (max_step_tokens == 0) return invalid("max_step_tokens is 0; give 1 or more");
  TIFFIN_LET(sequence, state_->find_loaded(id));
  const std::uint64_t length = sequence->tokens.size() + tokens.size();
  if (length > std::min(kMaxPromptTokens, pools().max_tokens() + pools().draft_tokens())) {
    return invalid("the sequence would have {} tokens and the limit is {}; end it", length,
                   pools().max_tokens());
  }
  const std::uint64_t left = length - sequence->computed;
  if (left == 0) return {};
  const bool speculates = left == tokens.size() && left <= 1 + pools().draft_tokens();
  const std::uint64_t min_tokens = speculates ? left : 1;
  TIFFIN_LET(stop, block_manager::plan_step(state_->allocator, *sequence, length, min_tokens,
                                            std::max(min_tokens, max_step_tokens)));
  TIFFIN_TRY(block_manager::prepare_step(state_->allocator, *sequence, length, stop));
  sequence->tokens.insert(sequence->tokens.end(), tokens.begin(), tokens.end());
  return sequence->hashes.extend(tokens);
}

Status BlockManager::rewind(SequenceId id, std::uint64_t tokens) {
  TIFFIN_LET(sequence, state_->find_loaded(id));
  return block_manager::rewind(state_->allocator, *sequence, tokens);
}

Status BlockManager::advance(SequenceId id) {
  TIFFIN_LET(sequence, state_->find(id));
  if (sequence->load)
    return invalid("the sequence is still loading, so no step has run; call grow() first");
  block_manager::advance(state_->allocator, *sequence);
  return {};
}

Result<SequenceId> BlockManager::fork(SequenceId id) {
  TIFFIN_LET(parent, state_->find(id));
  if (!state_->allocator.can_copy()) {
    return invalid("a fork must copy pages; attach them to the manager first");
  }
  if (parent->load || parent->step_stop != parent->computed) {
    return invalid("the sequence has a step to run; advance it before the fork");
  }
  return state_->add_sequence(block_manager::fork(state_->allocator, *parent));
}

Status BlockManager::free(SequenceId id) {
  TIFFIN_LET(sequence, state_->find(id));
  if (sequence->load) state_->allocator.offloader()->cancel(sequence->load->job);
  state_->allocator.release_all(*sequence, !sequence->load);
  state_->sequences.erase(id);
  return {};
}

Result<SequenceInfo> BlockManager::info(SequenceId id) {
  TIFFIN_LET(sequence, state_->find(id));
  if (sequence->load) {
    if (!state_->allocator.offloader()->is_done(sequence->load->job)) {
      return SequenceInfo{.tokens = sequence->tokens.size(), .loading = true};
    }
    block_manager::finish_load(state_->allocator, *sequence);
  }
  return SequenceInfo{sequence->tokens.size(), sequence->computed, sequence->step_stop,
                      sequence->reused, sequence->loaded};
}

Result<std::span<const PageId>> BlockManager::page_table(SequenceId id, std::size_t group) const {
  TIFFIN_LET(sequence, state_->find(id));
  if (group >= pools().layout().groups().size()) {
    return invalid("the layout has {} groups, and no group {}", pools().layout().groups().size(),
                   group);
  }
  return std::span<const PageId>(sequence->tables[pools().pool_of(group)].pages);
}

std::vector<BlockEvent> BlockManager::take_events() { return state_->allocator.take_events(); }

const ManagerStats& BlockManager::stats() const { return state_->allocator.stats(); }

}  // namespace tiffin::kv
