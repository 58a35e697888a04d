// Splits a model's cache among ranks, and joins the layers that come out alike.
#include <algorithm>
#include <set>
#include <tuple>

#include "base/errors.h"
#include "base/sizes.h"
#include "tiffin/model.h"

namespace tiffin::kv {
namespace {

Status check(const Model& model, const Deployment& run) {
  if (run.tensor_parallel == 0 || run.tensor_parallel > kMaxShards || run.context_parallel == 0 ||
      run.tensor_parallel % run.context_parallel != 0) {
    return invalid(
        "the tensor- and context-parallel sizes are {} and {}; give 1 to {}, and a divisor",
        run.tensor_parallel, run.context_parallel, kMaxShards);
  }
  if (run.pipeline_parallel == 0 || run.pipeline_parallel > model.layers.size()) {
    return invalid("there are {} pipeline stages; give 1 to {}, the number of layers",
                   run.pipeline_parallel, model.layers.size());
  }
  if (run.block_tokens > kMaxBlockTokens) {
    return invalid("blocks have {} tokens; give 1 to {}", run.block_tokens, kMaxBlockTokens);
  }
  const std::set<std::uint64_t> windows(run.windows.begin(), run.windows.end());
  if (windows.contains(0)) return invalid("a window is 0; give each at least 1 token");
  if (windows.size() < 2 || model.source == Model::Source::kConfigWithLayerTypes) return {};
  if (model.source == Model::Source::kNoConfig) {
    return invalid(
        "variable windows need a model config, and none was given; pass the model's "
        "config, with its layer_types");
  }
  return invalid(
      "variable windows need each layer's type, and the config has no layer_types; add "
      "them, or give one window");
}

class GroupBuilder {
 public:
  GroupBuilder(const Model& model, const Deployment& run)
      : run_(run),
        model_dtype_(model.dtype.empty() ? "bfloat16" : model.dtype),
        layers_(model.layers.size()) {}

  Status add_attention(std::uint32_t layer, AttentionShape shape) {
    if (!run_.windows.empty()) {
      const std::uint64_t limit = run_.windows[attention_layers_++ % run_.windows.size()];
      if (shape.kind == Attention::kChunked && limit < shape.window) {
        return invalid("layer {} attends in chunks of {}; give it no shorter window", layer,
                       shape.window);
      }
      if (shape.kind == Attention::kFull || limit < shape.window) {
        shape.kind = Attention::kSliding;
        shape.window = limit;
      }
    }
    TIFFIN_LET(head_shards, shards_of(std::max<std::uint64_t>(shape.kv_heads, 1), "KV heads"));
    const std::uint32_t by_tokens = shape.kind == Attention::kFull ? run_.context_parallel : 1;
    if (run_.tensor_parallel / head_shards % by_tokens != 0) {
      return invalid(
          "{} ranks share each KV head, and cannot split its tokens {} ways; give a divisor",
          run_.tensor_parallel / head_shards, by_tokens);
    }
    Group group{.name = "kv",
                .layers = {layer},
                .dtype = run_.dtype.empty() ? model_dtype_ : run_.dtype,
                .block_tokens = run_.block_tokens * by_tokens,
                .page_shape = {2, shape.kv_heads / head_shards, run_.block_tokens, shape.head_dim},
                .shards = head_shards * by_tokens,
                .attention = shape.kind,
                .window = shape.window,
                .context_shards = by_tokens};
    if (shape.latent_dim != 0) {
      group.name = "latent";
      group.page_shape = {run_.block_tokens, shape.latent_dim};
    }
    add(group);
    if (shape.indexer_dim != 0) add_indexer(group, shape.indexer_dim);
    return {};
  }

  Status add_state(std::uint32_t layer, const StateShape& shape) {
    if (shape.heads % run_.tensor_parallel != 0) {
      return invalid("the model's {} recurrent heads do not divide among {} ranks; give a divisor",
                     shape.heads, run_.tensor_parallel);
    }
    TIFFIN_LET(group_shards,
               shards_of(std::max<std::uint64_t>(shape.groups, 1), "groups of heads"));
    const std::uint64_t heads = shape.heads / run_.tensor_parallel;
    const std::uint64_t channels =
        (heads * shape.head_channels) + (shape.groups / group_shards * shape.group_channels);
    Group group{.name = "conv",
                .layers = {layer},
                .dtype = model_dtype_,
                .block_tokens = run_.snapshot_tokens,
                .page_shape = {channels, shape.conv_kernel},
                .shards = run_.tensor_parallel,
                .attention = Attention::kRecurrent};
    add(group);
    group.name = "state";
    group.dtype = shape.state_dtype;
    group.page_shape = {heads, shape.head_state};
    if (shape.head_state != 0) add(group);
    return {};
  }

  std::vector<Group> take() { return std::move(groups_); }

 private:
  // With more ranks than parts, several ranks hold each.
  Result<std::uint32_t> shards_of(std::uint64_t parts, const char* name) const {
    if (parts % run_.tensor_parallel == 0) return run_.tensor_parallel;
    if (run_.tensor_parallel % parts == 0) return static_cast<std::uint32_t>(parts);
    return invalid("the model's {} {} do not divide among {} ranks; give a divisor or a multiple",
                   parts, name, run_.tensor_parallel);
  }

  // Every rank has all of it, in lockstep with the KV.
  void add_indexer(Group group, std::uint64_t width) {
    constexpr std::uint64_t kValuesPerScale = 128;
    const bool packed = run_.indexer_dtype.empty();
    group.name = "indexer";
    group.dtype = packed ? "uint8" : run_.indexer_dtype;
    group.page_shape = {group.block_tokens,
                        width + (packed ? sizeof(float) * divide_up(width, kValuesPerScale) : 0)};
    group.shards = group.context_shards = 1;
    add(group);
  }

  void add(Group group) {
    group.stage = static_cast<std::uint32_t>(std::uint64_t{group.layers[0]} *
                                             run_.pipeline_parallel / layers_);
    if (group.window != 0) group.name += fmt::format("-{}", group.window);
    if (run_.pipeline_parallel > 1) group.name += fmt::format("@{}", group.stage);
    const auto traits = [](const Group& of) {
      return std::tie(of.name, of.dtype, of.page_shape, of.attention, of.shards);
    };
    const auto same = std::ranges::find(groups_, traits(group), traits);
    if (same != groups_.end()) {
      same->layers.push_back(group.layers[0]);
    } else {
      groups_.push_back(std::move(group));
    }
  }

  const Deployment& run_;
  std::string model_dtype_;
  std::size_t layers_;
  std::size_t attention_layers_ = 0;
  std::vector<Group> groups_;
};

}  // namespace

Result<std::vector<Group>> groups_of(const Model& model, const Deployment& deployment) {
  TIFFIN_TRY(check(model, deployment));
  GroupBuilder builder(model, deployment);
  for (std::uint32_t number = 0; number < model.layers.size(); ++number) {
    const ModelLayer& layer = model.layers[number];
    if (layer.borrows_cache) continue;
    if (layer.attention) TIFFIN_TRY(builder.add_attention(number, *layer.attention));
    if (layer.state) TIFFIN_TRY(builder.add_state(number, *layer.state));
  }
  std::vector<Group> groups = builder.take();
  if (groups.empty()) return invalid("no layer of the model has a cache; check its layer_types");
  TIFFIN_TRY(Layout::create("any", "", groups));
  return groups;
}

std::uint32_t shard_of(const Group& group, std::uint32_t rank, std::uint32_t tensor_parallel) {
  const std::uint32_t head_shards = group.shards / group.context_shards;
  return (rank * head_shards / tensor_parallel * group.context_shards) +
         (rank % group.context_shards);
}

}  // namespace tiffin::kv
