// The parts of load_blocks and save_blocks that transfers of ranges share.
#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <vector>

#include "client/call.h"
#include "kv/pages.h"

namespace tiffin::kv {

enum class Direction : std::uint8_t { kLoad, kSave };

Status check_writable(bool writable);
Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction);

// The call copies to and from `gpu`, where the pages are, or else the host's memory.
Result<client::Call> begin_transfer(const Client& client, const std::optional<Gpu>& gpu,
                                    CallOptions options);

struct LayerProgress::State {
  // Assures the load, whose layers before `layer` are done.
  void reach(std::uint64_t layer, const Status& status);

  std::mutex mutex;  // Guards all below.
  std::condition_variable changed;
  bool assured = false;
  std::uint64_t next_layer = 0;
  Status outcome;
};

// Adds the keys and bytes of its hits and misses to `counts`.
Result<std::vector<bool>> load_moves(client::Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, index::Tally& counts,
                                     LayerProgress::State* by_layer = nullptr);

}  // namespace tiffin::kv
