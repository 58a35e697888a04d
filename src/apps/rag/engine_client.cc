#include "apps/rag/engine_client.h"

#include <fstream>
#include <nlohmann/json.hpp>

namespace tiffin::rag {
namespace {

using http::Json;

constexpr std::chrono::seconds kQuickCallTimeout{30};
constexpr std::chrono::seconds kMaxEngineTimeout{86'400};
constexpr std::size_t kMaxQuotedBytes = 500;
constexpr std::string_view kCompletionsPath = "/v1/completions";

http::Problem unexpected_response(std::string_view path) {
  return problem(http::kBadGateway,
                 "the engine's response to {} is not in vLLM's format; check the URL of --engine",
                 path);
}

http::Problem engine_error(std::string_view path, long status, const std::string& body) {
  const Json parsed = Json::parse(body, nullptr, false);
  const Json::json_pointer where("/error/message");
  const bool has_message = parsed.contains(where) && parsed[where].is_string();
  const std::string detail =
      printable((has_message ? parsed[where].get<std::string>() : body).substr(0, kMaxQuotedBytes));
  switch (status) {
    case http::kBadRequest:
      return problem(http::kBadRequest, "the engine refuses the request: {}", detail);
    case http::kUnauthorized:
    case http::kForbidden:
      return problem(http::kBadGateway, "the engine rejects the API key; give --engine-key-file");
    case http::kTooManyRequests:
    case http::kServiceUnavailable:
      return problem(http::kServiceUnavailable, "the engine is not ready: {}; try again", detail);
    default:
      return problem(http::kBadGateway, "the engine answers {} with {}: {}; see its log", path,
                     status, detail);
  }
}

template <class T>
T field_or(const Json& object, const char* name, const T& default_value) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? default_value : found->get<T>();
}

}  // namespace

http::Outcome<std::optional<std::string>> Completion::next() try {
  while (true) {
    TIFFIN_LET(data, next_data());
    if (data == "[DONE]") return {std::nullopt};
    const Json chunk = Json::parse(data);
    if (chunk.contains("error")) {
      return engine_error(kCompletionsPath, field_or(chunk["error"], "code", 500L), data);
    }
    if (const auto usage = chunk.find("usage"); usage != chunk.end()) {
      tokens_ = field_or(*usage, "completion_tokens", tokens_);
    }
    if (chunk.at("choices").empty()) continue;
    const Json& choice = chunk["choices"].at(0);
    finish_reason_ = field_or(choice, "finish_reason", finish_reason_);
    return {choice.at("text").get<std::string>()};
  }
} catch (const Json::exception&) {
  return unexpected_response(kCompletionsPath);
}

http::Outcome<std::string> Completion::next_data() {
  constexpr std::string_view kField = "data:";
  for (std::size_t searched = 0;;) {
    if (const std::size_t end = unread_.find('\n', searched); end != std::string::npos) {
      std::string line = unread_.substr(0, end);
      unread_.erase(0, end + 1);
      searched = 0;
      if (!line.starts_with(kField)) continue;
      if (line.ends_with('\r')) line.pop_back();
      return line.erase(0, line.find_first_not_of(' ', kField.size()));
    }
    searched = unread_.size();
    TIFFIN_LET(chunk, response_->read());
    if (response_->status() != http::kOk) {
      TIFFIN_LET(rest, response_->read_all());
      return engine_error(kCompletionsPath, response_->status(), chunk + rest);
    }
    if (chunk.empty()) {
      return problem(http::kBadGateway,
                     "the engine broke off its answer; see its log, and try again");
    }
    unread_ += chunk;
  }
}

Result<EngineClient> EngineClient::create(const EngineOptions& options) {
  if (options.timeout.count() < 1 || options.timeout > kMaxEngineTimeout) {
    return invalid("--engine-timeout is {}; give 1 to {} seconds", options.timeout.count(),
                   kMaxEngineTimeout.count());
  }
  if (options.url.empty()) return EngineClient(std::nullopt, {}, options.timeout);
  TIFFIN_LET(upstream, http::Upstream::create("the engine", options.url, options.key,
                                              options.allows_plaintext));
  if (!options.ca_file.empty() && !std::ifstream(options.ca_file)) {
    return invalid("cannot read '{}'; give --engine-ca a PEM file", printable(options.ca_file));
  }
  upstream.ca_file = options.ca_file;
  // Users often give the URL with /v1, as for OpenAI's clients, but /tokenize is not under it.
  constexpr std::string_view kVersion = "/v1";
  if (upstream.url.ends_with(kVersion)) upstream.url.resize(upstream.url.size() - kVersion.size());
  return EngineClient(std::move(upstream), options.model, options.timeout);
}

http::Outcome<ModelCard> EngineClient::model_card(const http::Caller& caller) const try {
  TIFFIN_LET(models, call("/v1/models", {}, caller, kQuickCallTimeout));
  for (const Json& model : models.at("data")) {
    const ModelCard card{model.at("id"), field_or(model, "root", std::string()),
                         field_or(model, "owned_by", std::string())};
    if (model_.empty() || card.name == model_) return card;
  }
  return problem(http::kBadGateway, "the engine does not serve '{}'; check --engine-model",
                 printable(model_));
} catch (const Json::exception&) {
  return unexpected_response("/v1/models");
}

http::Outcome<Tokenized> EngineClient::tokenize(const Json& request,
                                                const http::Caller& caller) const try {
  TIFFIN_LET(answer, call("/tokenize", http::dump_json(request), caller, kQuickCallTimeout));
  Tokenized tokenized{answer.at("tokens"),
                      field_or(answer, "token_strs", std::vector<std::string>()),
                      answer.at("max_model_len")};
  if (tokenized.token_strings.size() != tokenized.tokens.size()) tokenized.token_strings.clear();
  return tokenized;
} catch (const Json::exception&) {
  return unexpected_response("/tokenize");
}

http::Outcome<std::unique_ptr<Completion>> EngineClient::complete(
    Json request, const http::Caller& caller) const {
  request["stream"] = true;
  request["stream_options"] = {{"include_usage", true}};
  TIFFIN_LET(response, send(kCompletionsPath, http::dump_json(request), timeout_, caller));
  return std::make_unique<Completion>(std::move(response));
}

http::Outcome<Json> EngineClient::prefill(Json request, const http::Caller& caller) const {
  for (const char* const name :
       {"stream", "stream_options", "max_completion_tokens", "min_tokens", "n"})
    request.erase(name);
  request["max_tokens"] = 1;
  const std::string_view path =
      request.contains("messages") ? "/v1/chat/completions" : kCompletionsPath;
  return call(path, http::dump_json(request), caller, timeout_);
}

http::Outcome<std::unique_ptr<http::UpstreamCall>> EngineClient::send(
    std::string_view path, const std::string& body, std::chrono::seconds timeout,
    const http::Caller& caller) const {
  if (!upstream_) {
    return problem(http::kServiceUnavailable,
                   "this node has no engine; start it with --engine URL");
  }
  return std::make_unique<http::UpstreamCall>(*upstream_, path, body, timeout, caller);
}

http::Outcome<Json> EngineClient::call(std::string_view path, const std::string& body,
                                       const http::Caller& caller,
                                       std::chrono::seconds timeout) const {
  TIFFIN_LET(response, send(path, body, std::min(timeout_, timeout), caller));
  TIFFIN_LET(answer, response->read_all());
  if (response->status() != http::kOk) return engine_error(path, response->status(), answer);
  return Json::parse(answer, nullptr, false);
}

}  // namespace tiffin::rag
