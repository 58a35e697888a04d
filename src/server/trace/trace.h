// A whole trace in memory, reduced to what a cache sees of it.
#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <span>
#include <vector>

#include "server/trace/format.h"

namespace tiffin::trace {

inline constexpr std::uint64_t kMaxDistinctBlocks = std::uint64_t{1} << 24U;
inline constexpr std::uint64_t kMaxBlockUses = std::uint64_t{1} << 28U;

// What the user says of a trace. The trace itself must show whatever is left open.
struct ReadOptions {
  bool in_bytes = false;  // Capacities and hits are counted in bytes, not tokens.
  std::optional<std::uint64_t> block_tokens = std::nullopt;
  std::optional<bool> has_local_ids = std::nullopt;  // They mean nothing outside their session.
  bool has_whole_prompts = false;  // A session's later requests repeat what they keep of it.
};

// A block with all the blocks before it. Numbered from 1, in the order of first use.
using Block = std::uint32_t;

class Trace {
 public:
  // The requests come out in the order of their times. An error names the line, if one is at fault.
  static Result<Trace> read(std::istream& text, const ReadOptions& options);

  std::size_t requests() const { return ends_.size(); }
  // Its whole blocks.
  std::span<const Block> request(std::size_t number) const {
    const std::size_t begin = number > 0 ? ends_[number - 1] : 0;
    return std::span(uses_).subspan(begin, ends_[number] - begin);
  }
  Block blocks() const { return static_cast<Block>(weights_.size()); }
  std::uint64_t weight_of(Block block) const { return weights_[block - 1]; }
  // With partial blocks.
  std::uint64_t requested() const { return requested_; }
  // The capacity at which nothing is evicted.
  std::uint64_t working_set() const { return working_set_; }
  // Requests whose length does not go with their number of ids.
  std::uint64_t misfits() const { return misfits_; }
  std::uint64_t block_tokens() const { return block_tokens_; }

 private:
  std::uint64_t block_tokens_ = 0;
  std::vector<std::uint64_t> weights_;
  std::vector<Block> uses_;
  std::vector<std::uint32_t> ends_;
  std::uint64_t requested_ = 0;
  std::uint64_t working_set_ = 0;
  std::uint64_t misfits_ = 0;
};

}  // namespace tiffin::trace
