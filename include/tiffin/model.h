// Derives the shape of a model's KV cache from its Hugging Face config, and the groups of a Layout
// from that shape. The functions are thread-safe, and keep no reference to their arguments.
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

// What an attention layer caches for each token.
struct AttentionShape {
  Attention kind = Attention::kFull;
  std::uint64_t window = 0;
  std::uint64_t query_heads = 0;
  std::uint64_t kv_heads = 0;
  std::uint64_t head_dim = 0;
  std::uint64_t latent_dim = 0;     // For MLA, the values cached per token. `kv_heads` is then 0.
  std::uint64_t indexer_dim = 0;    // The width of a sparse-attention indexer's key.
  std::uint64_t top_tokens = 0;     // The number of tokens that the indexer selects per query.
  std::uint64_t value_dim = 0;      // 0 if values are as wide as keys.
  std::uint64_t packed_bytes = 0;   // The latent's size in fp8_ds_mla, or 0 if unsupported.
  std::uint64_t indexer_ratio = 1;  // The indexer keeps one key for this many tokens.
  bool packed_indexer = true;       // Indexer keys are fp8 with scales if true, else bfloat16.
};

// What DeepSeek V4 caches in addition to a layer's window: one latent per `ratio` tokens.
struct CompressedShape {
  std::uint64_t ratio = 1;
  std::uint64_t indexer_dim = 0;
  // The compressor's inputs for the last tokens, in float32.
  std::uint64_t state_tokens = 0;
  std::uint64_t state_dim = 0;
};

// What a recurrent layer caches for each sequence: the last inputs of a convolution and, in most
// architectures, a state for each head.
struct StateShape {
  std::uint64_t conv_kernel = 0;
  std::uint64_t heads = 0;
  std::uint64_t head_channels = 0;  // Convolution channels per head.
  std::uint64_t groups = 0;         // Groups of heads. Each shares `group_channels` more channels.
  std::uint64_t group_channels = 0;
  std::uint64_t head_state = 0;  // The number of values in one head's state.
  std::string state_dtype = "float32";
};

struct ModelLayer {
  std::optional<AttentionShape> attention;
  std::optional<StateShape> state;
  bool borrows_cache = false;  // The layer attends to another layer's KV and stores none.
  std::optional<CompressedShape> compressed = std::nullopt;
};

struct Model {
  enum class Source : std::uint8_t { kNoConfig, kConfig, kConfigWithLayerTypes };

  // Parses the text of a config.json, in UTF-8 or UTF-16. A nested text_config is used if present.
  // Fails with kInvalidArgument if the config is malformed or describes an unsupported cache.
  static Result<Model> from_config(std::string_view json);
  // Like from_config(), but reads `path`, which is a config.json or its folder. Also reads an
  // hf_quant_config.json in the same folder. Fails with kInvalidArgument if a file is unreadable.
  static Result<Model> from_file(const std::filesystem::path& path);
  // Returns a model whose layers all have the same full attention. No argument may be 0.
  static Result<Model> uniform(std::uint64_t layers, std::uint64_t kv_heads,
                               std::uint64_t head_dim);

  // Estimates the FLOPs to prefill `tokens`: two per active weight and token, plus the attention.
  double prefill_flops(std::uint64_t tokens) const;

  Source source = Source::kNoConfig;
  std::string type;
  std::string dtype;             // Empty if the config does not specify it.
  std::uint64_t max_tokens = 0;  // 0 if the config does not specify it.
  double active_weights = 0;     // Weights used per token, excluding the embeddings.
  std::vector<ModelLayer> layers;
  std::string kv_dtype = {};  // Empty unless the checkpoint or its model family quantizes the KV.
  std::uint64_t layers_per_block = 1;  // Pipeline stages split the layers at multiples of this.
};

// How an engine runs a model.
struct Deployment {
  std::uint32_t block_tokens = 16;      // On each rank.
  std::uint32_t snapshot_tokens = 256;  // The block size of recurrent state.
  // The KV's dtype, or fp8, fp8_ds_mla or nvfp4. Defaults to the model's `kv_dtype`, then to its
  // `dtype`, then to bfloat16.
  std::string dtype = {};
  // The dtype of an indexer's keys. If empty, AttentionShape::packed_indexer selects it; packed
  // keys have a 4-byte scale per 128 values.
  std::string indexer_dtype = {};
  std::uint32_t tensor_parallel = 1;
  std::uint32_t pipeline_parallel = 1;
  std::uint32_t context_parallel = 1;  // Splits tokens among ranks that hold the same heads.
  // Upper limits on the attention layers' windows. The list is repeated to cover all those layers.
  // Different limits require a config that gives each layer's type.
  std::vector<std::uint64_t> windows = {};
};

// Returns the groups that hold the model's cache. Fails with kInvalidArgument if the model cannot
// be deployed this way. The page shapes are:
//   keys and values                 [2, heads, tokens, head_dim]
//   the same, of different widths   [heads, tokens, key width + value width]
//   a latent, indexer or compressor [rows, width]
//   a convolution                   [channels, kernel]
//   a recurrent state               [heads, values]
Result<std::vector<Group>> groups_of(const Model& model, const Deployment& deployment = {});

// Returns the shard that `rank` holds of a group from groups_of(). Ranks count from 0 in a stage.
std::uint32_t shard_of(const Group& group, std::uint32_t rank, std::uint32_t tensor_parallel);

}  // namespace tiffin::kv
