#include "kv/block_list.h"

#include <algorithm>

namespace tiffin::kv {
namespace {

std::string_view as_key(const Digest& digest) { return {digest.data(), digest.size()}; }

}  // namespace

BlockList::BlockList(const Prompt& prompt, std::vector<Strand> strands, std::uint64_t start,
                     std::uint64_t stop)
    : strands_(std::move(strands)),
      start_(start),
      stop_(stop),
      alignment_(prompt.layout().alignment()) {
  std::vector<std::uint64_t> block_tokens;
  std::vector<std::uint32_t> next;
  for (const Strand& strand : strands_) {
    chains_.push_back(prompt.keys(strand.group, strand.shard));
    block_tokens.push_back(prompt.layout().groups()[strand.group].block_tokens);
    next.push_back(static_cast<std::uint32_t>(start / block_tokens.back()));
    blocks_per_step_ += alignment_ / block_tokens.back();
  }
  blocks_.reserve((((stop - start) / alignment_) + 1) * blocks_per_step_);
  keys_.reserve(blocks_.capacity());
  for (std::uint64_t step = start; step < stop; step += alignment_) {
    const std::uint64_t end = std::min(stop, step + alignment_);
    for (std::uint32_t strand = 0; strand < strands_.size(); ++strand) {
      for (; (next[strand] + 1) * block_tokens[strand] <= end; ++next[strand]) {
        blocks_.push_back({strand, next[strand]});
        keys_.push_back(as_key(chains_[strand][next[strand]]));
      }
    }
  }
}

std::string_view BlockList::parent(std::size_t at) const {
  const Block& block = blocks_[at];
  return block.number > 0 ? as_key(chains_[block.strand][block.number - 1]) : std::string_view();
}

BlockList::Prefix BlockList::longest_prefix(const std::function<bool(std::size_t)>& present) const {
  std::size_t leading = 0;
  while (leading < size() && present(leading)) ++leading;
  const std::size_t steps = std::min(leading / blocks_per_step_, (stop_ - start_) / alignment_);
  return {start_ + (steps * alignment_), steps * blocks_per_step_};
}

}  // namespace tiffin::kv
