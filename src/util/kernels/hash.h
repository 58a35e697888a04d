#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tiffin::kernels {

// XXH3, 64 bits. It finds damage, not forgery.
std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed);

// The same with seed 0, of bytes that come in pieces.
class RunningHash {
 public:
  RunningHash();
  void add(std::span<const std::byte> bytes);
  std::uint64_t value() const;

 private:
  alignas(64) std::array<std::byte, 576> state_{};
};

}  // namespace tiffin::kernels
