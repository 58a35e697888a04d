#include "kv/block_transfer.h"

#include <algorithm>
#include <optional>

#include "client/direct_fetch.h"
#include "client/fetch.h"
#include "kv/block_scatter.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Lookup;
using client::Operation;

// Returns whether each key was loaded.
Result<std::vector<bool>> fill_pages(Call& call, const RankMoves& selected, Lookup& lookup,
                                     RemoteLoad& remote, LayerProgress::State* by_layer) {
  const auto has_object = [&](std::size_t key_index) {
    return lookup[key_index].size == selected.stored_bytes(key_index);
  };
  std::vector<std::size_t> wanted;
  std::uint64_t disk_bytes = 0;
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (has_object(key_index)) wanted.push_back(key_index);
    disk_bytes += lookup[key_index].is_on_disk() ? lookup[key_index].size : 0;
  }

  std::vector<bool> loaded(selected.size());
  const auto copy_from = [&](client::Direction direction,
                             std::span<const client::StagedValue> blocks) {
    for (const client::StagedValue& block : blocks) loaded[block.key_index] = true;
    return scatter_objects(call, selected, blocks, direction);
  };
  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    std::vector<client::StagedValue> blocks;
    for (const std::size_t key_index : ready) {
      // A replica that stands in for a value lost on disk could have any size.
      if (has_object(key_index)) blocks.push_back({key_index, lookup.bytes(key_index)});
    }
    TIFFIN_TRY(copy_from(client::Direction::kToDevice, blocks));
    for (const std::size_t key_index : ready) lookup.release(key_index);
    return {};
  };
  TIFFIN_TRY(remote.run(wanted, loaded, std::bind_front(copy_from, client::Direction::kToDevice)));
  // A load by layer references all of its blocks at once. Avoid that if much of the data is on
  // disk, since there might be no free memory left to read it into.
  if (by_layer == nullptr || wanted.size() < selected.size() ||
      disk_bytes > call.session().capacity() / 4 ||
      (disk_bytes > 0 && call.session().reads_disk_directly())) {
    // If GPUDirect Storage is enabled, this reads blocks from disk into a GPU buffer, and removes
    // them from `wanted`. fetch() then loads the rest through host memory.
    TIFFIN_TRY(client::fetch_directly(
        call, lookup, wanted, std::bind_front(copy_from, client::Direction::kWithinDevice)));
    TIFFIN_TRY(client::fetch(call, lookup, std::move(wanted), copy));
    return loaded;
  }
  TIFFIN_TRY(client::fetch(call, lookup, wanted, [](auto /*ready*/) { return Status(); }));
  if (std::erase_if(wanted, [&](std::size_t key_index) { return !has_object(key_index); }) > 0) {
    TIFFIN_TRY(copy(wanted));
    return loaded;
  }
  TIFFIN_TRY(scatter_by_layer(call, selected, lookup, *by_layer));
  return std::vector<bool>(loaded.size(), true);
}

}  // namespace

Status check_writable(bool writable) {
  if (writable) return {};
  return invalid("a tensor is read-only or overlaps itself; load into writable tensors");
}

Status check_moves(const Pages::State& pages, std::span<const Move> moves, Direction direction) {
  if (direction == Direction::kLoad) TIFFIN_TRY(check_writable(pages.writable));
  const std::vector<Group>& groups = pages.layout.groups();
  std::vector<std::vector<bool>> filled(groups.size());
  std::uint64_t keys = 0;
  for (const Move& move : moves) {
    if (move.group >= groups.size()) {
      return invalid("the layout has no group {}; plan with the pages' layout", move.group);
    }
    const Pages::State::GroupMemory& part = pages.groups[move.group];
    keys += part.shards;
    if (!part.is_on_rank()) continue;
    if (move.page >= part.page_count) {
      return invalid("group '{}' has {} pages, and its table names page {}",
                     printable(groups[move.group].name), part.page_count, move.page);
    }
    if (direction == Direction::kSave) continue;
    filled[move.group].resize(part.page_count * part.blocks_per_page);
    const std::uint64_t slot = part.slot_of(move.page, move.number);
    if (filled[move.group][slot]) {
      return invalid("group '{}' would load two blocks into page {}; give each its own",
                     printable(groups[move.group].name), move.page);
    }
    filled[move.group][slot] = true;
  }
  if (keys > kMaxBatchKeys)
    return invalid("{} blocks exceed the limit of {}; split the transfer", keys, kMaxBatchKeys);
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
                                     std::span<const Move> moves, const LoadHints& hints,
                                     shm::ReadCounters& counts, LayerProgress::State* by_layer) {
  const RankMoves selected = RankMoves::to_load(pages, moves, hints.locations.state());
  Lookup lookup(call, Lookup::Mode::kReference);
  RemoteLoad remote(call, selected, lookup);
  TIFFIN_TRY(remote.look_up(hints));
  TIFFIN_LET(loaded, fill_pages(call, selected, lookup, remote, by_layer));
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    counts.add_key(loaded[key_index] ? lookup.hit_source(key_index) : lookup.miss_reason(key_index),
                   selected.held_bytes(key_index));
  }
  return selected.done_by_move(loaded);
}

Result<Moved> load_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const LoadOptions& options, const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kLoad));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, begin_transfer(scoped, pages.state().gpu, call));
  LayerProgress::State* const by_layer = options.by_layer ? &options.by_layer->state() : nullptr;
  const LoadHints hints{options.locations, options.leased, /*is_planned=*/true};
  shm::ReadCounters counts;
  TIFFIN_LET(loaded,
             active_call.finish(Operation::kLoad, load_moves(active_call, pages.state(), moves,
                                                             hints, counts, by_layer)));
  // Taking the lease has already counted these hits.
  if (!options.leased) active_call.session().count_reads(counts);
  return Moved{std::move(loaded), counts.hit_bytes()};
}

}  // namespace tiffin::kv
