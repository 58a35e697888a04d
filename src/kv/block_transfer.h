// Copies lists of blocks between the store and an engine's pages. The public functions for blocks,
// token ranges and documents share these parts.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "client/call.h"
#include "kv/pages.h"
#include "kv/remote_load.h"
#include "util/blocking.h"

namespace tiffin::kv {

enum class Direction : std::uint8_t { kLoad, kSave };

Status check_writable(bool writable);
Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction);

// Begins a call whose buffers are on `gpu`, or in host memory if `gpu` is unset.
Result<client::Call> begin_transfer(const Client& client, const std::optional<Gpu>& gpu,
                                    CallOptions options);

struct LayerProgress::State {
  // Marks the load as assured, and the layers before `layer` as loaded.
  void advance_to(std::uint64_t layer, const Status& status);

  std::mutex mutex;  // Guards all below.
  ConditionVariable changed;
  bool assured = false;
  std::uint64_t next_layer = 0;
  Status load_status;
};

// Returns whether each block was loaded. Adds the keys and bytes of hits and misses to `counts`.
Result<std::vector<bool>> load_moves(client::Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, const LoadHints& hints,
                                     shm::ReadCounters& counts,
                                     LayerProgress::State* by_layer = nullptr);

}  // namespace tiffin::kv
