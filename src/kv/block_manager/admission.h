// Turns a request into a sequence, with all that the pools and the store let it reuse.
#pragma once

#include "kv/block_manager/pager.h"

namespace tiffin::paging {

Result<std::vector<std::uint64_t>> demand(const Pager& pager, const kv::Request& request);
Result<Sequence> admit(Pager& pager, const kv::Request& request);
// Waits for the sequence's load. If blocks failed to arrive, it goes on from an earlier token.
void settle_load(Pager& pager, Sequence& sequence);

}  // namespace tiffin::paging
