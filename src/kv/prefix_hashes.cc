#include "kv/prefix_hashes.h"

#include <algorithm>
#include <tuple>

#include "kv/digest.h"
#include "util/errors.h"

namespace tiffin::kv {
namespace {

Result<std::vector<Media>> sorted_media(std::vector<Media> media, std::uint64_t tokens) {
  for (const Media& item : media) {
    if (item.id.empty()) return invalid("a media item has no id; give a digest of its content");
    if (item.length == 0 || item.offset >= tokens) {
      return invalid(
          "media '{}' has length {} and offset {}, so it covers none of the prompt's {} tokens; "
          "give the range of its placeholders",
          printable(item.id), item.length, item.offset, tokens);
    }
  }
  std::ranges::sort(media, {},
                    [](const Media& item) { return std::tie(item.offset, item.length, item.id); });
  return media;
}

}  // namespace

Result<PrefixHashes> PrefixHashes::create(const Layout& layout, std::span<const Token> tokens,
                                          const Context& context, BlockHashCache* cache) {
  TIFFIN_LET(media, sorted_media(context.media, tokens.size()));
  PrefixHashes result(layout);
  result.media_ = std::move(media);
  result.root_ = Digester()
                     .add('Y', layout.digest())
                     .add('a', context.adapter)
                     .add('s', context.salt)
                     .finish();
  for (const Group& group : layout.groups()) {
    const auto same = std::ranges::find(result.chains_, group.block_tokens, &Chain::block_tokens);
    result.chain_of_group_.push_back(static_cast<std::size_t>(same - result.chains_.begin()));
    if (same == result.chains_.end()) result.chains_.push_back({group.block_tokens, {}, {}});
  }
  TIFFIN_TRY(result.extend(tokens, cache));
  return result;
}

Status PrefixHashes::extend(std::span<const Token> tokens, BlockHashCache* cache) {
  if (tokens_ + tokens.size() > kMaxPromptTokens) {
    return invalid("the prompt has {} tokens and the limit is {}", tokens_ + tokens.size(),
                   kMaxPromptTokens);
  }
  tokens_ += tokens.size();
  Digester digester;
  for (Chain& chain : chains_) {
    if (chain.block_hashes.empty()) chain.block_hashes.reserve(tokens_ / chain.block_tokens);
    std::span<const Token> rest = tokens;
    while (chain.tail.size() + rest.size() >= chain.block_tokens) {
      const std::span<const Token> part = rest.first(chain.block_tokens - chain.tail.size());
      if (!chain.tail.empty()) chain.tail.insert(chain.tail.end(), part.begin(), part.end());
      append_hash(chain, chain.tail.empty() ? part : chain.tail, cache, digester);
      chain.tail.clear();
      rest = rest.subspan(part.size());
    }
    chain.tail.insert(chain.tail.end(), rest.begin(), rest.end());
  }
  return {};
}

void PrefixHashes::truncate(std::span<const Token> kept) {
  tokens_ = kept.size();
  media_.resize(media_.size() - media_from(tokens_).size());
  for (Chain& chain : chains_) {
    chain.block_hashes.resize(tokens_ / chain.block_tokens);
    const std::span<const Token> tail = kept.last(tokens_ % chain.block_tokens);
    chain.tail.assign(tail.begin(), tail.end());
  }
}

std::span<const Media> PrefixHashes::media_from(std::uint64_t token) const {
  return {std::ranges::lower_bound(media_, token, {}, &Media::offset), media_.end()};
}

std::uint64_t PrefixHashes::next_media(std::uint64_t token) const {
  const std::span<const Media> later = media_from(token);
  return later.empty() ? UINT64_MAX : later[0].offset;
}

// A media item is hashed into the block where it starts. Chaining carries it into all later blocks.
void PrefixHashes::append_hash(Chain& chain, std::span<const Token> block, BlockHashCache* cache,
                               Digester& digester) const {
  const std::uint64_t start = chain.block_hashes.size() * chain.block_tokens;
  const Digest& parent = chain.block_hashes.empty() ? root_ : chain.block_hashes.back();
  if (cache != nullptr && next_media(start) >= start + chain.block_tokens) {
    if (const Digest* block_hash = cache->find(chain.block_hashes.size(), parent, block)) {
      chain.block_hashes.push_back(*block_hash);
      return;
    }
  }
  digester.add('p', parent).add('t', block);
  for (const Media& item : media_from(start)) {
    if (item.offset >= start + chain.block_tokens) break;
    digester.add('m', item.id).add('o', item.offset).add('l', item.length);
  }
  chain.block_hashes.push_back(digester.finish());
}

std::vector<std::string_view> as_keys(std::span<const Digest> digests) {
  std::vector<std::string_view> keys(digests.size());
  std::ranges::transform(digests, keys.begin(), [](const Digest& digest) {
    return std::string_view(digest.data(), digest.size());
  });
  return keys;
}

std::vector<Digest> keys_of(const PrefixHashes& hashes, std::span<const ObjectId> objects) {
  ObjectKeys key_of(hashes.layout());
  std::vector<Digest> keys;
  keys.reserve(objects.size());
  for (const auto& [chain, block] : objects)
    keys.push_back(key_of(chain, hashes.block_hashes(chain.group)[block]));
  return keys;
}

}  // namespace tiffin::kv
