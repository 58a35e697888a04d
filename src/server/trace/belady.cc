// Replays a trace with Belady's optimal policy.
#include "server/trace/replay.h"
#include "storage/eviction/slot_heap.h"

namespace tiffin::trace {
namespace {

// Returns, for each use from the last to the first, the next request that uses the same block.
std::vector<std::uint32_t> next_requests(const Trace& trace) {
  const auto never = static_cast<std::uint32_t>(trace.requests());
  std::vector<std::uint32_t> upcoming(trace.blocks() + 1, never);
  std::vector<std::uint32_t> next;
  for (std::uint32_t number = never; number-- > 0;) {
    const std::span<const Block> blocks = trace.request(number);
    for (std::size_t depth = blocks.size(); depth-- > 0;) next.push_back(upcoming[blocks[depth]]);
    for (const Block block : blocks) upcoming[block] = number;
  }
  return next;
}

}  // namespace

std::uint64_t replay_belady(const Trace& trace, std::uint64_t capacity) {
  std::vector<std::uint32_t> next = next_requests(trace);
  eviction::SlotHeap cached;
  std::uint64_t used = 0;
  std::uint64_t hits = 0;
  for (std::size_t number = 0; number < trace.requests(); ++number) {
    bool is_leading = true;
    std::uint64_t depth = 0;
    for (const Block block : trace.request(number)) {
      is_leading = is_leading && cached.contains(block);
      if (is_leading) hits += trace.weight_of(block);
      if (!cached.contains(block)) used += trace.weight_of(block);
      // The block needed furthest ahead is evicted first, and within one request the deepest.
      cached.set_priority(block, ~((std::uint64_t{next.back()} << 32U) | depth++));
      cached.insert(block);
      next.pop_back();
    }
    for (; used > capacity; cached.erase(cached.top())) used -= trace.weight_of(cached.top());
  }
  return hits;
}

}  // namespace tiffin::trace
