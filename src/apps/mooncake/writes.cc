#include <algorithm>

#include "apps/mooncake/store.h"
#include "util/key.h"
#include "util/sizes.h"

namespace tiffin::mooncake {
namespace {

std::uint64_t size_of(const PutItem& item) {
  std::uint64_t size = 0;
  for (const Source& piece : item.value) size += piece.size();
  return size;
}

Error fits_nowhere(const PutItem& item, const Pool& pool) {
  return fail(Code::kStoreFull,
              "'{}' has {} and the largest segment {}; raise a client's global_segment_size",
              printable(item.key), format_size(size_of(item)), format_size(pool.largest_segment()));
}

}  // namespace

Codes Store::put(std::span<const PutItem> items, const Config& config, Write write, Memory memory) {
  const Result<PutOptions> options = config.to_options(items.size(), settings_.soft_pins);
  if (!options.ok()) return Codes(items.size(), code_of(options.error()));

  Codes codes(items.size());
  for (auto& [call, rows] : by_device(items, &PutItem::value, memory, buffers_, codes)) {
    std::erase_if(rows, [&](std::size_t row) {
      Status valid = check_key(items[row].key);
      if (size_of(items[row]) == 0) valid = invalid("a value is empty; store at least 1 byte");
      return !valid.ok() && (codes[row] = code_of(valid.error()), true);
    });
    if (rows.empty()) continue;
    if (write == Write::kPut) {
      put_rows(items, rows, config, {}, *options, call, codes);
    } else {
      upsert_rows(items, rows, config, *options, call, codes);
    }
  }
  return codes;
}

// A key keeps its node, and so its lease; its number of copies; a hard pin; and a soft one unless
// the config says otherwise.
void Store::upsert_rows(std::span<const PutItem> items, const Rows& rows, const Config& config,
                        PutOptions options, const CallOptions& call, Codes& codes) {
  const Batch<std::vector<CopyInfo>> found = locate(pick<std::string_view>(keys_of(items), rows));
  if (!found.ok()) return fail_rows(rows, code_of(found.error()), codes);
  std::map<std::tuple<std::string, Pin, unsigned>, Rows> parts;
  for (std::size_t at = 0; at < rows.size(); ++at) {
    const std::vector<CopyInfo>& copies = *(*found)[at];
    const CopyInfo had = copies.empty() ? CopyInfo() : copies[0];
    const bool stays = had.pin == Pin::kHard || config.soft_pin_action == SoftPinAction::kPreserve;
    const Pin pin = stays ? std::max(had.pin, options.pin) : options.pin;
    const auto replicas = std::clamp<std::size_t>(copies.size(), options.replicas, kMaxReplicas);
    parts[{had.node, pin, static_cast<unsigned>(replicas)}].push_back(rows[at]);
  }
  options.overwrite = true;
  for (const auto& [kept, some] : parts) {
    std::string holder;
    std::tie(holder, options.pin, options.replicas) = kept;
    put_rows(items, some, config, holder, options, call, codes);
  }
}

void Store::put_rows(std::span<const PutItem> items, const Rows& rows, const Config& config,
                     std::string_view holder, PutOptions options, const CallOptions& call,
                     Codes& codes) {
  const auto size_at = [&](std::size_t row) { return size_of(items[row]); };
  // What is asked for may be in a segment that has only just joined.
  Result<std::shared_ptr<const Pool>> pool = segments().current();
  if (pool.ok() &&
      ((*pool)->node_count < options.replicas ||
       (*pool)->largest_segment() < footprint(size_at(std::ranges::max(rows, {}, size_at))) ||
       !std::ranges::all_of(config.preferred(), std::bind_front(&Pool::has, *pool)))) {
    if (auto fresh = segments().fresh(); fresh.ok()) pool = std::move(fresh);
  }
  if (!pool.ok()) return fail_rows(rows, code_of(pool.error()), codes);

  Rows fitting;
  std::uint64_t bytes = 0;
  std::uint64_t largest = 0;
  const std::uint64_t limit = (*pool)->largest_segment();
  for (const std::size_t row : rows) {
    if (footprint(size_at(row)) > limit) {
      codes[row] = code_of(fits_nowhere(items[row], **pool));
      continue;
    }
    fitting.push_back(row);
    bytes += footprint(size_at(row));
    largest = std::max(largest, size_at(row));
  }
  options.replicas =
      static_cast<unsigned>(std::min<std::size_t>(options.replicas, (*pool)->node_count));
  const auto put = [&](const Client& client) -> Status {
    Batch<bool> stored = client.put_many(pick(items, fitting), options, call);
    // Further copies are made if they can be.
    if (!stored.ok() && std::exchange(options.replicas, 1) > 1)
      stored = client.put_many(pick(items, fitting), options, call);
    TIFFIN_TRY(stored);
    for (std::size_t at = 0; at < fitting.size(); ++at) {
      const Result<bool>& one = (*stored)[at];
      codes[fitting[at]] = one.ok() ? 0 : code_of(one.error());
      if (one.ok() && *one) written_.add(items[fitting[at]].key);
    }
    return {};
  };
  // A node moves hard pins away to make room, but not leased keys. So others may have room.
  std::vector<std::uint64_t> asked;
  std::uint64_t first = 0;
  const auto order = [&](const Pool& now) {
    std::vector<Segment*> chosen = now.choose(config, holder, bytes, largest);
    std::erase_if(chosen, [&](const Segment* segment) {
      return std::ranges::count(asked, segment->member().incarnation) > 0;
    });
    if (!chosen.empty()) first = chosen.front()->member().incarnation;
    return chosen;
  };
  for (std::size_t tried = 0; tried < kMostTried && !fitting.empty(); ++tried) {
    const Result<bool> ran = through_any(put, order);
    if (!ran.ok() || !*ran) {
      fail_rows(fitting, ran.ok() ? kNoRoom : code_of(ran.error()), codes);
      break;
    }
    asked.push_back(first);
    std::erase_if(fitting, [&](std::size_t row) { return codes[row] != kNoRoom; });
  }
  if (!options.overwrite) excuse_duplicates(items, rows, codes);
}

// A put of a key that has a value succeeds, with or without room.
void Store::excuse_duplicates(std::span<const PutItem> items, Rows rows, Codes& codes) {
  std::erase_if(rows, [&](std::size_t row) { return codes[row] != kNoRoom; });
  if (rows.empty()) return;
  const Batch<std::vector<CopyInfo>> found = locate(pick<std::string_view>(keys_of(items), rows));
  for (std::size_t at = 0; at < rows.size() && found.ok(); ++at) {
    if (!(*found)[at]->empty()) codes[rows[at]] = 0;
  }
}

}  // namespace tiffin::mooncake
