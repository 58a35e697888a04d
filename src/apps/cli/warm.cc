// Implements `tiffin warm`, which sends prompts through an engine, and says what the store had.
#include <fmt/ranges.h>

#include <fstream>
#include <future>
#include <memory>
#include <nlohmann/json.hpp>
#include <sstream>

#include "apps/cli/commands.h"
#include "apps/cli/durations.h"
#include "apps/cli/settings.h"
#include "apps/cli/tables.h"
#include "apps/rag/engine_client.h"
#include "protocol/transport/secret.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

struct WarmFlags {
  rag::EngineOptions engine;
  std::string key_file;
  std::string file;
  std::vector<std::string> prompts;
  std::vector<std::string> system_prompts;
  std::string salt;
  std::string retain;
  std::string ttl = "1h";
  bool saves_nothing = false;
  std::size_t parallel = 8;
};

// All lines are checked before the first is sent.
Status read_requests(const std::string& path, std::vector<http::Json>& requests) {
  constexpr std::size_t kMaxFileBytes = 256 * kMiB;
  constexpr int kMaxDepth = 64;
  std::ifstream file(path);
  std::string text;
  for (std::string chunk(kMiB, '\0'); file && text.size() <= kMaxFileBytes;)
    text.append(chunk, 0,
                static_cast<std::size_t>(file.read(chunk.data(), std::ssize(chunk)).gcount()));
  if (!file.is_open() || file.bad())
    return invalid("{}; check the path", errno_error("read '" + printable(path) + "'").message);
  if (text.size() > kMaxFileBytes)
    return invalid("'{}' is larger than {}; split it", printable(path), format_size(kMaxFileBytes));
  std::istringstream lines(std::move(text));
  std::size_t number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    int depth = 0;
    const auto measure = [&](int now, http::Json::parse_event_t, http::Json&) {
      return (depth = std::max(depth, now)) <= kMaxDepth;
    };
    http::Json request = http::Json::parse(line, measure, /*allow_exceptions=*/false);
    if (request.contains("body")) request = http::Json(request["body"]);  // OpenAI's batch format.
    if (depth > kMaxDepth || request.contains("prompt") == request.contains("messages")) {
      return invalid(
          R"({}:{}: give one JSON request on each line, in UTF-8, with "prompt" or "messages")",
          printable(path), number);
    }
    requests.push_back(std::move(request));
  }
  return {};
}

Result<std::vector<http::Json>> collect_requests(const WarmFlags& flags) {
  std::vector<http::Json> requests;
  if (!flags.file.empty()) TIFFIN_TRY(read_requests(flags.file, requests));
  for (const std::string& prompt : flags.prompts) requests.push_back({{"prompt", prompt}});
  // Some chat templates refuse a conversation without a user's message.
  for (const std::string& text : flags.system_prompts) {
    requests.push_back(
        {{"messages",
          {{{"role", "system"}, {"content", text}}, {{"role", "user"}, {"content", ""}}}}});
  }
  if (requests.empty()) return invalid("there are no prompts; give a file, --prompt or --system");
  return requests;
}

// Returns the fields that the flags add to every request.
Result<http::Json> common_fields(const WarmFlags& flags) {
  http::Json fields{{"kv_transfer_params", {{"tiffin_explain", true}}}};
  if (!flags.salt.empty()) fields["cache_salt"] = flags.salt;
  if (flags.saves_nothing) fields["kv_transfer_params"]["skip_save"] = true;
  if (flags.retain.empty()) return fields;
  TIFFIN_LET(ttl, parse_duration(flags.ttl));
  const http::Json action{{"action_type", "cpu.retain"},
                          {"payload", {{"lease_id", flags.retain}, {"ttl_s", ttl.count()}}}};
  fields["kv_transfer_params"]["kv_hints"]["actions"] = http::Json::array({action});
  return fields;
}

Result<std::string> describe_response(const http::Json& response) try {
  const http::Json& report = response.at("kv_transfer_params").at("tiffin_cache");
  if (report.contains("error"))
    return fail(Code::kUnavailable, "{}", report["error"].get<std::string>());
  const auto count = [](const http::Json& number) { return number.get<std::uint64_t>(); };
  std::string text =
      fmt::format("{} tokens, {} in the engine's cache, {} from Tiffin",
                  count(response.at("usage").at("prompt_tokens")),
                  count(report.at("engine_tokens")), count(report.at("loaded_tokens")));
  std::vector<std::string> tiers;
  for (const auto& [tier, tokens] : report.at("tiers").items())
    tiers.push_back(fmt::format("{} {}", tier, count(tokens)));
  if (!tiers.empty()) text += fmt::format(" ({})", fmt::join(tiers, ", "));
  text += fmt::format("; the hit ends as '{}'; {} go to the store",
                      report.at("reason").get<std::string>(), count(report.at("saved_tokens")));
  for (const auto& [name, seconds] : report.at("retained_seconds").items())
    text += fmt::format("; retained as '{}' for {:g} s", name, seconds.get<double>());
  return text;
} catch (const http::Json::exception&) {
  return fail(Code::kUnavailable,
              "the response has no report from Tiffin; see the engine's log, and "
              "check that it is vLLM with TiffinConnector");
}

Result<std::string> warm_one(const rag::EngineClient& engine, http::Json request) {
  const http::Outcome<http::Json> response = engine.prefill(std::move(request), {});
  if (!response.ok()) return fail(Code::kUnavailable, "{}", response.error().message);
  return describe_response(*response);
}

Status warm(WarmFlags& flags) {
  TIFFIN_LET(requests, collect_requests(flags));
  TIFFIN_LET(fields, common_fields(flags));
  TIFFIN_LET(key,
             flags.key_file.empty() ? std::string() : transport::read_token_file(flags.key_file));
  flags.engine.key = key;
  TIFFIN_LET(engine, rag::EngineClient::create(flags.engine));
  const http::Outcome<rag::ModelCard> model = engine.model_card({});
  if (!model.ok()) return fail(Code::kUnavailable, "{}", model.error().message);
  std::vector<std::future<Result<std::string>>> results;
  std::size_t failures = 0;
  for (std::size_t done = 0; done < requests.size(); ++done) {
    while (results.size() < std::min(done + flags.parallel, requests.size())) {
      http::Json& request = requests[results.size()];
      request.merge_patch(fields);
      request.emplace("model", model->name);
      results.push_back(
          std::async(std::launch::async, warm_one, std::cref(engine), std::move(request)));
    }
    const Result<std::string> result = results[done].get();
    failures += result.ok() ? 0U : 1U;
    std::string line = result.ok() ? *result : "failed: " + result.error().message;
    fmt::print("{}: {}\n", done + 1, one_line(std::move(line)));
  }
  if (failures == 0) return {};
  return fail(Code::kUnavailable, "{} of {} prompts failed", failures, requests.size());
}

}  // namespace

void add_warm(CLI::App& app, Status& status) {
  auto flags = std::make_shared<WarmFlags>();
  CLI::App& command =
      *app.add_subcommand("warm", "Send prompts through a vLLM engine, and show what was cached");
  const auto add = [&](const char* name, auto& value, const char* type, const char* help) {
    return command.add_option(name, value, help)->type_name(type)->check(reject_empty);
  };
  flags->engine.url = "http://127.0.0.1:8000";
  add("file", flags->file, "FILE", "JSON Lines of completion or chat requests");
  add("--prompt", flags->prompts, "TEXT", "A completion's prompt; repeat for each")
      ->allow_extra_args(false);
  add("--system", flags->system_prompts, "TEXT", "A chat's system prompt; repeat for each")
      ->allow_extra_args(false);
  add("--salt", flags->salt, "SALT", "The cache_salt of the requests that will use them");
  CLI::Option* const retain = add("--retain", flags->retain, "NAME", "Retain them under this name");
  add("--ttl", flags->ttl, "DURATION", "For this long")->needs(retain)->capture_default_str();
  command.add_flag("--no-save", flags->saves_nothing, "Only show what is cached");
  command.add_option("--parallel", flags->parallel, "Requests at a time")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  add("--engine", flags->engine.url, "URL", "The engine, or its router")->capture_default_str();
  add("--engine-key-file", flags->key_file, "FILE", "File with the engine's API key");
  add("--engine-ca", flags->engine.ca_file, "FILE", "CA certificate to verify the engine with");
  add("--engine-model", flags->engine.model, "NAME", "Model to use (default: the engine's first)");
  command.add_flag("--engine-plaintext", flags->engine.allows_plaintext,
                   "Allow an http:// engine beyond loopback");
  command.callback([flags, &status] { status = warm(*flags); });
}

}  // namespace tiffin::cli
