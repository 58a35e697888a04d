// Finds the page that holds a block, or the start of one.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "kv/chains.h"

namespace tiffin::paging {

using kv::Digest;
using kv::kNoPage;
using kv::PageId;
using kv::Token;

// What a page holds.
struct Block {
  Digest parent{};
  std::optional<Digest> link;  // None if the block is not whole.
  std::uint32_t number = 0;
  // Its leading tokens that alone decide their KV: those before any media item starts.
  std::vector<Token> tokens;
};

class BlockIndex {
 public:
  struct Partial {
    PageId page = kNoPage;
    std::uint64_t tokens = 0;
  };

  // With `chained`, it counts the blocks that extend each block.
  BlockIndex(bool chained, bool by_tokens)
      : chained_(chained), by_tokens_(by_tokens), siblings_(Order{&blocks_}) {}
  BlockIndex(const BlockIndex&) = delete;
  BlockIndex& operator=(const BlockIndex&) = delete;

  void add_page() {
    blocks_.emplace_back();
    successors_.push_back(kNoPage);
  }
  const std::optional<Block>& operator[](PageId page) const { return blocks_[page]; }

  PageId find(const Digest& link) const {
    const auto node = nodes_.find(link);
    return node != nodes_.end() ? node->second.page : kNoPage;
  }
  // Among the blocks after `parent`, one that shares the most leading tokens.
  Partial find_partial(const Digest& parent, std::span<const Token> tokens) const;
  // The whole block that was last put after this page's, if it still is `tokens` after `parent`.
  PageId successor(PageId page, const Digest& parent, std::span<const Token> tokens) const;
  bool is_extended(PageId page) const;

  // False if another page serves as well.
  bool insert(PageId page, Block block);
  // Returns the page of the parent, if no block extends that any more.
  PageId erase(PageId page);

 private:
  // It outlives its page for as long as other blocks extend it.
  struct Node {
    PageId page = kNoPage;
    std::uint32_t children = 0;
  };
  struct Prefix {
    const Digest& parent;
    std::span<const Token> tokens;
    PageId page;
  };
  // By parent and tokens, so that the best partial match is a neighbour.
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
  std::vector<PageId> successors_;  // Only hints.
  std::unordered_map<Digest, Node, kv::DigestHash> nodes_;
  std::set<PageId, Order> siblings_;
};

}  // namespace tiffin::paging
