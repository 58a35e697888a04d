// Makes the parts of a prompt with the engine's own tokenizer and chat template.
#pragma once

#include <atomic>

#include "apps/rag/engine.h"

namespace tiffin::service {

// A prompt is the preamble, the documents, the task and the tail.
struct Model {
  ModelCard card;
  std::size_t max_tokens = 0;
  Tokens preamble;
  Tokens tail;
  std::string digest;  // Of the card and the preamble: KV holds only for an equal one.
};

// Safe for any number of threads.
class Prompter {
 public:
  Prompter(const Engine& engine, std::string system_prompt)
      : engine_(engine), system_prompt_(std::move(system_prompt)) {}

  // The one that the engine serves now. No route tells that a tokenizer or a template has been
  // swapped behind the same name, so no tokens are kept from one request to the next.
  http::Outcome<Model> model(const http::Caller& caller);
  // False if the engine was last seen to be the small one, which has no cache of its own.
  bool may_engine_keep_kv() const { return may_engine_keep_kv_; }

  // Text that spells a control token, such as the end of a turn, stays plain text.
  http::Outcome<Tokens> tokenize(const Model& model, std::string_view text,
                                 const http::Caller& caller) const;
  // With the blank line that parts it from what follows.
  http::Outcome<Tokens> tokenize_document(const Model& model, std::string_view text,
                                          const http::Caller& caller) const;

 private:
  http::Outcome<Model> learn_template(const ModelCard& card, const http::Caller& caller) const;

  const Engine& engine_;
  std::string system_prompt_;
  std::atomic<bool> may_engine_keep_kv_ = true;
};

inline void append(Tokens& tokens, const Tokens& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

}  // namespace tiffin::service
