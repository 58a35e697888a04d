// The blocks that cover a range of a prompt, in the order in which a prefix needs them.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

// One group on one shard. Its blocks form one chain.
struct Strand {
  std::size_t group;
  std::uint32_t shard;
};

class BlockList {
 public:
  struct Block {
    std::uint32_t strand;
    std::uint32_t number;  // Within its strand, from the prompt's start.
  };

  // The whole blocks within [start, stop). `start` is aligned.
  BlockList(const Prompt& prompt, std::vector<Strand> strands, std::uint64_t start,
            std::uint64_t stop);
  BlockList(const BlockList&) = delete;
  BlockList& operator=(const BlockList&) = delete;

  std::size_t size() const { return blocks_.size(); }
  Keys keys() const { return keys_; }
  std::size_t group(std::size_t at) const { return strands_[blocks_[at].strand].group; }
  std::uint32_t number(std::size_t at) const { return blocks_[at].number; }
  // Empty for a prompt's first block.
  std::string_view parent(std::size_t at) const;

  struct Prefix {
    std::uint64_t end_token;  // Aligned, and at least `start`.
    std::size_t blocks;       // The first so many of this list make it up.
  };
  Prefix longest_prefix(const std::function<bool(std::size_t at)>& present) const;

 private:
  std::vector<Strand> strands_;
  std::uint64_t start_;
  std::uint64_t stop_;
  std::uint64_t alignment_;
  std::size_t blocks_per_step_ = 0;  // A step is `alignment_` tokens.
  std::vector<std::vector<Digest>> chains_;
  std::vector<Block> blocks_;
  std::vector<std::string_view> keys_;
};

}  // namespace tiffin::kv
