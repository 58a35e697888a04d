// Implements DocumentFinder with a rolling hash.
#include <algorithm>
#include <random>

#include "tiffin/documents.h"
#include "util/errors.h"

namespace tiffin::kv {
namespace {

constexpr std::uint64_t kModulus = (std::uint64_t{1} << 61U) - 1;
constexpr std::size_t kLookupsPerToken = 64;

std::uint64_t multiply_add(std::uint64_t left, std::uint64_t right, std::uint64_t addend) {
  const __uint128_t wide = (static_cast<__uint128_t>(left) * right) + addend;
  const std::uint64_t folded =
      (static_cast<std::uint64_t>(wide) & kModulus) + static_cast<std::uint64_t>(wide >> 61U);
  return folded >= kModulus ? folded - kModulus : folded;
}

// Computes the polynomial hash of any token range in constant time. The base is random, so an
// attacker cannot construct colliding inputs.
class RangeHashes {
 public:
  RangeHashes(std::span<const Token> tokens, std::uint64_t base) : prefixes_{0}, powers_{1} {
    for (const Token token : tokens) {
      prefixes_.push_back(multiply_add(prefixes_.back(), base, std::uint64_t{token} + 1));
      powers_.push_back(multiply_add(powers_.back(), base, 0));
    }
  }

  std::uint64_t operator()(std::size_t start, std::size_t length) const {
    return multiply_add(kModulus - prefixes_[start], powers_[length], prefixes_[start + length]);
  }

 private:
  std::vector<std::uint64_t> prefixes_;
  std::vector<std::uint64_t> powers_;
};

}  // namespace

DocumentFinder::DocumentFinder() {
  std::random_device source;
  base_ =
      std::uniform_int_distribution<std::uint64_t>(std::uint64_t{1} << 33U, kModulus - 1)(source);
}

Result<std::uint64_t> DocumentFinder::add(std::span<const Token> tokens) {
  if (tokens.empty()) return invalid("the document is empty; give at least one token");
  const RangeHashes hash(tokens, base_);
  const auto [entry, is_new] =
      documents_.try_emplace(hash(0, tokens.size()), tokens.begin(), tokens.end());
  if (!std::ranges::equal(entry->second, tokens)) {
    return invalid("the document has the hash of another; add it to a new finder");
  }
  for (std::size_t length = 1; is_new && length <= tokens.size(); length *= 2) {
    PrefixGroup& group = prefix_groups_[hash(0, length)];
    ++group.documents;
    if (tokens.size() < 2 * length) ++group.lengths[tokens.size()];
  }
  return entry->first;
}

void DocumentFinder::remove(std::uint64_t id) {
  const auto entry = documents_.extract(id);
  if (entry.empty()) return;
  const std::size_t size = entry.mapped().size();
  const RangeHashes hash(entry.mapped(), base_);
  for (std::size_t length = 1; length <= size; length *= 2) {
    PrefixGroup& group = prefix_groups_.at(hash(0, length));
    if (size < 2 * length && --group.lengths.at(size) == 0) group.lengths.erase(size);
    if (--group.documents == 0) prefix_groups_.erase(hash(0, length));
  }
}

std::vector<DocumentFinder::Found> DocumentFinder::find(std::span<const Token> prompt) const {
  const RangeHashes hash(prompt, base_);
  std::size_t lookups_left = kLookupsPerToken * prompt.size();
  const auto look_up = [&](const auto& map, std::size_t start, std::size_t length) {
    if (lookups_left == 0 || length > prompt.size() - start) return map.end();
    --lookups_left;
    return map.find(hash(start, length));
  };
  std::vector<const PrefixGroup*> path;
  const auto longest_at = [&](std::size_t start) {
    path.clear();
    for (std::size_t length = 1;; length *= 2) {
      const auto group = look_up(prefix_groups_, start, length);
      if (group == prefix_groups_.end()) break;
      path.push_back(&group->second);
    }
    for (; !path.empty(); path.pop_back()) {
      const auto& lengths = path.back()->lengths;
      for (auto next = lengths.lower_bound(prompt.size() - start);
           next != lengths.end() && lookups_left > 0; ++next) {
        const auto document = look_up(documents_, start, next->first);
        if (document != documents_.end() &&
            std::ranges::equal(document->second, prompt.subspan(start, next->first)))
          return document;
      }
    }
    return documents_.end();
  };

  std::vector<Found> found;
  for (std::size_t start = 0; start < prompt.size();) {
    const auto document = longest_at(start);
    if (document != documents_.end()) found.push_back({document->first, start});
    start += document != documents_.end() ? document->second.size() : 1;
  }
  return found;
}

}  // namespace tiffin::kv
