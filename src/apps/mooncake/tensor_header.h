// Defines the header that precedes a tensor's bytes in its value. The layout is Mooncake's.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace tiffin::mooncake {

struct TensorType {
  std::string_view name;  // As in PyTorch.
  std::uint64_t bytes;
};

// A header's `dtype` is an index into this table.
inline constexpr std::array<TensorType, 15> kTensorTypes{{
    {"float32", 4},
    {"float64", 8},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"bool", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
}};

struct TensorHeader {
  static constexpr std::size_t kMaxDimensions = 8;
  static constexpr std::uint32_t kMagic = 0x4D4F4F4E;
  static constexpr std::uint16_t kBytes = 304;
  using Shape = std::array<std::int64_t, kMaxDimensions>;

  struct Axis {
    std::int32_t kind = 0;
    std::int32_t position = 0;
    std::int32_t rank = 0;
    std::int32_t ranks = 0;
    std::int32_t dimension = 0;
    std::int32_t unused = 0;
    std::int64_t length = 0;
  };

  // `shape` must have at most kMaxDimensions entries.
  static TensorHeader of(std::size_t dtype, std::span<const std::int64_t> shape);
  // Returns nullopt unless `value` is exactly a header and the bytes that it describes.
  static std::optional<TensorHeader> read(std::span<const std::byte> value);
  // Marks the tensor as a shard: one of `ranks` equal parts along `dimension`.
  void set_shard(std::int32_t rank, std::int32_t ranks, std::int32_t dimension);

  std::span<const std::int64_t> shape() const {
    return std::span(local_shape).first(static_cast<std::size_t>(dimensions));
  }

  std::uint32_t magic = kMagic;
  std::uint16_t version = 1;
  std::uint16_t header_bytes = kBytes;
  std::int32_t dtype = 0;
  std::int32_t dimensions = 0;
  std::uint32_t is_shard = 0;
  std::uint32_t flags = 0;
  std::uint64_t data_offset = kBytes;
  std::uint64_t data_bytes = 0;
  Shape global_shape{};  // Both shapes are padded with -1.
  Shape local_shape{};
  std::uint32_t axis_count = 0;
  std::uint32_t unused = 0;
  std::array<Axis, 4> axes{};
};
static_assert(sizeof(TensorHeader) == TensorHeader::kBytes);

}  // namespace tiffin::mooncake
