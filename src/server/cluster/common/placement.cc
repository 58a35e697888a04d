#include "server/cluster/common/placement.h"

// OpenSSL's EVP interface takes three times as long for a short key.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <numeric>

namespace tiffin::cluster {
namespace {

constexpr NodeIndex kNoNode = UINT16_MAX;

// The last step of SplitMix64.
std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58'476d'1ce4'e5b9;
  bits = (bits ^ (bits >> 27U)) * 0x94d0'49bb'1331'11eb;
  return bits ^ (bits >> 31U);
}

}  // namespace

Digest digest_of(const Scope& scope, std::string_view key) {
  const std::array<std::uint8_t, 2> head{static_cast<std::uint8_t>(scope.kind),
                                         static_cast<std::uint8_t>(scope.namespace_name.size())};
  SHA256_CTX state;
  ::SHA256_Init(&state);
  ::SHA256_Update(&state, head.data(), head.size());
  ::SHA256_Update(&state, scope.namespace_name.data(), scope.namespace_name.size());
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
  std::vector<NodeIndex> all(names.size());
  std::iota(all.begin(), all.end(), NodeIndex{0});
  std::vector<NodeIndex> new_nodes;
  std::vector<NodeIndex> new_index_of(previous != nullptr ? previous->seeds_.size() : 0, kNoNode);
  for (std::size_t node_index = 0; previous != nullptr && node_index < seeds_.size();
       ++node_index) {
    const auto before = std::ranges::find(previous->seeds_, seeds_[node_index]);
    if (before == previous->seeds_.end()) {
      new_nodes.push_back(all[node_index]);
    } else {
      new_index_of[static_cast<std::size_t>(before - previous->seeds_.begin())] = all[node_index];
    }
  }
  for (std::uint32_t partition = 0; partition < table_.size(); ++partition) {
    DirectoryNodes kept{kNoNode, kNoNode};
    if (previous != nullptr) {
      kept = {new_index_of[previous->table_[partition][0]],
              new_index_of[previous->table_[partition][1]]};
    }
    const bool both_remain = kept[0] != kNoNode && kept[1] != kNoNode;
    table_[partition] =
        both_remain ? best_two(partition, kept, new_nodes) : best_two(partition, {0, 0}, all);
  }
}

Placement::DirectoryNodes Placement::best_two(std::uint32_t partition, DirectoryNodes best,
                                              std::span<const NodeIndex> others) const {
  const std::uint64_t salt = mix(partition);
  std::uint64_t first = mix(seeds_[best[0]] ^ salt);
  std::uint64_t second = best[1] != best[0] ? mix(seeds_[best[1]] ^ salt) : 0;
  for (const NodeIndex node_index : others) {
    const std::uint64_t score = mix(seeds_[node_index] ^ salt);
    if (score <= second || score == first) continue;
    best =
        score > first ? DirectoryNodes{node_index, best[0]} : DirectoryNodes{best[0], node_index};
    second = std::min(first, score);
    first = std::max(first, score);
  }
  return best;
}

}  // namespace tiffin::cluster
