// load_blocks and save_blocks, within a call that has begun.
#pragma once

#include <span>
#include <vector>

#include "client/call.h"
#include "kv/pages.h"

namespace tiffin::kv {

enum class Direction : std::uint8_t { kLoad, kSave };

Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction);

// Adds its hits to `counts`.
Result<std::vector<bool>> load_moves(client::Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, index::ReadCounts& counts);

Result<std::vector<bool>> save_moves(client::Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, const PutOptions& options);

}  // namespace tiffin::kv
