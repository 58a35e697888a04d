// Helpers that split a batch into parts. Each part is a list of indices into the batch.
#pragma once

#include <map>
#include <numeric>
#include <vector>

#include "apps/mooncake/buffers.h"
#include "apps/mooncake/codes.h"
#include "apps/mooncake/log.h"
#include "tiffin/client.h"
#include "util/errors.h"

namespace tiffin::mooncake {

using Indices = std::vector<std::size_t>;

// kHost: a batch's memory is known to be on the host. kAnywhere: it may also be on GPUs.
enum class MemoryLocation : std::uint8_t { kHost, kAnywhere };

inline Indices all_indices(std::size_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), std::size_t{0});
  return indices;
}

template <class T>
std::vector<T> select_items(std::span<const T> all, const Indices& indices) {
  std::vector<T> selected;
  selected.reserve(indices.size());
  for (const std::size_t index : indices) selected.push_back(all[index]);
  return selected;
}

template <class Item>
std::vector<std::string_view> keys_of(std::span<const Item> items) {
  std::vector<std::string_view> keys;
  for (const Item& item : items) keys.push_back(item.key);
  return keys;
}

inline void fail_all(const Indices& indices, std::int64_t code, Codes& codes) {
  for (const std::size_t index : indices) codes[index] = code;
}

template <class Region>
Result<int> device_of(std::span<const Region> pieces, MemoryLocation memory,
                      BufferRegistry::DeviceFinder& finder) {
  std::optional<int> device;
  for (const Region& piece : pieces) {
    if (piece.size() == 0 || memory == MemoryLocation::kHost) continue;
    if (piece.data == nullptr) return invalid("an address is 0; give that of allocated memory");
    const int piece_device = finder.device_of(piece.data);
    if (device.value_or(piece_device) != piece_device)
      return invalid("the pieces of a value are on different devices; keep them on one");
    device = piece_device;
  }
  return device.value_or(kHost);
}

// Groups the items' indices by the device that their `pieces` are on, each group with the options
// for that device. An item with no usable device gets its error in `codes` instead.
template <class Item, class Pieces>
std::vector<std::pair<CallOptions, Indices>> group_by_device(std::span<const Item> items,
                                                             Pieces Item::* pieces,
                                                             MemoryLocation memory,
                                                             const BufferRegistry& buffers,
                                                             Codes& codes) {
  BufferRegistry::DeviceFinder finder(buffers);
  std::map<int, Indices> indices_by_device;
  for (std::size_t index = 0; index < items.size(); ++index) {
    if (const Result<int> device = device_of(items[index].*pieces, memory, finder); device.ok()) {
      indices_by_device[*device].push_back(index);
    } else {
      codes[index] = report_error(device.error());
    }
  }
  std::vector<std::pair<CallOptions, Indices>> parts;
  for (auto& [device, indices] : indices_by_device) {
    if (device == kHost) {
      parts.emplace_back(CallOptions{}, std::move(indices));
    } else if (const Result<Gpu> gpu = Gpu::open(device); gpu.ok()) {
      parts.emplace_back(CallOptions{.gpu = *gpu}, std::move(indices));
    } else {
      report_error(gpu.error());
      fail_all(indices, kTransferFailed, codes);
    }
  }
  return parts;
}

}  // namespace tiffin::mooncake
