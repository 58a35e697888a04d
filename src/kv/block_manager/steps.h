// How a sequence's pages change as it goes from step to step.
#pragma once

#include "kv/block_manager/pager.h"

namespace tiffin::paging {

// Where the next step can end, for a sequence that is about to have `tokens`. kStoreFull if not
// even `least` tokens have room.
Result<std::uint64_t> plan_step(const Pager& pager, const Sequence& sequence, std::uint64_t tokens,
                                std::uint64_t least, std::uint64_t most);
// Takes the pages of a step that was planned just now.
Status prepare_step(Pager& pager, Sequence& sequence, std::uint64_t tokens, std::uint64_t stop);

void advance(Pager& pager, Sequence& sequence);
Status rewind(Pager& pager, Sequence& sequence, std::uint64_t count);
Sequence fork(Pager& pager, const Sequence& parent);

Error no_room(const Pager& pager, std::size_t pool, std::uint64_t needed);

}  // namespace tiffin::paging
