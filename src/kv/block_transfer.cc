#include "kv/block_transfer.h"

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>

#include "client/batch_writer.h"
#include "client/direct_fetch.h"
#include "client/fetch.h"
#include "client/reserve.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Copier;
using client::Lookup;
using client::Operation;

// For a GPU, the copies are issued in batches, so that it copies one while the CPU plans the next.
// Each block is a key index and its bytes. With kToDevice the bytes are in host memory, and the
// pages may be on a GPU or a CPU. With kWithinDevice they are already in a buffer on the GPU.
Status copy_blocks(Call& call, const RankMoves& selected,
                   std::span<const client::StagedValue> blocks, client::Direction direction) {
  constexpr std::uint64_t kFirstPlanBytes = 2 * kMiB;
  const std::uint64_t largest_plan =
      call.device() != nullptr ? call.host_access().settings.batch_bytes : UINT64_MAX;
  std::uint64_t plan_bytes = call.device() != nullptr ? kFirstPlanBytes : largest_plan;
  Copier copier(call, direction);
  kernels::CopyPlan plan;
  std::vector<Target> regions;
  for (const client::StagedValue& block : blocks) {
    if (plan.bytes() > 0 && plan.bytes() + block.bytes.size() > plan_bytes) {
      TIFFIN_TRY(copier.start(plan));
      plan.clear();
      plan_bytes = std::min(2 * plan_bytes, largest_plan);
    }
    regions.clear();
    selected.append_regions(block.key_index, regions);
    plan.scatter(block.bytes, regions);
  }
  TIFFIN_TRY(copier.start(plan));
  return copier.finish();
}

// Copies the blocks one layer at a time. All of them must be in memory and referenced by `lookup`.
Status copy_by_layer(Call& call, const RankMoves& selected, const Lookup& lookup,
                     LayerProgress::State& progress) {
  std::map<std::uint32_t, kernels::CopyPlan> plans;
  std::vector<Target> regions;
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    const Move& move = selected.move(key_index);
    const std::vector<std::uint32_t>& numbers = selected.pages().layout.groups()[move.group].layers;
    const std::uint64_t page_bytes = selected.bytes(key_index) / numbers.size();
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      regions.clear();
      selected.pages().groups[move.group].layers[i].append_regions(move.page, regions);
      plans[numbers[i]].scatter(lookup.bytes(key_index).subspan(i * page_bytes, page_bytes),
                                regions);
    }
  }
  Copier copier(call, client::Direction::kToDevice);
  copier.ignore_deadline();
  Status copied;
  for (auto next = plans.begin(); next != plans.end() && copied.ok(); ++next) {
    // Announces that the layers before this one are loaded. The first call sets is_assured().
    progress.advance_to(next->first, copied);
    copied = copier.start(next->second);
    const Status finished = copier.finish();
    if (copied.ok()) copied = finished;
  }
  progress.advance_to(UINT64_MAX, copied);
  return copied;
}

Result<std::vector<bool>> fill_pages(Call& call, const RankMoves& selected, Lookup& lookup,
                                     RemoteLoad& remote, LayerProgress::State* by_layer) {
  std::vector<std::size_t> wanted;
  std::uint64_t disk_bytes = 0;
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index].size == selected.bytes(key_index)) wanted.push_back(key_index);
    disk_bytes += lookup[key_index].is_on_disk() ? lookup[key_index].size : 0;
  }

  std::vector<bool> loaded = selected.initial_done_flags();
  const auto copy_from = [&](client::Direction direction,
                             std::span<const client::StagedValue> blocks) {
    for (const client::StagedValue& block : blocks)
      loaded[selected.position(block.key_index)] = true;
    return copy_blocks(call, selected, blocks, direction);
  };
  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    std::vector<client::StagedValue> blocks;
    for (const std::size_t key_index : ready)
      blocks.push_back({key_index, lookup.bytes(key_index)});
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
  if (std::erase_if(wanted, [&](std::size_t key_index) { return !lookup[key_index]; }) > 0) {
    TIFFIN_TRY(copy(wanted));
    return loaded;
  }
  TIFFIN_TRY(copy_by_layer(call, selected, lookup, *by_layer));
  return std::vector<bool>(loaded.size(), true);
}

// Collects blocks, and passes them to a BatchWriter one write window at a time. A write window is
// the batch that the writer reserves, fills and commits together; it is unrelated to attention.
class BlockWindow {
 public:
  explicit BlockWindow(const RankMoves& selected) : selected_(selected) {}

  std::uint64_t bytes() const { return bytes_; }

  void add(std::size_t key_index) {
    const std::size_t first = regions_.size();
    selected_.append_regions(key_index, regions_);
    blocks_.push_back({key_index, first, regions_.size() - first, selected_.parent(key_index)});
    bytes_ += selected_.bytes(key_index);
  }

  Status write_to(client::BatchWriter& writer) {
    std::vector<PutItem> items;
    for (const Block& block : blocks_) {
      items.push_back({selected_.keys()[block.key_index],
                       std::span(regions_).subspan(block.first_region, block.regions)});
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
    std::size_t key_index;
    std::size_t first_region;
    std::size_t regions;
    std::optional<Digest> parent;
  };

  const RankMoves& selected_;
  std::vector<Block> blocks_;
  std::vector<Source> regions_;
  std::uint64_t bytes_ = 0;
};

Result<Moved> store_missing(Call& call, const Pages::State& pages, std::span<const Move> moves,
                            const PutOptions& options) {
  const RankMoves selected(pages, moves);
  Lookup lookup(call, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(selected.keys()));
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) lookup.report_use(key_index);
  }

  // A Reserve message with the put's options and no items. The writer adds each window's items.
  TIFFIN_LET(request, client::empty_request(call, options));
  client::BatchWriter writer(call, std::move(request));
  BlockWindow window(selected);
  std::unordered_map<std::string_view, std::size_t> item_of_key;
  std::vector<std::size_t> item_of_index(selected.size());
  std::vector<std::size_t> index_of_item;
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) continue;
    const auto [entry, is_new] =
        item_of_key.emplace(selected.keys()[key_index], index_of_item.size());
    item_of_index[key_index] = entry->second;
    if (!is_new) continue;
    index_of_item.push_back(key_index);
    window.add(key_index);
    if (window.bytes() >= writer.window_bytes()) TIFFIN_TRY(window.write_to(writer));
  }
  TIFFIN_TRY(window.write_to(writer));
  TIFFIN_LET(results, writer.finish());

  Moved moved{std::vector<bool>(moves.size(), true)};
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    if (lookup[key_index]) continue;
    const std::size_t item = item_of_index[key_index];
    const Result<bool>& result = results[item];
    if (!result.ok() && result.error().code != Code::kStoreFull) return result.error();
    moved.done[selected.position(key_index)] = result.ok();
    if (result.ok() && *result && index_of_item[item] == key_index)
      moved.bytes += selected.bytes(key_index);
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
    return invalid("{} blocks exceed the limit of {}; split the transfer", moves.size(),
                   kMaxBatchKeys);
  }
  const std::vector<Group>& groups = pages.layout.groups();
  std::vector<std::vector<bool>> filled(groups.size());
  for (const Move& move : moves) {
    if (move.group >= groups.size()) {
      return invalid("the layout has no group {}; plan with the pages' layout", move.group);
    }
    const Pages::State::GroupMemory& part = pages.groups[move.group];
    if (!part.is_on_rank()) continue;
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
                                     std::span<const Move> moves, const LoadHints& hints,
                                     shm::ReadCounters& counts, LayerProgress::State* by_layer) {
  const RankMoves selected(pages, moves);
  Lookup lookup(call, Lookup::Mode::kReference);
  RemoteLoad remote(call, selected, lookup);
  TIFFIN_TRY(remote.look_up(hints));
  TIFFIN_LET(loaded, fill_pages(call, selected, lookup, remote, by_layer));
  for (std::size_t key_index = 0; key_index < selected.size(); ++key_index) {
    counts.add_key(loaded[selected.position(key_index)] ? lookup.hit_source(key_index)
                                                        : lookup.miss_reason(key_index),
                   selected.bytes(key_index));
  }
  return std::move(loaded);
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

Result<Moved> save_blocks(const Client& client, const Pages& pages, std::span<const Move> moves,
                          const PutOptions& options, const CallOptions& call) {
  TIFFIN_TRY(check_moves(pages.state(), moves, Direction::kSave));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, begin_transfer(scoped, pages.state().gpu, call));
  return active_call.finish(Operation::kSave,
                            store_missing(active_call, pages.state(), moves, options));
}

}  // namespace tiffin::kv
