// Moves blocks between the store and an engine's pages.
#include <algorithm>
#include <numeric>

#include "client/fetch.h"
#include "client/leasing.h"
#include "client/writes.h"
#include "kv/block_list.h"
#include "kv/pages.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Lookup;

enum class Direction : std::uint8_t { kLoad, kSave };

Status check_table(const Group& group, std::span<const std::uint32_t> pages, std::size_t page_count,
                   Direction direction) {
  std::vector<bool> taken(direction == Direction::kLoad ? page_count : 0);
  for (const std::uint32_t page : pages) {
    if (page >= page_count) {
      return invalid("group '{}' has {} pages, and its table names page {}", printable(group.name),
                     page_count, page);
    }
    if (direction == Direction::kSave) continue;
    if (taken[page]) {
      return invalid("group '{}' would load two blocks into page {}; give each its own",
                     printable(group.name), page);
    }
    taken[page] = true;
  }
  return {};
}

// Returns the token at which the transfer stops.
Result<std::uint64_t> check(const Prompt& prompt, const Pages::State& pages,
                            const Transfer& transfer, Direction direction) {
  const Layout& layout = prompt.layout();
  if (pages.layout != layout.digest()) {
    return invalid("the prompt and the pages are of different layouts; make both from one");
  }
  if (direction == Direction::kLoad && !pages.writable) {
    return invalid("a tensor is read-only or overlaps itself; load into writable tensors");
  }
  std::uint64_t stop = transfer.stop.value_or(prompt.tokens());
  if (transfer.start % layout.alignment() != 0 || transfer.start > stop || stop > prompt.tokens()) {
    return invalid(
        "tokens {} to {} cannot be moved: start at a multiple of {}, and stop within the "
        "prompt's {}",
        transfer.start, stop, layout.alignment(), prompt.tokens());
  }
  if (direction == Direction::kLoad) stop -= stop % layout.alignment();
  if (transfer.page_tables.size() != layout.groups().size()) {
    return invalid("{} page tables were given and the layout has {} groups; give one for each",
                   transfer.page_tables.size(), layout.groups().size());
  }
  std::uint64_t blocks = 0;
  for (std::size_t number = 0; number < layout.groups().size(); ++number) {
    const Group& group = layout.groups()[number];
    const std::span table(transfer.page_tables[number]);
    const std::size_t first = transfer.start / group.block_tokens;
    const std::size_t end = stop / group.block_tokens;
    if (table.size() < end) {
      return invalid(
          "the page table of group '{}' has {} entries, and {} tokens need {}; extend "
          "it, or stop earlier",
          printable(group.name), table.size(), stop, end);
    }
    TIFFIN_TRY(check_table(group, table.subspan(first, end - first),
                           pages.groups[number].page_count, direction));
    blocks += end - first;
  }
  if (blocks > kMaxBatchKeys) {
    return invalid("{} blocks exceed the limit of {}; move them in parts", blocks, kMaxBatchKeys);
  }
  return stop;
}

std::vector<Strand> own_strands(const Pages::State& pages) {
  std::vector<Strand> strands;
  for (const Pages::State::Part& part : pages.groups)
    strands.push_back({strands.size(), part.shard});
  return strands;
}

template <class Byte>
void append_block(const BlockList& blocks, std::size_t at, const Pages& pages,
                  const Transfer& transfer, std::vector<BasicRegion<Byte>>& regions) {
  const std::size_t group = blocks.group(at);
  pages.state().groups[group].append_regions(transfer.page_tables[group][blocks.number(at)],
                                             regions);
}

}  // namespace

Result<std::uint64_t> load(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, LeaseId lease, const CallOptions& call) {
  TIFFIN_LET(stop, check(prompt, pages.state(), transfer, Direction::kLoad));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  const BlockList blocks(prompt, own_strands(pages.state()), transfer.start, stop);
  Lookup lookup(begun, Lookup::Mode::kHold);
  TIFFIN_TRY(lookup.run(blocks.keys()));

  std::vector<std::uint64_t> block_bytes;
  for (std::size_t group = 0; group < prompt.layout().groups().size(); ++group) {
    block_bytes.push_back(prompt.layout().block_bytes(group));
  }
  const BlockList::Prefix prefix = blocks.longest_prefix(
      [&](std::size_t at) { return lookup[at].size == block_bytes[blocks.group(at)]; });

  std::vector<std::size_t> wanted(prefix.blocks);
  std::iota(wanted.begin(), wanted.end(), 0);
  for (std::size_t at = prefix.blocks; at < blocks.size(); ++at) {
    if (lookup[at]) lookup.release(at);
  }

  std::vector<bool> loaded(blocks.size());
  index::ReadCounts counts;
  const auto copy = [&](std::span<const std::size_t> ready) -> Status {
    kernels::CopyPlan plan;
    std::vector<Target> regions;
    for (const std::size_t at : ready) {
      regions.clear();
      append_block(blocks, at, pages, transfer, regions);
      plan.scatter(lookup.bytes(at), regions);
      loaded[at] = true;
    }
    TIFFIN_TRY(begun.copy(plan));
    for (const std::size_t at : ready) lookup.release(at);
    counts.hit_bytes += plan.bytes();
    return {};
  };
  TIFFIN_TRY(client::fetch(begun, lookup, std::move(wanted), counts, copy));
  counts.misses = blocks.size() - counts.hits;
  client::finish_read(begun, lease, blocks.keys().first(prefix.blocks), counts);
  return blocks.longest_prefix([&](std::size_t at) { return loaded[at]; }).end_token;
}

Result<std::uint64_t> save(const Client& client, const Prompt& prompt, const Pages& pages,
                           const Transfer& transfer, const PutOptions& options,
                           const CallOptions& call) {
  TIFFIN_LET(stop, check(prompt, pages.state(), transfer, Direction::kSave));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  const BlockList blocks(prompt, own_strands(pages.state()), transfer.start, stop);
  Lookup lookup(begun, Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(blocks.keys()));

  std::vector<std::size_t> missing;
  std::vector<Source> regions;
  std::vector<std::size_t> region_starts{0};
  for (std::size_t at = 0; at < blocks.size(); ++at) {
    if (lookup[at]) {
      lookup.report_use(at);
      continue;
    }
    missing.push_back(at);
    append_block(blocks, at, pages, transfer, regions);
    region_starts.push_back(regions.size());
  }
  std::vector<PutItem> items;
  for (std::size_t row = 0; row < missing.size(); ++row) {
    items.push_back({blocks.keys()[missing[row]],
                     std::span(regions).subspan(region_starts[row],
                                                region_starts[row + 1] - region_starts[row]),
                     blocks.parent(missing[row])});
  }
  TIFFIN_LET(results, client::put_many(begun, items, options));

  const auto failed =
      std::ranges::find_if(results, [](const auto& result) { return !result.ok(); });
  if (failed != results.end() && failed->error().code != Code::kStoreFull) return failed->error();
  const std::size_t first_gap = failed != results.end()
                                    ? missing[static_cast<std::size_t>(failed - results.begin())]
                                    : blocks.size();
  return blocks.longest_prefix([&](std::size_t at) { return at < first_gap; }).end_token;
}

}  // namespace tiffin::kv
