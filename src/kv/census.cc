#include "kv/census.h"

#include <algorithm>

#include "client/fetch.h"
#include "kv/pages.h"

namespace tiffin::kv {

Census::Census(const client::Call& call, const Chains& chains) : call_(call), chains_(chains) {
  const Layout& layout = chains.layout();
  for (std::size_t group = 0; group < layout.groups().size(); ++group) {
    OfGroup& added = groups_.emplace_back();
    added.blocks.resize(chains.links(group).size());
    for (std::uint32_t shard = 0; shard < layout.groups()[group].shards; ++shard) {
      added.shards.emplace_back(layout, group, shard);
    }
  }
}

Census::Census(const client::Call& call, const Chains& chains, const Pages::State& rank)
    : call_(call), chains_(chains) {
  for (std::size_t group = 0; group < rank.groups.size(); ++group) {
    const bool held = rank.groups[group].is_held();
    OfGroup& added = groups_.emplace_back();
    added.blocks.resize(chains.links(group).size(), held ? Known::kNothing : Known::kPresent);
    if (held) added.shards.emplace_back(chains.layout(), group, rank.groups[group].shard);
  }
}

void Census::look_around(std::size_t group, std::uint64_t block) {
  // A look that goes to other nodes costs far more than the keys in it.
  const std::uint64_t stretch = call_.connection().reaches_further() ? 1024 : 128;
  OfGroup& of_group = groups_[group];
  const std::uint64_t first = block - (block % stretch);
  const std::uint64_t end = std::min(first + stretch, of_group.blocks.size());
  std::vector<Digest> digests;
  digests.reserve((end - first) * of_group.shards.size());
  for (const Digest& link : chains_.links(group).subspan(first, end - first)) {
    for (const KeyMaker& key_of : of_group.shards) digests.push_back(key_of(link));
  }
  client::Lookup lookup(call_, client::Lookup::Mode::kPeek);
  if (status_.ok()) status_ = lookup.run(as_keys(digests));

  const std::uint64_t block_bytes = chains_.layout().block_bytes(group);
  for (std::uint64_t number = first, at = 0; number < end; ++number) {
    bool present = status_.ok();
    for (std::size_t shard = 0; status_.ok() && shard < of_group.shards.size(); ++shard, ++at) {
      present = present && lookup[at].size == block_bytes;
      if (lookup[at].is_on_disk()) on_disk_.push_back({group, number, lookup[at].slot});
    }
    of_group.blocks[number] = present ? Known::kPresent : Known::kAbsent;
  }
}

std::vector<Digest> Census::keys(std::span<const Move> moves) const {
  std::vector<Digest> keys;
  for (const Move& move : moves) {
    for (const KeyMaker& key_of : groups_[move.group].shards) keys.push_back(key_of(move.link));
  }
  return keys;
}

void Census::read_ahead(Bounds bounds) const {
  const std::vector<Group>& groups = chains_.layout().groups();
  std::vector<OnDisk> wanted = on_disk_;
  std::erase_if(wanted, [&](const OnDisk& seen) {
    const Blocks needed = needed_blocks(groups[seen.group], bounds);
    return seen.block < needed.first || seen.block >= needed.end;
  });
  std::ranges::sort(
      wanted, {}, [&](const OnDisk& seen) { return seen.block * groups[seen.group].block_tokens; });
  std::vector<index::Slot> slots(wanted.size());
  std::ranges::transform(wanted, slots.begin(), &OnDisk::slot);
  client::read_ahead(call_, slots);
}

std::uint64_t Census::count_needed(Bounds bounds) const {
  const Layout& layout = chains_.layout();
  std::uint64_t keys = 0;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const Blocks needed =
        needed_blocks(layout.groups()[group], {bounds.start, align_down(layout, bounds.stop)});
    keys += (needed.end - needed.first) * groups_[group].shards.size();
  }
  return keys;
}

}  // namespace tiffin::kv
