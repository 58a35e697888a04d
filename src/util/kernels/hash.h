// The 64-bit XXH3 checksum for the disk and the network. It detects corruption, but not forgery.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tiffin::kernels {

std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed);

// Computes hash() with seed 0 over bytes that arrive in pieces.
class RunningHash {
 public:
  RunningHash();
  void add(std::span<const std::byte> bytes);
  std::uint64_t value() const;

 private:
  alignas(64) std::array<std::byte, 576> state_{};
};

}  // namespace tiffin::kernels
