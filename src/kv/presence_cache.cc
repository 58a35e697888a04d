#include "kv/presence_cache.h"

#include <algorithm>

#include "client/fetch.h"
#include "kv/pages.h"
#include "kv/split_search.h"

namespace tiffin::kv {
namespace {

// These bound the extra lookups for each group in one call. Beyond them, a block is a miss.
constexpr std::size_t kMaxSplits = 8;
constexpr std::size_t kMaxFailedSearches = 4;

}  // namespace

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                             client::FindOptions options)
    : call_(call), hashes_(hashes), bounds_(bounds), options_(options) {
  for (const Group& group : hashes.layout().groups()) add_group(0, group.shards, all_layers(group));
}

PresenceCache::PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                             client::FindOptions options, const Pages::State& rank,
                             const Locations& leased)
    : call_(call), hashes_(hashes), bounds_(bounds), options_(options) {
  for (const Pages::State::GroupMemory& held : rank.groups) {
    add_group(held.shard, held.is_on_rank() ? held.shards : 0, held.range);
    if (!held.is_on_rank())
      std::ranges::fill(groups_.back().splits[0].blocks, LookupResult::kMemory);
  }
  if (client::has_other_nodes(call.session()) && leased.state().describes(hashes))
    add_leased(leased.state());
}

void PresenceCache::add_group(std::uint32_t first_shard, std::uint32_t shards, LayerRange layers) {
  const std::size_t number = groups_.size();
  const Group& group = hashes_.layout().groups()[number];
  GroupState& added = groups_.emplace_back();
  added.layer_bytes = layer_bytes(group);
  added.first_shard = first_shard;
  added.shards = shards;
  added.layers = layers;
  added.found_in.resize(hashes_.block_hashes(number).size());
  find_or_add_split(number, own_split(group));
}

std::optional<std::size_t> PresenceCache::find_or_add_split(std::size_t group,
                                                            const LayerSplit& split) {
  GroupState& state = groups_[group];
  const auto known = std::ranges::find(state.splits, split, &SplitState::split);
  if (known != state.splits.end()) return static_cast<std::size_t>(known - state.splits.begin());
  if (state.splits.size() == kMaxSplits) return std::nullopt;
  SplitState& added = state.splits.emplace_back();
  added.split = split;
  added.blocks.resize(state.found_in.size());
  for (const LayerRange range : split) {
    if (range.intersect(state.layers).size() == 0) continue;
    for (std::uint32_t i = 0; i < state.shards; ++i) {
      const ChainId chain{static_cast<std::uint32_t>(group), state.first_shard + i, range};
      added.chains.emplace_back(chain, KeyMaker(hashes_.layout(), chain));
    }
  }
  return state.splits.size() - 1;
}

// A lease covers all objects of a block, so one of them stands for the others.
void PresenceCache::add_leased(const Locations::State& leased) {
  const std::vector<std::uint32_t> nodes = locations_.add_nodes(leased.nodes);
  for (const auto& [first, count, node] : leased.runs) {
    const auto& [group, shard, layers] = first.chain;
    if (group >= groups_.size()) continue;
    GroupState& state = groups_[group];
    if (shard - state.first_shard >= state.shards || layers.intersect(state.layers).size() == 0)
      continue;
    for (ObjectId id = first; id.block - first.block < count && id.block < state.found_in.size();
         ++id.block) {
      const LayerSplit* other = leased.split_of(hashes_.layout(), group, id.block);
      const std::optional<std::size_t> split =
          other != nullptr ? find_or_add_split(group, *other) : 0;
      if (!split) continue;
      if (*split != 0) state.splits[0].blocks[id.block] = LookupResult::kAbsent;
      state.splits[*split].blocks[id.block] = LookupResult::kRemote;
      state.found_in[id.block] = static_cast<std::uint8_t>(*split);
      locations_.add(id, nodes[node], leased.is_hot(id));
    }
  }
}

bool PresenceCache::has_in_other_split(std::size_t group, std::uint64_t block) {
  if (!hashes_.layout().groups()[group].canonical) return false;
  GroupState& state = groups_[group];
  if (state.found_in[block] != 0) return true;
  for (std::size_t split = 1; split < state.splits.size() || search_for_split(group, block);
       ++split) {
    if (!has_in(group, split, block)) continue;
    state.found_in[block] = static_cast<std::uint8_t>(split);
    return true;
  }
  return false;
}

// Returns true if it has added a split.
bool PresenceCache::search_for_split(std::size_t group, std::uint64_t block) {
  GroupState& state = groups_[group];
  if (!status_.ok() || state.searched_blocks.size() == kMaxFailedSearches ||
      std::ranges::count(state.searched_blocks, block) > 0)
    return false;
  const Result<LayerSplit> found =
      find_split(call_, hashes_.layout(), static_cast<std::uint32_t>(group), state.first_shard,
                 hashes_.block_hashes(group)[block],
                 asks_object_store() ? SearchScope::kWithObjectStore : SearchScope::kWholeStore);
  if (!found.ok()) status_ = found.error();
  const std::size_t next = state.splits.size();
  if (found.ok() && !found->empty() && find_or_add_split(group, *found) == next) return true;
  state.searched_blocks.push_back(block);
  return false;
}

void PresenceCache::look_up_batch(std::size_t group, std::size_t split, std::uint64_t block) {
  const bool in_cluster = client::has_other_nodes(call_.session());
  KeyBatch batch{split};
  if (in_cluster) {
    const Bounds tokens = cluster_batch_bounds(group, split, block);
    for (std::size_t each = 0; each < groups_.size(); ++each) {
      if (split != 0 && each != group) continue;
      const std::uint64_t block_tokens = hashes_.layout().groups()[each].block_tokens;
      add_to_batch(each, {tokens.start / block_tokens, tokens.stop / block_tokens}, batch);
    }
  } else {
    // A round trip costs far more than the keys that it carries, so those batches are larger.
    const std::uint64_t batch_blocks =
        call_.session().has_remote_keys() || asks_object_store() ? 1024 : 128;
    const std::uint64_t first = block - (block % batch_blocks);
    add_to_batch(group, {first, first + batch_blocks}, batch);
  }
  const Result<std::vector<LookupResult>> results =
      status_.ok() ? look_up(batch, in_cluster) : status_.error();
  if (!results.ok()) status_ = results.error();
  for (std::size_t i = 0; i < batch.ids.size(); ++i) {
    const ObjectId& id = batch.ids[i];
    std::optional<LookupResult>& result = groups_[id.chain.group].splits[split].blocks[id.block];
    result = std::max(result.value_or(LookupResult::kMemory),
                      results.ok() ? (*results)[i] : LookupResult::kAbsent);
  }
}

// Returns the aligned tokens from `block` on that have about as many keys as one request carries.
// Full attention is searched forwards, and the other kinds backwards.
Bounds PresenceCache::cluster_batch_bounds(std::size_t group, std::size_t split,
                                           std::uint64_t block) const {
  const Layout& layout = hashes_.layout();
  const std::uint64_t step = layout.alignment();
  std::uint64_t keys_per_step = 0;
  for (std::size_t each = 0; each < groups_.size(); ++each) {
    if (split != 0 && each != group) continue;
    keys_per_step +=
        groups_[each].splits[split].chains.size() * (step / layout.groups()[each].block_tokens);
  }
  const std::uint64_t length =
      std::max<std::uint64_t>(wire::kMaxBlockKeys / keys_per_step, 1) * step;
  const std::uint64_t start = align_down(layout, block * layout.groups()[group].block_tokens);
  const std::uint64_t stop = start + step;
  if (layout.groups()[group].attention == Attention::kFull)
    return {start, std::max(stop, std::min(start + length, align_down(layout, bounds_.stop)))};
  return {std::min(start, std::max(stop - std::min(stop, length), bounds_.start)), stop};
}

void PresenceCache::add_to_batch(std::size_t group, BlockRange blocks, KeyBatch& batch) const {
  const SplitState& state = groups_[group].splits[batch.split];
  const std::span<const Digest> block_hashes = hashes_.block_hashes(group);
  for (std::uint64_t block = blocks.first; block < std::min(blocks.end, state.blocks.size());
       ++block) {
    if (state.blocks[block]) continue;
    for (const auto& [chain, make_key] : state.chains) {
      batch.ids.push_back({chain, static_cast<std::uint32_t>(block)});
      batch.keys.push_back(make_key(block_hashes[block]));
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
    const ObjectId& id = batch.ids[i];
    const bool is_hit = lookup[i].size == bytes_of(id.chain);
    results[i] = is_hit ? lookup.hit_source(i) : lookup.miss_reason(i);
    if (lookup[i].is_on_disk())
      on_disk_.push_back({id.chain.group, batch.split, id.block, lookup[i].slot});
    if (in_cluster && !lookup[i]) missing.push_back(i);
  }
  if (!missing.empty()) TIFFIN_TRY(find_in_cluster(batch, missing, results));
  if (asks_object_store()) TIFFIN_TRY(find_in_object_store(batch, results));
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
    const ObjectId& id = batch.ids[missing[i]];
    const bool is_hit = item.size == bytes_of(id.chain);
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

std::vector<ObjectId> PresenceCache::ids(std::span<const Move> moves) const {
  std::vector<ObjectId> ids;
  for (const Move& move : moves) {
    for (const auto& [chain, make_key] : groups_[move.group].split_of(move.number).chains)
      ids.push_back({chain, move.number});
  }
  return ids;
}

std::vector<Digest> PresenceCache::keys(std::span<const Move> moves) const {
  std::vector<Digest> keys;
  for (const Move& move : moves) {
    for (const auto& [chain, make_key] : groups_[move.group].split_of(move.number).chains)
      keys.push_back(make_key(move.link));
  }
  return keys;
}

Locations PresenceCache::locations(std::uint64_t tokens) const {
  LocationsBuilder builder = locations_;
  for (std::uint32_t group = 0; group < groups_.size(); ++group) {
    const GroupState& state = groups_[group];
    for (std::uint32_t block = 0; state.splits.size() > 1 && block < state.found_in.size();
         ++block) {
      if (state.found_in[block] != 0) builder.add_split(group, block, state.split_of(block).split);
    }
  }
  return builder.build(hashes_, tokens);
}

void PresenceCache::read_ahead(Bounds bounds) const {
  const std::vector<Group>& groups = hashes_.layout().groups();
  std::vector<OnDisk> wanted = on_disk_;
  std::erase_if(wanted, [&](const OnDisk& entry) {
    const BlockRange needed = needed_blocks(groups[entry.group], bounds);
    return entry.block < needed.first || entry.block >= needed.end ||
           entry.split != groups_[entry.group].found_in[entry.block];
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
    const GroupState& state = groups_[group];
    const std::vector<std::optional<LookupResult>>& block_results = state.splits[0].blocks;
    const std::uint64_t keys = state.splits[0].chains.size();
    const std::uint64_t bytes = state.layer_bytes * state.layers.size() * state.shards;
    if (keys == 0) continue;
    const auto mark = [&](std::uint64_t block, LookupResult result) {
      LookupResult& marked = step_results[((block * shape.block_tokens) - requested.start) / step];
      marked = std::max(marked, result);
    };
    const BlockRange hit = needed_blocks(shape, {requested.start, found});
    for (std::uint64_t block = hit.first; block < hit.end; ++block) {
      const LookupResult result =
          state.split_of(block).blocks[block].value_or(LookupResult::kMemory);
      if (shm::is_hit(result)) mark(block, result);
    }
    const BlockRange rest = needed_blocks(shape, {found, stop});
    LookupResult result = LookupResult::kAbsent;
    for (std::uint64_t block = rest.first; block < rest.end; ++block) {
      // The lookup only refines the miss reason. Skip it after a block that was never stored, whose
      // successors cannot exist either, and if it could need a network round trip.
      if (!block_results[block] && result != LookupResult::kAbsent &&
          !call_.session().has_remote_keys() && !asks_object_store())
        look_up_batch(group, 0, block);
      result =
          std::max(block_results[block].value_or(LookupResult::kAbsent), LookupResult::kStranded);
      counts.add(result, {keys, bytes});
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
