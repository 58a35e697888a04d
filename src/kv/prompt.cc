// Implements Prompt, the immutable public wrapper of PrefixHashes.
#include "kv/locations.h"
#include "kv/prefix_hashes.h"
#include "util/errors.h"

namespace tiffin::kv {

Result<Prompt> Prompt::create(const Layout& layout, std::span<const Token> tokens,
                              const Context& context) {
  TIFFIN_LET(hashes, PrefixHashes::create(layout, tokens, context));
  return Prompt(std::make_shared<const PrefixHashes>(std::move(hashes)));
}

Result<Prompt> Prompt::extended(std::span<const Token> tokens) const {
  auto longer = std::make_shared<PrefixHashes>(*hashes_);
  TIFFIN_TRY(longer->extend(tokens));
  return Prompt(std::move(longer));
}

const Layout& Prompt::layout() const { return hashes_->layout(); }

std::uint64_t Prompt::tokens() const { return hashes_->tokens(); }

std::vector<Digest> Prompt::keys(std::size_t group, std::uint32_t shard,
                                 std::uint64_t first) const {
  return keys(group, shard, first, Locations());
}

std::vector<Digest> Prompt::keys(std::size_t group, std::uint32_t shard, std::uint64_t first,
                                 const Locations& leased) const {
  const std::span<const Digest> block_hashes = hashes_->block_hashes(group);
  const LayerRange own = own_split(layout().groups()[group]).front();
  ObjectKeys key_of(layout());
  std::vector<Digest> keys;
  for (std::uint64_t block = first; block < block_hashes.size(); ++block) {
    const LayerSplit* other = leased.state().split_of(layout(), group, block);
    keys.push_back(
        key_of({static_cast<std::uint32_t>(group), shard, other != nullptr ? other->front() : own},
               block_hashes[block]));
  }
  return keys;
}

}  // namespace tiffin::kv
