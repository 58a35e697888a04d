// Splits a model's cache among ranks, and merges layers with identical pages into groups.
#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>

#include "tiffin/model.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::kv {
namespace {

// Returns the number of layer blocks, which are the units that pipeline stages divide.
std::uint64_t blocks_of(const Model& model) {
  return divide_up(model.layers.size(), std::max<std::uint64_t>(model.layers_per_block, 1));
}

// As in vLLM, leftover blocks go one each to the stages before the last, from back to front.
std::vector<std::uint32_t> stage_of_each_layer(const Model& model, std::uint32_t stages) {
  const std::uint64_t blocks = blocks_of(model);
  std::vector<std::uint32_t> stage_of_layer;
  for (std::uint32_t stage = 0; stage < stages; ++stage) {
    const std::uint64_t later = stages - 1 - stage;
    const std::uint64_t stage_blocks =
        (blocks / stages) + (later > 0 && later <= blocks % stages ? 1 : 0);
    stage_of_layer.insert(stage_of_layer.end(),
                          stage_blocks * std::max<std::uint64_t>(model.layers_per_block, 1), stage);
  }
  return stage_of_layer;
}

std::string kv_dtype_of(const Model& model, const Deployment& deployment) {
  std::string name =
      deployment.dtype.empty() || deployment.dtype == "auto" ? model.kv_dtype : deployment.dtype;
  if (name.empty()) return model.dtype.empty() ? "bfloat16" : model.dtype;
  if (name == "fp8_e5m2") return "float8_e5m2";
  if (name != "fp8" && name != "fp8_e4m3") return name;
  return model.kv_dtype == "fp8_ds_mla" ? model.kv_dtype : "float8_e4m3fn";
}

Status check(const Model& model, const Deployment& deployment) {
  if (deployment.tensor_parallel == 0 || deployment.tensor_parallel > kMaxShards ||
      deployment.context_parallel == 0 ||
      deployment.tensor_parallel % deployment.context_parallel != 0) {
    return invalid(
        "the tensor- and context-parallel sizes are {} and {}; give 1 to {}, and a divisor",
        deployment.tensor_parallel, deployment.context_parallel, kMaxShards);
  }
  if (deployment.pipeline_parallel == 0 || deployment.pipeline_parallel > blocks_of(model)) {
    return invalid("there are {} pipeline stages; give 1 to {}, the number of layers",
                   deployment.pipeline_parallel, blocks_of(model));
  }
  if (deployment.block_tokens == 0 || deployment.block_tokens > kMaxBlockTokens) {
    return invalid("blocks have {} tokens; give 1 to {}", deployment.block_tokens, kMaxBlockTokens);
  }
  const std::set<std::uint64_t> windows(deployment.windows.begin(), deployment.windows.end());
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
  GroupBuilder(const Model& model, const Deployment& deployment)
      : deployment_(deployment),
        model_dtype_(model.dtype.empty() ? "bfloat16" : model.dtype),
        kv_dtype_(kv_dtype_of(model, deployment)),
        stages_(stage_of_each_layer(model, deployment.pipeline_parallel)) {}

  Status add_attention(std::uint32_t layer, AttentionShape shape) {
    if (!deployment_.windows.empty()) {
      const std::uint64_t limit =
          deployment_.windows[attention_layers_++ % deployment_.windows.size()];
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
    const std::uint32_t context_split =
        shape.kind == Attention::kFull ? deployment_.context_parallel : 1;
    if (deployment_.tensor_parallel / head_shards % context_split != 0) {
      return invalid(
          "{} ranks share each KV head, and cannot split its tokens {} ways; give a divisor",
          deployment_.tensor_parallel / head_shards, context_split);
    }
    TIFFIN_LET(tokens, block_tokens(shape.indexer_ratio, context_split));
    Group group{.name = shape.latent_dim != 0 ? "latent" : "kv",
                .layers = {layer},
                .dtype = is_packed() ? "uint8" : kv_dtype_,
                .block_tokens = tokens * context_split,
                .page_shape = {},
                .shards = head_shards * context_split,
                .attention = shape.kind,
                .window = shape.window,
                .context_shards = context_split};
    TIFFIN_LET(page, page_of(shape, shape.kv_heads / head_shards, tokens));
    group.page_shape = std::move(page);
    add(group);
    if (shape.indexer_dim != 0)
      add_indexer(group, shape.indexer_dim, shape.indexer_ratio, shape.packed_indexer);
    return {};
  }

  // `window` is the layer's sliding attention, whose latents have the same format.
  Status add_compressed(std::uint32_t layer, const AttentionShape& window,
                        const CompressedShape& shape) {
    // The block size that vLLM gives these caches.
    constexpr std::uint64_t kBlockTokens = 256;
    const std::uint64_t ratio = std::max<std::uint64_t>(shape.ratio, 1);
    const std::uint32_t context_split = deployment_.context_parallel;
    TIFFIN_LET(tokens, block_tokens(std::lcm(kBlockTokens, ratio), context_split));
    TIFFIN_LET(page, page_of(window, 1, tokens / ratio));
    const Group group{.name = fmt::format("latent/{}", ratio),
                      .layers = {layer},
                      .dtype = is_packed() ? "uint8" : kv_dtype_,
                      .block_tokens = tokens * context_split,
                      .page_shape = std::move(page),
                      .shards = context_split,
                      .context_shards = context_split};
    add(group);
    if (shape.indexer_dim != 0) add_indexer(group, shape.indexer_dim, ratio, true);
    if (shape.state_tokens == 0) return {};
    add({.name = fmt::format("compressor/{}", ratio),
         .layers = {layer},
         .dtype = "float32",
         .block_tokens = deployment_.snapshot_tokens,
         .page_shape = {shape.state_tokens, shape.state_dim},
         .attention = Attention::kRecurrent});
    return {};
  }

  Status add_state(std::uint32_t layer, const StateShape& shape) {
    if (shape.heads % deployment_.tensor_parallel != 0) {
      return invalid("the model's {} recurrent heads do not divide among {} ranks; give a divisor",
                     shape.heads, deployment_.tensor_parallel);
    }
    TIFFIN_LET(group_shards,
               shards_of(std::max<std::uint64_t>(shape.groups, 1), "groups of heads"));
    const std::uint64_t heads = shape.heads / deployment_.tensor_parallel;
    const std::uint64_t channels =
        (heads * shape.head_channels) + (shape.groups / group_shards * shape.group_channels);
    Group group{.name = "conv",
                .layers = {layer},
                .dtype = model_dtype_,
                .block_tokens = deployment_.snapshot_tokens,
                .page_shape = {channels, shape.conv_kernel},
                .shards = deployment_.tensor_parallel,
                .attention = Attention::kRecurrent};
    if (shape.conv_kernel != 0) add(group);
    group.name = "state";
    group.dtype = shape.state_dtype;
    group.page_shape = {heads, shape.head_state};
    if (shape.head_state != 0) add(group);
    return {};
  }

  std::vector<Group> release_groups() { return std::move(groups_); }

 private:
  // Returns the number of distinct shards. With more ranks than parts, each part is replicated.
  Result<std::uint32_t> shards_of(std::uint64_t parts, const char* name) const {
    if (parts % deployment_.tensor_parallel == 0) return deployment_.tensor_parallel;
    if (deployment_.tensor_parallel % parts == 0) return static_cast<std::uint32_t>(parts);
    return invalid("the model's {} {} do not divide among {} ranks; give a divisor or a multiple",
                   parts, name, deployment_.tensor_parallel);
  }

  // These formats pack values and scales together as bytes.
  bool is_packed() const { return kv_dtype_ == "fp8_ds_mla" || kv_dtype_ == "nvfp4"; }

  // Returns the block size on one rank, increased to a common multiple with `multiple`.
  Result<std::uint32_t> block_tokens(std::uint64_t multiple, std::uint32_t ranks) const {
    const std::uint64_t tokens =
        std::lcm(std::uint64_t{deployment_.block_tokens}, std::max<std::uint64_t>(multiple, 1));
    if (tokens <= kMaxBlockTokens / ranks) return static_cast<std::uint32_t>(tokens);
    return invalid("blocks would have over {} tokens; give a small multiple of {}", kMaxBlockTokens,
                   multiple);
  }

  Result<std::vector<std::uint64_t>> page_of(const AttentionShape& shape, std::uint64_t heads,
                                             std::uint64_t rows) const {
    using Shape = std::vector<std::uint64_t>;
    const bool nvfp4 = kv_dtype_ == "nvfp4";
    if ((nvfp4 && shape.latent_dim != 0) || (kv_dtype_ == "fp8_ds_mla" && shape.packed_bytes == 0))
      return invalid("this model's KV has no known form in {}; give another dtype", kv_dtype_);
    if (shape.latent_dim != 0)
      return Shape{rows, is_packed() ? shape.packed_bytes : shape.latent_dim};
    // NVFP4 has two values in a byte, and a scale of one byte for each 16.
    const auto stored = [&](std::uint64_t width) {
      return nvfp4 ? divide_up(width, 2) + divide_up(width, 16) : width;
    };
    if (shape.value_dim == 0) return Shape{2, heads, rows, stored(shape.head_dim)};
    return Shape{heads, rows, stored(shape.head_dim) + stored(shape.value_dim)};
  }

  // An indexer's cache is replicated on every rank, and shares its page numbers with the KV.
  void add_indexer(Group group, std::uint64_t width, std::uint64_t ratio, bool packed_by_default) {
    constexpr std::uint64_t kValuesPerScale = 128;
    const bool packed = deployment_.indexer_dtype.empty() && packed_by_default;
    const char* const default_dtype = packed ? "uint8" : "bfloat16";
    group.name = ratio > 1 ? fmt::format("indexer/{}", ratio) : "indexer";
    group.dtype = deployment_.indexer_dtype.empty() ? default_dtype : deployment_.indexer_dtype;
    group.page_shape = {group.block_tokens / std::max<std::uint64_t>(ratio, 1),
                        width + (packed ? sizeof(float) * divide_up(width, kValuesPerScale) : 0)};
    group.shards = group.context_shards = 1;
    add(group);
  }

  void add(Group group) {
    group.stage = stages_[group.layers[0]];
    if (group.window != 0) group.name += fmt::format("-{}", group.window);
    if (deployment_.pipeline_parallel > 1) group.name += fmt::format("@{}", group.stage);
    const auto traits = [](const Group& entry) {
      return std::tie(entry.name, entry.dtype, entry.page_shape, entry.attention, entry.shards);
    };
    const auto same = std::ranges::find(groups_, traits(group), traits);
    if (same != groups_.end()) {
      same->layers.push_back(group.layers[0]);
    } else {
      groups_.push_back(std::move(group));
    }
  }

  const Deployment& deployment_;
  std::string model_dtype_;
  std::string kv_dtype_;
  std::vector<std::uint32_t> stages_;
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
    if (layer.attention && layer.compressed)
      TIFFIN_TRY(builder.add_compressed(number, *layer.attention, *layer.compressed));
    if (layer.state) TIFFIN_TRY(builder.add_state(number, *layer.state));
  }
  std::vector<Group> groups = builder.release_groups();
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
