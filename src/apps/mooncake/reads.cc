// Implements Store's reads and lookups.
#include <algorithm>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {

Codes Store::get(std::span<const GetItem> items, MemoryLocation memory) {
  Codes codes(items.size());
  const std::vector<std::string_view> keys = keys_of(items);
  for (auto& part : group_by_device(items, &GetItem::buffer, memory, buffers_, codes)) {
    read(keys, std::move(part.second), codes,
         [&](const Client& client, const Indices& indices) -> Status {
           TIFFIN_LET(lengths, client.get_many_into(select_items(items, indices), LeaseId::kNone,
                                                    part.first));
           for (std::size_t i = 0; i < indices.size(); ++i) {
             const auto& length = lengths[i];
             codes[indices[i]] = !length.ok() ? report_error(length.error())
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
  read(keys, all_indices(keys.size()), codes,
       [&](const Client& client, const Indices& indices) -> Status {
         TIFFIN_LET(sizes, client.size_many(select_items(keys, indices)));
         for (std::size_t i = 0; i < indices.size(); ++i)
           codes[indices[i]] = *sizes[i] > 0 ? static_cast<std::int64_t>(*sizes[i]) : kNotFound;
         return {};
       });
  return codes;
}

std::vector<std::optional<View>> Store::views(Keys keys) {
  std::vector<std::optional<View>> views(keys.size());
  Codes codes(keys.size());
  read(keys, all_indices(keys.size()), codes,
       [&](const Client& client, const Indices& indices) -> Status {
         TIFFIN_LET(found, client.view_many(select_items(keys, indices)));
         for (std::size_t i = 0; i < indices.size(); ++i) views[indices[i]] = *std::move(found[i]);
         return {};
       });
  return views;
}

// Looks up the sizes first, so that a remote value is received directly into the local buffer.
std::vector<BufferHandle> Store::get_buffers(Keys keys) {
  constexpr int kTries = 4;  // An upsert may enlarge a value between the lookup and the read.
  std::vector<BufferHandle> handles(keys.size());
  Indices indices = all_indices(keys.size());
  for (int tried = 0; tried < kTries && !indices.empty(); ++tried) {
    const Codes found = sizes(select_items(keys, indices));
    std::vector<Target> targets;
    targets.reserve(indices.size());
    std::vector<GetItem> items;
    Indices allocated;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (found[i] < 0) continue;
      Result<BufferHandle> handle = local_buffer_->allocate(static_cast<std::uint64_t>(found[i]));
      if (!handle.ok() && report_error(handle.error()) < 0) continue;
      targets.push_back({handle->memory.get(), handle->size});
      items.push_back({keys[indices[i]], {&targets.back(), 1}});
      handles[allocated.emplace_back(indices[i])] = *std::move(handle);
    }
    const Codes lengths = get(items, MemoryLocation::kHost);
    indices.clear();
    for (std::size_t i = 0; i < allocated.size(); ++i) {
      BufferHandle& value = handles[allocated[i]];
      value = lengths[i] > 0 ? BufferHandle{value.memory, static_cast<std::uint64_t>(lengths[i])}
                             : BufferHandle{};
      if (lengths[i] == kInvalid) indices.push_back(allocated[i]);
    }
  }
  return handles;
}

std::vector<std::vector<CopyInfo>> Store::replicas(Keys keys) {
  std::vector<std::vector<CopyInfo>> replicas(keys.size());
  sizes(keys);  // In Mooncake this call is a lookup, so it must lease the keys.
  Batch<std::vector<CopyInfo>> found = locate(keys);
  if (!found.ok()) return report_error(found.error()), replicas;
  std::ranges::transform(*found, replicas.begin(), [](auto& result) { return *std::move(result); });
  return replicas;
}

}  // namespace tiffin::mooncake
