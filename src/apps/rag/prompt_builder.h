// Builds the parts of a prompt with the engine's own tokenizer and chat template.
#pragma once

#include <atomic>

#include "apps/rag/engine_client.h"

namespace tiffin::rag {

// A prompt consists of the preamble, the documents, the task and the tail.
struct ModelInfo {
  ModelCard card;
  std::size_t max_tokens = 0;
  Tokens preamble;
  Tokens tail;
  std::string digest;  // Of the card and the preamble. KV is valid only for the same digest.
};

// Thread-safe.
class PromptBuilder {
 public:
  PromptBuilder(const EngineClient& engine, std::string system_prompt)
      : engine_(engine), system_prompt_(std::move(system_prompt)) {}

  // Returns the model that the engine serves now. Nothing is cached between requests, because the
  // engine's API does not reveal when a tokenizer or a template changes under the same name.
  http::Outcome<ModelInfo> model(const http::Caller& caller);
  // False if the engine last identified itself as tiffin.engine, which has no KV cache of its own.
  bool may_engine_keep_kv() const { return may_engine_keep_kv_; }

  // Text that spells a control token, such as the end of a turn, stays plain text.
  http::Outcome<Tokens> tokenize(const ModelInfo& model, std::string_view text,
                                 const http::Caller& caller) const;
  // Includes the blank line that separates the document from what follows.
  http::Outcome<Tokens> tokenize_document(const ModelInfo& model, std::string_view text,
                                          const http::Caller& caller) const;

 private:
  http::Outcome<ModelInfo> infer_template(const ModelCard& card, const http::Caller& caller) const;

  const EngineClient& engine_;
  std::string system_prompt_;
  std::atomic<bool> may_engine_keep_kv_ = true;
};

inline void append(Tokens& tokens, const Tokens& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

}  // namespace tiffin::rag
