#include "kv/stored_objects.h"

#include <numeric>

#include "kv/digest.h"

namespace tiffin::kv {

LayerRange all_layers(const Group& group) {
  return {0, static_cast<std::uint32_t>(group.layers.size())};
}

LayerRange layers_of_stage(const Group& group, std::uint32_t stage) {
  if (!group.canonical) return all_layers(group);
  const std::vector<std::uint32_t>& counts = group.canonical->stage_layers;
  if (counts.empty() && stage == 0) return all_layers(group);
  if (stage >= counts.size()) return {};
  const std::uint32_t first = std::accumulate(counts.begin(), counts.begin() + stage, 0U);
  return {first, first + counts[stage]};
}

LayerSplit own_split(const Group& group) {
  if (!group.canonical || group.canonical->stage_layers.empty()) return {all_layers(group)};
  LayerSplit split;
  std::uint32_t first = 0;
  for (const std::uint32_t count : group.canonical->stage_layers) {
    if (count > 0) split.push_back({first, first + count});
    first += count;
  }
  return split;
}

bool is_split_of(const LayerSplit& split, const Group& group) {
  std::uint32_t covered = 0;
  for (const LayerRange range : split) {
    if (range.first != covered || range.size() == 0) return false;
    covered = range.end;
  }
  return covered == group.layers.size() && (group.canonical || split.size() == 1);
}

std::uint64_t layer_bytes(const Group& group) {
  return std::accumulate(group.page_shape.begin(), group.page_shape.end(), dtype_bytes(group.dtype),
                         std::multiplies());
}

KeyMaker::KeyMaker(const Layout& layout, const ChainId& chain) {
  Digester digester;
  digester.add('Y', layout.digest()).add('g', chain.group).add('h', chain.shard);
  if (layout.groups()[chain.group].canonical)
    digester.add('b', chain.layers.first).add('e', chain.layers.end);
  chain_digest_ = digester.finish();
}

}  // namespace tiffin::kv
