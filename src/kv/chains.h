// The digests that name each prefix of some tokens. docs/formats.md specifies them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

class Digester;

// Something that may know a block's link already, from having seen the same tokens after the same
// parent. Comparing tokens costs much less than hashing them.
class KnownLinks {
 public:
  virtual ~KnownLinks() = default;
  // Asked in order, for the blocks in which no media item starts. Null if it is not known.
  virtual const Digest* find(std::uint64_t block, const Digest& parent,
                             std::span<const Token> tokens) = 0;
};

// One chain for each distinct block size of a layout.
class Chains {
 public:
  static Result<Chains> create(const Layout& layout, std::span<const Token> tokens,
                               const Context& context, KnownLinks* known = nullptr);

  Status extend(std::span<const Token> tokens, KnownLinks* known = nullptr);
  // `kept` is the tokens that stay, all of them.
  void truncate(std::span<const Token> kept);

  const Layout& layout() const { return layout_; }
  std::uint64_t tokens() const { return tokens_; }
  // One for each whole block.
  std::span<const Digest> links(std::size_t group) const {
    return chains_[chain_of_group_[group]].links;
  }
  const Digest& link_before(std::size_t group, std::uint64_t block) const {
    return block > 0 ? links(group)[block - 1] : root_;
  }
  Move move(std::size_t group, std::uint64_t block, PageId page) const {
    return {links(group)[block], link_before(group, block), static_cast<std::uint32_t>(group),
            static_cast<std::uint32_t>(block), page};
  }
  // Where the first media item at or after `token` starts, or UINT64_MAX.
  std::uint64_t next_media(std::uint64_t token) const;

 private:
  struct Chain {
    std::uint64_t block_tokens;
    std::vector<Digest> links;
    std::vector<Token> tail;  // After the last whole block.
  };

  explicit Chains(Layout layout) : layout_(std::move(layout)) {}
  std::span<const Media> media_from(std::uint64_t token) const;
  void add_link(Chain& chain, std::span<const Token> block, KnownLinks* known,
                Digester& digester) const;

  Layout layout_;
  Digest root_{};
  std::vector<Media> media_;  // By offset.
  std::uint64_t tokens_ = 0;
  std::vector<Chain> chains_;
  std::vector<std::size_t> chain_of_group_;
};

// Turns links into the keys of one group on one shard. Mixing by XOR is as strong as another
// digest, since both sides are digests, and it makes further groups and shards free.
class KeyMaker {
 public:
  KeyMaker(const Layout& layout, std::size_t group, std::uint32_t shard);

  Digest operator()(const Digest& link) const {
    using Words = std::array<std::uint64_t, 2>;
    const auto one = std::bit_cast<Words>(link);
    const auto other = std::bit_cast<Words>(part_);
    return std::bit_cast<Digest>(Words{one[0] ^ other[0], one[1] ^ other[1]});
  }

 private:
  Digest part_;
};

// Views that a client's calls take. `digests` must outlive them.
std::vector<std::string_view> as_keys(std::span<const Digest> digests);

// Any 8 bytes of a digest are as good as a hash of it.
struct DigestHash {
  std::size_t operator()(const Digest& digest) const noexcept {
    std::size_t word = 0;
    std::memcpy(&word, digest.data(), sizeof word);
    return word;
  }
};

}  // namespace tiffin::kv
