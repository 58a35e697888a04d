// Copies blocks between the store and an engine's pages.
#include "kv/moves.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <unordered_map>

#include "client/batch_writer.h"
#include "client/direct_fetch.h"
#include "client/fetch.h"
#include "client/remote_reads.h"
#include "client/reserving.h"
#include "kv/chains.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Copier;
using client::Lookup;
using client::Operation;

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

  const Move& move(std::size_t row) const { return moves_[positions_[row]]; }
  const Pages::State& pages() const { return pages_; }

 private:
  const Pages::State& pages_;
  std::span<const Move> moves_;
  std::vector<KeyMaker> key_of_;
  std::vector<std::uint64_t> block_bytes_;
  std::vector<std::size_t> positions_;
  std::vector<Digest> digests_;
  std::vector<std::string_view> keys_;
};

// Reads the blocks that other nodes have straight into their pages, where that is possible,
// and takes them off `wanted`.
Status load_remotely(Call& call, const OwnMoves& own, Lookup& lookup,
                     std::vector<std::size_t>& wanted, std::vector<bool>& loaded) {
  if (!call.connection().reaches_further()) return {};
  std::deque<std::vector<Target>> buffers;
  std::vector<client::RemoteRead> reads;
  std::erase_if(wanted, [&](std::size_t row) {
    if (!lookup.is_elsewhere(row)) return false;
    std::vector<Target>& buffer = buffers.emplace_back();
    own.append_regions(row, buffer);
    if (!client::can_receive_into(call, buffer)) return false;
    reads.push_back({row, {{.key = own.keys()[row], .room = own.bytes(row)}, buffer}});
    return true;
  });
  if (reads.empty()) return {};
  TIFFIN_TRY(client::read_remotely(call, lookup, reads));
  for (const auto& [row, want] : reads) {
    if (want.size == own.bytes(row)) loaded[own.position(row)] = true;
  }
  return {};
}

// A GPU is given one batch at a time, so that it copies while the next one is planned.
Status copy_blocks(Call& call, const OwnMoves& own, std::span<const client::Staged> blocks,
                   client::Direction direction) {
  constexpr std::uint64_t kFirstPlanBytes = 2 * kMiB;
  const std::uint64_t largest_plan =
      call.device() != nullptr ? call.host_access().settings.batch_bytes : UINT64_MAX;
  std::uint64_t plan_bytes = call.device() != nullptr ? kFirstPlanBytes : largest_plan;
  Copier copier(call, direction);
  kernels::CopyPlan plan;
  std::vector<Target> regions;
  for (const client::Staged& block : blocks) {
    if (plan.bytes() > 0 && plan.bytes() + block.bytes.size() > plan_bytes) {
      TIFFIN_TRY(copier.start(plan));
      plan.clear();
      plan_bytes = std::min(2 * plan_bytes, largest_plan);
    }
    regions.clear();
    own.append_regions(block.position, regions);
    plan.scatter(block.bytes, regions);
  }
  TIFFIN_TRY(copier.start(plan));
  return copier.finish();
}

// All the blocks are held in memory.
Status copy_by_layer(Call& call, const OwnMoves& own, const Lookup& lookup,
                     LayerProgress::State& progress) {
  std::map<std::uint32_t, kernels::CopyPlan> plans;
  std::vector<Target> regions;
  for (std::size_t row = 0; row < own.size(); ++row) {
    const Move& move = own.move(row);
    const std::vector<std::uint32_t>& numbers = own.pages().layout.groups()[move.group].layers;
    const std::uint64_t page_bytes = own.bytes(row) / numbers.size();
    for (std::size_t at = 0; at < numbers.size(); ++at) {
      regions.clear();
      own.pages().groups[move.group].layers[at].append_regions(move.page, regions);
      plans[numbers[at]].scatter(lookup.bytes(row).subspan(at * page_bytes, page_bytes), regions);
    }
  }
  Copier copier(call, client::Direction::kToDevice);
  copier.ignore_deadline();
  Status copied;
  for (auto next = plans.begin(); next != plans.end() && copied.ok(); ++next) {
    progress.reach(next->first, copied);
    copied = copier.start(next->second);
    const Status finished = copier.finish();
    if (copied.ok()) copied = finished;
  }
  progress.reach(UINT64_MAX, copied);
  return copied;
}

Result<std::vector<bool>> fill_pages(Call& call, const OwnMoves& own, Lookup& lookup,
                                     LayerProgress::State* by_layer) {
  std::vector<std::size_t> wanted;
  std::uint64_t disk_bytes = 0;
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row].size == own.bytes(row)) wanted.push_back(row);
    disk_bytes += lookup[row].is_on_disk() ? lookup[row].size : 0;
  }

  std::vector<bool> loaded = own.nothing_done();
  const auto copy_from = [&](client::Direction direction, std::span<const client::Staged> blocks) {
    for (const client::Staged& block : blocks) loaded[own.position(block.position)] = true;
    return copy_blocks(call, own, blocks, direction);
  };
  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    std::vector<client::Staged> blocks;
    for (const std::size_t row : ready) blocks.push_back({row, lookup.bytes(row)});
    TIFFIN_TRY(copy_from(client::Direction::kToDevice, blocks));
    for (const std::size_t row : ready) lookup.release(row);
    return {};
  };
  TIFFIN_TRY(load_remotely(call, own, lookup, wanted, loaded));
  // Holding too much that must first come from disk would leave no room to read it into.
  if (by_layer == nullptr || wanted.size() < own.size() ||
      disk_bytes > call.connection().capacity() / 4 ||
      (disk_bytes > 0 && call.connection().reads_disk_directly())) {
    TIFFIN_TRY(client::fetch_directly(
        call, lookup, wanted, std::bind_front(copy_from, client::Direction::kWithinDevice)));
    TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), copy));
    return loaded;
  }
  TIFFIN_TRY(client::fetch(call, lookup, wanted, [](auto /*ready*/) { return Status(); }));
  if (std::erase_if(wanted, [&](std::size_t row) { return !lookup[row]; }) > 0) {
    TIFFIN_TRY(copy(wanted));
    return loaded;
  }
  TIFFIN_TRY(copy_by_layer(call, own, lookup, *by_layer));
  return std::vector<bool>(loaded.size(), true);
}

// Describes blocks to a BatchWriter, a window at a time.
class BlockWindow {
 public:
  explicit BlockWindow(const OwnMoves& own) : own_(own) {}

  std::uint64_t bytes() const { return bytes_; }

  void add(std::size_t row) {
    const std::size_t first = regions_.size();
    own_.append_regions(row, regions_);
    blocks_.push_back({row, first, regions_.size() - first, own_.parent(row)});
    bytes_ += own_.bytes(row);
  }

  Status write_to(client::BatchWriter& writer) {
    std::vector<PutItem> items;
    for (const Block& block : blocks_) {
      items.push_back(
          {own_.keys()[block.row], std::span(regions_).subspan(block.first_region, block.regions)});
      if (block.parent) items.back().parent = {block.parent->data(), block.parent->size()};
    }
    Status added = writer.add(items);
    blocks_.clear();
    regions_.clear();
    bytes_ = 0;
    return added;
  }

 private:
  struct Block {
    std::size_t row;
    std::size_t first_region;
    std::size_t regions;
    std::optional<Digest> parent;
  };

  const OwnMoves& own_;
  std::vector<Block> blocks_;
  std::vector<Source> regions_;
  std::uint64_t bytes_ = 0;
};

Result<Moved> store_missing(Call& call, const Pages::State& pages, std::span<const Move> moves,
                            const PutOptions& options) {
  const OwnMoves own(pages, moves);
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(own.keys()));
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row]) lookup.report_use(row);
  }

  TIFFIN_LET(request, client::empty_request(call, options));
  client::BatchWriter writer(call, std::move(request));
  BlockWindow window(own);
  std::unordered_map<std::string_view, std::size_t> item_of_key;
  std::vector<std::size_t> item_of_row(own.size());
  std::vector<std::size_t> row_of_item;
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row]) continue;
    const auto [entry, is_new] = item_of_key.emplace(own.keys()[row], row_of_item.size());
    item_of_row[row] = entry->second;
    if (!is_new) continue;
    row_of_item.push_back(row);
    window.add(row);
    if (window.bytes() >= writer.window_bytes()) TIFFIN_TRY(window.write_to(writer));
  }
  TIFFIN_TRY(window.write_to(writer));
  TIFFIN_LET(results, writer.finish());

  Moved moved{std::vector<bool>(moves.size(), true)};
  for (std::size_t row = 0; row < own.size(); ++row) {
    if (lookup[row]) continue;
    const std::size_t item = item_of_row[row];
    const Result<bool>& result = results[item];
    if (!result.ok() && result.error().code != Code::kStoreFull) return result.error();
    moved.done[own.position(row)] = result.ok();
    if (result.ok() && *result && row_of_item[item] == row) moved.bytes += own.bytes(row);
  }
  return moved;
}

}  // namespace

Status check_writable(bool writable) {
  if (writable) return {};
  return invalid("a tensor is read-only or overlaps itself; load into writable tensors");
}

Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction) {
  if (direction == Direction::kLoad) TIFFIN_TRY(check_writable(pages.writable));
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

Result<Call> begin_transfer(const Client& client, const std::optional<Gpu>& gpu,
                            CallOptions options) {
  if (!options.gpu) options.gpu = gpu;
  if (options.gpu && (!gpu || options.gpu->ordinal() != gpu->ordinal())) {
    return invalid("the call is for GPU {}, and the pages are elsewhere", options.gpu->ordinal());
  }
  return Call::begin(client, options);
}

Result<std::vector<bool>> load_moves(Call& call, const Pages::State& pages,
                                     std::span<const Move> moves, index::Tally& counts,
                                     LayerProgress::State* by_layer) {
  const OwnMoves own(pages, moves);
  Lookup lookup(call, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(own.keys()));
  TIFFIN_LET(loaded, fill_pages(call, own, lookup, by_layer));
  for (std::size_t row = 0; row < own.size(); ++row) {
    counts.add_key(loaded[own.position(row)] ? lookup.origin(row) : lookup.why_missed(row),
                   own.bytes(row));
  }
  return std::move(loaded);
}

Result<Moved> load_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const LoadOptions& options, const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kLoad));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, begin_transfer(scoped, pages.state().gpu, call));
  LayerProgress::State* const by_layer = options.by_layer ? &options.by_layer->state() : nullptr;
  index::Tally counts;
  TIFFIN_LET(loaded, begun.finish(Operation::kLoad,
                                  load_moves(begun, pages.state(), moves, counts, by_layer)));
  if (!options.leased) begun.connection().count_reads(counts);
  return Moved{std::move(loaded), counts.hit_bytes()};
}

Result<Moved> save_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const PutOptions& options, const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kSave));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, begin_transfer(scoped, pages.state().gpu, call));
  return begun.finish(Operation::kSave, store_missing(begun, pages.state(), moves, options));
}

}  // namespace tiffin::kv
