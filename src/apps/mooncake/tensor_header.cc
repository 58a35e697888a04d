#include "apps/mooncake/tensor_header.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tiffin::mooncake {
namespace {

std::optional<std::uint64_t> bytes_described_by(const TensorHeader& header) {
  std::uint64_t bytes = kTensorTypes[static_cast<std::size_t>(header.dtype)].bytes;
  for (const std::int64_t length : header.shape()) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes)) return std::nullopt;
  }
  return bytes;
}

}  // namespace

TensorHeader TensorHeader::of(std::size_t dtype, std::span<const std::int64_t> shape) {
  TensorHeader header{.dtype = static_cast<std::int32_t>(dtype),
                      .dimensions = static_cast<std::int32_t>(shape.size())};
  header.local_shape.fill(-1);
  std::ranges::copy(shape, header.local_shape.begin());
  header.global_shape = header.local_shape;
  header.data_bytes = bytes_described_by(header).value_or(0);
  return header;
}

std::optional<TensorHeader> TensorHeader::read(std::span<const std::byte> value) {
  TensorHeader header;
  if (value.size() < kBytes) return std::nullopt;
  std::memcpy(static_cast<void*>(&header), value.data(), kBytes);
  const bool is_valid =
      header.magic == kMagic && header.version == 1 && header.header_bytes == kBytes &&
      header.dtype >= 0 && std::cmp_less(header.dtype, kTensorTypes.size()) &&
      header.dimensions >= 0 && std::cmp_less_equal(header.dimensions, kMaxDimensions) &&
      header.data_offset == kBytes && header.data_bytes == value.size() - kBytes &&
      bytes_described_by(header) == header.data_bytes;
  return is_valid ? std::optional(header) : std::nullopt;
}

void TensorHeader::set_shard(std::int32_t rank, std::int32_t ranks, std::int32_t dimension) {
  constexpr std::int32_t kTensorParallel = 1;
  const std::int64_t length = local_shape[static_cast<std::size_t>(dimension)];
  global_shape[static_cast<std::size_t>(dimension)] = length * ranks;
  is_shard = 1;
  axis_count = 1;
  axes[0] = {kTensorParallel, 0, rank, ranks, dimension, 0, length};
}

}  // namespace tiffin::mooncake
