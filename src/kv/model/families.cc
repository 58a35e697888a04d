#include "kv/model/families.h"

#include <cctype>
#include <nlohmann/json.hpp>
#include <span>

#include "kv/model/words.h"
#include "util/errors.h"

namespace tiffin::model {
namespace {

using nlohmann::json;

// The supported model types, without the "_text" suffix of nested configs. Add a family only after
// comparing its cache with the code of vLLM or Transformers, because a model can cache data that no
// config field reveals.
constexpr std::string_view kFamilies = R"(
    afmoe apertus apertus1p5 arcee aria axk1 axk2 baichuan bailing_moe bamba beam biogpt bitnet
    bloom chameleon chatglm codegen cohere cohere2 cohere2_moe cohere_compass cosmos3_edge cwm dbrx
    deepseek deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41 diffllama
    dots1 emu3_text_model ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone_moe
    falcon falcon_h1 falcon_mamba flex_olmo flint gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified
    glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt2 gpt_bigcode
    gpt_neox gpt_neox_japanese gpt_oss gptj granite granite4_vision granite_docling granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax internlm2 internlm3 iquestcoder jais2
    jamba jetmoe kimi_k2 kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4
    longcat_flash mamba mamba2 mellum mimo mimo_v2 mimo_v2_flash minicpm minicpm5_moe minimax
    minimax_m2 minimax_m3 minimax_m3_vl ministral ministral3 mistral mistral4 mixtral molmo2 molmo3
    mpt muse_glimmer muse_spark nanochat nemotron nemotron-nas nemotron_h nemotron_h_puzzle olmo
    olmo2 olmo3 olmo_hybrid olmoe opt orion paddleocr_vl param2moe persimmon phi phi3 phi3_v
    phi4_multimodal phi4mm phimoe qwen qwen2 qwen2_5_omni qwen2_5_vl qwen2_moe qwen2_vl qwen3
    qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe sarvam_mla
    sarvam_moe seed_oss smollm3 solar solar_open stablelm starcoder2 step1 step3 step3p5 step3p7
    vaultgemma youtu zamba2)";

struct Defaults {
  std::string_view families;
  std::string_view fields;
};

// A null provides no value, but selects which of a field's names the family uses. If a family has
// no num_key_value_heads here, its config must specify that field.
constexpr Defaults kDefaults[] = {
    {R"(apertus arcee aria baichuan biogpt bloom chatglm codegen cohere cohere2 deepseek deepseek_v2
        diffllama falcon flex_olmo gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gptj granite
        granitemoe granitemoehybrid granitemoeshared hyperclovax jais2 llama minicpm mpt nanochat
        olmo olmo2 olmo3 olmoe opt orion persimmon phi phi3 qwen zamba2)",
     R"({"num_key_value_heads": null})"},
    {"gemma2 gemma3 gemma4 gemma4_unified vaultgemma", R"({"num_key_value_heads": 4})"},
    {"mistral mixtral", R"({"num_key_value_heads": 8})"},
    {"gemma", R"({"num_key_value_heads": 16})"},
    {"falcon gpt_bigcode", R"({"multi_query": true})"},

    {"gpt_oss muse_spark param2moe sarvam_moe", R"({"head_dim": 64})"},
    {R"(afmoe beam cohere2_moe cosmos3_edge cwm ernie4_5 flint glm glm4 helium hy_v3 internlm3
        iquestcoder kolibri1 laguna lara_mini lfm3 llama4 mellum minicpm5_moe minimax_m2 minimax_m3
        minimax_m3_vl ministral3 molmo2 molmo3 muse_glimmer paddleocr_vl qwen3 qwen3_vl seed_oss
        solar_open step3p5 step3p7)",
     R"({"head_dim": 128})"},
    {"nemotron_h nemotron_h_puzzle", R"({"attention_head_dim": 128})"},
    {"jetmoe", R"({"kv_channels": 128})"},
    {"mimo_v2 mimo_v2_flash", R"({"head_dim": 192, "v_head_dim": 128})"},
    {R"(gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified qwen3_5 qwen3_5_moe qwen3_next
        vaultgemma)",
     R"({"head_dim": 256})"},
    {"gemma4 gemma4_unified", R"({"global_head_dim": 512, "sliding_window_pattern": 6})"},

    {"mistral ministral", R"({"sliding_window": 4096})"},
    {"gemma2 vaultgemma", R"({"sliding_window": 4096, "sliding_window_pattern": 2})"},
    {"gemma3", R"({"sliding_window": 4096, "sliding_window_pattern": 6})"},
    {"gemma3n",
     R"({"sliding_window": 512, "sliding_window_pattern": 5, "num_kv_shared_layers": 15})"},
    {"gemma4", R"({"sliding_window": 512})"},
    {"gemma4_unified", R"({"sliding_window": 1024})"},
    {"cohere2 exaone4 exaone_moe olmo3",
     R"({"sliding_window": 4096, "sliding_window_pattern": 4})"},
    {"afmoe", R"({"sliding_window": 1024, "global_attn_every_n_layers": 4})"},
    {"gpt_oss", R"({"sliding_window": 128, "sliding_window_pattern": 2})"},
    {R"(bailing_moe mimo qwen2 qwen2_5_omni qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe smollm3)",
     R"({"use_sliding_window": false, "sliding_window": 4096})"},
    {"mimo qwen2 qwen2_5_omni qwen2_moe qwen3", R"({"max_window_layers": 28})"},
    {"dots1", R"({"sliding_window": 4096, "max_window_layers": 62})"},
    {"qwen2_5_vl qwen2_vl", R"({"max_window_layers": 80})"},
    {"llama4", R"({"no_rope_layer_interval": 4, "attention_chunk_size": 8192})"},

    {"qwen3_5 qwen3_5_moe qwen3_next", R"({"full_attention_interval": 4})"},
    {"jamba", R"({"attn_layer_period": 8, "attn_layer_offset": 4})"},
    {"axk2 deepseek_v32 glm_moe_dsa glm5_next hy_v4 hy_v4_vl minimax_m3 minimax_m3_vl",
     R"({"index_head_dim": 128})"},
    {"glm5_next", R"({"index_kpool": 16})"},
    {"deepseek_v4 deepseek_v41", R"({"qk_rope_head_dim": 64})"},

    {"bloom codegen gpt2 gpt_bigcode gptj", R"({"n_layer": null, "n_head": null})"},
    {"codegen gpt2 gpt_bigcode gptj", R"({"n_embd": null})"},
    {"dbrx mpt", R"({"n_layers": null, "n_heads": null, "d_model": null})"},
    {"chatglm exaone longcat_flash", R"({"num_layers": null})"},
    {"mamba mamba2 falcon_mamba", R"({"state_size": null, "conv_kernel": null, "expand": null})"},
    {"mamba2", R"({"num_heads": 128, "n_groups": null})"},
    {"nemotron_h nemotron_h_puzzle",
     R"({"ssm_state_size": null, "conv_kernel": null, "n_groups": null, "expand": null,
         "mamba_num_heads": 128})"},
    {"bamba falcon_h1 granitemoehybrid jamba zamba2", R"({"mamba_d_state": null})"},
    {"bamba falcon_h1 granitemoehybrid", R"({"mamba_n_heads": 128})"},
    {"zamba2", R"({"n_mamba_heads": 8, "mamba_ngroups": null})"},
    {"lara_mini olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next", R"({"linear_key_head_dim": null})"},
    {"glm5_next kimi_linear", R"({"linear_head_dim": null, "linear_num_heads": null})"},
    {"lfm2 lfm2_moe lfm3", R"({"conv_L_cache": null})"},
};

// A nested config is saved as its difference from the defaults, so it can omit even the sizes.
constexpr Defaults kNestedDefaults[] = {
    {"llama", R"({"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                  "num_attention_heads": 32, "max_position_embeddings": 2048})"},
    {"mistral", R"({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 131072})"},
    {"gemma2 gemma3", R"({"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                          "num_attention_heads": 8})"},
    {"gemma2", R"({"max_position_embeddings": 8192})"},
    {"gemma3", R"({"max_position_embeddings": 131072})"},
};

std::string letters_and_digits(std::string_view name) {
  std::string kept;
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isalnum(byte) != 0) kept += static_cast<char>(std::tolower(byte));
  }
  return kept;
}

// "qwen3_moe", "qwen3_moe_text" and "Qwen3MoeForCausalLM" all name one family.
std::string_view family_named(std::string_view name) {
  const std::string wanted = letters_and_digits(name);
  for (const std::string_view family : split_words(kFamilies)) {
    for (const char* suffix : {"", "text", "forcausallm"}) {
      if (wanted == letters_and_digits(family) + suffix) return family;
    }
  }
  return {};
}

void add_missing(std::span<const Defaults> all, std::string_view family, json& fields) {
  for (const Defaults& defaults : all) {
    if (!has_word(defaults.families, family)) continue;
    const json parsed = json::parse(defaults.fields);
    for (const auto& [name, value] : parsed.items()) fields.emplace(name, value);
  }
}

}  // namespace

Result<std::string> family_of(const json& fields) {
  std::string unknown;
  for (const char* field : {"model_type", "architectures"}) {
    json name = fields.value(field, json());
    if (name.is_array()) name = name.empty() ? json() : json(name.front());
    if (name.is_null() || name == json("")) continue;
    const std::string text = name.is_string() ? name.get<std::string>() : name.dump();
    if (const std::string_view family = family_named(text); !family.empty())
      return std::string(family);
    if (unknown.empty()) unknown = fmt::format("{} is '{}'", field, printable(text.substr(0, 60)));
  }
  if (unknown.empty()) return std::string();
  return invalid(
      "the config's {}, whose cache is not known; if it is that of a known family, such as llama, "
      "give that as the model_type, or else describe the model's groups by hand",
      unknown);
}

void add_defaults(std::string_view family, bool nested, json& fields) {
  add_missing(kDefaults, family, fields);
  if (nested) add_missing(kNestedDefaults, family, fields);
}

}  // namespace tiffin::model
