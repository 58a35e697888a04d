// A whole trace in memory, reduced to what a cache sees of it.
#pragma once

#include <cstdint>
#include <istream>
#include <span>
#include <unordered_map>
#include <vector>

#include "trace/format.h"

namespace tiffin::trace {

inline constexpr std::uint64_t kMaxDistinctBlocks = std::uint64_t{1} << 24U;
inline constexpr std::uint64_t kMaxBlockUses = std::uint64_t{1} << 28U;
inline constexpr std::uint64_t kMaxBlockTokens = std::uint64_t{1} << 20U;

// What capacities and hits are counted in.
struct Measure {
  bool in_bytes = false;
  std::uint64_t block_tokens = 512;
};

// Numbered from 1, in the order of first use.
using Block = std::uint32_t;

class Trace {
 public:
  explicit Trace(Measure measure) : measure_(measure) {}
  // An error names the line.
  static Result<Trace> read(std::istream& text, Measure measure);
  Status add(const Request& request);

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

 private:
  Measure measure_;
  std::unordered_map<std::uint64_t, Block> numbers_;
  std::vector<std::uint64_t> weights_;
  std::vector<Block> uses_;
  std::vector<std::uint32_t> ends_;
  std::uint64_t requested_ = 0;
  std::uint64_t working_set_ = 0;
  std::uint64_t misfits_ = 0;
};

}  // namespace tiffin::trace
