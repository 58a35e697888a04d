// A batch is served in parts, each a list of its rows.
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

using Rows = std::vector<std::size_t>;

// Where the memory of a batch is: the host's for certain, or wherever bare addresses point.
enum class Memory : std::uint8_t { kHost, kAnywhere };

inline Rows all_rows(std::size_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), std::size_t{0});
  return rows;
}

template <class T>
std::vector<T> pick(std::span<const T> all, const Rows& rows) {
  std::vector<T> some;
  some.reserve(rows.size());
  for (const std::size_t row : rows) some.push_back(all[row]);
  return some;
}

template <class Item>
std::vector<std::string_view> keys_of(std::span<const Item> items) {
  std::vector<std::string_view> keys;
  for (const Item& item : items) keys.push_back(item.key);
  return keys;
}

inline void fail_rows(const Rows& rows, std::int64_t code, Codes& codes) {
  for (const std::size_t row : rows) codes[row] = code;
}

template <class Region>
Result<int> device_of(std::span<const Region> pieces, Memory memory, Buffers::Finder& finder) {
  std::optional<int> device;
  for (const Region& piece : pieces) {
    if (piece.size() == 0 || memory == Memory::kHost) continue;
    if (piece.data == nullptr) return invalid("an address is 0; give that of allocated memory");
    const int here = finder.device_of(piece.data);
    if (device.value_or(here) != here)
      return invalid("the pieces of a value are on different devices; keep them on one");
    device = here;
  }
  return device.value_or(kHost);
}

// The rows by the device that their `pieces` are on, with the options that reach it. The others get
// their codes.
template <class Item, class Pieces>
std::vector<std::pair<CallOptions, Rows>> by_device(std::span<const Item> items,
                                                    Pieces Item::* pieces, Memory memory,
                                                    const Buffers& buffers, Codes& codes) {
  Buffers::Finder finder(buffers);
  std::map<int, Rows> rows_by_device;
  for (std::size_t row = 0; row < items.size(); ++row) {
    if (const Result<int> device = device_of(items[row].*pieces, memory, finder); device.ok()) {
      rows_by_device[*device].push_back(row);
    } else {
      codes[row] = code_of(device.error());
    }
  }
  std::vector<std::pair<CallOptions, Rows>> parts;
  for (auto& [device, rows] : rows_by_device) {
    if (device == kHost) {
      parts.emplace_back(CallOptions{}, std::move(rows));
    } else if (const Result<Gpu> gpu = Gpu::open(device); gpu.ok()) {
      parts.emplace_back(CallOptions{.gpu = *gpu}, std::move(rows));
    } else {
      code_of(gpu.error());
      fail_rows(rows, kTransferFailed, codes);
    }
  }
  return parts;
}

}  // namespace tiffin::mooncake
