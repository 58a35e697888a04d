// Computes the chained block hashes of a token sequence.
// docs/reference/formats.md specifies them, and calls a block hash a "link".
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "kv/stored_objects.h"
#include "tiffin/kv.h"

namespace tiffin::kv {

class Digester;

// Supplies the hash of a block that was seen before with the same tokens and parent. Comparing
// tokens is much cheaper than hashing them.
class BlockHashCache {
 public:
  virtual ~BlockHashCache() = default;
  // Returns the block's hash, or null if it is not cached. Called in block order, and only for
  // blocks in which no media item starts.
  virtual const Digest* find(std::uint64_t block, const Digest& parent,
                             std::span<const Token> tokens) = 0;
};

// The block hashes of a token sequence, with one chain for each distinct block size in the layout.
class PrefixHashes {
 public:
  static Result<PrefixHashes> create(const Layout& layout, std::span<const Token> tokens,
                                     const Context& context, BlockHashCache* cache = nullptr);

  Status extend(std::span<const Token> tokens, BlockHashCache* cache = nullptr);
  // Shortens the sequence to `kept`, which must be a prefix of its tokens.
  void truncate(std::span<const Token> kept);

  const Layout& layout() const { return layout_; }
  std::uint64_t tokens() const { return tokens_; }
  // Returns one hash for each full block.
  std::span<const Digest> block_hashes(std::size_t group) const {
    return chains_[chain_of_group_[group]].block_hashes;
  }
  const Digest& parent_hash(std::size_t group, std::uint64_t block) const {
    return block > 0 ? block_hashes(group)[block - 1] : root_;
  }
  Move move(std::size_t group, std::uint64_t block, PageId page) const {
    return {block_hashes(group)[block], parent_hash(group, block),
            static_cast<std::uint32_t>(group), static_cast<std::uint32_t>(block), page};
  }
  // Returns the offset of the first media item that starts at or after `token`, or UINT64_MAX.
  std::uint64_t next_media(std::uint64_t token) const;

 private:
  struct Chain {
    std::uint64_t block_tokens;
    std::vector<Digest> block_hashes;
    std::vector<Token> tail;  // The tokens after the last full block.
  };

  explicit PrefixHashes(Layout layout) : layout_(std::move(layout)) {}
  std::span<const Media> media_from(std::uint64_t token) const;
  void append_hash(Chain& chain, std::span<const Token> block, BlockHashCache* cache,
                   Digester& digester) const;

  Layout layout_;
  Digest root_{};
  std::vector<Media> media_;  // Sorted by offset.
  std::uint64_t tokens_ = 0;
  std::vector<Chain> chains_;
  std::vector<std::size_t> chain_of_group_;
};

// Returns the digests as keys for client calls. `digests` must outlive the result.
std::vector<std::string_view> as_keys(std::span<const Digest> digests);

// A digest is uniformly distributed, so its first 8 bytes serve as its hash.
struct DigestHash {
  std::size_t operator()(const Digest& digest) const noexcept {
    std::size_t word = 0;
    std::memcpy(&word, digest.data(), sizeof word);
    return word;
  }
};

std::vector<Digest> keys_of(const PrefixHashes& hashes, std::span<const ObjectId> objects);

}  // namespace tiffin::kv
