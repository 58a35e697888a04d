#include "kv/block_manager/block_index.h"

#include <algorithm>
#include <cstring>

namespace tiffin::block_manager {

BlockIndex::Prefix BlockIndex::Order::prefix_of(PageId page) const {
  const Block& block = (*blocks)[page].value();
  return {block.parent, block.tokens, page};
}

bool BlockIndex::Order::less(const Prefix& left, const Prefix& right) {
  const int by_parent = std::memcmp(left.parent.data(), right.parent.data(), sizeof(Digest));
  if (by_parent != 0) return by_parent < 0;
  const auto by_tokens = std::lexicographical_compare_three_way(
      left.tokens.begin(), left.tokens.end(), right.tokens.begin(), right.tokens.end());
  return std::is_eq(by_tokens) ? left.page < right.page : std::is_lt(by_tokens);
}

BlockIndex::PartialMatch BlockIndex::find_partial(const Digest& parent,
                                                  std::span<const Token> tokens) const {
  PartialMatch best;
  const auto consider = [&](PageId page) {
    const Block& block = blocks_[page].value();
    const auto shared = static_cast<std::uint64_t>(std::ranges::mismatch(tokens, block.tokens).in1 -
                                                   tokens.begin());
    if (block.parent == parent && shared > best.tokens) best = {page, shared};
  };
  const auto next = siblings_.lower_bound(Prefix{parent, tokens, 0});
  if (next != siblings_.end()) consider(*next);
  if (next != siblings_.begin()) consider(*std::prev(next));
  return best;
}

PageId BlockIndex::successor(PageId page, const Digest& parent,
                             std::span<const Token> tokens) const {
  const PageId next = successors_[page];
  if (next == kNoPage) return kNoPage;
  const std::optional<Block>& block = blocks_[next];
  const bool same = block && block->block_hash && block->parent == parent &&
                    block->tokens.size() == tokens.size() &&
                    std::memcmp(block->tokens.data(), tokens.data(), tokens.size_bytes()) == 0;
  return same ? next : kNoPage;
}

bool BlockIndex::has_children(PageId page) const {
  const std::optional<Digest>& block_hash = blocks_[page].value().block_hash;
  return chained_ && block_hash && nodes_.at(*block_hash).children > 0;
}

bool BlockIndex::insert(PageId page, Block block) {
  if (block.block_hash) {
    Node& node = nodes_[*block.block_hash];
    if (node.page != kNoPage) return false;
    node.page = page;
  } else if (!by_tokens_ ||
             find_partial(block.parent, block.tokens).tokens == block.tokens.size()) {
    return false;
  }
  if (chained_) {
    Node& parent = nodes_[block.parent];
    ++parent.children;
    if (block.block_hash && parent.page != kNoPage) successors_[parent.page] = page;
  }
  blocks_[page] = std::move(block);
  if (by_tokens_) siblings_.insert(page);
  return true;
}

PageId BlockIndex::erase(PageId page) {
  if (by_tokens_) siblings_.erase(page);
  const Block block = std::exchange(blocks_[page], std::nullopt).value();
  if (block.block_hash) {
    const auto node = nodes_.find(*block.block_hash);
    node->second.page = kNoPage;
    drop_if_unused(node);
  }
  if (!chained_) return kNoPage;
  const auto parent = nodes_.find(block.parent);
  const PageId now_a_leaf = --parent->second.children == 0 ? parent->second.page : kNoPage;
  drop_if_unused(parent);
  return now_a_leaf;
}

void BlockIndex::drop_if_unused(std::unordered_map<Digest, Node, kv::DigestHash>::iterator node) {
  if (node->second.page == kNoPage && node->second.children == 0) nodes_.erase(node);
}

}  // namespace tiffin::block_manager
