// Reads from a config what an attention layer caches for each token.
#include <algorithm>

#include "kv/model/shapes.h"
#include "util/errors.h"

namespace tiffin::model {
namespace {

using kv::Attention;
using kv::AttentionShape;

constexpr std::string_view kLatentFamilies = R"(
    axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm5_next glm_moe_dsa hy_v4
    hy_v4_vl kimi_k2 kimi_linear longcat_flash mistral4 sarvam_mla youtu)";

std::uint64_t window_of(const Config& config, Attention kind, std::uint64_t layer) {
  if (config.is_family("llama4 mimo_v2 mimo_v2_flash")) config.ignore({"attention_chunk_size"});
  if (kind == Attention::kChunked) return config.length({"attention_chunk_size"});
  if (kind != Attention::kSliding) return 0;
  if (config.is_family("mimo_v2 mimo_v2_flash"))
    return config.length({"sliding_window_size", "sliding_window"});
  if (config.is_family("exaone_moe")) {
    const std::vector<std::uint64_t> windows = config.numbers({"sliding_windows"});
    if (layer < windows.size() && windows[layer] > 0) return windows[layer];
  }
  return config.length({"sliding_window"});
}

std::uint64_t kv_heads_of(const Config& config, std::uint64_t query_heads) {
  const Names names{"num_key_value_heads",
                    "num_kv_heads",
                    "n_head_kv",
                    "n_kv_heads",
                    "num_attention_groups",
                    "num_query_groups",
                    "attn_config.kv_n_heads"};
  config.ignore(names);
  if (config.is_family("nemotron-nas")) {
    return query_heads / std::max<std::uint64_t>(config.number({"attention.n_heads_in_group"}), 1);
  }
  if (config.is_family("chatglm")) {
    config.ignore({"multi_query_group_num"});
    return config.flag("multi_query_attention").value_or(false)
               ? config.number({"multi_query_group_num"})
               : query_heads;
  }
  if (config.is_family("mpt")) {
    const std::string type = config.text({"attn_config.attn_type"});
    if (type == "multiquery_attention") return 1;
    if (type == "grouped_query_attention") return config.number({"attn_config.kv_n_heads"});
    return query_heads;
  }
  if (config.is_family("dbrx")) return config.number({"attn_config.kv_n_heads"});
  if (config.flag("multi_query").value_or(false) &&
      !config.flag("new_decoder_architecture").value_or(false)) {
    return 1;
  }
  const bool is_optional = config.is_generic() || config.mentions(names);
  return is_optional && !config.has(names) ? query_heads : config.number(names);
}

// Gemma 4's full-attention layers are wider. A config that Transformers has saved again records
// that in per_layer_config instead.
void read_gemma_4(const Config& config, AttentionShape& shape) {
  config.ignore({"global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"});
  if (shape.kind != Attention::kFull || config.has({"per_layer_config"})) return;
  shape.head_dim = config.number({"global_head_dim"});
  // With this flag, keys and values come from one projection, but both are cached.
  if (config.flag("attention_k_eq_v").value_or(false))
    shape.kv_heads = config.number({"num_global_key_value_heads"}, shape.kv_heads);
}

void read_mimo(const Config& config, AttentionShape& shape) {
  config.ignore({"swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim",
                 "swa_v_head_dim", "sliding_window_size"});
  shape.value_dim = config.number({"v_head_dim"});
  if (shape.kind != Attention::kSliding) return;
  shape.query_heads = config.number({"swa_num_attention_heads"}, shape.query_heads);
  shape.kv_heads = config.number({"swa_num_key_value_heads"}, 2 * shape.kv_heads);
  shape.head_dim = config.number({"swa_head_dim"}, shape.head_dim);
  shape.value_dim = config.number({"swa_v_head_dim"}, shape.value_dim);
}

// In MiniMax M3, all indexer heads share one key, and the indexer caches no values.
void read_minimax_m3(const Config& config, bool indexed, std::uint64_t layer,
                     AttentionShape& shape) {
  const Names width{"sparse_attention_config.sparse_index_dim", "index_head_dim"};
  const Names blocks{"sparse_attention_config.sparse_topk_blocks", "index_topk_blocks"};
  const Names block{"sparse_attention_config.sparse_block_size", "index_block_size"};
  const Names no_value{"sparse_attention_config.sparse_disable_index_value"};
  for (const Names& names : {width, blocks, block}) config.ignore(names);
  config.ignore({"index_local_blocks", "sparse_attention_config.use_sparse_attention",
                 "sparse_attention_config.sparse_num_index_heads",
                 "sparse_attention_config.sparse_local_block",
                 "sparse_attention_config.sparse_score_type"});
  const std::vector<std::uint64_t> without_value = config.numbers(no_value);
  if (!indexed) return;
  if (layer < without_value.size() && without_value[layer] == 0)
    config.fail_value(no_value, "1 for each sparse layer, since an index with values is not known");
  shape.indexer_dim = config.number(width);
  shape.packed_indexer = false;
  shape.top_tokens = config.number(blocks, 0) * config.number(block, 0);
}

void read_heads(const Config& config, const LayerType& type, std::uint64_t layer,
                AttentionShape& shape) {
  shape.kv_heads = kv_heads_of(config, shape.query_heads);
  shape.head_dim = head_dim_of(config, shape.query_heads);
  if (config.is_family("gemma4 gemma4_unified")) read_gemma_4(config, shape);
  if (config.is_family("step3p5 step3p7")) {
    // These affect only the queries.
    config.ignore({"attention_other_setting", "num_sliding_attention_heads"});
  }
  if (config.is_family("zamba2")) {
    config.ignore(
        {"attention_hidden_size", "kv_channels", "num_mem_blocks", "use_shared_attention_adapter"});
  }
  if (config.is_family("mimo_v2 mimo_v2_flash")) {
    read_mimo(config, shape);
  } else if (config.is_generic()) {
    shape.value_dim = config.number({"v_head_dim"}, 0);
  } else if (const std::uint64_t value_dim = config.number({"v_head_dim"}, 0);
             value_dim != 0 && value_dim != shape.head_dim) {
    config.fail_value({"v_head_dim"}, "the width of a key, as this family's values are");
  }
  if (shape.value_dim == shape.head_dim) shape.value_dim = 0;

  const Names indexer{"index_head_dim", "indexer_head_dim"};
  if (config.is_family("minimax_m3 minimax_m3_vl")) {
    read_minimax_m3(config, type.indexed, layer, shape);
  } else if (type.indexed || config.has(indexer)) {
    config.fail(
        invalid("the config's {} gives the model an indexer without MLA, whose cache is not known; "
                "describe its groups by hand",
                config.has(indexer) ? config.name(indexer) : "layer_types"));
  }
}

void read_latent(const Config& config, const LayerType& type, AttentionShape& shape) {
  const std::uint64_t rank = config.number({"kv_lora_rank"});
  const Names rotary_dim{"qk_rope_head_dim"};
  if (!config.is_generic() && !config.has(rotary_dim)) config.fail_value(rotary_dim, "a number");
  const std::uint64_t rotary = config.number(rotary_dim, 0);
  shape.latent_dim = rank + rotary;
  shape.head_dim =
      (config.number({"qk_nope_head_dim"}) + rotary + config.number({"v_head_dim"})) / 2;
  shape.indexer_dim =
      type.indexed ? config.number({"index_head_dim"}) : config.number({"index_head_dim"}, 0);
  shape.top_tokens = config.length({"index_topk"}, 0);
  if (config.is_family("glm5_next")) shape.indexer_ratio = config.number({"index_kpool"});
  // FlashMLA's sparse kernels take 512 values in fp8, four scales, and 64 values in bfloat16.
  if (shape.indexer_dim != 0 && rank == 512 && rotary == 64) shape.packed_bytes = 656;
}

// In DeepSeek V4, one latent serves as both key and value for all heads.
void read_deepseek_v4(const Config& config, AttentionShape& shape) {
  config.ignore({"index_head_dim", "compress_rate_csa", "compress_rate_hca",
                 "compress_rates.compressed_sparse_attention",
                 "compress_rates.heavily_compressed_attention"});
  if (config.is_family("deepseek_v41")) {
    config.ignore({"kv_source_layer_ids", "index_source_layer_ids", "candidate_source_layer_id",
                   "candidate_topk_blocks", "candidate_block_size"});
  }
  if (config.number({"num_key_value_heads"}, 1) != 1)
    config.fail_value({"num_key_value_heads"}, "1");
  shape.latent_dim = shape.head_dim = config.number({"head_dim"});
  shape.top_tokens = shape.window + config.length({"index_topk"}, 0);
  // The rotary part stays in bfloat16, and the scales of the rest take 8 bytes.
  shape.packed_bytes = shape.latent_dim + config.number({"qk_rope_head_dim"}) + 8;
}

}  // namespace

std::uint64_t head_dim_of(const Config& config, std::uint64_t query_heads) {
  const Names names{"head_dim", "attention_head_dim", "kv_channels"};
  if (config.is_family("zamba2")) return config.number({"attention_head_dim"});
  if (config.has(names)) return config.number(names);
  const std::uint64_t hidden = config.number(kHiddenSize);
  if (hidden < query_heads) config.fail_value(kHiddenSize, "at least the number of heads");
  return hidden / std::max<std::uint64_t>(query_heads, 1);
}

std::optional<AttentionShape> attention_shape(const Config& config, const LayerType& type,
                                              std::uint64_t layer) {
  if (!type.attention) return std::nullopt;
  if (config.is_family("nemotron-nas")) {
    if (!config.has({"block_configs"})) config.fail_value({"block_configs"}, "a list");
    const bool is_left_out = config.flag("attention.no_op").value_or(false);
    if (config.flag("attention.replace_with_linear").value_or(false) || is_left_out)
      return std::nullopt;
  }
  AttentionShape shape{.kind = *type.attention,
                       .window = window_of(config, *type.attention, layer),
                       .query_heads = config.number(kQueryHeads)};
  const bool has_latent = config.has({"kv_lora_rank"}) || config.is_family(kLatentFamilies);
  if (config.is_family("deepseek_v4 deepseek_v41")) {
    read_deepseek_v4(config, shape);
  } else if (config.flag("use_mla").value_or(has_latent)) {
    read_latent(config, type, shape);
  } else {
    read_heads(config, type, layer, shape);
  }
  return shape;
}

std::optional<kv::CompressedShape> compressed_shape(const Config& config, const LayerType& type,
                                                    std::uint64_t layer) {
  if (type.ratio == 0) return std::nullopt;
  const bool is_v41 = config.is_family("deepseek_v41");
  if (is_v41 ? type.ratio > 2 : type.ratio != 4 && type.ratio != 128) {
    config.fail(
        invalid("the config's {} has layer {} compress {} tokens into one, whose cache is not "
                "known; give {}",
                config.has({"layer_types"}) ? "compress_rates" : "compress_ratios", layer,
                type.ratio, is_v41 ? "0, 1 or 2" : "0, 4 or 128"));
    return std::nullopt;
  }
  kv::CompressedShape shape{.ratio = type.ratio};
  if (is_v41) {
    const auto is_among = [&](std::string_view field) {
      if (!config.has({field})) config.fail_value({field}, "a list");
      return std::ranges::count(config.numbers({field}), layer) > 0;
    };
    if (!is_among("kv_source_layer_ids")) return std::nullopt;
    if (is_among("index_source_layer_ids")) shape.indexer_dim = config.number({"index_head_dim"});
    return shape;
  }
  // With a ratio of 4, each group of tokens overlaps the previous one, and the layer has an indexer
  // with its own compressor.
  const std::uint64_t groups = type.ratio == 4 ? 2 : 1;
  if (type.ratio == 4) shape.indexer_dim = config.number({"index_head_dim"});
  shape.state_tokens = groups * type.ratio;
  // Each input is stored with a score, which doubles the width.
  shape.state_dim = 2 * groups * (config.number({"head_dim"}) + shape.indexer_dim);
  return shape;
}

}  // namespace tiffin::model
