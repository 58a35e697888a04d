#pragma once

// The low-level calls skip a look-up and an allocation that would double the cost of a block.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <span>

#include "tiffin/kv.h"

namespace tiffin::kv {

// The first half of the SHA-256 of a list of fields. Each field is its tag, its length and its
// bytes, so no two lists give the same input.
class Digester {
 public:
  Digester() { SHA256_Init(&state_); }

  template <class Range>
    requires requires(const Range& range) { std::span(range); }
  Digester& add(char tag, const Range& contiguous) {
    const auto bytes = std::as_bytes(std::span(contiguous));
    const std::uint64_t header = static_cast<unsigned char>(tag) | std::uint64_t{bytes.size()}
                                                                       << 8U;
    SHA256_Update(&state_, &header, sizeof header);
    SHA256_Update(&state_, bytes.data(), bytes.size());
    return *this;
  }

  Digester& add(char tag, std::uint64_t number) { return add(tag, std::array{number}); }

  Digest finish() {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> whole{};
    SHA256_Final(whole.data(), &state_);
    Digest half;
    std::copy_n(whole.begin(), half.size(), half.begin());
    return half;
  }

 private:
  SHA256_CTX state_{};
};

}  // namespace tiffin::kv
