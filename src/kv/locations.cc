#include "kv/locations.h"

#include <algorithm>

#include "protocol/wire/block_messages.h"

namespace tiffin::kv {
namespace {

using Run = Locations::State::Run;
using SplitRun = Locations::State::SplitRun;

struct EncodedLocations {
  std::vector<std::string> nodes;
  std::string_view runs;
  std::vector<std::uint32_t> hot_blocks;
  std::uint64_t tokens = 0;
  std::string_view last_hash;
  std::string_view split_ranges;  // All splits in order. Each starts at layer 0.
  std::string_view split_runs;
  TIFFIN_FIELDS(self.nodes, self.runs, self.hot_blocks, self.tokens, self.last_hash,
                self.split_ranges, self.split_runs)
};

std::pair<std::uint64_t, std::uint64_t> start_of(const SplitRun& run) {
  return {run.group, run.first_block};
}

bool decode_splits(const EncodedLocations& encoded, Locations::State& state) {
  const auto ranges = wire::unpack<LayerRange>(encoded.split_ranges);
  auto runs = wire::unpack<SplitRun>(encoded.split_runs);
  if (!ranges || !runs) return false;
  for (const LayerRange range : *ranges) {
    if (range.first == 0 || state.splits.empty()) state.splits.emplace_back();
    state.splits.back().push_back(range);
  }
  state.split_runs = std::move(*runs);
  return std::ranges::is_sorted(state.split_runs, {}, start_of) &&
         std::ranges::all_of(state.split_runs,
                             [&](const SplitRun& run) { return run.split < state.splits.size(); });
}

const Digest& hash_at(const PrefixHashes& hashes, std::uint64_t tokens) {
  return hashes.parent_hash(0, tokens / hashes.layout().groups()[0].block_tokens);
}

}  // namespace

const LayerSplit* Locations::State::split_of(const Layout& layout, std::size_t group,
                                             std::uint64_t block) const {
  const auto after = std::ranges::upper_bound(
      split_runs, std::pair<std::uint64_t, std::uint64_t>(group, block), {}, start_of);
  if (after == split_runs.begin()) return nullptr;
  const SplitRun& run = *std::prev(after);
  if (run.group != group || block - run.first_block >= run.blocks) return nullptr;
  // A split of another layout would leave layers unwritten in a load that reports success.
  return is_split_of(splits[run.split], layout.groups()[group]) ? &splits[run.split] : nullptr;
}

std::optional<std::uint32_t> Locations::State::node_of(const ObjectId& id) const {
  const auto after = std::ranges::upper_bound(runs, id, {}, &Run::first);
  if (after == runs.begin()) return std::nullopt;
  const Run& run = *std::prev(after);
  if (run.first.chain != id.chain || id.block - run.first.block >= run.blocks) return std::nullopt;
  return run.node;
}

bool Locations::State::describes(const PrefixHashes& hashes) const {
  return tokens <= hashes.tokens() && hash_at(hashes, tokens) == last_hash;
}

const Locations::State& Locations::state() const {
  static const State empty;
  return state_ ? *state_ : empty;
}

std::string Locations::encode() const {
  std::string bytes;
  if (!state_) return bytes;
  std::vector<LayerRange> ranges;
  for (const LayerSplit& split : state_->splits)
    ranges.insert(ranges.end(), split.begin(), split.end());
  wire::Encoder{bytes}(EncodedLocations{state_->nodes,
                                        wire::pack(std::span(state_->runs)),
                                        state_->hot_blocks,
                                        state_->tokens,
                                        {state_->last_hash.data(), state_->last_hash.size()},
                                        wire::pack(std::span<const LayerRange>(ranges)),
                                        wire::pack(std::span(state_->split_runs))});
  return bytes;
}

Result<Locations> Locations::decode(std::string_view bytes) {
  if (bytes.empty()) return Locations();
  std::optional<EncodedLocations> encoded = wire::decode<EncodedLocations>(bytes);
  std::optional<std::vector<Run>> runs = encoded ? wire::unpack<Run>(encoded->runs) : std::nullopt;
  State state;
  if (!encoded || !runs || !decode_splits(*encoded, state) ||
      encoded->last_hash.size() != sizeof(Digest) ||
      !std::ranges::is_sorted(*runs, {}, &Run::first) ||
      std::ranges::any_of(*runs,
                          [&](const Run& run) { return run.node >= encoded->nodes.size(); })) {
    return invalid("the locations are corrupt, or from another release; lease the prefix again");
  }
  state.nodes = std::move(encoded->nodes);
  state.runs = std::move(*runs);
  state.hot_blocks = std::move(encoded->hot_blocks);
  state.tokens = encoded->tokens;
  std::ranges::copy(encoded->last_hash, state.last_hash.begin());
  return Locations(std::make_shared<const State>(std::move(state)));
}

std::vector<std::uint32_t> LocationsBuilder::add_nodes(std::span<const std::string> addresses) {
  std::vector<std::uint32_t> numbers;
  for (const std::string& address : addresses) {
    const auto [known, is_new] =
        node_numbers_.try_emplace(address, static_cast<std::uint32_t>(state_.nodes.size()));
    if (is_new) state_.nodes.push_back(address);
    numbers.push_back(known->second);
  }
  return numbers;
}

void LocationsBuilder::add(const ObjectId& id, std::uint32_t node, bool is_hot) {
  const std::uint32_t group = id.chain.group;
  if (group >= state_.hot_blocks.size()) state_.hot_blocks.resize(group + 1);
  if (is_hot) state_.hot_blocks[group] = std::max(state_.hot_blocks[group], id.block + 1);
  std::size_t& latest = latest_runs_.find_or_add(id.chain);
  if (latest != 0) {
    Run& run = state_.runs[latest - 1];
    if (run.node == node && run.first.block + run.blocks == id.block) {
      ++run.blocks;
      return;
    }
  }
  state_.runs.push_back({id, 1, node});
  latest = state_.runs.size();
}

void LocationsBuilder::add_split(std::uint32_t group, std::uint32_t block,
                                 const LayerSplit& split) {
  const auto number =
      static_cast<std::uint32_t>(std::ranges::find(state_.splits, split) - state_.splits.begin());
  if (number == state_.splits.size()) state_.splits.push_back(split);
  if (!state_.split_runs.empty()) {
    SplitRun& run = state_.split_runs.back();
    if (run.group == group && run.split == number && run.first_block + run.blocks == block) {
      ++run.blocks;
      return;
    }
  }
  state_.split_runs.push_back({group, block, 1, number});
}

void LocationsBuilder::copy_splits(const Locations::State& other) {
  state_.splits = other.splits;
  state_.split_runs = other.split_runs;
}

Locations LocationsBuilder::build(const PrefixHashes& hashes, std::uint64_t tokens) const {
  if (state_.runs.empty() && state_.split_runs.empty()) return {};
  auto state = std::make_shared<Locations::State>(state_);
  std::ranges::sort(state->runs, {}, &Run::first);
  state->tokens = tokens;
  state->last_hash = hash_at(hashes, tokens);
  return Locations(std::move(state));
}

}  // namespace tiffin::kv
