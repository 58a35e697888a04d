#include "storage/disk/zeroing.h"

#include <algorithm>
#include <vector>

#include "util/sizes.h"

namespace tiffin::disk {
namespace {

constexpr std::uint64_t kWindowBytes = kMiB;

std::uint64_t round_down_to_page(std::uint64_t offset) { return offset / kPageBytes * kPageBytes; }

// Leaves the whole pages to the file system. Returns the rest, in parts that each fit a window.
std::vector<Piece> punch_whole_pages(File& file, std::span<const Piece> ranges, Zeroed& zeroed) {
  std::vector<Piece> rest;
  const auto keep = [&](std::uint64_t start, std::uint64_t end) {
    while (start < end) {
      const std::uint64_t stop = std::min(end, round_down_to_page(start) + kWindowBytes);
      rest.push_back({start, stop - start});
      start = stop;
    }
  };
  const std::uint64_t file_end = round_down_to_page(file.size());
  for (const Piece& range : ranges) {
    const std::uint64_t end = std::min(range.offset + range.bytes, file_end);
    const std::uint64_t first_page = round_up(range.offset, kPageBytes);
    const std::uint64_t pages_end = round_down_to_page(end);
    if (first_page < pages_end && file.zero(first_page, pages_end - first_page)) {
      zeroed.used_holes = true;
      keep(range.offset, first_page);
      keep(pages_end, end);
    } else {
      keep(range.offset, end);
    }
  }
  return rest;
}

// Reads the pages from the first part to the last at once, and writes back those that change.
bool patch_window(File& file, std::span<const Piece> parts, std::span<std::byte> buffer,
                  Zeroed& zeroed) {
  const std::uint64_t start = round_down_to_page(parts.front().offset);
  const std::uint64_t end = round_up(parts.back().offset + parts.back().bytes, kPageBytes);
  if (!file.read(buffer.first(end - start), start)) return false;
  std::vector<Piece> changed;
  for (const Piece& part : parts) {
    const std::span<std::byte> bytes = buffer.subspan(part.offset - start, part.bytes);
    if (std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{0}; })) continue;
    std::ranges::fill(bytes, std::byte{0});
    const std::uint64_t page = round_down_to_page(part.offset);
    if (changed.empty() || changed.back().offset + changed.back().bytes < page)
      changed.push_back({page, 0});
    changed.back().bytes = round_up(part.offset + part.bytes, kPageBytes) - changed.back().offset;
  }
  return std::ranges::all_of(changed, [&](const Piece& pages) {
    zeroed.written_bytes += pages.bytes;
    return file.write(buffer.subspan(pages.offset - start, pages.bytes), pages.offset);
  });
}

}  // namespace

Zeroed zero_ranges(File& file, std::span<const Piece> ranges) {
  Zeroed zeroed;
  const std::vector<Piece> rest = punch_whole_pages(file, ranges, zeroed);
  const PageBuffer buffer(rest.empty() ? 0 : kWindowBytes);
  for (auto first = rest.begin(); first != rest.end() && zeroed.ok;) {
    const std::uint64_t window_end = round_down_to_page(first->offset) + kWindowBytes;
    const auto end = std::find_if(first, rest.end(), [&](const Piece& part) {
      return part.offset + part.bytes > window_end;
    });
    zeroed.ok =
        with_retries([&] { return patch_window(file, {first, end}, buffer.bytes(), zeroed); });
    first = end;
  }
  return zeroed;
}

}  // namespace tiffin::disk
