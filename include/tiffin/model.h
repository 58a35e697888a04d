// What a model caches, read from its Hugging Face config, and the groups that hold it.
#pragma once

#include <cstdint>
#include <filesystem>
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
  std::uint64_t latent_dim = 0;     // With MLA, all that a token caches; `kv_heads` is then 0.
  std::uint64_t indexer_dim = 0;    // Of a sparse-attention indexer's key.
  std::uint64_t top_tokens = 0;     // How many tokens the indexer lets a query see.
  std::uint64_t value_dim = 0;      // 0 if values are as wide as keys.
  std::uint64_t packed_bytes = 0;   // Of the latent in fp8_ds_mla; 0 if it has no such form.
  std::uint64_t indexer_ratio = 1;  // The indexer keeps one key for this many tokens.
  bool packed_indexer = true;       // Its keys are in fp8 with scales, or else in bfloat16.
};

// What DeepSeek V4 keeps beside a layer's window: one more latent for every `ratio` tokens.
struct CompressedShape {
  std::uint64_t ratio = 1;
  std::uint64_t indexer_dim = 0;
  // The compressor's inputs for the last tokens, in float32.
  std::uint64_t state_tokens = 0;
  std::uint64_t state_dim = 0;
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
  std::optional<CompressedShape> compressed = std::nullopt;
};

struct Model {
  enum class Source : std::uint8_t { kNoConfig, kConfig, kConfigWithLayerTypes };

  // `json` is the text of config.json, in UTF-8 or UTF-16. A nested text_config is used if present.
  // A config whose cache is not understood is an error.
  static Result<Model> from_config(std::string_view json);
  // `path` is a config.json or its folder. An hf_quant_config.json beside it is read too.
  static Result<Model> from_file(const std::filesystem::path& path);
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
  std::string kv_dtype = {};  // Empty unless the checkpoint or its family has the KV quantized.
  std::uint64_t layers_per_block = 1;  // A pipeline keeps the layers of a block together.
};

// How an engine runs a model.
struct Deployment {
  std::uint32_t block_tokens = 16;      // On each rank.
  std::uint32_t snapshot_tokens = 256;  // The block size of recurrent state.
  // Of the KV: a dtype, or fp8, fp8_ds_mla or nvfp4. If empty, the model's `kv_dtype`, its `dtype`,
  // or else bfloat16.
  std::string dtype = {};
  // If empty, as AttentionShape::packed_indexer says. A scale takes 4 bytes for each 128 values.
  std::string indexer_dtype = {};
  std::uint32_t tensor_parallel = 1;
  std::uint32_t pipeline_parallel = 1;
  std::uint32_t context_parallel = 1;  // Ranks that would hold the same heads split the tokens.
  // Limits on the attention layers' windows, repeated over them. Several different ones need a
  // config that says which layers those are.
  std::vector<std::uint64_t> windows = {};
};

// Pages are [2, heads, tokens, head_dim] for keys and values, or [heads, tokens, both widths] if
// those differ; [rows, width] for a latent, an indexer or a compressor; [channels, kernel] for a
// convolution; and [heads, values] for a state.
Result<std::vector<Group>> groups_of(const Model& model, const Deployment& deployment = {});

// Which shard of such a group a rank holds. Ranks are counted within their stage.
std::uint32_t shard_of(const Group& group, std::uint32_t rank, std::uint32_t tensor_parallel);

}  // namespace tiffin::kv
