#pragma once

// The low-level calls skip a look-up and an allocation that would double the cost of a block.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <array>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "tiffin/kv.h"

namespace tiffin::kv {

constexpr std::uint64_t field_header(char tag, std::uint64_t bytes) {
  return static_cast<unsigned char>(tag) | bytes << 8U;
}

// The first half of the SHA-256 of a list of fields. Each field is its tag, its length and its
// bytes, so no two lists give the same input.
class Digester {
 public:
  Digester() { SHA256_Init(&state_); }

  template <class Range>
    requires requires(const Range& range) { std::span(range); }
  Digester& add(char tag, const Range& contiguous) {
    const auto bytes = std::as_bytes(std::span(contiguous));
    const std::uint64_t header = field_header(tag, bytes.size());
    append(&header, sizeof header);
    append(bytes.data(), bytes.size());
    return *this;
  }

  Digester& add(char tag, std::uint64_t number) { return add(tag, std::array{number}); }

  // Pads the message here, so that a block of tokens takes one call of the compression function.
  Digest finish() {
    const std::uint64_t bits = __builtin_bswap64(total_bytes_ * 8);
    const std::size_t zeros =
        (SHA256_CBLOCK - ((total_bytes_ + 9) % SHA256_CBLOCK)) % SHA256_CBLOCK;
    std::memset(&pending_[pending_bytes_], 0, SHA256_CBLOCK);
    pending_[pending_bytes_] = 0x80;
    std::memcpy(&pending_[pending_bytes_ + 1 + zeros], &bits, sizeof bits);
    SHA256_Update(&state_, pending_.data(), pending_bytes_ + 1 + zeros + sizeof bits);
    Digest half;
    for (std::size_t word = 0; word < half.size() / 4; ++word) {
      const std::uint32_t big_endian = __builtin_bswap32(state_.h[word]);
      std::memcpy(&half[4 * word], &big_endian, sizeof big_endian);
    }
    return half;
  }

 private:
  static constexpr std::size_t kMaxPendingBytes = 320;

  void append(const void* bytes, std::size_t count) {
    total_bytes_ += count;
    if (pending_bytes_ + count > kMaxPendingBytes) {
      SHA256_Update(&state_, pending_.data(), std::exchange(pending_bytes_, 0));
      SHA256_Update(&state_, bytes, count);
    } else if (count > 0) {
      std::memcpy(&pending_[pending_bytes_], bytes, count);
      pending_bytes_ += count;
    }
  }

  SHA256_CTX state_;
  std::array<unsigned char, kMaxPendingBytes + SHA256_CBLOCK + 8> pending_;
  std::size_t pending_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
};

}  // namespace tiffin::kv
