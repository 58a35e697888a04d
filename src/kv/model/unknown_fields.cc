#include "kv/model/unknown_fields.h"

#include <cctype>
#include <nlohmann/json.hpp>

#include "kv/model/words.h"

namespace tiffin::model {
namespace {

// A field whose name contains one of these words is suspect, even with one of kUnrelatedWords.
constexpr std::string_view kCacheWords = "kv kvcache cache caches";

constexpr std::string_view kShapeWords = R"(
    attention attentions attn mla cla mqa gqa mha dsa nsa head heads headdim key keys value values
    query latent lora window windows sliding swa local global chunk chunked sparse index indexer
    compress compressed compression compressor cross share shared sharing reuse layer layers block
    blocks pattern hybrid skip loop loops cycles recurrent recurrence mamba ssm conv linear kda
    state states memory)";

// Names with these words concern arithmetic, the feed-forward network, a draft model or media.
constexpr std::string_view kUnrelatedWords = R"(
    dropout pdrop bias eps epsilon norm layernorm rmsnorm rope mrope rotary theta nope scale scaling
    scalar multiplier multipliers softcapping softmax temperature gate gating sink init initializer
    act activation swiglu fp32 upcast flash impl implementation kernels projection output dt time
    token lm plan expert experts moe router mlp ffn ff dense intermediate res engram mtp nextn draft
    eagle dspark vision visual vit image img video audio speech mm projector)";

// These fields do not affect the cache, or duplicate another field.
constexpr std::string_view kHarmlessNames = R"(
    use_cache cache_implementation chunk_size chunk_size_feed_forward mamba_chunk_size n_group
    head_dim qk_head_dim num_heads num_key_value_heads num_attention_heads_per_layer q_lora_rank
    o_lora_rank share_q_dim parallel_attn num_ln_in_parallel_attn attention_method use_logn_attn
    attn_config.attn_uses_sequence_id attn_config.chunk_size_feed_forward
    cla_share_factor num_hash_layers hidden_size_per_layer_input
    vocab_size_per_layer_input index_n_heads index_topk index_kpool_always_select_tail
    index_kpool_compress sliding_window use_sliding_window sliding_window_pattern
    _sliding_window_pattern max_window_layers global_attn_every_n_layers
    global_attention_every_n_layers order_of_interleaved_layers layer_switch block_type block_dim
    block_multiple_of conv_dim conv_dim_out mamba_d_head use_mem_eff_path linear_lower_bound
    linear_allow_neg_eigval linear_a_log_max linear_a_log_min ignore_index
    keys_to_ignore_at_inference
    num_attention_heads decoder_sparse_step use_embedding_sharing use_parallel_block embd_layer
    select_layer for_llm_compressor mla_scale_kv_lora use_kda_lora dual_chunk_attention_config)";

bool is_enabled(const nlohmann::json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>() > 0;
  return !value.empty() && value != json("");
}

bool differs_by_layer(const nlohmann::json& value, std::uint64_t layers) {
  // With fewer layers, an unrelated list could have the same length by chance.
  constexpr std::uint64_t kFewestLayers = 4;
  return value.is_array() && value.size() == layers && layers >= kFewestLayers &&
         std::ranges::any_of(value, [&](const nlohmann::json& item) { return item != value[0]; });
}

bool has_any_word(std::string_view name, std::string_view list) {
  const std::vector<std::string_view> listed = split_words(list);
  return std::ranges::any_of(split_words(name, "_.-"), [&](std::string_view word) {
    return std::ranges::count(listed, word) > 0;
  });
}

}  // namespace

bool may_shape_cache(std::string_view name, const nlohmann::json& value, std::uint64_t layers) {
  if (!is_enabled(value) || has_word(kHarmlessNames, name)) return false;
  std::string lower(name);
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (has_any_word(lower, kCacheWords)) return true;
  if (has_any_word(lower, kUnrelatedWords)) return false;
  const std::string_view innermost = std::string_view(lower).substr(lower.rfind('.') + 1);
  return has_any_word(innermost, kShapeWords) || differs_by_layer(value, layers);
}

}  // namespace tiffin::model
