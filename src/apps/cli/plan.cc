// Implements `tiffin plan`, which computes how much of a model's KV fits in memory.
#include <fmt/format.h>

#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <ranges>

#include "apps/cli/commands.h"
#include "tiffin/model.h"
#include "tiffin/pools.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

using Json = nlohmann::ordered_json;
using kv::Attention;

struct PlanFlags {
  std::string path;
  std::string memory;
  std::uint64_t length = 0;
  kv::Deployment deployment;
  kv::Budget budget{.max_tokens = 0};
  std::string split = "demand";
  double teraflops = 400;
  double prefill_rate = 0;
  bool json = false;
};

std::string_view attention_name(Attention attention) {
  constexpr std::string_view kNames[] = {"full", "sliding", "recurrent", "chunked"};
  return kNames[static_cast<std::size_t>(attention)];
}

// Adds the groups and their totals to `plan`. Returns the bytes that the busiest rank loads for a
// hit of `length` tokens.
double describe_groups(const kv::Pools& pools, std::uint64_t length, Json& plan) {
  const kv::Layout& layout = pools.layout();
  std::uint64_t per_token = 0;
  std::uint64_t per_state = 0;
  std::map<std::uint32_t, std::uint64_t> per_token_by_stage;
  std::map<std::uint32_t, std::uint64_t> loaded_by_stage;
  for (std::size_t number = 0; number < layout.groups().size(); ++number) {
    const kv::Group& group = layout.groups()[number];
    const std::uint64_t block = layout.block_bytes(number);
    const bool recurrent = group.attention == Attention::kRecurrent;
    const std::uint64_t token = recurrent ? 0 : divide_up(block * group.shards, group.block_tokens);
    per_token += token;
    per_state += recurrent ? block * group.shards : 0;
    per_token_by_stage[group.stage] += token / group.shards;
    loaded_by_stage[group.stage] +=
        block * (divide_up(length, group.block_tokens) - kv::first_needed_block(group, length));
    plan["groups"].push_back({{"name", group.name},
                              {"attention", attention_name(group.attention)},
                              {"window", group.window},
                              {"layers", group.layers},
                              {"dtype", group.dtype},
                              {"page_shape", group.page_shape},
                              {"block_tokens", group.block_tokens},
                              {"shards", group.shards},
                              {"stage", group.stage},
                              {"pool", pools.pool_of(number)},
                              {"block_bytes", block},
                              {"bytes_per_token", token}});
  }
  const auto max_value = [](const auto& by_stage) {
    return std::ranges::max(by_stage | std::views::values);
  };
  plan["bytes_per_token"] = per_token;
  plan["bytes_per_token_per_rank"] = max_value(per_token_by_stage);
  plan["state_bytes_per_sequence"] = per_state;
  return static_cast<double>(max_value(loaded_by_stage));
}

void describe_pools(const kv::Pools& pools, Json& plan) {
  for (const kv::Pool& pool : pools.pools()) {
    plan["pools"].push_back({{"attention", attention_name(pool.attention)},
                             {"window", pool.window},
                             {"block_tokens", pool.block_tokens},
                             {"page_bytes", pool.page_bytes},
                             {"pages", pool.pages},
                             {"bytes", pool.pages * pool.page_bytes}});
  }
  plan["max_tokens"] = pools.max_tokens();
  plan["available_tokens"] = pools.available_tokens();
}

Result<kv::Budget> make_budget(const PlanFlags& flags, const kv::Model& model) {
  kv::Budget budget = flags.budget;
  TIFFIN_LET(memory, parse_size(flags.memory));
  budget.memory_bytes = memory;
  budget.typical_tokens = flags.length;
  if (flags.split != "demand") {
    budget.split = flags.split == "equal" ? kv::Split::kEqual : kv::Split::kWindow;
  }
  if (budget.max_tokens == 0) {
    constexpr std::uint64_t kDefaultMaxTokens = 131072;
    const std::uint64_t model_limit = model.max_tokens != 0 ? model.max_tokens : kDefaultMaxTokens;
    budget.max_tokens =
        flags.length != 0 ? flags.length : std::min(model_limit, kv::kMaxPromptTokens);
  }
  return budget;
}

Result<Json> make_plan(const PlanFlags& flags) {
  TIFFIN_LET(model, kv::Model::from_file(flags.path == "-" ? "/dev/stdin" : flags.path));
  const kv::Deployment& deployment = flags.deployment;
  TIFFIN_LET(groups, kv::groups_of(model, deployment));
  TIFFIN_LET(layout, kv::Layout::create("planned", "", groups));
  TIFFIN_LET(budget, make_budget(flags, model));
  TIFFIN_LET(pools, kv::Pools::create(layout, budget));

  const std::uint64_t length = flags.length != 0 ? flags.length : pools.max_tokens();
  const std::uint32_t ranks = deployment.tensor_parallel * deployment.pipeline_parallel;
  const double seconds = flags.prefill_rate > 0
                             ? static_cast<double>(length) / flags.prefill_rate
                             : model.prefill_flops(length) / (flags.teraflops * 1e12 * ranks);
  Json plan{{"model_type", model.type},
            {"layers", model.layers.size()},
            {"memory_bytes", budget.memory_bytes},
            {"ranks", ranks},
            {"requested_max_tokens", budget.max_tokens}};
  const double loaded_bytes = describe_groups(pools, length, plan);
  describe_pools(pools, plan);
  plan["length"] = length;
  plan["sequences"] = pools.sequences(length);
  plan["load_bytes_per_rank"] = static_cast<std::uint64_t>(loaded_bytes);
  plan["active_weights"] = model.active_weights;
  plan["recompute_seconds"] = seconds;
  plan["break_even_bytes_per_second"] = loaded_bytes / seconds;
  return plan;
}

void print_plan(const Json& plan, const PlanFlags& flags) {
  const auto number = [](const Json& object, const char* name) {
    return object[name].get<std::uint64_t>();
  };
  const auto size = [&](const Json& object, const char* name) {
    return format_size(number(object, name));
  };
  const auto text = [](const Json& object, const char* name) {
    return object[name].get<std::string>();
  };
  const std::string type = text(plan, "model_type");
  fmt::print("{}, {} layers, with {} for KV on each of {} rank(s)\n\n",
             printable(type.empty() ? "no model_type" : type), number(plan, "layers"),
             size(plan, "memory_bytes"), number(plan, "ranks"));
  constexpr std::string_view kGroupRow = "{:<16}{:<11}{:>6}  {:<15}{:<22}{:>6}{:>13}{:>6}\n";
  fmt::print(kGroupRow, "group", "attention", "layers", "dtype", "page", "shards", "bytes/token",
             "pool");
  for (const Json& group : plan["groups"]) {
    fmt::print(kGroupRow, text(group, "name"), text(group, "attention"), group["layers"].size(),
               text(group, "dtype"), group["page_shape"].dump(), number(group, "shards"),
               number(group, "bytes_per_token"), number(group, "pool"));
  }
  constexpr std::string_view kPoolRow = "{:<6}{:<11}{:>9}{:>14}{:>11}{:>13}{:>8}\n";
  fmt::print("\n");
  fmt::print(kPoolRow, "pool", "attention", "window", "block tokens", "pages", "memory", "share");
  for (std::size_t i = 0; i < plan["pools"].size(); ++i) {
    const Json& pool = plan["pools"][i];
    const double share = pool["bytes"].get<double>() / plan["memory_bytes"].get<double>();
    fmt::print(kPoolRow, i, text(pool, "attention"), number(pool, "window"),
               number(pool, "block_tokens"), number(pool, "pages"), size(pool, "bytes"),
               fmt::format("{:.1f}%", 100 * share));
  }
  fmt::print("\nbytes per token   {} ({} on a rank)\n", number(plan, "bytes_per_token"),
             number(plan, "bytes_per_token_per_rank"));
  if (number(plan, "state_bytes_per_sequence") != 0) {
    fmt::print("recurrent state   {} for each sequence\n", size(plan, "state_bytes_per_sequence"));
  }
  fmt::print("available tokens  {} (in the tightest pool)\n", number(plan, "available_tokens"));
  if (plan["max_tokens"] < plan["requested_max_tokens"]) {
    fmt::print("longest sequence  {} tokens; {} would need more memory\n",
               number(plan, "max_tokens"), number(plan, "requested_max_tokens"));
  }
  fmt::print("sequences         {} of {} tokens\n", number(plan, "sequences"),
             number(plan, "length"));
  fmt::print("break-even        loading beats recomputing above {:.3g} GB/s on each rank\n",
             plan["break_even_bytes_per_second"].get<double>() / 1e9);
  fmt::print("                  ({} against {:.3g} s at {})\n", size(plan, "load_bytes_per_rank"),
             plan["recompute_seconds"].get<double>(),
             flags.prefill_rate > 0 ? fmt::format("{:g} tokens/s", flags.prefill_rate)
                                    : fmt::format("an assumed {:g} TFLOPS", flags.teraflops));
}

Status plan(const PlanFlags& flags) {
  TIFFIN_LET(result, make_plan(flags));
  if (flags.json) {
    fmt::print("{}\n", result.dump(2));
  } else {
    print_plan(result, flags);
  }
  return {};
}

}  // namespace

void add_plan(CLI::App& app, Status& status) {
  auto flags = std::make_shared<PlanFlags>();
  kv::Deployment& deployment = flags->deployment;
  CLI::App& command =
      *app.add_subcommand("plan", "Work out how much of a model's KV fits in memory");
  const auto count = [&](const char* name, auto& value, const char* help,
                         std::uint64_t minimum = 1) {
    return command.add_option(name, value, help)
        ->check(CLI::Range(minimum, kv::kMaxPromptTokens).description(""))
        ->type_name("N");
  };
  const CLI::Validator rate = CLI::Range(1e-3, 1e9).description("");
  command.add_option("config", flags->path, "A config.json, its folder, or - for standard input")
      ->type_name("PATH")
      ->required();
  command.add_option("--memory", flags->memory, "Memory for KV on each rank, such as 40GiB")
      ->type_name("SIZE")
      ->required();
  count("--length", flags->length, "Plan for sequences of this many tokens (default: the longest)");
  count("--max-tokens", flags->budget.max_tokens,
        "Longest sequence (default: --length, or the model's)");
  count("--tp", deployment.tensor_parallel, "Tensor-parallel size")->capture_default_str();
  count("--pp", deployment.pipeline_parallel, "Pipeline stages")->capture_default_str();
  count("--dcp", deployment.context_parallel, "Decode-context-parallel size")
      ->capture_default_str();
  count("--block-tokens", deployment.block_tokens, "Tokens in a page")->capture_default_str();
  count("--snapshot-tokens", deployment.snapshot_tokens, "Tokens between reusable recurrent states")
      ->capture_default_str();
  count("--extra-tokens", flags->budget.extra_tokens, "Slots that a step writes past its end", 0);
  count("--draft-tokens", flags->budget.draft_tokens, "Speculated tokens in a step", 0);
  count("--windows", deployment.windows,
        "Attention window limits, applied to the layers in rotation, such as 512,4096")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--dtype", deployment.dtype,
                     "KV data type, such as fp8 (default: from the config)");
  command.add_option("--indexer-dtype", deployment.indexer_dtype,
                     "Data type of the sparse indexer's cache (default: vLLM's)");
  command.add_option("--split", flags->split, "How to divide the memory among the page pools")
      ->check(CLI::IsMember({"demand", "window", "equal"}))
      ->capture_default_str();
  command.add_option("--tflops", flags->teraflops, "Sustained prefill TFLOPS of one rank")
      ->check(rate)
      ->capture_default_str();
  command
      .add_option("--prefill-rate", flags->prefill_rate,
                  "Measured prefill tokens/s, instead of --tflops")
      ->check(rate);
  command.add_flag("--json", flags->json, "Print JSON");
  command.callback([flags, &status] { status = plan(*flags); });
}

}  // namespace tiffin::cli
