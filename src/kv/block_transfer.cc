#include "kv/block_transfer.h"

#include <algorithm>
#include <optional>

#include "client/direct_fetch.h"
#include "client/fetch.h"
#include "client/object_store_reads.h"
#include "kv/block_scatter.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Lookup;
using client::LookupResult;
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

// Returns where each key was loaded from, or why it was not.
Result<std::vector<LookupResult>> load_stored(Call& call, const RankMoves& selected,
                                              const LoadHints& hints,
                                              LayerProgress::State* by_layer) {
  Lookup lookup(call, Lookup::Mode::kReference);
  RemoteLoad remote(call, selected, lookup);
  TIFFIN_TRY(remote.look_up(hints));
  TIFFIN_LET(loaded, fill_pages(call, selected, lookup, remote, by_layer));
  std::vector<LookupResult> results(selected.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index)
    results[key_index] =
        loaded[key_index] ? lookup.hit_source(key_index) : lookup.miss_reason(key_index);
  return results;
}

// The moves of a load that lack some of their objects.
struct IncompleteMoves {
  std::vector<Move> moves;
  std::vector<std::size_t> key_indices;  // Of all their objects.
  std::vector<Digest> missing_keys;
  std::uint64_t missing_bytes = 0;
};

// Returns the incomplete moves from key `next` on, up to a size, and advances `next`.
IncompleteMoves take_incomplete(const RankMoves& selected, std::span<const LookupResult> results,
                                std::size_t& next, std::uint64_t max_bytes) {
  IncompleteMoves taken;
  while (next < selected.size() && taken.missing_bytes < max_bytes) {
    const std::size_t first = next;
    const std::size_t missing_before = taken.missing_keys.size();
    for (; next < selected.size() && &selected.move(next) == &selected.move(first); ++next) {
      if (shm::is_hit(results[next])) continue;
      taken.missing_keys.push_back(selected.digest(next));
      taken.missing_bytes += selected.stored_bytes(next);
    }
    if (taken.missing_keys.size() == missing_before) continue;
    taken.moves.push_back(selected.move(first));
    for (std::size_t key_index = first; key_index < next; ++key_index)
      taken.key_indices.push_back(key_index);
  }
  return taken;
}

// Copies each window of the missing blocks as it arrives, while the node reads the later ones.
Status load_from_object_store(Call& call, const RankMoves& selected, const LoadHints& hints,
                              std::span<LookupResult> results) {
  constexpr std::uint64_t kWindowBytes = 32 * kMiB;
  std::size_t next = 0;
  const std::vector<Digest> all = take_incomplete(selected, results, next, UINT64_MAX).missing_keys;
  TIFFIN_LET(is_started, client::start_object_store_load(call, all, std::chrono::hours(1)));
  next = 0;
  for (bool goes_on = is_started; goes_on;) {
    const IncompleteMoves window = take_incomplete(selected, results, next, kWindowBytes);
    if (window.moves.empty()) break;
    TIFFIN_LET(has_ended,
               client::await_object_store_load(call, window.missing_keys, window.missing_bytes));
    const RankMoves again =
        RankMoves::to_load(selected.pages(), window.moves, hints.locations.state());
    TIFFIN_LET(arrived, load_stored(call, again, hints, nullptr));
    goes_on = false;
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      LookupResult& result = results[window.key_indices[i]];
      const bool is_new = shm::is_hit(arrived[i]) && !shm::is_hit(result);
      if (is_new) result = LookupResult::kObjectStore;
      // A second read that failed may have written a part of the page.
      if (!shm::is_hit(arrived[i])) result = arrived[i];
      goes_on = goes_on || (is_new && has_ended);
    }
  }
  return {};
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
  TIFFIN_LET(results, load_stored(call, selected, hints, by_layer));
  if (call.session().has_object_store())
    TIFFIN_TRY(load_from_object_store(call, selected, hints, results));
  std::vector<bool> loaded(selected.size());
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    loaded[key_index] = shm::is_hit(results[key_index]);
    if (loaded[key_index] && !hints.from_object_store.empty() &&
        std::ranges::binary_search(hints.from_object_store, selected.id(key_index))) {
      results[key_index] = LookupResult::kObjectStore;
    }
    counts.add_key(results[key_index], selected.held_bytes(key_index));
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
  if (!options.leased) active_call.count_reads(counts);
  return Moved{std::move(loaded), counts.hit_bytes()};
}

}  // namespace tiffin::kv
