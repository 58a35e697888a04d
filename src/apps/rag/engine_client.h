// A client of an OpenAI-compatible inference engine, using vLLM's request and response formats.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "apps/http/route.h"
#include "apps/http/upstream.h"

namespace tiffin::rag {

using Tokens = std::vector<std::uint32_t>;

struct EngineOptions {
  std::string url;  // If empty, documents can be read and deleted, but not added or asked about.
  std::string key;
  std::string model;                  // If empty, the first that the engine lists.
  std::chrono::seconds timeout{300};  // The longest wait for data from the engine.
  std::string ca_file;                // If empty, the system's CAs are trusted.
  bool allows_plaintext = false;      // Allows http:// beyond loopback.
};

struct ModelCard {
  std::string name;
  std::string root;  // The path or hub name of the model's weights.
  std::string owner;
};

struct Tokenized {
  Tokens tokens;
  std::vector<std::string> token_strings;  // One per token, or empty if the engine sent none.
  std::size_t max_tokens = 0;
};

// A streamed completion. Destroying it closes the connection, which makes the engine stop.
class Completion {
 public:
  explicit Completion(std::unique_ptr<http::UpstreamCall> response)
      : response_(std::move(response)) {}

  // Returns the text of the next tokens, which may be empty, or nullopt at the end.
  http::Outcome<std::optional<std::string>> next();

  // These are valid once next() has returned nullopt.
  const std::string& finish_reason() const { return finish_reason_; }
  std::size_t tokens() const { return tokens_; }

 private:
  http::Outcome<std::string> next_data();

  std::unique_ptr<http::UpstreamCall> response_;
  std::string unread_;
  std::string finish_reason_;
  std::size_t tokens_ = 0;
};

// Thread-safe. A request that the engine rejects as invalid fails with status 400.
class EngineClient {
 public:
  static Result<EngineClient> create(const EngineOptions& options);
  // An empty `model` selects the first one that the engine lists.
  EngineClient(std::optional<http::Upstream> upstream, std::string model,
               std::chrono::seconds timeout)
      : upstream_(std::move(upstream)), model_(std::move(model)), timeout_(timeout) {}

  bool is_configured() const { return upstream_.has_value(); }

  http::Outcome<ModelCard> model_card(const http::Caller& caller) const;
  http::Outcome<Tokenized> tokenize(const http::Json& request, const http::Caller& caller) const;
  http::Outcome<std::unique_ptr<Completion>> complete(http::Json request,
                                                      const http::Caller& caller) const;
  // Runs a completion or chat request for one token, and returns the whole response.
  http::Outcome<http::Json> prefill(http::Json request, const http::Caller& caller) const;

 private:
  http::Outcome<std::unique_ptr<http::UpstreamCall>> send(std::string_view path,
                                                          const std::string& body,
                                                          std::chrono::seconds timeout,
                                                          const http::Caller& caller) const;
  http::Outcome<http::Json> call(std::string_view path, const std::string& body,
                                 const http::Caller& caller, std::chrono::seconds timeout) const;

  std::optional<http::Upstream> upstream_;
  std::string model_;
  std::chrono::seconds timeout_;
};

}  // namespace tiffin::rag
