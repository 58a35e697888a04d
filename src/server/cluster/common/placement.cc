#include "server/cluster/common/placement.h"

// OpenSSL's EVP interface takes three times as long for a short key.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>
#include <sys/mman.h>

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
    : all_(names.size()) {
  for (const std::string_view name : names) seeds_.push_back(digest_of({}, name).high);
  std::iota(all_.begin(), all_.end(), NodeIndex{0});
  if (names.size() <= kMaxUncachedNodes) return;
  void* const pages = ::mmap(nullptr, kCacheBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return;
  ::madvise(pages, kCacheBytes, MADV_NOHUGEPAGE);
  cache_ = static_cast<std::atomic<std::uint32_t>*>(pages);
  // Fewer entries are computed again sooner than the whole cache is read.
  constexpr std::size_t kMinEntriesToInherit = 4096;
  if (previous != nullptr && previous->cached_count_ >= kMinEntriesToInherit) inherit(*previous);
}

Placement::~Placement() {
  if (cache_ != nullptr) ::munmap(cache_, kCacheBytes);
}

// If both of a partition's nodes remain, only the new nodes can displace them.
void Placement::inherit(const Placement& previous) {
  std::vector<NodeIndex> new_nodes;
  std::vector<NodeIndex> new_index_of(previous.seeds_.size(), kNoNode);
  for (const NodeIndex node_index : all_) {
    const auto before = std::ranges::find(previous.seeds_, seeds_[node_index]);
    if (before == previous.seeds_.end()) {
      new_nodes.push_back(node_index);
    } else {
      new_index_of[static_cast<std::size_t>(before - previous.seeds_.begin())] = node_index;
    }
  }
  for (std::uint32_t partition = 0; partition < kPartitions; ++partition) {
    const std::uint32_t entry = previous.cache_[partition].load(std::memory_order_relaxed);
    if (entry == 0) continue;
    const auto [first, second] = std::bit_cast<DirectoryNodes>(entry);
    const DirectoryNodes kept{new_index_of[first], new_index_of[second]};
    if (kept[0] != kNoNode && kept[1] != kNoNode)
      remember(partition, best_two(partition, kept, new_nodes));
  }
}

Placement::DirectoryNodes Placement::remember(std::uint32_t partition, DirectoryNodes nodes) const {
  if (cache_ == nullptr) return nodes;
  cache_[partition].store(std::bit_cast<std::uint32_t>(nodes), std::memory_order_relaxed);
  cached_count_.fetch_add(1, std::memory_order_relaxed);
  return nodes;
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
