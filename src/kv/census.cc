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
    added.blocks.resize(chains.links(group).size(),
                        held ? std::nullopt : std::optional(Fate::kMemory));
    if (held) added.shards.emplace_back(chains.layout(), group, rank.groups[group].shard);
  }
}

void Census::look_around(std::size_t group, std::uint64_t block) {
  // A look that goes to other nodes costs far more than the keys in it.
  const std::uint64_t stretch = call_.connection().reaches_further() ? 1024 : 128;
  OfGroup& of_group = groups_[group];
  const std::uint64_t first = block - (block % stretch);
  const std::uint64_t end = std::min(first + stretch, of_group.blocks.size());
  std::vector<Digest> digests((end - first) * of_group.shards.size());
  auto next = digests.begin();
  for (const Digest& link : chains_.links(group).subspan(first, end - first)) {
    for (const KeyMaker& key_of : of_group.shards) *next++ = key_of(link);
  }
  client::Lookup lookup(call_, client::Lookup::Mode::kPeek);
  if (status_.ok()) status_ = lookup.run(as_keys(digests));

  const std::uint64_t block_bytes = chains_.layout().block_bytes(group);
  for (std::uint64_t number = first, at = 0; number < end; ++number) {
    Fate fate = status_.ok() ? Fate::kMemory : Fate::kAbsent;
    for (std::size_t shard = 0; status_.ok() && shard < of_group.shards.size(); ++shard, ++at) {
      fate = std::max(fate,
                      lookup[at].size == block_bytes ? lookup.origin(at) : lookup.why_missed(at));
      if (lookup[at].is_on_disk()) on_disk_.push_back({group, number, lookup[at].slot});
    }
    of_group.blocks[number] = fate;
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

void Census::count(Bounds asked, std::uint64_t found, std::uint64_t delivered,
                   index::Tally& counts) {
  const Layout& layout = chains_.layout();
  const std::uint64_t stop = align_down(layout, asked.stop);
  const std::uint64_t step = layout.alignment();
  std::vector<Fate> steps((stop - asked.start) / step, Fate::kMemory);
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const Group& shape = layout.groups()[group];
    const std::vector<std::optional<Fate>>& known = groups_[group].blocks;
    const std::uint64_t keys = groups_[group].shards.size();
    if (keys == 0) continue;
    const auto mark = [&](std::uint64_t block, Fate fate) {
      Fate& marked = steps[((block * shape.block_tokens) - asked.start) / step];
      marked = std::max(marked, fate);
    };
    const Blocks hit = needed_blocks(shape, {asked.start, found});
    for (std::uint64_t block = hit.first; block < hit.end; ++block) {
      const Fate fate = known[block].value_or(Fate::kMemory);
      if (index::is_hit(fate)) mark(block, fate);
    }
    const Blocks rest = needed_blocks(shape, {found, stop});
    Fate fate = Fate::kAbsent;
    for (std::uint64_t block = rest.first; block < rest.end; ++block) {
      // Nothing extends a block that was never here, and no reason is worth a round trip.
      if (!known[block] && fate != Fate::kAbsent && !call_.connection().reaches_further())
        look_around(group, block);
      fate = std::max(known[block].value_or(Fate::kAbsent), Fate::kStranded);
      counts.add(fate, {keys, keys * layout.block_bytes(group)});
      mark(block, fate);
    }
  }
  // Tokens before a window need no block of their own, and miss as those after them do.
  Fate miss = Fate::kAbsent;
  for (std::size_t at = steps.size(); at-- > 0;) {
    const std::uint64_t token = asked.start + (at * step);
    if (!index::is_hit(steps[at])) miss = steps[at];
    const Fate unread = token < found ? Fate::kLost : miss;
    counts.add(token < delivered ? steps[at] : unread, {.tokens = step});
  }
}

}  // namespace tiffin::kv
