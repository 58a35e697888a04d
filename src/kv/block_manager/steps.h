// Allocates and releases a sequence's pages as it moves from one engine step to the next.
#pragma once

#include "kv/block_manager/block_allocator.h"

namespace tiffin::block_manager {

// Returns the token at which the next step can end, for a sequence that will have `tokens` tokens.
// The step has `min_tokens` to `max_tokens`. Fails with kStoreFull if `min_tokens` do not fit.
Result<std::uint64_t> plan_step(const BlockAllocator& allocator, const Sequence& sequence,
                                std::uint64_t tokens, std::uint64_t min_tokens,
                                std::uint64_t max_tokens);
// Allocates the pages for the step that plan_step() has just returned.
Status prepare_step(BlockAllocator& allocator, Sequence& sequence, std::uint64_t tokens,
                    std::uint64_t stop);

void advance(BlockAllocator& allocator, Sequence& sequence);
Status rewind(BlockAllocator& allocator, Sequence& sequence, std::uint64_t count);
Sequence fork(BlockAllocator& allocator, const Sequence& parent);

Error out_of_pages(const BlockAllocator& allocator, std::size_t pool, std::uint64_t needed);

}  // namespace tiffin::block_manager
