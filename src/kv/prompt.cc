#include <algorithm>
#include <map>
#include <tuple>

#include "base/errors.h"
#include "kv/digest.h"
#include "tiffin/kv.h"

namespace tiffin::kv {
namespace {

Result<std::vector<Media>> sorted_media(std::vector<Media> media, std::uint64_t tokens) {
  for (const Media& item : media) {
    if (item.id.empty()) return invalid("a media item has no id; give a digest of its content");
    if (item.length == 0 || item.offset >= tokens) {
      return invalid(
          "media '{}' covers {} tokens from {}, and none of the prompt's {}; give the "
          "range of its placeholders",
          printable(item.id), item.length, item.offset, tokens);
    }
  }
  std::ranges::sort(media, {},
                    [](const Media& item) { return std::tie(item.offset, item.length, item.id); });
  return media;
}

// Media enter the chain in the block where they start, which carries them into all later ones.
std::vector<Digest> chain(Digest link, std::span<const Token> tokens, std::size_t block_tokens,
                          std::span<const Media> media) {
  std::vector<Digest> links;
  links.reserve(tokens.size() / block_tokens);
  for (std::size_t end = block_tokens; end <= tokens.size(); end += block_tokens) {
    Digester digester;
    digester.add('p', link).add('t', tokens.subspan(end - block_tokens, block_tokens));
    for (; !media.empty() && media[0].offset < end; media = media.subspan(1)) {
      digester.add('m', media[0].id).add('o', media[0].offset).add('l', media[0].length);
    }
    link = links.emplace_back(digester.finish());
  }
  return links;
}

}  // namespace

Result<Prompt> Prompt::create(const Layout& layout, std::span<const Token> tokens,
                              const Context& context) {
  if (tokens.size() > kMaxPromptTokens) {
    return invalid("the prompt has {} tokens and the limit is {}", tokens.size(), kMaxPromptTokens);
  }
  TIFFIN_LET(media, sorted_media(context.media, tokens.size()));
  const Digest root = Digester()
                          .add('Y', layout.digest())
                          .add('a', context.adapter)
                          .add('s', context.salt)
                          .finish();

  State state{layout, tokens.size(), {}, {}};
  std::map<std::uint32_t, std::size_t> chain_of_size;
  for (const Group& group : layout.groups()) {
    const auto [known, is_new] = chain_of_size.emplace(group.block_tokens, state.chains.size());
    if (is_new) state.chains.push_back(chain(root, tokens, group.block_tokens, media));
    state.chain_of_group.push_back(known->second);
  }
  return Prompt(std::move(state));
}

// Mixing by XOR is as strong as another digest, since both sides are digests, and it makes further
// groups and shards free.
std::vector<Digest> Prompt::keys(std::size_t group, std::uint32_t shard) const {
  const Digest part =
      Digester().add('Y', layout().digest()).add('g', group).add('h', shard).finish();
  std::vector<Digest> keys = state_->chains[state_->chain_of_group[group]];
  for (Digest& key : keys) std::ranges::transform(key, part, key.begin(), std::bit_xor<char>());
  return keys;
}

}  // namespace tiffin::kv
