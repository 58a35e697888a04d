// Frame-of-reference coding of a plane of exponents. The plane is read as tiles of 16 rows, and
// each exponent becomes its difference from the maximum of its column in the tile.
//
// In KV, a row is a token and a column is a channel, whose scale changes little between tokens. So
// the differences have less entropy than the exponents. Two of them fit in a byte, which also
// halves the work of the entropy coder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace tiffin::kernels {

inline constexpr std::size_t kTileRows = 16;
// A row's width is a multiple of the first, up to the second.
inline constexpr std::size_t kRowWidthUnit = 64;
inline constexpr std::size_t kMaxRowWidth = 1024;

// Returns the row width that gives the smallest differences, or 0 if they are too large with all.
std::size_t choose_row_width(std::span<const std::uint8_t> plane);

// The bytes of differences for a plane of this size.
constexpr std::size_t delta_bytes(std::size_t plane_bytes, std::size_t width) {
  return (plane_bytes - (plane_bytes % (kTileRows * width))) / 2;
}

// Writes delta_bytes() to `deltas`. The `literals` are the maxima, then the exponents after the
// last whole tile, then those whose difference is too large. Returns their number, or nothing if
// they do not fit.
std::optional<std::size_t> encode_deltas(std::span<const std::uint8_t> plane, std::size_t width,
                                         std::uint8_t* deltas, std::span<std::uint8_t> literals);

// Returns false if the number of literals is wrong.
bool decode_deltas(const std::uint8_t* deltas, std::span<const std::uint8_t> literals,
                   std::size_t width, std::span<std::uint8_t> plane);

}  // namespace tiffin::kernels
