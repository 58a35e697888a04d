// Copies stored blocks whose bytes are at hand into an engine's pages.
#pragma once

#include "client/direct_fetch.h"
#include "kv/rank_moves.h"

namespace tiffin::kv {

// Each object is a key index and all of its bytes. With kToDevice those are in host memory, and the
// pages may be on a GPU or a CPU. With kWithinDevice they are already in a buffer on the GPU.
Status scatter_objects(client::Call& call, const RankMoves& selected,
                       std::span<const client::StagedValue> objects, client::Direction direction);

// Copies one layer at a time. All objects must be in memory and referenced by `lookup`.
Status scatter_by_layer(client::Call& call, const RankMoves& selected, const client::Lookup& lookup,
                        LayerProgress::State& progress);

}  // namespace tiffin::kv
