// Copies blocks between the store and an engine's pages.
#include "kv/moves.h"

#include <algorithm>
#include <optional>

#include "client/fetch.h"
#include "client/writes.h"
#include "kv/chains.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Lookup;

// The moves of the groups that this rank holds, with their keys.
class OwnMoves {
 public:
  OwnMoves(const Pages::State& pages, std::span<const Move> moves) : pages_(pages), moves_(moves) {
    for (std::size_t group = 0; group < pages.groups.size(); ++group) {
      key_of_.emplace_back(pages.layout, group, pages.groups[group].shard);
      block_bytes_.push_back(pages.layout.block_bytes(group));
    }
    for (std::size_t at = 0; at < moves.size(); ++at) {
      if (!pages.groups[moves[at].group].is_held()) continue;
      positions_.push_back(at);
      digests_.push_back(key_of_[moves[at].group](moves[at].link));
    }
    keys_ = as_keys(digests_);
  }

  std::size_t size() const { return positions_.size(); }
  Keys keys() const { return keys_; }
  std::size_t position(std::size_t row) const { return positions_[row]; }
  std::uint64_t bytes(std::size_t row) const { return block_bytes_[move(row).group]; }

  // Only a block of full attention is of no use without the one before it.
  std::optional<Digest> parent(std::size_t row) const {
    const Move& block = move(row);
    const bool chained = pages_.layout.groups()[block.group].attention == Attention::kFull;
    if (!chained || block.number == 0) return std::nullopt;
    return key_of_[block.group](block.parent);
  }

  template <class Byte>
  void append_regions(std::size_t row, std::vector<BasicRegion<Byte>>& regions) const {
    pages_.groups[move(row).group].append_regions(move(row).page, regions);
  }

  // One for each move: false for this rank's, and true for the others'.
  std::vector<bool> nothing_done() const {
    std::vector<bool> done(moves_.size(), true);
    for (const std::size_t at : positions_) done[at] = false;
    return done;
  }

 private:
  const Move& move(std::size_t row) const { return moves_[positions_[row]]; }

  const Pages::State& pages_;
  std::span<const Move> moves_;
  std::vector<KeyMaker> key_of_;
  std::vector<std::uint64_t> block_bytes_;
  std::vector<std::size_t> positions_;
  std::vector<Digest> digests_;
  std::vector<std::string_view> keys_;
};

}  // namespace

Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction) {
  if (direction == Direction::kLoad && !pages.writable) {
    return invalid("a tensor is read-only or overlaps itself; load into writable tensors");
  }
  if (moves.size() > kMaxBatchKeys) {
    return invalid("{} blocks exceed the limit of {}; move them in parts", moves.size(),
                   kMaxBatchKeys);
  }
  const std::vector<Group>& groups = pages.layout.groups();
  std::vector<std::vector<bool>> filled(groups.size());
  for (const Move& move : moves) {
    if (move.group >= groups.size()) {
      return invalid("the layout has no group {}; plan with the pages' layout", move.group);
    }
    const Pages::State::Part& part = pages.groups[move.group];
    if (!part.is_held()) continue;
    if (move.page >= part.page_count) {
      return invalid("group '{}' has {} pages, and its table names page {}",
                     printable(groups[move.group].name), part.page_count, move.page);
    }
    if (direction == Direction::kSave) continue;
    filled[move.group].resize(part.page_count);
    if (filled[move.group][move.page]) {
      return invalid("group '{}' would load two blocks into page {}; give each its own",
                     printable(groups[move.group].name), move.page);
    }
    filled[move.group][move.page] = true;
  }
  return {};
}

Result<std::vector<bool>> load_moves(Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, index::ReadCounts& counts) {
  const OwnMoves own(pages, moves);
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(own.keys()));
  std::vector<std::size_t> wanted;
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row].size == own.bytes(row)) wanted.push_back(row);
  }

  std::vector<bool> loaded = own.nothing_done();
  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    kernels::CopyPlan plan;
    std::vector<Target> regions;
    for (const std::size_t row : ready) {
      regions.clear();
      own.append_regions(row, regions);
      plan.scatter(lookup.bytes(row), regions);
      loaded[own.position(row)] = true;
    }
    TIFFIN_TRY(call.copy(plan));
    for (const std::size_t row : ready) lookup.release(row);
    counts.hit_bytes += plan.bytes();
    return {};
  };
  TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), counts, copy));
  return loaded;
}

Result<std::vector<bool>> save_moves(Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, const PutOptions& options) {
  const OwnMoves own(pages, moves);
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(own.keys()));

  struct Missing {
    std::size_t row;
    std::size_t first_region;
    std::size_t regions;
    std::optional<Digest> parent;
  };
  std::vector<bool> stored(moves.size(), true);
  std::vector<Missing> missing;
  std::vector<Source> regions;
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row]) {
      lookup.report_use(row);
      continue;
    }
    const std::size_t first = regions.size();
    own.append_regions(row, regions);
    missing.push_back({row, first, regions.size() - first, own.parent(row)});
  }
  std::vector<PutItem> items;
  for (const Missing& block : missing) {
    items.push_back(
        {own.keys()[block.row], std::span(regions).subspan(block.first_region, block.regions)});
    if (block.parent) items.back().parent = {block.parent->data(), block.parent->size()};
  }
  TIFFIN_LET(results, client::put_many(call, items, options));
  for (std::size_t at = 0; at < missing.size(); ++at) {
    if (results[at].ok()) continue;
    if (results[at].error().code != Code::kStoreFull) return results[at].error();
    stored[own.position(missing[at].row)] = false;
  }
  return stored;
}

Result<std::vector<bool>> load_blocks(const Client& client, const Pages& pages,
                                      std::span<const Move> moves, bool leased,
                                      const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kLoad));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  index::ReadCounts counts;
  TIFFIN_LET(loaded, load_moves(begun, pages.state(), moves, counts));
  counts.misses = static_cast<std::uint64_t>(std::ranges::count(loaded, false));
  if (!leased) begun.connection().reader().count(counts);
  return std::move(loaded);
}

Result<std::vector<bool>> save_blocks(const Client& client, const Pages& pages,
                                      std::span<const Move> moves, const PutOptions& options,
                                      const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kSave));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  return save_moves(begun, pages.state(), moves, options);
}

}  // namespace tiffin::kv
