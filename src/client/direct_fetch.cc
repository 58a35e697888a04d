#include "client/direct_fetch.h"

#include <algorithm>

namespace tiffin::client {
namespace {

using gpu::DirectReader;

constexpr std::uint64_t kPageBytes = 4096;
// Smaller values may share a disk page, and gain nothing from a direct read.
constexpr std::uint64_t kMinDirectReadBytes = 16 * kKiB;
constexpr std::size_t kDirectWindowValues = 1024;

// Whether the extents add up to the value, and all but the last are whole pages.
bool is_readable(const wire::DiskExtents::Item& location, std::uint64_t size, std::size_t files) {
  std::uint64_t total = 0;
  for (const wire::DiskExtents::Extent& extent : location.extents) {
    if ((total | extent.offset) % kPageBytes != 0 || extent.bytes > size) return false;
    total += extent.bytes;
  }
  return total == size && location.file < files;
}

// Reads `window`, and returns the values whose checksums match. A moved value fails that check too.
Result<std::vector<StagedValue>> stage(DirectReader& reader, const Lookup& lookup,
                                       std::span<const std::size_t> window,
                                       const wire::DiskExtents& locations) {
  std::vector<gpu::FileRead> reads;
  std::vector<std::span<const std::byte>> values;
  std::vector<std::size_t> item_indices;
  std::uint64_t filled = 0;
  for (std::size_t item_index = 0; item_index < window.size(); ++item_index) {
    const wire::DiskExtents::Item& location = locations.items[item_index];
    if (!is_readable(location, lookup[window[item_index]].size, locations.files.size())) continue;
    item_indices.push_back(item_index);
    values.emplace_back(reader.buffer() + filled, lookup[window[item_index]].size);
    for (const wire::DiskExtents::Extent& extent : location.extents) {
      reads.push_back({&locations.files[location.file], extent.offset,
                       round_up(extent.bytes, kPageBytes), filled});
      filled += reads.back().bytes;
    }
  }
  TIFFIN_TRY(reader.read(reads));
  TIFFIN_LET(checksums, reader.device().checksums(values));
  std::vector<StagedValue> staged;
  for (std::size_t i = 0; i < item_indices.size(); ++i) {
    if (checksums[i] == locations.items[item_indices[i]].checksum)
      staged.push_back({window[item_indices[i]], values[i]});
  }
  return staged;
}

// Removes as many keys from the front of `left` as fit in the buffer, and returns them.
std::span<const std::size_t> next_window(const Lookup& lookup, std::span<const std::size_t>& left) {
  std::size_t count = 0;
  for (std::uint64_t bytes = 0; count < std::min(left.size(), kDirectWindowValues); ++count) {
    bytes += round_up(lookup[left[count]].size, kPageBytes);
    if (bytes > DirectReader::kBufferBytes) break;
  }
  return std::exchange(left, left.subspan(count)).first(count);
}

}  // namespace

Status fetch_directly(Call& call, Lookup& lookup, std::vector<std::size_t>& key_indices,
                      const std::function<Status(std::span<const StagedValue>)>& use) {
  if (call.device() == nullptr || !call.session().reads_disk_directly()) return {};
  std::vector<std::size_t> on_disk;
  std::ranges::copy_if(key_indices, std::back_inserter(on_disk), [&](std::size_t i) {
    return lookup[i].is_on_disk() && lookup[i].size >= kMinDirectReadBytes &&
           lookup[i].size <= DirectReader::kBufferBytes;
  });
  GpuResources& resources = call.session().gpu_resources();
  std::unique_ptr<DirectReader> reader =
      on_disk.empty() ? nullptr : resources.acquire_reader(*call.device());
  if (!reader) return {};

  Status read_status;
  const auto read_all = [&]() -> Status {
    for (std::span<const std::size_t> left = on_disk; !left.empty() && read_status.ok();) {
      const std::span<const std::size_t> window = next_window(lookup, left);
      wire::GetDiskExtents request;
      for (const std::size_t i : window) request.slots.push_back(lookup[i].slot);
      TIFFIN_TRY(call.deadline().check("the disk; check the drive"));
      TIFFIN_LET(locations, call.send_request(request));
      if (locations.items.size() != window.size()) return Channel::malformed_reply();
      const Time start = Clock::now();
      const Result<std::vector<StagedValue>> staged = stage(*reader, lookup, window, locations);
      if (!staged.ok()) return read_status = staged.error(), Status();
      std::uint64_t bytes = 0;
      for (const StagedValue& value : *staged) {
        bytes += value.bytes.size();
        lookup.report_use(value.key_index);
      }
      call.extend(std::min(Clock::now() - start, transfer_allowance(bytes)));
      TIFFIN_TRY(use(*staged));
      for (const StagedValue& value : *staged) lookup.release(value.key_index);
    }
    return {};
  };
  const Status outcome = read_all();
  resources.release_reader(std::move(reader), read_status);
  std::erase_if(key_indices, [&](std::size_t i) { return !lookup[i]; });
  return outcome;
}

}  // namespace tiffin::client
