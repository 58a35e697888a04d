#include "kv/split_search.h"

#include <algorithm>
#include <utility>

#include "client/block_lookups.h"
#include "client/lookup.h"
#include "client/object_store_reads.h"
#include "kv/prefix_hashes.h"

namespace tiffin::kv {
namespace {

// Returns 0 for an absent key.
Result<std::vector<std::uint64_t>> stored_sizes(const client::Call& call,
                                                std::span<const Digest> digests,
                                                SearchScope scope) {
  const bool whole_store = scope != SearchScope::kSharedIndex;
  const bool asks_cluster = whole_store && client::has_other_nodes(call.session());
  const std::vector<std::string_view> keys = as_keys(digests);
  client::Lookup lookup(call, client::Lookup::Mode::kPeek);
  TIFFIN_TRY(whole_store && !asks_cluster ? lookup.run(keys) : lookup.run_local(keys));
  std::vector<std::uint64_t> sizes(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) sizes[i] = lookup[i].size;
  if (scope == SearchScope::kWithObjectStore) {
    TIFFIN_LET(found, client::find_in_object_store(call, digests));
    for (std::size_t i = 0; i < keys.size(); ++i) sizes[i] = sizes[i] != 0 ? sizes[i] : found[i];
  }
  if (!asks_cluster) return sizes;
  TIFFIN_LET(found, client::find_blocks(call, digests, {}));
  for (std::size_t i = 0; i < keys.size(); ++i) sizes[i] = std::max(sizes[i], found.items[i].size);
  return sizes;
}

}  // namespace

// A breadth-first search, in which a stored range leads from its first layer to its end.
Result<LayerSplit> find_split(const client::Call& call, const Layout& layout, std::uint32_t group,
                              std::uint32_t shard, const Digest& block_hash, SearchScope scope) {
  const std::uint32_t layers = all_layers(layout.groups()[group]).end;
  const std::uint64_t bytes_per_layer = layer_bytes(layout.groups()[group]);
  std::vector<LayerRange> range_ending_at(layers + 1);
  for (std::vector<std::uint32_t> starts{0}; range_ending_at[layers].size() == 0;) {
    std::vector<LayerRange> ranges;
    std::vector<Digest> keys;
    for (const std::uint32_t first : std::exchange(starts, {})) {
      for (std::uint32_t end = first + 1; end <= layers; ++end) {
        if (range_ending_at[end].size() != 0) continue;
        ranges.push_back({first, end});
        keys.push_back(KeyMaker(layout, {group, shard, ranges.back()})(block_hash));
      }
    }
    if (ranges.empty()) return LayerSplit();
    TIFFIN_LET(sizes, stored_sizes(call, keys, scope));
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      LayerRange& known = range_ending_at[ranges[i].end];
      if (sizes[i] != ranges[i].size() * bytes_per_layer || known.size() != 0) continue;
      known = ranges[i];
      starts.push_back(known.end);
    }
  }
  LayerSplit split;
  for (std::uint32_t end = layers; end > 0; end = split.back().first)
    split.push_back(range_ending_at[end]);
  std::ranges::reverse(split);
  return split;
}

}  // namespace tiffin::kv
