#include "server/trace/replay.h"

#include <algorithm>
#include <numeric>

#include "storage/store/store.h"

namespace tiffin::trace {
namespace {

// Returns the weight that one granule of the arena represents. It is exact unless the weights vary.
std::uint64_t weight_per_granule(const Trace& trace, std::uint64_t capacity) {
  std::uint64_t common = 0;
  for (Block block = 1; block <= trace.blocks(); ++block)
    common = std::gcd(common, trace.weight_of(block));
  return std::max(common, divide_up(capacity, kMaxDistinctBlocks));
}

std::uint64_t heaviest_request(const Trace& trace) {
  std::uint64_t heaviest = 0;
  for (std::size_t number = 0; number < trace.requests(); ++number) {
    std::uint64_t weight = 0;
    for (const Block block : trace.request(number)) weight += trace.weight_of(block);
    heaviest = std::max(heaviest, weight);
  }
  return heaviest;
}

std::string_view key_of(const Block& block) {
  return {reinterpret_cast<const char*>(&block), sizeof block};
}

// Returns false if the block's ancestors already fill the cache.
bool store_block(store::Store& store, const Scope& scope, std::string_view key,
                 std::string_view parent, std::uint64_t size) {
  if (size > store.capacity()) return false;
  store::Store::EvictionGuard eviction_guard(store);
  if (!parent.empty()) eviction_guard.add(scope, parent);
  const store::Slot slot = store.reserve(scope, key, parent, size);
  if (slot != store::kNoSlot) store.commit({&slot, 1}, {});
  return slot != store::kNoSlot;
}

}  // namespace

Result<std::uint64_t> replay(const Trace& trace, std::uint64_t capacity,
                             const eviction::PolicyFactory& make_policy) {
  capacity = std::min(capacity, trace.working_set());
  if (capacity == 0) return std::uint64_t{0};
  const std::uint64_t unit = weight_per_granule(trace, capacity);
  if (capacity < unit) return std::uint64_t{0};
  // A request is stored whole before anything is evicted.
  const std::uint64_t headroom = std::min(heaviest_request(trace), capacity) / unit;
  const std::uint64_t granules = (capacity / unit) + headroom;
  // Only compaction ever touches the arena's pages.
  TIFFIN_LET(arena, SharedMemory::create("tiffin-replay", granules * kGranuleBytes, Access::kRead));
  constexpr std::uint64_t kSpareSlots = 64;
  const auto slots = static_cast<std::uint32_t>((2 * granules) + kSpareSlots);
  TIFFIN_LET(index, shm::Writer::create(slots, 0));
  const std::span bytes(arena.mapping.data(), granules * kGranuleBytes);
  store::Store store(bytes, memory::one_segment(bytes.size()), std::move(index), make_policy, 1);
  const Scope scope{"", KeyKind::kBlock};
  // A namespace that lost its last block would be recreated, with new fingerprints for its keys.
  store.retain_namespace(scope.namespace_name);

  std::uint64_t hits = 0;
  for (std::size_t number = 0; number < trace.requests(); ++number) {
    bool is_leading = true;
    std::string_view parent;
    for (const Block& block : trace.request(number)) {
      const std::uint64_t weight = trace.weight_of(block);
      const bool is_cached = store.touch(scope, key_of(block));
      is_leading = is_leading && is_cached;
      if (is_leading) hits += weight;
      const std::uint64_t size = std::max<std::uint64_t>(1, weight / unit) * kGranuleBytes;
      if (!is_cached && !store_block(store, scope, key_of(block), parent, size)) break;
      parent = key_of(block);
    }
    store.evict_until_free(headroom * kGranuleBytes);
  }
  return hits;
}

}  // namespace tiffin::trace
