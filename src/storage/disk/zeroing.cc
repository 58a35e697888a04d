#include "storage/disk/zeroing.h"

#include <algorithm>
#include <vector>

#include "util/sizes.h"

namespace tiffin::disk {
namespace {

constexpr std::uint64_t kWindowBytes = kMiB;

// Punches holes for whole pages. Returns the other bytes, in parts that each fit in a window.
std::vector<Piece> punch_whole_pages(File& file, std::span<const Piece> ranges,
                                     ZeroingResult& result) {
  std::vector<Piece> rest;
  const auto keep = [&](std::uint64_t start, std::uint64_t end) {
    while (start < end) {
      const std::uint64_t stop = std::min(end, page_start(start) + kWindowBytes);
      rest.push_back({start, stop - start});
      start = stop;
    }
  };
  const std::uint64_t file_end = page_start(file.size());
  for (const Piece& range : ranges) {
    const std::uint64_t end = std::min(range.offset + range.bytes, file_end);
    const std::uint64_t first_page = round_up(range.offset, kPageBytes);
    const std::uint64_t pages_end = page_start(end);
    if (first_page < pages_end && file.zero(first_page, pages_end - first_page)) {
      result.used_holes = true;
      keep(range.offset, first_page);
      keep(pages_end, end);
    } else {
      keep(range.offset, end);
    }
  }
  return rest;
}

// Reads all pages that `parts` span in one I/O, zeroes the parts, and writes the changed pages.
bool patch_window(File& file, std::span<const Piece> parts, std::span<std::byte> buffer,
                  ZeroingResult& result) {
  const std::uint64_t start = page_start(parts.front().offset);
  const std::uint64_t end = round_up(parts.back().offset + parts.back().bytes, kPageBytes);
  if (!file.read(buffer.first(end - start), start)) return false;
  std::vector<Piece> changed;
  for (const Piece& part : parts) {
    const std::span<std::byte> bytes = buffer.subspan(part.offset - start, part.bytes);
    if (std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{0}; })) continue;
    std::ranges::fill(bytes, std::byte{0});
    const std::uint64_t page = page_start(part.offset);
    if (changed.empty() || changed.back().offset + changed.back().bytes < page)
      changed.push_back({page, 0});
    changed.back().bytes = round_up(part.offset + part.bytes, kPageBytes) - changed.back().offset;
  }
  return std::ranges::all_of(changed, [&](const Piece& pages) {
    result.written_bytes += pages.bytes;
    return file.write(buffer.subspan(pages.offset - start, pages.bytes), pages.offset);
  });
}

}  // namespace

ZeroingResult zero_ranges(File& file, std::span<const Piece> ranges) {
  ZeroingResult result;
  const std::vector<Piece> rest = punch_whole_pages(file, ranges, result);
  const PageBuffer buffer(rest.empty() ? 0 : kWindowBytes);
  for (auto first = rest.begin(); first != rest.end() && result.ok;) {
    const std::uint64_t window_end = page_start(first->offset) + kWindowBytes;
    const auto end = std::find_if(first, rest.end(), [&](const Piece& part) {
      return part.offset + part.bytes > window_end;
    });
    result.ok =
        with_retries([&] { return patch_window(file, {first, end}, buffer.bytes(), result); });
    first = end;
  }
  return result;
}

}  // namespace tiffin::disk
