#include "kv/locations.h"

#include <algorithm>

#include "protocol/wire/block_messages.h"

namespace tiffin::kv {
namespace {

using Run = Locations::State::Run;

struct EncodedLocations {
  std::vector<std::string> nodes;
  std::string_view runs;
  std::vector<std::uint32_t> hot_blocks;
  std::uint64_t tokens = 0;
  std::string_view last_hash;
  TIFFIN_FIELDS(self.nodes, self.runs, self.hot_blocks, self.tokens, self.last_hash)
};

const Digest& hash_at(const PrefixHashes& hashes, std::uint64_t tokens) {
  return hashes.parent_hash(0, tokens / hashes.layout().groups()[0].block_tokens);
}

}  // namespace

std::optional<std::uint32_t> Locations::State::node_of(const BlockId& id) const {
  const auto after = std::ranges::upper_bound(runs, id, {}, &Run::first);
  if (after == runs.begin()) return std::nullopt;
  const Run& run = *std::prev(after);
  if (run.first.group != id.group || run.first.shard != id.shard ||
      id.block - run.first.block >= run.blocks) {
    return std::nullopt;
  }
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
  wire::Encoder{bytes}(EncodedLocations{state_->nodes,
                                        wire::pack(std::span(state_->runs)),
                                        state_->hot_blocks,
                                        state_->tokens,
                                        {state_->last_hash.data(), state_->last_hash.size()}});
  return bytes;
}

Result<Locations> Locations::decode(std::string_view bytes) {
  if (bytes.empty()) return Locations();
  std::optional<EncodedLocations> encoded = wire::decode<EncodedLocations>(bytes);
  std::optional<std::vector<Run>> runs = encoded ? wire::unpack<Run>(encoded->runs) : std::nullopt;
  if (!encoded || !runs || encoded->last_hash.size() != sizeof(Digest) ||
      !std::ranges::is_sorted(*runs, {}, &Run::first) ||
      std::ranges::any_of(*runs,
                          [&](const Run& run) { return run.node >= encoded->nodes.size(); })) {
    return invalid("the locations are corrupt, or from another release; lease the prefix again");
  }
  State state{std::move(encoded->nodes), std::move(*runs), std::move(encoded->hot_blocks),
              encoded->tokens};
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

void LocationsBuilder::add(const BlockId& id, std::uint32_t node, bool is_hot) {
  if (id.group >= latest_runs_.size()) {
    latest_runs_.resize(id.group + 1);
    state_.hot_blocks.resize(id.group + 1);
  }
  if (is_hot) state_.hot_blocks[id.group] = std::max(state_.hot_blocks[id.group], id.block + 1);
  std::vector<std::size_t>& by_shard = latest_runs_[id.group];
  if (id.shard >= by_shard.size()) by_shard.resize(id.shard + 1);
  if (by_shard[id.shard] != 0) {
    Run& run = state_.runs[by_shard[id.shard] - 1];
    if (run.node == node && run.first.block + run.blocks == id.block) {
      ++run.blocks;
      return;
    }
  }
  state_.runs.push_back({id, 1, node});
  by_shard[id.shard] = state_.runs.size();
}

Locations LocationsBuilder::build(const PrefixHashes& hashes, std::uint64_t tokens) const {
  if (state_.runs.empty()) return {};
  auto state = std::make_shared<Locations::State>(state_);
  std::ranges::sort(state->runs, {}, &Run::first);
  state->tokens = tokens;
  state->last_hash = hash_at(hashes, tokens);
  return Locations(std::move(state));
}

}  // namespace tiffin::kv
