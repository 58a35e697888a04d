// Validates a Layout, and computes the digest that all of its block keys include.
#include <algorithm>
#include <numeric>
#include <string_view>

#include "kv/digest.h"
#include "kv/stored_objects.h"
#include "tiffin/kv.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::kv {
namespace {

// Change this whenever the keys or the byte order of a block change.
constexpr std::string_view kKeyFormat = "tiffin-kv-1";

struct Dtype {
  std::string_view name;
  std::uint64_t bytes;
};

constexpr Dtype kDtypes[] = {
    {"float64", 8},       {"float32", 4},         {"float16", 2},     {"bfloat16", 2},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
    {"int64", 8},         {"int32", 4},           {"int16", 2},       {"int8", 1},
    {"uint8", 1},
};

// Returns 0 if the block is empty or too large.
std::uint64_t bytes_of_block(const Group& group) {
  std::uint64_t bytes = dtype_bytes(group.dtype) * group.layers.size();
  for (const std::uint64_t length : group.page_shape) {
    if (__builtin_mul_overflow(bytes, length, &bytes)) return 0;
  }
  return bytes <= kMaxValueBytes ? bytes : 0;
}

Status check_canonical(const Group& group, const Canonical& engine) {
  const std::string name = printable(group.name);
  if (group.attention == Attention::kRecurrent || group.context_shards != 1 || group.stage != 0) {
    return invalid(
        "group '{}' is canonical, so it cannot have recurrent state, context shards or a stage; "
        "give the stages in stage_layers",
        name);
  }
  if (group.page_shape.size() != 2 || group.page_shape[0] != group.block_tokens) {
    return invalid("group '{}' is canonical; give one head's page_shape, [{}, width]", name,
                   group.block_tokens);
  }
  if (engine.page_tokens == 0 || engine.page_tokens % group.block_tokens != 0) {
    return invalid("group '{}' has pages of {} tokens; give a multiple of its blocks of {}", name,
                   engine.page_tokens, group.block_tokens);
  }
  if (group.layers.size() > kMaxCanonicalLayers) {
    return invalid("group '{}' is canonical and has {} layers; split it into groups of up to {}",
                   name, group.layers.size(), kMaxCanonicalLayers);
  }
  const std::uint64_t staged =
      std::accumulate(engine.stage_layers.begin(), engine.stage_layers.end(), std::uint64_t{0});
  if (!engine.stage_layers.empty() && staged != group.layers.size()) {
    return invalid("group '{}' has {} layers and its stages hold {}; give each layer one stage",
                   name, group.layers.size(), staged);
  }
  return {};
}

Status check_group(const Group& group) {
  const std::string name = printable(group.name);
  if (dtype_bytes(group.dtype) == 0) {
    return invalid(
        "group '{}' has the unknown dtype '{}'; use torch's name for it, such as "
        "bfloat16, or uint8 for opaque bytes",
        name, printable(group.dtype));
  }
  if (group.layers.empty()) return invalid("group '{}' has no layers; list at least one", name);
  if (group.page_shape.empty() || bytes_of_block(group) == 0) {
    return invalid("group '{}' has an empty or oversized page; give the length of each axis", name);
  }
  if (group.block_tokens == 0 || group.block_tokens > kMaxBlockTokens) {
    return invalid("group '{}' has blocks of {} tokens; give 1 to {}", name, group.block_tokens,
                   kMaxBlockTokens);
  }
  if (group.shards == 0 || group.shards > kMaxShards) {
    return invalid("group '{}' has {} shards; give 1 to {}", name, group.shards, kMaxShards);
  }
  if (group.context_shards == 0 || group.shards % group.context_shards != 0 ||
      group.block_tokens % group.context_shards != 0) {
    return invalid(
        "group '{}' has {} context shards; they must divide its {} shards and its blocks of {} "
        "tokens",
        name, group.context_shards, group.shards, group.block_tokens);
  }
  const bool has_window =
      group.attention == Attention::kSliding || group.attention == Attention::kChunked;
  if (has_window != (group.window != 0) || group.window > kMaxPromptTokens) {
    return invalid(
        "group '{}' has a window of {} tokens; give sliding and chunked groups one of 1 to {}, and "
        "others none",
        name, group.window, kMaxPromptTokens);
  }
  return group.canonical ? check_canonical(group, *group.canonical) : Status();
}

std::uint64_t first_needed_token(const Group& group, std::uint64_t tokens) {
  switch (group.attention) {
    case Attention::kSliding:
      return tokens - std::min(tokens, group.window - 1);
    case Attention::kRecurrent:
      return tokens - std::min<std::uint64_t>(tokens, 1);
    case Attention::kChunked:
      return tokens - (tokens % group.window);
    case Attention::kFull:
      break;
  }
  return 0;
}

}  // namespace

std::uint64_t dtype_bytes(std::string_view name) {
  const auto* found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found != std::end(kDtypes) ? found->bytes : 0;
}

std::uint64_t first_needed_block(const Group& group, std::uint64_t tokens) {
  return first_needed_token(group, tokens) / page_tokens(group) * blocks_per_page(group);
}

Result<Layout> Layout::create(std::string_view model, std::string_view revision,
                              std::vector<Group> groups) {
  if (model.empty())
    return invalid("the model's name is empty; give one that identifies the weights");
  if (groups.empty() || groups.size() > kMaxGroups) {
    return invalid("the layout has {} groups; give 1 to {}", groups.size(), kMaxGroups);
  }
  Digester digester;
  Digester engine;
  digester.add('V', kKeyFormat).add('M', model).add('R', revision);
  std::uint64_t alignment = 1;
  for (const Group& group : groups) {
    TIFFIN_TRY(check_group(group));
    alignment = std::lcm(alignment, std::uint64_t{page_tokens(group)});
    if (alignment > kMaxBlockTokens) {
      return invalid(
          "the groups' block sizes have no common multiple up to {} tokens; choose block sizes "
          "that divide one another",
          kMaxBlockTokens);
    }
    digester.add('G', group.name)
        .add('A', static_cast<std::uint64_t>(group.attention))
        .add('L', group.layers)
        .add('D', group.dtype)
        .add('B', group.block_tokens)
        .add('S', group.page_shape)
        .add('F', group.page_format)
        .add('N', group.shards);
    if (group.window != 0) digester.add('W', group.window);
    if (group.context_shards != 1) digester.add('C', group.context_shards);
    if (group.stage != 0) digester.add('P', group.stage);
    if (!group.canonical) continue;
    digester.add('K', std::uint64_t{1});
    engine.add('B', group.canonical->page_tokens).add('P', group.canonical->stage_layers);
  }
  const Digest digest = digester.finish();
  return Layout({std::move(groups), digest, engine.add('Y', digest).finish(), alignment});
}

std::uint64_t Layout::element_bytes(std::size_t group) const {
  return dtype_bytes(groups()[group].dtype);
}

std::uint64_t Layout::block_bytes(std::size_t group) const {
  return bytes_of_block(groups()[group]);
}

}  // namespace tiffin::kv
