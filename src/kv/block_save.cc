// Implements save_blocks(), which stores the blocks that the store lacks.
#include <algorithm>
#include <optional>
#include <unordered_map>

#include "client/batch_writer.h"
#include "client/reserve.h"
#include "kv/block_transfer.h"
#include "kv/prefix_hashes.h"
#include "kv/split_search.h"

namespace tiffin::kv {
namespace {

// The objects that a save writes.
class BlockBatch final : public client::PutBatch {
 public:
  explicit BlockBatch(const RankMoves& selected) : selected_(selected) {
    blocks_.reserve(selected.size());
  }

  void add(std::size_t key_index, const std::optional<Digest>& parent) {
    blocks_.push_back({key_index, parent});
  }
  std::size_t key_index(std::size_t i) const { return blocks_[i].key_index; }

  std::size_t size() const override { return blocks_.size(); }
  wire::Reserve::Item item(std::size_t i) const override {
    const auto& [key_index, parent] = blocks_[i];
    return {selected_.keys()[key_index],
            parent ? std::string_view(parent->data(), parent->size()) : std::string_view(),
            selected_.stored_bytes(key_index)};
  }
  std::span<const Source> regions(std::size_t i, std::vector<Source>& scratch) const override {
    scratch.clear();
    selected_.append_regions(blocks_[i].key_index, scratch);
    return scratch;
  }

 private:
  struct Block {
    std::size_t key_index;
    std::optional<Digest> parent;
  };

  const RankMoves& selected_;
  std::vector<Block> blocks_;
};

// Chooses the parents of the objects to save. A save may continue a prefix that an engine with
// other pipeline stages stored. Its first block then names that engine's object as its parent, so
// that the prefix is not evicted before it. Eviction is per node, so only the local one is
// searched.
class ParentFinder {
 public:
  ParentFinder(const client::Call& call, const RankMoves& selected)
      : call_(call), selected_(selected), latest_(selected.pages().groups.size()) {}

  // Call it in the order of the keys.
  Result<std::optional<Digest>> parent_of(std::size_t key_index) {
    const std::optional<Digest> own = selected_.parent(key_index);
    const Move& move = selected_.move(key_index);
    const Layout& layout = selected_.pages().layout;
    if (!layout.groups()[move.group].canonical || !call_.session().is_local()) return own;
    Latest& latest = latest_[move.group];
    if (latest.move != &move) {
      const bool follows_latest = latest.move != nullptr && latest.move->link == move.parent;
      latest = {&move, {}};
      if (own && !follows_latest) {
        TIFFIN_LET(split, other_split_of(*own, key_index));
        latest.parent_split = std::move(split);
      }
    }
    ChainId chain = selected_.chain(key_index);
    const auto covering =
        std::ranges::upper_bound(latest.parent_split, chain.layers.first, {}, &LayerRange::end);
    if (covering == latest.parent_split.end()) return own;
    chain.layers = *covering;
    return std::optional(KeyMaker(layout, chain)(move.parent));
  }

 private:
  struct Latest {
    const Move* move = nullptr;
    LayerSplit parent_split;  // Empty unless the move's parent is only in another split.
  };

  Result<LayerSplit> other_split_of(const Digest& own_parent, std::size_t key_index) const {
    const std::string_view key(own_parent.data(), own_parent.size());
    client::Lookup lookup(call_, client::Lookup::Mode::kPeek);
    TIFFIN_TRY(lookup.run_local({&key, 1}));
    if (lookup[0]) return LayerSplit();
    const ChainId& chain = selected_.chain(key_index);
    return find_split(call_, selected_.pages().layout, chain.group, chain.shard,
                      selected_.move(key_index).parent, SearchScope::kSharedIndex);
  }

  const client::Call& call_;
  const RankMoves& selected_;
  std::vector<Latest> latest_;  // By group.
};

// A put has one element size, so groups that differ get that of the one with the most bytes.
std::uint64_t main_element_bytes(const RankMoves& selected) {
  std::vector<std::uint64_t> bytes(selected.pages().groups.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index)
    bytes[selected.chain(key_index).group] += selected.stored_bytes(key_index);
  return selected.pages().layout.element_bytes(
      static_cast<std::size_t>(std::ranges::max_element(bytes) - bytes.begin()));
}

// A plan that was joined from several requests can have a block twice. One prompt's blocks cannot.
bool may_repeat_blocks(const RankMoves& selected) {
  std::vector<const Move*> latest(selected.pages().groups.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    const Move& move = selected.move(key_index);
    const Move* const previous = std::exchange(latest[move.group], &move);
    if (previous != nullptr && previous != &move && previous->number >= move.number) return true;
  }
  return false;
}

Result<Moved> store_missing(client::Call& call, const RankMoves& selected, PutOptions options) {
  client::Lookup lookup(call, client::Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(selected.keys()));
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) lookup.report_use(key_index);
  }

  BlockBatch batch(selected);
  ParentFinder parents(call, selected);
  const bool may_repeat = may_repeat_blocks(selected);
  std::unordered_map<Digest, std::size_t, DigestHash> item_of_key;
  std::vector<std::size_t> item_of_index(selected.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) continue;
    const std::size_t next = batch.size();
    item_of_index[key_index] =
        may_repeat ? item_of_key.try_emplace(selected.digest(key_index), next).first->second : next;
    if (item_of_index[key_index] != next) continue;
    TIFFIN_LET(parent, parents.parent_of(key_index));
    batch.add(key_index, parent);
  }
  options.element_bytes = static_cast<unsigned>(main_element_bytes(selected));
  TIFFIN_LET(request, client::empty_request(call, options));
  TIFFIN_LET(results, client::BatchWriter(call, std::move(request), batch).run());

  std::vector<bool> stored(selected.size(), true);
  std::uint64_t copied_bytes = 0;
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) continue;
    const std::size_t item = item_of_index[key_index];
    const Result<bool>& result = results[item];
    if (!result.ok() && result.error().code != Code::kStoreFull) return result.error();
    stored[key_index] = result.ok();
    if (result.ok() && *result && batch.key_index(item) == key_index)
      copied_bytes += selected.stored_bytes(key_index);
  }
  return Moved{selected.done_by_move(stored), copied_bytes};
}

}  // namespace

Result<Moved> save_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const PutOptions& options, const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kSave));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, begin_transfer(scoped, pages.state().gpu, call));
  return active_call.finish(
      client::Operation::kSave,
      store_missing(active_call, RankMoves::to_save(pages.state(), moves), options));
}

}  // namespace tiffin::kv
