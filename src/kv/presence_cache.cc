#include "kv/presence_cache.h"

#include <algorithm>

#include "client/fetch.h"
#include "kv/pages.h"

namespace tiffin::kv {

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes)
    : call_(call), hashes_(hashes) {
  const Layout& layout = hashes.layout();
  for (std::size_t group = 0; group < layout.groups().size(); ++group) {
    GroupState& added = groups_.emplace_back();
    added.blocks.resize(hashes.block_hashes(group).size());
    for (std::uint32_t shard = 0; shard < layout.groups()[group].shards; ++shard) {
      added.shards.emplace_back(layout, group, shard);
    }
  }
}

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes,
                             const Pages::State& rank)
    : call_(call), hashes_(hashes) {
  for (std::size_t group = 0; group < rank.groups.size(); ++group) {
    const bool held = rank.groups[group].is_on_rank();
    GroupState& added = groups_.emplace_back();
    added.blocks.resize(hashes.block_hashes(group).size(),
                        held ? std::nullopt : std::optional(LookupResult::kMemory));
    if (held) added.shards.emplace_back(hashes.layout(), group, rank.groups[group].shard);
  }
}

void PresenceCache::look_up_batch(std::size_t group, std::uint64_t block) {
  // A network round trip costs far more than the keys that it carries, so those batches are larger.
  const std::uint64_t batch_blocks = call_.session().has_remote_keys() ? 1024 : 128;
  GroupState& group_state = groups_[group];
  const std::uint64_t first = block - (block % batch_blocks);
  const std::uint64_t end = std::min(first + batch_blocks, group_state.blocks.size());
  std::vector<Digest> digests((end - first) * group_state.shards.size());
  auto next = digests.begin();
  for (const Digest& block_hash : hashes_.block_hashes(group).subspan(first, end - first)) {
    for (const KeyMaker& make_key : group_state.shards) *next++ = make_key(block_hash);
  }
  client::Lookup lookup(call_, client::Lookup::Mode::kPeek);
  if (status_.ok()) status_ = lookup.run(as_keys(digests));

  const std::uint64_t block_bytes = hashes_.layout().block_bytes(group);
  for (std::uint64_t number = first, i = 0; number < end; ++number) {
    LookupResult result = status_.ok() ? LookupResult::kMemory : LookupResult::kAbsent;
    for (std::size_t shard = 0; status_.ok() && shard < group_state.shards.size(); ++shard, ++i) {
      result = std::max(
          result, lookup[i].size == block_bytes ? lookup.hit_source(i) : lookup.miss_reason(i));
      if (lookup[i].is_on_disk()) on_disk_.push_back({group, number, lookup[i].slot});
    }
    group_state.blocks[number] = result;
  }
}

std::vector<Digest> PresenceCache::keys(std::span<const Move> moves) const {
  std::vector<Digest> keys;
  for (const Move& move : moves) {
    for (const KeyMaker& make_key : groups_[move.group].shards) keys.push_back(make_key(move.link));
  }
  return keys;
}

void PresenceCache::read_ahead(Bounds bounds) const {
  const std::vector<Group>& groups = hashes_.layout().groups();
  std::vector<OnDisk> wanted = on_disk_;
  std::erase_if(wanted, [&](const OnDisk& entry) {
    const BlockRange needed = needed_blocks(groups[entry.group], bounds);
    return entry.block < needed.first || entry.block >= needed.end;
  });
  std::ranges::sort(wanted, {}, [&](const OnDisk& entry) {
    return entry.block * groups[entry.group].block_tokens;
  });
  std::vector<shm::Slot> slots(wanted.size());
  std::ranges::transform(wanted, slots.begin(), &OnDisk::slot);
  client::read_ahead(call_, slots);
}

void PresenceCache::count(Bounds requested, std::uint64_t found, std::uint64_t delivered,
                          shm::ReadCounters& counts) {
  const Layout& layout = hashes_.layout();
  const std::uint64_t stop = align_down(layout, requested.stop);
  const std::uint64_t step = layout.alignment();
  std::vector<LookupResult> step_results((stop - requested.start) / step, LookupResult::kMemory);
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const Group& shape = layout.groups()[group];
    const std::vector<std::optional<LookupResult>>& block_results = groups_[group].blocks;
    const std::uint64_t keys = groups_[group].shards.size();
    if (keys == 0) continue;
    const auto mark = [&](std::uint64_t block, LookupResult result) {
      LookupResult& marked = step_results[((block * shape.block_tokens) - requested.start) / step];
      marked = std::max(marked, result);
    };
    const BlockRange hit = needed_blocks(shape, {requested.start, found});
    for (std::uint64_t block = hit.first; block < hit.end; ++block) {
      const LookupResult result = block_results[block].value_or(LookupResult::kMemory);
      if (shm::is_hit(result)) mark(block, result);
    }
    const BlockRange rest = needed_blocks(shape, {found, stop});
    LookupResult result = LookupResult::kAbsent;
    for (std::uint64_t block = rest.first; block < rest.end; ++block) {
      // The lookup only refines the miss reason. Skip it after a block that was never stored, whose
      // successors cannot exist either, and if it could need a network round trip.
      if (!block_results[block] && result != LookupResult::kAbsent &&
          !call_.session().has_remote_keys())
        look_up_batch(group, block);
      result =
          std::max(block_results[block].value_or(LookupResult::kAbsent), LookupResult::kStranded);
      counts.add(result, {keys, keys * layout.block_bytes(group)});
      mark(block, result);
    }
  }
  // Tokens before a window need no block, so they take the miss reason of the following tokens.
  LookupResult miss = LookupResult::kAbsent;
  for (std::size_t i = step_results.size(); i-- > 0;) {
    const std::uint64_t token = requested.start + (i * step);
    if (!shm::is_hit(step_results[i])) miss = step_results[i];
    const LookupResult unread = token < found ? LookupResult::kLost : miss;
    counts.add(token < delivered ? step_results[i] : unread, {.tokens = step});
  }
}

}  // namespace tiffin::kv
