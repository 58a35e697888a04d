#include "kv/presence_cache.h"

#include <algorithm>

#include "client/fetch.h"
#include "kv/pages.h"

namespace tiffin::kv {

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                             client::FindOptions options)
    : call_(call), hashes_(hashes), bounds_(bounds), options_(options) {
  const Layout& layout = hashes.layout();
  for (std::size_t group = 0; group < layout.groups().size(); ++group) {
    GroupState& added = groups_.emplace_back();
    added.block_bytes = layout.block_bytes(group);
    added.blocks.resize(hashes.block_hashes(group).size());
    for (std::uint32_t shard = 0; shard < layout.groups()[group].shards; ++shard) {
      added.shards.emplace_back(layout, group, shard);
    }
  }
}

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                             client::FindOptions options, const Pages::State& rank,
                             const Locations& leased)
    : call_(call), hashes_(hashes), bounds_(bounds), options_(options) {
  for (std::size_t group = 0; group < rank.groups.size(); ++group) {
    const bool held = rank.groups[group].is_on_rank();
    GroupState& added = groups_.emplace_back();
    added.block_bytes = hashes.layout().block_bytes(group);
    added.first_shard = rank.groups[group].shard;
    added.blocks.resize(hashes.block_hashes(group).size(),
                        held ? std::nullopt : std::optional(LookupResult::kMemory));
    if (held) added.shards.emplace_back(hashes.layout(), group, added.first_shard);
  }
  if (client::has_other_nodes(call.session()) && leased.state().describes(hashes))
    add_leased(leased.state());
}

void PresenceCache::add_leased(const Locations::State& leased) {
  const std::vector<std::uint32_t> nodes = locations_.add_nodes(leased.nodes);
  for (const auto& [first, count, node] : leased.runs) {
    if (first.group >= groups_.size() || first.shard != groups_[first.group].first_shard) continue;
    std::vector<std::optional<LookupResult>>& blocks = groups_[first.group].blocks;
    for (BlockId id = first; id.block - first.block < count && id.block < blocks.size();
         ++id.block) {
      if (blocks[id.block]) continue;
      blocks[id.block] = LookupResult::kRemote;
      locations_.add(id, nodes[node], leased.is_hot(id));
    }
  }
}

void PresenceCache::look_up_batch(std::size_t group, std::uint64_t block) {
  const bool in_cluster = client::has_other_nodes(call_.session());
  KeyBatch batch;
  if (in_cluster) {
    const Bounds tokens = cluster_batch_bounds(group, block);
    for (std::size_t each = 0; each < groups_.size(); ++each) {
      const std::uint64_t block_tokens = hashes_.layout().groups()[each].block_tokens;
      add_to_batch(each, {tokens.start / block_tokens, tokens.stop / block_tokens}, batch);
    }
  } else {
    // A round trip costs far more than the keys that it carries, so those batches are larger.
    const std::uint64_t batch_blocks = call_.session().has_remote_keys() ? 1024 : 128;
    const std::uint64_t first = block - (block % batch_blocks);
    add_to_batch(group, {first, first + batch_blocks}, batch);
  }
  const Result<std::vector<LookupResult>> results =
      status_.ok() ? look_up(batch, in_cluster) : status_.error();
  if (!results.ok()) status_ = results.error();
  for (std::size_t i = 0; i < batch.ids.size(); ++i) {
    std::optional<LookupResult>& result = groups_[batch.ids[i].group].blocks[batch.ids[i].block];
    result = std::max(result.value_or(LookupResult::kMemory),
                      results.ok() ? (*results)[i] : LookupResult::kAbsent);
  }
}

// Returns the aligned tokens from `block` on that have about as many keys as one request carries.
// Full attention is searched forwards, and the other kinds backwards.
Bounds PresenceCache::cluster_batch_bounds(std::size_t group, std::uint64_t block) const {
  const Layout& layout = hashes_.layout();
  const std::uint64_t step = layout.alignment();
  std::uint64_t keys_per_step = 0;
  for (std::size_t each = 0; each < groups_.size(); ++each)
    keys_per_step += groups_[each].shards.size() * (step / layout.groups()[each].block_tokens);
  const std::uint64_t length =
      std::max<std::uint64_t>(wire::kMaxBlockKeys / keys_per_step, 1) * step;
  const std::uint64_t start = align_down(layout, block * layout.groups()[group].block_tokens);
  const std::uint64_t stop = start + step;
  if (layout.groups()[group].attention == Attention::kFull)
    return {start, std::max(stop, std::min(start + length, align_down(layout, bounds_.stop)))};
  return {std::min(start, std::max(stop - std::min(stop, length), bounds_.start)), stop};
}

void PresenceCache::add_to_batch(std::size_t group, BlockRange blocks, KeyBatch& batch) const {
  const GroupState& state = groups_[group];
  const std::span<const Digest> block_hashes = hashes_.block_hashes(group);
  for (std::uint64_t block = blocks.first; block < std::min(blocks.end, state.blocks.size());
       ++block) {
    if (state.blocks[block]) continue;
    BlockId id{static_cast<std::uint32_t>(group), state.first_shard,
               static_cast<std::uint32_t>(block)};
    for (const KeyMaker& make_key : state.shards) {
      batch.ids.push_back(id);
      batch.keys.push_back(make_key(block_hashes[block]));
      ++id.shard;
    }
  }
}

Result<std::vector<shm::LookupResult>> PresenceCache::look_up(const KeyBatch& batch,
                                                              bool in_cluster) {
  const std::vector<std::string_view> keys = as_keys(batch.keys);
  client::Lookup lookup(call_, client::Lookup::Mode::kPeek);
  TIFFIN_TRY(in_cluster ? lookup.run_local(keys) : lookup.run(keys));
  std::vector<LookupResult> results(keys.size());
  std::vector<std::size_t> missing;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const BlockId& id = batch.ids[i];
    const bool is_hit = lookup[i].size == groups_[id.group].block_bytes;
    results[i] = is_hit ? lookup.hit_source(i) : lookup.miss_reason(i);
    if (lookup[i].is_on_disk()) on_disk_.push_back({id.group, id.block, lookup[i].slot});
    if (in_cluster && !lookup[i]) missing.push_back(i);
  }
  if (!missing.empty()) TIFFIN_TRY(find_in_cluster(batch, missing, results));
  return results;
}

Status PresenceCache::find_in_cluster(const KeyBatch& batch, std::span<const std::size_t> missing,
                                      std::span<LookupResult> results) {
  std::vector<Digest> keys;
  keys.reserve(missing.size());
  for (const std::size_t i : missing) keys.push_back(batch.keys[i]);
  TIFFIN_LET(found, client::find_blocks(call_, keys, options_));
  const std::vector<std::uint32_t> nodes = locations_.add_nodes(found.nodes);
  for (std::size_t i = 0; i < missing.size(); ++i) {
    const wire::BlockLocation& item = found.items[i];
    const BlockId& id = batch.ids[missing[i]];
    const bool is_hit = item.size == groups_[id.group].block_bytes;
    if (is_hit) locations_.add(id, nodes[item.node], item.is_hot != 0);
    if (item.size != 0 && !is_hit) {
      results[missing[i]] = LookupResult::kLost;
    } else if (is_hit || !call_.session().is_local()) {
      // For a miss, a local node's shared index has already given the reason.
      results[missing[i]] = static_cast<LookupResult>(item.lookup_result);
    }
  }
  return {};
}

std::vector<BlockId> PresenceCache::ids(std::span<const Move> moves) const {
  std::vector<BlockId> ids;
  for (const Move& move : moves) {
    const GroupState& state = groups_[move.group];
    for (std::uint32_t i = 0; i < state.shards.size(); ++i)
      ids.push_back({move.group, state.first_shard + i, move.number});
  }
  return ids;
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
