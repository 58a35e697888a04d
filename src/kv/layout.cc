// Validates a Layout, and computes the digest that all of its block keys include.
#include <algorithm>
#include <numeric>
#include <string_view>

#include "kv/digest.h"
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
  return {};
}

}  // namespace

std::uint64_t dtype_bytes(std::string_view name) {
  const auto* found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found != std::end(kDtypes) ? found->bytes : 0;
}

std::uint64_t first_needed_block(const Group& group, std::uint64_t tokens) {
  switch (group.attention) {
    case Attention::kSliding:
      return (tokens - std::min(tokens, group.window - 1)) / group.block_tokens;
    case Attention::kRecurrent:
      return (tokens - std::min<std::uint64_t>(tokens, 1)) / group.block_tokens;
    case Attention::kChunked:
      return (tokens - (tokens % group.window)) / group.block_tokens;
    case Attention::kFull:
      break;
  }
  return 0;
}

Result<Layout> Layout::create(std::string_view model, std::string_view revision,
                              std::vector<Group> groups) {
  if (model.empty())
    return invalid("the model's name is empty; give one that identifies the weights");
  if (groups.empty() || groups.size() > kMaxGroups) {
    return invalid("the layout has {} groups; give 1 to {}", groups.size(), kMaxGroups);
  }
  Digester digester;
  digester.add('V', kKeyFormat).add('M', model).add('R', revision);
  std::uint64_t alignment = 1;
  for (const Group& group : groups) {
    TIFFIN_TRY(check_group(group));
    alignment = std::lcm(alignment, std::uint64_t{group.block_tokens});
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
  }
  return Layout({std::move(groups), digester.finish(), alignment});
}

std::uint64_t Layout::element_bytes(std::size_t group) const {
  return dtype_bytes(groups()[group].dtype);
}

std::uint64_t Layout::block_bytes(std::size_t group) const {
  return bytes_of_block(groups()[group]);
}

}  // namespace tiffin::kv
