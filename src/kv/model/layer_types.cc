#include "kv/model/layer_types.h"

#include <algorithm>
#include <functional>

#include "tiffin/model.h"
#include "util/errors.h"

namespace tiffin::model {
namespace {

using kv::Attention;
using Rule = std::function<LayerType(std::uint64_t layer)>;

constexpr LayerType kFull{Attention::kFull};
constexpr LayerType kSliding{Attention::kSliding};
constexpr LayerType kChunked{Attention::kChunked};
constexpr LayerType kRecurrent{std::nullopt, true};
constexpr LayerType kHybrid{Attention::kFull, true};
constexpr LayerType kIndexed{Attention::kFull, false, true};

struct NamedType {
  std::string_view name;
  LayerType type;
};

// The single characters are those of Nemotron-H's pattern.
constexpr NamedType kNames[] = {{"full_attention", kFull},
                                {"attention", kFull},
                                {"*", kFull},
                                {"indexed_attention", kIndexed},
                                {"deepseek_sparse_attention", kIndexed},
                                {"minimax_m3_sparse", kIndexed},
                                {"sliding_attention", kSliding},
                                {"chunked_attention", kChunked},
                                {"linear_attention", kRecurrent},
                                {"mamba", kRecurrent},
                                {"conv", kRecurrent},
                                {"M", kRecurrent},
                                {"hybrid", kHybrid},
                                {"mlp", {}},
                                {"moe", {}},
                                {"-", {}},
                                {"E", {}}};

// These families mix layer types in a default pattern that is not implemented here, so their
// configs must list the types.
constexpr std::string_view kFamiliesThatListLayers = R"(
    beam cohere2_moe cohere_compass cwm deepseek_v4 deepseek_v41 ergo flint glm5_next granite_swa
    granitemoe_swa granitemoehybrid kimi_linear kolibri1 laguna lara_mini lfm2_moe lfm3 mellum
    mimo_v2 mimo_v2_flash minimax muse_glimmer muse_spark nemotron_h nemotron_h_puzzle olmo_hybrid
    step3p5 step3p7 zamba2)";

const Names kListedTypes{"layer_types", "layers_block_type", "hybrid_override_pattern"};

std::vector<std::string> listed_names(const Config& config) {
  if (config.name(kListedTypes) != "hybrid_override_pattern") return config.texts(kListedTypes);
  std::vector<std::string> names;
  for (const char letter : config.text(kListedTypes).substr(0, kv::kMaxLayers + 1)) {
    names.emplace_back(1, letter);
  }
  return names;
}

LayerType compressed(std::uint64_t ratio) { return {Attention::kSliding, false, false, ratio}; }

LayerType type_named(const Config& config, std::string_view name, std::uint64_t layer) {
  const auto* known = std::ranges::find(kNames, name, &NamedType::name);
  if (known != std::end(kNames)) return known->type;
  if (config.is_family("deepseek_v4")) {
    const std::uint64_t sparse =
        config.number({"compress_rate_csa", "compress_rates.compressed_sparse_attention"}, 4);
    const std::uint64_t heavy =
        config.number({"compress_rate_hca", "compress_rates.heavily_compressed_attention"}, 128);
    if (name == "compressed_sparse_attention") return compressed(sparse);
    if (name == "heavily_compressed_attention") return compressed(heavy);
  }
  config.fail(invalid(
      "in the config's {}, layer {} is of the type '{}', whose cache is not known; describe the "
      "model's groups by hand",
      config.name(kListedTypes), layer, printable(name.substr(0, 60))));
  return {};
}

// The list may be longer than the model, to cover multi-token prediction layers.
Rule by_number(const Config& config, std::string_view field,
               std::function<LayerType(std::uint64_t)> type_of) {
  return [&config, field, numbers = config.numbers({field}),
          type_of = std::move(type_of)](std::uint64_t layer) {
    if (layer < numbers.size()) return type_of(numbers[layer]);
    config.fail_value({field}, "a list with an entry for each layer");
    return LayerType{};
  };
}

Rule by_flag(const Config& config, std::string_view field, LayerType if_0, LayerType if_1) {
  return by_number(config, field, [=, &config](std::uint64_t flag) {
    if (flag > 1) config.fail_value({field}, "a list of 0 and 1");
    return flag == 0 ? if_0 : if_1;
  });
}

Rule full_at(std::vector<std::uint64_t> layers, std::uint64_t counted_from) {
  return [layers = std::move(layers), counted_from](std::uint64_t layer) {
    return std::ranges::count(layers, layer + counted_from) > 0 ? kFull : kRecurrent;
  };
}

Rule full_every(std::uint64_t period, std::uint64_t offset, LayerType others) {
  return
      [=](std::uint64_t layer) { return period > 0 && layer % period == offset ? kFull : others; };
}

Rule last_of_every(std::uint64_t period, LayerType others) {
  return full_every(period, period - 1, others);
}

bool has_window(const Config& config) {
  return config.flag("use_sliding_window").value_or(true) &&
         config.length({"sliding_window"}, 0) > 0;
}

// Returns the rule given by a family-specific field, or an empty rule.
Rule rule_of_family(const Config& config) {
  const auto has = [&](std::string_view families, std::string_view field) {
    return config.is_family(families) && config.has({field});
  };
  if (has("deepseek_v4 deepseek_v41", "compress_ratios"))
    return by_number(config, "compress_ratios", compressed);
  if (has("mimo_v2 mimo_v2_flash", "hybrid_layer_pattern"))
    return by_flag(config, "hybrid_layer_pattern", kFull, kSliding);
  if (has("minimax minimax_m2", "attn_type_list"))
    return by_flag(config, "attn_type_list", kRecurrent, kFull);
  constexpr std::string_view kSparse = "sparse_attention_config.sparse_attention_freq";
  if (has("minimax_m3 minimax_m3_vl", kSparse)) return by_flag(config, kSparse, kFull, kIndexed);
  if (!config.is_family("llama4") || !config.has({"attention_chunk_size"})) return {};
  if (!config.numbers({"no_rope_layers"}).empty())
    return by_flag(config, "no_rope_layers", kFull, kChunked);
  return last_of_every(config.number({"no_rope_layer_interval"}), kChunked);
}

Rule rule_of_recurrent_layers(const Config& config) {
  if (config.has({"full_attention_interval"})) {
    return last_of_every(config.number({"full_attention_interval"}), kRecurrent);
  }
  if (config.has({"attn_layer_period"})) {
    return full_every(config.number({"attn_layer_period"}), config.number({"attn_layer_offset"}, 0),
                      kRecurrent);
  }
  if (config.is_family("bamba") || config.has({"full_attn_idxs"})) {
    return full_at(config.numbers({"attn_layer_indices", "full_attn_idxs"}), 0);
  }
  const Names full{"linear_attn_config.full_attn_layers"};
  if (config.has(full)) return full_at(config.numbers(full), config.is_family("glm5_next") ? 0 : 1);
  return {};
}

Rule rule_of_windows(const Config& config) {
  if (!has_window(config) || config.is_family(kFamiliesThatListLayers)) return {};
  const Names period{"_sliding_window_pattern", "sliding_window_pattern",
                     "global_attn_every_n_layers"};
  if (config.has(period)) return last_of_every(config.number(period), kSliding);
  if (config.is_family("smollm3")) config.fail_value({"layer_types"}, "a list of names");
  if (!config.has({"max_window_layers"}) || config.is_family("qwen3_moe")) return {};
  return [bound = config.number({"max_window_layers"}, 0),
          alternate = config.is_family("qwen2_moe")](std::uint64_t layer) {
    return (alternate ? layer < bound && layer % 2 == 0 : layer >= bound) ? kSliding : kFull;
  };
}

// Returns an empty rule if the config treats all layers alike.
Rule rule_of(const Config& config) {
  if (Rule rule = rule_of_family(config)) return rule;
  if (Rule rule = rule_of_recurrent_layers(config)) return rule;
  return rule_of_windows(config);
}

// `config` must come from Config::for_layer().
LayerType type_without_rule(const Config& config) {
  if (config.is_family("falcon_h1")) return kHybrid;
  if (config.is_family("mamba mamba2 falcon_mamba")) return kRecurrent;
  if (config.is_family(kFamiliesThatListLayers) ||
      config.has({"mamba_d_state", "ssm_state_size", "state_size", "linear_conv_kernel_dim"})) {
    config.fail(
        invalid("the model has layers of several kinds, but its config has no layer_types; add "
                "that field"));
  }
  return has_window(config) ? kSliding : kFull;
}

std::uint64_t layer_count(const Config& config, std::uint64_t listed) {
  const Names names{"num_hidden_layers", "n_layer", "num_layers", "n_layers"};
  if (config.is_family("longcat_flash") && config.has({"num_layers"})) {
    config.ignore(names);
    return 2 * config.length({"num_layers"});  // Each has two attention layers.
  }
  return listed == 0 ? config.length(names) : config.length(names, listed);
}

}  // namespace

LayerTypes layer_types(const Config& config) {
  const std::vector<std::string> names = listed_names(config);
  const std::uint64_t count = layer_count(config, names.size());
  if (count == 0 || count > kv::kMaxLayers) {
    config.fail(invalid("the config has {} layers; give 1 to {}", count, kv::kMaxLayers));
  } else if (!names.empty() && names.size() != count &&
             names.size() != count + config.number({"num_nextn_predict_layers"}, 0)) {
    config.fail(invalid("the config has {} layers and {} {}; list one for each", count,
                        names.size(), config.name(kListedTypes)));
  }
  if (!config.ok()) return {};

  Rule rule = [&](std::uint64_t layer) { return type_named(config, names[layer], layer); };
  if (names.empty()) {
    rule = rule_of(config);
  } else {
    // The list was derived from these fields, and overrides them.
    config.ignore({"full_attention_interval", "attn_layer_period", "attn_layer_offset",
                   "attn_layer_indices", "full_attn_idxs", "hybrid_layer_pattern",
                   "hybrid_layer_ids", "attn_type_list", "compress_ratios",
                   "prefix_dense_sliding_window_pattern", "linear_attn_config.full_attn_layers",
                   "sparse_attention_config.sparse_attention_freq"});
  }
  LayerTypes types{.layers = {}, .per_layer = static_cast<bool>(rule)};
  for (std::uint64_t layer = 0; layer < count; ++layer)
    types.layers.push_back(rule ? rule(layer) : type_without_rule(config.for_layer(layer)));
  if (config.is_family("gemma4 gemma4_unified")) types.layers.back() = kFull;
  return types;
}

}  // namespace tiffin::model
