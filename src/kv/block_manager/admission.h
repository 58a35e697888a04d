// Turns a request into a sequence that reuses as much as the pools and the store can provide.
#pragma once

#include "kv/block_manager/block_allocator.h"

namespace tiffin::block_manager {

Result<std::vector<std::uint64_t>> demand(const BlockAllocator& allocator,
                                          const kv::Request& request);
Result<Sequence> admit(BlockAllocator& allocator, const kv::Request& request);
// Waits for the sequence's load and prepares its first step. If some blocks failed to load, the
// sequence resumes from an earlier token.
void finish_load(BlockAllocator& allocator, Sequence& sequence);

}  // namespace tiffin::block_manager
