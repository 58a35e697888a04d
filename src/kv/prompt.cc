#include <algorithm>

#include "kv/chains.h"
#include "util/errors.h"

namespace tiffin::kv {

Result<Prompt> Prompt::create(const Layout& layout, std::span<const Token> tokens,
                              const Context& context) {
  TIFFIN_LET(chains, Chains::create(layout, tokens, context));
  return Prompt(std::make_shared<const Chains>(std::move(chains)));
}

Result<Prompt> Prompt::extended(std::span<const Token> tokens) const {
  auto longer = std::make_shared<Chains>(*chains_);
  TIFFIN_TRY(longer->extend(tokens));
  return Prompt(std::move(longer));
}

const Layout& Prompt::layout() const { return chains_->layout(); }

std::uint64_t Prompt::tokens() const { return chains_->tokens(); }

std::vector<Digest> Prompt::keys(std::size_t group, std::uint32_t shard,
                                 std::uint64_t first) const {
  const std::span<const Digest> all = chains_->links(group);
  const std::span<const Digest> links = all.subspan(std::min(first, all.size()));
  std::vector<Digest> keys(links.size());
  std::ranges::transform(links, keys.begin(), KeyMaker(layout(), group, shard));
  return keys;
}

}  // namespace tiffin::kv
