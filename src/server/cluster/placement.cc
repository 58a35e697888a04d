#include "server/cluster/placement.h"

// OpenSSL's EVP interface takes three times as long for a short key.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace tiffin::cluster {
namespace {

constexpr Seat kNoSeat = UINT16_MAX;

// The last step of SplitMix64.
std::uint64_t mix(std::uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xbf58'476d'1ce4'e5b9;
  word = (word ^ (word >> 27U)) * 0x94d0'49bb'1331'11eb;
  return word ^ (word >> 31U);
}

}  // namespace

Digest digest_of(const Scope& scope, std::string_view key) {
  const std::array<std::uint8_t, 2> head{static_cast<std::uint8_t>(scope.kind),
                                         static_cast<std::uint8_t>(scope.space.size())};
  SHA256_CTX state;
  ::SHA256_Init(&state);
  ::SHA256_Update(&state, head.data(), head.size());
  ::SHA256_Update(&state, scope.space.data(), scope.space.size());
  ::SHA256_Update(&state, key.data(), key.size());
  std::array<std::uint64_t, 4> words{};
  ::SHA256_Final(reinterpret_cast<unsigned char*>(words.data()), &state);
  return {words[0], words[1]};
}

std::vector<Digest> digests_of(const Scope& scope, std::span<const std::string_view> keys) {
  std::vector<Digest> digests(keys.size());
  std::ranges::transform(keys, digests.begin(),
                         [&](std::string_view key) { return digest_of(scope, key); });
  return digests;
}

Placement::Placement(std::span<const std::string_view> names, const Placement* previous)
    : table_(std::size_t{1} << kPartitionBits) {
  for (const std::string_view name : names) seeds_.push_back(digest_of({}, name).high);
  std::vector<Seat> all(names.size());
  std::iota(all.begin(), all.end(), Seat{0});
  std::vector<Seat> newcomers;
  std::vector<Seat> seat_now(previous != nullptr ? previous->seeds_.size() : 0, kNoSeat);
  for (std::size_t seat = 0; previous != nullptr && seat < seeds_.size(); ++seat) {
    const auto before = std::ranges::find(previous->seeds_, seeds_[seat]);
    if (before == previous->seeds_.end()) {
      newcomers.push_back(all[seat]);
    } else {
      seat_now[static_cast<std::size_t>(before - previous->seeds_.begin())] = all[seat];
    }
  }
  for (std::uint32_t partition = 0; partition < table_.size(); ++partition) {
    Homes kept{kNoSeat, kNoSeat};
    if (previous != nullptr) {
      kept = {seat_now[previous->table_[partition][0]], seat_now[previous->table_[partition][1]]};
    }
    const bool is_whole = kept[0] != kNoSeat && kept[1] != kNoSeat;
    table_[partition] =
        is_whole ? best_two(partition, kept, newcomers) : best_two(partition, {0, 0}, all);
  }
}

Placement::Homes Placement::best_two(std::uint32_t partition, Homes so_far,
                                     std::span<const Seat> others) const {
  const std::uint64_t salt = mix(partition);
  std::uint64_t first = mix(seeds_[so_far[0]] ^ salt);
  std::uint64_t second = so_far[1] != so_far[0] ? mix(seeds_[so_far[1]] ^ salt) : 0;
  for (const Seat seat : others) {
    const std::uint64_t score = mix(seeds_[seat] ^ salt);
    if (score <= second || score == first) continue;
    so_far = score > first ? Homes{seat, so_far[0]} : Homes{so_far[0], seat};
    second = std::min(first, score);
    first = std::max(first, score);
  }
  return so_far;
}

}  // namespace tiffin::cluster
