#include "util/kernels/compression.h"

#include <zstd.h>

#include <vector>

namespace tiffin::kernels {

std::optional<std::size_t> compress(std::span<const std::byte> value, unsigned element_bytes,
                                    std::span<std::byte> output) {
  if (value.size() < 64) return std::nullopt;
  const std::size_t count = value.size() / element_bytes;
  std::vector<std::byte> planes(value.begin(), value.end());
  for (std::size_t i = 0; i < count * element_bytes; ++i)
    planes[((i % element_bytes) * count) + (i / element_bytes)] = value[i];
  output[0] = static_cast<std::byte>(element_bytes);
  const std::size_t size =
      ::ZSTD_compress(&output[1], value.size() / 16 * 15, planes.data(), planes.size(), 1);
  return ::ZSTD_isError(size) != 0 ? std::nullopt : std::optional(size + 1);
}

bool decompress(std::span<const std::byte> compressed, std::span<std::byte> value) {
  if (compressed.size() < 2 || compressed[0] == std::byte{0}) return false;
  std::vector<std::byte> planes(value.size());
  if (::ZSTD_decompress(planes.data(), planes.size(), &compressed[1], compressed.size() - 1) !=
      value.size()) {
    return false;
  }
  const auto element_bytes = static_cast<std::size_t>(compressed[0]);
  const std::size_t count = value.size() / element_bytes;
  for (std::size_t i = 0; i < value.size(); ++i) {
    const bool is_tail = i >= count * element_bytes;
    value[i] = planes[is_tail ? i : ((i % element_bytes) * count) + (i / element_bytes)];
  }
  return true;
}

}  // namespace tiffin::kernels
