// What a model caches, read from its Hugging Face config, and the groups that hold it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

inline constexpr std::size_t kMaxConfigBytes = std::size_t{16} << 20;
inline constexpr std::uint64_t kMaxLayers = 4096;

struct AttentionShape {
  Attention kind = Attention::kFull;
  std::uint64_t window = 0;
  std::uint64_t query_heads = 0;
  std::uint64_t kv_heads = 0;
  std::uint64_t head_dim = 0;
  std::uint64_t latent_dim = 0;   // With MLA, all that a token caches; `kv_heads` is then 0.
  std::uint64_t indexer_dim = 0;  // Of a sparse-attention indexer's key.
  std::uint64_t top_tokens = 0;   // How many tokens the indexer lets a query see.
};

// A convolution's last inputs and, for most mixers, a state for each head.
struct StateShape {
  std::uint64_t conv_kernel = 0;
  std::uint64_t heads = 0;
  std::uint64_t head_channels = 0;  // Of the convolution.
  std::uint64_t groups = 0;         // Of heads, which share further channels.
  std::uint64_t group_channels = 0;
  std::uint64_t head_state = 0;  // Values.
  std::string state_dtype = "float32";
};

struct ModelLayer {
  std::optional<AttentionShape> attention;
  std::optional<StateShape> state;
  bool borrows_cache = false;  // It attends to another layer's KV.
};

struct Model {
  enum class Source : std::uint8_t { kNoConfig, kConfig, kConfigWithLayerTypes };

  // `json` is the text of config.json, in UTF-8 or UTF-16. A nested text_config is used if present.
  static Result<Model> from_config(std::string_view json);
  // Layers of plain full attention.
  static Result<Model> uniform(std::uint64_t layers, std::uint64_t kv_heads,
                               std::uint64_t head_dim);

  // An estimate: two for each active weight and token, and the attention.
  double prefill_flops(std::uint64_t tokens) const;

  Source source = Source::kNoConfig;
  std::string type;
  std::string dtype;             // Empty if the config does not say.
  std::uint64_t max_tokens = 0;  // 0 if it does not say.
  double active_weights = 0;     // Outside the embeddings.
  std::vector<ModelLayer> layers;
};

// How an engine runs a model.
struct Deployment {
  std::uint32_t block_tokens = 16;      // On each rank.
  std::uint32_t snapshot_tokens = 256;  // The block size of recurrent state.
  std::string dtype = {};               // Of the KV. The model's if empty, or else bfloat16.
  // If empty, a key is in fp8, with a scale of 4 bytes for each 128 values.
  std::string indexer_dtype = {};
  std::uint32_t tensor_parallel = 1;
  std::uint32_t pipeline_parallel = 1;
  std::uint32_t context_parallel = 1;  // Ranks that would hold the same heads split the tokens.
  // Limits on the attention layers' windows, repeated over them. Several different ones need a
  // config that says which layers those are.
  std::vector<std::uint64_t> windows = {};
};

// Pages are [2, heads, tokens, head_dim] for keys and values, [tokens, width] for a latent or an
// indexer, [channels, kernel] for a convolution and [heads, values] for a state.
Result<std::vector<Group>> groups_of(const Model& model, const Deployment& deployment = {});

// Which shard of such a group a rank holds. Ranks are counted within their stage.
std::uint32_t shard_of(const Group& group, std::uint32_t rank, std::uint32_t tensor_parallel);

}  // namespace tiffin::kv
