// Maps block hashes and token prefixes to the pages of one pool that hold them.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "kv/prefix_hashes.h"

namespace tiffin::block_manager {

using kv::Digest;
using kv::kNoPage;
using kv::PageId;
using kv::Token;

// The reusable contents of a page.
struct Block {
  Digest parent{};
  std::optional<Digest> block_hash;  // Unset if the block is not full.
  std::uint32_t number = 0;
  // The block's tokens before any media item starts. Only these can be matched by token value.
  std::vector<Token> tokens;
};

class BlockIndex {
 public:
  struct PartialMatch {
    PageId page = kNoPage;
    std::uint64_t tokens = 0;
  };

  // `chained` makes the index count each block's children. `by_tokens` enables find_partial().
  BlockIndex(bool chained, bool by_tokens)
      : chained_(chained), by_tokens_(by_tokens), siblings_(Order{&blocks_}) {}
  BlockIndex(const BlockIndex&) = delete;
  BlockIndex& operator=(const BlockIndex&) = delete;

  void add_page() {
    blocks_.emplace_back();
    successors_.push_back(kNoPage);
  }
  const std::optional<Block>& operator[](PageId page) const { return blocks_[page]; }

  PageId find(const Digest& block_hash) const {
    const auto node = nodes_.find(block_hash);
    return node != nodes_.end() ? node->second.page : kNoPage;
  }
  // Returns the child of `parent` that shares the longest prefix with `tokens`.
  PartialMatch find_partial(const Digest& parent, std::span<const Token> tokens) const;
  // Returns the page of the full block most recently inserted as a child of the block in `page`, if
  // it still holds `tokens` after `parent`. Otherwise returns kNoPage.
  PageId successor(PageId page, const Digest& parent, std::span<const Token> tokens) const;
  bool has_children(PageId page) const;

  // Returns false, and inserts nothing, if another page already provides the same contents.
  bool insert(PageId page, Block block);
  // Returns the parent's page if the parent has become a leaf, and kNoPage otherwise.
  PageId erase(PageId page);

 private:
  // A node outlives its page for as long as the block has children.
  struct Node {
    PageId page = kNoPage;
    std::uint32_t children = 0;
  };
  struct Prefix {
    const Digest& parent;
    std::span<const Token> tokens;
    PageId page;
  };
  // Orders blocks by parent and then by tokens, so that the best partial match is a neighbour.
  struct Order {
    using is_transparent = void;
    static Prefix prefix_of(const Prefix& prefix) { return prefix; }
    Prefix prefix_of(PageId page) const;
    template <class Left, class Right>
    bool operator()(const Left& left, const Right& right) const {
      return less(prefix_of(left), prefix_of(right));
    }
    static bool less(const Prefix& left, const Prefix& right);

    const std::vector<std::optional<Block>>* blocks;
  };

  void drop_if_unused(std::unordered_map<Digest, Node, kv::DigestHash>::iterator node);

  bool chained_;
  bool by_tokens_;
  std::vector<std::optional<Block>> blocks_;
  std::vector<PageId> successors_;  // Hints, which may be stale.
  std::unordered_map<Digest, Node, kv::DigestHash> nodes_;
  std::set<PageId, Order> siblings_;
};

}  // namespace tiffin::block_manager
