// Implements Prompt, the immutable public wrapper of PrefixHashes.
#include <algorithm>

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
  const std::span<const Digest> all = hashes_->block_hashes(group);
  const std::span<const Digest> block_hashes = all.subspan(std::min(first, all.size()));
  std::vector<Digest> keys(block_hashes.size());
  std::ranges::transform(block_hashes, keys.begin(), KeyMaker(layout(), group, shard));
  return keys;
}

}  // namespace tiffin::kv
