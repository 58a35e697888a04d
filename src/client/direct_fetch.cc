#include "client/direct_fetch.h"

#include <algorithm>

namespace tiffin::client {
namespace {

using gpu::DirectReader;

constexpr std::uint64_t kPageBytes = 4096;
// Smaller values may share a page, and gain nothing.
constexpr std::uint64_t kSmallestBytes = 16 * kKiB;
constexpr std::size_t kDirectWindowValues = 1024;

// Whether the extents add up to the value, and all but the last are whole pages.
bool is_readable(const wire::Places::Item& place, std::uint64_t size, std::size_t files) {
  std::uint64_t total = 0;
  for (const wire::Places::Piece& piece : place.pieces) {
    if ((total | piece.offset) % kPageBytes != 0 || piece.bytes > size) return false;
    total += piece.bytes;
  }
  return total == size && place.file < files;
}

// Returns the values of `window` whose checksums match. That also detects a value that has moved.
Result<std::vector<Staged>> stage(DirectReader& reader, const Lookup& lookup,
                                  std::span<const std::size_t> window, const wire::Places& places) {
  std::vector<gpu::FileRead> reads;
  std::vector<std::span<const std::byte>> values;
  std::vector<std::size_t> rows;
  std::uint64_t filled = 0;
  for (std::size_t row = 0; row < window.size(); ++row) {
    const wire::Places::Item& place = places.items[row];
    if (!is_readable(place, lookup[window[row]].size, places.files.size())) continue;
    rows.push_back(row);
    values.emplace_back(reader.buffer() + filled, lookup[window[row]].size);
    for (const wire::Places::Piece& piece : place.pieces) {
      reads.push_back(
          {&places.files[place.file], piece.offset, round_up(piece.bytes, kPageBytes), filled});
      filled += reads.back().bytes;
    }
  }
  TIFFIN_TRY(reader.read(reads));
  TIFFIN_LET(sums, reader.device().checksums(values));
  std::vector<Staged> staged;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (sums[i] == places.items[rows[i]].sum) staged.push_back({window[rows[i]], values[i]});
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

Status fetch_directly(Call& call, Lookup& lookup, std::vector<std::size_t>& positions,
                      const std::function<Status(std::span<const Staged>)>& use) {
  if (call.device() == nullptr || !call.connection().reads_disk_directly()) return {};
  std::vector<std::size_t> on_disk;
  std::ranges::copy_if(positions, std::back_inserter(on_disk), [&](std::size_t i) {
    return lookup[i].is_on_disk() && lookup[i].size >= kSmallestBytes &&
           lookup[i].size <= DirectReader::kBufferBytes;
  });
  GpuLink& link = call.connection().gpu_link();
  std::unique_ptr<DirectReader> reader =
      on_disk.empty() ? nullptr : link.take_reader(*call.device());
  if (!reader) return {};

  Status readable;
  const auto read_all = [&]() -> Status {
    for (std::span<const std::size_t> left = on_disk; !left.empty() && readable.ok();) {
      const std::span<const std::size_t> window = next_window(lookup, left);
      wire::Locate request;
      for (const std::size_t i : window) request.slots.push_back(lookup[i].slot);
      TIFFIN_TRY(call.deadline().check("the disk; check the drive"));
      TIFFIN_LET(places, call.ask(request));
      if (places.items.size() != window.size()) return Channel::malformed_answer();
      const Time start = Clock::now();
      const Result<std::vector<Staged>> staged = stage(*reader, lookup, window, places);
      if (!staged.ok()) return readable = staged.error(), Status();
      std::uint64_t bytes = 0;
      for (const Staged& value : *staged) {
        bytes += value.bytes.size();
        lookup.report_use(value.position);
      }
      call.extend(std::min(Clock::now() - start, allowance_for(bytes)));
      TIFFIN_TRY(use(*staged));
      for (const Staged& value : *staged) lookup.release(value.position);
    }
    return {};
  };
  const Status outcome = read_all();
  link.put_back(std::move(reader), readable);
  std::erase_if(positions, [&](std::size_t i) { return !lookup[i]; });
  return outcome;
}

}  // namespace tiffin::client
