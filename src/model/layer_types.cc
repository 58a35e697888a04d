#include "model/layer_types.h"

#include <algorithm>
#include <functional>

#include "base/errors.h"
#include "tiffin/model.h"

namespace tiffin::model {
namespace {

using kv::Attention;
using Rule = std::function<LayerType(std::uint64_t layer)>;

constexpr LayerType kFull{Attention::kFull};
constexpr LayerType kSliding{Attention::kSliding};
constexpr LayerType kChunked{Attention::kChunked};
constexpr LayerType kRecurrent{std::nullopt, true};
constexpr LayerType kHybrid{Attention::kFull, true};

struct Named {
  std::string_view name;
  LayerType type;
};

// The single characters are those of Nemotron-H's pattern.
constexpr Named kNames[] = {{"full_attention", kFull},
                            {"attention", kFull},
                            {"indexed_attention", kFull},
                            {"deepseek_sparse_attention", kFull},
                            {"*", kFull},
                            {"sliding_attention", kSliding},
                            {"chunked_attention", kChunked},
                            {"linear_attention", kRecurrent},
                            {"mamba", kRecurrent},
                            {"conv", kRecurrent},
                            {"M", kRecurrent},
                            {"mlp", {}},
                            {"moe", {}},
                            {"-", {}},
                            {"E", {}}};

std::vector<std::string> listed_names(const Config& config) {
  std::vector<std::string> names = config.texts({"layer_types", "layers_block_type"});
  if (!names.empty()) return names;
  for (const char letter : config.text({"hybrid_override_pattern"}).substr(0, kv::kMaxLayers + 1)) {
    names.emplace_back(1, letter);
  }
  return names;
}

Rule from_names(const Config& config, std::vector<std::string> names) {
  return [&config, names = std::move(names)](std::uint64_t layer) {
    const auto* known = std::ranges::find(kNames, names[layer], &Named::name);
    if (known != std::end(kNames)) return known->type;
    config.fail(
        invalid("layer {} is of the type '{}', whose cache is not known; describe its groups "
                "by hand",
                layer, printable(names[layer].substr(0, 60))));
    return LayerType{};
  };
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
         config.number({"sliding_window"}, 0) > 0;
}

// Empty if the config has no rule that tells layers apart.
Rule rule_of(const Config& config) {
  const std::string type = config.text({"model_type"});
  if (config.has({"full_attention_interval"})) {
    return last_of_every(config.number({"full_attention_interval"}), kRecurrent);
  }
  if (config.has({"attn_layer_period"})) {
    return full_every(config.number({"attn_layer_period"}), config.number({"attn_layer_offset"}, 0),
                      kRecurrent);
  }
  if (type == "bamba" || config.has({"full_attn_idxs"})) {
    return full_at(config.numbers({"attn_layer_indices", "full_attn_idxs"}), 0);
  }
  if (config.has({"linear_full_attn_layers"})) {
    return full_at(config.numbers({"linear_full_attn_layers"}), 1);
  }
  if (config.has({"attention_chunk_size"})) {
    return last_of_every(config.number({"no_rope_layer_interval"}), kChunked);
  }
  if (!has_window(config)) return {};
  if (config.has({"_sliding_window_pattern", "sliding_window_pattern"})) {
    return last_of_every(config.number({"_sliding_window_pattern", "sliding_window_pattern"}),
                         kSliding);
  }
  if (config.has({"max_window_layers"}) && type != "qwen3_moe") {
    return [bound = config.number({"max_window_layers"}, 0),
            alternate = type == "qwen2_moe"](std::uint64_t layer) {
      return (alternate ? layer < bound && layer % 2 == 0 : layer >= bound) ? kSliding : kFull;
    };
  }
  return {};
}

LayerType type_of_all(const Config& config) {
  const std::string type = config.text({"model_type"});
  if (type == "falcon_h1") return kHybrid;
  if (type == "mamba" || type == "mamba2" || type == "falcon_mamba") return kRecurrent;
  if (config.has({"mamba_d_state", "ssm_state_size", "state_size", "linear_conv_kernel_dim",
                  "block_types", "attn_type_list"})) {
    config.fail(
        invalid("the model has recurrent layers, but its config has no layer_types to say "
                "which; add them"));
  }
  return has_window(config) ? kSliding : kFull;
}

std::uint64_t layer_count(const Config& config, std::uint64_t listed) {
  if (config.text({"model_type"}) == "longcat_flash" && config.has({"num_layers"})) {
    return 2 * config.number({"num_layers"});  // Each attends twice.
  }
  const Names names{"num_hidden_layers", "n_layer", "num_layers", "n_layers"};
  return listed == 0 ? config.number(names) : config.number(names, listed);
}

}  // namespace

LayerTypes layer_types(const Config& config) {
  std::vector<std::string> names = listed_names(config);
  const std::uint64_t count = layer_count(config, names.size());
  if (count == 0 || count > kv::kMaxLayers) {
    config.fail(invalid("the config has {} layers; give 1 to {}", count, kv::kMaxLayers));
  } else if (!names.empty() && names.size() != count) {
    config.fail(invalid("the config has {} layers and {} layer_types; list one for each", count,
                        names.size()));
  }
  if (!config.status().ok()) return {};

  const Rule rule = names.empty() ? rule_of(config) : from_names(config, std::move(names));
  if (!rule) return {std::vector<LayerType>(count, type_of_all(config)), false};
  LayerTypes types;
  for (std::uint64_t layer = 0; layer < count; ++layer) types.layers.push_back(rule(layer));
  return types;
}

}  // namespace tiffin::model
