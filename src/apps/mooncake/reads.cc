#include <algorithm>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {

Codes Store::get(std::span<const GetItem> items, Memory memory) {
  Codes codes(items.size());
  const std::vector<std::string_view> keys = keys_of(items);
  for (auto& part : by_device(items, &GetItem::buffer, memory, buffers_, codes)) {
    read(keys, std::move(part.second), codes,
         [&](const Client& client, const Rows& rows) -> Status {
           TIFFIN_LET(lengths, client.get_many_into(pick(items, rows), LeaseId::kNone, part.first));
           for (std::size_t at = 0; at < rows.size(); ++at) {
             const auto& length = lengths[at];
             codes[rows[at]] = !length.ok() ? code_of(length.error())
                               : *length    ? static_cast<std::int64_t>(length->value())
                                            : kNotFound;
           }
           return {};
         });
  }
  return codes;
}

Codes Store::sizes(Keys keys) {
  Codes codes(keys.size());
  read(keys, all_rows(keys.size()), codes, [&](const Client& client, const Rows& rows) -> Status {
    TIFFIN_LET(sizes, client.size_many(pick(keys, rows)));
    for (std::size_t at = 0; at < rows.size(); ++at)
      codes[rows[at]] = *sizes[at] > 0 ? static_cast<std::int64_t>(*sizes[at]) : kNotFound;
    return {};
  });
  return codes;
}

std::vector<std::optional<View>> Store::views(Keys keys) {
  std::vector<std::optional<View>> views(keys.size());
  Codes codes(keys.size());
  read(keys, all_rows(keys.size()), codes, [&](const Client& client, const Rows& rows) -> Status {
    TIFFIN_LET(found, client.view_many(pick(keys, rows)));
    for (std::size_t at = 0; at < rows.size(); ++at) views[rows[at]] = *std::move(found[at]);
    return {};
  });
  return views;
}

// The size comes first, so that a value from afar goes straight to its place.
std::vector<Staged> Store::stage(Keys keys) {
  constexpr int kTries = 4;  // An upsert may enlarge a value in between.
  std::vector<Staged> staged(keys.size());
  Rows rows = all_rows(keys.size());
  for (int tried = 0; tried < kTries && !rows.empty(); ++tried) {
    const Codes found = sizes(pick(keys, rows));
    std::vector<Target> targets;
    targets.reserve(rows.size());
    std::vector<GetItem> items;
    Rows placed;
    for (std::size_t at = 0; at < rows.size(); ++at) {
      if (found[at] < 0) continue;
      Result<Staged> place = staging_->take(static_cast<std::uint64_t>(found[at]));
      if (!place.ok() && code_of(place.error()) < 0) continue;
      targets.push_back({place->memory.get(), place->size});
      items.push_back({keys[rows[at]], {&targets.back(), 1}});
      staged[placed.emplace_back(rows[at])] = *std::move(place);
    }
    const Codes lengths = get(items, Memory::kHost);
    rows.clear();
    for (std::size_t at = 0; at < placed.size(); ++at) {
      Staged& value = staged[placed[at]];
      value = lengths[at] > 0 ? Staged{value.memory, static_cast<std::uint64_t>(lengths[at])}
                              : Staged{};
      if (lengths[at] == kInvalid) rows.push_back(placed[at]);
    }
  }
  return staged;
}

std::vector<std::vector<CopyInfo>> Store::copies(Keys keys) {
  std::vector<std::vector<CopyInfo>> copies(keys.size());
  sizes(keys);  // It is a lookup, and so leases them.
  Batch<std::vector<CopyInfo>> found = locate(keys);
  if (!found.ok()) return code_of(found.error()), copies;
  std::ranges::transform(*found, copies.begin(), [](auto& some) { return *std::move(some); });
  return copies;
}

}  // namespace tiffin::mooncake
